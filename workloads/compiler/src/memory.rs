//! Which buffers stay on the chip, and the most HBM that a program holds.

mod lives;
mod report;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::izip;
use tpusim_core::{Bytes, ChipSpec};
use tpusim_ir::{Module, SecondaryMap};

use self::lives::{Life, lives, reuse_inputs};
pub use self::report::xla_size;
use crate::graph::{ArrayId, BlockId, Class, ENTRY, Event, Graph, Role, Space};
use crate::{Buffer, BufferKind, Memory, Placed};

/// The most events that a buffer may stay on the chip for.
const MAX_STAY: usize = 16;

/// A block at its fullest, with the blocks inside it.
#[derive(Clone, Default)]
struct Peak {
    bytes: u128,
    host_bytes: u128,
    buffers: Vec<ArrayId>,
    inner: Option<BlockId>,
    /// What the block itself holds at each event.
    held: Vec<u64>,
}

pub(crate) fn assign(
    graph: &mut Graph,
    module: &Module,
    chip: &ChipSpec,
    [parameters, results]: [&[Placed]; 2],
    aliases: &[Option<usize>],
) -> Memory {
    let mut peaks = SecondaryMap::<BlockId, Peak>::new();
    let mut uses = SecondaryMap::new();
    uses.resize(graph.arrays.len());
    for array in
        graph.arrays.values_mut().filter(|it| it.space == Space::OnChip && !module.is_optimized)
    {
        array.space = Space::Hbm;
    }
    for block in graph.blocks.keys().rev() {
        let mut lives = lives(graph, block, aliases, &mut uses);
        if !module.is_optimized {
            keep_on_chip(graph, block, &lives, chip);
        }
        reuse_inputs(graph, block, &mut lives, &uses);
        peaks[block] = peak(graph, block, &lives, &peaks);
        graph.blocks[block].held = std::mem::take(&mut peaks[block].held);
    }
    let sum = |ports: &mut dyn Iterator<Item = &Placed>, on_host: bool| {
        ports
            .filter(|port| port.is_on_host() == on_host)
            .map(|port| u128::from(port.bytes.0))
            .sum::<u128>()
    };
    let [arguments, outputs, aliased, host_arguments] = [
        sum(&mut parameters.iter(), false),
        sum(&mut results.iter(), false),
        sum(&mut aliases.iter().flatten().map(|&result| &results[result]), false),
        sum(&mut parameters.iter(), true),
    ];
    // A result's buffer holds temporaries until the result is made.
    let beyond_arguments = peaks[ENTRY].bytes.max(outputs - aliased);
    let bytes = |count: u128| Bytes(count.try_into().unwrap_or(u64::MAX));
    Memory {
        arguments: bytes(arguments),
        outputs: bytes(outputs),
        aliased: bytes(aliased),
        temporaries: bytes(beyond_arguments - (outputs - aliased)),
        host: bytes(host_arguments + peaks[ENTRY].host_bytes),
        peak: bytes(arguments + beyond_arguments),
        limit: chip.usable_hbm(),
        buffers: buffers_at_peak(graph, module, &peaks),
    }
}

/// First come, first served, in the half of VMEM that kernels do not need for their windows.
fn keep_on_chip(graph: &mut Graph, id: BlockId, lives: &[Life], chip: &ChipSpec) {
    let mut room = chip.vmem_per_core.0 / 2 * u64::from(chip.cores_per_device()) + chip.cmem.0;
    let mut residents = BinaryHeap::new();
    let block = &graph.blocks[id];
    let is_loop = |event: &Event| matches!(*event, Event::Run(index) if block.kernels[index].class == Class::Control);
    let brief = lives
        .iter()
        .filter(|life| life.is_private && (life.from..=life.from + MAX_STAY).contains(&life.to));
    let mut brief: Vec<_> =
        brief.filter(|life| !block.order[life.from..life.to].iter().any(is_loop)).collect();
    brief.sort_by_key(|life| life.from);
    for life in brief {
        while let Some(&Reverse((_, bytes))) =
            residents.peek().filter(|it: &&Reverse<(usize, u64)>| it.0.0 < life.from)
        {
            room += bytes;
            residents.pop();
        }
        let array = &mut graph.arrays[life.buffer];
        if array.space == Space::Hbm && array.bytes <= room {
            room -= array.bytes;
            array.space = Space::OnChip;
            residents.push(Reverse((life.to, array.bytes)));
        }
    }
}

fn peak(graph: &Graph, id: BlockId, lives: &[Life], peaks: &SecondaryMap<BlockId, Peak>) -> Peak {
    let block = &graph.blocks[id];
    let mut changes = vec![[0i128; 2]; block.order.len() + 2];
    for life in lives {
        let array = &graph.arrays[life.buffer];
        let (memory, bytes) = (usize::from(array.space == Space::Host), i128::from(array.bytes));
        if array.space != Space::OnChip {
            changes[life.from][memory] += bytes;
            changes[life.to + 1][memory] -= bytes;
            changes[0][memory] += if life.to < life.from { bytes } else { 0 };
        }
    }
    let (mut peak, mut held, mut fullest) = (Peak::default(), [0; 2], 0);
    for (position, (event, change)) in izip!(&block.order, changes).enumerate() {
        held = [held[0] + change[0], held[1] + change[1]];
        peak.held.push(held[0].try_into().unwrap_or(u64::MAX));
        let inside = match *event {
            Event::Run(index) => graph.nodes[block.kernels[index].hero].blocks(),
            Event::Wait(_) => &[],
        };
        let inner = inside.iter().copied().max_by_key(|&inner| peaks[inner].bytes);
        let [bytes, host_bytes] =
            inner.map_or([0; 2], |inner| [peaks[inner].bytes, peaks[inner].host_bytes]);
        peak.host_bytes = peak.host_bytes.max(held[1] as u128 + host_bytes);
        if held[0] as u128 + bytes > peak.bytes {
            (peak.bytes, peak.inner, fullest) = (held[0] as u128 + bytes, inner, position);
        }
    }
    let buffers = lives.iter().filter(|life| life.covers(fullest)).map(|life| life.buffer);
    Peak { buffers: buffers.collect(), ..peak }
}

fn buffers_at_peak(
    graph: &Graph,
    module: &Module,
    peaks: &SecondaryMap<BlockId, Peak>,
) -> Vec<Buffer> {
    let entry = &graph.blocks[ENTRY];
    let mut outputs: Vec<_> =
        entry.results.iter().map(|&result| graph.arrays[result].buffer).collect();
    outputs.sort_unstable();
    let arguments = entry
        .parameters
        .iter()
        .enumerate()
        .map(|(index, &array)| (array, BufferKind::Argument(index)));
    let held = std::iter::successors(Some(ENTRY), |&block| peaks[block].inner)
        .flat_map(|block| &peaks[block].buffers);
    let kind = |array| {
        if outputs.binary_search(array).is_ok() {
            BufferKind::Output
        } else {
            BufferKind::Temporary
        }
    };
    let describe = |(id, kind): (ArrayId, BufferKind)| {
        let array = &graph.arrays[id];
        let node = array.producer.map(|node| &graph.nodes[node]);
        let op = node.and_then(|node| node.fusion.or(node.op));
        (array.space == Space::Hbm && array.bytes > 0).then(|| Buffer {
            ty: array.ty.clone(),
            layout: array.layout.clone(),
            bytes: Bytes(array.bytes),
            unpadded: Bytes(array.unpadded_bytes()),
            kind,
            is_received: node.is_some_and(|node| matches!(node.role, Role::Transfer(_))),
            location: op.map(|op| module[op].location).unwrap_or_default(),
            op,
        })
    };
    let mut buffers: Vec<_> =
        arguments.chain(held.map(|array| (*array, kind(array)))).filter_map(describe).collect();
    buffers.sort_by_key(|buffer| Reverse(buffer.bytes));
    buffers
}
