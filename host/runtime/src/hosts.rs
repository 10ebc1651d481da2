//! How hosts bring a slice up and get its programs, as TensorFlow's TPU runtime does it.
//!
//! Both are graphs of ops placed on named devices, which passes rewrite and the `Host` entities
//! execute in simulated time. Every client starts and stops this way.

mod assignment;
mod boot;
mod configure;
mod discovery;
mod execute;
mod graph;
mod replicate;
mod settings;
mod system;
mod topology_proto;

pub use assignment::{AssignmentOptions, DeviceAssignment, DeviceOrder};
pub use boot::{Boot, Cluster, retry_until};
pub use configure::{rewrite_configure, rewrite_shutdown};
pub use discovery::{host_system_devices, system_device, tpu_devices};
pub use execute::{Execution, Span};
pub use graph::{Configuration, Graph, HostOp, Node, NodeId, Output};
pub use replicate::replicate_compile;
pub use settings::HostSettings;
pub use topology_proto::{Coordinates, TopologyProto};
