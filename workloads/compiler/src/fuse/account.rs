//! Adds up each group's work, and finds what it reads from memory and must write back.

use smallvec::SmallVec;
use tpusim_core::Work;
use tpusim_ir::{DType, SecondaryMap};

use super::{Group, State};
use crate::graph::{Array, ArrayId, BlockId, Class, Graph, Kernel, NodeId, Role};
use crate::price::F16_CONVERSION;

/// Tables that serve every kernel of a program. An entry counts only if it has the current stamp.
#[derive(Default)]
pub(super) struct Scratch {
    stamp: u32,
    /// A node's stamp, and its position in its block.
    nodes: SecondaryMap<NodeId, (u32, u32)>,
    /// An array's stamp, and the share of its elements that the kernel needs.
    demand: SecondaryMap<ArrayId, (u32, f64)>,
    is_read: SecondaryMap<ArrayId, bool>,
    members: Vec<NodeId>,
}

pub(super) fn kernels(
    graph: &Graph,
    block: BlockId,
    groups: &[Group],
    states: &SecondaryMap<ArrayId, State>,
    scratch: &mut Scratch,
) -> Vec<Kernel> {
    for (position, &node) in (0..).zip(&graph.blocks[block].nodes) {
        scratch.nodes[node].1 = position;
    }
    let mut kernels: Vec<Kernel> =
        groups.iter().map(|group| scratch.kernel(graph, group, states)).collect();
    graph.blocks[block].results.iter().for_each(|&result| scratch.is_read[result] = true);
    for (kernel, group) in kernels.iter_mut().zip(groups) {
        let is_fused = matches!(kernel.class, Class::Loop | Class::Matmul);
        for &output in group.nodes.iter().flat_map(|&node| &graph.nodes[node].outputs) {
            if !is_fused || scratch.is_read[output] {
                kernel.writes.push((
                    output,
                    if is_patched(graph, output) { 0 } else { graph.arrays[output].bytes },
                ));
            }
        }
        if matches!(kernel.class, Class::Loop | Class::Matmul | Class::Alone) {
            let touched = kernel.reads.iter().chain(&kernel.writes);
            let class = kernel.class;
            kernel.work.vpu_ops += touched
                .map(|&(array, bytes)| conversions(&graph.arrays[array], bytes, class))
                .sum::<f64>();
            kernel.work.kernels += 1.0;
        }
    }
    kernels
}

impl Scratch {
    pub fn new(graph: &Graph) -> Self {
        let mut scratch = Self::default();
        scratch.nodes.resize(graph.nodes.len());
        scratch.demand.resize(graph.arrays.len());
        scratch.is_read.resize(graph.arrays.len());
        scratch
    }

    /// Goes from the group's outputs back to its inputs, since a slice spares what comes before it.
    fn kernel(
        &mut self,
        graph: &Graph,
        group: &Group,
        states: &SecondaryMap<ArrayId, State>,
    ) -> Kernel {
        self.collect_members(graph, group, states);
        let (reads, writes) = (SmallVec::new(), SmallVec::new());
        let mut kernel = Kernel {
            class: group.class,
            hero: group.nodes[0],
            reads,
            writes,
            work: Work::default(),
            flops: 0.0,
        };
        for index in (0..self.members.len()).rev() {
            let (id, node) = (self.members[index], &graph.nodes[self.members[index]]);
            let share = match node.outputs[..] {
                [output] if states[output].inlined_nodes > 0 => self.demand[output].1,
                _ => 1.0,
            };
            kernel.work += &node.work.scaled(share);
            kernel.flops += node.flops * share;
            let is_index = node.inputs.iter().all(|&input| graph.arrays[input].is_scalar())
                && matches!(node.role, Role::Map);
            if !is_index && prominence(&node.role) > prominence(&graph.nodes[kernel.hero].role) {
                kernel.hero = id;
            }
            for (position, &input) in node.inputs.iter().enumerate() {
                let array = &graph.arrays[input];
                let taken = match node.role {
                    Role::Slice | Role::Gather if position == 0 => {
                        graph.arrays[node.outputs[0]].ty.element_count() as f64
                            / array.ty.element_count().max(1) as f64
                    }
                    Role::Alone(crate::mosaic::KIND, _) => 0.0,
                    Role::Update | Role::Scatter if position < node.outputs.len() => 0.0,
                    _ => 1.0,
                };
                if self.demand[input].0 != self.stamp {
                    self.demand[input] = (self.stamp, 0.0);
                    if array.producer.is_none_or(|producer| self.nodes[producer].0 != self.stamp) {
                        kernel.reads.push((input, 0));
                        self.is_read[input] = true;
                    }
                }
                self.demand[input].1 = (self.demand[input].1 + share * taken).min(1.0);
            }
        }
        for (array, bytes) in &mut kernel.reads {
            *bytes = (graph.arrays[*array].bytes as f64 * self.demand[*array].1) as u64;
        }
        if kernel.class == Class::Loop && matches!(graph.nodes[kernel.hero].role, Role::Matmul) {
            kernel.class = Class::Matmul;
        }
        kernel
    }

    /// The group's nodes and those that they inline, in the block's order.
    fn collect_members(
        &mut self,
        graph: &Graph,
        group: &Group,
        states: &SecondaryMap<ArrayId, State>,
    ) {
        self.stamp += 1;
        self.members.clear();
        self.members.extend(&group.nodes);
        group.nodes.iter().for_each(|&node| self.nodes[node].0 = self.stamp);
        let mut next = 0;
        while let Some(&node) = self.members.get(next) {
            let inlined =
                graph.nodes[node].inputs.iter().filter(|&&input| states[input].inlined_nodes > 0);
            for producer in inlined.filter_map(|&input| graph.arrays[input].producer) {
                if std::mem::replace(&mut self.nodes[producer].0, self.stamp) != self.stamp {
                    self.members.push(producer);
                }
            }
            next += 1;
        }
        self.members.sort_unstable_by_key(|&node| self.nodes[node].1);
    }
}

fn prominence(role: &Role) -> u8 {
    match role {
        Role::Transfer(_) | Role::Loop { .. } | Role::Branch { .. } | Role::Untimed(_) => 7,
        Role::Alone(..) => 6,
        Role::Matmul => 5,
        Role::Gather | Role::Scatter => 4,
        Role::Reduce => 3,
        Role::Map => 2,
        Role::Update | Role::Move | Role::Slice => 1,
        Role::Allocate | Role::View | Role::Barrier => 0,
    }
}

/// Whether only part of the array is written, which its node's work accounts for.
fn is_patched(graph: &Graph, mut array: ArrayId) -> bool {
    while let Some(node) = graph.arrays[array].producer.map(|node| &graph.nodes[node]) {
        match node.role {
            Role::View if node.fusion.is_some() => array = node.inputs[0],
            Role::Update | Role::Scatter | Role::Alone(crate::mosaic::KIND, _) => return true,
            _ => break,
        }
    }
    false
}

/// The vector unit computes in 32 bits, so narrow elements are unpacked and packed again.
fn conversions(array: &Array, bytes: u64, class: Class) -> f64 {
    let each = match array.ty.dtype {
        DType::F16 => F16_CONVERSION,
        dtype if dtype.bits() < 32 && class == Class::Loop => 1.0,
        _ => return 0.0,
    };
    each * bytes as f64 * 8.0 / array.ty.dtype.bits().max(1) as f64
}
