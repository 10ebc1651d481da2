//! When each fetch should start: just early enough to be hidden, within a budget of memory.

use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;
use tpusim_core::{CollectiveKind, Transfer};

use super::{Task, is_light};
use crate::graph::{Array, BlockId, Class, ENTRY, Graph, Kernel, Role};

/// `budget` is the bytes that fetches may hold while they wait for their users.
pub(super) fn set_deadlines(graph: &Graph, id: BlockId, tasks: &mut [Task], budget: u64) {
    let block = &graph.blocks[id];
    let kernels = &block.kernels;
    find_invariants(graph, id, tasks);
    // The compute done before each kernel in the program's own order, and by the end.
    let mut begins = Vec::with_capacity(kernels.len() + 1);
    begins.push(0.0);
    for (index, kernel) in kernels.iter().enumerate() {
        let seconds = if kernel.class == Class::Transfer { 0.0 } else { tasks[index].seconds };
        begins.push(begins[index] + seconds);
    }
    let total = begins[kernels.len()];
    let needed = |task: &Task, index: usize| begins[task.users.first().copied().unwrap_or(index)];
    let fetches =
        (0..kernels.len()).filter(|&index| is_fetch(graph, &kernels[index])).collect_vec();
    let needs = fetches.iter().map(|&index| {
        (
            needed(&tasks[index], index),
            kernels[index].writes.iter().map(|it| it.1).max().unwrap_or(0),
        )
    });
    let mut floors = floors(&needs.collect_vec(), block.repeats.then_some(total), budget);
    // Nothing is fetched across a whole inner loop.
    let mut loops = kernels.iter().positions(|kernel| kernel.class == Class::Control).collect_vec();
    let mut channels = FxHashMap::<u64, f64>::default();
    for (index, kernel) in kernels.iter().enumerate().rev() {
        let task = &tasks[index];
        let deadline = task
            .users
            .iter()
            .map(|&user| tasks[user].due.unwrap_or(begins[user]))
            .fold(total, f64::min);
        loops.pop_if(|last| *last > index);
        if let Some(movement) = graph.movement(kernel).filter(|_| is_fetch(graph, kernel)) {
            let queue = channels.entry(movement.route.channel).or_insert(f64::INFINITY);
            let due =
                deadline.min(if task.is_invariant { *queue } else { f64::INFINITY }) - task.seconds;
            let floor = floors
                .pop()
                .unwrap_or(0.0)
                .max(loops.last().map_or(f64::MIN, |&last| begins[last + 1]));
            let due = due.max(floor).min(deadline);
            *queue = if task.is_invariant { due } else { *queue };
            let is_early =
                block.repeats && task.is_invariant && due < 0.0 && !task.users.is_empty();
            (tasks[index].due, tasks[index].is_early) = (Some(due), is_early);
        } else if is_light(kernel)
            && !task.users.is_empty()
            && task.users.iter().any(|&user| tasks[user].due.is_some())
        {
            let is_early = task.is_invariant && task.users.iter().all(|&user| tasks[user].is_early);
            if kernel.class != Class::Transfer || is_early {
                let due = if is_early { deadline } else { deadline.min(begins[index]) };
                (tasks[index].due, tasks[index].is_early) = (Some(due), is_early);
            }
        }
    }
    for (task, _) in izip!(tasks, kernels).filter(|(task, _)| task.is_early) {
        task.due = task.due.map(|due| due + total);
    }
}

fn find_invariants(graph: &Graph, id: BlockId, tasks: &mut [Task]) {
    let is_carried = |array: &Array| {
        id != ENTRY && array.block == id && array.producer.is_none() && !array.is_scalar()
    };
    for (index, kernel) in graph.blocks[id].kernels.iter().enumerate() {
        let node = &graph.nodes[kernel.hero];
        tasks[index].is_invariant = is_light(kernel)
            && !(node.has_side_effect || matches!(node.role, Role::Reduce))
            && tasks[index].producers.iter().all(|&producer| tasks[producer].is_invariant)
            && !kernel.reads.iter().any(|read| is_carried(&graph.arrays[read.0]));
    }
}

pub(super) fn is_fetch(graph: &Graph, kernel: &Kernel) -> bool {
    let transfer = graph.movement(kernel).map(|movement| &movement.transfer);
    !graph.nodes[kernel.hero].has_side_effect
        && matches!(
            transfer,
            Some(
                Transfer::FromHost(_)
                    | Transfer::Collective { kind: CollectiveKind::AllGather, .. }
            )
        )
}

/// The earliest start of each fetch, given when each is needed and its bytes: not until an earlier
/// one is in use, if the two and those between would pass the budget. In a loop whose trips take
/// `period`, the previous trip's fetches count as well.
fn floors(fetches: &[(f64, u64)], period: Option<f64>, budget: u64) -> Vec<f64> {
    let previous = period
        .iter()
        .flat_map(|period| fetches.iter().map(move |&(needed, bytes)| (needed - period, bytes)));
    let all = previous.chain(fetches.iter().copied()).collect_vec();
    let (mut oldest, mut waiting, mut floor) =
        (0, 0u128, period.map_or(f64::MIN, |period| -period / 2.0));
    let mut floors = Vec::with_capacity(all.len());
    for (index, &(_, bytes)) in all.iter().enumerate() {
        waiting += u128::from(bytes);
        while waiting > u128::from(budget) && oldest < index {
            floor = floor.max(all[oldest].0);
            waiting -= u128::from(all[oldest].1);
            oldest += 1;
        }
        floors.push(floor);
    }
    floors.split_off(all.len() - fetches.len())
}
