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
        let mut slot = self.new_slot(value);
        if let Some(&group) = self.groups.get(&value) {
            let first = *self.group_slots.entry(group).or_insert(slot);
            if self.shardings.solver.slots[first as usize].dims.len() == self.module[value].rank() {
                slot = first;
            }
        }
        self.shardings.slots[value] = Some(slot);
        if let Some(sharding) = &self.module.shardings[value] {
            self.annotate_shared(slot, sharding);
        }
        slot
    }

    /// Values often share one sharding, whose atoms are then looked up once.
    fn annotate_shared(&mut self, id: u32, sharding: &Arc<Sharding>) {
        let Solver { slots, dims, .. } = &mut self.shardings.solver;
        let own = slots[id as usize].dims.clone();
        if let Some((like, known)) = self.imported.get(&Arc::as_ptr(sharding))
            && known.len() == own.len()
        {
            dims[own.clone()].copy_from_slice(known);
            slots[id as usize] = Slot { dims: own, ..*like };
            return;
        }
        self.annotate(id, sharding, 0);
        if self.postponed.is_empty() {
            let Solver { slots, dims, .. } = &self.shardings.solver;
            let like = Slot { dims: 0..0, ..slots[id as usize] };
            self.imported.insert(Arc::as_ptr(sharding), (like, dims[own].into()));
        }
    }

    pub(super) fn annotate_port(&mut self, slot: u32, port: &Port, is_free: bool) {
        match &port.sharding {
            Some(sharding) => self.annotate_shared(slot, sharding),
            None if is_free => {}
            None => self.clear(slot),
        }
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
