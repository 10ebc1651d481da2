//! Joins the small all-reduces that partitioning added, so that they pay one latency between them.

use rustc_hash::FxHashMap;
use tpusim_core::{CollectiveKind, Transfer};
use tpusim_ir::{DType, SecondaryMap};

use crate::graph::{Graph, Node, NodeId, Role};

/// Larger ones gain little, and keep their own source lines.
const MAX_BYTES: u64 = 4096;
const MAX_OPERANDS: usize = 256;

/// An all-reduce moves down into the next of its kind, if nothing between them needs its result.
pub(crate) fn combine_all_reduces(graph: &mut Graph) {
    let Graph { arrays, nodes, blocks } = graph;
    let mut is_awaited = SecondaryMap::<NodeId, bool>::new();
    for block in blocks.values_mut() {
        let mut latest = FxHashMap::<(u64, DType), NodeId>::default();
        for &id in &block.nodes {
            for &input in nodes[id].inputs.iter().filter(|_| !latest.is_empty()) {
                arrays[input].producer.into_iter().for_each(|producer| is_awaited[producer] = true);
            }
            let Some(channel) = small_all_reduce(&nodes[id]) else { continue };
            let earlier = latest.insert((channel, arrays[nodes[id].inputs[0]].ty.dtype), id);
            let Some(earlier) = earlier.filter(|&earlier| {
                !is_awaited[earlier] && nodes[earlier].inputs.len() < MAX_OPERANDS
            }) else {
                continue;
            };
            let role = std::mem::replace(&mut nodes[earlier].role, Role::Barrier);
            let (inputs, outputs) = (
                std::mem::take(&mut nodes[earlier].inputs),
                std::mem::take(&mut nodes[earlier].outputs),
            );
            outputs.iter().for_each(|&output| arrays[output].producer = Some(id));
            let node = &mut nodes[id];
            node.inputs.insert_many(0, inputs);
            node.outputs.insert_many(0, outputs);
            if let (Role::Transfer(joined), Role::Transfer(other)) = (&mut node.role, role)
                && let Transfer::Collective { bytes, .. } = &mut joined.transfer
            {
                *bytes += other.transfer.bytes();
            }
        }
        if !latest.is_empty() {
            block.nodes.retain(|&id| !nodes[id].outputs.is_empty() || nodes[id].has_side_effect);
        }
    }
}

/// Its channel, which for an added collective is its set of axes.
fn small_all_reduce(node: &Node) -> Option<u64> {
    let Role::Transfer(movement) = &node.role else { return None };
    let is_small = matches!(movement.transfer, Transfer::Collective { kind: CollectiveKind::AllReduce, bytes, .. } if bytes.0 <= MAX_BYTES);
    (is_small && movement.reason.is_some()).then_some(movement.route.channel)
}
