//! Collectives, from the two moves of `groups` and ordinary ops.

use std::sync::Arc;

use tpusim_ir::{BinaryOp, DType, Dims, RegionId};

use super::Lowering;
use super::groups::Groups;
use crate::error::{Error, ErrorKind, Result};
use crate::fused::Monoid;
use crate::plan::Slot;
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
        x: Slot,
        members: &tpusim_ir::Groups,
        region: RegionId,
    ) -> Result<Slot> {
        let x = self.promote(&[x], region)?[0];
        if let Some(monoid) = self.monoid(region) {
            return self.all_reduce_with(x, members, monoid);
        }
        let (stacked, block) = (self.stack_members(x, members)?, self.region_block(region)?);
        Ok(self.fold(&[stacked], &[0], block)[0])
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
        let dtype = self.graph[x].dtype;
        self.all_reduce_with(
            x,
            members,
            Monoid::of(BinaryOp::Add, dtype)
                .ok_or_else(|| Error::invalid(format!("{dtype} has no sums")))?,
        )
    }

    pub(super) fn reduce_scatter(
        &mut self,
        x: Slot,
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
            let active = call.active_devices().unwrap_or_default();
            if let Some(target) = (0..active.len()).find(|&target| active[target] && sources[target].is_some_and(|source| !active[source])) {
                let message = format!("deadlock: device {target} waits for device {}, whose control flow does not reach the permute", sources[target].unwrap_or(0));
                return Err(Error::new(ErrorKind::FailedPrecondition, message));
            }
            let x = call.take_first();
            let offsets: Vec<_> = sources.iter().map(|source| source.map(|source| x.lane_offset(&grid, source))).collect();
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
