//! What changed between two runs, on which line of code, and whether a gate lets it through.

mod causes;
mod matching;
mod render;

use itertools::Itertools;
use serde::Serialize;

pub use causes::{Cause, Finding, LineChange};
use matching::Family;

use crate::Record;

/// The rises that fail, as fractions. Without either, nothing fails.
#[derive(Clone, Debug, Default)]
pub struct Gates {
    pub time: Option<f64>,
    pub memory: Option<f64>,
    pub scope: Scope,
}

/// What the gates apply to.
#[derive(Clone, Debug, Default)]
pub enum Scope {
    /// The run's time and its peak of HBM.
    #[default]
    Overall,
    /// One call of each program that both runs have.
    EachProgram,
    /// One call of each of these programs, by their names in either run.
    Programs(Vec<String>),
}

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

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub passed: bool,
    pub detail: String,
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

impl Comparison {
    pub fn new(base: &Record, head: &Record, gates: &Gates) -> Self {
        let incomparable = differences(base, head);
        let (families, unchanged) = matching::families(base, head);
        let time = time_metric(head).and_then(|name| change_of(name, base, head));
        let memory = change_of("peak_hbm_bytes", base, head);
        let total = base.programs.iter().map(|program| program.total_seconds()).sum();

        let mut findings = Vec::new();
        if incomparable.is_empty() {
            findings = families.iter().flat_map(causes::explain).collect();
            causes::rank(&mut findings, total, memory.map_or(0.0, |it| it.base));
        }
        let programs = families.iter().map(Family::change).collect_vec();
        let metrics = head
            .metrics
            .keys()
            .filter_map(|name| Some((name.clone(), change_of(name, base, head)?)))
            .collect();
        let mut comparison = Self {
            headline: String::new(),
            incomparable,
            checks: Vec::new(),
            findings,
            programs,
            metrics,
        };
        if comparison.incomparable.is_empty() {
            comparison.checks = comparison.check(gates, [time, memory], &unchanged, total);
        }
        comparison.headline = comparison.describe(time, memory);
        comparison
    }

    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }

    /// `overall` is the change in time and in memory; `total` is the time of the base's programs.
    fn check(
        &self,
        gates: &Gates,
        overall: [Option<Change>; 2],
        unchanged: &[&str],
        total: f64,
    ) -> Vec<Check> {
        let both = |subject: &str, changes: [Option<Change>; 2]| {
            let gated = [("time", gates.time), ("memory", gates.memory)].into_iter().zip(changes);
            gated
                .filter_map(|((what, limit), change)| {
                    Some(Check::of_rise(format!("{subject} {what}"), change?, limit?))
                })
                .collect_vec()
        };
        let of_program =
            |it: &ProgramChange| both(&it.name, [Some(it.seconds), Some(it.peak_hbm_bytes)]);
        let in_both =
            || self.programs.iter().filter(|it| it.calls.base > 0.0 && it.calls.head > 0.0);
        let of_named = |name: &String| {
            let mut checks = in_both()
                .filter(|it| [&it.name, &it.base_name].contains(&name))
                .flat_map(of_program)
                .collect_vec();
            if checks.is_empty() {
                let passed = unchanged.contains(&name.as_str());
                let detail = if passed { "no change" } else { "it did not run in both" }.to_owned();
                checks.push(Check { name: name.clone(), passed, detail });
            }
            checks
        };
        let mut checks = match &gates.scope {
            Scope::Overall => both("overall", overall),
            Scope::EachProgram => in_both().flat_map(of_program).collect(),
            Scope::Programs(names) => names.iter().flat_map(of_named).collect(),
        };
        // Compiling takes no time on the devices, but it holds a real run up for far longer.
        let matters = |it: &&ProgramChange| {
            gates.time.is_some_and(|limit| it.calls.base * it.seconds.base > limit * total)
        };
        checks.extend(in_both().filter(matters).filter(|it| it.compiles.difference() > 0.0).map(
            |it| Check {
                name: format!("{} compiles", it.name),
                passed: false,
                detail: format!("{} times, up from {}", it.compiles.head, it.compiles.base),
            },
        ));
        checks
    }
}

impl Check {
    fn of_rise(name: String, change: Change, limit: f64) -> Self {
        let detail = format!(
            "{}, and the limit is {}",
            render::signed_percent(change.relative()),
            render::signed_percent(limit)
        );
        Self { name, passed: change.relative() <= limit, detail }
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
