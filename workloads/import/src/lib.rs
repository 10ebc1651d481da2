//! Readers for the program formats that JAX and XLA write. Each returns a verified [`Module`], and
//! answers any input with a module or an error, never a panic.

mod error;
mod mlir;
mod stablehlo;

pub use error::{ImportError, MAX_PROGRAM_BYTES};
use tpusim_ir::Module;

/// Reads MLIR bytecode in the VHLO and Shardy dialects, as JAX sends it to a PJRT plugin.
pub fn read_bytecode(bytes: &[u8]) -> Result<Module, ImportError> {
    error::check_size(bytes)?;
    stablehlo::lower(&mlir::read_bytecode(bytes)?)
}

/// The StableHLO version to ask JAX for. Every op that JAX emits can be written in it.
pub const STABLEHLO_VERSION: [i64; 3] = [1, 13, 7];
