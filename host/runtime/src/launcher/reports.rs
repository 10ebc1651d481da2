//! What clients report, and how the launcher makes one record of it.

use indexmap::IndexMap;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tpusim_reports::{Program, Record};

use super::wire::Wire;
use crate::tally::finish_record;

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// Figures are over all launches so far, so they do not depend on when reports are sent.
    /// `entry` is left out when only the number of calls has changed.
    Launched { fingerprint: u64, calls: u64, entry: Option<Box<Entry>> },
    /// A fault that the program itself injected.
    Injected(String),
    /// A record without programs: the network, start-up and what was observed.
    Closed(Box<Record>),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Entry {
    pub program: Program,
    pub assumptions: Vec<String>,
}

/// The latest of what one client has reported.
#[derive(Default)]
pub(super) struct Received {
    entries: IndexMap<u64, Entry>,
    faults: Vec<String>,
    last: Record,
}

impl Received {
    /// Reads to the end, or to a report that a dying process left unfinished.
    pub fn read_all(mut wire: Wire) -> Self {
        let mut received = Self::default();
        while let Ok((report, _)) = wire.receive() {
            match report {
                Report::Launched { fingerprint, calls, entry } => {
                    let known = received.entries.entry(fingerprint).or_default();
                    if let Some(entry) = entry {
                        *known = *entry;
                    }
                    known.program.calls = calls;
                }
                Report::Injected(fault) => received.faults.push(fault),
                Report::Closed(last) => received.last = *last,
            }
        }
        received
    }

    fn seconds(&self) -> f64 {
        self.entries.values().map(|entry| entry.program.total_seconds()).sum()
    }
}

/// Clients are taken busiest first, so the record does not depend on who connected when. Each has
/// a machine of its own; the network and start-up shown are the first one's.
pub(super) fn merge(mut record: Record, mut clients: Vec<Received>) -> Record {
    clients.sort_by(|a, b| {
        b.seconds().total_cmp(&a.seconds()).then_with(|| a.entries.keys().cmp(b.entries.keys()))
    });
    let last =
        clients.first_mut().map(|client| std::mem::take(&mut client.last)).unwrap_or_default();
    let injected = clients.iter().flat_map(|client| &client.faults);
    record.faults.extend(injected.sorted().dedup().cloned());

    // The same program, taking the same time, is one entry however many processes ran it.
    let mut programs = IndexMap::<(u64, u64), Program>::new();
    for (fingerprint, entry) in clients.into_iter().flat_map(|client| client.entries) {
        record.assumptions.extend(entry.assumptions);
        let Program { calls, compiles, .. } = entry.program;
        let key = (fingerprint, entry.program.seconds.to_bits());
        programs
            .entry(key)
            .and_modify(|known| {
                (known.calls, known.compiles) = (known.calls + calls, known.compiles + compiles)
            })
            .or_insert(entry.program);
    }
    record.programs = programs.into_values().collect_vec();
    record.assumptions.extend(last.assumptions);
    finish_record(&mut record);
    record.metrics.extend(last.metrics);
    Record { network: last.network, observed: last.observed, ..record }
}
