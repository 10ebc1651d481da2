//! A way to move data among some devices, routed once and then scaled to any size of message.

use std::sync::Arc;

use tpusim_core::{CHANNELS, DeviceId, Footprint, Hardware};

use super::layout::{CORE, DIMENSIONS, Grids, ICI, Position, SLICE, snake_key};
use super::split::split;
use super::streams::{Chain, Exchange, Volumes, route};
use crate::Topology;
use crate::link::{DIE, LinkId, PCIE};
use crate::loads::{Loads, Reach};
use crate::network::Damage;

/// The most chips that run as one ring when no axis of theirs wraps: the largest such group that
/// has been measured, and the largest 3D slice without wraparound.
const MAX_CHIPS_IN_ONE_RING: u32 = 32;

/// Times are for each byte of the pattern's unit.
pub(super) struct Pattern {
    pub footprint: Arc<Footprint>,
    /// How long the busiest link of each channel is busy.
    pub channel_seconds: [f64; CHANNELS],
    /// The same for the busiest ICI or die link.
    pub local_seconds: f64,
    /// The same for the busiest PCIe or DCN link.
    pub host_seconds: f64,
    pub chain: Chain,
    pub crosses_slices: bool,
    pub stays_on_chip: bool,
}

/// The ways to gather or reduce within some groups.
pub(super) struct Rings {
    /// For long messages; the unit is a shard.
    pub bulk: Pattern,
    /// Groups without wraparound send short messages round one ring; the unit is a shard.
    pub short: Option<Pattern>,
    /// The groups are 2x2 chips, which gather and scatter round that ring at any length.
    pub is_square: bool,
    /// An all-reduce in one pass, in which each step carries the whole operand, the unit.
    pub whole: Pattern,
}

/// Groups of devices in a network.
pub(super) struct Site<'a> {
    pub topology: &'a Topology,
    pub damage: &'a Damage,
    pub positions: &'a [Position],
    pub members: Vec<DeviceId>,
    pub size: u32,
}

impl Pattern {
    pub fn new(hardware: &Hardware, (footprint, chain): (Footprint, Chain)) -> Self {
        let mut channel_seconds = [0.0; CHANNELS];
        let mut kind_seconds = [0f64; 6];
        for load in &footprint.loads {
            let link = LinkId(load.link);
            kind_seconds[link.kind()] = kind_seconds[link.kind()].max(load.seconds);
            for channel in link.channels(hardware, footprint.is_folded) {
                channel_seconds[channel] = load.seconds.max(channel_seconds[channel]);
            }
        }
        let longest = |kinds: &[f64]| kinds.iter().copied().fold(0.0, f64::max);
        Self {
            footprint: Arc::new(footprint),
            channel_seconds,
            local_seconds: longest(&kind_seconds[..PCIE]),
            host_seconds: longest(&kind_seconds[PCIE..]),
            chain,
            crosses_slices: kind_seconds[crate::link::DCN] > 0.0,
            stays_on_chip: longest(&kind_seconds[..DIE]) + kind_seconds[PCIE] == 0.0,
        }
    }

    /// The pattern of independent streams: (from, to, bytes).
    pub fn of_streams(
        topology: &Topology,
        damage: &Damage,
        streams: &mut dyn Iterator<Item = (DeviceId, DeviceId, f64)>,
    ) -> Self {
        let mut loads = Loads::new(topology, damage);
        let reaches = streams.map(|(from, to, bytes)| loads.send(from, to, bytes));
        let chain = Chain { steps: 0, hops: reaches.fold(Reach::default(), Reach::max).hops };
        Self::new(&topology.hardware, (loads.finish(false, 1.0), chain))
    }
}

impl Site<'_> {
    pub fn grids(&self) -> Option<Grids> {
        Grids::find(&self.topology.hardware, self.positions, &self.members, self.size)
    }

    pub fn rings(&self, grids: Option<&Grids>) -> Rings {
        let Some(grids) = grids else {
            let [bulk, whole] = [(); 2].map(|()| self.irregular_ring());
            return Rings { bulk, short: None, is_square: false, whole };
        };
        let spanned = || (0..3).filter(|&axis| grids.extents[ICI[axis]] > 1);
        let is_small_mesh = spanned().count() > 1
            && grids.chips() <= MAX_CHIPS_IN_ONE_RING
            && !spanned().any(|axis| self.topology.wraps(axis));
        let shards = split(grids.extents, self.rates(grids));
        let mut operands = grids.extents.map(|extent| f64::from(extent - 1));
        let whole = if is_small_mesh {
            let steps = f64::from(grids.chips() - 1) / spanned().count() as f64;
            spanned().for_each(|axis| operands[ICI[axis]] = steps);
            self.over(grids, Exchange::OneRing, operands)
        } else {
            self.over(grids, Exchange::RingPerAxis, operands)
        };
        Rings {
            bulk: self.over(grids, Exchange::RingPerAxis, shards),
            short: is_small_mesh.then(|| self.over(grids, Exchange::OneRing, shards)),
            is_square: grids.chips() == 4,
            whole,
        }
    }

    /// An even all-to-all; the unit is the operand.
    pub fn all_to_all(&self, grids: Option<&Grids>) -> Pattern {
        let Some(grids) = grids else { return self.uneven(&|_| 1.0 / f64::from(self.size)) };
        self.over(
            grids,
            Exchange::Direct,
            grids.extents.map(|extent| 1.0 - 1.0 / f64::from(extent)),
        )
    }

    /// An all-to-all in which member `i` sends `bytes(i * size + j)` to member `j`.
    pub fn uneven(&self, bytes: &dyn Fn(usize) -> f64) -> Pattern {
        let size = self.size as usize;
        let mut streams = self.members.chunks(size).flat_map(|group| {
            let stream = move |pair: usize| (group[pair / size], group[pair % size], bytes(pair));
            (0..size * size).map(stream).filter(|stream| stream.2 > 0.0)
        });
        Pattern::of_streams(self.topology, self.damage, &mut streams)
    }

    fn over(&self, grids: &Grids, exchange: Exchange, volumes: Volumes) -> Pattern {
        let routed = route(self.topology, self.damage, grids, exchange, volumes);
        Pattern::new(&self.topology.hardware, routed)
    }

    /// How fast each dimension's rings run on healthy links, given the rings that they share them
    /// with. A compiled program keeps its split when a link fails.
    fn rates(&self, grids: &Grids) -> [f64; DIMENSIONS] {
        let mut volumes = [1.0; DIMENSIONS];
        volumes[SLICE] = 0.0;
        let healthy = Damage::default();
        let (footprint, _) = route(self.topology, &healthy, grids, Exchange::RingPerAxis, volumes);
        let mut rates = [self.topology.hardware.chip().link_bandwidth.0 * 2.0; DIMENSIONS];
        rates[CORE] = f64::INFINITY;
        for load in footprint.loads {
            let kind = LinkId(load.link).kind();
            let dimension = if kind == DIE { CORE } else { ICI[kind] };
            rates[dimension] = rates[dimension].min(1.0 / load.seconds);
        }
        rates
    }

    /// One ring in both directions through the members of groups that are not grids.
    fn irregular_ring(&self) -> Pattern {
        let mut loads = Loads::new(self.topology, self.damage);
        let (each_way, mut hops) = (f64::from(self.size - 1) / 2.0, 0);
        for group in self.members.chunks(self.size as usize) {
            let mut ring = group.to_vec();
            ring.sort_by_key(|device| snake_key(self.positions[device.0 as usize]));
            let mut around = 0;
            for (&from, &to) in ring.iter().zip(ring.iter().cycle().skip(1)) {
                loads.send(to, from, each_way);
                around += loads.send(from, to, each_way).hops;
            }
            hops = hops.max(around / 2);
        }
        let chain = Chain { steps: self.size / 2, hops };
        Pattern::new(&self.topology.hardware, (loads.finish(false, 1.0), chain))
    }
}
