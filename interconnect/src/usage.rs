//! From the traffic of a run to bytes and utilisation per axis, and the hottest links by name.

use rustc_hash::FxHashMap;
use tpusim_core::{
    AxisUse, ChipId, Footprint, Hardware, LinkLoad, LinkUse, NetworkUse, PlaneUse, SimTime, Traffic,
};

use crate::Topology;
use crate::link::{DCN, DIE, KINDS, LinkId, PCIE, cables};

const HOTTEST_LINKS: usize = 16;

/// How busy `traffic` kept the links of `hardware` during `elapsed`.
pub fn network_use(hardware: &Hardware, traffic: &Traffic, elapsed: SimTime) -> NetworkUse {
    if traffic.parts().next().is_none() || elapsed == SimTime::ZERO {
        return NetworkUse::default();
    }
    let (topology, elapsed) = (Topology::new(hardware), elapsed.seconds());
    // When every line repeats the first, only that one is visited, and it counts for them all.
    let is_folded = traffic.parts().all(|(footprint, _)| footprint.is_folded);
    let totals = link_totals(&topology, traffic.parts(), !is_folded);
    let mut axes = KINDS.map(|axis| AxisUse { axis: axis.to_owned(), ..AxisUse::default() });
    let mut hottest: Vec<(LinkId, f64, f64)> = Vec::new();
    for &LinkLoad { link, bytes, seconds } in &totals {
        let (link, utilisation) = (LinkId(link), seconds / elapsed);
        let axis = &mut axes[link.kind()];
        axis.bytes += bytes;
        axis.utilisation += utilisation;
        axis.peak_utilisation = axis.peak_utilisation.max(utilisation);
        // Links that differ only by rounding stay in the order of their chips.
        let is_hotter = |known: &(LinkId, f64, f64)| known.2 >= utilisation * (1.0 - 1e-9);
        if !hottest.get(HOTTEST_LINKS - 1).is_some_and(is_hotter) {
            hottest.insert(hottest.partition_point(is_hotter), (link, bytes, utilisation));
            hottest.truncate(HOTTEST_LINKS);
        }
    }
    for (kind, axis) in axes.iter_mut().enumerate() {
        let (cables, lines) = cables_and_lines(&topology, kind);
        let copies = if is_folded { f64::from(lines) } else { 1.0 };
        axis.utilisation *= copies / (2.0 * f64::from(cables));
        axis.bytes = (axis.bytes * copies).round();
    }
    let describe = |(link, bytes, utilisation): (LinkId, f64, f64)| {
        let (from, to) = ends(&topology, link);
        LinkUse { axis: KINDS[link.kind()].to_owned(), from, to, bytes: bytes.round(), utilisation }
    };
    let ici = totals.iter().filter(|load| LinkId(load.link).is_ici());
    let busiest = ici.rev().max_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let utilisation = |link: LinkId| {
        let link = if is_folded { link.representative(hardware) } else { link };
        let found = totals.binary_search_by_key(&link.0, |load| load.link);
        found.map_or(0.0, |index| totals[index].seconds / elapsed)
    };
    NetworkUse {
        plane: busiest.map(|load| plane(&topology, LinkId(load.link).chip(), utilisation)),
        axes: axes.into_iter().filter(|axis| axis.bytes > 0.0).collect(),
        hottest_links: hottest.into_iter().map(describe).collect(),
    }
}

fn plane(topology: &Topology, within: ChipId, utilisation: impl Fn(LinkId) -> f64) -> PlaneUse {
    let ([width, height, _], [x, y, z]) = (topology.extents, topology.hardware.coords_of(within));
    let first = within.0 - x - width * y;
    let cable = |chip: ChipId, axis: usize| {
        let down = LinkId::new(topology.neighbour(chip, axis, true)?, axis, false);
        let busier = utilisation(LinkId::new(chip, axis, true)).max(utilisation(down));
        Some((busier * 1e4).round() as f32 / 1e4)
    };
    let row = |y| {
        (0..width)
            .map(|x| [0, 1, 2].map(|axis| cable(ChipId(first + x + width * y), axis)))
            .collect()
    };
    PlaneUse { z, rows: (0..height).map(row).collect() }
}

/// The sums for each link that carried anything, in the order of their ids.
pub(crate) fn link_totals<'a>(
    topology: &Topology,
    parts: impl IntoIterator<Item = (&'a Footprint, f64)>,
    unfold: bool,
) -> Vec<LinkLoad> {
    let (mut folded, mut totals) = (FxHashMap::default(), FxHashMap::default());
    let add = |sums: &mut FxHashMap<u32, LinkLoad>, link: u32, load: &LinkLoad, scale: f64| {
        let sum = sums.entry(link).or_insert(LinkLoad { link, bytes: 0.0, seconds: 0.0 });
        sum.bytes += load.bytes * scale;
        sum.seconds += load.seconds * scale;
    };
    for (footprint, scale) in parts {
        let sums = if footprint.is_folded && unfold { &mut folded } else { &mut totals };
        footprint.loads.iter().for_each(|load| add(sums, load.link, load, scale));
    }
    if !folded.is_empty() {
        for link in cables(topology).iter().flat_map(|cable| cable.ids(topology)) {
            if let Some(load) = folded.get(&link.representative(&topology.hardware).0) {
                add(&mut totals, link.0, load, 1.0);
            }
        }
    }
    let mut totals: Vec<_> = totals.into_values().filter(|load| load.bytes > 0.0).collect();
    totals.sort_unstable_by_key(|load| load.link);
    totals
}

/// How many cables of a kind there are, and in how many lines that repeat each other.
fn cables_and_lines(topology: &Topology, kind: usize) -> (u32, u32) {
    let hardware = &topology.hardware;
    let (chips, hosts) = (hardware.chip_count(), hardware.host_count());
    match kind {
        DIE | PCIE => (chips, chips),
        DCN => (hosts, hosts),
        axis => (topology.cables_along(axis) * hardware.slices(), chips / topology.extents[axis]),
    }
}

fn ends(topology: &Topology, link: LinkId) -> (String, String) {
    let (hardware, chip) = (&topology.hardware, link.chip());
    let name = |chip| {
        let [x, y, z] = hardware.coords_of(chip);
        format!("chip {chip} ({x},{y},{z})")
    };
    let host = format!("host {}", hardware.host_of(chip));
    let (near, far) = match link.kind() {
        DIE => (format!("device {}", 2 * chip.0), format!("device {}", 2 * chip.0 + 1)),
        PCIE => (name(chip), host),
        DCN => (host, "the data-centre network".to_owned()),
        axis => {
            let next = topology.neighbour(chip, axis, link.is_up()).expect("a loaded link exists");
            return (name(chip), name(next));
        }
    };
    if link.is_up() { (near, far) } else { (far, near) }
}
