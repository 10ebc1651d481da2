//! Adds up the bytes that streams put on each link.

use rustc_hash::FxHashMap;
use tpusim_core::{ChipId, DeviceId, Footprint, LinkLoad};

use crate::Topology;
use crate::link::{DIE, LinkId};
use crate::network::Damage;
use crate::routing::Router;

/// The longest way that any of some streams takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reach {
    pub hops: u32,
    pub crosses_slices: bool,
}

impl Reach {
    pub fn max(self, other: Self) -> Self {
        let crosses_slices = self.crosses_slices || other.crosses_slices;
        Self { hops: self.hops.max(other.hops), crosses_slices }
    }
}

pub(crate) struct Loads<'a> {
    pub router: Router<'a>,
    bytes: FxHashMap<LinkId, f64>,
}

impl<'a> Loads<'a> {
    pub fn new(topology: &'a Topology, damage: &'a Damage) -> Self {
        Self { router: Router::new(topology, damage), bytes: FxHashMap::default() }
    }

    pub fn add(&mut self, link: LinkId, bytes: f64) {
        *self.bytes.entry(link).or_default() += bytes;
    }

    /// Sends `bytes` between two chips of one slice, and returns the hops.
    pub fn send_over_ici(&mut self, from: ChipId, to: ChipId, bytes: f64) -> u32 {
        let sums = &mut self.bytes;
        self.router.spread(from, to, |link, share| *sums.entry(link).or_default() += share * bytes)
    }

    /// Sends `bytes` from `chip` to other slices, or from them to it.
    pub fn send_over_dcn(&mut self, chip: ChipId, is_outward: bool, bytes: f64) {
        self.router.dcn_links(chip, is_outward).into_iter().for_each(|link| self.add(link, bytes));
    }

    /// Sends `bytes` between any two devices.
    pub fn send(&mut self, from: DeviceId, to: DeviceId, bytes: f64) -> Reach {
        let hardware = &self.router.topology.hardware;
        let (source, destination) = (hardware.chip_of(from), hardware.chip_of(to));
        let crosses_slices = hardware.slice_of(source) != hardware.slice_of(destination);
        let mut hops = 0;
        if crosses_slices {
            self.send_over_dcn(source, true, bytes);
            self.send_over_dcn(destination, false, bytes);
        } else if source != destination {
            hops = self.send_over_ici(source, destination, bytes);
        } else if from != to {
            self.add(LinkId::new(source, DIE, from < to), bytes);
            hops = 1;
        }
        Reach { hops, crosses_slices }
    }

    /// The loads, with ICI links at `ici_gain` times their bandwidth.
    pub fn finish(self, is_folded: bool, ici_gain: f64) -> Footprint {
        let (hardware, damage) = (&self.router.topology.hardware, self.router.damage);
        let is_kept = |link: LinkId| !is_folded || link.representative(hardware) == link;
        let kept = self.bytes.into_iter().filter(|&(link, bytes)| bytes > 0.0 && is_kept(link));
        let load = |(link, bytes): (LinkId, f64)| {
            let gain = if link.is_ici() { ici_gain } else { 1.0 };
            LinkLoad {
                link: link.0,
                bytes,
                seconds: bytes / (gain * damage.bandwidth(hardware, link)),
            }
        };
        let mut loads: Vec<_> = kept.map(load).collect();
        loads.sort_unstable_by_key(|load| load.link);
        Footprint { loads, is_folded }
    }
}
