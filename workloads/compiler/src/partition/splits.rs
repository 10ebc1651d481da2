//! The few ways in which a program cuts its arrays, each kept once and known by a number.

use std::ops::Index;

use rustc_hash::FxHashMap;
use tpusim_ir::{TensorType, Value};

use crate::sharding::{Shardings, Split};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SplitId(u32);

pub(super) const REPLICATED: SplitId = SplitId(0);

pub(super) struct Splits<'a> {
    shardings: &'a Shardings,
    all: Vec<Split>,
    ids: FxHashMap<Split, SplitId>,
    of_slots: Vec<Option<SplitId>>,
}

impl<'a> Splits<'a> {
    pub fn new(shardings: &'a Shardings) -> Self {
        let of_slots = vec![None; shardings.slot_count()];
        let mut splits = Self { shardings, all: Vec::new(), ids: FxHashMap::default(), of_slots };
        splits.id(&Split::default());
        splits
    }

    pub fn id(&mut self, split: &Split) -> SplitId {
        self.ids.get(split).copied().unwrap_or_else(|| {
            let id = SplitId(self.all.len() as u32);
            self.ids.insert(split.clone(), id);
            self.all.push(split.clone());
            id
        })
    }

    /// What propagation chose for a value.
    pub fn of(&mut self, value: Value) -> SplitId {
        self.of_slot(self.shardings.slot(value))
    }

    pub fn of_slot(&mut self, slot: Option<u32>) -> SplitId {
        let Some(slot) = slot else { return REPLICATED };
        self.of_slots[slot as usize].unwrap_or_else(|| {
            let id = self.id(&self.shardings.split(slot));
            *self.of_slots[slot as usize].insert(id)
        })
    }

    /// One device's part of an array.
    pub fn tile(&self, whole: &TensorType, split: SplitId) -> TensorType {
        let dims = self.shardings.atoms().tile_dims(&whole.dims, &self[split]);
        TensorType { dtype: whole.dtype, dims }
    }
}

impl Index<SplitId> for Splits<'_> {
    type Output = Split;

    fn index(&self, split: SplitId) -> &Split {
        &self.all[split.0 as usize]
    }
}
