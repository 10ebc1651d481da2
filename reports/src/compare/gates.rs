//! The limits that a change must keep to, and the checks that they make.

use serde::Serialize;

use super::render::signed_percent;
use super::{Change, ProgramChange};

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
pub struct Check {
    pub name: String,
    pub passed: bool,
    pub detail: String,
}

impl Gates {
    /// `overall` is the change in the run's time and in its memory.
    pub(super) fn check_rises(
        &self,
        overall: [Option<Change>; 2],
        changed: &[ProgramChange],
        unchanged: &[&str],
    ) -> Vec<Check> {
        match &self.scope {
            Scope::Overall => self.check_time_and_memory("overall", overall),
            Scope::EachProgram => in_both(changed).flat_map(|it| self.check_program(it)).collect(),
            Scope::Programs(names) => {
                names.iter().flat_map(|name| self.check_named(name, changed, unchanged)).collect()
            }
        }
    }

    /// Compiling takes no time on the devices, but it holds a real run up for far longer. So more
    /// of it fails, for a program whose share of `base_seconds` is above the limit on time.
    pub(super) fn check_compiles(
        &self,
        changed: &[ProgramChange],
        base_seconds: f64,
    ) -> Vec<Check> {
        let matters = |it: &ProgramChange| {
            self.time.is_some_and(|limit| it.calls.base * it.seconds.base > limit * base_seconds)
        };
        let recompiled =
            in_both(changed).filter(|it| matters(it) && it.compiles.difference() > 0.0);
        let failure = |it: &ProgramChange| Check {
            name: format!("{} compiles", it.name),
            passed: false,
            detail: format!("{} times, up from {}", it.compiles.head, it.compiles.base),
        };
        recompiled.map(failure).collect()
    }

    fn check_named(&self, name: &str, changed: &[ProgramChange], unchanged: &[&str]) -> Vec<Check> {
        let named = in_both(changed).filter(|it| it.name == name || it.base_name == name);
        let mut checks: Vec<_> = named.flat_map(|it| self.check_program(it)).collect();
        if checks.is_empty() {
            let passed = unchanged.contains(&name);
            let detail = if passed { "no change" } else { "it did not run in both" }.to_owned();
            checks.push(Check { name: name.to_owned(), passed, detail });
        }
        checks
    }

    fn check_program(&self, program: &ProgramChange) -> Vec<Check> {
        let changes = [Some(program.seconds), Some(program.peak_hbm_bytes)];
        self.check_time_and_memory(&program.name, changes)
    }

    fn check_time_and_memory(&self, subject: &str, changes: [Option<Change>; 2]) -> Vec<Check> {
        let gated = [("time", self.time), ("memory", self.memory)].into_iter().zip(changes);
        let checks = gated.filter_map(|((what, limit), change)| {
            Some(Check::of_rise(format!("{subject} {what}"), change?.relative(), limit?))
        });
        checks.collect()
    }
}

impl Check {
    fn of_rise(name: String, rise: f64, limit: f64) -> Self {
        let detail =
            format!("{}, and the limit is {}", signed_percent(rise), signed_percent(limit));
        Self { name, passed: rise <= limit, detail }
    }
}

fn in_both(programs: &[ProgramChange]) -> impl Iterator<Item = &ProgramChange> {
    programs.iter().filter(|it| it.calls.base > 0.0 && it.calls.head > 0.0)
}
