//! The environment variables that limit what kernels take of the host.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use crate::error::{self, Error};

const MOST_THREADS: usize = 1024;

/// Refuses a variable that is set to something it cannot be.
pub(crate) fn check() -> error::Result<()> {
    static PROBLEM: LazyLock<Option<String>> =
        LazyLock::new(|| threads().err().or(widest_isa().err()));
    PROBLEM.as_ref().map_or(Ok(()), |message| Err(Error::invalid(message)))
}

pub(super) fn threads() -> Result<Option<NonZeroUsize>, String> {
    let parse = |text: &str| text.parse().ok().filter(|it: &NonZeroUsize| it.get() <= MOST_THREADS);
    read("TPUSIM_THREADS", &format!("a number from 1 to {MOST_THREADS}"), parse)
}

pub(super) fn widest_isa() -> Result<Option<&'static str>, String> {
    const NAMES: [&str; 3] = ["avx512", "avx2", "portable"];
    let parse = |text: &str| NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(text));
    read("TPUSIM_ISA", &format!("one of {}", NAMES.join(", ")), parse)
}

fn read<T>(
    name: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, String> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => parse(text)
            .map(Some)
            .ok_or_else(|| format!("{name} is `{text}`; it must be {expected}")),
    }
}
