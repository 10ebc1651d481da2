//! `reduce`: fused if its region is a known one, and otherwise as a tree.

use smallvec::smallvec;
use tpusim_ir::{Dims, RegionId, other_dimensions};

use super::Lowering;
use crate::error::Result;
use crate::fused::Monoid;
use crate::plan::{Block, Definition, Slot, Slots};
use crate::run::Call;
use crate::tensor::Tensor;

impl Lowering<'_> {
    /// The operands are the inputs, then their initial values.
    pub(super) fn reduce(
        &mut self,
        operands: &[Slot],
        dimensions: &[usize],
        region: RegionId,
    ) -> Result<Slots> {
        let argument = self.extreme_argument(operands, dimensions, region);
        let operands = self.promote(operands, region)?;
        let (inputs, initial) = operands.split_at(operands.len() / 2);
        if let Some(monoid) = self.monoid(region) {
            let totals = self.graph.reduce(monoid, inputs[0], dimensions)?;
            return Ok(smallvec![self.finish_totals(monoid, totals, initial[0])?]);
        }
        if let Some(monoids) = argument {
            return self.argument_of_extreme(monoids, inputs, dimensions);
        }
        let kept = other_dimensions(self.graph[inputs[0]].rank(), dimensions, &[]);
        let dims: Dims = kept.iter().map(|&dim| self.graph[inputs[0]].dims[dim]).collect();
        let mut pairs: Slots =
            initial.iter().map(|&value| self.graph.broadcast(value, &dims, &[])).collect();
        if self.graph[inputs[0]].element_count() == 0 {
            return Ok(pairs);
        }
        let types: Vec<_> = pairs.iter().map(|&slot| self.graph[slot].clone()).collect();
        let tree = self.region_block(region)?;
        pairs.extend(self.fold(inputs, dimensions, tree));
        self.map(&pairs, region, &types)
    }

    /// Combines totals, which are in the monoid's class, with the initial value, and gives them its type.
    pub(super) fn finish_totals(
        &mut self,
        monoid: Monoid,
        totals: Slot,
        initial: Slot,
    ) -> Result<Slot> {
        let wide = self.graph.convert(initial, monoid.class)?;
        let neutral = matches!(self.graph.definition(wide), Definition::Splat(bits) if *bits == monoid.identity);
        let totals = if neutral { totals } else { self.graph.binary(monoid.op, wide, totals)? };
        self.graph.convert(totals, self.graph[initial].dtype)
    }

    /// Reduces arrays that are not empty with `combiner`, keeping the elements' order.
    pub(super) fn fold(&mut self, inputs: &[Slot], dimensions: &[usize], combiner: Block) -> Slots {
        let kept = other_dimensions(self.graph[inputs[0]].rank(), dimensions, &[]);
        let dims: Dims = kept.iter().map(|&dim| self.graph[inputs[0]].dims[dim]).collect();
        let types: Vec<_> =
            inputs.iter().map(|&input| self.graph[input].with_dims(&dims)).collect();
        let folded = other_dimensions(self.graph[inputs[0]].rank(), &kept, &[]);
        self.graph.batched(inputs, &types, vec![combiner], move |call, lanes| {
            let mut values = std::mem::take(call.operands);
            for dim in folded.iter().rev() {
                values = fold_dimension(call, values, lanes + dim)?;
            }
            Ok(values
                .into_iter()
                .map(|value| {
                    value.view(|layout| {
                        layout.pick((0..lanes).chain(kept.iter().map(|dim| lanes + dim)))
                    })
                })
                .collect())
        })
    }
}

/// Combines neighbours until one element is left. Odd ones out collect in a tail.
fn fold_dimension(call: &mut Call, mut values: Vec<Tensor>, dim: usize) -> Result<Vec<Tensor>> {
    let mut tail: Option<Vec<Tensor>> = None;
    loop {
        let size = values[0].dims()[dim];
        let part = |start, count| {
            values
                .iter()
                .map(move |value| value.clone().view(|layout| layout.slice(dim, start, count, 2)))
        };
        if size % 2 == 1 {
            let last = part(size - 1, 1);
            let joined = if let Some(tail) = tail {
                call.apply(0, last.chain(tail))?
            } else {
                last.collect()
            };
            if size == 1 {
                return Ok(joined);
            }
            tail = Some(joined);
        }
        values = call.apply(0, part(0, size / 2).chain(part(1, size / 2)))?;
    }
}
