//! The state of the links, and the systems that keep it true as faults begin and end.

use bevy_ecs::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use tpusim_core::{ActiveFault, Chip, ChipId, Degraded, Effect, Hardware, Host, Part};

use crate::collective::Patterns;
use crate::link::{DCN, DIE, LinkId, PCIE};
use crate::{Link, Medium, Topology};

#[derive(Resource)]
pub(crate) struct Network {
    pub topology: Topology,
    pub damage: Damage,
    pub patterns: Patterns,
}

/// An index of the degraded links and chips, for routing.
#[derive(Default)]
pub(crate) struct Damage {
    /// Infinite for a link that is down.
    slowdowns: FxHashMap<LinkId, f64>,
    dead_chips: FxHashSet<ChipId>,
    /// Says how, when the working chips of some slice can no longer all reach each other.
    pub cut: Option<String>,
}

impl Network {
    pub fn new(hardware: &Hardware) -> Self {
        let topology = Topology::new(hardware);
        Self { topology, damage: Damage::default(), patterns: Patterns::default() }
    }
}

impl Damage {
    pub fn is_none(&self) -> bool {
        self.slowdowns.is_empty()
    }

    pub fn is_down(&self, link: LinkId) -> bool {
        self.slowdowns.get(&link) == Some(&f64::INFINITY)
    }

    pub fn is_dead(&self, chip: ChipId) -> bool {
        self.dead_chips.contains(&chip)
    }

    /// Bytes a second.
    pub fn bandwidth(&self, hardware: &Hardware, link: LinkId) -> f64 {
        let chip = hardware.chip();
        let healthy = match link.kind() {
            DIE => chip.die_link_bandwidth.0,
            PCIE => chip.pcie_bandwidth.0,
            DCN => chip.dcn_bandwidth.0 * f64::from(hardware.host_block().len()),
            _ => chip.link_bandwidth.0,
        };
        healthy / self.slowdowns.get(&link).unwrap_or(&1.0)
    }

    /// The working ICI links that leave `chip`, and where they lead.
    pub fn exits(
        &self,
        topology: &Topology,
        chip: ChipId,
    ) -> impl Iterator<Item = (LinkId, ChipId)> {
        (0..6).filter_map(move |port| {
            let (axis, is_up) = (port / 2, port % 2 == 0);
            let exit = (LinkId::new(chip, axis, is_up), topology.neighbour(chip, axis, is_up)?);
            (!self.is_down(exit.0)).then_some(exit)
        })
    }
}

/// Runs when the faults have changed.
pub(crate) fn react(world: &mut World) {
    world.run_system_cached(mark_links).expect("a valid system");
    world.run_system_cached(survey).expect("a valid system");
}

/// Marks the links that are at fault themselves, or that end at a part which is.
fn mark_links(
    mut commands: Commands,
    network: Res<Network>,
    links: Query<(Entity, &Link)>,
    faults: Query<&ActiveFault>,
    chips: Query<(&Chip, &Degraded)>,
    hosts: Query<(&Host, &Degraded)>,
) {
    let mut causes = FxHashMap::<Part, Vec<_>>::default();
    let dead = chips.iter().filter(|(_, state)| state.cause.effect == Effect::Down);
    let parts = (dead.map(|(chip, state)| (Part::Chip(chip.0), state.cause)))
        .chain(hosts.iter().map(|(host, state)| (Part::Host(host.0), state.cause)))
        .chain(faults.iter().map(|f| (f.0.part, f.0)).filter(|(part, _)| is_wiring(*part)));
    for (part, fault) in parts {
        causes.entry(part).or_default().push(fault);
    }
    for (entity, link) in links {
        let [near, far] = link.ids(&network.topology).map(LinkId::chip);
        let mut mark = |part: Part| {
            for &fault in causes.get(&part).into_iter().flatten() {
                Degraded::apply(&mut commands, entity, fault);
            }
        };
        match link.medium {
            Medium::Ici { switch, .. } => {
                let ends = [
                    Part::Link(near, far),
                    Part::Link(far, near),
                    Part::Chip(near),
                    Part::Chip(far),
                ];
                ends.into_iter().chain(switch.map(Part::Switch)).for_each(mark);
            }
            Medium::Die => mark(Part::Chip(near)),
            Medium::Pcie | Medium::Dcn => mark(Part::Host(network.topology.hardware.host_of(near))),
        }
    }
}

fn is_wiring(part: Part) -> bool {
    matches!(part, Part::Link(..) | Part::Switch(_))
}

/// Indexes the marks, and forgets the routes that were found before.
fn survey(
    mut network: ResMut<Network>,
    links: Query<(&Link, &Degraded)>,
    chips: Query<(&Chip, &Degraded)>,
) {
    let topology = &network.topology;
    let mut damage = Damage::default();
    for (link, state) in links {
        damage.slowdowns.extend(link.ids(topology).map(|id| (id, state.slowdown())));
    }
    let dead = chips.iter().filter(|(_, state)| state.cause.effect == Effect::Down);
    damage.dead_chips.extend(dead.map(|(chip, _)| chip.0));
    let mut slices: Vec<_> =
        links.iter().map(|(l, _)| topology.hardware.slice_of(l.chip)).collect();
    slices.sort_unstable();
    slices.dedup();
    let stranded = slices.into_iter().map(|slice| stranded_chips(topology, &damage, slice));
    if let Some(stranded) = stranded.into_iter().find(|chips| !chips.is_empty()) {
        let borders =
            |link: &Link| link.ids(topology).map(|id| stranded.binary_search(&id.chip()).is_ok());
        let across =
            links.iter().filter(|(link, _)| matches!(borders(link), [true, false] | [false, true]));
        let mut faults: Vec<_> = across.map(|(_, state)| state.cause.to_string()).collect();
        faults.sort();
        faults.dedup();
        let chips: Vec<_> = stranded.iter().map(ChipId::to_string).collect();
        damage.cut = Some(format!(
            "the slice is cut in two: no route is left between chips {} and the rest (faults: {})",
            abridged(&chips, ", "),
            abridged(&faults, "; ")
        ));
    }
    network.damage = damage;
    network.patterns = Patterns::default();
}

/// If the working chips of `slice` are not all connected, the smaller side of a cut, in order.
fn stranded_chips(topology: &Topology, damage: &Damage, slice: u32) -> Vec<ChipId> {
    let count = topology.hardware.chips_per_slice();
    let chips = (slice * count..(slice + 1) * count).map(ChipId);
    let working: Vec<_> = chips.filter(|&chip| !damage.is_dead(chip)).collect();
    let mut is_reached = vec![false; count as usize];
    let mut frontier: Vec<_> = working.first().copied().into_iter().collect();
    while let Some(chip) = frontier.pop() {
        if !std::mem::replace(&mut is_reached[(chip.0 % count) as usize], true) {
            frontier.extend(damage.exits(topology, chip).map(|(_, next)| next));
        }
    }
    let (near, far): (Vec<_>, Vec<_>) =
        working.into_iter().partition(|chip| is_reached[(chip.0 % count) as usize]);
    if near.len() < far.len() { near } else { far }
}

fn abridged(items: &[String], separator: &str) -> String {
    const SHOWN: usize = 8;
    let shown = items[..items.len().min(SHOWN)].join(separator);
    if items.len() > SHOWN { format!("{shown} and {} more", items.len() - SHOWN) } else { shown }
}
