//! A safe client for emulated TPU devices: the layer under the PJRT plugin, and a test double for
//! Rust projects that drive TPUs.
//!
//! A [`Client`] owns one machine. Programs compute real values with TPU numerics, buffers take
//! padded HBM, faults fail launches, and every launch adds its predicted time to a run record.
//!
//! ```
//! use tpusim_runtime::{Client, ClientOptions, Code, CompileOptions, DeviceId};
//!
//! let client = Client::new(ClientOptions::new("v5e-8".parse()?))?;
//! let double = client.compile(
//!     b"func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
//!         %y = stablehlo.add %x, %x : tensor<2xf32>
//!         return %y : tensor<2xf32>
//!     }",
//!     &CompileOptions::default(),
//! )?;
//!
//! let x = client.buffer(&[1.0f32, 2.5], &[2], DeviceId(0))?;
//! let outputs = double.run(&[vec![&x]])?;
//! assert_eq!(outputs[0][0].to_vec::<f32>()?, [2.0, 5.0]);
//! assert_eq!(client.memory_stats(DeviceId(0))?.in_use.0, 2 * 512);
//! assert!(client.record()?.programs[0].seconds > 0.0);
//!
//! client.inject("kind=chip_down,chip=0".parse()?)?;
//! assert_eq!(double.run(&[vec![&x]]).unwrap_err().code, Code::FailedPrecondition);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod buffer;
mod client;
mod compiler_flags;
pub mod control;
mod device_thread;
mod engine;
mod error;
mod event;
mod executable;
mod hbm;
mod host_array;
pub mod hosts;
mod incidents;
pub mod launcher;
pub mod libtpu;
mod options;
mod profile;
mod program;
mod tally;
mod task;
mod topology;
mod trace;
pub mod xla;

pub use buffer::{Buffer, Place};
pub use client::Client;
pub use error::{Code, Error, Result};
pub use event::Event;
pub use executable::{Executable, Launch, LaunchOptions};
pub use hbm::MemoryStats;
pub use host_array::{Element, HostArray, copy_to_host};
pub use options::{ClientOptions, Settings};
pub use profile::Profile;
pub use program::{CompileOptions, Program};
pub use task::Task;
pub use topology::{PLATFORM, Topology};
pub use tpusim_compiler::{Compiled, Placed};
pub use tpusim_core::{Bytes, Device, DeviceId, Fault, Hardware, SimTime};
pub use tpusim_eval::{Host, Numerics, Shard};
pub use tpusim_import::STABLEHLO_VERSION;
pub use tpusim_ir::{DType, Layout, MemoryKind, TensorType};
pub use tpusim_reports::Record;
pub use trace::Trace;
