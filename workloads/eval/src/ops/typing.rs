//! The element types that kernels rely on. The IR's verifier checks shapes only.

use itertools::Itertools;
use tpusim_ir::{BinaryOp, DType, Module, Op, OpKind, UnaryOp, Value};

use crate::error::{Error, Result};

pub(super) fn check(module: &Module, op: &Op) -> Result<()> {
    let (x, Some(result)) =
        (&op.operands[..], op.results.first().map(|&result| module[result].dtype))
    else {
        return Ok(());
    };
    let dtype = |index: usize| module[x[index]].dtype;
    let all =
        |values: &[Value], dtype: DType| values.iter().all(|&value| module[value].dtype == dtype);
    let scalar = |value: Value, suits: fn(DType) -> bool| {
        module[value].rank() == 0 && suits(module[value].dtype)
    };
    let indices = |values: &[Value]| values.iter().all(|&value| scalar(value, DType::is_integer));
    let region = |index: usize| &module[op.regions[index]];
    let decides = |index: usize| matches!(region(index).results[..], [flag] if scalar(flag, |dtype| dtype == DType::Pred));
    let takes = |index: usize, copies: usize, values: &[Value]| {
        let given = values
            .iter()
            .flat_map(|&value| std::iter::repeat_n(module[value].with_dims(&[]), copies));
        given.eq(region(index).parameters.iter().map(|&parameter| module[parameter].clone()))
    };
    let combines = |index: usize| {
        let (parameters, results) = (&region(index).parameters, &region(index).results);
        parameters.iter().zip(results.iter().cycle()).all(|(&parameter, &result)| {
            module[parameter] == module[result] && module[result].rank() == 0
        })
    };
    let valid = match op.kind {
        OpKind::Unary(UnaryOp::IsFinite) | OpKind::Compare { .. } => result == DType::Pred,
        OpKind::Unary(UnaryOp::Abs | UnaryOp::Real | UnaryOp::Imag) => result == dtype(0).real(),
        OpKind::Binary(BinaryOp::Complex) => result.is_complex() && result.real() == dtype(0),
        OpKind::Unary(_) | OpKind::Binary(_) | OpKind::Clamp | OpKind::Concatenate { .. } => {
            all(x, result)
        }
        OpKind::ReducePrecision { .. } => all(x, result) && result.is_float(),
        OpKind::Select => dtype(0) == DType::Pred && all(&x[1..], result),
        OpKind::Pad(_) => all(x, result) && module[x[1]].rank() == 0,
        OpKind::DynamicSlice => dtype(0) == result && indices(&x[1..]),
        OpKind::DynamicUpdateSlice => all(&x[..2], result) && indices(&x[2..]),
        OpKind::Gather(_) => dtype(0) == result && dtype(1).is_integer(),
        OpKind::Scatter(_) => dtype(x.len() / 2).is_integer() && combines(0),
        OpKind::Reduce { .. } | OpKind::ReduceWindow(_) => {
            x[x.len() / 2..].iter().all(|&value| module[value].rank() == 0) && combines(0)
        }
        OpKind::AllReduce(_) | OpKind::ReduceScatter { .. } => combines(0),
        OpKind::SelectAndScatter(_) => {
            module[x[2]].rank() == 0 && takes(0, 2, &x[..1]) && decides(0) && combines(1)
        }
        OpKind::Rng(_) => x.iter().all(|&value| module[value].rank() == 0),
        OpKind::CustomCall(ref call) if call.target == "ApproxTopK" => {
            let inputs = &x[..x.len() / 2];
            inputs.len() == op.results.len()
                && inputs.iter().map(|&input| &module[input].dims).all_equal()
                && op.regions.len() == 1
                && takes(0, 2, inputs)
                && decides(0)
        }
        OpKind::Sort { .. } => takes(0, 2, x) && decides(0),
        OpKind::Map => {
            takes(0, 1, x) && module[region(0).results[0]] == module[op.results[0]].with_dims(&[])
        }
        OpKind::While => decides(0),
        OpKind::Case => scalar(x[0], |dtype| matches!(dtype, DType::Pred | DType::S32)),
        _ => true,
    };
    if valid {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the types of its operands ({}), regions and results do not agree",
        x.iter().map(|&value| &module[value]).format(", ")
    )))
}
