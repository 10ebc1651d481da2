//! What changed between two runs, on which line of code, and whether a gate lets it through.

mod causes;
mod gates;
mod matching;
mod render;

use itertools::Itertools;
use serde::Serialize;

pub use causes::{Cause, Finding, LineChange};
pub use gates::{Check, Gates, Scope};
use matching::Family;

use crate::Record;

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub headline: String,
    /// How the two runs differ in other things than their code. If they do, nothing is blamed and
    /// no gate is applied.
    pub incomparable: Vec<String>,
    pub checks: Vec<Check>,
    /// The largest regression first.
    pub findings: Vec<Finding>,
    pub programs: Vec<ProgramChange>,
    pub metrics: Vec<(String, Change)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Change {
    pub base: f64,
    pub head: f64,
}

/// A program, or all those that share a name. Time and bytes sent are for one call.
#[derive(Debug, Serialize)]
pub struct ProgramChange {
    pub name: String,
    pub base_name: String,
    pub calls: Change,
    pub compiles: Change,
    pub seconds: Change,
    pub peak_hbm_bytes: Change,
    pub sent_bytes: Change,
}

impl Change {
    pub fn difference(self) -> f64 {
        self.head - self.base
    }

    /// Infinite for a rise from nothing.
    pub fn relative(self) -> f64 {
        if self.is_none() { 0.0 } else { self.difference() / self.base.abs() }
    }

    /// The order in which times are summed can move their last digits.
    pub fn is_none(self) -> bool {
        self.difference().abs() <= 1e-9 * self.base.abs()
    }
}

impl ProgramChange {
    /// The time that all the head's calls take beyond all the base's.
    fn added_seconds(&self) -> f64 {
        self.calls.head * self.seconds.head - self.calls.base * self.seconds.base
    }
}

impl Comparison {
    pub fn new(base: &Record, head: &Record, gates: &Gates) -> Self {
        let incomparable = differences(base, head);
        let (families, unchanged) = matching::families(base, head);
        let time = time_metric(head).and_then(|name| change_of(name, base, head));
        let memory = change_of("peak_hbm_bytes", base, head);
        let total = base.programs.iter().map(|program| program.total_seconds()).sum();
        let programs = families.iter().map(Family::change).collect_vec();

        let (mut findings, mut checks) = (Vec::new(), Vec::new());
        if incomparable.is_empty() {
            findings = families.iter().flat_map(causes::explain).collect();
            causes::rank(&mut findings, total, memory.map_or(0.0, |it| it.base));
            checks = gates.check_rises([time, memory], &programs, &unchanged);
            checks.extend(gates.check_compiles(&programs, total));
        }
        let metrics = head
            .metrics
            .keys()
            .filter_map(|name| Some((name.clone(), change_of(name, base, head)?)))
            .collect();
        let headline = render::headline(&incomparable, &findings, time, memory);
        Self { headline, incomparable, checks, findings, programs, metrics }
    }

    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }
}

/// The metric that says how long a record's workload takes.
fn time_metric(record: &Record) -> Option<&'static str> {
    const NAMES: [&str; 4] = ["step_seconds", "seconds", "tpot_p50_seconds", "wait_mean_seconds"];
    NAMES.into_iter().find(|name| record.metric(name).is_some())
}

fn change_of(name: &str, base: &Record, head: &Record) -> Option<Change> {
    Some(Change { base: base.metric(name)?, head: head.metric(name)? })
}

fn differences(base: &Record, head: &Record) -> Vec<String> {
    let setting = |record: &Record| {
        let hardware = &record.hardware;
        let figures = hardware
            .overrides
            .iter()
            .sorted()
            .map(|(name, value)| format!("{name} = {value}"))
            .join(", ");
        let listed = |text: String| if text.is_empty() { "none".to_owned() } else { text };
        [
            (
                "hardware",
                format!(
                    "{} x {}{}",
                    hardware.slices,
                    hardware.slice,
                    if hardware.twisted { ", twisted" } else { "" }
                ),
            ),
            ("calibration or overridden figures", listed(figures)),
            ("faults", listed(record.faults.join("; "))),
            ("backend", record.backend.clone()),
            ("tpusim version", record.version.clone()),
            ("kind of result", time_metric(record).unwrap_or("none").to_owned()),
        ]
    };
    let pairs = setting(base).into_iter().zip(setting(head)).filter(|(base, head)| base != head);
    pairs.map(|((what, base), (_, head))| format!("{what}: {base}, then {head}")).collect()
}
