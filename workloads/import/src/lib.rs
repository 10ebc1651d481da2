//! Readers for the program formats that JAX and XLA write. Each returns a verified [`Module`], and
//! answers any input with a module or an error, never a panic.

mod error;
mod groups;
pub mod hlo;
mod mlir;
mod mosaic;
mod stablehlo;

pub use error::{ImportError, MAX_PROGRAM_BYTES};
use tpusim_ir::Module;

/// Reads a program file: HLO text, or StableHLO in any form that [`read_stablehlo`] takes.
pub fn read_program(bytes: &[u8]) -> Result<Module, ImportError> {
    match str::from_utf8(bytes) {
        Ok(text) if hlo::HloModule::recognizes(text) => hlo::HloModule::parse(text)?.lower(),
        _ => read_stablehlo(bytes),
    }
}

/// Reads StableHLO with Shardy's annotations: the bytecode that JAX sends to a PJRT plugin, the
/// file that `jax.export` serializes, or the text of `lowered.as_text()` and of JAX's dumps.
pub fn read_stablehlo(bytes: &[u8]) -> Result<Module, ImportError> {
    error::check_size(bytes)?;
    let document = match str::from_utf8(bytes) {
        Ok(text) => mlir::read_text(text)?,
        // The magic number is not UTF-8, so bytecode is never taken for text.
        Err(_) => mlir::read_bytecode(exported_bytecode(bytes).unwrap_or(bytes))?,
    };
    stablehlo::lower(&document)
}

/// `jax.export` writes a flatbuffer, in which the bytecode is a vector: its length, then its bytes.
fn exported_bytecode(file: &[u8]) -> Option<&[u8]> {
    let start = file.windows(mlir::MAGIC.len()).position(|bytes| bytes == mlir::MAGIC)?;
    let length = u32::from_le_bytes(*file[..start].last_chunk()?);
    file[start..].get(..length as usize)
}

/// The StableHLO version to ask JAX for. Every op that JAX emits can be written in it.
pub const STABLEHLO_VERSION: [i64; 3] = [1, 13, 7];
