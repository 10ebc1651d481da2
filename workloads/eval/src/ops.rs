//! Lowers each op of a module to steps. A family of ops has one file, with its kernels.
//!
//! Most ops need no kernel of their own: a convolution is a dot over a view of windows, and an
//! all-reduce is a reduction over an all-gather that is itself a view.

mod addressing;
mod argmax;
mod collective;
mod control;
mod convolution;
mod custom;
mod dot;
mod fft;
mod gather;
mod groups;
mod linalg;
mod manual;
mod movement;
mod pad;
mod ragged_all_to_all;
mod ragged_dot;
mod random;
mod reduce;
mod refusals;
mod region;
mod scatter;
mod single_index;
mod sort;
mod take;
mod typing;
mod unreduced;
mod window;

use std::cell::OnceCell;
use std::mem::Discriminant;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{
    BinaryOp, DType, Dims, Literal, Module, Op, OpId, OpKind, RegionId, SecondaryMap, TensorType,
    Value,
};

pub(crate) use self::dot::Dense;
use self::groups::Groups;
pub(crate) use self::groups::device_grid;
use crate::error::{Error, Result};
use crate::fused::Element;
use crate::options::{Numerics, Options};
use crate::plan::{Block, Graph, Scope, Slot, Slots};
use crate::tensor::{Sizes, Tensor};

pub(crate) struct Lowering<'a> {
    module: &'a Module,
    graph: Graph,
    grid: Sizes,
    slots: SecondaryMap<Value, Option<Slot>>,
    /// For each open scope, the ops whose results it holds, by kind and operands.
    seen: Vec<FxHashMap<(Discriminant<OpKind>, Slots), Twins>>,
    groups: FxHashMap<tpusim_ir::Groups, Arc<Groups>>,
    /// How each value that is ever transposed is transposed.
    transpositions: FxHashMap<Value, &'a Dims>,
    arrivals: FxHashMap<Value, unreduced::Arrival>,
    definitions: OnceCell<SecondaryMap<Value, Option<OpId>>>,
    recomputed: OnceCell<dot::Recomputed<'a>>,
    /// Whether this is per-device code.
    manual: bool,
}

type Twins = SmallVec<[(OpId, Slots); 1]>;

impl<'a> Lowering<'a> {
    pub(crate) fn new(module: &'a Module, grid: Sizes, options: Options) -> Self {
        let transposition = |op: &'a Op| {
            if let OpKind::Transpose { permutation } = &op.kind {
                Some((op.operands[0], permutation))
            } else {
                None
            }
        };
        Self {
            module,
            graph: Graph::new(options),
            grid,
            slots: SecondaryMap::with_capacity(module.values.len()),
            seen: Vec::new(),
            groups: FxHashMap::default(),
            transpositions: module.ops.values().filter_map(transposition).collect(),
            arrivals: FxHashMap::default(),
            definitions: OnceCell::new(),
            recomputed: OnceCell::new(),
            manual: module.replica_count > 1,
        }
    }

    fn is_tpu(&self) -> bool {
        self.graph.options.numerics == Numerics::Tpu
    }

    fn open(&mut self, scope: Scope) {
        self.graph.open(scope);
        self.seen.push(FxHashMap::default());
    }

    fn close(&mut self, parameters: &[Slot], results: &[Slot]) -> Block {
        self.seen.pop();
        self.graph.close(parameters, results)
    }

    /// Lowers a region's ops into the open block.
    fn inline(&mut self, region: RegionId, arguments: &[Slot]) -> Result<Slots> {
        let (module, source) = (self.module, self.graph.source);
        self.bind(&module[region].parameters, arguments)?;
        for &id in &module[region].ops {
            self.graph.source = Some(id);
            self.shared_op(id)
                .and_then(|results| self.bind(&module[id].results, &results))
                .map_err(|error| error.at(|| module.describe(id)))?;
        }
        self.graph.source = source;
        Ok(self.lookup(&module[region].results))
    }

    /// Kernels trust their operands' types, so a slot must have the type of the value that it holds.
    fn bind(&mut self, values: &[Value], slots: &[Slot]) -> Result<()> {
        if values.len() != slots.len() {
            return Err(Error::invalid(format!(
                "it has {} results, not {}",
                slots.len(),
                values.len()
            )));
        }
        for (&value, &slot) in values.iter().zip(slots) {
            let (found, expected) = (&self.graph[slot], &self.module[value]);
            if found != expected {
                return Err(Error::invalid(format!(
                    "a {found} arrives where a {expected} is expected"
                )));
            }
            self.slots[value] = Some(slot);
        }
        Ok(())
    }

    fn lookup(&self, values: &[Value]) -> Slots {
        values
            .iter()
            .map(|&value| self.slots[value].expect("a verified module defines its values"))
            .collect()
    }

    fn definition(&self, value: Value) -> Option<&'a Op> {
        self.definitions.get_or_init(|| self.module.definitions())[value].map(|op| &self.module[op])
    }

    fn types(&self, values: &[Value]) -> SmallVec<[TensorType; 2]> {
        values.iter().map(|&value| self.module[value].clone()).collect()
    }

    /// Lowers an op, unless an equal one has been lowered already.
    fn shared_op(&mut self, id: OpId) -> Result<Slots> {
        /// Bounds the search among many slices of one array.
        const MOST_TWINS: usize = 16;
        let (module, op) = (self.module, &self.module[id]);
        let operands = self.lookup(&op.operands);
        if !op.regions.is_empty()
            || op.kind.has_side_effect()
            || matches!(op.kind, OpKind::Rng(_) | OpKind::Constant(_))
        {
            return self.op(op, &operands);
        }
        let key = (std::mem::discriminant(&op.kind), operands);
        let same_types = |other: &Op| {
            other
                .results
                .iter()
                .map(|&value| &module[value])
                .eq(op.results.iter().map(|&value| &module[value]))
        };
        let mut twins = self.seen.iter().filter_map(|scope| scope.get(&key)).flatten();
        if let Some((_, results)) =
            twins.find(|(other, _)| module[*other].kind == op.kind && same_types(&module[*other]))
        {
            return Ok(results.clone());
        }
        let results = self.op(op, &key.1)?;
        let depth = results.iter().map(|&slot| self.graph.depth(slot)).max().unwrap_or(0);
        let twins = self.seen[depth].entry(key).or_default();
        if twins.len() < MOST_TWINS {
            twins.push((id, results.clone()));
        }
        Ok(results)
    }

    fn op(&mut self, op: &'a Op, x: &[Slot]) -> Result<Slots> {
        let types = self.types(&op.results);
        typing::check(self.module, op)?;
        if self.is_tpu() {
            refusals::check(self.module, op)?;
        }
        match &op.kind {
            OpKind::While => return self.repeat(op, x),
            OpKind::Case => return self.branch(op, x[0], &types),
            OpKind::Send { .. } | OpKind::Recv { .. } => return Ok(self.transfer(op, x, &types)),
            OpKind::ManualComputation(manual) => return self.manual_computation(manual, op),
            OpKind::Composite(composite) => return self.composite(composite, op, x, &types),
            OpKind::CustomCall(call) => return self.custom_call(call, op, x, &types),
            OpKind::OptimizationBarrier | OpKind::ShardingConstraint(_) => return Ok(x.into()),
            _ if types.iter().all(|ty| ty.element_count() == 0) => {
                return Ok(types.into_iter().map(|ty| self.graph.splat(ty, 0)).collect());
            }
            _ => {}
        }
        let region = || op.regions[0];
        match &op.kind {
            OpKind::Reduce { dimensions } => self.reduce(x, dimensions, region()),
            OpKind::ReduceWindow(window) => self.reduce_window(x, window, region()),
            OpKind::Scatter(numbers) => self.scatter(x, numbers, region()),
            OpKind::Sort { dimension, .. } => {
                self.sort(x, *dimension, region(), types[0].dims[*dimension])
            }
            OpKind::Map => self.map(x, region(), &types),
            OpKind::RngBitGenerator(algorithm) => self.random_bits(x[0], *algorithm, &types),
            OpKind::AllReduce(groups) => {
                op.operands.iter().map(|&x| self.all_reduce(x, groups, region())).collect()
            }
            OpKind::AllGather { dimension, groups } => {
                x.iter().map(|&x| self.all_gather(x, groups, *dimension)).collect()
            }
            OpKind::AllToAll { split_dimension, concat_dimension, groups } => x
                .iter()
                .map(|&x| self.all_to_all(x, groups, *split_dimension, *concat_dimension))
                .collect(),
            _ => Ok(smallvec![self.single_result(op, x, types[0].clone())?]),
        }
    }

    fn single_result(&mut self, op: &'a Op, x: &[Slot], ty: TensorType) -> Result<Slot> {
        let graph = &mut self.graph;
        match &op.kind {
            OpKind::Constant(literal) => self.constant(literal, ty),
            OpKind::Iota { dimension } => graph.iota(ty, *dimension),
            OpKind::Unary(op) => graph.element(Element::Unary(*op), x, ty.dtype),
            OpKind::Binary(op) => graph.element(Element::Binary(*op), x, ty.dtype),
            &OpKind::Compare { direction, total_order } => {
                graph.element(Element::Compare { direction, total_order }, x, ty.dtype)
            }
            OpKind::Select => graph.select(x[0], x[1], x[2]),
            OpKind::Clamp => graph
                .binary(BinaryOp::Maximum, x[1], x[0])
                .and_then(|raised| graph.binary(BinaryOp::Minimum, raised, x[2])),
            OpKind::Convert => graph.convert(x[0], ty.dtype),
            OpKind::BitcastConvert => self.bitcast(x[0], ty),
            &OpKind::ReducePrecision { exponent_bits, mantissa_bits } => {
                graph.element(Element::ReducePrecision([exponent_bits, mantissa_bits]), x, ty.dtype)
            }
            OpKind::BroadcastInDim { dimensions } => {
                Ok(graph.broadcast(x[0], &ty.dims, dimensions))
            }
            OpKind::Reshape => Ok(graph.reshape(x[0], &ty.dims)),
            OpKind::Transpose { permutation } => Ok(graph.transpose(x[0], permutation)),
            OpKind::Reverse { dimensions } => Ok(self.reverse(x[0], dimensions)),
            OpKind::Slice(slice) => Ok(self.slice(x[0], &slice.start, &ty.dims, &slice.strides)),
            OpKind::DynamicSlice => Ok(self.dynamic_slice(x, ty)),
            OpKind::DynamicUpdateSlice => Ok(self.dynamic_update_slice(x)),
            OpKind::Concatenate { dimension } => Ok(self.concatenate(x, *dimension, ty)),
            OpKind::Pad(padding) => Ok(self.pad(x[0], x[1], padding)),
            OpKind::Gather(numbers) => self.gather(x[0], x[1], numbers, ty),
            OpKind::DotGeneral(numbers) => self.dot_general(
                x[0],
                x[1],
                numbers,
                ty,
                self.transpositions.get(&op.results[0]).copied(),
            ),
            OpKind::Convolution(numbers) => self.convolution(x[0], x[1], numbers, ty),
            OpKind::SelectAndScatter(window) => self.select_and_scatter(x, window, &op.regions),
            OpKind::Cholesky { lower } => self.cholesky(x[0], *lower),
            OpKind::TriangularSolve(options) => self.triangular_solve(x[0], x[1], *options),
            OpKind::Fft { kind, length } => self.fft(x[0], *kind, length, ty),
            OpKind::Rng(distribution) => self.random(x[0], x[1], *distribution, ty),
            OpKind::AfterAll => Ok(graph.unknown(ty)),
            OpKind::ReduceScatter { dimension, groups } => {
                self.reduce_scatter(op.operands[0], groups, *dimension, op.regions[0])
            }
            OpKind::CollectivePermute(pairs) => Ok(self.permute(x[0], pairs.iter().copied())),
            OpKind::CollectiveBroadcast(groups) => Ok(self.permute(
                x[0],
                groups.iter().flat_map(|group| group.iter().map(|&member| (group[0], member))),
            )),
            OpKind::PartitionId => self.device_number(|device, partitions| device % partitions),
            OpKind::ReplicaId => self.device_number(|device, partitions| device / partitions),
            other => unreachable!("{} may have several results", other.name()),
        }
    }

    fn constant(&mut self, literal: &Literal, ty: TensorType) -> Result<Slot> {
        Ok(match literal {
            Literal::Splat(bytes) => {
                let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u128::from(byte));
                self.graph.splat(ty, bits)
            }
            Literal::Dense(bytes) if self.graph.options.keeps(&ty) => {
                self.graph.constant(Tensor::from_elements(ty.dtype, &ty.dims, bytes)?)
            }
            Literal::Elided if !self.graph.options.shapes_only && ty.element_count() > 0 => {
                return Err(Error::invalid(format!(
                    "the elements of this {ty} are elided. Pass --shapes-only to run without them"
                )));
            }
            Literal::Dense(_) | Literal::Elided => self.graph.unknown(ty),
        })
    }

    /// A scalar of any numeric type.
    fn number(&mut self, dtype: DType, value: f64) -> Result<Slot> {
        let wide = self.graph.splat(TensorType::scalar(DType::F64), value.to_bits().into());
        self.graph.convert(wide, dtype)
    }
}
