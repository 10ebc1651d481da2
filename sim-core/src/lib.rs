//! Units, the chip catalogue and the simulated TPU machine.

mod catalogue;
pub mod cost;
mod groups;
mod hardware;
mod plan;
mod suggest;
pub mod units;

pub use catalogue::{ChipSpec, FigureError, Generation};
pub use cost::Work;
pub use groups::{Groups, Pairs, Placement};
pub use hardware::{
    ChipId, Coords, Device, DeviceId, Hardware, HardwareError, HostId, MAX_CHIPS,
    MAX_DEVICES_PER_PROCESS, Processes, Shape, listed_slices,
};
pub use plan::{Action, CollectiveKind, Count, Parameter, Plan, Slot, Step, Tag, Transfer};
pub use suggest::{closest, suggest};
pub use units::{Bandwidth, Bytes, SimTime, UnitError};
