//! The work of each op on one device's tiles, and the way that it touches memory.

mod grid;
mod kernel;
mod matmul;

pub(crate) use grid::Load;
pub(crate) use matmul::{ROUGH, dot_shape, product};

use tpusim_core::{Bytes, Hardware, Work};
use tpusim_ir::{BinaryOp, DType, Literal, Module, OpId, OpKind, RegionId, UnaryOp, xla};

use crate::graph::{Array, Role};
use crate::layout::{LANES, SUBLANES, default_layout, tile_rows};
use crate::mosaic::{self, Pallas};

/// Vector operations to widen an f16 or narrow one, which no TPU does in hardware.
pub(crate) const F16_CONVERSION: f64 = 13.6;
/// Vector operations for one element of one operand in one stage of a bitonic sort.
const SORT_STEP: f64 = 48.0;
/// Vector operations for 32 random bits: 20 rounds of Threefry make 64.
const RANDOM_WORD: f64 = 55.0;

pub(crate) struct Price {
    pub role: Role,
    pub work: Work,
    pub flops: f64,
}

/// One op as one device sees it.
pub(crate) struct Pricer<'a> {
    pub module: &'a Module,
    pub hardware: &'a Hardware,
    pub op: OpId,
    pub inputs: &'a [&'a Array],
    pub outputs: &'a [&'a Array],
    /// The size on this device of each factor of a kernel's rule.
    pub factors: &'a [usize],
    pub pallas: Option<&'a Pallas>,
}

impl Pricer<'_> {
    pub fn price(&self) -> Price {
        let op = &self.module[self.op];
        let (Some(&output), input) = (self.outputs.first(), self.inputs.first()) else {
            return self.call();
        };
        let input = input.copied().unwrap_or(output);
        let body = || {
            op.regions.iter().map(|&region| region_ops(self.module, region)).sum::<f64>().max(1.0)
        };
        match &op.kind {
            kind if kind.is_elementwise() => {
                let dtype = if matches!(kind, OpKind::Compare { .. }) {
                    input.ty.dtype
                } else {
                    output.ty.dtype
                };
                self.map(element_ops(kind, dtype))
            }
            OpKind::Constant(Literal::Splat(_)) => moved(0.0),
            OpKind::Constant(_) | OpKind::AfterAll => Price::free(Role::Allocate),
            OpKind::Iota { .. } | OpKind::PartitionId | OpKind::ReplicaId => {
                Price::vector(Role::Map, output.lanes(), 0.0)
            }
            OpKind::Map => self.map((body(), 0.0)),
            OpKind::Rng(_) => self.map((RANDOM_WORD + 4.0, 0.0)),
            OpKind::BitcastConvert if input.ty.rank() == output.ty.rank() => {
                Price::free(Role::View)
            }
            OpKind::BitcastConvert | OpKind::Reverse { .. } => moved(words(output)),
            OpKind::BroadcastInDim { .. }
                if input.ty.element_count() != output.ty.element_count() =>
            {
                moved(0.0)
            }
            OpKind::BroadcastInDim { .. } | OpKind::Reshape => self.reshape(input, output),
            OpKind::Transpose { permutation } => {
                let moving = permutation.iter().filter(|&&dim| input.ty.dims[dim] > 1);
                let crosses_lanes = permutation.last() != Some(&(permutation.len().max(1) - 1));
                match moving.is_sorted() {
                    true => self.reshape(input, output),
                    false => moved(if crosses_lanes { words(output) } else { 0.0 }),
                }
            }
            OpKind::Slice(_) | OpKind::DynamicSlice => Price::free(Role::Slice),
            OpKind::DynamicUpdateSlice => self.update(output, self.inputs[1]),
            OpKind::Concatenate { .. } | OpKind::Pad(_) => {
                Price::vector(Role::Move, output.lanes(), 0.0)
            }
            OpKind::Gather(numbers) => {
                let rows = output.ty.element_count()
                    / numbers.slice_sizes.iter().product::<usize>().max(1);
                // Each slice passes through a register of its own.
                let work =
                    Work { shuffles: rows as f64 * (SUBLANES * LANES) as f64, ..Work::default() };
                Price { role: Role::Gather, work, flops: 0.0 }
            }
            OpKind::Scatter(numbers) => self.scatter(&numbers.update_window_dims, body()),
            OpKind::DotGeneral(dot) => self.dot(dot),
            OpKind::Convolution(numbers) => self.convolution(numbers),
            OpKind::Reduce { dimensions } => {
                let mut price =
                    Price::vector(Role::Reduce, input.lanes() * body(), count(input) * body());
                if dimensions.contains(&(input.ty.rank().max(1) - 1)) {
                    price.work.shuffles = count(output) * LANES as f64;
                }
                price
            }
            OpKind::ReduceWindow(window) | OpKind::SelectAndScatter(window) => {
                // XLA turns the long windows of cumulative sums into a tree of scans.
                let taps = window.iter().map(|dim| {
                    if dim.size > 16 { 2.0 * (dim.size as f64).log2() } else { dim.size as f64 }
                });
                let windows = if op.regions.len() == 2 { self.inputs[1] } else { output };
                let each = taps.product::<f64>() * body();
                Price::vector(Role::Reduce, windows.lanes() * each, count(windows) * each)
            }
            OpKind::Sort { dimension, .. } => {
                self.sort(input.ty.dims[*dimension], input.ty.dims[*dimension], self.inputs.len())
            }
            OpKind::RngBitGenerator(_) => Price::vector(
                Role::Alone("random bits", Vec::new()),
                words(self.outputs[1]) * RANDOM_WORD,
                0.0,
            ),
            OpKind::Fft { length, .. } => self.fft(length),
            OpKind::Cholesky { .. } => self.factorization(1.0 / 3.0, 1.0),
            OpKind::TriangularSolve(_) => {
                self.factorization(count(output) / count(input).max(1.0), 1.0)
            }
            _ => self.call(),
        }
    }

    /// Custom calls, and composites that do not stand for their decomposition.
    fn call(&self) -> Price {
        let kind = &self.module[self.op].kind;
        let mut aliases =
            if let OpKind::CustomCall(call) = kind { call.aliases.clone() } else { Vec::new() };
        aliases.retain(|&(output, input)| output < self.outputs.len() && input < self.inputs.len());
        if let Some(Pallas { work, flops, .. }) = self.pallas.cloned() {
            return Price { role: Role::Alone(mosaic::KIND, aliases), work, flops };
        }
        if let Some(kernel) = self.module.kernels.get(&self.op) {
            return self.kernel(kernel, aliases);
        }
        match (kind.name(), self.inputs, self.outputs) {
            (
                "AllocateBuffer"
                | "CreateBuffer"
                | "PrepareAsyncCallStart"
                | "PrepareAsyncCallDone"
                | xla::COPY_START,
                ..,
            ) => Price::free(Role::Allocate),
            (xla::BITCAST | "ConcatBitcast", [_, ..], [_]) => Price::free(Role::View),
            (xla::COPY, [input], [output]) => {
                let lanes = |array: &Array| {
                    array.layout.as_ref().and_then(|layout| layout.minor_to_major.first().copied())
                };
                moved(if lanes(input) == lanes(output) { 0.0 } else { words(output) })
            }
            (name, [_, ..], [_]) if xla::is_special_function(name) => self.map((12.0, 1.0)),
            ("chlo.top_k" | "mhlo.topk" | "TopK" | "ApproxTopK", [input, ..], [output, ..]) => {
                let resized =
                    input.ty.dims.iter().zip(&output.ty.dims).find(|(from, to)| from != to);
                let last = input.ty.dims.last().unwrap_or(&1);
                let (&length, &kept) = resized.unwrap_or((last, last));
                self.sort(length, kept, 2)
            }
            ("chlo.ragged_dot", [lhs, _, _], [output])
                if lhs.ty.rank() == 2 && output.ty.rank() >= 2 =>
            {
                self.ragged_dot()
            }
            ("LuDecomposition", [_], _) => self.factorization(2.0 / 3.0, 1.0),
            ("Qr" | "ProductOfElementaryHouseholderReflectors", [_, ..], _) => {
                self.factorization(4.0 / 3.0, 1.0)
            }
            // Jacobi's method takes about ten sweeps.
            ("Eigh", [_], _) => self.factorization(9.0, 10.0),
            _ => Price::free(Role::Untimed(aliases)),
        }
    }

    fn map(&self, (vector_ops, transcendentals): (f64, f64)) -> Price {
        let output = self.outputs[0];
        let flops = if transcendentals == 0.0 { count(output) } else { 0.0 };
        let mut price = Price::vector(Role::Map, output.lanes() * vector_ops, flops);
        price.work.transcendentals = output.lanes() * transcendentals;
        price
    }

    /// Layout assignment finds a way to leave the data in place unless padding changes or lanes
    /// are split. In an optimized program, the reshapes that remain are those that do move data.
    fn reshape(&self, input: &Array, output: &Array) -> Price {
        let lanes =
            |array: &Array| array.ty.dims.iter().copied().rfind(|&extent| extent > 1).unwrap_or(1);
        let (from, to) = (lanes(input), lanes(output));
        let keeps_lanes = from == to || (from % LANES == 0 && to % LANES == 0);
        if !self.module.is_optimized && keeps_lanes && input.bytes == output.bytes {
            return Price::free(Role::View);
        }
        moved(if keeps_lanes { 0.0 } else { words(output) })
    }

    fn update(&self, array: &Array, update: &Array) -> Price {
        let generation = self.hardware.generation();
        let order = match &array.layout {
            Some(layout) => layout.minor_to_major.clone(),
            // Left to itself, the compiler makes the updated dimensions major where it can.
            None if array.ty.rank() > 2 => return touching(Role::Update, update.bytes, 0.0),
            None => default_layout(&array.ty, generation).minor_to_major,
        };
        let cuts_tiles = order.get(1).is_some_and(|&dim| {
            let (rows, written) = (array.ty.dims[dim], update.ty.dims[dim]);
            written != rows
                && written % tile_rows(array.ty.dtype, rows, generation).min(SUBLANES) != 0
        });
        touching(
            Role::Update,
            update.bytes,
            if cuts_tiles { (count(update) / LANES as f64).ceil() } else { 0.0 },
        )
    }

    /// Each slice is read, combined and written back before the next.
    fn scatter(&self, window_dims: &[usize], body: f64) -> Price {
        let updates = self.inputs[self.outputs.len() + 1];
        let window: usize = window_dims.iter().map(|&dim| updates.ty.dims[dim]).product();
        let slices = count(updates) / window.max(1) as f64;
        let mut price = touching(Role::Scatter, updates.bytes, 2.0 * slices);
        price.work.hbm_bytes.0 = updates.bytes.saturating_mul(2);
        (price.work.vpu_ops, price.flops) = (updates.lanes() * body, count(updates));
        price
    }

    /// A bitonic network that orders the first `kept` of each `length` elements.
    fn sort(&self, length: usize, kept: usize, operands: usize) -> Price {
        let levels = (kept.clamp(2, length.max(2)) as f64).log2().ceil();
        let steps = self.inputs[0].lanes() * levels * (levels + 1.0) / 2.0;
        Price::vector(Role::Alone("sort", Vec::new()), steps * operands as f64 * SORT_STEP, steps)
    }
}

impl Price {
    fn free(role: Role) -> Self {
        Self { role, work: Work::default(), flops: 0.0 }
    }

    fn vector(role: Role, vpu_ops: f64, flops: f64) -> Self {
        Self { role, work: Work { vpu_ops, ..Work::default() }, flops }
    }
}

fn moved(shuffles: f64) -> Price {
    Price { role: Role::Move, work: Work { shuffles, ..Work::default() }, flops: 0.0 }
}

/// An op that writes `bytes` into a larger array.
fn touching(role: Role, bytes: u64, row_updates: f64) -> Price {
    let work =
        Work { hbm_bytes: Bytes(bytes), hbm_written: Bytes(bytes), row_updates, ..Work::default() };
    Price { role, work, flops: 0.0 }
}

fn count(array: &Array) -> f64 {
    array.ty.element_count() as f64
}

fn words(array: &Array) -> f64 {
    array.bytes as f64 / 4.0
}

/// Vector operations in a region over scalars.
fn region_ops(module: &Module, region: RegionId) -> f64 {
    let ops =
        module[region].ops.iter().map(|&op| &module[op]).filter(|op| op.kind.is_elementwise());
    ops.map(|op| element_ops(&op.kind, module[op.results[0]].dtype).0).sum()
}

/// Vector operations and transcendentals for one element. The hardware has exp2, log2, tanh,
/// reciprocal and reciprocal root; the rest are built from those and from polynomials.
pub(crate) fn element_ops(kind: &OpKind, dtype: DType) -> (f64, f64) {
    use UnaryOp::*;
    let (vector_ops, transcendentals) = match kind {
        OpKind::Unary(Exponential | Log | Tanh) => (1.0, 1.0),
        OpKind::Unary(Rsqrt | Sqrt | ExponentialMinusOne | LogPlusOne) => (5.0, 1.0),
        OpKind::Unary(Logistic | Cbrt) => (5.0, 2.0),
        OpKind::Unary(Sine | Cosine | Tan) | OpKind::Binary(BinaryOp::Atan2) => (40.0, 1.0),
        OpKind::Binary(BinaryOp::Power) => (12.0, 2.0),
        OpKind::Binary(BinaryOp::Divide | BinaryOp::Remainder) if dtype.is_integer() => (30.0, 0.0),
        OpKind::Binary(BinaryOp::Divide | BinaryOp::Remainder) => (5.0, 1.0),
        OpKind::Clamp | OpKind::Unary(Sign | RoundNearestAfz | RoundNearestEven) => (2.0, 0.0),
        OpKind::ReducePrecision { .. } => (4.0, 0.0),
        _ => (1.0, 0.0),
    };
    // There is no 64-bit or complex hardware: such elements are pairs of narrower ones.
    let pieces = match dtype {
        DType::S64 | DType::U64 | DType::C64 => 4.0,
        DType::F64 => 16.0,
        DType::C128 => 64.0,
        _ => 1.0,
    };
    (vector_ops * pieces, transcendentals)
}
