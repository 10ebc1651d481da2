//! A kernel's arithmetic, as StableHLO's ops.

mod elementwise;
mod shaping;

use itertools::Itertools;
use tpusim_ir::{BinaryOp, Builder, Comparison, DType, OpKind, TensorType, Value};

use super::{Reader, first, name};
use crate::error::{ImportError, Result, malformed, unsupported};
use crate::mlir::Operation;

impl Reader<'_> {
    pub(super) fn vector_op(&mut self, op: &Operation) -> Result<()> {
        let unknown = || unsupported(format!("the Mosaic op {}", name(op)));
        let Ok(([result], [])) = first(&op.results) else { return unknown() };
        let is_zero =
            |id| self.literals.get(id).is_some_and(|it| it.bytes().iter().all(|&b| b == 0));
        // A matmul adds to its last operand, which is mostly zeros.
        let is_plain = name(op) == "tpu.matmul" && op.operands.last().is_some_and(is_zero);
        let operands = &op.operands[..op.operands.len() - usize::from(is_plain)];
        let Ok(ty) = self.ty(result) else { return unknown() };
        self.refuse_as_mosaic_does(op, &ty)?;
        let x: Vec<Value> = operands.iter().map(|&id| self.value(id)).try_collect()?;
        let mut ops = Ops { builder: &mut self.segment.builder, op, ty };
        let value = match ops.elementwise(&x)? {
            Some(value) => Some(value),
            None => ops.shaping(&x)?,
        };
        value.map_or_else(unknown, |value| {
            self.define(result, value);
            Ok(())
        })
    }

    fn refuse_as_mosaic_does(&self, op: &Operation, ty: &TensorType) -> Result<()> {
        let why = match (name(op), &op.operands[..]) {
            ("addi", _) if (2..16).contains(&ty.dtype.bits()) && ty.dtype != DType::Pred => {
                "Only vector<i16> and vector<i32> are supported in arith.addi"
            }
            ("tpu.dynamic_rotate", [_, amount]) if !self.literals.contains_key(amount) => {
                let axis: usize = op.require("dimension")?.natural()?;
                let mut tiled = ty.dims.iter().enumerate().rev().zip([128, 8]);
                if tiled.all(|((dim, extent), tile)| dim != axis || extent % tile == 0) {
                    return Ok(());
                }
                "unsupported unaligned shape in a roll by an amount that is not constant"
            }
            _ => return Ok(()),
        };
        Err(ImportError::Refused(format!("Not implemented: {why}")))
    }
}

/// Writes one op, whose result has the type `ty`. The verifier checks the operands afterwards.
struct Ops<'a> {
    builder: &'a mut Builder,
    op: &'a Operation,
    ty: TensorType,
}

impl Ops<'_> {
    fn dtype(&self, x: Option<&Value>) -> DType {
        x.map_or(self.ty.dtype, |&x| self.builder.module[x].dtype)
    }

    /// An op with the result's shape.
    fn same(&mut self, kind: OpKind, x: &[Value], dtype: DType) -> Value {
        self.builder.typed(kind, x, self.ty.with_dtype(dtype))
    }

    /// An op with its first operand's shape.
    fn like(&mut self, kind: OpKind, x: &[Value], dtype: DType) -> Value {
        let ty = x.first().map_or(&self.ty, |&x| &self.builder.module[x]).with_dtype(dtype);
        self.builder.typed(kind, x, ty)
    }

    fn compare(&mut self, direction: Comparison, x: &[Value]) -> Value {
        self.like(OpKind::Compare { direction, total_order: false }, x, DType::Pred)
    }

    fn pair(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.like(OpKind::Binary(op), &[a, b], self.dtype(Some(&a)))
    }

    fn with(&mut self, op: BinaryOp, x: Value, constant: f64) -> Value {
        let constant = self.builder.splat(self.builder.module[x].clone(), constant);
        self.pair(op, x, constant)
    }

    fn convert(&mut self, x: Value, dtype: DType) -> Value {
        if self.dtype(Some(&x)) == dtype { x } else { self.like(OpKind::Convert, &[x], dtype) }
    }

    fn bitcast(&mut self, x: Value, dtype: DType) -> Value {
        let is_same = self.dtype(Some(&x)) == dtype;
        if is_same { x } else { self.like(OpKind::BitcastConvert, &[x], dtype) }
    }
}

/// A TPU packs narrow elements of neighbouring rows, not columns, into one word.
pub(super) fn repack(builder: &mut Builder, x: Value, to: &TensorType) -> Result<Value> {
    let from = builder.module[x].clone();
    let (wide, narrow) =
        if from.dtype.bits() > to.dtype.bits() { (&from, to) } else { (to, &from) };
    let packing = wide.dtype.bits() / narrow.dtype.bits().max(1);
    let Some((&columns, rows)) = wide.dims.split_last().filter(|_| packing > 1) else {
        return Ok(builder.typed(OpKind::BitcastConvert, &[x], to.clone()));
    };
    let rows = rows.iter().product();
    let [stacked, side_by_side] = [[rows, packing, columns], [rows, columns, packing]];
    let (swap, words) = (OpKind::Transpose { permutation: [0, 2, 1][..].into() }, [rows, columns]);
    let steps = if from.dtype == narrow.dtype {
        [
            (OpKind::Reshape, from.with_dims(&stacked)),
            (swap, from.with_dims(&side_by_side)),
            (OpKind::BitcastConvert, to.with_dims(&words)),
        ]
    } else {
        [
            (OpKind::Reshape, from.with_dims(&words)),
            (OpKind::BitcastConvert, to.with_dims(&side_by_side)),
            (swap, to.with_dims(&stacked)),
        ]
    };
    let packed = steps.into_iter().fold(x, |x, (kind, ty)| builder.typed(kind, &[x], ty));
    Ok(builder.reshape(packed, &to.dims))
}

/// And whether it is unsigned.
pub(super) fn integer_comparison(op: &Operation) -> Result<(Comparison, bool)> {
    use Comparison::*;
    let code: usize = op.require("predicate")?.natural()?;
    match [Eq, Ne, Lt, Le, Gt, Ge, Lt, Le, Gt, Ge].get(code) {
        Some(&direction) => Ok((direction, code > 5)),
        None => malformed(format!("there is no comparison {code}")),
    }
}
