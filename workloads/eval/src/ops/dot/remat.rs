//! Finds the products that `jax.checkpoint` computes twice, so that they are multiplied once.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tpusim_ir::{Module, Op, OpKind, TensorType};

use super::Dense;
use crate::error::Result;
use crate::ops::Lowering;
use crate::run::Call;
use crate::tensor::Tensor;

/// With fewer multiplications for each element, keeping and comparing costs more than it saves.
const LEAST_INTENSITY: f64 = 32.0;
const LEAST_MULTIPLICATIONS: f64 = 2e6;

/// The source line and the result of each product that is computed again.
pub(crate) type Recomputed<'a> = FxHashSet<(u32, &'a TensorType)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Only,
    First,
    Second,
}

impl Lowering<'_> {
    /// Of the product that is being lowered, given its loops and the elements of its three arrays.
    pub(super) fn remat_pass(&self, loops: &[usize], elements: [usize; 3]) -> Pass {
        let multiplications: f64 = loops.iter().map(|&size| size as f64).product();
        let elements: f64 = elements.iter().map(|&count| count as f64).sum();
        let is_costly = multiplications >= LEAST_MULTIPLICATIONS.max(LEAST_INTENSITY * elements);
        let module = self.module;
        let Some(op) = self.graph.source.map(|op| &module[op]).filter(|_| is_costly) else {
            return Pass::Only;
        };
        let recomputed = self.recomputed.get_or_init(|| {
            let again = module.ops.values().filter(|op| is_recomputation(module, op));
            again.map(|op| identity(module, op)).collect()
        });
        if is_recomputation(module, op) {
            Pass::Second
        } else if recomputed.contains(&identity(module, op)) {
            Pass::First
        } else {
            Pass::Only
        }
    }
}

fn is_recomputation(module: &Module, op: &Op) -> bool {
    // A sum of products over devices is lowered as one product.
    matches!(op.kind, OpKind::DotGeneral(_) | OpKind::AllReduce(_) | OpKind::ReduceScatter { .. })
        && module[op.location].name.contains("rematted_computation")
}

fn identity<'a>(module: &'a Module, op: &Op) -> (u32, &'a TensorType) {
    (module[op.location].line, &module[op.results[0]])
}

pub(super) fn multiply(dense: &Arc<Dense>, pass: Pass, call: &mut Call) -> Result<Tensor> {
    let (operands, remembered) = call.with_remembered();
    if pass == Pass::Second
        && let Some(result) = remembered.take(dense, operands)
    {
        return Ok(result);
    }
    let result = dense.multiply(operands)?;
    if pass == Pass::First {
        remembered.keep(dense, operands, &result);
    }
    Ok(result)
}
