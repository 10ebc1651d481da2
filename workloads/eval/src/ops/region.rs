//! Regions that combine or compare scalars: lowering them, and recognizing the usual ones.

use std::fmt::Write;

use tpusim_ir::{BinaryOp, Module, Op, OpKind, RegionId, TensorType, Value};

use super::Lowering;
use crate::error::Result;
use crate::fused::Monoid;
use crate::plan::{Block, Scope, Slot, Slots};

impl Lowering<'_> {
    /// A block that a kernel applies to whole arrays.
    pub(super) fn scalar_block(
        &mut self,
        types: &[TensorType],
        body: impl FnOnce(&mut Self, &[Slot]) -> Result<Slots>,
    ) -> Result<Block> {
        self.open(Scope::Closed);
        let parameters: Slots = types.iter().map(|ty| self.graph.parameter(ty.clone())).collect();
        let results = body(self, &parameters)?;
        Ok(self.close(&parameters, &results))
    }

    pub(super) fn region_block(&mut self, region: RegionId) -> Result<Block> {
        self.scalar_block(&self.types(&self.module[region].parameters), |this, parameters| {
            this.inline(region, parameters)
        })
    }

    /// Converts operands to the types in which the region combines them, which may be wider.
    pub(super) fn promote(&mut self, operands: &[Slot], region: RegionId) -> Result<Slots> {
        let types =
            self.module[region].results.iter().map(|&result| self.module[result].dtype).cycle();
        operands
            .iter()
            .zip(types)
            .map(|(&operand, dtype)| self.graph.convert(operand, dtype))
            .collect()
    }

    /// The op of a region that does nothing but apply it to its two parameters.
    pub(super) fn combining_op(&self, region: RegionId) -> Option<BinaryOp> {
        let tpusim_ir::Region { parameters, results, .. } = &self.module[region];
        let (&[a, b], &[result]) = (&parameters[..], &results[..]) else { return None };
        let op = definition(self.module, region, result)?;
        let OpKind::Binary(binary) = op.kind else { return None };
        (op.operands[..] == [a, b] || op.operands[..] == [b, a]).then_some(binary)
    }

    pub(super) fn monoid(&self, region: RegionId) -> Option<Monoid> {
        Monoid::of(self.combining_op(region)?, self.module[self.module[region].results[0]].dtype)
    }

    /// Applies a region to the operands, element by element.
    pub(super) fn map(
        &mut self,
        operands: &[Slot],
        region: RegionId,
        types: &[TensorType],
    ) -> Result<Slots> {
        let block = self.region_block(region)?;
        Ok(self.graph.batched(operands, types, vec![block], |call, _| {
            let arguments = std::mem::take(call.operands);
            call.apply(0, arguments)
        }))
    }
}

/// The op of `region` that gives `value`, seen through sharding constraints.
pub(super) fn definition(module: &Module, region: RegionId, value: Value) -> Option<&Op> {
    let value = unconstrained(module, region, value);
    module[region].ops.iter().map(|&op| &module[op]).find(|op| op.results.contains(&value))
}

fn unconstrained(module: &Module, region: RegionId, mut value: Value) -> Value {
    for op in module[region].ops.iter().rev().map(|&op| &module[op]) {
        if matches!(op.kind, OpKind::ShardingConstraint(_)) && op.results[0] == value {
            value = op.operands[0];
        }
    }
    value
}

/// How a value is computed, such as `add(p0,p1)`, with parameters numbered by `rename`. `None` if
/// that refuses one, or the formula is long or has regions.
pub(super) fn formula(
    module: &Module,
    region: RegionId,
    value: Value,
    rename: &dyn Fn(usize) -> Option<usize>,
) -> Option<String> {
    fn write(
        text: &mut String,
        module: &Module,
        region: RegionId,
        value: Value,
        rename: &dyn Fn(usize) -> Option<usize>,
    ) -> Option<()> {
        let value = unconstrained(module, region, value);
        if let Some(parameter) =
            module[region].parameters.iter().position(|&parameter| parameter == value)
        {
            return write!(text, "p{}", rename(parameter)?).ok();
        }
        let Some(op) = definition(module, region, value) else {
            return write!(text, "{value}").ok();
        };
        match &op.kind {
            _ if text.len() > 2000 || !op.regions.is_empty() || op.results.len() > 1 => {
                return None;
            }
            OpKind::Compare { direction, total_order: false } => {
                write!(text, "{direction:?}(").ok()?
            }
            OpKind::Unary(_) | OpKind::Binary(_) | OpKind::Select => {
                write!(text, "{}(", op.kind.name()).ok()?
            }
            other => write!(text, "{other:?}:{}(", module[value]).ok()?,
        }
        for (index, &operand) in op.operands.iter().enumerate() {
            text.push_str(if index > 0 { "," } else { "" });
            write(text, module, region, operand, rename)?;
        }
        write!(text, ")").ok()
    }
    let mut text = String::new();
    write(&mut text, module, region, value, rename).map(|()| text)
}
