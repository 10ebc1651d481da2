//! Where tasks wait for each other. A pod hangs when a host launches something else, dies or never
//! comes; here each of those is an error that names the hosts and the programs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tpusim_eval::Shard;

use crate::{Code, Error, Program, Result};

pub(super) struct Rendezvous<Entry, Outcome> {
    timeout: Duration,
    state: Mutex<State<Entry, Outcome>>,
    changed: Condvar,
}

struct State<Entry, Outcome> {
    /// By task.
    seats: Vec<Seat<Entry, Outcome>>,
    has_ended: Vec<bool>,
    /// Shards on their way between hosts, by key and destination device.
    posted: FxHashMap<(i64, u32), Shard>,
}

enum Seat<Entry, Outcome> {
    Empty,
    Waiting(Arrival, Entry),
    Running,
    Done(Result<Outcome>),
}

#[derive(Clone)]
pub(super) struct Arrival {
    pub program: Arc<Program>,
    /// The tasks that the program spans, in order.
    pub tasks: Arc<[u32]>,
}

impl<Entry, Outcome> Rendezvous<Entry, Outcome> {
    pub fn new(tasks: u32, timeout: Duration) -> Self {
        let seats = (0..tasks).map(|_| Seat::Empty).collect();
        let state =
            State { seats, has_ended: vec![false; tasks as usize], posted: FxHashMap::default() };
        Self { timeout, state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn end(&self, task: u32) {
        self.state.lock().has_ended[task as usize] = true;
        self.changed.notify_all();
    }

    /// Waits for every task of a launch. The last to arrive calls `run` with all their entries,
    /// and each gets its own outcome.
    pub fn meet(
        &self,
        task: u32,
        arrival: Arrival,
        entry: Entry,
        run: impl FnOnce(Vec<Entry>) -> Result<Vec<Outcome>>,
    ) -> Result<Outcome> {
        let (own, deadline) = (task as usize, Instant::now() + self.timeout);
        let mut state = self.state.lock();
        if !matches!(state.seats[own], Seat::Empty) {
            return Err(Error::invalid("a host callback launched a program that spans processes"));
        }
        state.seats[own] = Seat::Waiting(arrival.clone(), entry);
        if let Some(error) = state.mismatch(task, &arrival) {
            let both = |seat: &Seat<_, _>| matches!(seat, Seat::Waiting(other, _) if other.tasks.contains(&task));
            let stuck = state.seats.iter().positions(both).collect_vec();
            stuck.into_iter().for_each(|index| state.seats[index] = Seat::Done(Err(error.clone())));
            self.changed.notify_all();
        } else if state.absent(&arrival).next().is_none() {
            self.lead(&mut state, &arrival, run);
        }
        loop {
            match std::mem::replace(&mut state.seats[own], Seat::Empty) {
                Seat::Done(outcome) => return outcome,
                Seat::Running => {
                    state.seats[own] = Seat::Running;
                    self.changed.wait(&mut state);
                }
                waiting => {
                    let absent =
                        state.absent(&arrival).filter(|&other| other != task).collect_vec();
                    let what = format!("launched {}", arrival.program.module.name);
                    self.check_expected(&state, task, &what, &absent, deadline)?;
                    state.seats[own] = waiting;
                    self.changed.wait_until(&mut state, deadline);
                }
            }
        }
    }

    fn lead(
        &self,
        state: &mut MutexGuard<'_, State<Entry, Outcome>>,
        arrival: &Arrival,
        run: impl FnOnce(Vec<Entry>) -> Result<Vec<Outcome>>,
    ) {
        let seats = || arrival.tasks.iter().map(|&task| task as usize);
        let take = |seat: usize| match std::mem::replace(&mut state.seats[seat], Seat::Running) {
            Seat::Waiting(_, entry) => entry,
            _ => unreachable!("every task has arrived"),
        };
        let entries = seats().map(take).collect();
        match MutexGuard::unlocked(state, || Error::catch(|| run(entries))) {
            Ok(outcomes) => {
                seats().zip(outcomes).for_each(|(seat, it)| state.seats[seat] = Seat::Done(Ok(it)))
            }
            Err(error) => {
                seats().for_each(|seat| state.seats[seat] = Seat::Done(Err(error.clone())))
            }
        }
        self.changed.notify_all();
    }

    pub fn post(&self, key: i64, device: u32, shard: Shard) {
        self.state.lock().posted.insert((key, device), shard);
        self.changed.notify_all();
    }

    pub fn collect(&self, task: u32, key: i64, device: u32, sender: u32) -> Result<Shard> {
        let (mut state, deadline) = (self.state.lock(), Instant::now() + self.timeout);
        loop {
            if let Some(shard) = state.posted.remove(&(key, device)) {
                return Ok(shard);
            }
            self.check_expected(
                &state,
                task,
                "began a transfer between hosts",
                &[sender],
                deadline,
            )?;
            self.changed.wait_until(&mut state, deadline);
        }
    }

    /// Fails if `task` can no longer expect the `absent` tasks.
    fn check_expected(
        &self,
        state: &State<Entry, Outcome>,
        task: u32,
        what: &str,
        absent: &[u32],
        deadline: Instant,
    ) -> Result<()> {
        let ended = absent
            .iter()
            .chain([&task])
            .filter(|&&other| state.has_ended[other as usize])
            .collect_vec();
        if !ended.is_empty() {
            let message = format!(
                "process {task} {what}, but process {} has ended",
                ended.iter().format(", ")
            );
            return Err(Error::new(Code::Unavailable, message));
        }
        if Instant::now() < deadline {
            return Ok(());
        }
        let doing = |&other: &u32| match &state.seats[other as usize] {
            Seat::Waiting(arrival, _) => {
                format!("{other} (which waits in {})", arrival.program.module.name)
            }
            _ => other.to_string(),
        };
        let (absent, waited) = (absent.iter().map(doing).format(", "), self.timeout.as_secs_f64());
        let message = format!(
            "process {task} {what}, but process {absent} did not join it within {waited} s"
        );
        Err(Error::new(Code::DeadlineExceeded, message))
    }
}

impl<Entry, Outcome> State<Entry, Outcome> {
    fn absent(&self, arrival: &Arrival) -> impl Iterator<Item = u32> {
        let is_here = |task: u32| matches!(&self.seats[task as usize], Seat::Waiting(other, _) if other.tasks == arrival.tasks);
        arrival.tasks.iter().copied().filter(move |&task| !is_here(task))
    }

    /// Two tasks that wait for each other in different programs will wait for ever.
    fn mismatch(&self, task: u32, arrival: &Arrival) -> Option<Error> {
        arrival.tasks.iter().find_map(|&other| match &self.seats[other as usize] {
            Seat::Waiting(theirs, _)
                if theirs.tasks.contains(&task)
                    && !theirs.program.computes_as(&arrival.program) =>
            {
                let (ours, theirs) = (&arrival.program.module.name, &theirs.program.module.name);
                let differing = if ours == theirs { "a different " } else { "" };
                let message = format!(
                    "the hosts launched different programs, which would hang a pod: process {task} \
                     launched {ours}, but process {other} launched {differing}{theirs}"
                );
                Some(Error::new(Code::FailedPrecondition, message))
            }
            _ => None,
        })
    }
}
