//! Makes the program that one device runs: each op on its tiles, with collectives wherever an op
//! needs its operands cut otherwise than they are.

mod choice;
mod collectives;
mod control;
mod reshard;

use std::sync::Arc;

use itertools::izip;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tpusim_core::{Hardware, Work};
use tpusim_ir::{
    Layout, MemoryKind, Module, OpId, OpKind, RegionId, Rule, SecondaryMap, TensorType, Value, xla,
};

use self::choice::Choice;
pub(crate) use self::collectives::RAGGED_ALL_TO_ALL;
use crate::flow::{Flow, moves_to_host};
use crate::graph::{Array, ArrayId, Arrays, Block, BlockId, ENTRY, Graph, Node, Role, Space};
use crate::price::Pricer;
use crate::sharding::{Shardings, Split};
use crate::{Placed, Unknown, complete_layout, padded_bytes};

pub(crate) struct Partitioned {
    pub graph: Graph,
    pub unknowns: Vec<Unknown>,
    pub warnings: Vec<String>,
}

/// `parameters` and `results` say how the program's ports are laid out.
pub(crate) fn partition(
    module: &Module,
    flow: &Flow,
    shardings: &Shardings,
    hardware: &Hardware,
    [parameters, results]: [&[Placed]; 2],
) -> Partitioned {
    let mut graph = Graph::default();
    graph.arrays.reserve(module.values.len());
    graph.nodes.reserve(module.ops.len());
    graph.blocks.push(Block::default());
    let mut partitioner = Partitioner {
        module,
        flow,
        shardings,
        hardware,
        graph,
        block: ENTRY,
        op: None,
        fusion: None,
        versions: SecondaryMap::with_capacity(module.values.len()),
        splits: vec![Split::default()],
        split_ids: FxHashMap::default(),
        routes: collectives::Routes::default(),
        kernels: crate::mosaic::Kernels::default(),
        unknowns: Vec::new(),
        warnings: Vec::new(),
    };
    partitioner.main(parameters, results);
    let Partitioner { graph, unknowns, warnings, .. } = partitioner;
    Partitioned { graph, unknowns, warnings }
}

struct Partitioner<'a> {
    module: &'a Module,
    flow: &'a Flow,
    shardings: &'a Shardings,
    hardware: &'a Hardware,
    kernels: crate::mosaic::Kernels,
    graph: Graph,
    /// Where new nodes go, and what they are put down to.
    block: BlockId,
    op: Option<OpId>,
    fusion: Option<OpId>,
    /// The arrays that hold each value, with indices into `splits`. The first is the one that its
    /// op made; the rest are kept so that no resharding is done twice.
    versions: SecondaryMap<Value, SmallVec<[(ArrayId, u32); 2]>>,
    splits: Vec<Split>,
    split_ids: FxHashMap<Split, u32>,
    routes: collectives::Routes,
    unknowns: Vec<Unknown>,
    warnings: Vec<String>,
}

impl Partitioner<'_> {
    fn main(&mut self, parameters: &[Placed], results: &[Placed]) {
        let main = &self.module[self.module.main];
        for (&value, placed) in izip!(&main.parameters, parameters) {
            let array = self.parameter(value);
            if !self.module.is_optimized {
                self.graph.arrays[array].bytes = placed.bytes.0;
            }
        }
        self.region(self.module.main);
        let mut arrays = Vec::with_capacity(results.len());
        for (&value, split, placed) in izip!(&main.results, &self.shardings.result_splits, results)
        {
            self.op = self.flow.definition(self.flow.source(value));
            let array = self.get(value, split);
            let is_on_host = placed.memory != MemoryKind::Device;
            arrays.push(if self.module.is_optimized {
                array
            } else {
                self.place(array, is_on_host)
            });
        }
        self.close_block(arrays);
    }

    fn parameter(&mut self, value: Value) -> ArrayId {
        let split = self.shardings.of(value);
        let array = self.array_for(value, &split);
        self.graph.blocks[self.block].parameters.push(array);
        self.bind(value, array, &split);
        array
    }

    fn region(&mut self, region: RegionId) {
        for &id in &self.module[region].ops {
            let op = &self.module[id];
            self.op = Some(id);
            match &op.kind {
                OpKind::Composite(composite) if self.flow.is_inlined(id) => {
                    let outer = self.fusion;
                    self.fusion = outer.or((composite.name == xla::FUSION).then_some(id));
                    self.region(op.regions[0]);
                    self.fusion = outer;
                }
                OpKind::While => self.repeat(id),
                OpKind::Case => self.branch(id),
                OpKind::ManualComputation(_) => self.manual(id),
                OpKind::OptimizationBarrier => self.barrier(id),
                OpKind::ShardingGroup { .. } => {}
                _ if op.results.first().is_some_and(|&result| self.flow.is_constant(result)) => {}
                _ => {
                    let splits: SmallVec<[_; 1]> =
                        op.results.iter().map(|&result| self.shardings.of(result)).collect();
                    let arrays = self.lower(id, &splits);
                    izip!(&op.results, arrays, &splits)
                        .for_each(|(&value, array, split)| self.bind(value, array, split));
                }
            }
        }
    }

    /// Adds the nodes of an op without control flow, and returns its results cut as `wanted`.
    fn lower(&mut self, id: OpId, wanted: &[Split]) -> Arrays {
        let op = &self.module[id];
        let is_annotation = matches!(&op.kind, OpKind::CustomCall(call) if xla::ANNOTATIONS.contains(&&*call.target));
        if (is_annotation || matches!(op.kind, OpKind::ShardingConstraint(_)))
            && let ([operand], [split]) = (&op.operands[..], wanted)
        {
            let array = self.get(*operand, split);
            let array = self.hand_over(array, *operand, id);
            let to_host = moves_to_host(self.module, id);
            return [to_host.map_or(array, |to_host| self.place(array, to_host))]
                .into_iter()
                .collect();
        }
        if let Some(split) = self.restacked(id, wanted) {
            let inputs = [self.get(op.operands[0], &split)].into_iter().collect();
            let outputs: Arrays = [self.array_for(op.results[0], &wanted[0])].into_iter().collect();
            self.compute(id, inputs, outputs.clone(), None);
            return outputs;
        }
        let choice = self.choose(id, wanted);
        let split_of = |index: usize| choice.as_ref().map(|choice| &choice.splits[index]);
        let whole = Split::default();
        let mut inputs = Arrays::new();
        for (index, &operand) in op.operands.iter().enumerate() {
            let unchosen = if self.module[operand].rank() > 0 { wanted.first() } else { None };
            inputs.push(match split_of(index).or(unchosen).unwrap_or(&whole) {
                split if index == 0 && op.kind == OpKind::DynamicUpdateSlice => {
                    self.get_for(operand, op.results[0], split)
                }
                split => self.get(operand, split),
            });
        }
        for (input, &operand) in izip!(&mut inputs, &op.operands) {
            *input = self.hand_over(*input, operand, id);
        }
        if let Some(choice) = &choice {
            self.exchange_edges(id, choice, &mut inputs);
        }
        let made = |index: usize| split_of(op.operands.len() + index).unwrap_or(&wanted[index]);
        let mut outputs: Arrays = op
            .results
            .iter()
            .enumerate()
            .map(|(index, &value)| self.array_for(value, made(index)))
            .collect();
        self.compute(id, inputs, outputs.clone(), choice.as_ref());
        for (index, output) in outputs.iter_mut().enumerate().filter(|_| choice.is_some()) {
            *output =
                self.reshard(*output, &self.module[op.results[index]], made(index), &wanted[index]);
        }
        outputs
    }

    /// For a reshape that only adds or drops a first dimension of one element, as every scan has
    /// for each of its arrays: the operand's split, if it is the result's already.
    fn restacked(&self, id: OpId, wanted: &[Split]) -> Option<Split> {
        let op = &self.module[id];
        let (OpKind::Reshape, [operand], [goal]) = (&op.kind, &op.operands[..], wanted) else {
            return None;
        };
        let mut sides = [(*operand, self.held(*operand)?), (op.results[0], goal)];
        let is_local =
            sides.iter().all(|side| self.shardings.device_of(self.flow.source(side.0)).is_none());
        let held = sides[0].1;
        sides.sort_by_key(|side| self.module[side.0].rank());
        let [(flat, plain), (stack, stacked)] =
            sides.map(|(it, split)| (&self.module[it].dims, split));
        let is_alike = stack.split_first() == Some((&1, &flat[..]))
            && stacked.dim(0).is_empty()
            && plain.unreduced == stacked.unreduced
            && (0..flat.len()).all(|dim| plain.dim(dim) == stacked.dim(dim + 1));
        (is_local && is_alike).then(|| held.clone())
    }

    /// `None` when the op can run as it is: all its arrays are cut like its result, or none is cut.
    fn choose(&mut self, id: OpId, wanted: &[Split]) -> Option<Choice> {
        let (module, op) = (self.module, &self.module[id]);
        let held: SmallVec<[_; 4]> =
            op.operands.iter().map(|&operand| self.held(operand)).collect();
        let arrays = || izip!(&op.operands, &held).filter(|(value, _)| module[**value].rank() > 0);
        let is_uncut = held.iter().flatten().copied().chain(wanted).all(Split::is_replicated);
        // A dynamic slice or update is as good as elementwise along the dimensions that it spans.
        let spans_cuts = |part: Value| {
            let extents = izip!(&module[op.operands[0]].dims, &module[part].dims).enumerate();
            extents
                .into_iter()
                .all(|(dim, (whole, part))| whole == part || wanted[0].dim(dim).is_empty())
        };
        let is_pointwise = match op.kind {
            OpKind::DynamicSlice => spans_cuts(op.results[0]),
            OpKind::DynamicUpdateSlice => spans_cuts(op.operands[1]),
            _ => op.kind.is_elementwise(),
        };
        let is_aligned =
            is_pointwise && arrays().all(|(_, held)| held.is_none_or(|held| *held == wanted[0]));
        let is_unreduced = held.iter().flatten().any(|split| split.unreduced != 0);
        if is_uncut || !is_unreduced && (is_aligned || arrays().next().is_none()) {
            return None;
        }
        let rule = Rule::of(module, id)
            .unwrap_or(Rule { operand_count: op.operands.len(), ..Rule::default() });
        let choice = Choice::new(module, op, rule, self.shardings.atoms(), &held, wanted);
        let replicated = izip!(&op.operands, held, &choice.splits)
            .find(|(_, held, split)| split.is_whole() && held.is_some_and(|held| !held.is_whole()))
            .map(|(&value, ..)| value);
        if let Some(value) = replicated.filter(|_| choice.is_forced && !op.kind.has_side_effect()) {
            self.warn(format!(
                "{} cannot run on a sharded {}, so every device gathers all of it",
                module.describe(id),
                module[value]
            ));
        }
        Some(choice)
    }

    fn compute(&mut self, id: OpId, inputs: Arrays, outputs: Arrays, choice: Option<&Choice>) {
        if self.communicate(id, &inputs, &outputs) {
            return;
        }
        let kernel = self.module.kernels.get(&id).map_or(&[][..], |kernel| &kernel.rule.factors);
        let tiles = |factor: usize| {
            choice.map_or(1, |choice| self.shardings.atoms().count(choice.factors[factor]))
        };
        let factors: SmallVec<[_; 8]> = kernel
            .iter()
            .enumerate()
            .map(|(index, factor)| factor.size.div_ceil(tiles(index)))
            .collect();
        let arrays = |ids: &Arrays| {
            ids.iter().map(|&id| &self.graph.arrays[id]).collect::<SmallVec<[_; 4]>>()
        };
        let (module, hardware) = (self.module, self.hardware);
        let pallas = self.kernels.price(module, id, hardware.chip());
        if pallas.is_some_and(|pallas| pallas.is_guessed) {
            self.unknowns.push(Unknown { op: id, kind: crate::UnknownKind::Steps, assumed: 0 });
        }
        let mut price = Pricer {
            module,
            hardware,
            op: id,
            inputs: &arrays(&inputs),
            outputs: &arrays(&outputs),
            factors: &factors,
            pallas,
        }
        .price();
        let is_on_host = |arrays: &Arrays| {
            arrays.first().is_some_and(|&array| self.graph.arrays[array].space == Space::Host)
        };
        if is_on_host(&outputs) && !matches!(price.role, Role::Update) {
            price.role = if is_on_host(&inputs) { Role::View } else { Role::Allocate };
        }
        let node = self.push(price.role, inputs, outputs);
        (node.work, node.flops) = (price.work, price.flops);
        node.has_side_effect = module[id].kind.has_side_effect();
    }

    /// How a value is cut where it is made; `None` for a constant, which has no preference.
    fn held(&self, value: Value) -> Option<&Split> {
        let first = self.versions[self.flow.source(value)]
            .first()
            .filter(|_| !self.flow.is_constant(value));
        first.map(|&(_, split)| &self.splits[split as usize])
    }

    /// An array that holds `value` cut as `split`.
    fn get(&mut self, value: Value, split: &Split) -> ArrayId {
        let (value, is_constant) = (self.flow.source(value), self.flow.is_constant(value));
        let usable = self.versions[value].iter().enumerate().find(|&(index, &(array, held))| {
            self.splits[held as usize] == *split
                && (index == 0 && !is_constant || self.graph.arrays[array].block == self.block)
        });
        if let Some((_, &(array, _))) = usable {
            return array;
        }
        let array = match self.flow.definition(value).filter(|_| is_constant) {
            Some(definition) => {
                let user = self.op.replace(definition);
                let array = self.lower(definition, std::slice::from_ref(split))[0];
                self.op = user;
                array
            }
            None => {
                let (array, held) = self.versions[value][0];
                self.reshard(array, &self.module[value], &self.splits[held as usize].clone(), split)
            }
        };
        self.bind(value, array, split);
        array
    }

    /// Like [`Self::get`], for an operand that becomes `result` in place: if that is in host
    /// memory, so is the constant that it starts as.
    fn get_for(&mut self, operand: Value, result: Value, split: &Split) -> ArrayId {
        if !(self.flow.is_on_host(result) && self.flow.is_constant(operand)) {
            return self.get(operand, split);
        }
        let array = self.array_for(result, split);
        self.push(Role::Allocate, Arrays::new(), [array].into_iter().collect());
        array
    }

    fn bind(&mut self, value: Value, array: ArrayId, split: &Split) {
        let known =
            if split.is_replicated() { Some(0) } else { self.split_ids.get(split).copied() };
        let id = known.unwrap_or_else(|| {
            self.split_ids.insert(split.clone(), self.splits.len() as u32);
            self.splits.push(split.clone());
            self.splits.len() as u32 - 1
        });
        self.versions[value].push((array, id));
    }

    fn array_for(&mut self, value: Value, split: &Split) -> ArrayId {
        let ty = &self.module[value];
        let tile =
            TensorType { dtype: ty.dtype, dims: self.shardings.atoms().tile_dims(&ty.dims, split) };
        let id =
            self.array(tile, if self.flow.is_on_host(value) { Space::Host } else { Space::Hbm });
        if let Some(layout) =
            self.module.layouts[value].as_ref().filter(|layout| layout.suits(ty.rank()))
        {
            let array = &mut self.graph.arrays[id];
            let layout = match layout.tiles.is_empty() {
                true => {
                    Arc::new(complete_layout(Layout::clone(layout), ty, self.hardware.generation()))
                }
                false => layout.clone(),
            };
            array.space = match layout.memory_space {
                Layout::HBM => Space::Hbm,
                Layout::HOST => Space::Host,
                _ => Space::OnChip,
            };
            (array.bytes, array.layout) = (layout.padded_bytes(ty), Some(layout));
        }
        id
    }

    fn array(&mut self, ty: TensorType, space: Space) -> ArrayId {
        let bytes = padded_bytes(&ty, self.hardware.generation()).0;
        let buffer = self.graph.arrays.next_key();
        self.graph.arrays.push(Array {
            ty,
            bytes,
            layout: None,
            space,
            block: self.block,
            producer: None,
            buffer,
        })
    }

    fn push(&mut self, role: Role, inputs: Arrays, outputs: Arrays) -> &mut Node {
        let id = self.graph.nodes.next_key();
        outputs.iter().for_each(|&output| self.graph.arrays[output].producer = Some(id));
        self.graph.blocks[self.block].nodes.push(id);
        let (op, fusion) = (self.op, self.fusion);
        self.graph.nodes.push(Node {
            role,
            op,
            fusion,
            inputs,
            outputs,
            work: Work::default(),
            flops: 0.0,
            has_side_effect: false,
        });
        &mut self.graph.nodes[id]
    }

    /// Adds a node that makes one array of type `ty` from another, in the same memory.
    fn derive(&mut self, role: Role, input: ArrayId, ty: TensorType) -> ArrayId {
        let output = self.array(ty, self.graph.arrays[input].space);
        self.push(role, [input].into_iter().collect(), [output].into_iter().collect());
        output
    }

    fn warn(&mut self, warning: String) {
        const MAX_WARNINGS: usize = 32;
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}
