//! `[fleet]`: a queue of jobs with priorities, on pods whose hosts fail.

mod jobs;
mod pods;
mod scheduler;

use tpusim_core::units::parse_count;
use tpusim_core::{Generation, Hardware};
use tpusim_reports::{Chart, Record};

use self::jobs::Jobs;
use crate::reliability::{DAY, HOST_MTBF, read_rate};
use crate::{Problems, Reader};

/// Each slice of the hardware is a pod. Times are in seconds.
pub(crate) struct Fleet {
    jobs: Jobs,
    /// Any cubes of a pod can be joined into a slice; if not, they must be neighbours.
    is_optical: bool,
    /// A job may evict those of lower priority.
    preempts: bool,
    /// A job may start while one ahead of it cannot.
    backfills: bool,
    host_rate: f64,
    repair_time: f64,
    /// What a job loses when it is evicted or its host fails.
    restart_time: f64,
    seed: u64,
}

/// Whether the generation's pods are 4x4x4 cubes joined by optical switches.
pub(crate) fn is_made_of_cubes(hardware: &Hardware) -> bool {
    matches!(hardware.generation(), Generation::V4 | Generation::V5p | Generation::Tpu7x)
}

impl Fleet {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        let has_switches = hardware.is_none_or(is_made_of_cubes);
        let is_optical = reader.flag("fleet.optical").unwrap_or(has_switches);
        if is_optical && !has_switches {
            reader.problem("fleet.optical", "only v4, v5p and 7x pods have optical switches");
        }
        if reader.has("faults") {
            reader.problem("faults", "a fleet draws its own failures: see `fleet.host_mtbf`");
        }
        Some(Self {
            is_optical,
            preempts: reader.flag("fleet.preempt").unwrap_or(true),
            backfills: reader.flag("fleet.backfill").unwrap_or(true),
            host_rate: read_rate(reader, "fleet.host_mtbf", HOST_MTBF),
            repair_time: reader.seconds("fleet.repair_time").unwrap_or(DAY),
            restart_time: reader.seconds("fleet.restart_time").unwrap_or(600.0),
            seed: reader.with("fleet.seed", parse_count).unwrap_or(0),
            jobs: Jobs::read(reader, hardware)?,
        })
    }

    pub fn run(&self, hardware: &Hardware, record: &mut Record) -> Result<(), Problems> {
        let outcome = scheduler::simulate(self, hardware)?;
        let capacity = f64::from(hardware.chip_count()) * outcome.seconds;
        record.set_metric("wait_mean_seconds", outcome.waits.mean());
        record.set_metric("wait_p50_seconds", outcome.waits.percentile(50.0));
        record.set_metric("wait_p99_seconds", outcome.waits.percentile(99.0));
        for (priority, waits) in
            outcome.waits_by_priority.iter().rev().filter(|_| outcome.waits_by_priority.len() > 1)
        {
            record.set_metric(&format!("priority_{priority}_wait_mean_seconds"), waits.mean());
        }
        record.set_metric("utilisation", outcome.busy / capacity);
        record.set_metric("fragmented_fraction", outcome.fragmented / capacity);
        record.set_metric("jobs_finished", outcome.finished);
        record.set_metric("jobs_waiting", outcome.waiting);
        record.set_metric("evictions", outcome.evictions);
        record.set_metric("host_failures", outcome.failures);
        crate::price::report_cost(hardware, outcome.seconds, record);
        let by_priority = outcome.waits_by_priority.iter().rev();
        let series =
            by_priority.map(|(priority, waits)| waits.curve(&format!("priority {priority}")));
        let (title, x, y) = ("Waits".into(), "percentile".into(), "wait_seconds".into());
        record.charts.push(Chart { title, x, y, series: series.collect() });
        record.assumptions.push(
            "no fleet's waits are public, so these are checked only against queueing theory".into(),
        );
        if outcome.waiting > 0 {
            record
                .assumptions
                .push("a job that never started counts with its wait up to the end".into());
        }
        Ok(())
    }
}
