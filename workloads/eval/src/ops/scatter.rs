//! `scatter`. Updates apply in row-major order, and a window that does not fit is dropped whole.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rustc_hash::FxHashMap;
use smallvec::smallvec;
use tpusim_ir::{BinaryOp, Dims, OpKind, RegionId, Scatter, UnaryOp, other_dimensions};

use super::Lowering;
use super::addressing::Addressing;
use super::region::definition;
use super::take::take;
use crate::cpu::walk::{Axis, all_offsets};
use crate::error::Result;
use crate::fused::Monoid;
use crate::plan::{Slot, Slots};
use crate::run::Call;
use crate::tensor::Tensor;

/// Combines runs of updates, of the given length, into the elements at their offsets.
type Writer = fn(&mut [u8], &[isize], &[u8], usize);

impl Lowering<'_> {
    /// The operands are the inputs, the indices and the updates.
    pub(super) fn scatter(
        &mut self,
        operands: &[Slot],
        numbers: &Scatter,
        region: RegionId,
    ) -> Result<Slots> {
        let count = operands.len() / 2;
        let (inputs, updates) = (
            self.promote(&operands[..count], region)?,
            self.promote(&operands[count + 1..], region)?,
        );
        let (ty, update_type) = (self.graph[inputs[0]].clone(), self.graph[updates[0]].clone());
        if update_type.element_count() == 0 {
            return Ok(inputs);
        }
        let (indices, batched) = self.index_vectors(
            operands[count],
            numbers.index_vector_dim,
            &numbers.scatter_indices_batching_dims,
            &numbers.input_batching_dims,
        )?;
        let mut window = Dims::from_elem(1, ty.rank());
        let windowed = other_dimensions(
            ty.rank(),
            &numbers.inserted_window_dims,
            &numbers.input_batching_dims,
        );
        windowed
            .iter()
            .zip(&numbers.update_window_dims)
            .for_each(|(&dim, &own)| window[dim] = update_type.dims[own]);
        let addressing = Addressing::new(
            &ty,
            numbers.scatter_dims_to_operand_dims.clone(),
            batched,
            window,
            false,
        )?;
        let mut order = other_dimensions(update_type.rank(), &numbers.update_window_dims, &[]);
        order.extend_from_slice(&numbers.update_window_dims);
        let mut updates: Slots =
            updates.iter().map(|&update| self.graph.transpose(update, &order)).collect();

        let body = &self.module[region];
        let overwrites = count == 1 && body.results[0] == body.parameters[1];
        let subtracts = definition(self.module, region, body.results[0]).is_some_and(|op| {
            op.kind == OpKind::Binary(BinaryOp::Subtract) && op.operands[..] == body.parameters
        });
        let monoid = if subtracts {
            updates[0] = self.graph.unary(UnaryOp::Negate, updates[0])?;
            Monoid::of(BinaryOp::Add, ty.dtype)
        } else {
            self.monoid(region)
        };
        if (overwrites || monoid.is_some())
            && let Some(starts) = self.single_start(indices, &addressing)
        {
            return Ok(smallvec![self.scatter_once(
                [inputs[0], updates[0]],
                &starts,
                &addressing,
                monoid.map(|monoid| monoid.op)
            )?]);
        }
        let known = if overwrites {
            Some((overwriter(ty.dtype.host_bytes()), ty.dtype))
        } else {
            monoid.map(|monoid| (monoid.scatter, monoid.class))
        };
        let Some((writer, class)) = known else {
            let (types, block) = (
                inputs.iter().map(|&input| self.graph[input].clone()).collect::<Vec<_>>(),
                self.region_block(region)?,
            );
            let operands = [&inputs[..], &[indices], &updates].concat();
            return Ok(self.graph.batched(&operands, &types, vec![block], move |call, lanes| {
                scatter_in_rounds(call, &addressing, lanes)
            }));
        };
        let operands = [
            self.graph.convert(inputs[0], class)?,
            indices,
            self.graph.convert(updates[0], class)?,
        ];
        let result = self.graph.update(&operands, move |call| scatter(call, &addressing, writer));
        Ok(smallvec![self.graph.convert(result, ty.dtype)?])
    }
}

fn scatter(call: &mut Call, addressing: &Addressing, writer: Writer) -> Result<Tensor> {
    let lanes = call.spread_lanes();
    let (mut target, indices, updates) = (
        call.take_first().into_writable()?,
        call.take_first().into_row_major()?,
        call.take_first().into_row_major()?,
    );
    let mut window = addressing.window_axes(&target.layout, lanes);
    let run =
        if window.last().is_some_and(|axis| axis.strides == [1]) { window.pop() } else { None }
            .unwrap_or(Axis::UNIT)
            .size;
    let (starts, rows) = (addressing.starts(&target.layout, &indices, lanes), all_offsets(&window));
    let (window_bytes, per_batch) =
        (rows.len() * run * target.element_size(), 1024usize.div_ceil(rows.len()));
    let mut offsets = Vec::new();
    for (batch, updates) in updates.elements::<u8>().chunks(per_batch * window_bytes).enumerate() {
        offsets.resize(updates.len() / window_bytes, 0);
        starts.fill(batch * per_batch, &mut offsets);
        if rows.len() > 1 {
            offsets =
                offsets.iter().flat_map(|start| rows.iter().map(move |row| start + row)).collect();
        }
        writer(target.storage_mut(), &offsets, updates, run);
    }
    Ok(target.with_lanes(lanes))
}

/// For any region: round `n` applies it to the `n`th update of every element at once.
fn scatter_in_rounds(
    call: &mut Call,
    addressing: &Addressing,
    lanes: usize,
) -> Result<Vec<Tensor>> {
    let count = call.operands.len() / 2;
    let mut targets =
        call.operands.drain(..count).map(|input| input.copy()).collect::<Result<Vec<_>>>()?;
    let indices = call.take_first().into_row_major()?;
    let updates =
        call.operands.drain(..).map(|update| update.copy()).collect::<Result<Vec<_>>>()?;
    let window = all_offsets(&addressing.window_axes(&targets[0].layout, lanes));
    let mut starts = vec![0; updates[0].layout.element_count() / window.len()];
    addressing.starts(&targets[0].layout, &indices, lanes).fill(0, &mut starts);
    let (mut seen, mut rounds) = (FxHashMap::default(), Vec::<[Vec<isize>; 2]>::new());
    let offsets = starts.iter().flat_map(|start| window.iter().map(move |step| start + step));
    for (update, offset) in (0..).zip(offsets).filter(|(_, offset)| *offset >= 0) {
        let round: &mut usize = seen.entry(offset).or_default();
        rounds.resize_with(rounds.len().max(*round + 1), Default::default);
        rounds[*round][0].push(offset);
        rounds[*round][1].push(update);
        *round += 1;
    }
    for [offsets, sources] in rounds {
        let (old, new) = (
            targets.iter().map(|target| take(target, &offsets)),
            updates.iter().map(|update| take(update, &sources)),
        );
        let combined = call.apply(0, old.chain(new).collect::<Result<Vec<_>>>()?)?;
        for (target, values) in targets.iter_mut().zip(combined) {
            overwriter(target.element_size())(
                target.storage_mut(),
                &offsets,
                values.into_row_major()?.elements(),
                1,
            );
        }
    }
    Ok(targets)
}

fn overwriter(size: usize) -> Writer {
    fn overwrite<T: Pod>(target: &mut [u8], offsets: &[isize], updates: &[u8], run: usize) {
        let (target, updates) = (cast_slice_mut::<u8, T>(target), cast_slice::<u8, T>(updates));
        for (&offset, update) in
            offsets.iter().zip(updates.chunks_exact(run)).filter(|(offset, _)| **offset >= 0)
        {
            match update {
                [single] => target[offset as usize] = *single,
                _ => target[offset as usize..][..run].copy_from_slice(update),
            }
        }
    }
    match size {
        1 => overwrite::<u8>,
        2 => overwrite::<u16>,
        4 => overwrite::<u32>,
        8 => overwrite::<u64>,
        _ => overwrite::<u128>,
    }
}
