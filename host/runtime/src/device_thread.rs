//! The thread that runs a client's launches, in order, while the caller goes on.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam::channel::{Sender, bounded};

use crate::{Error, Event, Result};

/// As on a real TPU, a caller that gets this far ahead waits.
const MAX_IN_FLIGHT: usize = 32;

/// Evaluation recurses through nested regions, up to the nesting limit.
pub(crate) const STACK_BYTES: usize = 64 << 20;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(crate) struct DeviceThread {
    /// Started by the first launch that needs it; it ends when this is dropped.
    queue: OnceLock<Sender<Task>>,
    queued: Arc<AtomicUsize>,
    calling_back: Arc<AtomicUsize>,
}

thread_local! {
    static IS_DEVICE_THREAD: Cell<bool> = const { Cell::new(false) };
}

impl DeviceThread {
    /// Whether this is a host callback, or code that an event woke. It must not wait for the queue
    /// that it holds up.
    pub fn is_current() -> bool {
        IS_DEVICE_THREAD.get()
    }

    pub fn is_idle(&self) -> bool {
        self.queued.load(Ordering::Acquire) == 0
    }

    /// `calls_back` says that `work` runs host callbacks.
    pub fn submit(
        &self,
        calls_back: bool,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Event {
        let (queued, calling_back, done) =
            (self.queued.clone(), self.calling_back.clone(), Event::pending());
        queued.fetch_add(1, Ordering::AcqRel);
        calling_back.fetch_add(calls_back.into(), Ordering::AcqRel);
        let signal = done.clone();
        let task = Box::new(move || {
            let outcome = Error::catch(work);
            calling_back.fetch_sub(calls_back.into(), Ordering::AcqRel);
            // Those who wait for the event should find the thread idle.
            queued.fetch_sub(1, Ordering::AcqRel);
            signal.complete(outcome);
        });
        self.queue.get_or_init(start).send(task).expect("the device thread outlives its queue");
        done
    }

    pub fn drain(&self) {
        if !self.is_idle() && !Self::is_current() {
            self.submit(false, || Ok(())).wait().expect("nothing cannot fail");
        }
    }

    /// A host callback may need a lock that the closing thread holds, such as Python's.
    pub fn drain_unless_calling_back(&self) {
        if self.calling_back.load(Ordering::Acquire) == 0 {
            self.drain();
        }
    }
}

fn start() -> Sender<Task> {
    let (queue, tasks) = bounded::<Task>(MAX_IN_FLIGHT);
    let thread = std::thread::Builder::new().name("tpusim device".into()).stack_size(STACK_BYTES);
    let serve = move || {
        IS_DEVICE_THREAD.set(true);
        tasks.into_iter().for_each(|task| task());
    };
    thread.spawn(serve).expect("the system can start a thread");
    queue
}
