//! Groups nodes into kernels, in linear time, by three rules that mirror the TPU compiler's:
//!
//! 1. A cheap node that reads no more than it would write is *inlined*: done again by each user.
//! 2. Any other elementwise node or reduction joins the kernel of its latest input, if that input
//!    streams past it element by element.
//! 3. A loop merges into its first user, if that is a loop of the same size or its only user.
//!
//! An optimized program says which nodes belong together, and only the accounting is left to do.

mod account;

use smallvec::SmallVec;
use tpusim_ir::SecondaryMap;

use crate::graph::{ArrayId, Arrays, BlockId, Class, Graph, Node, NodeId, Role, Space};
use crate::layout::LANES;

/// The most nodes, and the most arrays read, in an expression that is done again by each user.
const MAX_INLINED_NODES: u32 = 24;
const MAX_INLINED_READS: usize = 8;
/// A loop moves no further to merge if that keeps more memory alive.
const MAX_MERGE_DISTANCE: usize = 8;
const MAX_MERGED_USERS: usize = 32;
/// A loop that is this much larger than its input concatenates it; a larger one would repeat it.
const MAX_PIECES: usize = 4;

pub(crate) fn fuse(graph: &mut Graph, is_optimized: bool) {
    let mut states = SecondaryMap::new();
    states.resize(graph.arrays.len());
    let mut scratch = account::Scratch::new(graph);
    for block in graph.blocks.keys() {
        let groups = Vec::with_capacity(graph.blocks[block].nodes.len() / 2);
        let mut fuser = Fuser { graph, block, states: &mut states, groups, is_optimized };
        fuser.find_buffers();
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
    /// The bytes of the temporaries that it reads, and of what it makes.
    bytes_in: u64,
    bytes_out: u64,
    is_returned: bool,
}

struct Fuser<'a> {
    graph: &'a Graph,
    block: BlockId,
    states: &'a mut SecondaryMap<ArrayId, State>,
    groups: Vec<Group>,
    is_optimized: bool,
}

impl Fuser<'_> {
    fn find_buffers(&mut self) {
        let (Graph { arrays, nodes, blocks }, block) = (self.graph, self.block);
        blocks[block].results.iter().for_each(|&result| self.states[result].needs_buffer = true);
        for node in blocks[block].nodes.iter().rev().map(|&node| &nodes[node]) {
            let count = match node.role {
                _ if self.is_optimized => node.inputs.len(),
                Role::Slice if splits_registers(self.graph, node) => {
                    self.states[node.outputs[0]].needs_buffer = true;
                    1
                }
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
            let (nodes, users) = Default::default();
            self.groups.push(Group {
                class,
                nodes,
                size,
                users,
                bytes_in: 0,
                bytes_out: 0,
                is_returned: false,
            });
            self.groups.len() as u32 - 1
        });
        let mut streams = !matches!(node.role, Role::Reduce | Role::Update);
        for &leaf in &leaves {
            let Some(source) = self.group_of(leaf) else { continue };
            if source == index {
                streams &= self.states[leaf].streams;
            } else {
                self.groups[source as usize].users.push((index, self.states[leaf].streams));
                let bytes = &mut self.groups[index as usize].bytes_in;
                *bytes = bytes.saturating_add(self.graph.arrays[leaf].bytes);
            }
        }
        let group = &mut self.groups[index as usize];
        group.nodes.push(id);
        for &output in &node.outputs {
            let state = &mut self.states[output];
            (state.group, state.streams) = (Some((self.block, index)), streams);
            group.is_returned |= state.needs_buffer;
            group.bytes_out = group.bytes_out.max(self.graph.arrays[output].bytes);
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
            Role::Allocate | Role::Barrier => Class::Free,
            _ if node.fusion.is_some() => Class::Loop,
            Role::View => Class::Free,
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
        let latest = leaves.iter().filter_map(|&leaf| self.group_of(leaf)).max()?;
        // The result of a reduction can still be mapped, but not reduced or written elsewhere.
        let passes = |&leaf: &ArrayId| {
            self.graph.arrays[leaf].ty.element_count() == size
                && (self.states[leaf].streams || matches!(node.role, Role::Map))
        };
        let is_fed = leaves.iter().filter(|&&leaf| self.group_of(leaf) == Some(latest)).all(passes);
        // A kernel cannot both make an array and overwrite it.
        let overwrites =
            node.overwrites().any(|(_, input)| self.group_of(node.inputs[input]) == Some(latest));
        let is_open = matches!(self.groups[latest as usize].class, Class::Loop | Class::Matmul);
        (is_open && is_fed && !overwrites).then_some(latest)
    }

    /// The group that makes an array, if that is in this block.
    fn group_of(&self, array: ArrayId) -> Option<u32> {
        self.states[array].group.filter(|group| group.0 == self.block).map(|group| group.1)
    }

    fn merge(&mut self) {
        for index in 0..self.groups.len() {
            if let Some(first) = self.first_user_to_merge_into(index) {
                let [group, into] =
                    self.groups.get_disjoint_mut([index, first]).expect("users come later");
                into.users
                    .extend(group.users.iter().copied().filter(|user| user.0 as usize != first));
                into.nodes.append(&mut group.nodes);
                into.is_returned |= group.is_returned;
            }
        }
        self.groups.retain(|group| !group.nodes.is_empty());
    }

    fn first_user_to_merge_into(&self, index: usize) -> Option<usize> {
        let group = Some(&self.groups[index])
            .filter(|it| it.class == Class::Loop && it.users.len() <= MAX_MERGED_USERS)?;
        let first = group.users.iter().map(|user| user.0).min()?;
        let into = &self.groups[first as usize];
        let is_only_user = !group.is_returned && group.users.iter().all(|user| user.0 == first);
        let suits = match into.class {
            Class::Loop if into.size == group.size => true,
            Class::Loop => {
                is_only_user && into.size / MAX_PIECES <= group.size && self.feeds_cheaply(group)
            }
            Class::Matmul => is_only_user && self.feeds_cheaply(group),
            _ => false,
        };
        let is_near =
            first as usize - index <= MAX_MERGE_DISTANCE || group.bytes_in <= group.bytes_out;
        let streams = group.users.iter().all(|&(user, streams)| streams || user != first);
        (suits && is_near && streams).then_some(first as usize)
    }

    /// Whether a kernel that loops in another order can do the group's work as it loads.
    fn feeds_cheaply(&self, group: &Group) -> bool {
        group.nodes.len() <= MAX_INLINED_NODES as usize
            && group
                .nodes
                .iter()
                .all(|&node| matches!(self.graph.nodes[node].role, Role::Map | Role::Move))
    }
}

/// Whether a slice takes part of each register's lanes, as a rotary embedding's halves do. The TPU
/// compiler gives that a kernel of its own.
fn splits_registers(graph: &Graph, slice: &Node) -> bool {
    let [whole, part] = [slice.inputs[0], slice.outputs[0]].map(|it| &graph.arrays[it].ty.dims[..]);
    matches!((whole, part), ([_, .., from], [.., to @ (2..)]) if from % LANES == 0 && to < from && to % LANES != 0)
}
