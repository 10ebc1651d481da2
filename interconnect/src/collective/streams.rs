//! Turns a collective over grids into streams between chips, and routes them.
//!
//! In the *folded* form only the lines through the origin are routed, since every parallel line of
//! a healthy slice carries the same. The other form routes every line; they agree when both apply.

use tpusim_core::{ChipId, Footprint};

use super::layout::{
    CORE, DIMENSIONS, Grid, Grids, ICI, Position, SLICE, chip_at, cycle, for_each_position,
};
use crate::Topology;
use crate::link::{DIE, LinkId};
use crate::loads::Loads;
use crate::network::Damage;
use crate::topology::hops;

/// The bytes that each device receives along each dimension.
pub(super) type Volumes = [f64; DIMENSIONS];

/// How the chips of a group exchange their volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exchange {
    /// Along each axis, a ring in both directions. Where the axis does not wrap, the stream that
    /// closes the ring runs back along the line, which halves the rate, as it does on a real line.
    RingPerAxis,
    /// One ring through them all, in one direction. A chip's second device goes the other way.
    OneRing,
    /// Every member sends an equal part to every other.
    Direct,
}

/// The longest chain of dependent messages in one pass over the ICI and die links.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Chain {
    pub steps: u32,
    pub hops: u32,
}

struct Streams<'a> {
    loads: Loads<'a>,
    topology: &'a Topology,
    is_folded: bool,
    /// For each dimension; a single ring counts under the first ICI dimension.
    chains: [Chain; DIMENSIONS],
}

pub(super) fn route(
    topology: &Topology,
    damage: &Damage,
    grids: &Grids,
    exchange: Exchange,
    volumes: Volumes,
) -> (Footprint, Chain) {
    let hardware = &topology.hardware;
    // Shortest routes on a twisted torus leave their lines, but every chip of it sees the same.
    let fills_twisted_slice =
        exchange == Exchange::Direct && grids.chips() == hardware.chips_per_slice();
    let is_folded = grids.is_symmetric
        && damage.is_none()
        && exchange != Exchange::OneRing
        && (!hardware.is_twisted() || fills_twisted_slice);
    let chains = [Chain::default(); DIMENSIONS];
    let mut streams = Streams { loads: Loads::new(topology, damage), topology, is_folded, chains };
    for grid in grids.iter() {
        streams.send(grid, exchange, volumes);
    }
    let is_one_way = exchange == Exchange::OneRing && hardware.chip().devices_per_chip == 1;
    let gain = if is_one_way { hardware.chip().one_way_gain } else { 1.0 };
    let chain = Chain {
        steps: streams.chains.iter().map(|chain| chain.steps).sum(),
        hops: streams.chains.iter().map(|chain| chain.hops).sum(),
    };
    (streams.loads.finish(is_folded, gain), chain)
}

impl Streams<'_> {
    fn send(&mut self, grid: Grid, exchange: Exchange, volumes: Volumes) {
        let is_used = |dimension: &usize| grid[*dimension].len() > 1 && volumes[*dimension] > 0.0;
        if is_used(&CORE) {
            self.between_dies(grid, volumes[CORE]);
        }
        if is_used(&SLICE) {
            self.between_slices(grid, volumes[SLICE]);
        }
        let mut axes = ICI.into_iter().filter(is_used).peekable();
        let Some(&first) = axes.peek() else { return };
        match exchange {
            Exchange::RingPerAxis => axes.for_each(|d| self.rings_along(grid, d, volumes[d])),
            Exchange::OneRing => self.one_ring(grid, axes.map(|d| volumes[d]).sum()),
            Exchange::Direct if self.topology.hardware.is_twisted() => {
                // Each dimension's volume is the operand less the part that stays.
                let members = grid[first].len() as f64;
                self.direct_on_twisted(grid, volumes[first] * members / (members - 1.0));
            }
            Exchange::Direct => axes.for_each(|d| self.direct_along(grid, d, volumes[d])),
        }
    }

    /// The part of `grid` that has to be routed: when folded, what lies below `limits`.
    fn within<'g>(&self, grid: Grid<'g>, limits: [u32; 4]) -> Grid<'g> {
        std::array::from_fn(|dimension| match dimension {
            _ if !self.is_folded || dimension == CORE => grid[dimension],
            _ => {
                &grid[dimension][..grid[dimension].partition_point(|&v| v < limits[dimension - 1])]
            }
        })
    }

    /// Visits the members of each line of `grid` along `dimension`.
    fn for_each_line(
        &mut self,
        grid: Grid,
        dimension: usize,
        mut visit: impl FnMut(&mut Self, &[ChipId]),
    ) {
        let mut starts = self.within(grid, [1; 4]);
        starts[dimension] = &grid[dimension][..1];
        let mut line = Vec::new();
        for_each_position(starts, |mut position: Position| {
            line.clear();
            for &value in grid[dimension] {
                position[dimension] = value;
                line.push(chip_at(self.topology, position));
            }
            visit(self, &line);
        });
    }

    fn lengthen(&mut self, dimension: usize, steps: u32, hops: u32) {
        let chain = &mut self.chains[dimension];
        *chain = Chain { steps: chain.steps.max(steps), hops: chain.hops.max(hops) };
    }

    fn between_dies(&mut self, grid: Grid, volume: f64) {
        for_each_position(self.within(grid, [1; 4]), |position| {
            let chip = chip_at(self.topology, position);
            self.loads.add(LinkId::new(chip, DIE, position[CORE] == 0), volume);
        });
        self.lengthen(CORE, 1, 1);
    }

    fn between_slices(&mut self, grid: Grid, volume: f64) {
        let [x, y, z] = self.topology.hardware.host_block().0;
        for_each_position(self.within(grid, [x, y, z, 1]), |position| {
            for is_outward in [true, false] {
                self.loads.send_over_dcn(chip_at(self.topology, position), is_outward, volume);
            }
        });
    }

    fn rings_along(&mut self, grid: Grid, dimension: usize, volume: f64) {
        let (topology, axis) = (self.topology, dimension - 1);
        let fills = |axis: usize| grid[ICI[axis]].len() as u32 == topology.extents[axis];
        // A twisted wrap link leads to another line. It serves if that line is in the group too.
        let closes_by_twist = topology.is_twisted_along(axis)
            && (0..3)
                .all(|other| fills(other) || (other != axis && topology.is_twisted_along(other)));
        self.for_each_line(grid, dimension, |streams, line| {
            let (count, last) = (line.len() as u32, line[line.len() - 1]);
            let twisted_end = topology.neighbour(last, axis, true).filter(|_| closes_by_twist);
            let next = line[1..].iter().copied().chain([twisted_end.unwrap_or(line[0])]);
            let (mut around, mut closing) = (0, 0);
            for (&from, to) in line.iter().zip(next) {
                streams.loads.send_over_ici(to, from, volume / 2.0);
                closing = streams.loads.send_over_ici(from, to, volume / 2.0);
                around += closing;
            }
            let is_line = 2 * closing >= around;
            streams.lengthen(dimension, if is_line { count - 1 } else { count / 2 }, around / 2);
        });
    }

    fn one_ring(&mut self, grid: Grid, volume: f64) {
        let cycle = cycle(grid);
        let steps = cycle.len() as u32 - 1;
        for (&core, &slice) in
            grid[CORE].iter().flat_map(|c| grid[SLICE].iter().map(move |s| (c, s)))
        {
            let chip = |index: usize| self.topology.chip_at(slice, cycle[index % cycle.len()]);
            let edges = (0..cycle.len()).map(|index| (chip(index), chip(index + 1)));
            let edges = edges.map(|(a, b)| if core == 0 { (a, b) } else { (b, a) });
            let around: u32 =
                edges.map(|(from, to)| self.loads.send_over_ici(from, to, volume)).sum();
            self.lengthen(ICI[0], steps, around - around / (steps + 1));
        }
    }

    /// Routes that take one axis at a time load each line as an all-to-all within it would.
    fn direct_along(&mut self, grid: Grid, dimension: usize, volume: f64) {
        self.for_each_line(grid, dimension, |streams, line| {
            streams.direct_among(line, dimension, volume / (line.len() - 1) as f64);
        });
    }

    fn direct_among(&mut self, chips: &[ChipId], dimension: usize, part: f64) {
        for (&from, &to) in chips.iter().flat_map(|from| chips.iter().map(move |to| (from, to))) {
            let hops = self.loads.send_over_ici(from, to, part);
            self.lengthen(dimension, 0, hops);
        }
    }

    fn direct_on_twisted(&mut self, grid: Grid, operand: f64) {
        let part = operand / ICI.iter().map(|&d| grid[d].len()).product::<usize>() as f64;
        if self.is_folded {
            let devices = self.within(grid, [1; 4])[SLICE].len() * grid[CORE].len();
            return self.direct_from_one_chip(part * devices as f64);
        }
        for slice in grid[SLICE].chunks(1) {
            let mut chips = Vec::new();
            let plane = [&grid[CORE][..1], grid[1], grid[2], grid[3], slice];
            for_each_position(plane, |position| chips.push(chip_at(self.topology, position)));
            self.direct_among(&chips, ICI[0], part * grid[CORE].len() as f64);
        }
    }

    /// When every chip sends alike, a link carries what one chip sends along links of its kind.
    fn direct_from_one_chip(&mut self, part: f64) {
        let (topology, shape) = (self.topology, self.topology.hardware.shape());
        let mut carried = [[0.0; 2]; 3];
        for to in 0..shape.len() {
            let offsets = topology.offsets([0; 3], shape.coords(to));
            self.lengthen(ICI[0], 0, hops(offsets[0]));
            for (axis, along) in offsets.iter().flat_map(|offset| offset.iter().enumerate()) {
                let bytes = part * f64::from(along.abs()) / offsets.len() as f64;
                carried[axis][usize::from(*along > 0)] += bytes;
            }
        }
        for (axis, carried) in carried.iter().enumerate() {
            for (value, is_up) in (0..shape.0[axis]).flat_map(|v| [(v, false), (v, true)]) {
                let coords = std::array::from_fn(|other| if other == axis { value } else { 0 });
                let link = LinkId::new(topology.chip_at(0, coords), axis, is_up);
                self.loads.add(link, carried[usize::from(is_up)]);
            }
        }
    }
}
