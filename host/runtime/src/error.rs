//! Errors, with the status codes that XLA gives them.

use std::any::Any;

use serde::{Deserialize, Serialize};
use tpusim_core::{FaultError, HardwareError, RunError};
use tpusim_eval::ErrorKind;
use tpusim_import::ImportError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

/// Numbered as in PJRT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, Serialize, Deserialize)]
#[repr(i32)]
pub enum Code {
    Cancelled = 1,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, message.to_string())
    }

    /// Runs `body`, and turns a panic into an error, so that a bug here never ends the process.
    pub fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
        let describe = |panic: Box<dyn Any + Send>| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Err(Self::new(Code::Internal, format!("this is a bug in tpusim: {text}")))
        };
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).unwrap_or_else(describe)
    }
}

impl From<ImportError> for Error {
    fn from(error: ImportError) -> Self {
        let is_unsupported = matches!(error, ImportError::Unsupported(_));
        Self::new(
            if is_unsupported { Code::Unimplemented } else { Code::InvalidArgument },
            error.to_string(),
        )
    }
}

impl From<tpusim_eval::Error> for Error {
    fn from(error: tpusim_eval::Error) -> Self {
        let code = match error.kind {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::Unimplemented => Code::Unimplemented,
            ErrorKind::ResourceExhausted => Code::ResourceExhausted,
            ErrorKind::Cancelled => Code::Cancelled,
            ErrorKind::FailedPrecondition => Code::FailedPrecondition,
            ErrorKind::Internal => Code::Internal,
        };
        Self::new(code, error.message)
    }
}

impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        match error {
            // What a TPU says when a core stops in the middle of a program.
            RunError::DeviceDown { .. } => Self::new(
                Code::FailedPrecondition,
                format!("The program continuator has halted unexpectedly: {error}"),
            ),
            RunError::SliceCut(message) => Self::new(Code::Unavailable, message),
            RunError::Invalid(message) => Self::invalid(message),
        }
    }
}

impl From<HardwareError> for Error {
    fn from(error: HardwareError) -> Self {
        Self::invalid(error)
    }
}

impl From<FaultError> for Error {
    fn from(error: FaultError) -> Self {
        Self::invalid(error)
    }
}
