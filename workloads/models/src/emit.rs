//! Writes tensors with named axes into a `Module`, each with its sharding.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{
    BinaryOp, Builder, Comparison, CustomCall, DType, Dims, Dot, Gather, Kernel, KernelStyle,
    Location, ManualComputation, Module, OpId, OpKind, Scatter, Sharding, TensorType, Value,
};

use crate::coarse::{Blocks, Work};
use crate::parallelism::{Parallelism, Rules};
use crate::tape::{Axes, Side};

/// The sides of a grouped matmul's blocks, as MaxText sets them.
const TOKEN_TILE: usize = 512;
const WEIGHT_TILE: usize = 1024;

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
}

pub(crate) struct Emitter {
    pub builder: Builder,
    pub rules: Rules,
    shardings: FxHashMap<(Axes, Side, bool), Arc<Sharding>>,
    zero: Value,
}

impl Emitter {
    pub fn new(name: &str, parallelism: Parallelism, is_training: bool) -> Self {
        let (mut builder, rules) = (Builder::new(name), Rules::new(parallelism, is_training));
        builder.module.partition_count = parallelism.devices();
        builder.module.meshes.push(rules.mesh.clone());
        builder.module.ops.reserve(256);
        builder.module.values.reserve(512);
        let zero = builder.splat(TensorType::scalar(DType::S32), 0.0);
        Self { builder, rules, shardings: FxHashMap::default(), zero }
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
        self.builder.set_location(Location { name: parts.join("/").into(), ..Location::default() });
    }

    pub fn shape(&self, Array { value, axes, side, is_stacked }: Array) -> Shape {
        Shape { ty: self.builder.module[value].clone(), axes, side, is_stacked }
    }

    pub fn parameter(&mut self, name: String, shape: Shape) -> Array {
        let sharding = self.sharding(&shape);
        let value = self.builder.parameter(shape.ty);
        let port = self.builder.module.parameters.last_mut().expect("a port was just added");
        (port.name, port.sharding) = (name, Some(sharding));
        Array { value, axes: shape.axes, side: shape.side, is_stacked: shape.is_stacked }
    }

    fn sharding(&mut self, shape: &Shape) -> Arc<Sharding> {
        let key @ (axes, side, is_stacked) = (shape.axes, shape.side, shape.is_stacked);
        let make = || Arc::new(self.rules.sharding(axes, side, is_stacked));
        self.shardings.entry(key).or_insert_with(make).clone()
    }

    fn label(&mut self, value: Value, shape: &Shape) -> Array {
        self.builder.module.shardings[value] = Some(self.sharding(shape));
        Array { value, axes: shape.axes, side: shape.side, is_stacked: shape.is_stacked }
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
        Array { value, axes: shape.axes, side: shape.side, is_stacked: shape.is_stacked }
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

    pub fn einsum(&mut self, [left, right]: [Array; 2], result: &Shape) -> Array {
        let places = |letters: &[u8], axes: &[u8]| -> Dims {
            letters.iter().filter_map(|letter| axes.iter().position(|it| it == letter)).collect()
        };
        let parts = |pair: [Array; 2]| Product::new(pair[0].axes, pair[1].axes, result.axes);
        let is_natural = parts([right, left]).order()[..] == *result.axes.as_bytes();
        let [left, right] = if is_natural { [right, left] } else { [left, right] };
        let product = parts([left, right]);
        let [lhs, rhs] = [left, right].map(|array| array.axes.as_bytes());
        let dot = Dot {
            lhs_batching: places(&product.batch, lhs),
            rhs_batching: places(&product.batch, rhs),
            lhs_contracting: places(&product.summed, lhs),
            rhs_contracting: places(&product.summed, rhs),
            ..Dot::default()
        };
        let mut value = self.builder.dot(left.value, right.value, dot, result.ty.dtype);
        let permutation = places(result.axes.as_bytes(), &product.order());
        if !permutation.is_sorted() {
            value = self.builder.transpose(value, &permutation);
        }
        self.label(value, result)
    }

    /// An einsum as a kernel that takes each expert's tokens in turn.
    pub fn grouped_einsum(&mut self, [left, right]: [Array; 2], result: &Shape) -> Array {
        let product = Product::new(left.axes, right.axes, result.axes);
        let letters = [&product.batch, &product.rows, &product.summed, &product.columns];
        let letters = letters.map(|letters| str::from_utf8(letters).expect("axes are ASCII"));
        let dtype = self.builder.module[left.value].dtype;
        let terms = [left.axes, right.axes, result.axes];
        let (op, kernel, made) =
            self.kernel("grouped_matmul", &terms, "", &[left, right], std::slice::from_ref(result));
        let [groups, rows, summed, columns] = letters;
        let mut kernel = kernel.matmul(letters, dtype).steps(groups, 1, false);
        for letters in [columns, rows, summed] {
            let is_tokens = letters.contains('c');
            kernel =
                kernel.steps(letters, if is_tokens { TOKEN_TILE } else { WEIGHT_TILE }, is_tokens);
        }
        // Each step adds its product to the sums so far.
        let kernel = kernel.vector(result.axes, 2.0, 0.0).styled(KernelStyle::GroupedMatmul);
        self.builder.module.kernels.insert(op, kernel.into());
        made[0]
    }

    /// `terms` are the factors of the operands and then of the results.
    pub fn coarse(
        &mut self,
        (name, whole, work, blocks): (&str, &str, &Work, Option<Blocks>),
        terms: &[&str],
        operands: &[Array],
        results: &[Shape],
    ) -> SmallVec<[Array; 3]> {
        let (op, mut kernel, made) = self.kernel(name, terms, whole, operands, results);
        for &letters in work.matmuls {
            kernel = kernel.matmul(letters, DType::Bf16);
        }
        let space = if work.space.is_empty() { terms[operands.len()] } else { work.space };
        kernel = kernel.vector(space, work.vector_ops, work.transcendentals);
        if let Some(Blocks { side, share }) = blocks {
            let grid = [("bk", 1), ("g", 1), ("s", side), ("t", side)];
            kernel = grid.into_iter().fold(kernel.masked(share), |kernel, (letters, block)| {
                kernel.steps(letters, block, false)
            });
        }
        self.builder.module.kernels.insert(op, kernel.styled(work.style).into());
        made
    }

    fn kernel(
        &mut self,
        name: &str,
        terms: &[&str],
        whole: &str,
        operands: &[Array],
        results: &[Shape],
    ) -> (OpId, Kernel, SmallVec<[Array; 3]>) {
        let values: SmallVec<[_; 6]> = operands.iter().map(|array| array.value).collect();
        let types = results.iter().map(|shape| shape.ty.clone());
        let op = self.builder.op(custom_call(name), &values, types, &[]);
        let mut rule = String::with_capacity(64);
        for (index, term) in terms.iter().enumerate() {
            rule += if index == operands.len() {
                "->"
            } else if index > 0 {
                ","
            } else {
                ""
            };
            rule += term;
        }
        let kernel =
            Kernel::new(&self.builder.module, op, &rule, whole).expect("a rule that suits");
        let values = self.builder.module[op].results.clone();
        (
            op,
            kernel,
            values.into_iter().zip(results).map(|(it, shape)| self.label(it, shape)).collect(),
        )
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

    fn starts(&self, index: Value, rank: usize) -> impl Iterator<Item = Value> + use<> {
        std::iter::once(index).chain(std::iter::repeat_n(self.zero, rank))
    }

    /// Element `index` of a stack.
    pub fn take(&mut self, stack: Array, index: Value) -> Array {
        let mut shape = self.shape(stack);
        shape.ty.dims[0] = 1;
        let operands: SmallVec<[_; 6]> =
            std::iter::once(stack.value).chain(self.starts(index, stack.axes.len())).collect();
        let slice = self.op(OpKind::DynamicSlice, &operands, &shape);
        shape.ty.dims.remove(0);
        self.op(OpKind::Reshape, &[slice.value], &Shape { is_stacked: false, ..shape })
    }

    /// The stack with `array` as its element `index`.
    pub fn put(&mut self, stack: Array, index: Value, array: Array) -> Array {
        let slice = self.op(OpKind::Reshape, &[array.value], &self.shape(array).stacked(1));
        let operands: SmallVec<[_; 7]> = [stack.value, slice.value]
            .into_iter()
            .chain(self.starts(index, stack.axes.len()))
            .collect();
        self.op(OpKind::DynamicUpdateSlice, &operands, &self.shape(stack))
    }

    /// Runs `body` on what it carries `trips` times; it is also given the trip's number.
    pub fn repeat(
        &mut self,
        trips: usize,
        carried: &[Array],
        body: impl FnOnce(&mut Self, Value, Vec<Array>) -> Vec<Array>,
    ) -> Vec<Array> {
        let (counter, zero) = (TensorType::scalar(DType::S32), self.zero);
        let operands: Vec<_> =
            std::iter::once(zero).chain(carried.iter().map(|it| it.value)).collect();
        let types: Vec<_> =
            operands.iter().map(|&value| self.builder.module[value].clone()).collect();
        let location = self.builder.location;
        let condition = self.builder.region(&types, |builder, values| {
            let limit = builder.splat(counter.clone(), trips as f64);
            vec![builder.compare(Comparison::Lt, values[0], limit)]
        });
        self.builder.open_region();
        let values: Vec<_> = types.iter().map(|ty| self.builder.parameter(ty.clone())).collect();
        let inside =
            carried.iter().zip(&values[1..]).map(|(&array, &value)| Array { value, ..array });
        let results = body(self, values[0], inside.collect());
        self.builder.location = location;
        let one = self.builder.splat(counter, 1.0);
        let next = self.builder.binary(BinaryOp::Add, values[0], one);
        let results: Vec<_> =
            std::iter::once(next).chain(results.iter().map(|it| it.value)).collect();
        let body = self.builder.close_region(&results);
        let op = self.builder.op(OpKind::While, &operands, types, &[condition, body]);
        let results = self.builder.module[op].results.clone();
        carried
            .iter()
            .zip(&results[1..])
            .map(|(&array, &it)| self.label(it, &self.shape(array)))
            .collect()
    }
}

fn custom_call(target: &str) -> OpKind {
    OpKind::CustomCall(Box::new(CustomCall { target: target.into(), ..CustomCall::default() }))
}

type Letters = SmallVec<[u8; 8]>;

/// The part that each letter plays in an einsum.
struct Product {
    batch: Letters,
    rows: Letters,
    summed: Letters,
    columns: Letters,
}

impl Product {
    fn new(left: Axes, right: Axes, result: Axes) -> Self {
        let pick = |from: Axes, other: Axes, is_shared: bool, is_kept: bool| {
            let has = |axes: Axes, letter: &u8| axes.as_bytes().contains(letter);
            from.bytes()
                .filter(|it| has(other, it) == is_shared && has(result, it) == is_kept)
                .collect()
        };
        Self {
            batch: pick(left, right, true, true),
            rows: pick(left, right, false, true),
            summed: pick(left, right, true, false),
            columns: pick(right, left, false, true),
        }
    }

    /// The axes of a `dot_general`'s result.
    fn order(&self) -> Letters {
        self.batch.iter().chain(&self.rows).chain(&self.columns).copied().collect()
    }
}
