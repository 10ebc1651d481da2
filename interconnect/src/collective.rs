//! The system that completes the transfers which cores post.
//!
//! Routing depends on who talks to whom and not on how much, so each pattern is routed once and
//! kept until a link changes; a transfer of any size then costs a few multiplications.

mod cost;
mod layout;
mod pattern;
mod split;
mod streams;

use std::collections::hash_map::Entry;
use std::hash::Hash;

use bevy_ecs::prelude::{In, ResMut};
use rustc_hash::FxHashMap;
use tpusim_core::{
    CHANNELS, CollectiveKind, Coords, Demand, Groups, Pairs, Placement, Posted, RunError, Shape,
    SimTime, Traffic, Transfer,
};

use self::layout::{Position, device_at};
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
    rings: Cache<Groups, Rings>,
    all_to_alls: Cache<Groups, Pattern>,
    permutes: Cache<Pairs, Pattern>,
    /// By whether the data goes to the host.
    host_transfers: Cache<bool, Pattern>,
}

type Cache<K, V> = FxHashMap<(K, Placement), V>;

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
    let site = |groups: &Groups| {
        let members = layout::members(hardware, groups, placement)?;
        Ok(Site { topology, damage, positions: &patterns.positions, members, size: groups.size() })
    };
    Ok(match &transfer {
        Transfer::Collective { groups, .. } | Transfer::RaggedAllToAll { groups, .. }
            if groups.size() == 1 =>
        {
            nothing()
        }
        Transfer::Collective { kind: CollectiveKind::AllToAll, groups, .. } => {
            let route = || site(groups).map(|site| site.all_to_all(site.grids().as_ref()));
            let pattern = cached(&mut patterns.all_to_alls, groups, placement, route)?;
            cost::all_to_all(chip, pattern, groups.size().into(), bytes, bytes).into_demand()
        }
        Transfer::Collective { kind, groups, .. } => {
            let route = || site(groups).map(|site| site.rings(site.grids().as_ref()));
            let rings = cached(&mut patterns.rings, groups, placement, route)?;
            cost::over_rings(chip, rings, *kind, groups.size().into(), bytes).into_demand()
        }
        Transfer::RaggedAllToAll { sends, groups } => {
            let (size, sizes) = (groups.size(), sends.len());
            if sizes != (size as usize).pow(2) {
                let problem = format!("a ragged all-to-all among {size} devices has {sizes} sizes");
                return Err(RunError::Invalid(problem));
            }
            let pattern = site(groups)?.uneven(&|pair| sends[pair].0 as f64);
            cost::all_to_all(chip, &pattern, size.into(), bytes, 1.0).into_demand()
        }
        Transfer::Permute { pairs, .. } => {
            let route = || route_permute(topology, damage, pairs, placement);
            let pattern = cached(&mut patterns.permutes, pairs, placement, route)?;
            cost::permute(chip, pattern, bytes).into_demand()
        }
        Transfer::ToHost(_) | Transfer::FromHost(_) => {
            let is_outward = matches!(transfer, Transfer::ToHost(_));
            let route = || Ok(route_over_pcie(topology, damage, is_outward, placement));
            let pattern = cached(&mut patterns.host_transfers, &is_outward, placement, route)?;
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

fn cached<'c, K: Clone + Eq + Hash, V>(
    cache: &'c mut Cache<K, V>,
    key: &K,
    placement: &Placement,
    make: impl FnOnce() -> Result<V, RunError>,
) -> Result<&'c V, RunError> {
    // A search tries placements without end, and each key holds one.
    const LIMIT: usize = 256;
    let key = (key.clone(), placement.clone());
    if cache.len() >= LIMIT && !cache.contains_key(&key) {
        cache.clear();
    }
    Ok(match cache.entry(key) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => place.insert(make()?),
    })
}

fn route_permute(
    topology: &Topology,
    damage: &Damage,
    pairs: &Pairs,
    placement: &Placement,
) -> Result<Pattern, RunError> {
    let stream = |&(from, to)| Ok((device_at(placement, from)?, device_at(placement, to)?, 1.0));
    let streams: Vec<_> = pairs.as_slice().iter().map(stream).collect::<Result<_, _>>()?;
    Ok(Pattern::of_streams(topology, damage, &mut streams.into_iter()))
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
