//! Orders each block's kernels so that transfers run beside compute.
//!
//! A *fetch* (a gather, or a copy from the host) makes a large buffer, so it starts as late as it
//! can and still be hidden. Any other transfer starts at once, and its users wait their turn behind
//! other work. In a loop, a fetch that cannot be hidden moves into the trip before, and the users
//! of a transfer that ends late move into the trip after. The times here are rough and only decide
//! the order: the machine says what stays exposed.

mod fetch;
mod list;
mod windows;

pub(crate) use windows::issue_order;

use smallvec::SmallVec;
use tpusim_core::{ChipSpec, Count, Transfer};
use tpusim_ir::SecondaryMap;

use crate::Unknown;
use crate::graph::{Array, ArrayId, BlockId, Class, Event, Graph, Kernel, Movement, Role};

/// Fetches that wait for their users may take one part in this many of HBM.
const BUDGET_DIVISOR: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    /// The program is scheduled already.
    AsWritten,
    Fast,
    /// Fetches one array ahead, and leaves nothing for the next trip to finish.
    Thrifty,
}

/// One kernel as the scheduler sees it.
#[derive(Default)]
struct Task {
    seconds: f64,
    producers: SmallVec<[usize; 4]>,
    users: SmallVec<[usize; 4]>,
    /// For a fetch, or a light kernel that serves only fetches: how much of the block's compute is
    /// done when it should start.
    due: Option<f64>,
    /// It depends on nothing that the block computes or carries, scalars aside.
    is_invariant: bool,
    /// It runs one trip before its users.
    is_early: bool,
}

/// Also assumes the slowest arm of each branch.
pub(crate) fn schedule(graph: &mut Graph, chip: &ChipSpec, style: Style, unknowns: &mut [Unknown]) {
    let mut seconds = SecondaryMap::<BlockId, f64>::new();
    let mut writers = SecondaryMap::<ArrayId, usize>::new();
    writers.resize(graph.arrays.len());
    for id in graph.blocks.keys().rev() {
        let kernels = &graph.blocks[id].kernels;
        let has_transfers = kernels.iter().any(|kernel| kernel.class == Class::Transfer);
        if !has_transfers && graph.blocks.len() == 1 {
            graph.blocks[id].order = (0..kernels.len()).map(Event::Run).collect();
            continue;
        }
        let estimates = kernels.iter().map(|it| estimate(graph, it, chip, &seconds, unknowns));
        let mut tasks: Vec<_> =
            estimates.map(|seconds| Task { seconds, ..Task::default() }).collect();
        connect(graph, id, &mut tasks, &mut writers);
        seconds[id] = tasks
            .iter()
            .zip(kernels)
            .filter(|(_, it)| it.class != Class::Transfer)
            .map(|(task, _)| task.seconds)
            .sum();
        graph.blocks[id].order = if style == Style::AsWritten || !has_transfers {
            as_written(kernels, &tasks)
        } else {
            let budget =
                if style == Style::Thrifty { 0 } else { chip.usable_hbm().0 / BUDGET_DIVISOR };
            fetch::set_deadlines(graph, id, &mut tasks, budget);
            list::order(graph, id, &tasks, style)
        };
    }
}

/// Fills in each task's producers and users. `writers` gets the kernel that makes each array.
fn connect(
    graph: &Graph,
    id: BlockId,
    tasks: &mut [Task],
    writers: &mut SecondaryMap<ArrayId, usize>,
) {
    let is_made_here = |array: &Array| array.block == id && array.producer.is_some();
    for (index, kernel) in graph.blocks[id].kernels.iter().enumerate() {
        let (earlier, rest) = tasks.split_at_mut(index);
        let producers = &mut rest[0].producers;
        let reads = kernel.reads.iter().filter(|read| is_made_here(&graph.arrays[read.0]));
        producers.extend(reads.map(|read| writers[read.0]));
        producers.sort_unstable();
        producers.dedup();
        producers.iter().for_each(|&producer| earlier[producer].users.push(index));
        kernel.writes.iter().for_each(|write| writers[write.0] = index);
    }
}

/// Each transfer starts where it stands, and is waited for by its first user.
fn as_written(kernels: &[Kernel], tasks: &[Task]) -> Vec<Event> {
    let is_transfer = |&index: &usize| kernels[index].class == Class::Transfer;
    let mut order = Vec::with_capacity(tasks.len());
    for (index, task) in tasks.iter().enumerate() {
        let awaited = task.producers.iter().copied().filter(is_transfer);
        order
            .extend(awaited.filter(|&producer| tasks[producer].users[0] == index).map(Event::Wait));
        order.push(Event::Run(index));
    }
    order.extend(
        (0..tasks.len())
            .filter(is_transfer)
            .filter(|&index| tasks[index].users.is_empty())
            .map(Event::Wait),
    );
    order
}

fn estimate(
    graph: &Graph,
    kernel: &Kernel,
    chip: &ChipSpec,
    blocks: &SecondaryMap<BlockId, f64>,
    unknowns: &mut [Unknown],
) -> f64 {
    match &graph.nodes[kernel.hero].role {
        Role::Transfer(movement) => transfer_seconds(movement, chip),
        Role::Loop { body, trips: Count::Fixed(trips) } => blocks[*body] * *trips as f64,
        Role::Loop { body, .. } => blocks[*body],
        Role::Branch { arms, selector } => {
            let slowest = (0..arms.len())
                .max_by(|&a, &b| blocks[arms[a]].total_cmp(&blocks[arms[b]]))
                .unwrap_or(0);
            unknowns[selector.0 as usize].assumed = slowest as u64;
            blocks[arms[slowest]]
        }
        _ if kernel.class == Class::Free => 0.0,
        _ => graph.work(kernel).seconds(chip),
    }
}

/// Errs on the slow side, which costs a little memory rather than time.
fn transfer_seconds(movement: &Movement, chip: &ChipSpec) -> f64 {
    let size = match &movement.transfer {
        Transfer::ToHost(bytes) | Transfer::FromHost(bytes) => {
            return 1.2 * bytes.0 as f64 / chip.pcie_bandwidth.0 + chip.pcie_latency.seconds();
        }
        Transfer::Collective { groups, .. } => f64::from(groups.size()),
        _ => 2.0,
    };
    if movement.route.crosses_slices {
        return 1.2 * movement.transfer.sent_bytes() / chip.dcn_bandwidth.0
            + size * chip.dcn_latency.seconds();
    }
    // Larger groups span more axes of the torus, and so use more links.
    let links = (size.log2() / 2.5).max(1.0);
    movement.transfer.sent_bytes() / (links * chip.link_bandwidth.0)
        + 4.0 * size.sqrt() * chip.hop_latency.seconds()
}

/// Whether a kernel is cheap enough to move along with a transfer.
fn is_light(kernel: &Kernel) -> bool {
    matches!(kernel.class, Class::Free | Class::Loop | Class::Transfer)
}
