//! A `shard_map`, which JAX writes as a call between two custom calls that change shapes from
//! global to local and back.

use std::sync::Arc;

use itertools::Itertools;
use tpusim_ir::{ManualComputation, OpKind, Sharding, Value};

use super::Lowering;
use super::shardings::frontend;
use crate::error::Result;
use crate::hlo::{Computation, Instruction};

/// The three instructions. The call stands in for an end that has no arrays.
struct Ends<'a> {
    before: &'a Instruction<'a>,
    call: &'a Instruction<'a>,
    after: &'a Instruction<'a>,
}

impl<'a> Lowering<'a> {
    /// `None` if the call is an ordinary one.
    pub(super) fn manual_computation(
        &mut self,
        computation: &'a Computation,
        call: &'a Instruction,
        operands: &[Value],
    ) -> Result<Option<Vec<Value>>> {
        if !call.text("to_apply")?.contains("xla.sdy.manual_computation_body")
            || self.builder.module.is_optimized
        {
            return Ok(None);
        }
        let ends = Ends::of(computation, call);
        let ranks = [
            operands.iter().map(|&value| self.builder.module[value].rank()).collect_vec(),
            ends.after.shape.leaves().iter().map(|leaf| leaf.0.rank()).collect_vec(),
        ];
        let manual = match self.over_named_mesh(computation, &ends, &ranks) {
            Some(manual) => manual,
            None => self.in_frontend_attributes(&ends, &ranks)?,
        };
        let body = self.region(self.callee(call, "to_apply")?)?;
        let kind = OpKind::ManualComputation(Box::new(manual));
        Ok(Some(self.emit(kind, operands, &ends.after.shape, &[body])))
    }

    /// Each operand has a constraint of its own before it, and the tiles name the manual axes.
    fn over_named_mesh(
        &self,
        computation: &Computation,
        ends: &Ends,
        [operands, results]: &[Vec<usize>; 2],
    ) -> Option<ManualComputation> {
        let tiles = [(ends.call, results.len()), (ends.before, operands.len())];
        let mut tiles =
            tiles.into_iter().flat_map(|(it, count)| (0..count).map(move |leaf| (it, leaf)));
        let tile = tiles.find_map(|(it, leaf)| self.shardings.named(it, leaf))?;
        let sharding =
            |it: &Instruction, leaf: usize, rank: usize| match self.shardings.named(it, leaf) {
                Some(named) => named.of_rank(rank),
                None => Arc::new(Sharding::replicated(tile.mesh().clone(), rank)),
            };
        let constraints = ends.before.operands.iter().map(|&at| &computation.instructions[at]);
        Some(ManualComputation {
            in_shardings: constraints
                .zip(operands)
                .map(|(it, &rank)| sharding(it, 0, rank))
                .collect(),
            out_shardings: (0..)
                .zip(results)
                .map(|(leaf, &rank)| sharding(ends.after, leaf, rank))
                .collect(),
            manual_axes: tile.manual_axes.clone(),
        })
    }

    fn in_frontend_attributes(
        &mut self,
        ends: &Ends,
        [operands, results]: &[Vec<usize>; 2],
    ) -> Result<ManualComputation> {
        let mut read = |it: &Instruction, key: &str, ranks: &[usize]| -> Result<Vec<_>> {
            let each =
                (0..).zip(ranks).map(|(index, &rank)| self.shardings.shardy(it, key, index, rank));
            each.map(|sharding| sharding?.map_or_else(|| it.fail(format!("it lacks {key}")), Ok))
                .collect()
        };
        // Where the custom calls state nothing, the call does.
        let key = "xla.sdy.in_shardings";
        let before = if frontend(ends.before, key).is_some() { ends.before } else { ends.call };
        let in_shardings = read(before, key, operands)?;
        let out_shardings = read(ends.after, "xla.sdy.out_shardings", results)?;
        let names =
            [before, ends.after].into_iter().find_map(|it| frontend(it, "xla.sdy.manual_axes"));
        let names = names.unwrap_or_default();
        let axes = in_shardings.iter().chain(&out_shardings).take(1).flat_map(|it| &it.mesh.axes);
        let manual_axes =
            axes.positions(|axis| names.contains(&format!("\"{}\"", axis.name))).collect();
        Ok(ManualComputation { in_shardings, out_shardings, manual_axes })
    }
}

impl<'a> Ends<'a> {
    fn of(computation: &'a Computation, call: &'a Instruction) -> Self {
        let first_operand =
            |it: &Instruction| Some(&computation.instructions[*it.operands.first()?]);
        let source = |it: &Instruction| {
            let operand = first_operand(it)?;
            operand.tuple_index().map_or(Some(operand), |_| first_operand(operand))
        };
        let mut custom_calls =
            computation.instructions.iter().filter(|it| it.opcode == "custom-call");
        let after = custom_calls.find(|it| source(it).is_some_and(|it| std::ptr::eq(it, call)));
        Self { before: source(call).unwrap_or(call), call, after: after.unwrap_or(call) }
    }
}
