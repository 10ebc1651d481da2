//! XLA's windowed einsum: a large all-gather that feeds a matmul, or a large reduce-scatter that a
//! matmul feeds, is done a shard at a time while the matmul works on the shard before.

use tpusim_core::{CollectiveKind, Transfer};

use crate::graph::{Block, Class, Event, Graph, Kernel};

/// XLA's defaults: it does so from this size of the whole array, and in at most so many shards.
const THRESHOLD: u64 = 256 << 20;
const MAX_SHARDS: u32 = 32;

/// The block's order as the device issues it, with each such transfer in flight during its matmul,
/// and whether each kernel is one. Buffers live as the block's own order has it.
pub(crate) fn issue_order(graph: &Graph, block: &Block) -> (Vec<Event>, Vec<bool>) {
    let (mut order, mut windowed) = (block.order.clone(), vec![false; block.kernels.len()]);
    for position in 0..order.len() {
        let Event::Run(index) = block.order[position] else { continue };
        let matmul = &block.kernels[index];
        if matmul.class != Class::Matmul {
            continue;
        }
        let mut at = position;
        if let Some(&Event::Run(next)) = order.get(at + 1)
            && is_windowed(graph, &block.kernels[next], CollectiveKind::ReduceScatter, matmul)
        {
            order.swap(at, at + 1);
            (at, windowed[next]) = (at + 1, true);
        }
        let waits = order[..position].iter().rev().map_while(|event| match *event {
            Event::Wait(awaited) => Some(awaited),
            Event::Run(_) => None,
        });
        let gathers = waits.enumerate().filter(|&(_, it)| {
            is_windowed(graph, &block.kernels[it], CollectiveKind::AllGather, matmul)
        });
        if let Some((back, gather)) = gathers.max_by_key(|it| block.kernels[it.1].writes[0].1) {
            windowed[gather] = true;
            order[position - 1 - back..=at].rotate_left(1);
        }
    }
    (order, windowed)
}

pub(super) fn is_windowed(
    graph: &Graph,
    kernel: &Kernel,
    wanted: CollectiveKind,
    matmul: &Kernel,
) -> bool {
    let is_added = graph.movement(kernel).is_some_and(|movement| {
        movement.reason.is_some()
            && matches!(&movement.transfer, Transfer::Collective { kind, groups, .. }
                if *kind == wanted && groups.size() <= MAX_SHARDS)
    });
    let (made, used) = match wanted {
        CollectiveKind::AllGather => (&kernel.writes, &matmul.reads),
        _ => (&matmul.writes, &kernel.reads),
    };
    is_added
        && matmul.class == Class::Matmul
        && made
            .iter()
            .any(|&(array, bytes)| bytes >= THRESHOLD && used.iter().any(|read| read.0 == array))
}
