//! `gather`, and the index arithmetic that it shares with `scatter`.
#![allow(unsafe_code)]

use tpusim_ir::{BinaryOp, DType, Dims, Gather, TensorType, other_dimensions};

use super::Lowering;
use crate::cpu::copy::copy_rows;
use crate::cpu::threads::for_each_chunk;
use crate::cpu::walk::{Axes, Axis, Walk, all_offsets, coalesce};
use crate::error::Result;
use crate::plan::{Slot, inverse};
use crate::tensor::{Layout, Tensor};

/// How index vectors place windows in an operand. The vectors are the indices' last dimension.
pub(super) struct Addressing {
    /// The operand's dimension for each entry of a vector.
    pub(super) indexed: Dims,
    /// For each other dimension of the indices, the operand's dimension that goes along with it.
    pub(super) batched: Vec<Option<usize>>,
    /// A window's extent in each of the operand's dimensions.
    pub(super) window: Dims,
    /// Whether a window that does not fit is moved inside. Otherwise its offset is negative.
    pub(super) clamps: bool,
}

impl Lowering<'_> {
    /// Indices as `s32` or `s64` with their vectors last, and what each other dimension is batched with.
    pub(super) fn index_vectors(
        &mut self,
        indices: Slot,
        vector_dim: usize,
        own: &[usize],
        operand: &[usize],
    ) -> Result<(Slot, Vec<Option<usize>>)> {
        let graph = &mut self.graph;
        let ty = graph[indices].clone();
        let indices = if ty.dtype == DType::U64 {
            let largest = graph.splat(ty.clone(), i64::MAX as u128);
            graph.binary(BinaryOp::Minimum, indices, largest)?
        } else {
            indices
        };
        let indices = graph.convert(
            indices,
            if ty.dtype.bits() < 32 || ty.dtype == DType::S32 { DType::S32 } else { DType::S64 },
        )?;
        let batch = other_dimensions(ty.rank(), &[vector_dim], &[]);
        let mut dims: Dims = batch.iter().map(|&dim| ty.dims[dim]).collect();
        dims.push(ty.dims.get(vector_dim).copied().unwrap_or(1));
        let places: Dims = (0..ty.rank())
            .map(|dim| batch.iter().position(|&other| other == dim).unwrap_or(batch.len()))
            .collect();
        let batched = batch
            .iter()
            .map(|dim| own.iter().position(|other| other == dim).map(|index| operand[index]))
            .collect();
        Ok((graph.broadcast(indices, &dims, &places), batched))
    }

    pub(super) fn gather(
        &mut self,
        x: Slot,
        indices: Slot,
        numbers: &Gather,
        ty: TensorType,
    ) -> Result<Slot> {
        if self.graph[x].element_count() == 0 {
            return Ok(self.graph.splat(ty, 0));
        }
        let (indices, batched) = self.index_vectors(
            indices,
            numbers.index_vector_dim,
            &numbers.start_indices_batching_dims,
            &numbers.operand_batching_dims,
        )?;
        let window = numbers.slice_sizes.iter().map(|&size| size.max(1)).collect();
        let addressing =
            Addressing { indexed: numbers.start_index_map.clone(), batched, window, clamps: true };
        let mut order = other_dimensions(ty.rank(), &numbers.offset_dims, &[]);
        order.extend_from_slice(&numbers.offset_dims);
        let dims: Dims = order.iter().map(|&dim| ty.dims[dim]).collect();
        let gathered = self.graph.batched(
            &[x, indices],
            &[ty.with_dims(&dims)],
            Vec::new(),
            move |call, lanes| {
                let (x, indices) = (&call.operands[0], call.operands[1].clone().into_row_major()?);
                let starts = addressing.starts(&x.layout, &indices, lanes);
                Ok(vec![take_windows(
                    x,
                    &[&x.dims()[..lanes], &dims].concat(),
                    addressing.window_axes(&x.layout, lanes),
                    &|first, offsets| starts.fill(first, offsets),
                )?])
            },
        );
        Ok(self.graph.transpose(gathered[0], &inverse(&order)))
    }
}

impl Addressing {
    pub(super) fn window_axes(&self, operand: &Layout, lanes: usize) -> Axes<1> {
        coalesce(
            self.window
                .iter()
                .zip(&operand.strides[lanes..])
                .map(|(&size, &stride)| Axis { size, strides: [stride] }),
        )
    }

    /// `indices` is row-major, and both it and the operand have their lanes spread.
    pub(super) fn starts<'a>(
        &self,
        operand: &Layout,
        indices: &'a Tensor,
        lanes: usize,
    ) -> Starts<'a> {
        let along =
            (0..lanes).map(Some).chain(self.batched.iter().map(|dim| dim.map(|dim| lanes + dim)));
        let batch = along.zip(indices.dims()).map(|(dim, &size)| Axis {
            size,
            strides: [dim.map_or(0, |dim| operand.strides[dim])],
        });
        let entry = |&dim: &usize| {
            ((operand.dims[lanes + dim] - self.window[dim]) as i64, operand.strides[lanes + dim])
        };
        Starts {
            indices,
            origin: operand.offset,
            batch: coalesce(batch),
            entries: self.indexed.iter().map(entry).collect(),
            clamps: self.clamps,
        }
    }
}

/// Computes where windows start in the operand's buffer.
pub(super) struct Starts<'a> {
    indices: &'a Tensor,
    origin: isize,
    batch: Axes<1>,
    /// The highest index, and the stride, of each entry of a vector.
    entries: smallvec::SmallVec<[(i64, isize); 4]>,
    clamps: bool,
}

impl Starts<'_> {
    /// The offsets of the windows from number `first` on.
    pub(super) fn fill(&self, first: usize, offsets: &mut [isize]) {
        if self.batch.iter().all(|axis| axis.strides == [0]) {
            offsets.fill(self.origin);
        } else {
            offsets
                .iter_mut()
                .zip(Walk::from(&self.batch, first))
                .for_each(|(offset, [batch])| *offset = self.origin + batch);
        }
        match self.indices.dtype {
            DType::S32 => self.add::<i32>(first, offsets),
            _ => self.add::<i64>(first, offsets),
        }
    }

    fn add<T: bytemuck::Pod + Into<i64>>(&self, first: usize, offsets: &mut [isize]) {
        let len = self.entries.len();
        for (entry, &(highest, stride)) in self.entries.iter().enumerate() {
            let indices = self.indices.elements::<T>()[first * len..]
                .chunks_exact(len)
                .map(|vector| vector[entry].into());
            for (offset, index) in offsets.iter_mut().zip(indices) {
                let inside = index.max(0).min(highest);
                *offset = if self.clamps || inside == index {
                    *offset + inside as isize * stride
                } else {
                    isize::MIN
                };
            }
        }
    }
}

/// A row-major tensor of windows of `x`'s buffer. `starts` gives the offsets of a run of them.
pub(super) fn take_windows(
    x: &Tensor,
    dims: &[usize],
    mut window: Axes<1>,
    starts: &(dyn Fn(usize, &mut [isize]) + Sync),
) -> Result<Tensor> {
    const BATCH: usize = 512;
    let (size, source) = (x.element_size(), x.storage::<u8>());
    let reach = |sign: isize| {
        window
            .iter()
            .map(|axis| ((axis.size as isize - 1) * axis.strides[0] * sign).max(0))
            .sum::<isize>()
    };
    let valid = reach(-1)..(source.len() / size) as isize - reach(1);
    let row = window.pop().unwrap_or(Axis::UNIT);
    let rows = all_offsets(&window);
    let window_bytes = rows.len() * row.size * size;
    let per_task = (1usize << 17).div_ceil(window_bytes + 16);
    let mut result = Tensor::new(x.dtype, dims)?;
    for_each_chunk(result.elements_mut::<u8>(), per_task * window_bytes, &|task, bytes| {
        let mut offsets = [0; BATCH];
        for (batch, bytes) in bytes.chunks_mut(BATCH * window_bytes).enumerate() {
            let offsets = &mut offsets[..bytes.len() / window_bytes];
            starts(task * per_task + batch * BATCH, offsets);
            assert!(offsets.iter().all(|offset| valid.contains(offset)));
            if window_bytes == size && size == 4 {
                let words = x.storage::<u32>();
                bytemuck::cast_slice_mut(bytes)
                    .iter_mut()
                    .zip(offsets)
                    .for_each(|(word, offset)| *word = words[*offset as usize]);
                continue;
            }
            let (mut number, mut inner, mut written) = (0, 0, 0);
            let mut next = || {
                let pair =
                    [offsets[number] + rows[inner], written].map(|offset| offset * size as isize);
                (number, inner) =
                    if inner + 1 == rows.len() { (number + 1, 0) } else { (number, inner + 1) };
                written += row.size as isize;
                pair
            };
            let (row, count) = (
                Axis {
                    size: row.size,
                    strides: [row.strides[0], 1].map(|stride| stride * size as isize),
                },
                bytes.len() / (row.size * size),
            );
            // SAFETY: each window was checked to lie in the source, and `bytes` holds them all.
            unsafe { copy_rows(size, source.as_ptr(), bytes.as_mut_ptr(), row, count, &mut next) };
        }
    });
    Ok(result)
}

/// The elements at these offsets of `x`'s buffer.
pub(super) fn take(x: &Tensor, offsets: &[isize]) -> Result<Tensor> {
    take_windows(x, &[offsets.len()], Axes::new(), &|first, batch| {
        batch.copy_from_slice(&offsets[first..][..batch.len()])
    })
}
