//! The edges of per-device code and of the program, where tiles and terms of sums meet global arrays.

use std::sync::Arc;

use tpusim_ir::{AxisRef, ManualComputation, Mesh, Op, Padding, Sharding, Value};

use super::{Lowering, refusals};
use crate::error::Result;
use crate::plan::{Block, Graph, Scope, Slot, Slots};
use crate::tiling::Tiling;

type Port<'a> = (&'a Option<Arc<Sharding>>, &'a Arc<Tiling>);

impl Lowering<'_> {
    /// Lowers the program. Its block takes and gives arrays that are padded to whole tiles.
    pub(crate) fn main<'p>(
        mut self,
        parameters: impl Iterator<Item = Port<'p>>,
        results: impl Iterator<Item = Port<'p>>,
    ) -> Result<(Graph, Block)> {
        let module = self.module;
        self.open(Scope::Closed);
        let (mut slots, mut arguments) = (Vec::new(), Vec::new());
        for (&value, (sharding, tiling)) in module[module.main].parameters.iter().zip(parameters) {
            let ty = &module[value];
            let padded = self.graph.parameter(ty.with_dims(&tiling.padded(ty)));
            let whole = if self.graph.options.keeps(ty) {
                self.crop(padded, &ty.dims)
            } else {
                self.graph.unknown(ty.clone())
            };
            arguments.push(
                sharding
                    .clone()
                    .map_or(Ok(whole), |sharding| self.arrive(value, whole, sharding))?,
            );
            slots.push(padded);
        }
        let mut outputs = self.inline(module.main, &arguments)?;
        if self.is_tpu() {
            module.parameter_types().try_for_each(refusals::check_type)?;
        }
        for ((output, &value), (sharding, tiling)) in
            outputs.iter_mut().zip(&module[module.main].results).zip(results)
        {
            *output =
                sharding.as_ref().map_or(Ok(*output), |sharding| self.terms(value, sharding))?;
            *output = self.pad_to(*output, &tiling.padded(&self.graph[*output]));
        }
        let block = self.close(&slots, &outputs);
        Ok((self.graph, block))
    }

    pub(super) fn manual_computation(
        &mut self,
        manual: &ManualComputation,
        op: &Op,
    ) -> Result<Slots> {
        let manual_part = |sharding: &Sharding| {
            sharding.retain_axes(|axis| {
                axis.size > 1 && manual.manual_axes.contains(&(axis.axis as usize))
            })
        };
        let tiles = op
            .operands
            .iter()
            .zip(&manual.in_shardings)
            .map(|(&operand, sharding)| self.enter(operand, &manual_part(sharding)))
            .collect::<Result<Slots>>()?;
        let outside = std::mem::replace(&mut self.manual, true);
        let results = self.inline(op.regions[0], &tiles)?;
        self.manual = outside;
        let wholes = results.iter().zip(&manual.out_shardings).zip(&op.results);
        wholes
            .map(|((&tile, sharding), &result)| self.leave(tile, manual_part(sharding), result))
            .collect()
    }

    fn enter(&mut self, value: Value, sharding: &Sharding) -> Result<Slot> {
        let whole = self.terms(value, sharding)?;
        let tile = sharding.tile_dims(&self.graph[whole].dims);
        let padded: Vec<_> =
            tile.iter().zip(&sharding.dims).map(|(size, dim)| size * dim.tile_count()).collect();
        let mut x = self.pad_to(whole, &padded);
        for (dimension, dim) in
            sharding.dims.iter().enumerate().filter(|(_, dim)| !dim.axes.is_empty())
        {
            x = self.deal(x, &self.groups_along(&sharding.mesh, &dim.axes), dimension)?;
        }
        Ok(x)
    }

    /// Along the axes that `sharding` does not mention, devices keep what they have, alike or not.
    fn leave(&mut self, mut x: Slot, sharding: Sharding, result: Value) -> Result<Slot> {
        if sharding.tile_count() < self.module.partition_count {
            x = self
                .graph
                .kernel(&[x], self.graph[x].clone(), |call| call.take_first().merge_equal_lanes());
        }
        for (dimension, dim) in
            sharding.dims.iter().enumerate().filter(|(_, dim)| !dim.axes.is_empty())
        {
            x = self.all_gather(x, &self.groups_along(&sharding.mesh, &dim.axes), dimension)?;
        }
        let whole = self.crop(x, &self.module[result].dims);
        self.arrive(result, whole, sharding.into())
    }

    fn pad_to(&mut self, x: Slot, dims: &[usize]) -> Slot {
        let ty = self.graph[x].clone();
        if ty.dims[..] == *dims {
            return x;
        }
        let high = dims.iter().zip(&ty.dims).map(|(padded, own)| (padded - own) as i64).collect();
        let zero = self.graph.splat(ty.with_dims(&[]), 0);
        self.pad(
            x,
            zero,
            &Padding {
                low: vec![0; dims.len()],
                high,
                interior: smallvec::smallvec![0; dims.len()],
            },
        )
    }

    /// The devices that differ only along `axes`, ordered by their index along them.
    pub(super) fn groups_along(&self, mesh: &Mesh, axes: &[AxisRef]) -> tpusim_ir::Groups {
        let mut steps = vec![0];
        for &axis in axes {
            let stride = mesh.stride(axis);
            steps = steps
                .iter()
                .flat_map(|step| (0..axis.size as usize).map(move |index| step + index * stride))
                .collect();
        }
        let size = mesh.size();
        let firsts = (0..self.grid.iter().product::<usize>())
            .filter(|device| mesh.index_along(axes, device % size) == 0);
        firsts
            .map(|first| {
                steps
                    .iter()
                    .map(|step| {
                        (first - first % size + mesh.partition_at(first % size + step)) as u32
                    })
                    .collect()
            })
            .collect()
    }
}
