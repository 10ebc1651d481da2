//! The system that completes the transfers which cores post.
//!
//! Routing depends on who talks to whom and not on how much, so each pattern is routed once and
//! kept until a link changes; a transfer of any size then costs a few multiplications.

mod cache;
mod cost;
mod layout;
mod pattern;
mod split;
mod streams;

use bevy_ecs::prelude::{In, ResMut};
use tpusim_core::{
    CHANNELS, CollectiveKind, Coords, Demand, DeviceId, Groups, Pairs, Placement, Posted, RunError,
    Shape, SimTime, Traffic, Transfer,
};

use self::cache::Cache;
use self::layout::{Leaders, Position, device_at};
use self::pattern::{Pattern, Rings, Site};
use self::streams::Chain;
use crate::Topology;
use crate::link::{LinkId, PCIE};
use crate::loads::Loads;
use crate::network::{Damage, Network};

/// The patterns routed since the links last changed.
#[derive(Default)]
pub(crate) struct Patterns {
    /// Empty until a collective needs it.
    positions: Vec<Position>,
    rings: Cache<Groups, Leaders, Rings>,
    all_to_alls: Cache<Groups, Leaders, Pattern>,
    /// The devices of each pair are packed into one number, which sorts quickly.
    permutes: Cache<Pairs, Vec<u64>, Pattern>,
    /// By whether the data goes to the host.
    host_transfers: Cache<bool, (bool, Placement), Pattern>,
}

pub(crate) fn carry(
    In((transfer, placement)): In<Posted>,
    network: ResMut<Network>,
) -> Result<Demand, RunError> {
    let Network { topology, damage, patterns } = network.into_inner();
    let (hardware, bytes) = (&topology.hardware, transfer.bytes().0 as f64);
    let (chip, placement) = (hardware.chip(), &placement);
    let is_local = matches!(transfer, Transfer::ToHost(_) | Transfer::FromHost(_));
    if let Some(cut) = damage.cut.as_ref().filter(|_| !is_local) {
        return Err(RunError::SliceCut(cut.clone()));
    }
    if patterns.positions.is_empty() {
        patterns.positions = layout::positions(hardware);
    }
    let site = |members, groups: &Groups| Site {
        topology,
        damage,
        positions: &patterns.positions,
        members,
        size: groups.size(),
    };
    Ok(match &transfer {
        Transfer::Collective { groups, .. } | Transfer::RaggedAllToAll { groups, .. }
            if groups.size() == 1 =>
        {
            nothing()
        }
        Transfer::Collective { kind: CollectiveKind::AllToAll, groups, .. } => {
            let place = || Leaders::new(hardware, groups, placement);
            let pattern = patterns.all_to_alls.get((groups, placement), place, |leaders| {
                let site = site(leaders.members(), groups);
                site.all_to_all(site.grids().as_ref())
            })?;
            cost::all_to_all(chip, pattern, groups.size().into(), bytes, bytes).into_demand()
        }
        Transfer::Collective { kind, groups, .. } => {
            let place = || Leaders::new(hardware, groups, placement);
            let rings = patterns.rings.get((groups, placement), place, |leaders| {
                let site = site(leaders.members(), groups);
                site.rings(site.grids().as_ref())
            })?;
            cost::over_rings(chip, rings, *kind, groups.size().into(), bytes).into_demand()
        }
        Transfer::RaggedAllToAll { sends, groups } => {
            let (size, sizes) = (groups.size(), sends.len());
            if sizes != (size as usize).pow(2) {
                let problem = format!("a ragged all-to-all among {size} devices has {sizes} sizes");
                return Err(RunError::Invalid(problem));
            }
            let members = layout::members(hardware, groups, placement)?;
            let pattern = site(members, groups).uneven(&|pair| sends[pair].0 as f64);
            cost::all_to_all(chip, &pattern, size.into(), bytes, 1.0).into_demand()
        }
        Transfer::Permute { pairs, .. } => {
            let place = || place_pairs(pairs, placement);
            let pattern = patterns.permutes.get((pairs, placement), place, |pairs| {
                let stream =
                    |&pair: &u64| (DeviceId((pair >> 32) as u32), DeviceId(pair as u32), 1.0);
                Pattern::of_streams(topology, damage, &mut pairs.iter().map(stream))
            })?;
            cost::permute(chip, pattern, bytes).into_demand()
        }
        Transfer::ToHost(_) | Transfer::FromHost(_) => {
            let is_outward = matches!(transfer, Transfer::ToHost(_));
            let place = || Ok((is_outward, placement.clone()));
            let route = |_: &_| route_over_pcie(topology, damage, is_outward, placement);
            let pattern = patterns.host_transfers.get((&is_outward, placement), place, route)?;
            cost::host_transfer(chip, pattern, bytes).into_demand()
        }
    })
}

/// The positions of a block of chips, in an order in which each is next to the one before and,
/// unless the block is a line, the last is next to the first.
pub fn ring_order(block: Shape) -> Vec<Coords> {
    let [x, y, z] = block.0.map(|extent| (0..extent).collect::<Vec<_>>());
    layout::cycle([&[0], &x, &y, &z, &[0]])
}

fn nothing() -> Demand {
    let (zero, traffic) = (SimTime::ZERO, Traffic::default());
    Demand { latency: zero, streaming: zero, shares: [0.0; CHANNELS], traffic }
}

fn place_pairs(pairs: &Pairs, placement: &Placement) -> Result<Vec<u64>, RunError> {
    let mut placed = Vec::with_capacity(pairs.as_slice().len());
    for &(from, to) in pairs.as_slice() {
        let (from, to) = (device_at(placement, from)?, device_at(placement, to)?);
        placed.push(u64::from(from.0) << 32 | u64::from(to.0));
    }
    placed.sort_unstable();
    Ok(placed)
}

fn route_over_pcie(
    topology: &Topology,
    damage: &Damage,
    is_outward: bool,
    placement: &Placement,
) -> Pattern {
    let (hardware, mut loads) = (&topology.hardware, Loads::new(topology, damage));
    for &device in placement.devices() {
        loads.add(LinkId::new(hardware.chip_of(device), PCIE, is_outward), 1.0);
    }
    Pattern::new(hardware, (loads.finish(false, 1.0), Chain::default()))
}

#[cfg(test)]
mod tests;
