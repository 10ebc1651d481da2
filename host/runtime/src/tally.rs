//! The launches of some stretch of a run, by program.

use std::sync::Arc;

use indexmap::IndexMap;
use tpusim_core::{Hardware, NetworkUse, SimTime, Timing, Traffic};
use tpusim_reports::Record;

use crate::{Profile, Program, finish_record};

#[derive(Default)]
pub(crate) struct Tally {
    /// By the programs' fingerprints, in the order of their first launches.
    pub profiles: IndexMap<u64, Profile>,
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
    pub fn with_starts() -> Self {
        Self { elapsed: Some(SimTime::ZERO), ..Self::default() }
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
        let mut record = Record { network: self.network(hardware), ..heading };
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
