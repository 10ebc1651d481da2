//! Makes the program that one device runs: each op on its tiles, with collectives wherever an op
//! needs its operands cut otherwise than they are.

mod choice;
mod collectives;
mod control;
mod journey;
mod ops;
mod reshard;
mod splits;

use std::sync::Arc;

use itertools::izip;
use smallvec::{SmallVec, smallvec};
use tpusim_core::Hardware;
use tpusim_ir::{
    Layout, MemoryKind, Module, OpId, OpKind, RegionId, SecondaryMap, TensorType, Value, xla,
};

pub(crate) use self::collectives::RAGGED_ALL_TO_ALL;
use self::splits::{REPLICATED, SplitId, Splits};
use crate::flow::Flow;
use crate::graph::{Array, ArrayId, Arrays, Block, BlockId, ENTRY, Graph, Node, Role, Space};
use crate::sharding::Shardings;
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
    // With room for the transfers and copies that are added.
    graph.arrays.reserve(module.values.len() + module.ops.len());
    graph.nodes.reserve(2 * module.ops.len());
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
        splits: Splits::new(shardings),
        choices: ops::Choices::default(),
        journeys: reshard::Journeys::default(),
        needed_by: SecondaryMap::new(),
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
    /// The arrays that hold each value. The first is the one that its op made; the rest are kept so
    /// that no resharding is done twice.
    versions: SecondaryMap<Value, SmallVec<[(ArrayId, SplitId); 2]>>,
    splits: Splits<'a>,
    choices: ops::Choices<'a>,
    journeys: reshard::Journeys,
    /// The latest block that was found to need each array.
    needed_by: SecondaryMap<ArrayId, Option<BlockId>>,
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
        for (&value, &slot, placed) in izip!(&main.results, &self.shardings.result_slots, results) {
            self.op = self.flow.definition(self.flow.source(value));
            let split = self.splits.of_slot(slot);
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
        let split = self.splits.of(value);
        let array = self.array_for(value, split);
        self.graph.blocks[self.block].parameters.push(array);
        self.bind(value, array, split);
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
                    let splits: SmallVec<[_; 4]> =
                        op.results.iter().map(|&result| self.splits.of(result)).collect();
                    let arrays = self.lower(id, &splits);
                    izip!(&op.results, arrays, &splits)
                        .for_each(|(&value, array, &split)| self.bind(value, array, split));
                }
            }
        }
    }

    /// How a value is cut where it is made; `None` for a constant, which has no preference.
    fn held(&self, value: Value) -> Option<SplitId> {
        let first = self.versions[self.flow.source(value)]
            .first()
            .filter(|_| !self.flow.is_constant(value));
        first.map(|&(_, split)| split)
    }

    /// An array that holds `value` cut as `split`.
    fn get(&mut self, value: Value, split: SplitId) -> ArrayId {
        let (value, is_constant) = (self.flow.source(value), self.flow.is_constant(value));
        let usable = self.versions[value].iter().enumerate().find(|&(index, &(array, held))| {
            held == split
                && (index == 0 && !is_constant || self.graph.arrays[array].block == self.block)
        });
        if let Some((_, &(array, _))) = usable {
            return array;
        }
        let array = match self.flow.definition(value).filter(|_| is_constant) {
            Some(definition) => {
                let user = self.op.replace(definition);
                let array = self.lower(definition, &[split])[0];
                self.op = user;
                array
            }
            None => {
                let (array, held) = self.versions[value][0];
                self.reshard(array, &self.module[value], [held, split])
            }
        };
        self.bind(value, array, split);
        array
    }

    /// Like [`Self::get`], for an operand that becomes `result` in place: if that is in host
    /// memory, so is the constant that it starts as.
    fn get_for(&mut self, operand: Value, result: Value, split: SplitId) -> ArrayId {
        if !(self.flow.is_on_host(result) && self.flow.is_constant(operand)) {
            return self.get(operand, split);
        }
        let array = self.array_for(result, split);
        self.push(Role::Allocate, Arrays::new(), smallvec![array]);
        array
    }

    fn bind(&mut self, value: Value, array: ArrayId, split: SplitId) {
        self.versions[value].push((array, split));
    }

    fn array_for(&mut self, value: Value, split: SplitId) -> ArrayId {
        let ty = &self.module[value];
        let tile = self.splits.tile(ty, split);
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
        self.graph.nodes.push(Node { op, fusion, ..Node::new(role, inputs, outputs) });
        &mut self.graph.nodes[id]
    }

    /// Adds a node that makes one array of type `ty` from another, in the same memory.
    fn derive(&mut self, role: Role, input: ArrayId, ty: TensorType) -> ArrayId {
        let output = self.array(ty, self.graph.arrays[input].space);
        self.push(role, smallvec![input], smallvec![output]);
        output
    }

    fn warn(&mut self, warning: String) {
        const MAX_WARNINGS: usize = 32;
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}
