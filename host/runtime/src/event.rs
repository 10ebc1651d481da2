//! The completion of a launch or a transfer.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::Result;

/// Something that succeeds or fails once. Clones are the same event.
#[derive(Clone)]
pub struct Event(Option<Arc<Pending>>);

type Waiter = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
struct Pending {
    state: Mutex<(Option<Result<()>>, Vec<Waiter>)>,
    completed: Condvar,
}

impl Event {
    /// An event that has already succeeded. It allocates nothing.
    pub fn done() -> Self {
        Self(None)
    }

    pub fn pending() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn finished(outcome: Result<()>) -> Self {
        let failed = |error| {
            Arc::new(Pending {
                state: Mutex::new((Some(Err(error)), Vec::new())),
                ..Pending::default()
            })
        };
        Self(outcome.err().map(failed))
    }

    /// Sets the outcome, unless there is one already, and runs the waiters on this thread.
    pub fn complete(&self, outcome: Result<()>) {
        let Some(pending) = &self.0 else { return };
        let (outcome, waiters) = {
            let (known, waiters) = &mut *pending.state.lock();
            (known.get_or_insert(outcome).clone(), std::mem::take(waiters))
        };
        pending.completed.notify_all();
        waiters.into_iter().for_each(|waiter| waiter(outcome.clone()));
    }

    pub fn is_ready(&self) -> bool {
        self.0.as_ref().is_none_or(|pending| pending.state.lock().0.is_some())
    }

    pub fn wait(&self) -> Result<()> {
        let Some(pending) = &self.0 else { return Ok(()) };
        let mut state = pending.state.lock();
        pending.completed.wait_while(&mut state, |(outcome, _)| outcome.is_none());
        state.0.clone().unwrap_or(Ok(()))
    }

    /// Calls `waiter` with the outcome: at once if there is one, else on the thread that sets it.
    pub fn on_ready(&self, waiter: impl FnOnce(Result<()>) + Send + 'static) {
        let Some(pending) = &self.0 else { return waiter(Ok(())) };
        let mut state = pending.state.lock();
        match state.0.clone() {
            Some(outcome) => {
                drop(state);
                waiter(outcome);
            }
            None => state.1.push(Box::new(waiter)),
        }
    }
}
