//! TPU slice topologies, routing, flows and collectives.
//!
//! [`machine`] gives a simulated machine whose links are entities and whose transfers are timed
//! by the systems here.
//!
//! ```
//! use tpusim_core::{Bytes, CollectiveKind, Groups, Placement, Plan, Step, Tag, Transfer};
//!
//! let mut machine = tpusim_interconnect::machine(&"v5p:4x4x4".parse()?);
//! let (kind, groups) = (CollectiveKind::AllReduce, Groups::along(&[64], &[0]));
//! let transfer = Transfer::Collective { kind, bytes: Bytes(1 << 30), groups };
//! let plan = Plan { steps: Step::blocking(Tag(0), transfer).into() };
//!
//! let healthy = machine.run(&plan, &Placement::first(64), &[])?;
//! machine.inject("kind=link_down,link=0-1".parse()?)?;
//! let detoured = machine.run(&plan, &Placement::first(64), &[])?;
//! assert!(detoured.total > healthy.total);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod collective;
mod flows;
mod link;
mod loads;
mod network;
mod routing;
mod topology;
mod usage;

pub use collective::ring_order;
pub use flows::{Flow, FlowError, FlowTimes, MAX_FLOWS, Routing, run_flows};
pub use link::{Link, Medium, check};
pub use topology::{Distances, Topology};
pub use usage::network_use;

use tpusim_core::{Carrier, Hardware, Machine};

/// A healthy, idle machine at time zero. It takes time in proportion to the number of chips, so
/// keep it for as long as the hardware stays the same.
pub fn machine(hardware: &Hardware) -> Machine {
    Machine::new(hardware, |world| {
        let network = network::Network::new(hardware);
        link::spawn(world, &network.topology);
        world.insert_resource(network);
        Carrier {
            carry: world.register_system(collective::carry),
            react: world.register_system(network::react),
            check,
        }
    })
}
