//! The index arithmetic of `gather` and `scatter`: from index vectors to offsets in a buffer.

use tpusim_ir::{BinaryOp, DType, Dims, TensorType, other_dimensions};

use super::Lowering;
use crate::cpu::isa::vectorized;
use crate::cpu::walk::{Axes, Axis, Walk, coalesce};
use crate::error::{Error, Result};
use crate::plan::Slot;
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
