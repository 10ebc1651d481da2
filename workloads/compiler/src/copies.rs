//! Decides which arrays share memory, and copies those that cannot be overwritten in place.

use itertools::{Itertools, izip};
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{Module, SecondaryMap};

use crate::Placed;
use crate::graph::{Array, ArrayId, BlockId, ENTRY, Graph, Node, NodeId, Role, Space};

/// The result that takes each donated parameter's buffer: the one that the program names, or else
/// the first free one of the same size.
pub(crate) fn match_donations(
    module: &Module,
    parameters: &[Placed],
    results: &[Placed],
) -> Vec<Option<usize>> {
    let mut aliases = vec![None; parameters.len()];
    let mut is_taken = vec![false; results.len()];
    for named in [true, false] {
        for (port, given, alias) in izip!(&module.parameters, parameters, &mut aliases) {
            let mut candidates = match port.aliased_result {
                Some(result) if named => result..result + 1,
                None if !named && port.donated => 0..results.len(),
                _ => continue,
            };
            *alias = candidates.find(|&result| {
                !is_taken[result]
                    && (results[result].bytes, results[result].memory)
                        == (given.bytes, given.memory)
            });
            alias.iter().for_each(|&result| is_taken[result] = true);
        }
    }
    aliases
}

/// The warning for donations that `aliases` leaves without a result.
pub(crate) fn unused_donations(
    module: &Module,
    parameters: &[Placed],
    aliases: &[Option<usize>],
) -> Option<String> {
    let unused = izip!(&module.parameters, parameters, aliases)
        .filter(|(port, _, alias)| port.donated && alias.is_none());
    let unused = unused
        .map(|(port, placed, _)| format!("{} {}", placed.tile, port.name).trim_end().to_owned())
        .collect_vec();
    let more = if unused.len() > 4 { ", ..." } else { "" };
    (!unused.is_empty()).then(|| {
        format!(
            "{} donated arguments match no result, so their memory is not reused: {}{more}",
            unused.len(),
            unused.iter().take(4).format(", ")
        )
    })
}

/// Sets every array's buffer. An optimized program has its copies already.
pub(crate) fn insert_copies(graph: &mut Graph, aliases: &[Option<usize>], is_optimized: bool) {
    let mut pass = Copies { graph, last_use: SecondaryMap::new(), is_kept: SecondaryMap::new() };
    for block in pass.graph.blocks.keys() {
        if !is_optimized {
            pass.block(block, aliases);
        }
        pass.share(block, true);
    }
}

struct Copies<'a> {
    graph: &'a mut Graph,
    /// For a buffer, one more than the position of the last node that reads it.
    last_use: SecondaryMap<ArrayId, usize>,
    /// A buffer that the caller keeps, or that something has already taken.
    is_kept: SecondaryMap<ArrayId, bool>,
}

impl Copies<'_> {
    fn block(&mut self, id: BlockId, aliases: &[Option<usize>]) {
        self.share(id, false);
        let Graph { arrays, nodes, blocks } = &*self.graph;
        for (position, &node) in
            blocks[id].nodes.iter().enumerate().filter(|(_, node)| !nodes[**node].is_view())
        {
            nodes[node]
                .inputs
                .iter()
                .for_each(|&input| self.last_use[arrays[input].buffer] = position + 1);
        }
        blocks[id]
            .results
            .iter()
            .for_each(|&result| self.last_use[arrays[result].buffer] = usize::MAX);
        for (&parameter, alias) in izip!(&blocks[id].parameters, aliases).filter(|_| id == ENTRY) {
            self.is_kept[parameter] = alias.is_none();
        }
        let old = std::mem::take(&mut self.graph.blocks[id].nodes);
        self.graph.blocks[id].nodes.reserve(old.len());
        for (position, node) in old.into_iter().enumerate() {
            self.protect_inputs(id, node, position);
            self.graph.blocks[id].nodes.push(node);
        }
        if id == ENTRY {
            self.separate_results(aliases);
        }
    }

    fn protect_inputs(&mut self, block: BlockId, id: NodeId, position: usize) {
        let overwritten: SmallVec<[_; 4]> = self.graph.nodes[id].overwrites().collect();
        if let Role::Loop { .. } = self.graph.nodes[id].role {
            for &captured in &self.graph.nodes[id].inputs[overwritten.len()..] {
                let last_use = &mut self.last_use[self.graph.arrays[captured].buffer];
                *last_use = (position + 2).max(*last_use);
            }
        }
        for (_, index) in overwritten {
            let input = self.graph.nodes[id].inputs[index];
            let array = &self.graph.arrays[input];
            let is_needed = self.graph.arrays[array.buffer].block != block
                || self.last_use[array.buffer] > position + 1;
            let is_kept = std::mem::replace(&mut self.is_kept[array.buffer], true);
            if (is_needed || is_kept) && !array.is_scalar() && array.space != Space::Host {
                self.graph.nodes[id].inputs[index] = self.copy(block, input, Some(id));
            }
        }
    }

    /// Each result needs a buffer of its own, which a parameter has only for the result it is
    /// donated to.
    fn separate_results(&mut self, aliases: &[Option<usize>]) {
        let mut owner = SecondaryMap::<ArrayId, Option<usize>>::new();
        for (&parameter, alias) in izip!(&self.graph.blocks[ENTRY].parameters, aliases) {
            owner[parameter] = Some(alias.unwrap_or(usize::MAX));
        }
        for index in 0..self.graph.blocks[ENTRY].results.len() {
            let result = self.graph.blocks[ENTRY].results[index];
            if *owner[self.graph.arrays[result].buffer].get_or_insert(index) != index {
                self.graph.blocks[ENTRY].results[index] = self.copy(ENTRY, result, None);
            }
        }
    }

    fn copy(&mut self, block: BlockId, input: ArrayId, user: Option<NodeId>) -> ArrayId {
        let Graph { arrays, nodes, blocks } = &mut *self.graph;
        let (buffer, producer) = (arrays.next_key(), Some(nodes.next_key()));
        let output = arrays.push(Array { block, producer, buffer, ..arrays[input].clone() });
        let op = user.and_then(|user| nodes[user].op);
        let node = Node { op, ..Node::new(Role::Move, smallvec![input], smallvec![output]) };
        blocks[block].nodes.push(nodes.push(node));
        output
    }

    /// Points views at the buffers that they see, and if `in_place`, overwriting outputs too.
    fn share(&mut self, block: BlockId, in_place: bool) {
        let Graph { arrays, nodes, blocks } = &mut *self.graph;
        for node in blocks[block].nodes.iter().map(|&node| &nodes[node]) {
            let views = (0..node.outputs.len().min(node.inputs.len())).filter(|_| node.is_view());
            for (output, input) in
                views.map(|index| (index, index)).chain(node.overwrites().filter(|_| in_place))
            {
                arrays[node.outputs[output]].buffer = arrays[node.inputs[input]].buffer;
            }
        }
    }
}
