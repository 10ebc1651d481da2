//! Exact max-min fair sharing that recomputes only what an event can change.
//!
//! In a max-min allocation every flow has a *bottleneck*: a full link on which no flow is faster.
//! A flow keeps its rate while nothing changes on that link. So an event *disturbs* the links of
//! the flows that start or end; the flows whose bottleneck is disturbed are *freed*, and disturb
//! their other links in turn. Water-filling then runs over the freed flows alone. If a link fills
//! at a level below the rate of a flow that was left alone, that flow is freed too.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Rates and times that differ by less than this fraction count as equal.
const TOLERANCE: f64 = 1e-10;

/// Flows over numbered links.
#[derive(Clone, Debug, Default)]
pub(super) struct Problem {
    pub capacities: Vec<f64>,
    /// The links of each flow, one flow after another.
    pub links: Vec<u32>,
    pub flows: Vec<Request>,
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub start: f64,
    pub bytes: f64,
    pub links: std::ops::Range<usize>,
}

impl Problem {
    /// Adds a flow over the links that were pushed since the last one.
    pub fn end_flow(&mut self, start: f64, bytes: f64) {
        let first = self.flows.last().map_or(0, |flow| flow.links.end);
        self.flows.push(Request { start, bytes, links: first..self.links.len() });
    }
}

/// When each flow ends.
pub(super) fn solve(problem: &Problem) -> Vec<f64> {
    let mut solver = Solver::new(problem);
    let moves = |&flow: &u32| {
        let request = &problem.flows[flow as usize];
        request.bytes > 0.0 && !request.links.is_empty()
    };
    let start = |flow: u32| problem.flows[flow as usize].start;
    let mut arrivals: Vec<_> = (0..problem.flows.len() as u32).filter(moves).collect();
    arrivals.sort_by_key(|&flow| start(flow).to_bits());
    let mut arrivals = arrivals.into_iter().peekable();
    loop {
        let next_arrival = arrivals.peek().map(|&flow| start(flow));
        let Some(now) = next_arrival.into_iter().chain(solver.next_end()).reduce(f64::min) else {
            return solver.flows.iter().map(|flow| flow.ends).collect();
        };
        solver.now = now;
        solver.end_flows();
        while let Some(flow) = arrivals.next_if(|&flow| start(flow) <= now) {
            solver.start(flow);
        }
        solver.fill();
    }
}

/// Values of [`FlowState::bottleneck`] that are not links.
const IDLE: u32 = u32::MAX;
const FREE: u32 = u32::MAX - 1;

#[derive(Clone)]
struct FlowState {
    rate: f64,
    /// When it ends at this rate; while it is free, the bytes that are left.
    ends: f64,
    bottleneck: u32,
}

#[derive(Clone, Default)]
struct LinkState {
    /// The capacity that the flows which are not free leave.
    spare: f64,
    free: u32,
    /// Its flows are `members[first..first + count]`. Ended ones are dropped when they are met.
    count: u32,
    first: usize,
    /// Changes whenever it stops being a bottleneck, which outdates its entry in `ends`.
    version: u32,
    is_bottleneck: bool,
    is_disturbed: bool,
}

impl LinkState {
    /// The rate at which its free flows fill it, if the others keep their rates.
    fn level(&self) -> f64 {
        self.spare.max(0.0) / f64::from(self.free)
    }
}

/// Numbers that are not negative order as their bits do.
type MinHeap<T> = BinaryHeap<Reverse<(u64, T)>>;

struct Solver<'a> {
    problem: &'a Problem,
    now: f64,
    flows: Vec<FlowState>,
    links: Vec<LinkState>,
    members: Vec<u32>,
    disturbed: Vec<u32>,
    /// Links by a level that is at most their true one.
    levels: MinHeap<u32>,
    /// Each bottleneck and its version, by the earliest end among its flows.
    ends: MinHeap<(u32, u32)>,
}

impl<'a> Solver<'a> {
    fn new(problem: &'a Problem) -> Self {
        let link = |&spare: &f64| LinkState { spare, ..LinkState::default() };
        let mut links: Vec<_> = problem.capacities.iter().map(link).collect();
        problem.links.iter().for_each(|&link| links[link as usize].first += 1);
        let mut taken = 0;
        for link in &mut links {
            (link.first, taken) = (taken, taken + link.first);
        }
        let flow =
            |request: &Request| FlowState { rate: 0.0, ends: request.start, bottleneck: IDLE };
        Self {
            problem,
            now: 0.0,
            flows: problem.flows.iter().map(flow).collect(),
            links,
            members: vec![0; taken],
            disturbed: Vec::new(),
            levels: MinHeap::new(),
            ends: MinHeap::new(),
        }
    }

    fn links_of(&self, flow: u32) -> &'a [u32] {
        &self.problem.links[self.problem.flows[flow as usize].links.clone()]
    }

    /// Calls `visit` on each running flow of `link`.
    fn for_each_flow(&mut self, link: u32, mut visit: impl FnMut(&mut Self, u32)) {
        let LinkState { first, count, .. } = self.links[link as usize];
        let mut kept = first;
        for index in first..first + count as usize {
            let flow = self.members[index];
            if self.flows[flow as usize].bottleneck != IDLE {
                self.members[kept] = flow;
                kept += 1;
                visit(self, flow);
            }
        }
        self.links[link as usize].count = (kept - first) as u32;
    }

    fn next_end(&mut self) -> Option<f64> {
        while let Some(&Reverse((time, (link, version)))) = self.ends.peek() {
            if self.links[link as usize].version == version {
                return Some(f64::from_bits(time));
            }
            self.ends.pop();
        }
        None
    }

    fn start(&mut self, flow: u32) {
        let bytes = self.problem.flows[flow as usize].bytes;
        self.flows[flow as usize] = FlowState { rate: 0.0, ends: bytes, bottleneck: FREE };
        for &link in self.links_of(flow) {
            let state = &mut self.links[link as usize];
            self.members[state.first + state.count as usize] = flow;
            state.count += 1;
        }
        self.release(flow, 1);
    }

    fn end_flows(&mut self) {
        let due = self.now * (1.0 + TOLERANCE);
        while self.next_end().is_some_and(|time| time <= due) {
            let Some(Reverse((_, (link, _)))) = self.ends.pop() else { break };
            self.for_each_flow(link, |solver, flow| {
                let state = &mut solver.flows[flow as usize];
                if state.bottleneck == link && state.ends <= due {
                    state.bottleneck = IDLE;
                    solver.release(flow, 0);
                }
            });
        }
    }

    /// Gives the flow's rate back to its links, adds `freed` to their counts and disturbs them.
    fn release(&mut self, flow: u32, freed: u32) {
        let rate = self.flows[flow as usize].rate;
        for &link in self.links_of(flow) {
            let state = &mut self.links[link as usize];
            state.spare += rate;
            state.free += freed;
            if !std::mem::replace(&mut state.is_disturbed, true) {
                self.disturbed.push(link);
            }
        }
    }

    fn free(&mut self, flow: u32) {
        let state = &mut self.flows[flow as usize];
        state.ends = (state.ends - self.now).max(0.0) * state.rate;
        state.bottleneck = FREE;
        self.release(flow, 1);
    }

    /// Frees the flows of disturbed bottlenecks, and so on, and queues the links that they use.
    fn spread_disturbance(&mut self) {
        let mut next = 0;
        while let Some(&link) = self.disturbed.get(next) {
            next += 1;
            let state = &mut self.links[link as usize];
            if std::mem::take(&mut state.is_bottleneck) {
                state.version = state.version.wrapping_add(1);
                self.for_each_flow(link, |solver, flow| {
                    if solver.flows[flow as usize].bottleneck == link {
                        solver.free(flow);
                    }
                });
            }
        }
        let links = &mut self.links;
        self.levels.extend(self.disturbed.drain(..).filter_map(|link| {
            let state = &mut links[link as usize];
            state.is_disturbed = false;
            (state.free > 0).then(|| Reverse((state.level().to_bits(), link)))
        }));
    }

    /// Raises the rates of the free flows together, and fixes them as their links fill.
    fn fill(&mut self) {
        self.spread_disturbance();
        let mut water = 0f64;
        while let Some(Reverse((queued_at, link))) = self.levels.pop() {
            if self.links[link as usize].free == 0 {
                continue;
            }
            let level = self.links[link as usize].level();
            if level > f64::from_bits(queued_at) * (1.0 + TOLERANCE) {
                self.levels.push(Reverse((level.to_bits(), link)));
                continue;
            }
            let level = level.max(water);
            self.for_each_flow(link, |solver, flow| {
                let state = &solver.flows[flow as usize];
                if state.bottleneck != FREE && state.rate > level * (1.0 + TOLERANCE) {
                    solver.free(flow);
                }
            });
            if self.disturbed.is_empty() {
                water = level;
                self.fix_flows(link, level);
            } else {
                self.spread_disturbance();
            }
        }
    }

    /// Makes `link` the bottleneck of its free flows, at `rate`.
    fn fix_flows(&mut self, link: u32, rate: f64) {
        let mut earliest = f64::INFINITY;
        self.for_each_flow(link, |solver, flow| {
            let state = &mut solver.flows[flow as usize];
            if state.bottleneck == FREE {
                *state = FlowState { rate, ends: solver.now + state.ends / rate, bottleneck: link };
                earliest = earliest.min(state.ends);
                for &other in solver.links_of(flow) {
                    let other = &mut solver.links[other as usize];
                    other.spare -= rate;
                    other.free -= 1;
                }
            }
        });
        let state = &mut self.links[link as usize];
        state.is_bottleneck = true;
        self.ends.push(Reverse((earliest.to_bits(), (link, state.version))));
    }
}
