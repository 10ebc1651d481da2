//! A list scheduler: the program's own order, except where that would leave the device waiting.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_core::CollectiveKind;
use tpusim_ir::SecondaryMap;

use super::fetch::is_fetch;
use super::windows::is_windowed;
use super::{Style, Task, is_light};
use crate::graph::{ArrayId, BlockId, Class, Event, Graph, Kernel};

/// Kernels by a time, and then by their place in the program.
type Queue = BinaryHeap<Reverse<(u64, usize)>>;

fn entry(seconds: f64, index: usize) -> Reverse<(u64, usize)> {
    Reverse((seconds.max(0.0).to_bits(), index))
}

struct Scheduler<'a> {
    graph: &'a Graph,
    kernels: &'a [Kernel],
    tasks: &'a [Task],
    states: Vec<State>,
    /// Kernels whose producers have all run: those that can run now, those whose inputs are still
    /// on their way, and fetches that are not yet due.
    ready: BinaryHeap<Reverse<usize>>,
    stalled: Queue,
    fetches: Queue,
    /// Transfers whose wait frees their input, by when they are surely done.
    sending: Queue,
    /// When each channel is next idle.
    channels: FxHashMap<u64, f64>,
    clock: f64,
    /// The clock without the stalls.
    computed: f64,
    events: Vec<(f64, Event)>,
}

#[derive(Clone, Default)]
struct State {
    missing: usize,
    /// When its inputs will have arrived.
    time: f64,
    is_in_flight: bool,
    has_run: bool,
}

pub(super) fn order(graph: &Graph, id: BlockId, tasks: &[Task], style: Style) -> Vec<Event> {
    let kernels = &graph.blocks[id].kernels;
    let mut states = vec![State::default(); tasks.len()];
    for (index, task) in tasks.iter().enumerate() {
        for &producer in &task.producers {
            // An early kernel feeds the next trip, so this trip's users have their input already.
            states[index].missing += usize::from(!tasks[producer].is_early || task.is_early);
        }
        states[index].is_in_flight = task.is_early && kernels[index].class == Class::Transfer;
    }
    let (ready, stalled, fetches, sending, channels) = Default::default();
    let events = Vec::with_capacity(2 * tasks.len());
    let mut scheduler = Scheduler {
        graph,
        kernels,
        tasks,
        states,
        ready,
        stalled,
        fetches,
        sending,
        channels,
        clock: 0.0,
        computed: 0.0,
        events,
    };
    let sources =
        (0..tasks.len()).filter(|&index| scheduler.states[index].missing == 0).collect_vec();
    sources.into_iter().for_each(|index| scheduler.release(index));
    while let Some(index) = scheduler.next() {
        scheduler.run(index);
    }
    for (index, task) in tasks.iter().enumerate() {
        if !task.is_early {
            scheduler.wait(index);
        }
    }
    if graph.blocks[id].repeats && style == Style::Fast {
        defer_tail(&mut scheduler.events, &can_be_late(graph, id, tasks));
    }
    scheduler.events.into_iter().map(|(_, event)| event).collect()
}

impl Scheduler<'_> {
    fn release(&mut self, index: usize) {
        let (task, arrives) = (&self.tasks[index], self.states[index].time);
        match task.due {
            _ if arrives > self.clock => self.stalled.push(entry(arrives, index)),
            Some(due) => self.fetches.push(entry(due, index)),
            None if self.kernels[index].class == Class::Transfer => {
                self.fetches.push(entry(0.0, index))
            }
            None => self.ready.push(Reverse(index)),
        }
    }

    fn next(&mut self) -> Option<usize> {
        loop {
            let stalled = self
                .stalled
                .peek()
                .map(|&Reverse((arrives, index))| (f64::from_bits(arrives), index));
            if let Some((_, index)) = stalled.filter(|&(arrives, _)| arrives <= self.clock) {
                self.stalled.pop();
                self.release(index);
                continue;
            }
            // Starting a loop, or an array that nothing needs yet, early would only take up memory.
            let ready = self.ready.peek().map(|it| it.0).filter(|&index| {
                let may_overtake =
                    self.kernels[index].class != Class::Control && !self.tasks[index].is_invariant;
                may_overtake
                    || stalled.is_none_or(|(_, other)| {
                        index < other || self.kernels[index].class == Class::Free
                    })
            });
            let horizon = match (ready, stalled) {
                (Some(index), _) if self.kernels[index].class == Class::Control => self.computed,
                (Some(index), _) => self.computed + self.tasks[index].seconds,
                (None, Some(_)) => self.computed,
                (None, None) => f64::INFINITY,
            };
            if self.fetches.peek().is_some_and(|it| f64::from_bits(it.0.0) <= horizon) {
                return self.fetches.pop().map(|it| it.0.1);
            }
            if ready.is_some() {
                return self.ready.pop().map(|it| it.0);
            }
            self.clock = stalled?.0;
        }
    }

    fn run(&mut self, index: usize) {
        let (tasks, task, kernel) = (self.tasks, &self.tasks[index], &self.kernels[index]);
        while let Some(&Reverse((_, done))) =
            self.sending.peek().filter(|it| f64::from_bits(it.0.0) <= self.clock)
        {
            self.sending.pop();
            self.wait(done);
        }
        for &producer in &task.producers {
            let is_for_next_trip = tasks[producer].is_early && self.states[producer].has_run;
            if task.is_early || !is_for_next_trip {
                self.wait(producer);
            }
        }
        // A transfer that is still in flight from the last trip must end before it starts again.
        self.wait(index);
        self.events.push((self.clock, Event::Run(index)));
        let mut finish = 0.0;
        if let Some(movement) = self.graph.movement(kernel) {
            let idle = self.channels.entry(movement.route.channel).or_default();
            *idle = idle.max(self.clock) + task.seconds;
            // A fetch that had the whole block to hide in gains nothing from more reordering.
            // Nor does one that runs beside its matmul.
            let is_hidden = task.is_invariant && task.due.is_some()
                || task.users.first().is_some_and(|&user| {
                    is_windowed(self.graph, kernel, CollectiveKind::AllGather, &self.kernels[user])
                });
            finish = if is_hidden { 0.0 } else { *idle };
            (self.states[index].is_in_flight, self.states[index].has_run) = (true, true);
            if !is_fetch(self.graph, kernel) && !task.is_early {
                self.sending.push(entry(*idle + task.seconds / 2.0, index));
            }
        } else {
            self.clock += task.seconds;
            self.computed += task.seconds;
        }
        for &next in task.users.iter().filter(|&&user| !task.is_early || tasks[user].is_early) {
            let state = &mut self.states[next];
            (state.missing, state.time) = (state.missing - 1, state.time.max(finish));
            if state.missing == 0 {
                self.release(next);
            }
        }
    }

    fn wait(&mut self, index: usize) {
        if std::mem::take(&mut self.states[index].is_in_flight) {
            self.events.push((self.clock, Event::Wait(index)));
        }
    }
}

/// The light kernels whose results go nowhere but back to themselves on the next trip, such as
/// those that add a gradient to its stack.
fn can_be_late(graph: &Graph, id: BlockId, tasks: &[Task]) -> Vec<bool> {
    let block = &graph.blocks[id];
    let mut readers = SecondaryMap::<ArrayId, u32>::new();
    block.kernels.iter().flat_map(|kernel| &kernel.reads).for_each(|read| readers[read.0] += 1);
    let carried: FxHashMap<_, _> = block
        .results
        .iter()
        .enumerate()
        .map(|(index, &result)| (result, block.parameters.get(index)))
        .collect();
    let mut can = vec![false; tasks.len()];
    for (index, kernel) in block.kernels.iter().enumerate().rev() {
        let is_private = |parameter: &ArrayId| {
            readers[*parameter] == u32::from(kernel.reads.iter().any(|read| read.0 == *parameter))
        };
        can[index] = is_light(kernel)
            && !tasks[index].is_early
            && !graph.nodes[kernel.hero].has_side_effect
            && tasks[index].users.iter().all(|&user| can[user])
            && kernel
                .writes
                .iter()
                .filter_map(|write| carried.get(&write.0))
                .all(|parameter| parameter.is_some_and(is_private));
    }
    can
}

/// Moves the last waits of a trip, and what follows from them, into the next trip, as far as the
/// time that they would have stalled for.
fn defer_tail(events: &mut Vec<(f64, Event)>, can_be_late: &[bool]) {
    let kernel = |event: Event| match event {
        Event::Run(index) | Event::Wait(index) => index,
    };
    let Some(last) =
        events.iter().rposition(|it| matches!(it.1, Event::Run(index) if !can_be_late[index]))
    else {
        return;
    };
    let is_wait = |it: &(f64, Event)| matches!(it.1, Event::Wait(_));
    let Some(cut) = events[last..].iter().position(is_wait).map(|offset| last + offset) else {
        return;
    };
    if !events[cut..].iter().all(|it| can_be_late[kernel(it.1)]) {
        return;
    }
    let (ended, late) = (events[cut - 1].0, events.split_off(cut));
    let mut is_late = vec![false; can_be_late.len()];
    late.iter().for_each(|it| is_late[kernel(it.1)] = true);
    // A transfer must be waited for before it starts again.
    let limit = events.iter().position(|it| is_late[kernel(it.1)]).unwrap_or(events.len());
    let rest = events.split_off(limit);
    let late = late.into_iter().map(|(time, event)| (time - ended, event));
    *events = events.drain(..).merge_by(late, |a, b| a.0 < b.0).chain(rest).collect();
}
