//! Chooses the order in which a fusion visits its elements, and where its results go.
//!
//! Strides and lanes are known only at run time. They rarely change from call to call, so a fusion
//! remembers its first few schedules.

use smallvec::SmallVec;

use super::stream::Stream;
use super::sweep::Sweep;
use super::{Fusion, Source};
use crate::cpu::walk::{Axis, coalesce};
use crate::error::Result;
use crate::tensor::{Layout, Sizes, Strides, Tensor, common_lanes};

/// Below this many elements every order is fast enough.
const SMALL: usize = 2048;

/// How a fusion runs on operands of certain layouts.
pub(super) struct Schedule {
    /// The lanes and the layout of each operand. Offsets do not matter.
    operands: Vec<(usize, Layout)>,
    /// Operands that are first copied into the order of this view of them.
    untangled: Vec<(usize, Layout)>,
    pub(super) streams: Vec<Stream>,
    /// The positions before, in and after the reduced dimensions.
    pub(super) groups: [usize; 3],
    pub(super) count: usize,
    pub(super) block_len: usize,
    results: Vec<(usize, Layout)>,
}

impl Fusion {
    /// Appends the stores, then the reduction. It may write over operands that it alone holds.
    pub(crate) fn run(&self, operands: &mut [Tensor], results: &mut Vec<Tensor>) -> Result<()> {
        let mut remembered = self
            .schedules
            .iter()
            .map(|slot| slot.get_or_init(|| Box::new(Schedule::new(self, operands))));
        match remembered.find(|schedule| schedule.suits(operands)) {
            Some(schedule) => self.follow(schedule, operands, results),
            None => self.follow(&Schedule::new(self, operands), operands, results),
        }
    }

    fn follow(
        &self,
        schedule: &Schedule,
        operands: &mut [Tensor],
        results: &mut Vec<Tensor>,
    ) -> Result<()> {
        for (source, view) in &schedule.untangled {
            let operand = &mut operands[*source];
            (operand.lanes, operand.layout) =
                (0, Layout { offset: operand.layout.offset, ..view.clone() });
            *operand = operand.copy()?;
        }
        let mut sweep = Sweep::new(&self.code, schedule, operands);
        for (store, &dtype) in self.code.stores.iter().enumerate() {
            let reusable = |(source, operand): (usize, &Tensor)| {
                self.code.free_for[source][store]
                    && schedule.streams[source].is_contiguous(schedule.count)
                    && operand.element_size() == dtype.host_bytes()
                    && operand.is_unique()
                    && !operand.is_small_part()
            };
            let (lanes, layout) = &schedule.results[store];
            let mut result = match operands.iter().enumerate().position(reusable) {
                Some(source) => {
                    sweep.add_target(operands[source].first_element_mut(), true);
                    operands[source].relaid(dtype, layout)
                }
                None => {
                    let mut fresh = Tensor::with_room(dtype, schedule.count, layout.clone())?;
                    sweep.add_target(fresh.first_element_mut(), false);
                    fresh
                }
            };
            result.lanes = *lanes;
            results.push(result);
        }
        let Some(reduction) = &self.reduction else {
            sweep.map();
            return Ok(());
        };
        let mut totals = sweep.reduce(&reduction.monoid)?;
        (totals.lanes, totals.layout) = schedule.results[self.code.stores.len()].clone();
        results.push(totals);
        Ok(())
    }
}

impl Schedule {
    fn new(fusion: &Fusion, operands: &[Tensor]) -> Self {
        let mut nest = Nest::new(fusion, operands);
        let count = nest.count(&nest.order);
        if count > SMALL {
            nest.follow_operands(operands.len());
        }
        if count > SMALL && fusion.code.stores.is_empty() {
            nest.avoid_short_sums();
        }
        let groups = nest.group_reduced();
        let untangle = |source: usize| Some((source, nest.untangle(source, &operands[source])?));
        let untangled = if count > SMALL {
            (0..operands.len()).filter_map(untangle).collect()
        } else {
            Vec::new()
        };
        let stream = |(source, (_, dtype)): (usize, &(Source, tpusim_ir::DType))| {
            let axes = nest
                .order
                .iter()
                .map(|&dim| Axis { size: nest.dims[dim], strides: [nest.strides(source)[dim]] });
            Stream::new(dtype.host_bytes(), coalesce(axes))
        };
        let streams: Vec<_> = fusion.code.sources.iter().enumerate().map(stream).collect();
        let result = |(index, shape): (usize, &tpusim_ir::Dims)| {
            nest.result_layout(shape, index == fusion.code.stores.len())
        };
        Self {
            operands: operands
                .iter()
                .map(|operand| (operand.lanes, operand.layout.clone()))
                .collect(),
            untangled,
            block_len: super::sweep::block_len(&fusion.code, &streams),
            streams,
            groups,
            count,
            results: fusion.result_shapes.iter().enumerate().map(result).collect(),
        }
    }

    fn suits(&self, operands: &[Tensor]) -> bool {
        // Shapes are fixed, so only the lanes' extents can differ.
        self.operands.iter().zip(operands).all(|((lanes, layout), operand)| {
            *lanes == operand.lanes
                && layout.strides.iter().eq(&operand.layout.strides)
                && layout.dims[..*lanes].iter().eq(operand.lane_dims())
        })
    }
}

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
                    let operand = &operands[index];
                    let moving = |dim: &usize| operand.dims()[*dim] != 1;
                    (0..operand.lanes)
                        .filter(moving)
                        .for_each(|dim| strides[dim] = operand.layout.strides[dim]);
                    for (dim, place) in
                        (operand.lanes..operand.layout.rank()).filter(moving).zip(places)
                    {
                        strides[lanes + place] = operand.layout.strides[dim];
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

    /// Takes the order in which the full-size operands lie in memory, if they agree on one. If all
    /// operands are broadcast, any order will do, and short rows are avoided.
    fn follow_operands(&mut self, operands: usize) {
        let full = (0..operands)
            .map(|source| self.strides(source))
            .filter(|strides| self.order.iter().all(|&dim| strides[dim] != 0));
        let mut orders = full.map(|strides| {
            let mut order = self.order.clone();
            order.sort_by_key(|&dim| {
                (std::cmp::Reverse(strides[dim].unsigned_abs()), self.dims[dim])
            });
            order
        });
        match orders.next() {
            Some(first) if orders.all(|order| order == first) => self.order = first,
            None if self.order.last().is_some_and(|&dim| self.dims[dim] < 8) => {
                self.order.sort_by_key(|&dim| self.dims[dim] >= 8)
            }
            _ => {}
        }
    }

    /// A sum of a few neighbours cannot use vectors, but many such sums side by side can.
    fn avoid_short_sums(&mut self) {
        let short =
            self.order.last().is_some_and(|dim| self.reduced.contains(dim) && self.dims[*dim] < 8);
        let run = self.order.iter().rev().take_while(|dim| self.reduced.contains(dim)).count();
        let Some(kept) = self.order.len().checked_sub(run + 1).filter(|_| short) else { return };
        if self.count(&self.order[kept + 1..]) < 8 && self.dims[self.order[kept]] >= 16 {
            self.order[kept..].rotate_left(1);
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

    /// An operand is transposed first if it would be read one element per cache line, or read with
    /// gaps many times over. Returns the view to copy.
    fn untangle(&mut self, source: usize, operand: &Tensor) -> Option<Layout> {
        let strides = self.strides(source);
        let own: Sizes = self.order.iter().copied().filter(|&dim| strides[dim] != 0).collect();
        let gap = strides[*own.last()?].unsigned_abs();
        let scattered = gap >= 8 && own.iter().any(|&dim| strides[dim] == 1);
        let repeated = gap > 1 && self.count(&self.order) >= 4 * self.count(&own);
        if !(scattered || repeated)
            || self.count(&own) * operand.element_size() > operand.storage::<u8>().len()
        {
            return None;
        }
        let (dims, strides) = own.iter().map(|&dim| (self.dims[dim], strides[dim])).unzip();
        let view = Layout { dims, strides, offset: 0 };
        for (&dim, &stride) in own.iter().zip(&Layout::row_major(&view.dims).strides) {
            self.strides[source * self.dims.len() + dim] = stride;
        }
        Some(view)
    }

    /// The lanes and the layout of a result that is written in visiting order.
    fn result_layout(&self, shape: &[usize], is_reduction: bool) -> (usize, Layout) {
        let kept = |dim: &usize| !(is_reduction && self.reduced.contains(dim));
        let (mut strides, mut step) = (Strides::from_elem(0, self.dims.len()), 1);
        for dim in self.order.iter().copied().rev().filter(kept) {
            strides[dim] = step;
            step *= self.dims[dim] as isize;
        }
        let mut layout = Layout {
            dims: self.dims[..self.lanes].into(),
            strides: strides[..self.lanes].into(),
            offset: 0,
        };
        let mut own = (self.lanes..self.dims.len()).filter(kept).map(|dim| strides[dim]);
        layout.dims.extend_from_slice(shape);
        layout
            .strides
            .extend(shape.iter().map(|&size| if size == 1 { 0 } else { own.next().unwrap_or(0) }));
        (layout.trim_lanes(self.lanes), layout)
    }
}
