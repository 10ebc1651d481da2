//! Why a program could not be read.

/// The largest program that is read.
pub const MAX_PROGRAM_BYTES: usize = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("the program is truncated or corrupt: {0}")]
    Malformed(String),
    #[error("{0} is not supported")]
    Unsupported(String),
    /// In the words of a TPU's compiler, which refuses it too.
    #[error("{0}")]
    Refused(String),
    #[error("the program is past a limit: {0}")]
    Limit(String),
    #[error("the program is not valid: {0}")]
    Invalid(#[from] tpusim_ir::VerifyError),
}

pub(crate) type Result<T> = std::result::Result<T, ImportError>;

pub(crate) fn malformed<T>(problem: impl Into<String>) -> Result<T> {
    Err(ImportError::Malformed(problem.into()))
}

pub(crate) fn unsupported<T>(what: impl Into<String>) -> Result<T> {
    Err(ImportError::Unsupported(what.into()))
}

pub(crate) fn check_size(program: &[u8]) -> Result<()> {
    if program.len() > MAX_PROGRAM_BYTES {
        return Err(ImportError::Limit(format!("{} bytes is more than 1 GiB", program.len())));
    }
    Ok(())
}

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    if depth > tpusim_ir::MAX_NESTING {
        let limit = tpusim_ir::MAX_NESTING;
        return Err(ImportError::Limit(format!("it nests more than {limit} levels deep")));
    }
    Ok(())
}
