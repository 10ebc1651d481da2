//! Builds a module op by op.
//!
//! [`Builder::op`] takes result types as given, for readers of files, which verify afterwards. The
//! other methods infer them and panic on operands that do not suit: that is the caller's bug.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::shape::result_dims;
use crate::{
    BinaryOp, Comparison, DType, Dot, Literal, Location, LocationId, Module, Op, OpId, OpKind,
    Port, Region, RegionId, Sharding, TensorType, UnaryOp, Value,
};

pub struct Builder {
    /// The module so far, for types, ports and side tables. `main` is filled in by `finish`.
    pub module: Module,
    /// What new ops are attributed to.
    pub location: LocationId,
    /// The region that new ops join, and those that enclose it.
    current: Region,
    enclosing: Vec<Region>,
}

impl Builder {
    pub fn new(name: &str) -> Self {
        Self {
            module: Module::new(name),
            location: LocationId::default(),
            current: Region::default(),
            enclosing: Vec::new(),
        }
    }

    /// Adds a parameter to the open region; one of `main` gets a default port.
    pub fn parameter(&mut self, ty: TensorType) -> Value {
        let value = self.module.values.push(ty);
        self.current.parameters.push(value);
        if self.enclosing.is_empty() {
            self.module.parameters.push(Port::default());
        }
        value
    }

    /// Ends `main`. Results get default ports.
    pub fn finish(mut self, results: &[Value]) -> Module {
        assert!(self.enclosing.is_empty(), "a region is still open");
        self.current.results = results.to_vec();
        self.module.regions[self.module.main] = self.current;
        self.module.results.resize(results.len(), Port::default());
        self.module
    }

    pub fn set_location(&mut self, location: Location) {
        self.location = self.module.locations.push(location);
    }

    /// Opens a region inside the current one. New ops and parameters go there until it is closed.
    pub fn open_region(&mut self) {
        self.enclosing.push(std::mem::take(&mut self.current));
    }

    pub fn close_region(&mut self, results: &[Value]) -> RegionId {
        self.current.results = results.to_vec();
        let enclosing = self.enclosing.pop().expect("no region is open");
        self.module.regions.push(std::mem::replace(&mut self.current, enclosing))
    }

    /// Builds a region whose `body` maps its parameters to its results.
    pub fn region(
        &mut self,
        parameters: &[TensorType],
        body: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>,
    ) -> RegionId {
        self.open_region();
        let parameters: Vec<Value> =
            parameters.iter().map(|ty| self.parameter(ty.clone())).collect();
        let results = body(self, &parameters);
        self.close_region(&results)
    }

    /// Appends any op.
    pub fn op(
        &mut self,
        kind: OpKind,
        operands: &[Value],
        results: impl IntoIterator<Item = TensorType>,
        regions: &[RegionId],
    ) -> OpId {
        let results = results.into_iter().map(|ty| self.module.values.push(ty)).collect();
        let (operands, regions) = (operands.into(), regions.into());
        let op =
            self.module.ops.push(Op { kind, operands, results, regions, location: self.location });
        self.current.ops.push(op);
        op
    }

    /// Appends an op with one result of the given type.
    pub fn typed(&mut self, kind: OpKind, operands: &[Value], result: TensorType) -> Value {
        let op = self.op(kind, operands, [result], &[]);
        self.module[op].results[0]
    }

    /// Appends an op with one result of `dtype`, whose extents follow from its operands.
    pub fn inferred(
        &mut self,
        kind: OpKind,
        operands: &[Value],
        dtype: DType,
        regions: &[RegionId],
    ) -> Value {
        let types: SmallVec<[_; 4]> = operands.iter().map(|&value| &self.module[value]).collect();
        let dims = match result_dims(&kind, &types) {
            Ok(Some(dims)) => dims,
            Ok(None) => panic!("{} needs its result's type", kind.name()),
            Err(problem) => panic!("{}: {problem}", kind.name()),
        };
        drop(types);
        let op = self.op(kind, operands, [TensorType { dtype, dims }], regions);
        self.module[op].results[0]
    }

    /// Like [`Self::inferred`], with the first operand's element type and no regions.
    pub fn apply(&mut self, kind: OpKind, operands: &[Value]) -> Value {
        self.inferred(kind, operands, self.module[operands[0]].dtype, &[])
    }

    /// A constant array filled with `value`.
    pub fn splat(&mut self, ty: TensorType, value: f64) -> Value {
        match Literal::splat(ty.dtype, value) {
            Some(literal) => self.typed(OpKind::Constant(literal), &[], ty),
            None => {
                let wide = self.splat(ty.with_dtype(DType::F32), value);
                self.convert(wide, ty.dtype)
            }
        }
    }

    pub fn unary(&mut self, op: UnaryOp, operand: Value) -> Value {
        let dtype = match (op, self.module[operand].dtype) {
            (UnaryOp::IsFinite, _) => DType::Pred,
            (UnaryOp::Abs | UnaryOp::Real | UnaryOp::Imag, dtype) => dtype.real(),
            (_, dtype) => dtype,
        };
        self.inferred(OpKind::Unary(op), &[operand], dtype, &[])
    }

    pub fn binary(&mut self, op: BinaryOp, lhs: Value, rhs: Value) -> Value {
        let dtype = match (op, self.module[lhs].dtype) {
            (BinaryOp::Complex, DType::F64) => DType::C128,
            (BinaryOp::Complex, _) => DType::C64,
            (_, dtype) => dtype,
        };
        self.inferred(OpKind::Binary(op), &[lhs, rhs], dtype, &[])
    }

    pub fn compare(&mut self, direction: Comparison, lhs: Value, rhs: Value) -> Value {
        let kind = OpKind::Compare { direction, total_order: false };
        self.inferred(kind, &[lhs, rhs], DType::Pred, &[])
    }

    pub fn select(&mut self, predicate: Value, on_true: Value, on_false: Value) -> Value {
        let dtype = self.module[on_true].dtype;
        self.inferred(OpKind::Select, &[predicate, on_true, on_false], dtype, &[])
    }

    /// The operand itself if it already has that type.
    pub fn convert(&mut self, operand: Value, dtype: DType) -> Value {
        if self.module[operand].dtype == dtype {
            return operand;
        }
        self.inferred(OpKind::Convert, &[operand], dtype, &[])
    }

    /// `dimensions` says where each of the operand's dimensions goes among `dims`.
    pub fn broadcast(&mut self, operand: Value, dims: &[usize], dimensions: &[usize]) -> Value {
        let ty = self.module[operand].with_dims(dims);
        self.typed(OpKind::BroadcastInDim { dimensions: dimensions.into() }, &[operand], ty)
    }

    pub fn reshape(&mut self, operand: Value, dims: &[usize]) -> Value {
        let ty = self.module[operand].with_dims(dims);
        self.typed(OpKind::Reshape, &[operand], ty)
    }

    pub fn transpose(&mut self, operand: Value, permutation: &[usize]) -> Value {
        self.apply(OpKind::Transpose { permutation: permutation.into() }, &[operand])
    }

    pub fn dot(&mut self, lhs: Value, rhs: Value, numbers: Dot, dtype: DType) -> Value {
        self.inferred(OpKind::DotGeneral(Box::new(numbers)), &[lhs, rhs], dtype, &[])
    }

    /// A region that combines two scalars with `op`, for reductions and scatters.
    pub fn combiner(&mut self, op: BinaryOp, dtype: DType) -> RegionId {
        let scalars = [TensorType::scalar(dtype), TensorType::scalar(dtype)];
        self.region(&scalars, |builder, pair| vec![builder.binary(op, pair[0], pair[1])])
    }

    pub fn reduce(
        &mut self,
        op: BinaryOp,
        operand: Value,
        init: f64,
        dimensions: &[usize],
    ) -> Value {
        let dtype = self.module[operand].dtype;
        let init = self.splat(TensorType::scalar(dtype), init);
        let body = self.combiner(op, dtype);
        let kind = OpKind::Reduce { dimensions: dimensions.into() };
        self.inferred(kind, &[operand, init], dtype, &[body])
    }

    pub fn constrain(&mut self, operand: Value, sharding: Arc<Sharding>) -> Value {
        self.apply(OpKind::ShardingConstraint(sharding), &[operand])
    }
}
