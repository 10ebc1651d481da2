//! The record of what a run's control flow did, which timing needs.

use std::collections::BTreeMap;

use tpusim_ir::OpId;

/// What a run's control flow did. An op that never ran is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Observed {
    pub loops: BTreeMap<OpId, Trips>,
    pub branches: BTreeMap<OpId, Branches>,
    /// The operands that steered a Pallas kernel when it first ran with all of them known.
    pub kernels: BTreeMap<OpId, Vec<Vec<i64>>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Trips {
    /// How often the loop was entered.
    pub runs: u64,
    /// Over all runs, on the device that took the most.
    pub iterations: u64,
    /// In some run the condition was unknown. The body then ran once more, and that is counted.
    pub unknown: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Branches {
    /// How often any device took each branch.
    pub taken: Vec<u64>,
    /// In some run the index was unknown. Every branch then ran, and none is counted.
    pub unknown: bool,
}

impl Observed {
    pub(super) fn add_trips(&mut self, op: Option<OpId>, trips: Trips) {
        if let Some(total) = op.map(|op| self.loops.entry(op).or_default()) {
            total.runs += trips.runs;
            total.iterations += trips.iterations;
            total.unknown |= trips.unknown;
        }
    }

    pub(super) fn add_branches(&mut self, op: Option<OpId>, taken: &[u64], unknown: bool) {
        if let Some(total) = op.map(|op| self.branches.entry(op).or_default()) {
            total.taken.resize(taken.len(), 0);
            total.taken.iter_mut().zip(taken).for_each(|(total, count)| *total += count);
            total.unknown |= unknown;
        }
    }
}
