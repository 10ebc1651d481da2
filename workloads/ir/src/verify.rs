//! Checks a module, so that its consumers can index without checking. The rules:
//!
//! - a value is defined once, before its uses, in the region that uses it or an enclosing one;
//! - an op has as many operands, results and regions as its kind takes;
//! - result extents follow from the operands, and dimension numbers are in range;
//! - regions take and return what their op passes and expects;
//! - a sharding has its array's rank, and groups name partitions that exist.

use std::ops::RangeInclusive;

use cranelift_entity::SecondaryMap;
use itertools::{Itertools, izip};
use smallvec::SmallVec;

use crate::shape::{fits, pick, require, result_dims};
use crate::{ManualComputation, Module, Op, OpId, OpKind, RegionId, Sharding, TensorType, Value};

/// How deep regions, and calls before they are inlined, may nest.
pub const MAX_NESTING: usize = 256;

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct VerifyError {
    pub place: String,
    pub problem: String,
}

type Check = Result<(), String>;

impl Module {
    pub fn verify(&self) -> Result<(), VerifyError> {
        let mut verifier = Verifier { module: self, visible: SecondaryMap::new(), current: None };
        verifier.module().map_err(|problem| VerifyError {
            place: verifier.current.map_or_else(|| self.name.clone(), |op| self.describe(op)),
            problem,
        })
    }
}

struct Verifier<'a> {
    module: &'a Module,
    visible: SecondaryMap<Value, bool>,
    current: Option<OpId>,
}

impl Verifier<'_> {
    fn module(&mut self) -> Check {
        let module = self.module;
        if let Some(ty) = module.values.values().find(|ty| !ty.is_addressable()) {
            return Err(format!("{ty} has too many elements"));
        }
        let main = &module[module.main];
        for (ports, values) in
            [(&module.parameters, &main.parameters), (&module.results, &main.results)]
        {
            require!(ports.len() == values.len(), "the ports do not match the signature");
            for (port, &value) in izip!(ports, values) {
                port.sharding.iter().try_for_each(|sharding| self.sharding(sharding, value))?;
            }
        }
        let mut aliased = module.parameters.iter().filter_map(|port| port.aliased_result);
        require!(aliased.all(|index| index < main.results.len()), "a parameter aliases no result");
        self.region(module.main, 0)
    }

    fn region(&mut self, id: RegionId, depth: usize) -> Check {
        require!(depth <= MAX_NESTING, "regions nest more than {MAX_NESTING} levels deep");
        let (module, owner) = (self.module, self.current);
        let region = &module[id];
        self.define(&region.parameters)?;
        for &op in &region.ops {
            self.current = Some(op);
            self.uses(&module[op].operands)?;
            module[op].regions.iter().try_for_each(|&inner| self.region(inner, depth + 1))?;
            self.op(&module[op])?;
            self.define(&module[op].results)?;
        }
        self.current = owner;
        self.uses(&region.results)?;
        let results = region.ops.iter().flat_map(|&op| &module[op].results);
        results.chain(&region.parameters).for_each(|&value| self.visible[value] = false);
        Ok(())
    }

    fn define(&mut self, values: &[Value]) -> Check {
        for &value in values {
            require!(!self.visible[value], "{value} is defined twice");
            self.visible[value] = true;
            self.module.shardings[value]
                .iter()
                .try_for_each(|given| self.sharding(given, value))?;
        }
        Ok(())
    }

    fn uses(&self, values: &[Value]) -> Check {
        let undefined = values.iter().find(|&&value| !self.visible[value]);
        undefined.map_or(Ok(()), |value| Err(format!("{value} is used where it is not defined")))
    }

    fn op(&self, op: &Op) -> Check {
        let counts = [op.operands.len(), op.results.len(), op.regions.len()];
        for (what, count, allowed) in izip!(["operands", "results", "regions"], counts, arity(op)) {
            require!(allowed.contains(&count), "it cannot have {count} {what}");
        }
        let (operands, results) = (self.types(&op.operands), self.types(&op.results));
        if let Some(dims) = result_dims(&op.kind, &operands)? {
            require!(
                results[0].dims == dims,
                "the result is {}, not of shape {dims:?}",
                results[0]
            );
        }
        stated_shape(&op.kind, &operands, &results)?;
        self.partitions(&op.kind)?;
        self.signatures(op)
    }

    fn signatures(&self, op: &Op) -> Check {
        let region = |index: usize| &self.module[op.regions[index]];
        let takes = |index: usize, parameters: usize, results: usize| {
            let found = (region(index).parameters.len(), region(index).results.len());
            require!(found == (parameters, results), "region {index} has the wrong signature");
            Ok(())
        };
        let results = op.results.len();
        match &op.kind {
            OpKind::Reduce { .. } | OpKind::ReduceWindow(_) | OpKind::Scatter(_) => {
                takes(0, 2 * results, results)
            }
            OpKind::AllReduce(_) | OpKind::ReduceScatter { .. } => takes(0, 2, 1),
            OpKind::SelectAndScatter(_) => takes(0, 2, 1).and(takes(1, 2, 1)),
            OpKind::Sort { .. } => takes(0, 2 * results, 1),
            OpKind::Map => takes(0, op.operands.len(), 1),
            OpKind::While => {
                let carried = [&region(0).parameters, &region(1).parameters, &region(1).results];
                carried.iter().try_for_each(|values| self.same_types(values, &op.operands))?;
                takes(0, results, 1).and(self.same_types(&op.results, &op.operands))
            }
            OpKind::Case => (0..op.regions.len()).try_for_each(|index| {
                takes(index, 0, results).and(self.same_types(&region(index).results, &op.results))
            }),
            OpKind::Composite(_) => self
                .same_types(&region(0).parameters, &op.operands)
                .and(self.same_types(&region(0).results, &op.results)),
            OpKind::OptimizationBarrier => self.same_types(&op.results, &op.operands),
            OpKind::ShardingConstraint(sharding) => self.sharding(sharding, op.operands[0]),
            OpKind::ManualComputation(manual) => {
                self.tiles(manual, &manual.in_shardings, &op.operands, &region(0).parameters)?;
                self.tiles(manual, &manual.out_shardings, &op.results, &region(0).results)
            }
            _ => Ok(()),
        }
    }

    /// The body of a manual computation sees the tiles that the manual axes cut.
    fn tiles(
        &self,
        manual: &ManualComputation,
        shardings: &[impl AsRef<Sharding>],
        outside: &[Value],
        inside: &[Value],
    ) -> Check {
        require!([outside.len(), inside.len()] == [shardings.len(); 2], "a sharding is missing");
        for (sharding, &global, &local) in izip!(shardings, outside, inside) {
            self.sharding(sharding.as_ref(), global)?;
            let cut = sharding
                .as_ref()
                .retain_axes(|it| manual.manual_axes.contains(&(it.axis as usize)));
            let (global, local) = (&self.module[global], &self.module[local]);
            require!(
                cut.tile_dims(&global.dims) == local.dims,
                "{local} is not {global} cut by {cut}"
            );
        }
        Ok(())
    }

    fn sharding(&self, sharding: &Sharding, value: Value) -> Check {
        let ty = &self.module[value];
        require!(sharding.dims.len() == ty.rank(), "the sharding {sharding} does not suit {ty}");
        let (mesh, count) = (&sharding.mesh, self.module.partition_count);
        require!(
            mesh.axes.is_empty() || mesh.size() == count,
            "the mesh {mesh} does not have the program's {count} partitions"
        );
        Ok(())
    }

    fn partitions(&self, kind: &OpKind) -> Check {
        let highest = match kind {
            OpKind::AllReduce(groups)
            | OpKind::CollectiveBroadcast(groups)
            | OpKind::AllGather { groups, .. }
            | OpKind::ReduceScatter { groups, .. }
            | OpKind::AllToAll { groups, .. } => groups.iter().flatten().copied().max(),
            OpKind::CollectivePermute(pairs) => pairs.iter().map(|&(from, to)| from.max(to)).max(),
            _ => None,
        };
        let count = self.module.partition_count * self.module.replica_count;
        match highest {
            Some(id) if id as usize >= count => Err(format!("it names device {id} of {count}")),
            _ => Ok(()),
        }
    }

    fn same_types(&self, found: &[Value], expected: &[Value]) -> Check {
        let (found, expected) = (self.types(found), self.types(expected));
        require!(
            found == expected,
            "({}) arrives where ({}) is expected",
            found.iter().format(", "),
            expected.iter().format(", ")
        );
        Ok(())
    }

    fn types(&self, values: &[Value]) -> SmallVec<[&TensorType; 4]> {
        values.iter().map(|&value| &self.module[value]).collect()
    }
}

/// How many operands, results and regions an op may have.
fn arity(op: &Op) -> [RangeInclusive<usize>; 3] {
    const ANY: usize = usize::MAX;
    let exactly =
        |operands, results, regions| [operands..=operands, results..=results, regions..=regions];
    let variadic = op.results.len().max(1);
    match op.kind {
        OpKind::Constant(_) | OpKind::Iota { .. } | OpKind::PartitionId | OpKind::ReplicaId => {
            exactly(0, 1, 0)
        }
        OpKind::Binary(_)
        | OpKind::Compare { .. }
        | OpKind::Pad(_)
        | OpKind::Gather(_)
        | OpKind::DotGeneral(_)
        | OpKind::Convolution(_)
        | OpKind::TriangularSolve(_)
        | OpKind::Rng(_) => exactly(2, 1, 0),
        OpKind::Select | OpKind::Clamp => exactly(3, 1, 0),
        OpKind::DynamicSlice | OpKind::Concatenate { .. } => [1..=ANY, 1..=1, 0..=0],
        OpKind::DynamicUpdateSlice => [2..=ANY, 1..=1, 0..=0],
        OpKind::Scatter(_) => exactly(2 * variadic + 1, variadic, 1),
        OpKind::Reduce { .. } | OpKind::ReduceWindow(_) => exactly(2 * variadic, variadic, 1),
        OpKind::SelectAndScatter(_) => exactly(3, 1, 2),
        OpKind::Sort { .. } | OpKind::AllReduce(_) => exactly(variadic, variadic, 1),
        OpKind::AllGather { .. } | OpKind::AllToAll { .. } => exactly(variadic, variadic, 0),
        OpKind::ReduceScatter { .. } => exactly(1, 1, 1),
        OpKind::Map => [1..=ANY, 1..=1, 1..=1],
        OpKind::RngBitGenerator(_) => exactly(1, 2, 0),
        OpKind::While => [0..=ANY, 0..=ANY, 2..=2],
        OpKind::Case => [1..=1, 0..=ANY, 1..=ANY],
        OpKind::OptimizationBarrier => [0..=ANY, 0..=ANY, 0..=0],
        OpKind::AfterAll => [0..=ANY, 1..=1, 0..=0],
        OpKind::Send { .. } => [1..=ANY, 1..=1, 0..=0],
        OpKind::Recv { .. } => [1..=1, 1..=ANY, 0..=0],
        OpKind::CustomCall(_) => [0..=ANY, 0..=ANY, 0..=ANY],
        OpKind::Composite(_) | OpKind::ManualComputation(_) => [0..=ANY, 0..=ANY, 1..=1],
        OpKind::ShardingGroup { .. } => exactly(1, 0, 0),
        _ => exactly(1, 1, 0),
    }
}

/// Checks the ops that state their result's extents, and dimension numbers that no shape needs.
fn stated_shape(kind: &OpKind, operands: &[&TensorType], results: &[&TensorType]) -> Check {
    match kind {
        OpKind::Constant(_) | OpKind::Iota { .. } if results[0].dtype == crate::DType::Token => {
            return Err("a token has no elements".into());
        }
        OpKind::Constant(literal) => {
            let expected = match literal {
                crate::Literal::Splat(_) => results[0].dtype.host_bytes(),
                crate::Literal::Dense(_) => results[0].host_bytes(),
                crate::Literal::Elided => 0,
            };
            require!(literal.bytes().len() == expected, "its bytes are not a {}", results[0]);
        }
        OpKind::Iota { dimension } | OpKind::Sort { dimension, .. } => {
            pick(&results[0].dims, &[*dimension])?;
        }
        OpKind::Binary(_) | OpKind::Compare { .. } => {
            require!(operands[0].dtype == operands[1].dtype, "(C1) the operands' types differ");
        }
        OpKind::BroadcastInDim { dimensions } => {
            let targets = pick(&results[0].dims, dimensions)?;
            require!(
                targets.len() == operands[0].rank()
                    && izip!(&operands[0].dims, targets).all(|(&from, to)| from == 1 || from == to),
                "(C5) {} does not broadcast to {}",
                operands[0],
                results[0]
            );
        }
        OpKind::Reshape | OpKind::BitcastConvert => {
            let bits = |ty: &TensorType| ty.element_count() * ty.dtype.bits();
            require!(
                bits(operands[0]) == bits(results[0]),
                "{} cannot become {}",
                operands[0],
                results[0]
            );
        }
        OpKind::DynamicSlice => {
            require!(
                operands.len() == operands[0].rank() + 1,
                "(C2) it needs an index a dimension"
            );
            require!(fits(&results[0].dims, &operands[0].dims), "(C4) the slice is too large");
        }
        OpKind::DynamicUpdateSlice => {
            require!(
                operands.len() == operands[0].rank() + 2,
                "(C4) it needs an index a dimension"
            );
        }
        OpKind::AllGather { dimension, .. } | OpKind::ReduceScatter { dimension, .. } => {
            operands.iter().try_for_each(|ty| pick(&ty.dims, &[*dimension]).map(drop))?;
        }
        OpKind::AllToAll { split_dimension, concat_dimension, .. } => {
            let dimension = *split_dimension.max(concat_dimension);
            operands.iter().try_for_each(|ty| pick(&ty.dims, &[dimension]).map(drop))?;
        }
        _ => {}
    }
    Ok(())
}
