//! Makes the slots of values, and fills them with what the program states.

use std::sync::Arc;

use itertools::izip;
use tpusim_ir::{Port, Sharding, Value};

use super::Ties;
use crate::sharding::solver::{Dimension, Slot, Solver};
use crate::sharding::{AtomSet, Axes};

impl Ties<'_> {
    pub(super) fn slot(&self, value: Value) -> Option<u32> {
        self.shardings.slots[self.flow.source(value)]
    }

    pub(super) fn new_slot(&mut self, like: Value) -> u32 {
        let Solver { slots, dims, .. } = &mut self.shardings.solver;
        let range = dims.len()..dims.len() + self.module[like].rank();
        dims.resize(range.end, Dimension::default());
        slots.push(Slot {
            dims: range,
            used: 0,
            banned: 0,
            unreduced: 0,
            is_annotated: false,
            device: None,
        });
        slots.len() as u32 - 1
    }

    pub(super) fn define(&mut self, value: Value) -> u32 {
        let fixed = self.fixed_slot(value, self.module.shardings[value].as_ref());
        let slot = fixed.unwrap_or_else(|| self.define_own(value));
        *self.shardings.slots[value].insert(slot)
    }

    /// With a slot that the caller may annotate again.
    pub(super) fn define_own(&mut self, value: Value) -> u32 {
        let mut slot = self.new_slot(value);
        if let Some(&group) = self.groups.get(&value) {
            let first = *self.group_slots.entry(group).or_insert(slot);
            if self.shardings.solver.slots[first as usize].dims.len() == self.module[value].rank() {
                slot = first;
            }
        }
        self.shardings.slots[value] = Some(slot);
        if let Some(sharding) = &self.module.shardings[value] {
            self.annotate(slot, sharding, 0);
        }
        slot
    }

    /// A sharding that is closed for good needs only one slot, however many values have it.
    pub(super) fn fixed_slot(
        &mut self,
        value: Value,
        sharding: Option<&Arc<Sharding>>,
    ) -> Option<u32> {
        let sharding = sharding.filter(|it| it.dims.len() == self.module[value].rank())?;
        if self.groups.contains_key(&value) {
            return None;
        }
        self.fixed.get(&Arc::as_ptr(sharding)).copied().or_else(|| {
            sharding.dims.iter().all(|dim| !dim.open && dim.priority.is_none()).then(|| {
                let slot = self.new_slot(value);
                self.annotate(slot, sharding, 0);
                self.fixed.insert(Arc::as_ptr(sharding), slot);
                slot
            })
        })
    }

    pub(super) fn annotate_port(&mut self, slot: u32, port: &Port, is_free: bool) -> u32 {
        match &port.sharding {
            Some(sharding) => self.annotate(slot, sharding, 0),
            None if is_free => {}
            None => self.clear(slot),
        }
        slot
    }

    /// Makes the slot replicated for good.
    pub(super) fn clear(&mut self, slot: u32) {
        let Solver { slots, dims, .. } = &mut self.shardings.solver;
        let slot = &mut slots[slot as usize];
        dims[slot.dims.clone()].fill(Dimension { axes: Axes::default(), is_closed: true });
        (slot.used, slot.unreduced, slot.is_annotated) = (0, 0, true);
    }

    /// Sets a slot to `sharding` less the atoms in `hidden`.
    pub(super) fn annotate(&mut self, id: u32, sharding: &Sharding, hidden: AtomSet) {
        let Solver { atoms, slots, dims, .. } = &mut self.shardings.solver;
        let slot = &mut slots[id as usize];
        let mut import = |axes| atoms.import(&sharding.mesh, axes).only(!hidden);
        (slot.used, slot.is_annotated, slot.device) = (0, true, sharding.mesh.maximal_partition());
        slot.unreduced = import(&sharding.unreduced).set();
        slot.banned = import(&sharding.replicated).set() | slot.unreduced | hidden;
        for (index, stated) in izip!(slot.dims.clone(), &sharding.dims) {
            let axes = import(&stated.axes).only(!slot.used);
            dims[index] = Dimension { axes, is_closed: !stated.open };
            if let Some(priority @ 1..) = stated.priority {
                self.postponed.push((priority, id, index, dims[index]));
                dims[index] = Dimension { axes: Axes::default(), is_closed: true };
                slot.banned |= axes.set();
            } else {
                slot.used |= axes.set();
            }
        }
    }
}
