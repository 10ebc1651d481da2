//! Collectives, from the two moves of `groups` and ordinary ops.

use std::sync::Arc;

use tpusim_ir::{BinaryOp, DType, Dims, Dot, OpKind, RegionId, Value};

use super::Lowering;
use super::dot::Contraction;
use super::groups::Groups;
use crate::error::{Error, ErrorKind, Result};
use crate::fused::Monoid;
use crate::plan::Slot;
use crate::run::Call;
use crate::tensor::Tensor;

impl Lowering<'_> {
    pub(super) fn groups(&mut self, members: &tpusim_ir::Groups) -> Result<Arc<Groups>> {
        if let Some(groups) = self.groups.get(members) {
            return Ok(groups.clone());
        }
        let groups = Arc::new(Groups::new(members.clone(), &self.grid)?);
        self.groups.insert(members.clone(), groups.clone());
        Ok(groups)
    }

    pub(super) fn all_gather(
        &mut self,
        x: Slot,
        members: &tpusim_ir::Groups,
        dimension: usize,
    ) -> Result<Slot> {
        let (groups, mut ty) = (self.groups(members)?, self.graph[x].clone());
        ty.dims[dimension] *= groups.size();
        Ok(self.graph.kernel(&[x], ty, move |call| {
            groups.require_together(call).and_then(|()| groups.join(call.take_first(), dimension))
        }))
    }

    /// Each member's own piece of `x`.
    pub(super) fn deal(
        &mut self,
        x: Slot,
        members: &tpusim_ir::Groups,
        dimension: usize,
    ) -> Result<Slot> {
        let (groups, mut ty) = (self.groups(members)?, self.graph[x].clone());
        if ty.dims[dimension] % groups.size() != 0 {
            return Err(Error::invalid(format!(
                "dimension {dimension} of {ty} does not divide among {} devices",
                groups.size()
            )));
        }
        ty.dims[dimension] /= groups.size();
        Ok(self.graph.kernel(&[x], ty, move |call| groups.deal(call.take_first(), dimension)))
    }

    /// The members' arrays along a new first dimension.
    fn stack_members(&mut self, x: Slot, members: &tpusim_ir::Groups) -> Result<Slot> {
        let dims: Dims = [1].into_iter().chain(self.graph[x].dims.iter().copied()).collect();
        let row = self.graph.reshape(x, &dims);
        self.all_gather(row, members, 0)
    }

    pub(super) fn all_reduce(
        &mut self,
        value: Value,
        members: &tpusim_ir::Groups,
        region: RegionId,
    ) -> Result<Slot> {
        let monoid = self.monoid(region).filter(|monoid| {
            monoid.op == BinaryOp::Add && monoid.class == self.module[value].dtype
        });
        if monoid.is_some()
            && let Some(sum) = self.sum_of_products(value, members, None)?
        {
            return Ok(sum);
        }
        let x = self.promote(&self.lookup(&[value]), region)?[0];
        if let Some(monoid) = self.monoid(region) {
            return self.all_reduce_with(x, members, monoid);
        }
        let (stacked, block) = (self.stack_members(x, members)?, self.region_block(region)?);
        Ok(self.fold(&[stacked], &[0], block)[0])
    }

    /// Sums a dot over devices by contracting the devices too, so that a data-parallel gradient
    /// never exists once for each of them. `order` is how the result is transposed afterwards.
    fn sum_of_products(
        &mut self,
        value: Value,
        members: &tpusim_ir::Groups,
        order: Option<&Dims>,
    ) -> Result<Option<Slot>> {
        let Some(op) = self.definition(value) else { return Ok(None) };
        match &op.kind {
            OpKind::ShardingConstraint(_) => self.sum_of_products(op.operands[0], members, order),
            OpKind::Transpose { permutation } if order.is_none() => {
                let sum = self.sum_of_products(op.operands[0], members, Some(permutation))?;
                Ok(sum.map(|sum| self.graph.transpose(sum, permutation)))
            }
            OpKind::DotGeneral(numbers) => {
                let (operands, mut numbers) = (self.lookup(&op.operands), numbers.as_ref().clone());
                let passes = self.dot_passes(operands[0], operands[1], &numbers);
                let Dot { lhs_batching, rhs_batching, lhs_contracting, rhs_contracting, .. } =
                    &mut numbers;
                [lhs_batching, rhs_batching, lhs_contracting, rhs_contracting]
                    .into_iter()
                    .flatten()
                    .for_each(|dim| *dim += 1);
                numbers.lhs_contracting.insert(0, 0);
                numbers.rhs_contracting.insert(0, 0);
                let stacked = [
                    self.stack_members(operands[0], members)?,
                    self.stack_members(operands[1], members)?,
                ];
                self.contract(
                    stacked,
                    &Contraction { numbers, passes, order: order.cloned() },
                    self.module[value].dtype,
                )
                .map(Some)
            }
            _ => Ok(None),
        }
    }

    fn all_reduce_with(
        &mut self,
        x: Slot,
        members: &tpusim_ir::Groups,
        monoid: Monoid,
    ) -> Result<Slot> {
        let stacked = self.stack_members(x, members)?;
        let totals = self.graph.reduce(monoid, stacked, &[0])?;
        self.graph.convert(totals, self.graph[x].dtype)
    }

    pub(super) fn all_sum(&mut self, x: Slot, members: &tpusim_ir::Groups) -> Result<Slot> {
        self.all_reduce_with(x, members, Monoid::sum(self.graph[x].dtype))
    }

    pub(super) fn reduce_scatter(
        &mut self,
        x: Value,
        members: &tpusim_ir::Groups,
        dimension: usize,
        region: RegionId,
    ) -> Result<Slot> {
        let totals = self.all_reduce(x, members, region)?;
        self.deal(totals, members, dimension)
    }

    pub(super) fn all_to_all(
        &mut self,
        x: Slot,
        members: &tpusim_ir::Groups,
        split: usize,
        concatenate: usize,
    ) -> Result<Slot> {
        let stacked = self.stack_members(x, members)?;
        let pieces = self.deal(stacked, members, 1 + split)?;
        Ok(self.merge_into(pieces, concatenate))
    }

    /// A device that is no pair's target gets zeros.
    pub(super) fn permute(&mut self, x: Slot, pairs: impl Iterator<Item = (u32, u32)>) -> Slot {
        let (grid, mut sources) = (self.grid.clone(), vec![None; self.grid.iter().product()]);
        pairs.for_each(|(source, target)| sources[target as usize] = Some(source as usize));
        self.graph.kernel(&[x], self.graph[x].clone(), move |call| {
            require_senders(call, &sources)?;
            let x = call.take_first();
            let offsets: Vec<_> = sources
                .iter()
                .map(|source| source.map(|source| x.lane_offset(&grid, source)))
                .collect();
            x.relocate(&grid, &offsets)
        })
    }

    /// A `u32` that `number` computes from each device's number and the count of partitions.
    pub(super) fn device_number(&mut self, number: impl Fn(usize, usize) -> usize) -> Result<Slot> {
        let numbers: Vec<u32> = (0..self.grid.iter().product())
            .map(|device| number(device, self.module.partition_count) as u32)
            .collect();
        let tensor =
            Tensor::from_elements(DType::U32, &self.grid, &numbers)?.with_lanes(self.grid.len());
        Ok(self.graph.constant(tensor.merge_equal_lanes()?))
    }
}

/// Refuses a permute that some target reaches and its source does not.
fn require_senders(call: &Call, sources: &[Option<usize>]) -> Result<()> {
    let Some(active) = call.active_devices() else { return Ok(()) };
    let mut pairs = sources.iter().enumerate().filter_map(|(target, &it)| Some((it?, target)));
    match pairs.find(|&(source, target)| active[target] && !active[source]) {
        Some((source, target)) => Err(Error::new(
            ErrorKind::FailedPrecondition,
            format!(
                "deadlock: device {target} waits for device {source}, whose control flow does not reach the permute"
            ),
        )),
        None => Ok(()),
    }
}
