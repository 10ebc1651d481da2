//! Units, the chip catalogue and the simulated TPU machine.

mod catalogue;
pub mod cost;
mod fault;
mod groups;
mod hardware;
mod machine;
mod plan;
mod queue;
mod suggest;
mod traffic;
pub mod units;

pub use catalogue::{ChipSpec, FigureError, Generation};
pub use cost::Work;
pub use fault::{Effect, Fault, FaultError, Onset, Part};
pub use groups::{Groups, Pairs, Placement, strided};
pub use hardware::{
    ChipId, Coords, Device, DeviceId, Hardware, HardwareError, HostId, MAX_CHIPS,
    MAX_DEVICES_PER_PROCESS, Processes, Shape, listed_slices,
};
pub use machine::{
    ActiveFault, Carrier, Chip, Core, Degraded, Host, Machine, Parts, Posted, RunError, Span,
    SpanKind, TagTime, Timing,
};
pub use plan::{Action, CollectiveKind, Count, Parameter, Plan, Slot, Step, Tag, Transfer};
pub use queue::EventQueue;
pub use suggest::{closest, suggest};
pub use traffic::{
    AxisUse, CHANNELS, Demand, Footprint, LinkLoad, LinkUse, NetworkUse, PlaneUse, Traffic,
};
pub use units::{Bandwidth, Bytes, SimTime, UnitError};
