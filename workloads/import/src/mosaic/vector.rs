//! A kernel's arithmetic, as StableHLO's ops. MLIR's integers have no sign and its ops do; here
//! integers are signed, and an unsigned op has bitcasts round it.

use itertools::Itertools;
use tpusim_ir::{
    BinaryOp, Builder, Comparison, Composite, CustomCall, DType, Dims, Dot, Gather, OpKind,
    Precision, Slice, TensorType, UnaryOp, Value, other_dimensions,
};

use super::{Reader, case, first, lists, name, sizes};
use crate::error::{ImportError, Result, malformed, unsupported};
use crate::mlir::{Attr, Operation, Type};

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
    fn elementwise(&mut self, x: &[Value]) -> Result<Option<Value>> {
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

    fn shaping(&mut self, x: &[Value]) -> Result<Option<Value>> {
        let (op, ty) = (self.op, self.ty.clone());
        let kind = match (name(op), x) {
            ("vector.shape_cast" | "tpu.reshape", _) => OpKind::Reshape,
            ("vector.broadcast", &[x]) => {
                let skipped = ty.rank().saturating_sub(self.builder.module[x].rank());
                OpKind::BroadcastInDim { dimensions: (skipped..ty.rank()).collect() }
            }
            ("tpu.transpose" | "vector.transpose", _) => {
                OpKind::Transpose { permutation: sizes(op, "permutation")? }
            }
            ("tpu.concatenate", _) => {
                OpKind::Concatenate { dimension: op.require("dimension")?.natural()? }
            }
            ("tpu.repeat", &[x]) => {
                let times: u16 = op.require("times")?.natural()?;
                let kind = OpKind::Concatenate { dimension: op.require("dimension")?.natural()? };
                return Ok(Some(self.builder.typed(kind, &vec![x; times.into()], ty)));
            }
            ("tpu.iota", _) => match sizes(op, "dimensions")?[..] {
                [dimension] => OpKind::Iota { dimension },
                _ => return Ok(None),
            },
            ("vector.extract_strided_slice", &[x]) => {
                return Ok(Some(self.slice(x, sizes(op, "offsets")?, &ty.dims)));
            }
            ("vector.extract", &[x]) => {
                let position = sizes(op, "static_position")?;
                let extents = [&vec![1; position.len()], &ty.dims[..]].concat();
                let part = self.slice(x, position, &extents);
                return Ok(Some(self.builder.reshape(part, &ty.dims)));
            }
            ("tpu.bitcast", &[x]) => return repack(self.builder, x, &ty).map(Some),
            ("tpu.matmul", [_, _, ..]) => return self.matmul(x).map(Some),
            ("vector.multi_reduction", &[x, initial]) => {
                return self.reduction(x, initial).map(Some);
            }
            ("tpu.reduce_index", &[x]) => return self.index_of_extreme(x).map(Some),
            ("tpu.dynamic_rotate", &[x, amount]) => return self.rotate(x, amount).map(Some),
            ("tpu.dynamic_gather", &[x, indices]) => match sizes(op, "dimensions")?[..] {
                [axis] => return self.take_along(x, indices, axis).map(Some),
                _ => return Ok(None),
            },
            _ => return Ok(None),
        };
        Ok(Some(self.builder.typed(kind, x, ty)))
    }

    fn matmul(&mut self, x: &[Value]) -> Result<Value> {
        let numbers = lists(self.op.require("dimension_numbers")?)?;
        let Ok([lhs_contracting, rhs_contracting, _, _, _, lhs_batching, rhs_batching]) =
            <[Dims; 7]>::try_from(numbers)
        else {
            return malformed("a matmul's dimension numbers are not seven lists");
        };
        let is_exact = case(self.op, "precision") == Some("fp32");
        let precision = if is_exact { Precision::Highest } else { Precision::Default };
        let dot = Dot {
            lhs_batching,
            rhs_batching,
            lhs_contracting,
            rhs_contracting,
            precision,
            algorithm: None,
        };
        let product = self.same(OpKind::DotGeneral(Box::new(dot)), &x[..2], self.ty.dtype);
        Ok(x.get(2).map_or(product, |&sum| self.pair(BinaryOp::Add, sum, product)))
    }

    fn reduction(&mut self, x: Value, initial: Value) -> Result<Value> {
        let op = match case(self.op, "kind").unwrap_or_default() {
            "add" => BinaryOp::Add,
            "mul" => BinaryOp::Multiply,
            "maximumf" | "maxnumf" | "maxsi" => BinaryOp::Maximum,
            "minimumf" | "minnumf" | "minsi" => BinaryOp::Minimum,
            other => return unsupported(format!("a kernel's reduction by {other}")),
        };
        let reduced = self.reduce(op, x, sizes(self.op, "reduction_dims")?);
        let reduced = self.builder.reshape(reduced, &self.ty.dims);
        Ok(self.pair(op, initial, reduced))
    }

    fn reduce(&mut self, op: BinaryOp, x: Value, dimensions: Dims) -> Value {
        let ty = self.builder.module[x].clone();
        let signed_range = 2f64.powi(ty.dtype.bits() as i32 - 1);
        let identity = match (op, ty.dtype.is_float()) {
            (BinaryOp::Maximum, true) => f64::NEG_INFINITY,
            (BinaryOp::Minimum, true) => f64::INFINITY,
            (BinaryOp::Maximum, false) => -signed_range,
            (BinaryOp::Minimum, false) => signed_range - 1.0,
            _ => f64::from(op == BinaryOp::Multiply),
        };
        let identity = self.builder.splat(TensorType::scalar(ty.dtype), identity);
        let body = self.builder.combiner(op, ty.dtype);
        let kept: Dims =
            other_dimensions(ty.rank(), &dimensions, &[]).iter().map(|&dim| ty.dims[dim]).collect();
        let kind = OpKind::Reduce { dimensions };
        let op = self.builder.op(kind, &[x, identity], [ty.with_dims(&kept)], &[body]);
        self.builder.module[op].results[0]
    }

    /// The first NaN, or else the first of the largest or smallest elements.
    fn index_of_extreme(&mut self, x: Value) -> Result<Value> {
        let (axis, ty) = (self.op.require("axis")?.natural()?, self.builder.module[x].clone());
        let is_max = case(self.op, "kind") == Some("arg_max");
        let op = if is_max { BinaryOp::Maximum } else { BinaryOp::Minimum };
        let extreme = self.reduce(op, x, [axis][..].into());
        let others = other_dimensions(ty.rank(), &[axis], &[]);
        let extreme = self.builder.broadcast(extreme, &ty.dims, &others);
        let is_extreme = self.compare(Comparison::Eq, &[x, extreme]);
        let is_nan = self.compare(Comparison::Ne, &[x, x]);
        let is_wanted = self.pair(BinaryOp::Or, is_extreme, is_nan);
        let indices = ty.with_dtype(self.ty.dtype);
        let index = self.builder.typed(OpKind::Iota { dimension: axis }, &[], indices.clone());
        let never = self.builder.splat(indices.clone(), i32::MAX.into());
        let wanted = self.builder.typed(OpKind::Select, &[is_wanted, index, never], indices);
        let first = self.reduce(BinaryOp::Minimum, wanted, [axis][..].into());
        Ok(self.builder.reshape(first, &self.ty.dims))
    }

    fn rotate(&mut self, x: Value, amount: Value) -> Result<Value> {
        let (axis, ty) = (self.op.require("dimension")?.natural()?, self.ty.with_dtype(DType::S32));
        let mut shift = self.builder.broadcast(amount, &ty.dims, &[]);
        if let Some(stride) = self.op.get("stride") {
            let dimension = self.op.require("stride_dimension")?.natural()?;
            let row = self.builder.typed(OpKind::Iota { dimension }, &[], ty.clone());
            let further = self.with(BinaryOp::Multiply, row, stride.integer()? as f64);
            shift = self.pair(BinaryOp::Add, shift, further);
        }
        let place = self.builder.typed(OpKind::Iota { dimension: axis }, &[], ty);
        let source = self.pair(BinaryOp::Subtract, place, shift);
        self.take_along(x, source, axis)
    }

    /// Indices wrap round.
    fn take_along(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        let Some(&extent) = self.builder.module[x].dims.get(axis) else {
            return malformed("a kernel gathers along a dimension that is not there");
        };
        let indices = self.convert(indices, DType::S32);
        let signed = self.with(BinaryOp::Remainder, indices, extent as f64);
        let positive = self.with(BinaryOp::Add, signed, extent as f64);
        let indices = self.with(BinaryOp::Remainder, positive, extent as f64);
        let others = other_dimensions(self.ty.rank(), &[axis], &[]);
        let gather = Gather {
            offset_dims: Dims::new(),
            collapsed_slice_dims: [axis][..].into(),
            operand_batching_dims: others.clone(),
            start_indices_batching_dims: others,
            start_index_map: [axis][..].into(),
            index_vector_dim: self.ty.rank(),
            slice_sizes: Dims::from_elem(1, self.ty.rank()),
        };
        Ok(self.same(OpKind::Gather(Box::new(gather)), &[x, indices], self.ty.dtype))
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

    fn slice(&mut self, x: Value, mut start: Dims, extents: &[usize]) -> Value {
        start.resize(extents.len(), 0);
        let limit = start
            .iter()
            .zip(extents)
            .map(|(start, &extent)| start.saturating_add(extent))
            .collect();
        let slice = Slice { start, limit, strides: Dims::from_elem(1, extents.len()) };
        self.builder.typed(OpKind::Slice(Box::new(slice)), &[x], self.ty.with_dims(extents))
    }

    fn element(&self, attribute: &str) -> Result<DType> {
        match self.op.require(attribute)? {
            Attr::Type(Type::Element(dtype)) => Ok(*dtype),
            _ => malformed(format!("`{attribute}` is not a type of numbers")),
        }
    }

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

    fn unsigned_if(&mut self, is_unsigned: bool, x: &[Value]) -> Vec<Value> {
        let cast = |&x: &Value| match is_unsigned {
            true => self.bitcast(x, unsigned(self.dtype(Some(&x)))),
            false => x,
        };
        x.iter().map(cast).collect()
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
