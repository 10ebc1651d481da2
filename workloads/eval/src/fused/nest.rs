//! Chooses the order in which a fusion visits its elements, and where its results go.
//!
//! Strides and lanes are known only at run time, so this runs for every call and must be cheap.

use smallvec::SmallVec;

use super::sweep::{Stream, Sweep};
use super::{Fusion, Source};
use crate::cpu::walk::{Axis, coalesce};
use crate::error::Result;
use crate::tensor::{Layout, Sizes, Strides, Tensor, common_lanes};

/// Below this many elements every order is fast enough.
const SMALL: usize = 2048;

/// The loops of one call. Its dimensions are the lanes, then the fusion's own.
struct Nest {
    lanes: usize,
    dims: Sizes,
    /// The dimensions that are visited, outermost first. No source varies along the others.
    order: Sizes,
    reduced: Sizes,
    /// Each source's stride in each dimension, source by source.
    strides: SmallVec<[isize; 32]>,
}

impl Fusion {
    /// Appends the stores, then the reduction. It may write over operands that it alone holds.
    pub(crate) fn run(&self, operands: &mut [Tensor], results: &mut Vec<Tensor>) -> Result<()> {
        let mut nest = Nest::new(self, operands);
        let count = nest.count(&nest.order);
        if count > SMALL {
            nest.follow_operands(operands.len());
        }
        let [outer, reduced, inner] = nest.group_reduced();
        if count > SMALL {
            nest.untangle(operands)?;
        }
        let mut streams: SmallVec<[Stream; 4]> = SmallVec::new();
        for source in 0..self.code.sources.len() {
            let strides = nest.strides(source);
            let axes = coalesce(
                nest.order
                    .iter()
                    .map(|&dim| Axis { size: nest.dims[dim], strides: [strides[dim]] }),
            );
            streams.push(Stream::new(operands.get(source), axes));
        }
        let first = results.len();
        let mut targets: SmallVec<[*mut u8; 4]> = SmallVec::new();
        for (store, &dtype) in self.code.stores.iter().enumerate() {
            let reusable = |source: usize| {
                let operand = &operands[source];
                self.code.free_for[source][store]
                    && streams[source].is_contiguous(count)
                    && operand.element_size() == dtype.host_bytes()
                    && operand.is_unique()
                    && !operand.is_small_part()
            };
            let mut result = match (0..operands.len()).find(|&source| reusable(source)) {
                Some(source) => {
                    targets.push(operands[source].first_element_mut());
                    operands[source].clone()
                }
                None => {
                    let mut fresh = Tensor::new(dtype, &[count])?;
                    targets.push(fresh.first_element_mut());
                    fresh
                }
            };
            result.dtype = dtype;
            results.push(result);
        }
        let sweep = Sweep { code: &self.code, streams: &streams, targets: &targets };
        match &self.reduction {
            None => sweep.map(count),
            Some(reduction) => {
                results.push(sweep.reduce(&reduction.monoid, [outer, reduced, inner])?)
            }
        }
        for (index, (result, shape)) in
            results[first..].iter_mut().zip(&self.result_shapes).enumerate()
        {
            nest.shape_result(result, shape, index == self.code.stores.len());
        }
        Ok(())
    }
}

impl Nest {
    fn new(fusion: &Fusion, operands: &[Tensor]) -> Self {
        let mut dims = common_lanes(operands);
        let lanes = dims.len();
        dims.extend_from_slice(&fusion.dims);
        let rank = dims.len();
        let mut strides = SmallVec::from_elem(0, rank * fusion.code.sources.len());
        for (index, (source, _)) in fusion.code.sources.iter().enumerate() {
            let strides = &mut strides[index * rank..][..rank];
            match source {
                Source::Index(dim) => strides[lanes + dim] = 1,
                Source::Operand(places) => {
                    let (operand, mut places) = (&operands[index], places.iter());
                    for (dim, (&size, &stride)) in
                        operand.dims().iter().zip(&operand.layout.strides).enumerate()
                    {
                        if size != 1 {
                            strides[if dim < operand.lanes {
                                dim
                            } else {
                                places.next().map_or(dim, |place| lanes + place)
                            }] = stride;
                        }
                    }
                }
            }
        }
        let reduced: Sizes = fusion
            .reduction
            .iter()
            .flat_map(|reduction| &reduction.dimensions)
            .map(|dim| lanes + dim)
            .collect();
        let varies = |dim: &usize| {
            reduced.contains(dim)
                || strides.iter().skip(*dim).step_by(rank).any(|&stride| stride != 0)
        };
        Self { lanes, order: (0..rank).filter(varies).collect(), dims, reduced, strides }
    }

    fn strides(&self, source: usize) -> &[isize] {
        &self.strides[source * self.dims.len()..][..self.dims.len()]
    }

    fn count(&self, dims: &[usize]) -> usize {
        dims.iter().map(|&dim| self.dims[dim]).product()
    }

    /// Takes the order in which the full-size operands lie in memory, if they agree on one.
    fn follow_operands(&mut self, operands: usize) {
        let full = (0..operands)
            .map(|source| self.strides(source))
            .filter(|strides| self.order.iter().all(|&dim| strides[dim] != 0));
        let mut orders = full.map(|strides| {
            let mut order = self.order.clone();
            order.sort_by_key(|&dim| std::cmp::Reverse(strides[dim].unsigned_abs()));
            order
        });
        if let Some(order) = orders.next().filter(|first| orders.all(|order| order == *first)) {
            self.order = order;
        }
    }

    /// Makes the reduced dimensions neighbours, and counts the positions before, in and after them.
    fn group_reduced(&mut self) -> [usize; 3] {
        let Some(last) = self.order.iter().rposition(|dim| self.reduced.contains(dim)) else {
            return [self.count(&self.order), 1, 1];
        };
        self.order[..=last].sort_by_key(|dim| self.reduced.contains(dim));
        let first = last + 1 - self.reduced.len();
        [&self.order[..first], &self.order[first..=last], &self.order[last + 1..]]
            .map(|dims| self.count(dims))
    }

    /// Transposes the operands that would otherwise be read one element per cache line.
    fn untangle(&mut self, operands: &mut [Tensor]) -> Result<()> {
        for (source, operand) in operands.iter_mut().enumerate() {
            let strides = self.strides(source);
            let own: Sizes = self.order.iter().copied().filter(|&dim| strides[dim] != 0).collect();
            let scattered = own.last().is_some_and(|&dim| strides[dim].unsigned_abs() >= 8)
                && own.iter().any(|&dim| strides[dim] == 1);
            if !scattered
                || self.count(&own) > operand.storage::<u8>().len() / operand.element_size()
            {
                continue;
            }
            let (dims, steps) = own.iter().map(|&dim| (self.dims[dim], strides[dim])).unzip();
            (operand.lanes, operand.layout) =
                (0, Layout { dims, strides: steps, offset: operand.layout.offset });
            *operand = operand.copy()?;
            for (&dim, &stride) in own.iter().zip(&operand.layout.strides) {
                self.strides[source * self.dims.len() + dim] = stride;
            }
        }
        Ok(())
    }

    /// Gives elements that were written in visiting order their lanes and `shape`.
    fn shape_result(&self, result: &mut Tensor, shape: &[usize], is_reduction: bool) {
        let kept = |dim: &usize| !(is_reduction && self.reduced.contains(dim));
        let (mut strides, mut step) = (Strides::from_elem(0, self.dims.len()), 1);
        for dim in self.order.iter().copied().rev().filter(kept) {
            strides[dim] = step;
            step *= self.dims[dim] as isize;
        }
        let layout = &mut result.layout;
        layout.dims = Sizes::from_slice(&self.dims[..self.lanes]);
        layout.dims.extend_from_slice(shape);
        layout.strides = Strides::from_slice(&strides[..self.lanes]);
        let mut own = (self.lanes..self.dims.len()).filter(kept).map(|dim| strides[dim]);
        layout
            .strides
            .extend(shape.iter().map(|&size| if size == 1 { 0 } else { own.next().unwrap_or(0) }));
        result.set_lanes(self.lanes);
    }
}
