//! `gather`, and the index arithmetic that it shares with `scatter`.
#![allow(unsafe_code)]

use tpusim_ir::{BinaryOp, DType, Dims, Gather, TensorType, other_dimensions};

use super::Lowering;
use crate::cpu::copy::{copy_block, prefetch};
use crate::cpu::isa::vectorized;
use crate::cpu::threads::for_each_chunk;
use crate::cpu::walk::{Axes, Axis, Walk, all_offsets, coalesce, position_count};
use crate::error::{Error, Result};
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
    /// Indices as `s32` with their vectors last, and what each other dimension is batched with.
    pub(super) fn index_vectors(
        &mut self,
        indices: Slot,
        vector_dim: usize,
        own: &[usize],
        operand: &[usize],
    ) -> Result<(Slot, Vec<Option<usize>>)> {
        let graph = &mut self.graph;
        let ty = graph[indices].clone();
        let mut indices = indices;
        if ty.dtype.bits() >= 32 && ty.dtype != DType::S32 {
            let (largest, smallest) = (
                graph.splat(ty.clone(), i32::MAX as u128),
                graph.splat(ty.clone(), if ty.dtype.is_signed() { u64::MAX.into() } else { 0 }),
            );
            indices = graph.binary(BinaryOp::Minimum, indices, largest)?;
            indices = graph.binary(BinaryOp::Maximum, indices, smallest)?;
        }
        let indices = graph.convert(indices, DType::S32)?;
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
        let mut addressing = Addressing::new(
            &self.graph[x],
            numbers.start_index_map.clone(),
            batched,
            window,
            true,
        )?;
        if let Some(starts) = self.single_start(indices, &addressing) {
            let window =
                self.dynamic_slice(&[&[x], &starts[..]].concat(), ty.with_dims(&addressing.window));
            return Ok(self.graph.reshape(window, &ty.dims));
        }
        let (indices, leading) = self.batch_leading_windows(indices, numbers, &mut addressing);
        let mut order = other_dimensions(ty.rank(), &numbers.offset_dims[leading..], &[]);
        order.extend_from_slice(&numbers.offset_dims[leading..]);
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

    /// Treats the window's dimensions that lead the result as batches, so that `x[:, i]` reads and
    /// writes row by row. Returns the indices for that, and the number of such dimensions.
    fn batch_leading_windows(
        &mut self,
        indices: Slot,
        numbers: &Gather,
        addressing: &mut Addressing,
    ) -> (Slot, usize) {
        let windowed = other_dimensions(
            addressing.window.len(),
            &numbers.collapsed_slice_dims,
            &numbers.operand_batching_dims,
        );
        let leads = |&index: &usize| {
            numbers.offset_dims[index] == index && !addressing.indexed.contains(&windowed[index])
        };
        let leading = &windowed[..(0..windowed.len()).take_while(leads).count()];
        let own = &self.graph[indices].dims;
        let dims: Dims = leading
            .iter()
            .map(|&dim| std::mem::replace(&mut addressing.window[dim], 1))
            .chain(own.iter().copied())
            .collect();
        addressing.batched.splice(..0, leading.iter().copied().map(Some));
        (
            self.graph.broadcast(indices, &dims, &(leading.len()..dims.len()).collect::<Dims>()),
            leading.len(),
        )
    }
}

impl Addressing {
    pub(super) fn new(
        operand: &TensorType,
        indexed: Dims,
        batched: Vec<Option<usize>>,
        window: Dims,
        clamps: bool,
    ) -> Result<Self> {
        if indexed.iter().any(|&dim| operand.dims[dim] > i32::MAX as usize) {
            return Err(Error::unimplemented(format!(
                "{operand} is indexed along a dimension of more than {} elements",
                i32::MAX
            )));
        }
        Ok(Self { indexed, batched, window, clamps })
    }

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
            ((operand.dims[lanes + dim] - self.window[dim]) as i32, operand.strides[lanes + dim])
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
    entries: smallvec::SmallVec<[(i32, isize); 4]>,
    clamps: bool,
}

impl Starts<'_> {
    /// The offsets of the windows from number `first` on.
    pub(super) fn fill(&self, first: usize, offsets: &mut [isize]) {
        let (row, outer) = self.batch.split_last().unwrap_or((&Axis::UNIT, &[]));
        let (mut rest, mut column) = (&mut *offsets, first % row.size);
        for [start] in Walk::from(outer, first / row.size) {
            let Some(run) = rest
                .split_off_mut(..rest.len().min(row.size - column))
                .filter(|run| !run.is_empty())
            else {
                break;
            };
            match (self.origin + start, row.strides[0]) {
                (offset, 0) => run.fill(offset),
                (first, stride) => (column as isize..)
                    .zip(run)
                    .for_each(|(index, offset)| *offset = first + index * stride),
            }
            column = 0;
        }
        let vectors = &self.indices.elements::<i32>()[first * self.entries.len()..];
        // Strides of 32 bits multiply in one vector instruction.
        let narrow = |(highest, stride): (i32, isize)| Some((highest, i32::try_from(stride).ok()?));
        match self
            .entries
            .iter()
            .copied()
            .map(narrow)
            .collect::<Option<smallvec::SmallVec<[_; 4]>>>()
            .as_deref()
        {
            Some(&[a]) => self.shift_all(offsets, vectors.as_chunks().0, [a]),
            Some(&[a, b]) => self.shift_all(offsets, vectors.as_chunks().0, [a, b]),
            Some(&[a, b, c]) => self.shift_all(offsets, vectors.as_chunks().0, [a, b, c]),
            Some([]) => {}
            _ => offsets.iter_mut().zip(vectors.chunks_exact(self.entries.len())).for_each(
                |(offset, vector)| {
                    *offset = shift(*offset, vector, self.entries.iter().copied(), self.clamps)
                },
            ),
        }
    }

    fn shift_all<const N: usize>(
        &self,
        offsets: &mut [isize],
        vectors: &[[i32; N]],
        entries: [(i32, i32); N],
    ) {
        let clamps = self.clamps;
        vectorized(
            #[inline(always)]
            move || {
                for (offset, vector) in offsets.iter_mut().zip(vectors) {
                    *offset = shift(
                        *offset,
                        vector,
                        entries.iter().map(|&(highest, stride)| (highest, stride as isize)),
                        clamps,
                    );
                }
            },
        );
    }
}

/// Moves an offset by one index vector.
#[inline(always)]
fn shift(
    mut offset: isize,
    vector: &[i32],
    entries: impl Iterator<Item = (i32, isize)>,
    clamps: bool,
) -> isize {
    let mut fits = true;
    for (&index, (highest, stride)) in vector.iter().zip(entries) {
        let inside = index.max(0).min(highest);
        (offset, fits) = (offset + inside as isize * stride, fits & (inside == index));
    }
    if clamps | fits { offset } else { isize::MIN }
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
    let window_bytes = position_count(&window) * size;
    let short = (window_bytes < 8 * size).then(|| all_offsets(&window));
    let (row, rows) = (window.pop().unwrap_or(Axis::UNIT), window.pop().unwrap_or(Axis::UNIT));
    let (slabs, slab_bytes) = (all_offsets(&window), rows.size * row.size * size);
    let in_bytes = |axis: Axis<1>, step: usize| Axis {
        size: axis.size,
        strides: [axis.strides[0] * size as isize, (step * size) as isize],
    };
    let (rows, row) = (in_bytes(rows, row.size), in_bytes(row, 1));
    let per_task = (1usize << 17).div_ceil(window_bytes + 16);
    let mut result = Tensor::new(x.dtype, dims)?;
    for_each_chunk(result.elements_mut::<u8>(), per_task * window_bytes, &|task, bytes| {
        let mut offsets = [0; BATCH];
        for (batch, bytes) in bytes.chunks_mut(BATCH * window_bytes).enumerate() {
            let offsets = &mut offsets[..bytes.len() / window_bytes];
            starts(task * per_task + batch * BATCH, offsets);
            match (&short, size) {
                (Some(steps), 1) => take_elements::<u8>(x, offsets, steps, bytes),
                (Some(steps), 2) => take_elements::<u16>(x, offsets, steps, bytes),
                (Some(steps), 4) => take_elements::<u32>(x, offsets, steps, bytes),
                (Some(steps), 8) => take_elements::<u64>(x, offsets, steps, bytes),
                _ => {
                    for (index, (&offset, bytes)) in
                        offsets.iter().zip(bytes.chunks_exact_mut(window_bytes)).enumerate()
                    {
                        assert!(valid.contains(&offset));
                        prefetch(
                            source.as_ptr().wrapping_offset(
                                offsets.get(index + 4).unwrap_or(&0) * size as isize,
                            ),
                            row.size * size,
                        );
                        for (slab, bytes) in slabs.iter().zip(bytes.chunks_exact_mut(slab_bytes)) {
                            // SAFETY: the window lies in the source, and `bytes` holds its slab.
                            unsafe {
                                copy_block(
                                    size,
                                    source.as_ptr().offset((offset + slab) * size as isize),
                                    bytes.as_mut_ptr(),
                                    &rows,
                                    &row,
                                )
                            };
                        }
                    }
                }
            }
        }
    });
    Ok(result)
}

/// For windows of a few elements, which lie `steps` from their offsets.
fn take_elements<T: bytemuck::Pod>(
    x: &Tensor,
    offsets: &[isize],
    steps: &[isize],
    bytes: &mut [u8],
) {
    let (source, elements) = (x.storage::<T>(), bytemuck::cast_slice_mut::<u8, T>(bytes));
    if steps.len() == 1 {
        return elements
            .iter_mut()
            .zip(offsets)
            .for_each(|(element, &offset)| *element = source[offset as usize]);
    }
    for (index, step) in steps.iter().enumerate() {
        let windows = elements.chunks_exact_mut(steps.len()).zip(offsets);
        windows.for_each(|(window, offset)| window[index] = source[(offset + step) as usize]);
    }
}

/// The elements at these offsets of `x`'s buffer.
pub(super) fn take(x: &Tensor, offsets: &[isize]) -> Result<Tensor> {
    take_windows(x, &[offsets.len()], Axes::new(), &|first, batch| {
        batch.copy_from_slice(&offsets[first..][..batch.len()])
    })
}
