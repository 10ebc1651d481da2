//! Unreduced arrays, of which each device along some axes holds one term of a sum.
//!
//! Global code computes with the sum. Where devices see the array, as a result or in a `shard_map`,
//! its terms are traced back through linear ops to where they were made. If that leads nowhere, the
//! first device gets the whole sum and the others zeros, which has the same meaning.

use std::sync::Arc;

use tpusim_ir::{AxisRef, BinaryOp, DType, Dims, Op, OpKind, Sharding, UnaryOp, Value};

use super::Lowering;
use crate::error::Result;
use crate::plan::{Slot, Slots};
use crate::tensor::Tensor;

/// Each device's own term takes a whole array's work, so it is computed only up to this many
/// elements over all devices.
const MOST_ELEMENTS: usize = 1 << 24;
/// How many ops are looked through for one array.
const MOST_OPS: usize = 64;
/// How far back a sharding is looked for.
const MOST_STEPS: usize = 4;

/// What the program says of a value that enters global code.
pub(super) struct Arrival {
    sharding: Arc<Sharding>,
    terms: Slot,
}

impl Lowering<'_> {
    /// Notes a value's sharding and its devices' terms, and returns their sum.
    pub(super) fn arrive(
        &mut self,
        value: Value,
        terms: Slot,
        sharding: Arc<Sharding>,
    ) -> Result<Slot> {
        let sum = if sharding.unreduced.is_empty() {
            terms
        } else {
            self.all_sum(terms, &self.groups_along(&sharding.mesh, &sharding.unreduced))?
        };
        self.arrivals.insert(value, Arrival { sharding, terms });
        Ok(sum)
    }

    /// What devices hold of `value` under `sharding`.
    pub(super) fn terms(&mut self, value: Value, sharding: &Sharding) -> Result<Slot> {
        if sharding.unreduced.is_empty() {
            Ok(self.lookup(&[value])[0])
        } else {
            self.trace_terms(value, sharding, &mut { MOST_OPS })
        }
    }

    fn trace_terms(&mut self, value: Value, goal: &Sharding, budget: &mut usize) -> Result<Slot> {
        let matches = |sharding: &Sharding| {
            sharding.mesh == goal.mesh && sharding.unreduced == goal.unreduced
        };
        if let Some(arrival) =
            self.arrivals.get(&value).filter(|arrival| matches(&arrival.sharding))
        {
            return Ok(arrival.terms);
        }
        let traceable =
            *budget > 0 && self.stated_sharding(value).is_none_or(|sharding| matches(&sharding));
        let Some(op) = self.definition(value).filter(|op| traceable && op.results.len() == 1)
        else {
            return self.own_part(value, goal);
        };
        *budget -= 1;
        let adds = |this: &Self| this.combining_op(op.regions[0]) == Some(BinaryOp::Add);
        let mut operands: Slots = self.lookup(&op.operands);
        let cut = |this: &Self| op.operands.iter().position(|&operand| this.is_cut(operand, goal));
        // The operands in which the op is linear.
        let linear: Dims = match op.kind {
            OpKind::Binary(BinaryOp::Add | BinaryOp::Subtract) => [0, 1][..].into(),
            OpKind::Unary(UnaryOp::Negate)
            | OpKind::Reshape
            | OpKind::Transpose { .. }
            | OpKind::BroadcastInDim { .. }
            | OpKind::ShardingConstraint(_) => [0][..].into(),
            OpKind::Reduce { .. } if adds(self) => [0, 1][..].into(),
            OpKind::Scatter(_) if adds(self) => [0, 2][..].into(),
            OpKind::DotGeneral(_) if cut(self).is_some() => cut(self).into_iter().collect(),
            _ => return self.own_part(value, goal),
        };
        let devices: usize = goal.unreduced.iter().map(|axis| axis.size as usize).product();
        if op
            .operands
            .iter()
            .any(|&operand| self.module[operand].element_count() > MOST_ELEMENTS / devices)
            && !matches!(op.kind, OpKind::ShardingConstraint(_))
        {
            return self.own_part(value, goal);
        }
        for index in linear {
            operands[index] = match self.sharding_of_updates(op, goal).filter(|_| index == 2) {
                Some(sharding) => self.own_tiles(op.operands[index], Some(sharding), goal)?,
                None => self.trace_terms(op.operands[index], goal, budget)?,
            };
        }
        Ok(self.op(op, &operands)?[0])
    }

    /// A device applies the updates of a scatter whose indices it holds.
    fn sharding_of_updates(&self, op: &Op, goal: &Sharding) -> Option<Arc<Sharding>> {
        let OpKind::Scatter(numbers) = &op.kind else { return None };
        let indices = self
            .known_sharding(op.operands[1], MOST_STEPS)
            .filter(|_| self.is_cut(op.operands[1], goal))?;
        let mut dims = indices.dims.clone();
        dims.drain(numbers.index_vector_dim..dims.len().min(numbers.index_vector_dim + 1));
        numbers
            .update_window_dims
            .iter()
            .for_each(|&dim| dims.insert(dim.min(dims.len()), Default::default()));
        Some(Arc::new(Sharding::new(indices.mesh.clone(), dims)))
    }

    fn own_part(&mut self, value: Value, goal: &Sharding) -> Result<Slot> {
        self.own_tiles(value, self.known_sharding(value, MOST_STEPS), goal)
    }

    /// Each device keeps the tiles that it holds anyway, or the first one all, and has zeros elsewhere.
    fn own_tiles(
        &mut self,
        value: Value,
        sharding: Option<Arc<Sharding>>,
        goal: &Sharding,
    ) -> Result<Slot> {
        let (mut x, ty, mesh) = (self.lookup(&[value])[0], &self.module[value], &goal.mesh);
        let (cutting, positions) =
            (self.cutting_axes(value, sharding.as_deref(), goal), mesh.positions());
        let dims = sharding.as_ref().map_or(&[][..], |sharding| &sharding.dims);
        for (dim, sharded) in dims
            .iter()
            .enumerate()
            .filter(|(_, dim)| dim.axes.iter().any(|axis| cutting.contains(axis)))
        {
            let owns = |device: usize, index: usize| {
                let mut tile = index / ty.dims[dim].div_ceil(sharded.tile_count());
                sharded.axes.iter().rev().all(|&axis| {
                    let place = tile % axis.size as usize;
                    tile /= axis.size as usize;
                    !cutting.contains(&axis)
                        || place == mesh.index_along(&[axis], positions[device % positions.len()])
                })
            };
            let flags: Vec<u8> = (0..self.grid.iter().product())
                .flat_map(|device| (0..ty.dims[dim]).map(move |index| owns(device, index).into()))
                .collect();
            let mask = Tensor::from_elements(
                DType::Pred,
                &[&self.grid[..], &[ty.dims[dim]]].concat(),
                &flags,
            )?;
            let mask = self.graph.constant(mask.with_lanes(self.grid.len()).merge_equal_lanes()?);
            let (mask, zeros) =
                (self.graph.broadcast(mask, &ty.dims, &[dim]), self.graph.splat(ty.clone(), 0));
            x = self.graph.select(mask, x, zeros)?;
        }
        let others: Vec<_> =
            goal.unreduced.iter().copied().filter(|axis| !cutting.contains(axis)).collect();
        Ok(if others.is_empty() {
            x
        } else {
            self.permute(
                x,
                self.groups_along(mesh, &others).iter().map(|group| (group[0], group[0])),
            )
        })
    }

    fn is_cut(&self, value: Value, goal: &Sharding) -> bool {
        !self
            .cutting_axes(value, self.known_sharding(value, MOST_STEPS).as_deref(), goal)
            .is_empty()
    }

    /// The goal's unreduced axes along which `sharding` cuts `value`, if that is small.
    fn cutting_axes(
        &self,
        value: Value,
        sharding: Option<&Sharding>,
        goal: &Sharding,
    ) -> Vec<AxisRef> {
        let small = self.module[value].element_count() <= MOST_ELEMENTS / goal.mesh.size();
        let Some(sharding) = sharding.filter(|sharding| small && sharding.mesh == goal.mesh) else {
            return Vec::new();
        };
        sharding
            .dims
            .iter()
            .flat_map(|dim| dim.axes.iter().copied())
            .filter(|axis| goal.unreduced.contains(axis))
            .collect()
    }

    /// The stated sharding, or the one that a value plainly takes from an operand.
    fn known_sharding(&self, value: Value, steps: usize) -> Option<Arc<Sharding>> {
        self.stated_sharding(value).or_else(|| {
            let op = self.definition(value).filter(|_| steps > 0)?;
            let of = |&operand: &Value| {
                self.known_sharding(operand, steps - 1).filter(|sharding| sharding.tile_count() > 1)
            };
            let OpKind::BroadcastInDim { dimensions } = &op.kind else {
                return op.operands.iter().filter(|_| op.kind.is_elementwise()).find_map(of);
            };
            let source = of(&op.operands[0])?;
            let mut sharding = Sharding::replicated(source.mesh.clone(), self.module[value].rank());
            dimensions
                .iter()
                .zip(&source.dims)
                .for_each(|(&dim, own)| sharding.dims[dim] = own.clone());
            Some(Arc::new(sharding))
        })
    }

    fn stated_sharding(&self, value: Value) -> Option<Arc<Sharding>> {
        match self.definition(value).map(|op| &op.kind) {
            Some(OpKind::ShardingConstraint(sharding)) => Some(sharding),
            _ => self
                .arrivals
                .get(&value)
                .map(|arrival| &arrival.sharding)
                .or(self.module.shardings[value].as_ref()),
        }
        .cloned()
    }
}
