//! Decides how every value is cut across devices, as Shardy does.

mod atoms;
mod factors;
mod solver;
mod ties;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tpusim_ir::{OpId, SecondaryMap, Sharding, Value};

pub(crate) use atoms::{AtomSet, Atoms, Axes, Split};
pub(crate) use factors::{Share, compose, project};
use solver::Solver;
pub(crate) use ties::propagate;

/// How every value is cut.
#[derive(Default)]
pub(crate) struct Shardings {
    solver: Solver,
    slots: SecondaryMap<Value, Option<u32>>,
    /// For a manual computation's parameter or a result of its body, the slot on the far side.
    boundaries: FxHashMap<(OpId, usize), u32>,
    /// `None` is replication.
    pub parameters: Vec<Option<Arc<Sharding>>>,
    pub results: Vec<Option<Arc<Sharding>>>,
    pub result_slots: Vec<Option<u32>>,
}

impl Shardings {
    pub fn atoms(&self) -> &Atoms {
        &self.solver.atoms
    }

    /// Inside a manual computation, this leaves out the manual axes.
    pub fn of(&self, value: Value) -> Split {
        self.slot(value).map_or_else(Split::default, |slot| self.split(slot))
    }

    /// Values with the same slot are cut alike, and one without is replicated.
    pub fn slot(&self, value: Value) -> Option<u32> {
        self.slots[value]
    }

    pub fn slot_count(&self) -> usize {
        self.solver.slots.len()
    }

    /// The one device that holds a value, if its sharding is maximal.
    pub fn device_of(&self, value: Value) -> Option<u32> {
        self.solver.slots[self.slots[value]? as usize].device
    }

    /// The slot of a manual computation's `index`th operand or, counting on, of its body's result.
    pub fn boundary(&self, op: OpId, index: usize) -> Option<u32> {
        self.boundaries.get(&(op, index)).copied()
    }

    pub fn split(&self, slot: u32) -> Split {
        let slot = &self.solver.slots[slot as usize];
        let dims = if slot.used == 0 { &[] } else { &self.solver.dims[slot.dims.clone()] };
        Split::new(dims.iter().map(|dim| dim.axes), slot.unreduced)
    }
}
