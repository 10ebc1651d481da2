//! Groups nodes into kernels, in linear time, by three rules that mirror the TPU compiler's:
//!
//! 1. A cheap node that reads no more than it would write is *inlined*: done again by each user.
//! 2. Any other elementwise node or reduction joins the kernel of its latest input, if that input
//!    streams past it element by element.
//! 3. A loop merges into its first user, if that is a loop of the same size or, for a matmul, its
//!    only user.
//!
//! An optimized program says which nodes belong together, and only the accounting is left to do.

mod account;

use smallvec::SmallVec;
use tpusim_ir::SecondaryMap;

use crate::graph::{ArrayId, Arrays, BlockId, Class, Graph, Node, NodeId, Role, Space};

/// The most nodes, and the most arrays read, in an expression that is done again by each user.
const MAX_INLINED_NODES: u32 = 24;
const MAX_INLINED_READS: usize = 8;
/// A loop moves no further to merge, since that keeps its inputs alive.
const MAX_MERGE_DISTANCE: usize = 8;
const MAX_MERGED_USERS: usize = 32;

pub(crate) fn fuse(graph: &mut Graph, is_optimized: bool) {
    let mut states = SecondaryMap::new();
    states.resize(graph.arrays.len());
    let mut scratch = account::Scratch::default();
    for block in graph.blocks.keys() {
        let mut fuser = Fuser { graph, states: &mut states, groups: Vec::new(), is_optimized };
        fuser.find_buffers(block);
        graph.blocks[block].nodes.iter().for_each(|&node| fuser.place(node));
        if !is_optimized {
            fuser.merge();
        }
        let groups = fuser.groups;
        graph.blocks[block].kernels =
            account::kernels(graph, block, &groups, &states, &mut scratch);
    }
}

#[derive(Clone, Default)]
struct State {
    /// Some user cannot take it from registers.
    needs_buffer: bool,
    /// If its producer is inlined, how many nodes that repeats.
    inlined_nodes: u32,
    /// If its producer is inlined, the arrays that that reads in the end.
    leaves: Arrays,
    /// Otherwise the group that makes it.
    group: Option<(BlockId, u32)>,
    /// Whether its elements come out of that group one by one, rather than at its end.
    streams: bool,
}

/// A kernel in the making, without the nodes that it inlines.
struct Group {
    class: Class,
    nodes: SmallVec<[NodeId; 4]>,
    /// The elements that it loops over.
    size: usize,
    /// The later groups that read its arrays, and whether each could take them as they stream.
    users: SmallVec<[(u32, bool); 4]>,
    is_returned: bool,
}

struct Fuser<'a> {
    graph: &'a Graph,
    states: &'a mut SecondaryMap<ArrayId, State>,
    groups: Vec<Group>,
    is_optimized: bool,
}

impl Fuser<'_> {
    fn find_buffers(&mut self, block: BlockId) {
        let Graph { arrays, nodes, blocks } = self.graph;
        blocks[block].results.iter().for_each(|&result| self.states[result].needs_buffer = true);
        for node in blocks[block].nodes.iter().rev().map(|&node| &nodes[node]) {
            let count = match node.role {
                _ if self.is_optimized => node.inputs.len(),
                Role::View => usize::from(self.states[node.outputs[0]].needs_buffer),
                Role::Map | Role::Move | Role::Slice | Role::Reduce | Role::Matmul => 0,
                Role::Update | Role::Gather | Role::Scatter => node.outputs.len(),
                _ => node.inputs.len(),
            };
            for &input in node.inputs.iter().take(count) {
                let is_internal = node.fusion.is_some()
                    && arrays[input].producer.is_some_and(|it| nodes[it].fusion == node.fusion);
                self.states[input].needs_buffer |= !is_internal;
            }
        }
    }

    fn place(&mut self, id: NodeId) {
        let node = &self.graph.nodes[id];
        let (mut leaves, mut inlined_nodes) = (Arrays::new(), 1);
        for &input in &node.inputs {
            let state = &self.states[input];
            inlined_nodes += state.inlined_nodes;
            for &leaf in if state.inlined_nodes > 0 {
                &state.leaves[..]
            } else {
                std::slice::from_ref(&input)
            } {
                if leaves.len() > MAX_INLINED_READS || !leaves.contains(&leaf) {
                    leaves.push(leaf);
                }
            }
        }
        if self.is_inlined(node, &leaves, inlined_nodes) {
            for &output in &node.outputs {
                let state = &mut self.states[output];
                state.inlined_nodes = inlined_nodes.min(MAX_INLINED_NODES);
                state.leaves = if self.is_optimized { Arrays::new() } else { leaves.clone() };
            }
            return;
        }
        let (class, size) = (self.class(node, &leaves), self.size(node));
        let index = self.host(node, class, size, &leaves).unwrap_or_else(|| {
            self.groups.push(Group {
                class,
                nodes: SmallVec::new(),
                size,
                users: SmallVec::new(),
                is_returned: false,
            });
            self.groups.len() as u32 - 1
        });
        self.groups[index as usize].nodes.push(id);
        for &leaf in &leaves {
            if let Some(source) = self.group_of(leaf, node).filter(|&source| source != index) {
                let streams =
                    self.streams(leaf, if class == Class::Matmul { None } else { Some(size) });
                self.groups[source as usize].users.push((index, streams));
            }
        }
        for &output in &node.outputs {
            let state = &mut self.states[output];
            state.group = Some((self.graph.arrays[output].block, index));
            state.streams = !matches!(node.role, Role::Reduce | Role::Update);
            self.groups[index as usize].is_returned |= state.needs_buffer;
        }
    }

    fn is_inlined(&self, node: &Node, leaves: &[ArrayId], nodes: u32) -> bool {
        let arrays = &self.graph.arrays;
        if node.outputs.iter().any(|&output| self.states[output].needs_buffer) {
            return false;
        }
        if self.is_optimized {
            return node.fusion.is_some()
                && !matches!(
                    node.role,
                    Role::Transfer(_) | Role::Loop { .. } | Role::Branch { .. }
                )
                && !node.has_side_effect;
        }
        let is_small = nodes <= MAX_INLINED_NODES && leaves.len() <= MAX_INLINED_READS;
        let read = || {
            leaves
                .iter()
                .filter(|&&leaf| !arrays[leaf].is_scalar())
                .fold(0u64, |sum, &leaf| sum.saturating_add(arrays[leaf].bytes))
        };
        match node.role {
            Role::View => true,
            Role::Slice => is_small,
            // Small operands, such as a row of scales, come along free.
            Role::Map | Role::Move => {
                is_small
                    && (self.is_sliced(node) || read() / 9 * 8 <= arrays[node.outputs[0]].bytes)
            }
            _ => false,
        }
    }

    /// Whether it only converts or rearranges a slice, whose source is larger than what is read.
    fn is_sliced<'a>(&'a self, mut node: &'a Node) -> bool {
        while let [input] = node.inputs[..]
            && self.states[input].inlined_nodes > 0
            && let Some(producer) = self.graph.arrays[input].producer
        {
            node = &self.graph.nodes[producer];
        }
        matches!(node.role, Role::Slice)
    }

    fn class(&self, node: &Node, leaves: &[ArrayId]) -> Class {
        let arrays = &self.graph.arrays;
        let is_scalar = node
            .outputs
            .iter()
            .chain(leaves)
            .chain(&node.inputs)
            .all(|&array| arrays[array].is_scalar());
        let is_idle = node
            .outputs
            .iter()
            .all(|&output| arrays[output].space == Space::Host || arrays[output].bytes == 0);
        match node.role {
            Role::Transfer(_) => Class::Transfer,
            Role::Loop { .. } | Role::Branch { .. } => Class::Control,
            Role::Alone(..) | Role::Untimed(_) => Class::Alone,
            _ if node.fusion.is_some() => Class::Loop,
            Role::Allocate | Role::View | Role::Barrier => Class::Free,
            _ if is_scalar || is_idle => Class::Free,
            Role::Gather | Role::Scatter => Class::Alone,
            Role::Matmul => Class::Matmul,
            _ => Class::Loop,
        }
    }

    fn size(&self, node: &Node) -> usize {
        let looped = match node.role {
            Role::Reduce => node.inputs.first(),
            Role::Update => node.inputs.get(1),
            _ => node.outputs.first(),
        };
        looped.map_or(0, |&array| self.graph.arrays[array].ty.element_count())
    }

    /// The existing group that a node joins.
    fn host(&self, node: &Node, class: Class, size: usize, leaves: &[ArrayId]) -> Option<u32> {
        if class != Class::Loop {
            return None;
        }
        if self.is_optimized {
            let last = self.groups.last().filter(|group| group.class == Class::Loop)?;
            return (node.fusion.is_some()
                && self.graph.nodes[last.nodes[0]].fusion == node.fusion)
                .then(|| self.groups.len() as u32 - 1);
        }
        let latest = leaves.iter().filter_map(|&leaf| self.group_of(leaf, node)).max()?;
        let mut fed = leaves.iter().filter(|&&leaf| self.group_of(leaf, node) == Some(latest));
        // A kernel cannot both make an array and overwrite it.
        let overwritten = node
            .overwrites()
            .any(|(_, input)| self.group_of(node.inputs[input], node) == Some(latest));
        let is_open = matches!(self.groups[latest as usize].class, Class::Loop | Class::Matmul);
        (is_open && !overwritten && fed.all(|&leaf| self.streams(leaf, Some(size))))
            .then_some(latest)
    }

    /// The group that makes an array, if that is in the same block as `user`.
    fn group_of(&self, array: ArrayId, user: &Node) -> Option<u32> {
        let block = self.graph.arrays[*user.outputs.first()?].block;
        self.states[array].group.filter(|group| group.0 == block).map(|group| group.1)
    }

    fn streams(&self, array: ArrayId, size: Option<usize>) -> bool {
        self.states[array].streams
            && size.is_none_or(|size| size == self.graph.arrays[array].ty.element_count())
    }

    fn merge(&mut self) {
        for index in 0..self.groups.len() {
            let group = &self.groups[index];
            let Some(first) = group.users.iter().map(|user| user.0 as usize).min() else {
                continue;
            };
            let (into, others) =
                (&self.groups[first], group.users.iter().filter(|user| user.0 as usize != first));
            let suits = match into.class {
                Class::Loop => into.size == group.size,
                Class::Matmul => {
                    others.clone().next().is_none()
                        && !group.is_returned
                        && self.feeds_cheaply(group)
                }
                _ => false,
            };
            if suits
                && group.class == Class::Loop
                && first - index <= MAX_MERGE_DISTANCE
                && group.users.len() <= MAX_MERGED_USERS
                && group.users.iter().all(|&(user, streams)| streams || user as usize != first)
            {
                let (others, is_returned): (SmallVec<[_; 4]>, _) =
                    (others.copied().collect(), group.is_returned);
                let nodes = std::mem::take(&mut self.groups[index].nodes);
                let into = &mut self.groups[first];
                into.users.extend(others);
                into.nodes.extend(nodes);
                into.is_returned |= is_returned;
            }
        }
        self.groups.retain(|group| !group.nodes.is_empty());
    }

    /// A matmul redoes its operands' producers for each window, so it takes only a few.
    fn feeds_cheaply(&self, group: &Group) -> bool {
        group.nodes.len() <= MAX_INLINED_NODES as usize
            && group
                .nodes
                .iter()
                .all(|&node| matches!(self.graph.nodes[node].role, Role::Map | Role::Move))
    }
}
