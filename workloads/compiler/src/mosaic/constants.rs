//! Finds the tables that steer a kernel, such as an attention mask's, among a program's constants.

use rustc_hash::FxHashMap;
use tpusim_ir::{Module, OpId, OpKind, SecondaryMap, Value, xla};

pub(super) struct Constants {
    definitions: SecondaryMap<Value, Option<OpId>>,
    /// The outer value that a region's parameter always is.
    passed: FxHashMap<Value, Value>,
}

impl Constants {
    pub fn new(module: &Module) -> Self {
        let mut passed = FxHashMap::default();
        for op in module.ops.values() {
            let Some(region) = op.regions.last().map(|&region| &module[region]) else { continue };
            for (index, (&parameter, &operand)) in
                region.parameters.iter().zip(&op.operands).enumerate()
            {
                match op.kind {
                    OpKind::While if region.results[index] != parameter => {}
                    OpKind::While | OpKind::ManualComputation(_) | OpKind::Composite(_) => {
                        passed.insert(parameter, operand);
                    }
                    _ => {}
                }
            }
        }
        Self { definitions: module.definitions(), passed }
    }

    /// The elements of a value that is a constant, moved about but not changed.
    pub fn integers(&self, module: &Module, mut value: Value) -> Option<Vec<i64>> {
        let count = module[value].element_count();
        while module[value].element_count() == count || module[value].element_count() == 1 {
            let Some(op) = self.definitions[value].map(|op| &module[op]) else {
                value = *self.passed.get(&value)?;
                continue;
            };
            let result = op.results.iter().position(|&result| result == value)?;
            value = match &op.kind {
                OpKind::Constant(literal) => {
                    let (dtype, own) = (module[value].dtype, module[value].element_count());
                    return (0..count).map(|index| literal.integer(dtype, index % own)).collect();
                }
                OpKind::BroadcastInDim { dimensions } if dimensions.is_sorted() => op.operands[0],
                OpKind::Reshape | OpKind::ShardingConstraint(_) => op.operands[0],
                OpKind::OptimizationBarrier => op.operands[result],
                kind if [xla::BITCAST, xla::COPY].contains(&kind.name()) => *op.operands.first()?,
                _ => return None,
            };
        }
        None
    }
}
