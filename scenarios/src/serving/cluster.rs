//! Replicas behind a router, advanced from one event to the next.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use tpusim_core::Hardware;

use super::iterations::{Iterations, Part};
use super::load::Request;
use super::replica::{Cache, Replica, Sequence};
use super::{Router, Serving};
use crate::durations::Durations;

/// What a simulation found.
#[derive(Default)]
pub(crate) struct Served {
    /// From the first request to the last answer.
    pub seconds: f64,
    pub output_tokens: f64,
    pub ttft: Durations,
    /// For each request, the mean time between its tokens.
    pub tpot: Durations,
    pub latency: Durations,
    pub queued: Durations,
    pub preemptions: u64,
    pub peak_cache_bytes: f64,
    pub(super) prefill: Phase,
    pub(super) decode: Phase,
}

/// Sums over the iterations that had some prefill, or some decode.
#[derive(Clone, Copy, Default)]
pub(super) struct Phase {
    pub count: u64,
    pub tokens: f64,
    attended: f64,
}

impl Phase {
    pub fn add(&mut self, count: u64, Part { tokens, context }: Part) {
        self.count += if tokens > 0 { count } else { 0 };
        self.tokens += count as f64 * tokens as f64;
        self.attended += count as f64 * tokens as f64 * context;
    }

    /// The tokens of an iteration, and the context of a token.
    pub fn mean(self) -> (usize, usize) {
        let whole = |mean: f64| (mean.round() as usize).max(1);
        (whole(self.tokens / self.count as f64), whole(self.attended / self.tokens))
    }
}

/// Replicas that do the same job, and the router in front of them.
#[derive(Default)]
struct Pool {
    members: std::ops::Range<usize>,
    /// The requests that each has, with its index.
    loads: BTreeSet<(usize, usize)>,
    sent: usize,
}

struct Cluster<'a, 'b> {
    serving: &'a Serving,
    times: &'a mut Iterations<'b>,
    cache: Cache,
    replicas: Vec<Replica>,
    loads: Vec<usize>,
    /// Those that take new requests, and those that only decode.
    pools: [Pool; 2],
    /// When each stride ends, as the bits of a positive number. One that was cut short is here twice.
    ends: BinaryHeap<Reverse<(u64, usize)>>,
    /// For each prefill replica, the caches on their way from it and when each arrives.
    handed: Vec<VecDeque<(f64, Sequence)>>,
    arrivals: BinaryHeap<Reverse<(u64, usize)>>,
    /// The idle replicas that got work at this instant.
    woken: Vec<usize>,
    served: Served,
}

pub(super) fn serve(serving: &Serving, hardware: &Hardware, times: &mut Iterations) -> Served {
    let (count, prefills) = (serving.replicas(hardware), serving.prefill_replicas);
    let split = if prefills > 0 { prefills } else { count };
    let pool = |members: std::ops::Range<usize>| Pool {
        loads: members.clone().map(|it| (0, it)).collect(),
        members,
        sent: 0,
    };
    let mut replicas: Vec<_> = (0..count).map(|_| Replica::default()).collect();
    replicas[..prefills].iter_mut().for_each(|replica| replica.only_prefills = true);
    let cluster = Cluster {
        serving,
        times,
        cache: Cache::new(serving, hardware),
        replicas,
        loads: vec![0; count],
        pools: [pool(0..split), pool(split..count)],
        ends: BinaryHeap::new(),
        handed: vec![VecDeque::new(); prefills],
        arrivals: BinaryHeap::new(),
        woken: Vec::new(),
        served: Served::default(),
    };
    let chip = hardware.chip();
    let link = if hardware.slices() > 1 { chip.dcn_bandwidth } else { chip.link_bandwidth };
    cluster.run(link.0 / f64::from(chip.devices_per_chip))
}

impl Cluster<'_, '_> {
    /// A device hands a cache on at `bytes_per_second`.
    fn run(mut self, bytes_per_second: f64) -> Served {
        let (users, mut left) = (self.serving.load.users(), Vec::new());
        let mut requests = self.serving.load.requests().peekable();
        let (mut now, mut under_way) = (0.0f64, 0);
        loop {
            while let Some(request) =
                requests.next_if(|it| users.map_or(it.arrival <= now, |users| under_way < users))
            {
                under_way += 1;
                let request = Request { arrival: now, ..request };
                self.route(
                    0,
                    Sequence { request, made: 0, cached: 0, started: None, first_token: 0.0 },
                    now,
                );
            }
            while let Some(source) = pop_due(&mut self.arrivals, now) {
                let (_, sequence) = self.handed[source].pop_front().expect("it was sent");
                self.route(1, sequence, now);
            }
            while let Some(index) = self.woken.pop() {
                self.begin(index, now);
            }
            let queued =
                [&self.ends, &self.arrivals].map(|it| it.peek().map(|it| f64::from_bits(it.0.0)));
            let arrival =
                requests.peek().filter(|_| users.is_none()).map(|request| request.arrival);
            let Some(next) = queued.into_iter().chain([arrival]).flatten().reduce(f64::min) else {
                return self.served;
            };
            now = next.max(now);
            while let Some(index) = pop_due(&mut self.ends, now) {
                if self.replicas[index].stride().is_none_or(|stride| stride.end() > now) {
                    continue;
                }
                self.replicas[index].end(self.serving, &self.cache, &mut self.served, &mut left);
                self.set_load(index, self.loads[index] - left.len());
                self.woken.push(index);
                for sequence in left.drain(..) {
                    if sequence.made < sequence.request.output {
                        let free = self.handed[index].back().map_or(now, |last| last.0.max(now));
                        let arrives = free + self.cache.bytes(&sequence) / bytes_per_second;
                        self.handed[index].push_back((arrives, sequence));
                        self.arrivals.push(Reverse((arrives.to_bits(), index)));
                    } else {
                        under_way -= 1;
                        self.served.add(&sequence, now);
                    }
                }
            }
        }
    }

    fn route(&mut self, pool: usize, sequence: Sequence, now: f64) {
        let pool = &mut self.pools[pool];
        let index = match self.serving.router {
            Router::LeastLoaded => pool.loads.first().expect("a pool has replicas").1,
            Router::RoundRobin => pool.members.start + pool.sent % pool.members.len(),
        };
        pool.sent += 1;
        self.set_load(index, self.loads[index] + 1);
        let replica = &mut self.replicas[index];
        replica.waiting.push_back(sequence);
        let Some(planned) = replica.stride().map(|stride| stride.end()) else {
            return self.woken.push(index);
        };
        // Behind others, it waits for whatever they wait for.
        if replica.waiting.len() == 1 {
            replica.interrupt(now, self.serving.max_batch);
        }
        let end = replica.stride().map(|stride| stride.end()).filter(|&end| end < planned);
        self.ends.extend(end.map(|end| Reverse((end.to_bits(), index))));
    }

    fn begin(&mut self, index: usize, now: f64) {
        let replica = &mut self.replicas[index];
        if replica.stride().is_none() {
            replica.begin(now, self.serving, &self.cache, self.times, &mut self.served);
            self.ends
                .extend(replica.stride().map(|stride| Reverse((stride.end().to_bits(), index))));
        }
    }

    fn set_load(&mut self, index: usize, load: usize) {
        let before = std::mem::replace(&mut self.loads[index], load);
        let pool = &mut self.pools[usize::from(index >= self.pools[0].members.end)];
        if before != load && pool.members.len() > 1 {
            pool.loads.remove(&(before, index));
            pool.loads.insert((load, index));
        }
    }
}

fn pop_due(events: &mut BinaryHeap<Reverse<(u64, usize)>>, now: f64) -> Option<usize> {
    events.peek().filter(|next| f64::from_bits(next.0.0) <= now)?;
    events.pop().map(|Reverse((_, index))| index)
}

impl Served {
    fn add(&mut self, sequence: &Sequence, now: f64) {
        let Request { arrival, output, .. } = sequence.request;
        self.seconds = now;
        self.output_tokens += f64::from(output);
        self.ttft.add(sequence.first_token - arrival);
        self.latency.add(now - arrival);
        self.queued.add(sequence.started.unwrap_or(arrival) - arrival);
        if output > 1 {
            self.tpot.add((now - sequence.first_token) / f64::from(output - 1));
        }
    }
}
