//! The fleet's scheduler: by priority, and then first come, first served.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use itertools::Itertools;
use tpusim_core::Hardware;

use super::Fleet;
use super::jobs::{Job, MAX_JOBS};
use super::pods::{Claim, Pods, overlap};
use crate::Problems;
use crate::durations::Durations;
use crate::random::Draws;

#[derive(Default)]
pub(super) struct Outcome {
    pub seconds: f64,
    /// Until a job first starts.
    pub waits: Durations,
    pub waits_by_priority: BTreeMap<usize, Durations>,
    /// In chip-seconds: running jobs, and idle though enough for a job that could not be placed.
    pub busy: f64,
    pub fragmented: f64,
    pub finished: u64,
    pub waiting: usize,
    pub evictions: u64,
    pub failures: u64,
}

struct Running {
    job: Job,
    claims: Vec<Claim>,
}

/// Jobs, and whether each has run before.
type Queue = VecDeque<(Job, bool)>;

struct Scheduler<'a> {
    fleet: &'a Fleet,
    pods: Pods,
    now: f64,
    /// By priority and size.
    queues: BTreeMap<(Reverse<usize>, usize), Queue>,
    /// By the bits of when each ends, and then the order in which they started.
    running: BTreeMap<(u64, u64), Running>,
    starts: u64,
    busy_chips: u32,
    idle_chips: u32,
    is_fragmented: bool,
    outcome: Outcome,
}

pub(super) fn simulate(fleet: &Fleet, hardware: &Hardware) -> Result<Outcome, Problems> {
    let pods = Pods::new(hardware, fleet.is_optical);
    if let Some(size) = fleet.jobs.sizes.iter().find(|size| !pods.could_hold(size)) {
        let problem = "chips has no place in the pod without optical switches";
        return Err(Problems::new(format!("the shape of the slice of {} {problem}", size.chips)));
    }
    let (queues, running, outcome) = Default::default();
    let (now, starts, busy_chips, idle_chips, is_fragmented) = Default::default();
    let mut scheduler = Scheduler {
        fleet,
        pods,
        now,
        queues,
        running,
        starts,
        busy_chips,
        idle_chips,
        is_fragmented,
        outcome,
    };
    let (mut jobs, mut draws) = (fleet.jobs.iter(fleet.seed).peekable(), Draws::new(!fleet.seed));
    let (hosts, mut repairs) = (hardware.host_count() as usize, VecDeque::<(f64, Claim)>::new());
    let failure_rate = hosts as f64 * fleet.host_rate;
    let (mut failure, horizon) = (draws.gap(failure_rate), fleet.jobs.horizon);
    for _ in 0..4 * MAX_JOBS {
        let ends = scheduler.running.keys().next().map(|key| f64::from_bits(key.0));
        let arrives = jobs.peek().map(|job| job.arrival);
        let is_done = horizon
            .map_or(ends.or(arrives).is_none() && scheduler.queues.is_empty(), |end| {
                scheduler.now >= end
            });
        if is_done {
            return Ok(scheduler.finish());
        }
        let next = [ends, arrives, repairs.front().map(|it| it.0), horizon].into_iter().flatten();
        let now = scheduler.advance(next.fold(failure, f64::min));
        if let Some((_, host)) = repairs.pop_front_if(|repair| repair.0 <= now) {
            scheduler.pods.set_down(host, false);
        }
        if failure <= now {
            let host = scheduler.pods.host(draws.below(hosts));
            repairs.extend(scheduler.fail(host).then_some((now + fleet.repair_time, host)));
            failure = now + draws.gap(failure_rate);
        }
        while let Some(job) = jobs.next_if(|job| job.arrival <= now) {
            scheduler.queue(&job).push_back((job, false));
        }
        scheduler.schedule();
    }
    Err(Problems::new(format!(
        "the fleet is past the limit of {} events; if hosts fail too often for a job to end, set `fleet.duration`",
        4 * MAX_JOBS
    )))
}

impl Scheduler<'_> {
    /// Moves the clock on, and ends the jobs that are then done.
    fn advance(&mut self, to: f64) -> f64 {
        let elapsed = to - std::mem::replace(&mut self.now, to);
        self.outcome.busy += elapsed * f64::from(self.busy_chips);
        self.outcome.fragmented +=
            elapsed * f64::from(self.idle_chips * u32::from(self.is_fragmented));
        while let Some(&key) = self.running.keys().next().filter(|key| f64::from_bits(key.0) <= to)
        {
            self.stop(key);
            self.outcome.finished += 1;
        }
        to
    }

    /// Says whether the host was up.
    fn fail(&mut self, host: Claim) -> bool {
        let hit = self.running.iter().filter(|(_, it)| overlap(&it.claims, &[host]));
        hit.map(|(&key, _)| key).collect_vec().into_iter().for_each(|key| self.requeue(key));
        let was_up = self.pods.set_down(host, true);
        self.outcome.failures += u64::from(was_up);
        was_up
    }

    fn schedule(&mut self) {
        (self.idle_chips, self.is_fragmented) = (self.pods.idle_chips(), false);
        let mut blocked = vec![false; self.fleet.jobs.sizes.len()];
        loop {
            let heads = self.queues.iter().filter(|(key, _)| !blocked[key.1]);
            let next = heads.min_by_key(|(key, jobs)| (key.0, jobs[0].0.arrival.to_bits()));
            let Some((&key, jobs)) = next else { break };
            let job = jobs[0].0;
            let size = &self.fleet.jobs.sizes[job.size];
            let free = (size.chips <= self.idle_chips).then(|| self.pods.find(size)).flatten();
            let Some(claims) = free.or_else(|| self.evict_for(&job)) else {
                blocked[job.size] = true;
                if self.fleet.backfills { continue } else { break }
            };
            let jobs = self.queue(&job);
            let (_, has_run) = jobs.pop_front().expect("a queue is never empty");
            if jobs.is_empty() {
                self.queues.remove(&key);
            }
            self.start(job, claims, has_run);
        }
        let sizes = self.fleet.jobs.sizes.iter().zip(blocked);
        self.is_fragmented =
            sizes.into_iter().any(|(size, is_blocked)| is_blocked && size.chips <= self.idle_chips);
    }

    /// Frees the jobs of lower priority, the least and latest first, until there is a place. Only
    /// those that are in that place are evicted.
    fn evict_for(&mut self, job: &Job) -> Option<Vec<Claim>> {
        if !self.fleet.preempts || job.priority == 0 {
            return None;
        }
        let size = &self.fleet.jobs.sizes[job.size];
        let lower = self.running.iter().filter(|(_, it)| it.job.priority < job.priority);
        let lower =
            lower.sorted_by_key(|(key, it)| (it.job.priority, Reverse(key.1))).collect_vec();
        let (mut room, mut freed) = (self.idle_chips, 0);
        let place = lower.iter().find_map(|(_, other)| {
            self.pods.toggle(&other.claims);
            (room, freed) = (room + self.fleet.jobs.sizes[other.job.size].chips, freed + 1);
            (size.chips <= room).then(|| self.pods.find(size)).flatten()
        });
        lower[..freed].iter().for_each(|(_, other)| self.pods.toggle(&other.claims));
        let place = place?;
        let victims = lower[..freed].iter().filter(|(_, other)| overlap(&other.claims, &place));
        for key in victims.map(|(key, _)| **key).collect_vec() {
            self.requeue(key);
            self.outcome.evictions += 1;
        }
        Some(place)
    }

    fn start(&mut self, job: Job, claims: Vec<Claim>, has_run: bool) {
        if !has_run {
            self.add_wait(&job);
        }
        self.pods.toggle(&claims);
        self.busy_chips += self.fleet.jobs.sizes[job.size].chips;
        (self.idle_chips, self.starts) = (self.pods.idle_chips(), self.starts + 1);
        self.running
            .insert(((self.now + job.seconds).to_bits(), self.starts), Running { job, claims });
    }

    fn stop(&mut self, key: (u64, u64)) -> Job {
        let Running { job, claims } = self.running.remove(&key).expect("it is running");
        self.pods.toggle(&claims);
        self.busy_chips -= self.fleet.jobs.sizes[job.size].chips;
        job
    }

    fn requeue(&mut self, key: (u64, u64)) {
        let seconds = f64::from_bits(key.0) - self.now + self.fleet.restart_time;
        let job = Job { seconds, ..self.stop(key) };
        self.queue(&job).push_front((job, true));
    }

    fn queue(&mut self, job: &Job) -> &mut Queue {
        self.queues.entry((Reverse(job.priority), job.size)).or_default()
    }

    fn add_wait(&mut self, job: &Job) {
        self.outcome.waits.add(self.now - job.arrival);
        self.outcome.waits_by_priority.entry(job.priority).or_default().add(self.now - job.arrival);
    }

    fn finish(mut self) -> Outcome {
        let waiting = std::mem::take(&mut self.queues).into_values().flatten().collect_vec();
        waiting.iter().filter(|(_, has_run)| !has_run).for_each(|(job, _)| self.add_wait(job));
        Outcome { seconds: self.now.max(f64::MIN_POSITIVE), waiting: waiting.len(), ..self.outcome }
    }
}
