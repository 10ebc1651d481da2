//! Writes output files whole: Ctrl-C in the middle of one would leave its draft.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::{Origin, Problems};

/// Whether a signal may end the process at once, and the last signal that came.
static STATE: LazyLock<(Arc<AtomicBool>, Arc<AtomicUsize>)> = LazyLock::new(|| {
    let (may_end, received) = (Arc::new(AtomicBool::new(true)), Arc::default());
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, Arc::clone(&received), signal as usize)
            .and_then(|_| flag::register_conditional_default(signal, may_end.clone()))
            .expect("these signals can be caught");
    }
    (may_end, received)
});

pub fn write_file(path: &Path, contents: &[u8]) -> Result<(), Problems> {
    let written = uninterrupted(path, || tpusim_reports::write_atomically(path, contents));
    written.map_err(|error| Problems::at(Origin::File(path.into()), error))
}

/// Runs `write`, which makes the file at `path`, and only then obeys a signal that came meanwhile.
/// A pipe or a device has no draft, and may wait for ever.
pub fn uninterrupted<T>(path: &Path, write: impl FnOnce() -> T) -> T {
    if path.exists() && !path.is_file() {
        return write();
    }
    let (may_end, received) = &*STATE;
    may_end.store(false, SeqCst);
    let written = write();
    may_end.store(true, SeqCst);
    if let signal @ 1.. = received.load(SeqCst) {
        low_level::emulate_default_handler(signal as i32).expect("these signals end a process");
    }
    written
}

pub fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}
