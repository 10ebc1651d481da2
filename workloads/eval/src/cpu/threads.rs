//! Spreads a kernel's tasks over the host's cores.
//!
//! A training step is thousands of kernels of some tens of microseconds each, less than it takes
//! to wake a thread. So the caller always works, helpers spin briefly between kernels, and the
//! caller never waits for a helper that has not begun. Kernels cut their work into tasks by shape
//! alone, which keeps results independent of the number of threads.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::isa::Subnormals;

/// How long a helper looks for more work before it sleeps.
const PATIENCE: Duration = Duration::from_micros(100);

/// Calls `task` with each index below `count`, on as many threads as are free.
pub(crate) fn for_each_task(count: usize, task: &(dyn Fn(usize) + Sync)) {
    if count < 2 || HELPERS.is_empty() {
        return (0..count).for_each(task);
    }
    let job = Job {
        task,
        count,
        shares: (0..thread_count().min(count)).map(|_| Share::default()).collect(),
        flush: Subnormals::are_flushed(),
        panicked: AtomicBool::new(false),
    };
    if TAKEN.swap(true, SeqCst) {
        return (0..count).for_each(task);
    }
    JOB.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    POSTED.fetch_add(1, SeqCst);
    HELPERS.iter().take(count - 1).for_each(Thread::unpark);
    job.work(0);
    JOB.store(std::ptr::null_mut(), SeqCst);
    let mut spins = 0u32;
    while VISITORS.load(SeqCst) != 0 {
        spins = spins.saturating_add(1);
        if spins < 2000 { std::hint::spin_loop() } else { thread::yield_now() }
    }
    TAKEN.store(false, SeqCst);
    assert!(!job.panicked.load(SeqCst), "a kernel's task panicked");
}

/// The threads that kernels may use: `TPUSIM_THREADS`, or one for each core.
pub(crate) fn thread_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let asked = super::settings::threads().ok().flatten();
        asked.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from)
    });
    *COUNT
}

/// A pointer that tasks share, each touching its own part of the memory behind it.
pub(crate) struct Shared<T>(*mut T);

impl<T> Shared<T> {
    pub(crate) fn new(pointer: *const T) -> Self {
        Self(pointer.cast_mut())
    }

    pub(crate) fn get(&self) -> *mut T {
        self.0
    }
}

// SAFETY: an address is plain data; whoever dereferences it answers for races.
unsafe impl<T> Sync for Shared<T> {}

/// Calls `task` with the index and the elements of each `chunk`-long piece of `data`.
pub(crate) fn for_each_chunk<T: Send>(
    data: &mut [T],
    chunk: usize,
    task: &(dyn Fn(usize, &mut [T]) + Sync),
) {
    let (len, chunk, base) = (data.len(), chunk.max(1), Shared::new(data.as_mut_ptr()));
    for_each_task(len.div_ceil(chunk), &|index| {
        let start = index * chunk;
        // SAFETY: the pieces lie inside `data` and do not overlap, and each index comes once.
        let piece = unsafe {
            std::slice::from_raw_parts_mut(base.get().add(start), chunk.min(len - start))
        };
        task(index, piece);
    });
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    count: usize,
    /// A thread starts with its own run of tasks, whose data its cache is likely to hold from the
    /// kernel before, and then helps with the others.
    shares: smallvec::SmallVec<[Share; 4]>,
    flush: bool,
    panicked: AtomicBool,
}

#[derive(Default)]
#[repr(align(64))]
struct Share {
    claimed: AtomicUsize,
}

impl Job<'_> {
    fn work(&self, thread: usize) {
        let shares = self.shares.len();
        let all = || {
            for share in (0..shares).map(|step| (thread + step) % shares) {
                let (first, end) = (share * self.count / shares, (share + 1) * self.count / shares);
                let claims = std::iter::repeat_with(|| {
                    first + self.shares[share].claimed.fetch_add(1, SeqCst)
                });
                claims.take_while(|&index| index < end).for_each(self.task);
            }
        };
        if catch_unwind(AssertUnwindSafe(all)).is_err() {
            self.panicked.store(true, SeqCst);
        }
    }
}

static TAKEN: AtomicBool = AtomicBool::new(false);
static JOB: AtomicPtr<Job<'static>> = AtomicPtr::new(std::ptr::null_mut());
static POSTED: AtomicUsize = AtomicUsize::new(0);
static VISITORS: AtomicUsize = AtomicUsize::new(0);

static HELPERS: LazyLock<Vec<Thread>> = LazyLock::new(|| {
    let spawn = |index| {
        thread::Builder::new().name(format!("tpusim-eval-{index}")).spawn(move || help(index))
    };
    (1..thread_count()).filter_map(|index| Some(spawn(index).ok()?.thread().clone())).collect()
});

fn help(thread: usize) {
    let mut seen = 0;
    loop {
        let idle_since = Instant::now();
        while POSTED.load(SeqCst) == seen {
            if idle_since.elapsed() < PATIENCE { thread::yield_now() } else { thread::park() }
        }
        seen = POSTED.load(SeqCst);
        VISITORS.fetch_add(1, SeqCst);
        // SAFETY: the job's owner clears `JOB` and then waits until there is no visitor, so a job
        // that is seen after counting ourselves in outlives this visit.
        if let Some(job) = unsafe { JOB.load(SeqCst).as_ref() } {
            let _mode = Subnormals::flush(job.flush);
            job.work(thread);
        }
        VISITORS.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_even_when_nested() {
        for count in [0, 1, 2, 7, 1000] {
            let runs: Vec<_> = (0..count * 3).map(|_| AtomicUsize::new(0)).collect();
            for_each_task(count, &|outer| {
                for_each_task(3, &|inner| _ = runs[outer * 3 + inner].fetch_add(1, SeqCst));
            });
            assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
        }
    }
}
