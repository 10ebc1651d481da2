//! Loops, branches, barriers and manual computations, and the ends of blocks.

use itertools::{Itertools, izip};
use smallvec::smallvec;
use tpusim_core::{Count, Parameter};
use tpusim_ir::{OpId, Value};

use super::{Partitioner, REPLICATED, SplitId};
use crate::graph::{ArrayId, Arrays, Block, BlockId, Role};
use crate::{Unknown, UnknownKind};

impl Partitioner<'_> {
    /// What a loop passes round unchanged is captured instead, so that it is never copied.
    pub(super) fn repeat(&mut self, id: OpId) {
        let (module, op) = (self.module, &self.module[id]);
        let [condition, body] = [0, 1].map(|index| &module[op.regions[index]]);
        let (mut inputs, mut carried) = (Arrays::new(), Vec::new());
        for (index, (&operand, &result)) in izip!(&op.operands, &op.results).enumerate() {
            let split = self.splits.of(result);
            let array = self.get_for(operand, result, split);
            if self.flow.is_invariant(body.parameters[index]) {
                for value in [result, condition.parameters[index], body.parameters[index]] {
                    self.bind(value, array, split);
                }
            } else {
                inputs.push(array);
                carried.push((index, split));
            }
        }
        let trips = self
            .flow
            .trips(module, op)
            .map_or_else(|| Count::Bound(self.unknown(id, UnknownKind::Trips)), Count::Fixed);
        let block = self.nested(|this| {
            for &(index, split) in &carried {
                let array = this.parameter(body.parameters[index]);
                this.bind(condition.parameters[index], array, split);
            }
            op.regions.iter().for_each(|&region| this.region(region));
            this.op = Some(id);
            let mut results = carried
                .iter()
                .map(|&(index, split)| this.get(body.results[index], split))
                .collect_vec();
            results.push(this.get(condition.results[0], REPLICATED));
            results
        });
        self.graph.blocks[block].repeats = !matches!(trips, Count::Fixed(0 | 1));
        self.control(id, Role::Loop { body: block, trips }, inputs, &carried);
    }

    pub(super) fn branch(&mut self, id: OpId) {
        let (module, op) = (self.module, &self.module[id]);
        let inputs = smallvec![self.get(op.operands[0], REPLICATED)];
        let selector = self.unknown(id, UnknownKind::Branch);
        let results =
            op.results.iter().map(|&result| self.splits.of(result)).enumerate().collect_vec();
        let arm = |&region| {
            self.nested(|this| {
                this.region(region);
                this.op = Some(id);
                results
                    .iter()
                    .map(|&(index, split)| this.get(module[region].results[index], split))
                    .collect()
            })
        };
        let arms = op.regions.iter().map(arm).collect();
        self.control(id, Role::Branch { arms, selector }, inputs, &results);
    }

    pub(super) fn barrier(&mut self, id: OpId) {
        let op = &self.module[id];
        let (mut inputs, mut outputs) = (Arrays::new(), Arrays::new());
        for (&operand, &result) in izip!(&op.operands, &op.results) {
            let split = self.splits.of(result);
            let (input, output) = (self.get(operand, split), self.array_for(result, split));
            self.bind(result, output, split);
            inputs.push(input);
            outputs.push(output);
        }
        self.push(Role::Barrier, inputs, outputs);
    }

    /// The body is per-device code already: its arrays are the tiles outside under another name.
    pub(super) fn manual(&mut self, id: OpId) {
        let (op, body) = (&self.module[id], &self.module[self.module[id].regions[0]]);
        for (index, (&operand, &parameter)) in izip!(&op.operands, &body.parameters).enumerate() {
            self.cross(operand, self.shardings.boundary(id, index), parameter);
        }
        self.region(op.regions[0]);
        self.op = Some(id);
        for (index, (&tile, &result)) in izip!(&body.results, &op.results).enumerate() {
            self.cross(tile, self.shardings.boundary(id, op.operands.len() + index), result);
        }
    }

    /// Cuts a value as the boundary's slot says, and gives it its name on the other side.
    fn cross(&mut self, value: Value, boundary: Option<u32>, beyond: Value) {
        let (wanted, split) = (self.splits.of_slot(boundary), self.splits.of(beyond));
        let array = self.get(value, wanted);
        self.bind(beyond, array, split);
    }

    fn unknown(&mut self, op: OpId, kind: UnknownKind) -> Parameter {
        self.unknowns.push(Unknown { op, kind, assumed: 1 });
        Parameter(self.unknowns.len() as u32 - 1)
    }

    fn nested(&mut self, fill: impl FnOnce(&mut Self) -> Vec<ArrayId>) -> BlockId {
        let inner = self.graph.blocks.push(Block::default());
        let outer = std::mem::replace(&mut self.block, inner);
        let results = fill(self);
        self.close_block(results);
        self.block = outer;
        inner
    }

    /// Adds a node with blocks, which reads all that they capture and makes the op's `results`.
    fn control(&mut self, id: OpId, role: Role, inputs: Arrays, results: &[(usize, SplitId)]) {
        self.op = Some(id);
        let mut outputs = Arrays::new();
        for &(index, split) in results {
            let value = self.module[id].results[index];
            outputs.push(self.array_for(value, split));
            self.bind(value, outputs[outputs.len() - 1], split);
        }
        let node = self.graph.nodes.next_key();
        self.push(role, inputs, outputs);
        let graph = &self.graph;
        let (mut captured, mut has_side_effect) = (Vec::new(), false);
        for &block in graph.nodes[node].blocks() {
            let nodes = graph.blocks[block].nodes.iter().map(|&node| &graph.nodes[node]);
            has_side_effect |= nodes.clone().any(|node| node.has_side_effect);
            let read = nodes.flat_map(|node| &node.inputs).chain(&graph.blocks[block].results);
            captured.extend(read.filter(|&&array| graph.arrays[array].block != block));
        }
        captured.sort_unstable();
        captured.dedup();
        self.graph.nodes[node].inputs.extend(captured);
        self.graph.nodes[node].has_side_effect = has_side_effect;
    }

    /// Sets the open block's results, and drops the nodes that they do not need.
    pub(super) fn close_block(&mut self, results: Vec<ArrayId>) {
        let block = &mut self.graph.blocks[self.block];
        let (needed_by, open) = (&mut self.needed_by, Some(self.block));
        needed_by.resize(self.graph.arrays.len());
        results.iter().for_each(|&result| needed_by[result] = open);
        block.results = results;
        block.nodes.reverse();
        block.nodes.retain(|&node| {
            let node = &self.graph.nodes[node];
            let is_live = node.has_side_effect
                || node.outputs.iter().any(|&output| needed_by[output] == open);
            if is_live {
                node.inputs.iter().for_each(|&input| needed_by[input] = open);
            }
            is_live
        });
        block.nodes.reverse();
    }
}
