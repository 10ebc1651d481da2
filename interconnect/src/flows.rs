//! Point-to-point flows that share links by exact max-min fairness.

#[cfg(test)]
mod oracle;
mod solver;

use std::sync::Arc;

use tpusim_core::{Bytes, ChipId, Footprint, LinkLoad, Machine, Part, SimTime, Traffic};

use self::solver::Problem;
use crate::link::{LinkId, PORTS};
use crate::network::Network;
use crate::routing::{AxisOrder, Leg, Router, XYZ};

/// The most flows in one run.
pub const MAX_FLOWS: usize = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub source: ChipId,
    pub destination: ChipId,
    pub bytes: Bytes,
}

/// How a flow picks its one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Routing {
    /// Along x, then y, then z, the shorter way round each; upwards when both ways are as long.
    #[default]
    DimensionOrder,
    /// Of the shortest paths that take the axes one at a time in any order, the one that earlier
    /// flows have loaded least.
    Balanced,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FlowTimes {
    /// When each flow ends, in the order given.
    pub finish_seconds: Vec<f64>,
    pub total: SimTime,
    pub traffic: Traffic,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FlowError {
    /// `flow` counts from 0.
    #[error("{problem}")]
    Endpoint { flow: usize, problem: String },
    #[error("{0}")]
    SliceCut(String),
}

/// Starts every flow now, on the links as they are now, and moves the clock to the last one's end.
/// A flow waits one latency for each hop, and then sends at its fair share of its links.
pub fn run_flows(
    machine: &mut Machine,
    flows: &[Flow],
    routing: Routing,
) -> Result<FlowTimes, FlowError> {
    let network = machine.world_mut().resource::<Network>();
    check_ends(network, flows)?;
    let mut paths = Paths::new(network);
    for (index, flow) in flows.iter().enumerate() {
        paths.add(flow, routing, index);
    }
    let finish_seconds = solver::solve(&paths.problem);
    let total = SimTime::from_seconds(finish_seconds.iter().copied().fold(0.0, f64::max));
    let traffic = Traffic::of(Arc::new(Footprint { loads: paths.loads, is_folded: false }), 1.0);
    machine.idle(total);
    Ok(FlowTimes { finish_seconds, total, traffic })
}

fn check_ends(network: &Network, flows: &[Flow]) -> Result<(), FlowError> {
    let hardware = &network.topology.hardware;
    for (index, flow) in flows.iter().enumerate() {
        for chip in [flow.source, flow.destination] {
            let problem = match crate::check(hardware, Part::Chip(chip)) {
                Err(error) => error.to_string(),
                Ok(()) if network.damage.is_dead(chip) => format!("chip {chip} is down"),
                Ok(()) => continue,
            };
            return Err(FlowError::Endpoint { flow: index, problem });
        }
    }
    network.damage.cut.clone().map_or(Ok(()), |cut| Err(FlowError::SliceCut(cut)))
}

/// The flows' paths so far. The solver sees only the links in use, numbered as they are met.
struct Paths<'a> {
    router: Router<'a>,
    problem: Problem,
    /// For each link id, one more than its number; 0 while it is unused.
    numbers: Vec<u32>,
    loads: Vec<LinkLoad>,
    path: Vec<LinkId>,
}

impl<'a> Paths<'a> {
    fn new(network: &'a Network) -> Self {
        Self {
            router: Router::new(&network.topology, &network.damage),
            problem: Problem::default(),
            numbers: vec![0; (network.topology.hardware.chip_count() * PORTS) as usize],
            loads: Vec::new(),
            path: Vec::new(),
        }
    }

    fn add(&mut self, flow: &Flow, routing: Routing, index: usize) {
        let hardware = &self.router.topology.hardware;
        self.path.clear();
        let latency = if hardware.slice_of(flow.source) == hardware.slice_of(flow.destination) {
            self.choose_path(flow, routing, index);
            hardware.chip().hop_latency * self.path.len() as u64
        } else {
            self.path.extend(self.router.dcn_links(flow.source, true));
            self.path.extend(self.router.dcn_links(flow.destination, false));
            hardware.chip().dcn_latency
        };
        let bytes = flow.bytes.0 as f64;
        for &link in &self.path {
            let number = &mut self.numbers[link.0 as usize];
            if *number == 0 {
                self.problem.capacities.push(self.router.damage.bandwidth(hardware, link));
                self.loads.push(LinkLoad { link: link.0, bytes: 0.0, seconds: 0.0 });
                *number = self.loads.len() as u32;
            }
            let load = &mut self.loads[*number as usize - 1];
            load.bytes += bytes;
            load.seconds = load.bytes / self.problem.capacities[*number as usize - 1];
            self.problem.links.push(*number - 1);
        }
        self.problem.end_flow(latency.seconds(), bytes);
    }

    fn choose_path(&mut self, flow: &Flow, routing: Routing, index: usize) {
        const ORDERS: [AxisOrder; 6] = [XYZ, [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let (topology, hardware) = (self.router.topology, &self.router.topology.hardware);
        let [from, to] = [flow.source, flow.destination].map(|chip| hardware.coords_of(chip));
        let offsets = topology.offsets(from, to);
        let mut trace = |offset, order, path: &mut Vec<LinkId>| {
            path.clear();
            self.router.walk(flow.source, offset, order, |leg| match leg {
                Leg::Hop(link) => path.push(link),
                Leg::Detours(detours) => path.extend(&detours[index % detours.len()]),
            });
        };
        let mut best = (offsets[0], XYZ);
        if routing == Routing::Balanced {
            let busy = |link: &LinkId| match self.numbers[link.0 as usize] {
                0 => 0.0,
                number => self.loads[number as usize - 1].seconds,
            };
            let mut least = (f64::INFINITY, f64::INFINITY);
            for candidate in offsets.iter().flat_map(|&offset| ORDERS.map(|order| (offset, order)))
            {
                trace(candidate.0, candidate.1, &mut self.path);
                let loads = self.path.iter().map(busy);
                let load = loads.fold((0.0, 0.0), |(most, sum), load| (load.max(most), sum + load));
                if load < least {
                    (least, best) = (load, candidate);
                }
            }
        }
        trace(best.0, best.1, &mut self.path);
    }
}
