//! A kernel's elementwise ops. MLIR's integers have no sign and its ops do; here integers are
//! signed, and an unsigned op has bitcasts round it.

use tpusim_ir::{BinaryOp, Comparison, Composite, CustomCall, DType, OpKind, UnaryOp, Value};

use super::{Ops, integer_comparison};
use crate::error::{Result, malformed, unsupported};
use crate::mlir::{Attr, Type};
use crate::mosaic::name;

impl Ops<'_> {
    pub(super) fn elementwise(&mut self, x: &[Value]) -> Result<Option<Value>> {
        let (name, dtype) = (name(self.op), self.ty.dtype);
        if let Some(op) = unary(name) {
            return Ok(Some(self.same(OpKind::Unary(op), x, dtype)));
        }
        if let Some(op) = binary(name) {
            let x = self.unsigned_if(name.ends_with("ui"), x);
            let value = self.same(OpKind::Binary(op), &x, self.dtype(x.first()));
            return Ok(Some(self.bitcast(value, dtype)));
        }
        Ok(Some(match (name, x) {
            ("select", _) => self.same(OpKind::Select, x, dtype),
            ("cmpi", _) => {
                let (direction, is_unsigned) = integer_comparison(self.op)?;
                let x = self.unsigned_if(is_unsigned, x);
                self.compare(direction, &x)
            }
            ("cmpf", _) => {
                use Comparison::*;
                // A TPU has one inequality, which holds for NaN.
                match self.op.require("predicate")?.integer()? {
                    code @ 1..=6 => self.compare([Eq, Gt, Ge, Lt, Le, Ne][code as usize - 1], x),
                    13 => self.compare(Ne, x),
                    _ => return Ok(None),
                }
            }
            ("extsi", &[x]) if self.builder.module[x].dtype == DType::Pred => {
                let one = self.convert(x, dtype);
                self.same(OpKind::Unary(UnaryOp::Negate), &[one], dtype)
            }
            ("trunci", &[x]) if dtype == DType::Pred => {
                let bit = self.with(BinaryOp::And, x, 1.0);
                self.convert(bit, dtype)
            }
            ("extf" | "truncf" | "extsi" | "trunci" | "sitofp" | "fptosi" | "index_cast", &[x]) => {
                self.convert(x, dtype)
            }
            ("extui" | "uitofp" | "fptoui", [_]) => {
                let x = self.unsigned_if(true, x)[0];
                let value = self.convert(x, unsigned(dtype));
                self.bitcast(value, dtype)
            }
            ("bitcast", &[x]) => self.bitcast(x, dtype),
            ("math.exp2", &[x]) => {
                let two = self.builder.splat(self.ty.clone(), 2.0);
                self.same(OpKind::Binary(BinaryOp::Power), &[two, x], dtype)
            }
            ("tpu.reciprocal", &[x]) => {
                let one = self.builder.splat(self.ty.clone(), 1.0);
                self.same(OpKind::Binary(BinaryOp::Divide), &[one, x], dtype)
            }
            ("tpu.weird", [_]) => {
                let is_finite = self.same(OpKind::Unary(UnaryOp::IsFinite), x, dtype);
                self.same(OpKind::Unary(UnaryOp::Not), &[is_finite], dtype)
            }
            ("tpu.reduce_precision", [_]) => {
                let exponent_bits = self.op.require("exponent_bits")?.natural()?;
                let mantissa_bits = self.op.require("mantissa_bits")?.natural()?;
                self.same(OpKind::ReducePrecision { exponent_bits, mantissa_bits }, x, dtype)
            }
            ("math.erf", [_]) => self.erf(x),
            ("tpu.stochastic_convert", &[x, random]) => self.round_at_random(x, random)?,
            ("tpu.pack_elementwise", [_, ..]) => self.pack(x)?,
            ("tpu.unpack_elementwise", &[x]) => {
                let narrow = self.element("source_type")?;
                let shift = self.op.require("index")?.integer()? as f64 * narrow.bits() as f64;
                let shifted = self.with(BinaryOp::ShiftRightLogical, x, shift);
                let bits = self.convert(shifted, integer("u", narrow));
                let value = self.bitcast(bits, narrow);
                self.convert(value, dtype)
            }
            _ => return Ok(None),
        }))
    }

    /// Random bits are added to those that the narrow type drops.
    fn round_at_random(&mut self, x: Value, random: Value) -> Result<Value> {
        let kept = match self.ty.dtype {
            DType::F16 => 10,
            DType::Bf16 => 7,
            DType::F8E4M3Fn | DType::F8E4M3B11Fnuz => 3,
            DType::F8E5M2 => 2,
            other => return unsupported(format!("stochastic rounding to {other}")),
        };
        let step = f64::from(1 << (23 - kept));
        let (bits, noise) =
            (self.bitcast(x, DType::S32), self.with(BinaryOp::And, random, step - 1.0));
        let noisy = self.pair(BinaryOp::Add, bits, noise);
        let cut = self.with(BinaryOp::And, noisy, -step);
        let rounded = self.bitcast(cut, DType::F32);
        let is_finite = self.same(OpKind::Unary(UnaryOp::IsFinite), &[x], DType::Pred);
        let value = self.same(OpKind::Select, &[is_finite, rounded, x], DType::F32);
        Ok(self.convert(value, self.ty.dtype))
    }

    fn pack(&mut self, parts: &[Value]) -> Result<Value> {
        let (narrow, word) = (self.element("target_type")?, integer("u", self.ty.dtype));
        let mut packed = self.builder.splat(self.ty.with_dtype(word), 0.0);
        for (index, &part) in parts.iter().enumerate() {
            let value = self.convert(part, narrow);
            let bits = self.bitcast(value, integer("u", narrow));
            let wide = self.convert(bits, word);
            let placed = self.with(BinaryOp::ShiftLeft, wide, (index * narrow.bits()) as f64);
            packed = self.pair(BinaryOp::Or, packed, placed);
        }
        Ok(self.bitcast(packed, self.ty.dtype))
    }

    /// The evaluator has a kernel for the composite, so nothing runs its decomposition.
    fn erf(&mut self, x: &[Value]) -> Value {
        let (name, ty) = ("chlo.erf".to_owned(), self.ty.clone());
        let call =
            OpKind::CustomCall(Box::new(CustomCall { target: name.clone(), ..<_>::default() }));
        let types = [ty.clone()];
        let body = self.builder.region(&types, |builder, x| vec![builder.typed(call, x, ty)]);
        let kind = OpKind::Composite(Box::new(Composite { name, ..<_>::default() }));
        let op = self.builder.op(kind, x, types, &[body]);
        self.builder.module[op].results[0]
    }

    fn element(&self, attribute: &str) -> Result<DType> {
        match self.op.require(attribute)? {
            Attr::Type(Type::Element(dtype)) => Ok(*dtype),
            _ => malformed(format!("`{attribute}` is not a type of numbers")),
        }
    }

    fn unsigned_if(&mut self, is_unsigned: bool, x: &[Value]) -> Vec<Value> {
        let cast = |&x: &Value| match is_unsigned {
            true => self.bitcast(x, unsigned(self.dtype(Some(&x)))),
            false => x,
        };
        x.iter().map(cast).collect()
    }
}

/// The integers of a type's width, with the prefix `s` or `u`.
fn integer(prefix: &str, dtype: DType) -> DType {
    format!("{prefix}{}", dtype.bits()).parse().unwrap_or(dtype)
}

fn unsigned(dtype: DType) -> DType {
    if dtype.is_signed() { integer("u", dtype) } else { dtype }
}

fn unary(name: &str) -> Option<UnaryOp> {
    use UnaryOp::*;
    Some(match name.strip_prefix("math.").unwrap_or(name) {
        "absf" | "absi" => Abs,
        "cos" => Cosine,
        "ctlz" => CountLeadingZeros,
        "ctpop" => Popcnt,
        "exp" => Exponential,
        "log1p" => LogPlusOne,
        "negf" => Negate,
        "round" => RoundNearestAfz,
        "roundeven" => RoundNearestEven,
        "sin" => Sine,
        "tpu.logistic" => Logistic,
        // The rest have StableHLO's names.
        other => return other.parse().ok(),
    })
}

fn binary(name: &str) -> Option<BinaryOp> {
    use BinaryOp::*;
    Some(match name {
        "addf" | "addi" => Add,
        "subf" | "subi" => Subtract,
        "mulf" | "muli" => Multiply,
        "divf" | "divsi" | "divui" => Divide,
        "remf" | "remsi" | "remui" => Remainder,
        "maximumf" | "maxsi" | "maxui" => Maximum,
        "minimumf" | "minsi" | "minui" => Minimum,
        "andi" => And,
        "ori" => Or,
        "xori" => Xor,
        "shli" => ShiftLeft,
        "shrsi" => ShiftRightArithmetic,
        "shrui" => ShiftRightLogical,
        "math.atan2" => Atan2,
        "math.powf" => Power,
        _ => return None,
    })
}
