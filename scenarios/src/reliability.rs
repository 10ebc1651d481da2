//! `[reliability]`: what failures, checkpoints and restarts leave of a training run's time.

mod history;

use chrono::{Days, NaiveDate};
use itertools::Itertools;
use tpusim_core::units::parse_count;
use tpusim_core::{Bandwidth, Hardware};
use tpusim_interconnect::Topology;
use tpusim_reports::text::seconds;
use tpusim_reports::{Chart, Record, Series};

use self::history::{History, Job};
use crate::fleet::is_made_of_cubes;
use crate::price::report_cost;
use crate::random::Draws;
use crate::training::Training;
use crate::{Machines, Problems, Reader};

pub(crate) const DAY: f64 = 86_400.0;
/// Zu et al. (NSDI 2024), on v4: each day 0.08% of hosts, 0.005% of cables and 0.04% of switches fail.
pub(crate) const HOST_MTBF: f64 = 1250.0 * DAY;
const LINK_MTBF: f64 = 20_000.0 * DAY;
const SWITCH_MTBF: f64 = 2500.0 * DAY;
/// A pod's optical switches. Each carries one of the 16 links across a cube's face.
const SWITCHES: f64 = 48.0;
const CUBE_CHIPS: u32 = 64;
/// Failures simulated over all runs, past which a scenario is refused.
const MAX_FAILURES: f64 = 1e8;

/// Times are in seconds, and rates are for one part.
#[derive(Clone)]
pub(crate) struct Reliability {
    host_rate: f64,
    link_rate: f64,
    switch_rate: f64,
    preemption_rate: f64,
    repair_time: f64,
    preemption_time: f64,
    detection_time: f64,
    restart_time: Option<f64>,
    checkpoint_time: Option<f64>,
    checkpoint_interval: Option<f64>,
    /// Between a host and storage, in bytes a second.
    storage_bandwidth: f64,
    /// `None` is as many as are needed.
    spares: Option<usize>,
    is_elastic: bool,
    /// The steps' own time, for a run with no count of tokens.
    duration: f64,
    start: Option<NaiveDate>,
    runs: usize,
    seed: u64,
}

/// The failures a second of a part whose mean time between them is `key`, which may be `never`.
pub(crate) fn read_rate(reader: &mut Reader, key: &str, default: f64) -> f64 {
    let mtbf = reader.with(key, |text| match text.parse::<tpusim_core::SimTime>() {
        _ if text.eq_ignore_ascii_case("never") => Ok(f64::INFINITY),
        Ok(time) if time.seconds() < 1.0 => Err("must be a second or more, or `never`".to_owned()),
        parsed => parsed.map(|time| time.seconds()).map_err(|error| error.to_string()),
    });
    mtbf.unwrap_or(default).recip()
}

impl Reliability {
    pub fn read(reader: &mut Reader) -> Self {
        let reliability = Self {
            host_rate: read_rate(reader, "reliability.host_mtbf", HOST_MTBF),
            link_rate: read_rate(reader, "reliability.link_mtbf", LINK_MTBF),
            switch_rate: read_rate(reader, "reliability.switch_mtbf", SWITCH_MTBF),
            preemption_rate: read_rate(reader, "reliability.preemption_mtbf", f64::INFINITY),
            repair_time: reader.seconds("reliability.repair_time").unwrap_or(DAY),
            preemption_time: reader.seconds("reliability.preemption_time").unwrap_or(600.0),
            detection_time: reader.seconds("reliability.detection_time").unwrap_or(300.0),
            restart_time: reader.seconds("reliability.restart_time"),
            checkpoint_time: reader.seconds("reliability.checkpoint_time"),
            checkpoint_interval: reader.positive_seconds("reliability.checkpoint_interval"),
            storage_bandwidth: reader
                .get("reliability.storage_bandwidth")
                .map_or(1e8, |it: Bandwidth| it.0.max(1.0)),
            spares: reader.with("reliability.spares", parse_count).map(|count| count as usize),
            is_elastic: reader.flag("reliability.elastic").unwrap_or(false),
            duration: reader.positive_seconds("reliability.duration").unwrap_or(30.0 * DAY),
            start: reader.with("reliability.start", |text| {
                text.parse().map_err(|_| format!("`{text}` is not a date, such as 2027-03-01"))
            }),
            runs: reader.count("reliability.runs", 100_000).unwrap_or(200),
            seed: reader.with("reliability.seed", parse_count).unwrap_or(0),
        };
        if reader.has("reliability.duration") && reader.has("training.tokens") {
            reader
                .problem("reliability.duration", "`training.tokens` sets the run's length already");
        }
        reliability
    }

    /// Daly's closed form, which leaves out waits for parts and the hosts' start-up.
    pub fn expected_goodput(&self, training: &Training, hardware: &Hardware) -> f64 {
        let job = self.job(training, hardware, 0.0, 0.0);
        job.expected_goodput(job.interval)
    }

    /// Adds to the record of the training step.
    pub fn run(
        &self,
        training: &Training,
        hardware: &Hardware,
        machines: &mut Machines,
        record: &mut Record,
    ) -> Result<(), Problems> {
        let [step, startup] =
            ["step_seconds", "startup_seconds"].map(|it| record.metric(it).unwrap_or(0.0));
        let steps = training.tokens.map(|tokens| (tokens / training.tokens_per_step()).ceil());
        let work = steps.map_or(self.duration, |steps| steps * step);
        let mut job = self.job(training, hardware, startup, step);
        if job.switch_rate > 0.0 {
            job.detour_speed = (step / detour_step_seconds(training, hardware, machines)?).min(1.0);
        }
        let failures = |interval| work / job.expected_goodput(interval) * job.failure_rate();
        if failures(job.interval) * self.runs as f64 > MAX_FAILURES {
            return Err(Problems::new(format!(
                "with a failure every {}, the runs would pass the limit of {MAX_FAILURES:e} failures: \
                 shorten the checkpoint interval or the restart, or lower reliability.runs",
                seconds(job.failure_rate().recip())
            )));
        }
        let mut draws = Draws::new(self.seed);
        let histories = (0..self.runs).map(|_| job.history(work, &mut draws));
        let histories = histories.sorted_by(|a, b| a.seconds.total_cmp(&b.seconds)).collect_vec();
        let mean =
            |of: fn(&History) -> f64| histories.iter().map(of).sum::<f64>() / self.runs as f64;
        let elapsed = mean(|it| it.seconds);
        report_cost(hardware, elapsed, record);
        record.set_metric("goodput", work / elapsed);
        let days = [0.05, 0.5, 0.95]
            .map(|share| histories[(share * self.runs as f64) as usize].seconds / DAY);
        record.set_metric("days_p5", days[0]);
        record.set_metric("days_p95", days[2]);
        for (name, days) in
            ["finish_date_p5", "finish_date", "finish_date_p95"].into_iter().zip(days)
        {
            if let Some(date) =
                self.start.and_then(|it| it.checked_add_days(Days::new(days as u64)))
            {
                record.set_metric(name, date.to_string());
            }
        }
        record.set_metric("failures", mean(|it| it.failures as f64));
        record.set_metric("lost_work_fraction", mean(|it| it.lost) / elapsed);
        record.set_metric("waiting_fraction", mean(|it| it.waiting) / elapsed);
        record.set_metric("restart_seconds", job.restart);
        record.set_metric("checkpoint_seconds", job.checkpoint);
        if job.failure_rate() > 0.0 {
            record.set_metric("best_checkpoint_interval_seconds", job.best_interval().max(step));
            record.charts.push(goodput_chart(&job));
        }
        record.assumptions.push(format!(
            "parts fail independently, by default at v4's published rates; repair ({}), detection ({}) \
             and storage ({} a host) have no public figures",
            seconds(self.repair_time),
            seconds(self.detection_time),
            Bandwidth(self.storage_bandwidth)
        ));
        Ok(())
    }

    fn job(&self, training: &Training, hardware: &Hardware, startup: f64, step: f64) -> Job {
        let (hosts, slices) = (f64::from(hardware.host_count()), f64::from(hardware.slices()));
        let topology = Topology::new(hardware);
        let links = (0..3).map(|axis| topology.cables_along(axis) as f64).sum::<f64>() * slices;
        let is_switched = is_made_of_cubes(hardware) && hardware.chips_per_slice() >= CUBE_CHIPS;
        let transfer = training.state_bytes() / (hosts * self.storage_bandwidth);
        let mut job = Job {
            slices: hardware.slices() as usize,
            breakage_rate: hosts * self.host_rate + links * self.link_rate,
            switch_rate: if is_switched { SWITCHES * slices * self.switch_rate } else { 0.0 },
            preemption_rate: slices * self.preemption_rate,
            repair: self.repair_time,
            preemption: self.preemption_time,
            restart: self.restart_time.unwrap_or(self.detection_time + startup + transfer),
            checkpoint: self.checkpoint_time.unwrap_or(transfer),
            interval: 0.0,
            spares: self.spares.unwrap_or(usize::MAX),
            is_elastic: self.is_elastic,
            detour_speed: 1.0,
        };
        job.interval = self.checkpoint_interval.unwrap_or(job.best_interval()).max(step).max(1e-3);
        job
    }
}

/// A step while a switch is down, when the rest of each face's links carry its traffic.
fn detour_step_seconds(
    training: &Training,
    hardware: &Hardware,
    machines: &mut Machines,
) -> Result<f64, Problems> {
    let mut chip = hardware.chip().clone();
    chip.link_bandwidth.0 *= 15.0 / 16.0;
    let slowed = hardware.clone().with_chip(chip).map_err(Problems::new)?;
    training.step_seconds(&slowed, machines)
}

fn goodput_chart(job: &Job) -> Chart {
    let intervals =
        (-6..=6).map(|power| job.best_interval().max(1.0) * 2f64.powf(f64::from(power) / 2.0));
    let points = intervals.map(|interval| [interval, job.expected_goodput(interval)]).collect();
    Chart {
        title: "Goodput by checkpoint interval".into(),
        x: "checkpoint_interval_seconds".into(),
        y: "goodput".into(),
        series: vec![Series {
            name: "with spares for every failure".into(),
            is_joined: true,
            points,
            labels: Vec::new(),
        }],
    }
}
