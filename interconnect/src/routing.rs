//! From two chips to the links between them.
//!
//! A route is a shortest path that finishes one axis before it starts the next. Where it meets a
//! dead link or chip it takes the shortest detours to the next working chip on its way.

use rustc_hash::FxHashMap;
use tpusim_core::{ChipId, HostId};

use crate::Topology;
use crate::link::{DCN, LinkId, PCIE};
use crate::network::Damage;
use crate::topology::Offset;

/// The order in which a route takes the axes.
pub(crate) type AxisOrder = [usize; 3];
pub(crate) const XYZ: AxisOrder = [0, 1, 2];

/// Traffic is spread over at most this many detours round one obstacle.
const MAX_DETOURS: usize = 16;

pub(crate) enum Leg<'a> {
    Hop(LinkId),
    /// Equally long paths; there is at least one.
    Detours(&'a [Vec<LinkId>]),
}

/// Finds routes between working chips, in a network that is not cut.
pub(crate) struct Router<'a> {
    pub topology: &'a Topology,
    pub damage: &'a Damage,
    detours: FxHashMap<(ChipId, ChipId), Vec<Vec<LinkId>>>,
}

impl<'a> Router<'a> {
    pub fn new(topology: &'a Topology, damage: &'a Damage) -> Self {
        Self { topology, damage, detours: FxHashMap::default() }
    }

    /// Visits the legs of the route that leaves `from` by `offset`.
    pub fn walk(
        &mut self,
        from: ChipId,
        offset: Offset,
        order: AxisOrder,
        mut visit: impl FnMut(Leg),
    ) {
        let (topology, damage) = (self.topology, self.damage);
        let slice = topology.hardware.slice_of(from);
        let (mut here, mut coords) = (from, topology.hardware.coords_of(from));
        let mut blocked_at = None;
        for axis in order {
            let is_up = offset[axis] > 0;
            for _ in 0..offset[axis].abs() {
                coords = topology.step(coords, axis, is_up).expect("offsets follow links");
                let (link, next) =
                    (LinkId::new(here, axis, is_up), topology.chip_at(slice, coords));
                if damage.is_none() || !damage.is_down(link) {
                    visit(Leg::Hop(link));
                } else if damage.is_dead(next) {
                    blocked_at.get_or_insert(here);
                } else {
                    let start = blocked_at.take().unwrap_or(here);
                    let search = || shortest_paths(topology, damage, start, next);
                    visit(Leg::Detours(self.detours.entry((start, next)).or_insert_with(search)));
                }
                here = next;
            }
        }
    }

    /// Visits each link between two chips of a slice with its share of the traffic, which is split
    /// evenly among shortest routes and among detours. Returns the hops of the longest.
    pub fn spread(&mut self, from: ChipId, to: ChipId, mut visit: impl FnMut(LinkId, f64)) -> u32 {
        let hardware = &self.topology.hardware;
        let offsets = self.topology.offsets(hardware.coords_of(from), hardware.coords_of(to));
        let share = 1.0 / offsets.len() as f64;
        let mut longest = 0;
        for offset in offsets {
            let mut hops = 0;
            self.walk(from, offset, XYZ, |leg| match leg {
                Leg::Hop(link) => {
                    visit(link, share);
                    hops += 1;
                }
                Leg::Detours(paths) => {
                    paths
                        .iter()
                        .flatten()
                        .for_each(|&link| visit(link, share / paths.len() as f64));
                    hops += paths[0].len() as u32;
                }
            });
            longest = longest.max(hops);
        }
        longest
    }

    /// The links from `chip` out to the data-centre network, or from there in to it.
    pub fn dcn_links(&self, chip: ChipId, is_outward: bool) -> [LinkId; 2] {
        let hardware = &self.topology.hardware;
        let first_of = |host: HostId| hardware.chips_of(host).next().expect("hosts have chips");
        let cards = first_of(hardware.host_of(chip));
        [LinkId::new(chip, PCIE, is_outward), LinkId::new(cards, DCN, is_outward)]
    }
}

/// Searches outwards from `to` only as far as `from`, then follows the distances back down.
fn shortest_paths(
    topology: &Topology,
    damage: &Damage,
    from: ChipId,
    to: ChipId,
) -> Vec<Vec<LinkId>> {
    let mut distances = FxHashMap::from_iter([(to, 0)]);
    let mut frontier = std::collections::VecDeque::from([to]);
    while !distances.contains_key(&from) {
        let chip = frontier.pop_front().expect("the network is not cut");
        let distance = distances[&chip] + 1;
        for (_, next) in damage.exits(topology, chip) {
            distances.entry(next).or_insert_with(|| {
                frontier.push_back(next);
                distance
            });
        }
    }
    let mut paths = vec![(Vec::new(), from)];
    for distance in (0..distances[&from]).rev() {
        let onward = paths.iter().flat_map(|(path, end)| {
            let closer =
                damage.exits(topology, *end).filter(|(_, n)| distances.get(n) == Some(&distance));
            closer.map(|(link, next)| ([path.as_slice(), &[link]].concat(), next))
        });
        paths = onward.take(MAX_DETOURS).collect();
    }
    paths.into_iter().map(|(path, _)| path).collect()
}
