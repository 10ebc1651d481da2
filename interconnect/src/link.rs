//! Links: an entity for each cable, and a number for each of its two directions.

use bevy_ecs::prelude::*;
use tpusim_core::{CHANNELS, ChipId, FaultError, Hardware, Part};

use crate::Topology;
use crate::network::Damage;

/// A cable, which carries data both ways at once.
#[derive(Component, Clone, Copy, Debug)]
pub struct Link {
    /// The chip that it starts from; for a host's network cards, the host's first chip.
    pub chip: ChipId,
    pub medium: Medium,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// To the next chip up an axis: copper inside a cube, else through an optical switch.
    Ici { axis: u8, switch: Option<u32> },
    /// Between the two devices of a chip.
    Die,
    /// Between a chip and its host.
    Pcie,
    /// Between a host and the data-centre network, which itself never limits.
    Dcn,
}

/// The kinds of link, by [`LinkId::kind`].
pub(crate) const KINDS: [&str; 6] = ["x", "y", "z", "die", "pcie", "dcn"];
pub(crate) const DIE: usize = 3;
pub(crate) const PCIE: usize = 4;
pub(crate) const DCN: usize = 5;
pub(crate) const PORTS: u32 = 2 * KINDS.len() as u32;

/// One direction of a link: a chip, a kind, and whether it leads up an axis, from the first device
/// to the second, or away from the chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LinkId(pub u32);

impl LinkId {
    pub fn new(chip: ChipId, kind: usize, is_up: bool) -> Self {
        Self(chip.0 * PORTS + 2 * kind as u32 + u32::from(!is_up))
    }

    pub fn chip(self) -> ChipId {
        ChipId(self.0 / PORTS)
    }

    pub fn kind(self) -> usize {
        (self.0 % PORTS / 2) as usize
    }

    pub fn is_up(self) -> bool {
        self.0.is_multiple_of(2)
    }

    pub fn is_ici(self) -> bool {
        self.kind() < DIE
    }

    /// The link whose load this one repeats in a folded footprint.
    pub fn representative(self, hardware: &Hardware) -> Self {
        let mut coords = [0; 3];
        if self.is_ici() {
            coords[self.kind()] = hardware.coords_of(self.chip())[self.kind()];
        }
        Self::new(ChipId(hardware.shape().index(coords)), self.kind(), self.is_up())
    }

    /// The classes that this link contends in; for a folded footprint, also those of its copies.
    /// An ICI class is a direction and the parity of each coordinate, which keeps apart the rings
    /// that run opposite ways round a mesh.
    pub fn channels(self, hardware: &Hardware, is_folded: bool) -> impl Iterator<Item = usize> {
        const _: () = assert!(CHANNELS == 6 * 8 + 6);
        let port = (self.0 % PORTS) as usize;
        let [x, y, z] = hardware.coords_of(self.chip()).map(|coordinate| coordinate as usize % 2);
        let (first, count) = if self.is_ici() { (8 * port, 8) } else { (42 + port, 1) };
        let compared = match (self.is_ici(), is_folded) {
            (false, _) => 0,
            (true, true) => 1 << self.kind(),
            (true, false) => 7,
        };
        let parity = x | y << 1 | z << 2;
        (0..count)
            .filter(move |class| (class ^ parity) & compared == 0)
            .map(move |class| first + class)
    }
}

impl Link {
    /// Its two directions.
    pub(crate) fn ids(&self, topology: &Topology) -> [LinkId; 2] {
        let (kind, far_end) = match self.medium {
            Medium::Ici { axis, .. } => {
                (axis.into(), topology.neighbour(self.chip, axis.into(), true))
            }
            Medium::Die => (DIE, None),
            Medium::Pcie => (PCIE, None),
            Medium::Dcn => (DCN, None),
        };
        [LinkId::new(self.chip, kind, true), LinkId::new(far_end.unwrap_or(self.chip), kind, false)]
    }
}

/// Every cable of the hardware.
pub(crate) fn cables(topology: &Topology) -> Vec<Link> {
    let (hardware, host) = (&topology.hardware, topology.hardware.host_block());
    let mut links = Vec::with_capacity(5 * hardware.chip_count() as usize);
    for chip in (0..hardware.chip_count()).map(ChipId) {
        let (slice, coords) = (hardware.slice_of(chip), hardware.coords_of(chip));
        let mut add = |medium| links.push(Link { chip, medium });
        for axis in (0..3).filter(|&axis| topology.step(coords, axis, true).is_some()) {
            add(Medium::Ici { axis: axis as u8, switch: topology.switch_of(slice, coords, axis) });
        }
        if hardware.chip().devices_per_chip > 1 {
            add(Medium::Die);
        }
        add(Medium::Pcie);
        if (0..3).all(|axis| coords[axis].is_multiple_of(host.0[axis])) {
            add(Medium::Dcn);
        }
    }
    links
}

pub(crate) fn spawn(world: &mut World, topology: &Topology) {
    world.spawn_batch(cables(topology));
}

/// Refuses a part that `hardware` does not have.
pub fn check(hardware: &Hardware, part: Part) -> Result<(), FaultError> {
    let exists = |noun: &str, id: u32, count: u32| match count.checked_sub(1) {
        Some(last) if id <= last => Ok(()),
        Some(last) => {
            Err(FaultError(format!("there is no {noun} {id}: {hardware} has 0 to {last}")))
        }
        None => Err(FaultError(format!("there is no {noun} {id}: {hardware} has none"))),
    };
    match part {
        Part::Chip(chip) => exists("chip", chip.0, hardware.chip_count()),
        Part::Host(host) => exists("host", host.0, hardware.host_count()),
        Part::Machine => Ok(()),
        Part::Switch(switch) => {
            exists("optical switch", switch, Topology::new(hardware).switches())
        }
        Part::Link(a, b) => {
            exists("chip", a.max(b).0, hardware.chip_count())?;
            let topology = Topology::new(hardware);
            let around: Vec<_> =
                Damage::default().exits(&topology, a).map(|(_, chip)| chip.0).collect();
            let problem =
                || format!("no link joins chips {a} and {b}: chip {a} is joined to {around:?}");
            around.contains(&b.0).then_some(()).ok_or_else(|| FaultError(problem()))
        }
    }
}
