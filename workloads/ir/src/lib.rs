//! The program representation that every workload becomes.
//!
//! A [`Module`] is StableHLO with two simplifications that spare every consumer a case: calls are
//! inlined and tuples are flattened before a module is built. Ops keep the names and attributes
//! that the StableHLO specification gives them; shardings keep Shardy's.
//!
//! ```
//! use tpusim_ir::{BinaryOp, Builder, DType, TensorType};
//!
//! let mut builder = Builder::new("double");
//! let x = builder.parameter(TensorType::new(DType::F32, &[4]));
//! let sum = builder.binary(BinaryOp::Add, x, x);
//! let module = builder.finish(&[sum]);
//! module.verify().unwrap();
//! assert!(module.to_string().contains("v1: f32[4] = add(v0, v0)"));
//! ```

mod asynchronous;
mod attribute;
mod builder;
mod device_name;
mod kernel;
mod layout;
mod literal;
mod module;
pub mod mosaic;
mod op;
mod print;
mod rule;
mod shape;
mod sharding;
mod types;
mod verify;
pub mod xla;
mod xla_sharding;

pub use attribute::{Attribute, Dictionary};
pub use builder::Builder;
pub use cranelift_entity::{EntityRef, SecondaryMap};
pub use device_name::{DeviceName, MalformedDeviceName};
pub use kernel::{Kernel, KernelAxis, KernelLoop, KernelMatmul, KernelStyle};
pub use layout::{Layout, Tile};
pub use literal::Literal;
pub use module::{
    Location, LocationId, MemoryKind, Module, Op, OpId, Port, Region, RegionId, Value,
};
pub use op::*;
pub use rule::{Factor, FactorKind, Link, Rule};
pub use sharding::{AxisRef, DimensionSharding, Mesh, MeshAxis, Sharding};
pub use types::{DType, Dims, TensorType};
pub use verify::{MAX_NESTING, VerifyError};
pub use xla_sharding::{DeviceOrder, Subgroup, Tiling, XlaSharding, primes};
