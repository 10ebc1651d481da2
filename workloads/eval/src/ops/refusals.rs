//! What a TPU's compiler refuses, in its words. The chip has no 64-bit arithmetic: XLA rewrites most
//! 64-bit ops into pairs of 32-bit ones, and gives up on the rest.

use tpusim_ir::{DType, Module, Op, OpKind, TensorType};

use crate::error::{Error, Result};

const HINT: &str = "Pass --numerics ieee to compute it anyway";

pub(super) fn check(module: &Module, op: &Op) -> Result<()> {
    let types = || op.operands.iter().chain(&op.results).map(|&value| &module[value]);
    types().try_for_each(check_type)?;
    let has = |dtypes: &[DType]| types().any(|ty| dtypes.contains(&ty.dtype));
    let refused = match op.kind {
        OpKind::DotGeneral(_) | OpKind::Convolution(_) => has(&[DType::S64, DType::U64]),
        // A pair of f32 does not have an f64's bits.
        OpKind::BitcastConvert => {
            module[op.operands[0]].dtype == DType::F64 && module[op.results[0]].dtype != DType::F64
        }
        _ => false,
    };
    if !refused {
        return Ok(());
    }
    let operands: Vec<_> = op.operands.iter().map(|&value| module[value].to_string()).collect();
    Err(Error::unimplemented(format!(
        "While rewriting computation to not contain X64 element types, XLA encountered an HLO for which this rewriting is not implemented: {} {}({}). {HINT}",
        module[op.results[0]],
        op.kind.name(),
        operands.join(", ")
    )))
}

pub(super) fn check_type(ty: &TensorType) -> Result<()> {
    if ty.dtype == DType::C128 {
        Err(Error::invalid(format!("Element type C128 is not supported on TPU. {HINT}")))
    } else {
        Ok(())
    }
}
