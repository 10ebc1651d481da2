//! The launches of some stretch of a run, by program.

use std::sync::Arc;

use indexmap::IndexMap;
use itertools::Itertools;
use tpusim_core::{Fault, Hardware, NetworkUse, SimTime, Timing, Traffic};
use tpusim_reports::Record;

use crate::{Profile, Program};

/// How many programs of a record keep their timelines.
const TIMELINES_KEPT: usize = 8;

pub(crate) struct Tally {
    /// By the programs' fingerprints, in the order of their first launches.
    pub profiles: IndexMap<u64, Profile>,
    /// Those that the stretch began with, and those injected since, repaired or not.
    pub faults: Vec<Fault>,
    /// The time of the launches so far, if the tally notes when each began.
    elapsed: Option<SimTime>,
}

/// One launch of a program.
pub(crate) struct Launched<'a> {
    pub program: &'a Program,
    pub timing: &'a Arc<Timing>,
    /// The plan's parameters that were not observed.
    pub assumed: &'a [usize],
    /// Whether it is the first since the program was compiled.
    pub is_first: bool,
}

impl Tally {
    pub fn new(faults: &[Fault]) -> Self {
        Self { profiles: IndexMap::new(), faults: faults.to_vec(), elapsed: None }
    }

    pub fn with_starts(faults: &[Fault]) -> Self {
        Self { elapsed: Some(SimTime::ZERO), ..Self::new(faults) }
    }

    /// Returns the profile's index, and whether more than its number of calls has changed.
    pub fn add(
        &mut self,
        &Launched { program, timing, assumed, is_first }: &Launched,
    ) -> (usize, bool) {
        let Program { module, compiled, .. } = program;
        let entry = self.profiles.entry(program.fingerprint());
        let index = entry.index();
        let profile = entry.and_modify(|known| {
            if is_first {
                known.add_compile()
            }
        });
        let profile = profile.or_insert_with(|| Profile::new(module, compiled));
        let mut has_changed = profile.add(timing) || is_first;
        if let Some(elapsed) = &mut self.elapsed {
            profile.add_start(*elapsed);
            *elapsed += timing.total;
        }
        for &parameter in assumed {
            has_changed |= profile.assume(compiled.describe_assumption(module, parameter));
        }
        (index, has_changed)
    }

    pub fn record(&self, heading: Record, hardware: &Hardware) -> Record {
        let faults = self.faults.iter().map(Fault::to_string).collect();
        let mut record = Record { network: self.network(hardware), faults, ..heading };
        for profile in self.profiles.values() {
            record.programs.push(profile.program());
            record.assumptions.extend_from_slice(profile.assumptions());
        }
        finish_record(&mut record);
        record
    }

    pub fn network(&self, hardware: &Hardware) -> NetworkUse {
        let (mut traffic, mut time) = (Traffic::default(), SimTime::ZERO);
        for totals in self.profiles.values().map(Profile::totals) {
            traffic.add(&totals.traffic, 1);
            time += totals.total;
        }
        tpusim_interconnect::network_use(hardware, &traffic, time)
    }
}

/// Sets the metrics of a record of launched programs, and drops repeated assumptions.
pub(crate) fn finish_record(record: &mut Record) {
    // Threads and processes launch in no fixed order, so the record takes its own.
    let total = tpusim_reports::Program::total_seconds;
    record.programs.sort_by(|a, b| total(b).total_cmp(&total(a)).then_with(|| a.name.cmp(&b.name)));
    let shorter = record.programs.iter_mut().skip(TIMELINES_KEPT);
    shorter.filter(|it| it.start_seconds.is_empty()).for_each(|it| it.timeline.clear());
    let programs = &record.programs;
    let seconds = programs.iter().fold(0.0, |sum, it| sum + total(it));
    let launches: u64 = programs.iter().map(|program| program.calls).sum();
    let compiles: u64 = programs.iter().map(|program| program.compiles).sum();
    let peak = programs.iter().map(|program| program.peak_hbm_bytes).max().unwrap_or(0);
    record.set_metric("seconds", seconds);
    record.set_metric("peak_hbm_bytes", peak);
    record.set_metric("fits", peak <= record.hardware.device_hbm_bytes);
    record.set_metric("launches", launches);
    record.set_metric("compiles", compiles);
    record.assumptions = std::mem::take(&mut record.assumptions).into_iter().unique().collect();
}
