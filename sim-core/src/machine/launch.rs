//! Takes a plan's steps on the machine's clock.
//!
//! Each step adds to a journal. A loop runs until a trip leaves the transfers in flight as it found
//! them; the entries of that trip then stand for the trips that remain, up to the next event.

use std::sync::Arc;

use super::flights::{self, Flight};
use super::{Machine, RunError, Span, SpanKind, Timing};
use crate::{
    Action, Count, Demand, Parameter, Placement, Plan, SimTime, Slot, Step, Tag, Transfer, Work,
};

/// A loop whose trips still differ after this many is taken to go on like its latest trip.
const TRIPS_TO_SETTLE: u32 = 16;

pub(super) fn run(
    machine: &mut Machine,
    plan: &Plan,
    placement: &Placement,
    parameters: &[u64],
) -> Result<Timing, RunError> {
    let hardware = &machine.hardware;
    if let Some(device) = placement.highest().filter(|last| last.0 >= hardware.device_count()) {
        let count = hardware.device_count();
        return Err(RunError::Invalid(format!(
            "there is no device {device}: {hardware} has {count}"
        )));
    }
    let mut launch = Launch {
        started: machine.now,
        slowdown: machine.slowdown(placement)?,
        machine,
        placement,
        parameters,
        flights: Vec::new(),
        journal: Vec::with_capacity(plan.steps.len()),
    };
    launch.take(&plan.steps)?;
    while let Some(flight) = launch.flights.first() {
        launch.wait(flight.slot)?;
    }
    Ok(launch.into_timing())
}

struct Launch<'a> {
    machine: &'a mut Machine,
    placement: &'a Placement,
    parameters: &'a [u64],
    started: SimTime,
    slowdown: f64,
    flights: Vec<Flight<'a>>,
    journal: Vec<Entry>,
}

struct Entry {
    span: Span,
    overlapped: SimTime,
    demand: Option<Arc<Demand>>,
}

impl<'a> Launch<'a> {
    fn take(&mut self, steps: &'a [Step]) -> Result<(), RunError> {
        for Step { tag, action } in steps {
            match action {
                Action::Compute(work) => self.compute(*tag, work)?,
                Action::Start(slot, transfer) => {
                    let interference = transfer.interference(self.machine.hardware.chip());
                    self.start(*tag, *slot, transfer, interference)?;
                }
                Action::StartWindowed(slot, transfer) => {
                    self.start(*tag, *slot, transfer, SimTime::ZERO)?;
                }
                Action::Wait(slot) => self.wait(*slot)?,
                Action::Loop { trips: Count::Fixed(trips), body } => self.repeat(*trips, body)?,
                Action::Loop { trips: Count::Bound(trips), body } => {
                    self.repeat(self.value_of(*trips)?, body)?;
                }
                Action::Branch { selector, arms } => {
                    if let Some(arm) = arms.get(self.value_of(*selector)? as usize).or(arms.last())
                    {
                        self.take(arm)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn value_of(&self, Parameter(index): Parameter) -> Result<u64, RunError> {
        let unbound = || RunError::Invalid(format!("parameter {index} of the plan has no value"));
        self.parameters.get(index as usize).copied().ok_or_else(unbound)
    }

    fn compute(&mut self, tag: Tag, work: &Work) -> Result<(), RunError> {
        while let Some(flight) = self.flights.iter().find(|flight| flight.owed > SimTime::ZERO) {
            self.wait_at_most(flight.slot, flight.owed)?;
        }
        let start = self.machine.now;
        let mut left = scaled(work.time(self.machine.hardware.chip()), self.slowdown);
        let mut overlapped = SimTime::ZERO;
        while left > SimTime::ZERO {
            let (slowdown, is_overlapped) = (self.slowdown, !self.flights.is_empty());
            let passed = self.advance(left)?;
            if is_overlapped {
                overlapped += passed;
            }
            left = scaled(left - passed, self.slowdown / slowdown);
        }
        let span = self.span_since(start, tag, SpanKind::Compute);
        self.journal.push(Entry { span, overlapped, demand: None });
        Ok(())
    }

    fn start(
        &mut self,
        tag: Tag,
        slot: Slot,
        transfer: &'a Transfer,
        interference: SimTime,
    ) -> Result<(), RunError> {
        self.wait(slot)?;
        let demand = self.machine.post(transfer, self.placement)?;
        let (started, left) = (self.machine.now, demand.latency + demand.streaming);
        let owed = interference.min(demand.streaming);
        self.flights.push(Flight { slot, tag, transfer, demand, started, left, speed: 1.0, owed });
        self.land_and_share();
        Ok(())
    }

    fn wait(&mut self, slot: Slot) -> Result<(), RunError> {
        self.wait_at_most(slot, SimTime(u128::MAX))
    }

    fn wait_at_most(&mut self, slot: Slot, mut left: SimTime) -> Result<(), RunError> {
        let awaited = |launch: &Self| launch.flights.iter().find(|f| f.slot == slot).map(|f| f.tag);
        let Some(tag) = awaited(self) else { return Ok(()) };
        let start = self.machine.now;
        while left > SimTime::ZERO && awaited(self).is_some() {
            let mut idle = self.advance(left)?;
            left = left - idle;
            for flight in &mut self.flights {
                let paid = idle.min(flight.owed);
                (flight.owed, idle) = (flight.owed - paid, idle - paid);
            }
        }
        let span = self.span_since(start, tag, SpanKind::Wait);
        self.journal.push(Entry { span, overlapped: SimTime::ZERO, demand: None });
        Ok(())
    }

    /// Moves the clock to the next change of a flight or of the machine, but by `limit` at most.
    fn advance(&mut self, limit: SimTime) -> Result<SimTime, RunError> {
        let to_event =
            self.machine.events.next_time().map(|at| at.saturating_sub(self.machine.now));
        let to_flight = self.flights.iter().map(Flight::time_to_change).min();
        let time = [to_event, to_flight].into_iter().flatten().fold(limit, SimTime::min);
        self.machine.now += time;
        self.flights.iter_mut().for_each(|flight| flight.advance(time));
        if to_flight == Some(time) {
            self.land_and_share();
        }
        if to_event == Some(time) && self.machine.fire_due_events() {
            self.slowdown = self.machine.slowdown(self.placement)?;
            for flight in &mut self.flights {
                flight.switch_to(self.machine.post(flight.transfer, self.placement)?);
            }
            self.land_and_share();
        }
        Ok(time)
    }

    fn land_and_share(&mut self) {
        while let Some(index) = self.flights.iter().position(|f| f.left == SimTime::ZERO) {
            let flight = self.flights.remove(index);
            let span = self.span_since(flight.started, flight.tag, SpanKind::Transfer);
            self.journal.push(Entry {
                span,
                overlapped: SimTime::ZERO,
                demand: Some(flight.demand),
            });
        }
        flights::share(&mut self.flights);
    }

    fn repeat(&mut self, mut trips: u64, body: &'a [Step]) -> Result<(), RunError> {
        let mut unsettled = 0;
        while trips > 0 {
            let (start, epoch) = (self.machine.now, self.machine.epoch);
            let (before, first_entry) = (self.flights.clone(), self.journal.len());
            self.take(body)?;
            trips -= 1;
            let period = self.machine.now - start;
            unsettled = if self.machine.epoch == epoch { unsettled + 1 } else { 0 };
            let is_settled = self.is_as_it_was(&before, start) || unsettled >= TRIPS_TO_SETTLE;
            if unsettled == 0 || !is_settled {
                continue;
            }
            let skipped = trips.min(self.trips_before_a_change(&before, start));
            for entry in &mut self.journal[first_entry..] {
                entry.span.repeats = entry.span.repeats.saturating_mul(skipped + 1);
            }
            for flight in &mut self.flights {
                match progress_since(flight, &before, start) {
                    Some(progress) => flight.left = flight.left - progress * skipped,
                    None => flight.started += period * skipped,
                }
            }
            self.machine.now += period * skipped;
            trips -= skipped;
            unsettled = 0;
        }
        Ok(())
    }

    /// Whether the trip since `start` ended with the flights that it began with: each either still
    /// in the same phase, or replaced by one that is as far along.
    fn is_as_it_was(&self, before: &[Flight], start: SimTime) -> bool {
        let tolerance = (self.machine.now - start).0 / 1_000_000;
        let is_as_far = |old: &Flight, new: &Flight| match progress_since(new, before, start) {
            Some(_) => old.is_streaming() == new.is_streaming(),
            None => old.transfer == new.transfer && old.left.0.abs_diff(new.left.0) <= tolerance,
        };
        let is_alike = |(old, new): (&Flight, &Flight)| {
            (old.slot, old.tag, old.owed) == (new.slot, new.tag, new.owed) && is_as_far(old, new)
        };
        before.len() == self.flights.len() && before.iter().zip(&self.flights).all(is_alike)
    }

    /// How many more such trips end before an event, or a change of phase of an older flight.
    fn trips_before_a_change(&self, before: &[Flight], start: SimTime) -> u64 {
        let now = self.machine.now;
        let event = self.machine.events.next_time().map(|at| (at.saturating_sub(now), now - start));
        let older = |f: &Flight| Some((f.left_of_phase(), progress_since(f, before, start)?));
        let limits = self.flights.iter().filter_map(older).chain(event);
        let trips = limits.filter_map(|(left, each)| left.0.saturating_sub(1).checked_div(each.0));
        trips.min().and_then(|trips| trips.try_into().ok()).unwrap_or(u64::MAX)
    }

    fn span_since(&self, start: SimTime, tag: Tag, kind: SpanKind) -> Span {
        let duration = self.machine.now - start;
        Span { tag, kind, start: start - self.started, duration, repeats: 1 }
    }

    fn into_timing(self) -> Timing {
        let tags = self.journal.iter().map(|entry| entry.span.tag.0 as usize + 1).max();
        let mut timing = Timing {
            total: self.machine.now - self.started,
            tags: vec![Default::default(); tags.unwrap_or(0)],
            spans: self.journal.iter().take(Timing::MAX_SPANS).map(|entry| entry.span).collect(),
            ..Timing::default()
        };
        for Entry { span, overlapped, demand } in &self.journal {
            let (sums, time) =
                (&mut timing.tags[span.tag.0 as usize], span.duration * span.repeats);
            match span.kind {
                SpanKind::Compute => timing.compute += time,
                SpanKind::Wait => timing.exposed += time,
                SpanKind::Transfer => sums.in_flight += time,
            }
            if span.kind != SpanKind::Wait {
                sums.count = sums.count.saturating_add(span.repeats);
            }
            match demand {
                Some(demand) => timing.traffic.add(&demand.traffic, span.repeats),
                None => sums.time += time,
            }
            timing.overlapped += *overlapped * span.repeats;
        }
        timing
    }
}

/// How far `flight` got in the trip that began at `start`, if it was already in flight then.
fn progress_since(flight: &Flight, before: &[Flight], start: SimTime) -> Option<SimTime> {
    let is_same = |old: &&Flight| old.slot == flight.slot && old.started == flight.started;
    let old = before.iter().find(is_same).filter(|_| flight.started <= start)?;
    Some(old.left.saturating_sub(flight.left))
}

fn scaled(time: SimTime, factor: f64) -> SimTime {
    if factor == 1.0 { time } else { SimTime::from_seconds(time.seconds() * factor) }
}
