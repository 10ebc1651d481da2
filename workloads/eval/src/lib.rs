//! Computes a program's values, with a TPU's numerics, on the host's cores.
//!
//! The global program runs once, however many devices share it, and nothing is compiled to machine
//! code: [`Executable::prepare`] takes microseconds for a small program.
//!
//! ```
//! use std::sync::{Arc, atomic::AtomicBool};
//! use tpusim_eval::{Executable, NoHost, Options, Shard};
//! use tpusim_ir::{BinaryOp, Builder, DType, TensorType};
//!
//! let ty = TensorType::new(DType::U8, &[3]);
//! let mut builder = Builder::new("double");
//! let x = builder.parameter(ty.clone());
//! let sum = builder.binary(BinaryOp::Add, x, x);
//! let module = Arc::new(builder.finish(&[sum]));
//!
//! let executable = Executable::prepare(module, &[None], &[None], Options::default())?;
//! let argument = Shard::from_bytes(&ty, &[1, 2, 3])?;
//! let outcome = executable.run(vec![vec![argument]], &mut NoHost, &AtomicBool::new(false))?;
//! assert_eq!(outcome.results[0][0].to_bytes()?, [2, 4, 6]);
//! # Ok::<(), tpusim_eval::Error>(())
//! ```

mod cpu;
mod error;
mod executable;
mod fused;
mod linalg;
mod matmul;
mod mosaic;
mod ops;
mod options;
mod plan;
mod run;
mod shard;
mod tensor;
mod tiling;

pub use error::{Error, ErrorKind, Result};
pub use executable::{Executable, Outcome};
pub use options::{Numerics, Options};
pub use run::{Branches, Host, NoHost, Observed, Trips};
pub use shard::Shard;
