//! The `[search]` table: what may vary, what to minimise, and the limits.

use std::sync::Arc;

use itertools::{Itertools, iproduct};
use tpusim_core::{Generation, Hardware, listed_slices};
use tpusim_models::{Parallelism, Remat};
use tpusim_reports::text::{bytes, seconds};

use super::Score;
use crate::reader::{count_up_to, one_of};
use crate::training::REMATS;
use crate::{Origin, Reader, Settings, Value, read_hardware};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Cheapest,
    Fastest,
}

/// An empty list leaves that choice as the scenario has it.
#[derive(Clone)]
pub(crate) struct Search {
    /// Smallest first.
    pub hardware: Vec<Arc<Hardware>>,
    /// Which axes of the mesh vary.
    pub axes: [bool; 6],
    pub remats: Vec<Remat>,
    /// Global batches, or for serving the most sequences in a replica's batch.
    pub batches: Vec<usize>,
    pub microbatches: Vec<usize>,
    pub loss_chunks: Vec<usize>,
    pub goal: Goal,
    pub is_exhaustive: bool,
    deadline: Option<f64>,
    budget: Option<f64>,
    latencies: [Option<f64>; 2],
}

impl Search {
    pub fn read(reader: &mut Reader, settings: &Settings, base: Option<&Hardware>) -> Option<Self> {
        let names =
            reader.list("search.axes", |name| one_of(name, &Parallelism::NAMES.map(|it| (it, it))));
        let mut search = Self {
            hardware: Vec::new(),
            axes: Parallelism::NAMES.map(|axis| names.as_ref().is_none_or(|it| it.contains(&axis))),
            remats: Vec::new(),
            batches: Vec::new(),
            microbatches: Vec::new(),
            loss_chunks: Vec::new(),
            goal: reader
                .choice("search.goal", &[("cheapest", Goal::Cheapest), ("fastest", Goal::Fastest)])
                .unwrap_or(Goal::Cheapest),
            is_exhaustive: reader.flag("search.exhaustive").unwrap_or(false),
            deadline: None,
            budget: reader.number("search.budget", 0.0..=1e15),
            latencies: [None; 2],
        };
        if reader.has("serving") {
            search.batches = counts(reader, "search.max_batch", 1 << 16);
            search.latencies = ["search.ttft", "search.tpot"].map(|key| reader.seconds(key));
        } else {
            let remats = reader.list("search.remat", |name| one_of(name, &REMATS));
            search.remats = remats.unwrap_or(REMATS.map(|it| it.1).into());
            search.batches = counts(reader, "search.global_batch", 1 << 24);
            search.microbatches = counts(reader, "search.microbatches", 1 << 24);
            search.loss_chunks = counts(reader, "search.loss_chunks", 1 << 24);
            search.deadline = reader.seconds("search.deadline");
            if search.deadline.or(search.budget).is_some() {
                reader.require(
                    "training.tokens",
                    "tokens = \"15T\", which a deadline or a budget is for",
                );
            }
        }
        search.hardware = read_slices(reader, settings, base)?;
        Some(search)
    }

    /// The first limit that a candidate breaks.
    pub(super) fn objection(&self, score: &Score) -> Option<String> {
        let over = |limit: Option<f64>, value: f64| {
            limit.filter(|&limit| value > limit).map(|limit| value - limit)
        };
        if !score.fits {
            return Some(format!("does not fit: {} a device", bytes(score.peak_hbm_bytes as f64)));
        }
        let late = over(self.deadline, score.seconds)
            .map(|by| format!("misses the deadline by {}", seconds(by)));
        late.or_else(|| {
            over(self.budget, score.dollars).map(|by| format!("is ${by:.2} over the budget"))
        })
        .or_else(|| {
            over(self.latencies[0], score.latencies[0])
                .map(|by| format!("misses `ttft` by {}", seconds(by)))
        })
        .or_else(|| {
            over(self.latencies[1], score.latencies[1])
                .map(|by| format!("misses `tpot` by {}", seconds(by)))
        })
    }
}

fn counts(reader: &mut Reader, key: &str, limit: usize) -> Vec<usize> {
    reader
        .list(key, |text| count_up_to(text, limit))
        .unwrap_or_default()
        .into_iter()
        .unique()
        .collect()
}

/// Each is read as `[hardware]` would be with that slice, so it has the same figures and calibration.
fn read_slices(
    reader: &mut Reader,
    settings: &Settings,
    base: Option<&Hardware>,
) -> Option<Vec<Arc<Hardware>>> {
    let generations = Generation::ALL.iter().map(|&it| (it.name(), it)).collect_vec();
    let slice = |name: &str| name.parse::<Hardware>().map(|slice| slice.slice_name());
    let mut names = reader.list("search.slice", slice).unwrap_or_default();
    let generations = reader.list("search.generation", |name| one_of(name, &generations));
    names.extend(generations.into_iter().flatten().flat_map(listed_slices));
    let mut slices = counts(reader, "search.slices", 1 << 16);
    let [least, most] =
        ["search.min_chips", "search.max_chips"].map(|key| reader.count(key, 1 << 18));
    let base = base?;
    names.extend(names.is_empty().then(|| base.slice_name()));
    slices.extend(slices.is_empty().then_some(base.slices() as usize));
    let read = |(name, count): (String, usize)| {
        let mut settings = settings.clone();
        settings.set("hardware.slice", Value::Text(name), Origin::Nowhere);
        settings.set("hardware.slices", Value::Text(count.to_string()), Origin::Nowhere);
        // A slice that cannot be twisted, or had that many times, is no candidate.
        read_hardware(&mut Reader::new(&settings))
    };
    let range = least.unwrap_or(1)..=most.unwrap_or(usize::MAX);
    let all = iproduct!(names.into_iter().unique(), slices).filter_map(read);
    let all = all.filter(|it| range.contains(&(it.chip_count() as usize)));
    let all = all.sorted_by_key(Hardware::chip_count).map(Arc::new).collect_vec();
    if all.is_empty() {
        reader.problem("search", "no slice is between `min_chips` and `max_chips`");
    }
    Some(all)
}
