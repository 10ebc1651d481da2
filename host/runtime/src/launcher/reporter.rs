//! A client's end of the reports.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use super::reports::{Entry, Report};
use super::wire::{Hello, Wire};
use crate::{Fault, Profile, Record, Result};

/// Launches this close together are reported together, since a write costs more than a small one.
const BATCH_TIME: Duration = Duration::from_millis(2);

pub(crate) struct Reporter {
    wire: Wire,
    /// The profiles with launches to report, and whether more than their number changed.
    unreported: BTreeMap<usize, bool>,
    last_write: Instant,
}

impl Reporter {
    pub fn connect(address: &str) -> Result<Self> {
        let wire = Wire::connect(address, &Hello::Reports)?;
        Ok(Self { wire, unreported: BTreeMap::new(), last_write: Instant::now() })
    }

    pub fn launched(&mut self, index: usize, has_changed: bool, profiles: &IndexMap<u64, Profile>) {
        *self.unreported.entry(index).or_default() |= has_changed;
        if profiles[index].calls() == 1 || self.last_write.elapsed() > BATCH_TIME {
            self.flush(profiles);
        }
    }

    pub fn injected(&mut self, fault: Fault) {
        self.write(&[Report::Injected(fault.to_string())]);
    }

    pub fn flush(&mut self, profiles: &IndexMap<u64, Profile>) {
        if self.unreported.is_empty() {
            return;
        }
        let report = |(index, has_changed): (usize, bool)| {
            let (&fingerprint, profile) =
                profiles.get_index(index).expect("profiles are never removed");
            let entry = || Entry {
                program: profile.program(),
                assumptions: profile.assumptions().to_vec(),
            };
            Report::Launched {
                fingerprint,
                calls: profile.calls(),
                entry: has_changed.then(entry).map(Box::new),
            }
        };
        let reports: Vec<_> =
            std::mem::take(&mut self.unreported).into_iter().map(report).collect();
        self.write(&reports);
    }

    pub fn finish(mut self, last: Record) {
        self.write(&[Report::Closed(Box::new(last))]);
    }

    fn write(&mut self, reports: &[Report]) {
        // A process may outlive its launcher; it runs on, and nobody wants its record.
        let _ = reports.iter().try_for_each(|report| self.wire.send(report, &[]));
        self.last_write = Instant::now();
    }
}
