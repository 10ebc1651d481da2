//! A fleet's jobs: listed in a CSV file, or drawn to make a given load.

use std::path::Path;

use tpusim_core::units::parse_count;
use tpusim_core::{Hardware, SimTime};

use super::pods::Size;
use crate::problem::read_text;
use crate::random::Draws;
use crate::reliability::DAY;
use crate::table::Table;
use crate::{Problems, Reader};

pub(super) const MAX_JOBS: usize = 10_000_000;
const MAX_PRIORITY: usize = 100;

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub arrival: f64,
    /// An index into the sizes.
    pub size: usize,
    pub seconds: f64,
    /// Higher goes first.
    pub priority: usize,
}

pub(super) struct Jobs {
    pub sizes: Vec<Size>,
    /// When the simulation stops; without one, when the last job is done.
    pub horizon: Option<f64>,
    source: Source,
}

enum Source {
    Listed(Vec<Job>),
    Drawn(Drawn),
}

/// Poisson arrivals, with every size and every priority as likely as any other.
struct Drawn {
    per_second: f64,
    seconds: f64,
    spread: f64,
    priorities: usize,
}

impl Jobs {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        let horizon = reader.positive_seconds("fleet.duration");
        let path = reader.path("fleet.jobs");
        let sizes =
            reader.list("fleet.sizes", |name| hardware.map(|pod| Size::of(name, pod)).transpose());
        let load = reader.number("fleet.load", 1e-6..=100.0);
        let seconds = reader.positive_seconds("fleet.job_time");
        let spread = reader.number("fleet.job_time_spread", 0.0..=10.0);
        let priorities = reader.count("fleet.priorities", MAX_PRIORITY);
        if let Some(path) = path {
            if sizes.is_some() || load.or(seconds).or(spread).is_some() || priorities.is_some() {
                reader.problem("fleet.jobs", "it lists the jobs; remove the keys that draw them");
            }
            let listed = read_list(&path, hardware?).map_err(|problems| reader.report(problems));
            return listed.ok().map(|jobs| Self { horizon, ..jobs });
        }
        reader
            .require("fleet.sizes", "sizes = [\"v5p-128\", \"v5p-1024\"], or jobs = \"jobs.csv\"");
        let (pod, sizes) = (hardware?, sizes?.into_iter().flatten().collect::<Vec<_>>());
        let (seconds, horizon) = (seconds.unwrap_or(DAY / 4.0), horizon.unwrap_or(30.0 * DAY));
        let mean_chips =
            sizes.iter().map(|size| f64::from(size.chips)).sum::<f64>() / sizes.len() as f64;
        let per_second = load.unwrap_or(0.8) * f64::from(pod.chip_count()) / (mean_chips * seconds);
        if sizes.is_empty() {
            reader.problem("fleet.sizes", "name at least one slice");
        } else if per_second * horizon > MAX_JOBS as f64 {
            reader
                .problem("fleet.duration", format!("that would pass the limit of {MAX_JOBS} jobs"));
        }
        let (spread, priorities) = (spread.unwrap_or(1.0), priorities.unwrap_or(1));
        Some(Self {
            sizes,
            horizon: Some(horizon),
            source: Source::Drawn(Drawn { per_second, seconds, spread, priorities }),
        })
    }

    /// In the order of their arrival.
    pub fn iter(&self, seed: u64) -> Box<dyn Iterator<Item = Job> + '_> {
        let &Drawn { per_second, seconds, spread, priorities } = match &self.source {
            Source::Listed(jobs) => return Box::new(jobs.iter().copied()),
            Source::Drawn(drawn) => drawn,
        };
        let (mut draws, mut arrival) = (Draws::new(seed), 0.0);
        Box::new(std::iter::repeat_with(move || {
            arrival += draws.gap(per_second);
            let (size, priority) = (draws.below(self.sizes.len()), draws.below(priorities));
            Job { arrival, size, seconds: draws.around(seconds, spread), priority }
        }))
    }
}

fn read_list(path: &Path, pod: &Hardware) -> Result<Jobs, Problems> {
    let text = read_text(path)?;
    let mut table = Table::new(&text, path, MAX_JOBS, |name| name == "arrival")?;
    let [arrival, slice, duration] = table.required(["arrival", "slice", "duration"])?;
    let (priority, mut sizes) = (table.column("priority"), indexmap::IndexMap::new());
    let mut jobs = table.parse_rows(|row| {
        let time = |column| {
            row.quantity(column).parse().map(SimTime::seconds).map_err(|it| it.to_string())
        };
        let name = row.cell(slice).to_lowercase();
        let size = match sizes.get_index_of(&name) {
            Some(known) => known,
            None => sizes.insert_full(name.clone(), Size::of(&name, pod)?).0,
        };
        let priority = priority.map(|column| row.cell(column)).filter(|cell| !cell.is_empty());
        let priority =
            priority.map_or(Ok(0), parse_count).map_err(|error| error.to_string())? as usize;
        if priority > MAX_PRIORITY {
            return Err(format!("a priority is from 0 to {MAX_PRIORITY}"));
        }
        Ok(Job { arrival: time(arrival)?, size, seconds: time(duration)?, priority })
    })?;
    jobs.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
    let first = jobs[0].arrival;
    jobs.iter_mut().for_each(|job| job.arrival -= first);
    Ok(Jobs { sizes: sizes.into_values().collect(), horizon: None, source: Source::Listed(jobs) })
}
