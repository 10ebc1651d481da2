//! JAX's `argmax` and `argmin`: reductions of pairs, which as a tree would be slow.

use smallvec::smallvec;
use tpusim_ir::{BinaryOp, Comparison, DType, RegionId, TensorType, other_dimensions};

use super::Lowering;
use super::region::formula;
use crate::error::Result;
use crate::fused::Monoid;
use crate::plan::{Definition, Slot, Slots};

impl Lowering<'_> {
    /// Recognizes JAX's `argmax` and `argmin`, and gives the monoids of their values and indices.
    pub(super) fn extreme_argument(
        &mut self,
        operands: &[Slot],
        dimensions: &[usize],
        region: RegionId,
    ) -> Option<[Monoid; 2]> {
        let (&[values, indices, first_value, first_index], &[dimension]) = (operands, dimensions)
        else {
            return None;
        };
        let graph = &self.graph;
        let (Definition::Iota(along), Definition::Splat(bound), Definition::Splat(0)) = (
            graph.definition(indices),
            graph.definition(first_value),
            graph.definition(first_index),
        ) else {
            return None;
        };
        let (dtype, bound) = (graph[values].dtype, *bound);
        if *along != dimension
            || !(1..1 << (graph[indices].dtype.bits().min(32) - 1))
                .contains(&graph[values].dims[dimension])
        {
            return None;
        }
        let formulas = self.module[region]
            .results
            .iter()
            .map(|&result| formula(self.module, region, result, &Some))
            .collect::<Option<Vec<_>>>()?;
        let is = |direction: &str| {
            let wins = format!("or({direction}(p0,p2),Ne(p0,p0))");
            formulas
                == [
                    format!("select({wins},p0,p2)"),
                    format!("select(or({wins},and(Eq(p0,p2),Lt(p1,p3))),p1,p3)"),
                ]
        };
        let (op, worst) = if is("Gt") {
            (BinaryOp::Maximum, f64::NEG_INFINITY)
        } else {
            is("Lt").then_some((BinaryOp::Minimum, f64::INFINITY))?
        };
        let worst = if dtype == DType::Pred {
            self.number(dtype, f64::from(worst > 0.0))
        } else {
            self.number(dtype, worst)
        }
        .ok()?;
        let starts_at_worst =
            matches!(self.graph.definition(worst), Definition::Splat(bits) if *bits == bound);
        let monoids = [Monoid::of(op, dtype)?, Monoid::of(BinaryOp::Minimum, DType::S32)?];
        starts_at_worst.then_some(monoids)
    }

    /// Two fused passes: the extreme, then the first place that holds it or a NaN.
    pub(super) fn argument_of_extreme(
        &mut self,
        [extreme, first]: [Monoid; 2],
        inputs: &[Slot],
        dimensions: &[usize],
    ) -> Result<Slots> {
        let graph = &mut self.graph;
        let (ty, index_type) = (graph[inputs[0]].clone(), graph[inputs[1]].dtype);
        let best = graph.reduce(extreme, inputs[0], dimensions)?;
        let (values, everywhere) = (
            graph.convert(inputs[0], extreme.class)?,
            graph.broadcast(best, &ty.dims, &other_dimensions(ty.rank(), dimensions, &[])),
        );
        let (equal, nan) = (
            graph.compare(Comparison::Eq, values, everywhere)?,
            graph.compare(Comparison::Ne, values, values)?,
        );
        let (places, nowhere) = (
            graph.iota(ty.with_dtype(DType::S32), dimensions[0])?,
            graph.splat(TensorType::scalar(DType::S32), first.identity),
        );
        let holds = graph.binary(BinaryOp::Or, equal, nan)?;
        let candidates = graph.select(holds, places, nowhere)?;
        let place = graph.reduce(first, candidates, dimensions)?;
        Ok(smallvec![graph.convert(best, ty.dtype)?, graph.convert(place, index_type)?])
    }
}
