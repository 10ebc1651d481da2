//! A kernel's ops that move elements or combine several: reshapes, gathers, matmuls and reductions.

use tpusim_ir::{
    BinaryOp, Comparison, DType, Dims, Dot, Gather, OpKind, Precision, Slice, TensorType, Value,
    other_dimensions,
};

use super::{Ops, repack};
use crate::error::{Result, malformed, unsupported};
use crate::mosaic::{case, lists, name, sizes};

impl Ops<'_> {
    pub(super) fn shaping(&mut self, x: &[Value]) -> Result<Option<Value>> {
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
}
