//! Ops that move elements without looking at them.

use tpusim_ir::{Dims, TensorType};

use super::Lowering;
use crate::error::Result;
use crate::fused::{Element, class};
use crate::plan::{Role, Slot, inverse};
use crate::tensor::{Layout, Tensor, common_lanes};

impl Lowering<'_> {
    pub(super) fn reverse(&mut self, x: Slot, dimensions: &[usize]) -> Slot {
        let (dims, dimensions) = (self.graph[x].dims.clone(), Dims::from_slice(dimensions));
        if dimensions.is_empty() {
            return x;
        }
        self.graph.view(x, &dims, move |layout, lanes| {
            dimensions.iter().for_each(|dim| layout.reverse(lanes + dim))
        })
    }

    pub(super) fn slice(
        &mut self,
        x: Slot,
        starts: &[usize],
        dims: &[usize],
        steps: &[usize],
    ) -> Slot {
        let cut = (0..dims.len()).filter(|&dim| dims[dim] != self.graph[x].dims[dim]);
        let cuts: Vec<_> = cut.map(|dim| (dim, starts[dim], dims[dim], steps[dim])).collect();
        if cuts.is_empty() {
            return x;
        }
        self.graph.view(x, dims, move |layout, lanes| {
            cuts.iter().for_each(|&(dim, start, count, step)| {
                layout.slice(lanes + dim, start, count, step)
            })
        })
    }

    /// The first `dims` elements of each dimension.
    pub(super) fn crop(&mut self, x: Slot, dims: &[usize]) -> Slot {
        self.slice(x, &Dims::from_elem(0, dims.len()), dims, &Dims::from_elem(1, dims.len()))
    }

    /// Cuts a dimension into `parts`, which become a new first dimension.
    pub(super) fn split_off(&mut self, x: Slot, dimension: usize, parts: usize) -> Slot {
        let mut dims = self.graph[x].dims.clone();
        dims[dimension] /= parts;
        dims.insert(dimension, parts);
        let split = self.graph.reshape(x, &dims);
        let order = to_front(dimension, dims.len());
        self.graph.transpose(split, &order)
    }

    /// The reverse of `split_off`.
    pub(super) fn merge_into(&mut self, x: Slot, dimension: usize) -> Slot {
        let mut dims = self.graph[x].dims.clone();
        let order = to_front(dimension, dims.len());
        let moved = self.graph.transpose(x, &inverse(&order));
        let parts = dims.remove(0);
        dims[dimension] *= parts;
        self.graph.reshape(moved, &dims)
    }

    /// The operands that are indices, less those of dimensions that the window fills: those are
    /// clamped to zero whatever they hold.
    fn moving_indices(&self, x: Slot, window: &[usize], indices: &[Slot]) -> (Dims, Vec<Slot>) {
        (0..window.len())
            .filter(|&dim| window[dim] != self.graph[x].dims[dim])
            .map(|dim| (dim, indices[dim]))
            .unzip()
    }

    pub(super) fn dynamic_slice(&mut self, x: &[Slot], ty: TensorType) -> Slot {
        let ((moving, indices), window) =
            (self.moving_indices(x[0], &ty.dims, &x[1..]), ty.dims.clone());
        self.graph.kernel_as(
            Role::Slice(moving.clone()),
            &[&x[..1], &indices].concat(),
            ty,
            move |call| {
                let (lanes, mut x) = (common_lanes(call.operands.iter()), call.take_first());
                let start = |lane| window_start(&x, &window, &moving, call.operands, &lanes, lane);
                if call.operands.iter().all(|index| index.lanes == 0) {
                    x.layout.offset = start(0);
                    x.layout.dims[x.lanes..].copy_from_slice(&window);
                    return Ok(x);
                }
                let offsets: Vec<_> = (0..lanes.iter().product()).map(start).map(Some).collect();
                x.layout.dims[x.lanes..].copy_from_slice(&window);
                x.relocate(&lanes, &offsets)
            },
        )
    }

    pub(super) fn dynamic_update_slice(&mut self, x: &[Slot]) -> Slot {
        let update = &self.graph[x[1]];
        let (moving, indices) = self.moving_indices(x[0], &update.dims, &x[2..]);
        if update.element_count() == 0 || moving.is_empty() {
            return x[usize::from(moving.is_empty())];
        }
        self.graph.kernel_as(
            Role::UpdateSlice(moving.clone()),
            &[&x[..2], &indices].concat(),
            self.graph[x[0]].clone(),
            move |call| {
                let lanes = common_lanes(call.operands.iter());
                let mut target = call.take_first().spread(&lanes).into_writable()?;
                target.lanes = lanes.len();
                let (update, indices) = (call.take_first(), &call.operands[..]);
                let start = |target: &Tensor, lane| {
                    window_start(target, update.shape(), &moving, indices, &lanes, lane)
                };
                if indices.iter().all(|index| index.lanes == 0) {
                    let window = Layout { offset: start(&target, 0), ..target.layout.clone() };
                    target.assign(&window, &update.spread(&lanes));
                } else {
                    let mut window = target.lane(&lanes, 0).layout;
                    for lane in 0..lanes.iter().product() {
                        window.offset = start(&target, lane);
                        target.assign(&window, &update.lane(&lanes, lane));
                    }
                }
                Ok(target)
            },
        )
    }

    pub(super) fn concatenate(&mut self, parts: &[Slot], dimension: usize, ty: TensorType) -> Slot {
        let parts: Vec<_> =
            parts.iter().copied().filter(|&part| self.graph[part].element_count() > 0).collect();
        if let [only] = parts[..] {
            return only;
        }
        self.graph.kernel_as(Role::Concatenate(dimension), &parts, ty, move |call| {
            let lanes = call.spread_lanes();
            Ok(concatenate(call.operands, lanes + dimension)?.with_lanes(lanes))
        })
    }

    pub(super) fn bitcast(&mut self, x: Slot, ty: TensorType) -> Result<Slot> {
        let (from, to) = (self.graph[x].dtype, ty.dtype);
        let ty = if from.bits() == to.bits() { self.graph[x].with_dtype(to) } else { ty };
        let shape = ty.dims.clone();
        if from.bits() == to.bits() && class(from) == from && class(to) == to {
            return self.graph.element(Element::Bitcast, &[x], to);
        }
        Ok(self.graph.kernel(&[x], ty, move |call| {
            let mut x = call.take_first();
            if from.bits() == to.bits() {
                x.dtype = to;
                return Ok(x);
            }
            let (x, mut result) =
                (x.clone().into_row_major()?, Tensor::new(to, &[x.lane_dims(), &shape].concat())?);
            regroup_bits(x.elements(), from.bits().min(8), result.elements_mut(), to.bits().min(8));
            Ok(result.with_lanes(x.lanes))
        }))
    }
}

/// The permutation that makes `dimension` the first.
fn to_front(dimension: usize, rank: usize) -> Dims {
    [dimension].into_iter().chain((0..rank).filter(|&dim| dim != dimension)).collect()
}

/// Where in `x`'s buffer one lane's window starts. Indices are clamped so that it fits.
fn window_start(
    x: &Tensor,
    window: &[usize],
    moving: &[usize],
    indices: &[Tensor],
    lanes: &[usize],
    lane: usize,
) -> isize {
    let shift = |(&dim, index): (&usize, &Tensor)| {
        let start = index
            .integer_at(index.lane_offset(lanes, lane))
            .clamp(0, (x.shape()[dim] - window[dim]) as i64);
        start as isize * x.layout.strides[x.lanes + dim]
    };
    x.lane_offset(lanes, lane) + moving.iter().zip(indices).map(shift).sum::<isize>()
}

pub(super) fn concatenate(parts: &[Tensor], dimension: usize) -> Result<Tensor> {
    let mut dims = parts[0].layout.dims.clone();
    dims[dimension] = parts.iter().map(|part| part.dims()[dimension]).sum();
    let mut result = Tensor::new(parts[0].dtype, &dims)?;
    let mut window = result.layout.clone();
    for part in parts {
        result.assign(&window, part);
        window.offset += part.dims()[dimension] as isize * window.strides[dimension];
    }
    Ok(result)
}

/// Rereads bytes that hold `from_bits` each as bytes that hold `to_bits` each, lowest bits first.
fn regroup_bits(from: &[u8], from_bits: usize, to: &mut [u8], to_bits: usize) {
    let mask = u8::MAX >> (8 - from_bits.min(to_bits));
    if from_bits == to_bits {
        to.copy_from_slice(from);
    } else if from_bits < to_bits {
        for (whole, parts) in to.iter_mut().zip(from.chunks_exact(to_bits / from_bits)) {
            *whole = parts.iter().rev().fold(0, |whole, part| whole << from_bits | part & mask);
        }
    } else {
        for (whole, parts) in from.iter().zip(to.chunks_exact_mut(from_bits / to_bits)) {
            parts
                .iter_mut()
                .enumerate()
                .for_each(|(index, part)| *part = whole >> (index * to_bits) & mask);
        }
    }
}
