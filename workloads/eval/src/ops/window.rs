//! Ops over sliding windows, which are a view of the padded operand.

use smallvec::smallvec;
use tpusim_ir::{
    BinaryOp, Comparison, DType, Dims, Padding, RegionId, Scatter, TensorType, WindowDimension,
};

use super::Lowering;
use super::movement::concatenate;
use crate::cpu::threads::for_each_chunk;
use crate::error::Result;
use crate::fused::Monoid;
use crate::plan::{Slot, Slots};
use crate::run::Call;
use crate::tensor::Tensor;

impl Lowering<'_> {
    /// The windows' positions, then the places within a window: twice the operand's rank.
    pub(super) fn windows(&mut self, x: Slot, filler: Slot, window: &[WindowDimension]) -> Slot {
        let positions = window
            .iter()
            .zip(&self.graph[x].dims)
            .map(|(window, &extent)| window.positions(extent));
        let dims: Dims = positions.chain(window.iter().map(|window| window.size)).collect();
        let (low, high) =
            window.iter().map(|window| (window.padding_low, window.padding_high)).unzip();
        let padded = self.pad(
            x,
            filler,
            &Padding {
                low,
                high,
                interior: window.iter().map(|window| window.base_dilation - 1).collect(),
            },
        );
        let (window, positions) = (window.to_vec(), dims.clone());
        self.graph.view(padded, &dims, move |layout, lanes| {
            for (dim, window) in window.iter().enumerate() {
                layout.insert(
                    layout.rank(),
                    window.size,
                    layout.strides[lanes + dim].wrapping_mul(window.window_dilation as isize),
                );
                layout.slice(lanes + dim, 0, positions[dim], window.stride);
            }
        })
    }

    pub(super) fn reduce_window(
        &mut self,
        operands: &[Slot],
        window: &[WindowDimension],
        region: RegionId,
    ) -> Result<Slots> {
        let mut operands = self.promote(operands, region)?;
        let (count, rank) = (operands.len() / 2, window.len());
        if let Some((dimension, backwards)) = cumulative(&self.graph[operands[0]].dims, window) {
            return self.scan(&operands, dimension, backwards, region);
        }
        for index in 0..count {
            operands[index] = self.windows(operands[index], operands[count + index], window);
        }
        self.reduce(&operands, &(rank..2 * rank).collect::<Dims>(), region)
    }

    /// Running totals, in linear time for a monoid and with a logarithmic factor otherwise. The
    /// initial value, which XLA requires to be neutral, counts once.
    fn scan(
        &mut self,
        operands: &[Slot],
        dimension: usize,
        backwards: bool,
        region: RegionId,
    ) -> Result<Slots> {
        let flipped = if backwards { &[dimension][..] } else { &[] };
        let inputs: Slots = operands[..operands.len() / 2]
            .iter()
            .map(|&input| self.reverse(input, flipped))
            .collect();
        let totals = if let Some(monoid) = self.monoid(region) {
            let wide = self.graph.convert(inputs[0], monoid.class)?;
            let totals = self
                .graph
                .update(&[wide], move |call| accumulate(call.take_first(), dimension, monoid));
            smallvec![self.finish_totals(monoid, totals, operands[1])?]
        } else {
            let (types, block) = (
                inputs.iter().map(|&input| self.graph[input].clone()).collect::<Vec<_>>(),
                self.region_block(region)?,
            );
            self.graph.batched(&inputs, &types, vec![block], move |call, lanes| {
                scan_by_doubling(call, lanes + dimension)
            })
        };
        Ok(totals.into_iter().map(|total| self.reverse(total, flipped)).collect())
    }

    /// Each window finds the number of its chosen element, and the source is scattered to those.
    pub(super) fn select_and_scatter(
        &mut self,
        x: &[Slot],
        window: &[WindowDimension],
        regions: &[RegionId],
    ) -> Result<Slot> {
        let (ty, sources) = (self.graph[x[0]].clone(), self.graph[x[1]].element_count());
        let target = self.graph.broadcast(x[2], &[ty.element_count()], &[]);
        if sources == 0 {
            return Ok(self.graph.reshape(target, &ty.dims));
        }
        let index =
            TensorType::scalar(if ty.element_count() < 1 << 31 { DType::S32 } else { DType::S64 });
        let (numbers, padding) = (
            self.graph.iota(index.with_dims(&[ty.element_count()]), 0)?,
            self.number(index.dtype, -1.0)?,
        );
        let (numbers, value) = (self.graph.reshape(numbers, &ty.dims), ty.with_dims(&[]));
        let filler = self.graph.splat(value.clone(), 0);
        let windows = [self.windows(x[0], filler, window), self.windows(numbers, padding, window)];
        let chooser =
            self.scalar_block(&[value.clone(), index.clone(), value, index], |this, pair| {
                let prefers_first = this.inline(regions[0], &[pair[0], pair[2]])?[0];
                let graph = &mut this.graph;
                let (first_exists, second_is_padding) = (
                    graph.compare(Comparison::Ne, pair[1], padding)?,
                    graph.compare(Comparison::Eq, pair[3], padding)?,
                );
                let wins = graph.binary(BinaryOp::And, prefers_first, first_exists)?;
                let first = graph.binary(BinaryOp::Or, wins, second_is_padding)?;
                Ok(smallvec![
                    graph.select(first, pair[0], pair[2])?,
                    graph.select(first, pair[1], pair[3])?
                ])
            })?;
        let chosen = self.fold(&windows, &(ty.rank()..2 * ty.rank()).collect::<Dims>(), chooser)[1];
        let operands =
            [target, self.graph.reshape(chosen, &[sources]), self.graph.reshape(x[1], &[sources])];
        let only = Dims::from_slice(&[0]);
        let numbers = Scatter {
            inserted_window_dims: only.clone(),
            scatter_dims_to_operand_dims: only,
            index_vector_dim: 1,
            ..Scatter::default()
        };
        let scattered = self.scatter(&operands, &numbers, regions[1])?[0];
        Ok(self.graph.reshape(scattered, &ty.dims))
    }
}

/// Recognizes how JAX writes `cumsum` and its kin, and gives the dimension and whether it runs backwards.
fn cumulative(dims: &[usize], window: &[WindowDimension]) -> Option<(usize, bool)> {
    let mut moving = (0..dims.len()).filter(|&dim| window[dim] != WindowDimension::of_size(1));
    let dim = moving.next().filter(|_| moving.next().is_none())?;
    let (whole, rest) = (WindowDimension::of_size(dims[dim]), dims[dim] as i64 - 1);
    let backwards = window[dim] == WindowDimension { padding_high: rest, ..whole };
    (backwards || window[dim] == WindowDimension { padding_low: rest, ..whole })
        .then_some((dim, backwards))
}

fn accumulate(x: Tensor, dimension: usize, monoid: Monoid) -> Result<Tensor> {
    let mut x = x.into_writable()?;
    let distance = x.shape()[dimension + 1..].iter().product::<usize>();
    let slab = x.shape()[dimension] * distance * x.element_size();
    for_each_chunk(x.elements_mut::<u8>(), (1usize << 16).next_multiple_of(slab), &|_, slabs| {
        slabs.chunks_exact_mut(slab).for_each(|slab| (monoid.accumulate)(slab, distance));
    });
    Ok(x)
}

fn scan_by_doubling(call: &mut Call, dim: usize) -> Result<Vec<Tensor>> {
    let mut values = std::mem::take(call.operands);
    let (size, mut distance) = (values[0].dims()[dim], 1);
    while distance < size {
        let part = |start, count| {
            values
                .iter()
                .map(move |value| value.clone().view(|layout| layout.slice(dim, start, count, 1)))
        };
        let later =
            call.apply(0, part(0, size - distance).chain(part(distance, size - distance)))?;
        values = part(0, distance)
            .zip(later)
            .map(|(done, later)| concatenate(&[done, later], dim))
            .collect::<Result<_>>()?;
        distance *= 2;
    }
    Ok(values)
}
