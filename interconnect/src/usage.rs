//! From the traffic of a run to bytes and utilisation per axis, and the hottest links by name.

use tpusim_core::{AxisUse, Footprint, Hardware, LinkUse, NetworkUse, SimTime, Traffic};

use crate::Topology;
use crate::link::{DCN, DIE, KINDS, LinkId, PCIE, PORTS, cables};

const HOTTEST_LINKS: usize = 16;

/// How busy `traffic` kept the links of `hardware` during `elapsed`.
pub fn network_use(hardware: &Hardware, traffic: &Traffic, elapsed: SimTime) -> NetworkUse {
    if traffic.parts().next().is_none() || elapsed == SimTime::ZERO {
        return NetworkUse::default();
    }
    let (topology, elapsed) = (Topology::new(hardware), elapsed.seconds());
    let totals = link_totals(&topology, traffic.parts());
    let mut axes = KINDS.map(|axis| AxisUse { axis: axis.to_owned(), ..AxisUse::default() });
    let mut hottest: Vec<(LinkId, f64, f64)> = Vec::new();
    for (id, &(bytes, seconds)) in totals.iter().enumerate().filter(|(_, total)| total.0 > 0.0) {
        let (link, utilisation) = (LinkId(id as u32), seconds / elapsed);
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
        axis.utilisation /= 2.0 * f64::from(cable_count(&topology, kind));
        axis.bytes = axis.bytes.round();
    }
    let describe = |(link, bytes, utilisation): (LinkId, f64, f64)| {
        let (from, to) = ends(&topology, link);
        LinkUse { axis: KINDS[link.kind()].to_owned(), from, to, bytes: bytes.round(), utilisation }
    };
    NetworkUse {
        axes: axes.into_iter().filter(|axis| axis.bytes > 0.0).collect(),
        hottest_links: hottest.into_iter().map(describe).collect(),
    }
}

/// The bytes and busy seconds of every link, by id.
pub(crate) fn link_totals<'a>(
    topology: &Topology,
    parts: impl IntoIterator<Item = (&'a Footprint, f64)>,
) -> Vec<(f64, f64)> {
    let hardware = &topology.hardware;
    let mut totals = vec![(0.0, 0.0); (hardware.chip_count() * PORTS) as usize];
    let (folded, full): (Vec<_>, Vec<_>) = parts.into_iter().partition(|(part, _)| part.is_folded);
    let add = |totals: &mut [(f64, f64)], parts: &[(&Footprint, f64)]| {
        for (load, scale) in
            parts.iter().flat_map(|(f, scale)| f.loads.iter().map(move |l| (l, scale)))
        {
            let total = &mut totals[load.link as usize];
            *total = (total.0 + load.bytes * scale, total.1 + load.seconds * scale);
        }
    };
    add(&mut totals, &folded);
    if !folded.is_empty() {
        for link in cables(topology).iter().flat_map(|cable| cable.ids(topology)) {
            totals[link.0 as usize] = totals[link.representative(hardware).0 as usize];
        }
    }
    add(&mut totals, &full);
    totals
}

fn cable_count(topology: &Topology, kind: usize) -> u32 {
    let hardware = &topology.hardware;
    match kind {
        DIE | PCIE => hardware.chip_count(),
        DCN => hardware.host_count(),
        axis => topology.cables_along(axis) * hardware.slices(),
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
