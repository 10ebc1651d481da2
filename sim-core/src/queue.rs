//! Events in the order of their times; those at one time keep the order in which they were pushed.

use std::collections::BTreeMap;

use crate::SimTime;

#[derive(Debug)]
pub struct EventQueue<E> {
    events: BTreeMap<(SimTime, u64), E>,
    pushed: u64,
}

impl<E> Default for EventQueue<E> {
    fn default() -> Self {
        Self { events: BTreeMap::new(), pushed: 0 }
    }
}

impl<E> EventQueue<E> {
    pub fn push(&mut self, at: SimTime, event: E) {
        self.events.insert((at, self.pushed), event);
        self.pushed += 1;
    }

    pub fn next_time(&self) -> Option<SimTime> {
        self.events.first_key_value().map(|((at, _), _)| *at)
    }

    /// Takes the earliest event, if it is due by `now`.
    pub fn pop_due(&mut self, now: SimTime) -> Option<(SimTime, E)> {
        let first = self.events.first_entry().filter(|first| first.key().0 <= now)?;
        Some((first.key().0, first.remove()))
    }
}
