//! Writes tensors with named axes into a `Module`, each with its sharding.

mod kernels;
mod loops;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;
use tpusim_ir::{
    BinaryOp, Builder, CustomCall, DType, Gather, Location, ManualComputation, Module, OpKind,
    Scatter, Sharding, TensorType, Value,
};

use crate::parallelism::{Parallelism, Rules};
use crate::tape::{Axes, Side};

/// A value of the module, and how its axes are named and cut.
#[derive(Clone, Copy)]
pub(crate) struct Array {
    pub value: Value,
    pub axes: Axes,
    pub side: Side,
    /// It has a first axis beyond `axes`: one element for each trip of a loop.
    pub is_stacked: bool,
}

/// An array that is yet to be made.
#[derive(Clone)]
pub(crate) struct Shape {
    pub ty: TensorType,
    pub axes: Axes,
    pub side: Side,
    pub is_stacked: bool,
}

impl Shape {
    pub fn stacked(mut self, count: usize) -> Self {
        self.ty.dims.insert(0, count);
        Self { is_stacked: true, ..self }
    }

    fn of(&self, value: Value) -> Array {
        Array { value, axes: self.axes, side: self.side, is_stacked: self.is_stacked }
    }
}

pub(crate) struct Emitter {
    pub builder: Builder,
    pub rules: Rules,
    shardings: FxHashMap<(Axes, Side, bool), Arc<Sharding>>,
    kernels: kernels::Kernels,
    zero: Value,
    /// Where names and rules are put together.
    text: String,
}

impl Emitter {
    pub fn new(name: &str, parallelism: Parallelism, is_training: bool) -> Self {
        let (mut builder, rules) = (Builder::new(name), Rules::new(parallelism, is_training));
        builder.module.partition_count = parallelism.devices();
        builder.module.meshes.push(rules.mesh.clone());
        builder.module.ops.reserve(512);
        builder.module.values.reserve(768);
        builder.module.locations.reserve(384);
        let zero = builder.splat(TensorType::scalar(DType::S32), 0.0);
        let (shardings, kernels, text) = Default::default();
        Self { builder, rules, shardings, kernels, zero, text }
    }

    pub fn finish(mut self, results: &[Array]) -> Module {
        let shardings: Vec<_> =
            results.iter().map(|array| self.sharding(&self.shape(*array))).collect();
        let mut module =
            self.builder.finish(&results.iter().map(|it| it.value).collect::<Vec<_>>());
        module.results.iter_mut().zip(shardings).for_each(|(port, it)| port.sharding = Some(it));
        module
    }

    /// Names the ops that follow.
    pub fn locate(&mut self, parts: &[&str]) {
        self.text.clear();
        join(&mut self.text, parts, '/');
        self.builder.set_location(Location { name: self.text[..].into(), ..Location::default() });
    }

    pub fn shape(&self, Array { value, axes, side, is_stacked }: Array) -> Shape {
        Shape { ty: self.builder.module[value].clone(), axes, side, is_stacked }
    }

    pub fn parameter(&mut self, name: String, shape: Shape) -> Array {
        let sharding = self.sharding(&shape);
        let value = self.builder.parameter(shape.ty.clone());
        let port = self.builder.module.parameters.last_mut().expect("a port was just added");
        (port.name, port.sharding) = (name, Some(sharding));
        shape.of(value)
    }

    fn sharding(&mut self, shape: &Shape) -> Arc<Sharding> {
        let key @ (axes, side, is_stacked) = (shape.axes, shape.side, shape.is_stacked);
        let make = || Arc::new(self.rules.sharding(axes, side, is_stacked));
        self.shardings.entry(key).or_insert_with(make).clone()
    }

    fn label(&mut self, value: Value, shape: &Shape) -> Array {
        self.builder.module.shardings[value] = Some(self.sharding(shape));
        shape.of(value)
    }

    pub fn op(&mut self, kind: OpKind, operands: &[Value], shape: &Shape) -> Array {
        let value = self.builder.typed(kind, operands, shape.ty.clone());
        self.label(value, shape)
    }

    pub fn call(&mut self, target: &str, operands: &[Value], shape: &Shape) -> Array {
        self.op(custom_call(target), operands, shape)
    }

    pub fn filled(&mut self, shape: &Shape, value: f64) -> Array {
        let value = self.builder.splat(shape.ty.clone(), value);
        shape.of(value)
    }

    pub fn add(&mut self, left: Array, right: Array) -> Array {
        self.op(OpKind::Binary(BinaryOp::Add), &[left.value, right.value], &self.shape(left))
    }

    pub fn convert(&mut self, mut array: Array, dtype: DType, side: Side) -> Array {
        let mut shape = self.shape(array);
        if shape.ty.dtype != dtype {
            shape.ty.dtype = dtype;
            array = self.op(OpKind::Convert, &[array.value], &shape);
        }
        if shape.side != side {
            let (before, after) = (self.sharding(&shape), Shape { side, ..shape });
            let sharding = self.sharding(&after);
            if sharding != before {
                return self.op(OpKind::ShardingConstraint(sharding), &[array.value], &after);
            }
        }
        Array { side, ..array }
    }

    /// Applies an op that keeps its operand's type to each device's tile, as `shard_map` does.
    pub fn on_each_device(&mut self, kind: OpKind, array: Array) -> Array {
        let shape = self.shape(array);
        let sharding = self.sharding(&shape);
        let tile = shape.ty.with_dims(&sharding.tile_dims(&shape.ty.dims));
        let body = self.builder.region(std::slice::from_ref(&tile), |builder, tiles| {
            vec![builder.typed(kind, tiles, tile.clone())]
        });
        let manual = ManualComputation {
            in_shardings: vec![sharding.clone()],
            out_shardings: vec![sharding],
            manual_axes: (0..Parallelism::NAMES.len()).collect(),
        };
        let kind = OpKind::ManualComputation(manual.into());
        let op = self.builder.op(kind, &[array.value], [shape.ty.clone()], &[body]);
        self.label(self.builder.module[op].results[0], &shape)
    }

    pub fn lookup(&mut self, table: Array, tokens: Array, rows: &Shape) -> Array {
        let gather = Gather {
            offset_dims: smallvec![2],
            collapsed_slice_dims: smallvec![0],
            start_index_map: smallvec![0],
            index_vector_dim: 2,
            slice_sizes: smallvec![1, rows.ty.dims[2]],
            ..Gather::default()
        };
        self.op(OpKind::Gather(gather.into()), &[table.value, tokens.value], rows)
    }

    /// The transpose of [`Self::lookup`].
    pub fn scatter(&mut self, rows: Array, tokens: Array, table: &Shape) -> Array {
        let scatter = Scatter {
            update_window_dims: smallvec![2],
            inserted_window_dims: smallvec![0],
            scatter_dims_to_operand_dims: smallvec![0],
            index_vector_dim: 2,
            ..Scatter::default()
        };
        let operands = [self.filled(table, 0.0).value, tokens.value, rows.value];
        let sum = self.builder.combiner(BinaryOp::Add, table.ty.dtype);
        let op =
            self.builder.op(OpKind::Scatter(scatter.into()), &operands, [table.ty.clone()], &[sum]);
        self.label(self.builder.module[op].results[0], table)
    }
}

fn custom_call(target: &str) -> OpKind {
    OpKind::CustomCall(Box::new(CustomCall { target: target.into(), ..CustomCall::default() }))
}

fn join(text: &mut String, parts: &[&str], separator: char) {
    for (index, part) in parts.iter().enumerate() {
        text.extend((index > 0).then_some(separator));
        text.push_str(part);
    }
}
