//! The transfers in flight, and how they share the network.
//!
//! A transfer first sits out its latency and then streams. Streaming transfers get max-min fair
//! speeds: all speed up together until a channel that they use is full, or they are at full speed.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{CHANNELS, Demand, SimTime, Slot, Tag, Transfer};

#[derive(Clone)]
pub(super) struct Flight<'plan> {
    pub slot: Slot,
    pub tag: Tag,
    pub transfer: &'plan Transfer,
    pub demand: Arc<Demand>,
    pub started: SimTime,
    /// What is left of the latency and the streaming together, at full speed.
    pub left: SimTime,
    /// From 0 to 1.
    pub speed: f64,
    /// How much longer the device must be idle before it can compute beside this.
    pub owed: SimTime,
}

impl Flight<'_> {
    pub fn is_streaming(&self) -> bool {
        self.left <= self.demand.streaming
    }

    /// What is left of the latency, or else of the streaming, at full speed.
    pub fn left_of_phase(&self) -> SimTime {
        if self.is_streaming() { self.left } else { self.left - self.demand.streaming }
    }

    /// How long the present phase lasts at the present speed.
    pub fn time_to_change(&self) -> SimTime {
        let left = self.left_of_phase();
        if self.speed == 1.0 { left } else { SimTime::from_seconds(left.seconds() / self.speed) }
    }

    /// `time` is at most [`Self::time_to_change`].
    pub fn advance(&mut self, time: SimTime) {
        let done = if time >= self.time_to_change() {
            self.left_of_phase()
        } else if self.speed == 1.0 {
            time
        } else {
            SimTime::from_seconds(time.seconds() * self.speed)
        };
        self.left = self.left.saturating_sub(done);
    }

    /// Carries on from the same point under a new demand, after the network has changed.
    pub fn switch_to(&mut self, demand: Arc<Demand>) {
        self.left = if self.is_streaming() {
            let fraction = self.left.seconds() / self.demand.streaming.seconds();
            SimTime::from_seconds(demand.streaming.seconds() * fraction)
        } else {
            self.left_of_phase() + demand.streaming
        };
        self.demand = demand;
    }
}

/// Sets every flight's speed.
pub(super) fn share(flights: &mut [Flight]) {
    flights.iter_mut().for_each(|flight| flight.speed = 1.0);
    let mut rising: SmallVec<[_; 8]> = flights.iter_mut().filter(|f| f.is_streaming()).collect();
    if rising.len() < 2 {
        return;
    }
    let mut free = [1f32; CHANNELS];
    while !rising.is_empty() {
        let mut wanted = [0f32; CHANNELS];
        for flight in &rising {
            wanted.iter_mut().zip(&flight.demand.shares).for_each(|(sum, share)| *sum += share);
        }
        let limits =
            (0..CHANNELS).filter(|&c| wanted[c] > free[c]).map(|c| (free[c] / wanted[c], c));
        let Some((speed, full)) = limits.min_by(|a, b| a.0.total_cmp(&b.0)) else { return };
        rising.retain(|flight| {
            let shares = &flight.demand.shares;
            if shares[full] == 0.0 {
                return true;
            }
            // The floor keeps rounding from stopping a flight for good.
            free.iter_mut().zip(shares).for_each(|(f, share)| *f = (*f - speed * share).max(1e-6));
            flight.speed = f64::from(speed);
            false
        });
    }
}
