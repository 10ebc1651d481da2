//! Why a program is refused, or stops.

/// The kinds are XLA's status codes of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    InvalidArgument,
    Unimplemented,
    /// The host, not the emulated chip, has too little memory.
    ResourceExhausted,
    Cancelled,
    /// Devices wait for each other for ever.
    FailedPrecondition,
    /// A host callback failed.
    Internal,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn unimplemented(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unimplemented, message)
    }

    pub(crate) fn host_memory(needed: u128, available: usize) -> Self {
        let gib = |bytes: f64| bytes / f64::from(1 << 30);
        let message = format!(
            "computing the program's values takes at least {:.1} GiB of this host's memory, and {:.1} GiB is available. \
             Pass --shapes-only to predict time and HBM without computing large arrays",
            gib(needed as f64),
            gib(available as f64)
        );
        Self::new(ErrorKind::ResourceExhausted, message)
    }

    /// Adds the op that the error is about, unless an inner op already has.
    pub(crate) fn at(mut self, place: impl FnOnce() -> String) -> Self {
        const MARK: &str = "\nin ";
        if !self.message.contains(MARK) {
            self.message = format!("{}{MARK}{}", self.message, place());
        }
        self
    }
}
