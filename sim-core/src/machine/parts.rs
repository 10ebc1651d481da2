//! The entities of a machine, and the systems that carry a fault to the parts that it affects.

use bevy_ecs::prelude::*;

use super::RunError;
use crate::{ChipId, DeviceId, Effect, Fault, Hardware, HostId, Part, Placement};

#[derive(Component, Debug)]
pub struct Chip(pub ChipId);

/// A TensorCore, and the device that it works for.
#[derive(Component, Debug)]
pub struct Core(pub DeviceId);

#[derive(Component, Debug)]
pub struct Host(pub HostId);

/// A fault that has begun and has not been repaired.
#[derive(Component, Debug)]
pub struct ActiveFault(pub Fault);

/// Marks a part that is down or slow. Healthy parts lack it, so queries visit only what differs.
#[derive(Component, Clone, Copy, Debug)]
#[component(storage = "SparseSet")]
pub struct Degraded {
    /// The worst of the faults that affect the part.
    pub cause: Fault,
}

/// Finds the entity of a part from its id.
#[derive(Resource)]
pub struct Parts {
    pub chips: Vec<Entity>,
    pub hosts: Vec<Entity>,
    cores: Vec<Entity>,
    hardware: Hardware,
}

impl Degraded {
    /// How many times as long the part takes: infinitely long when it is down.
    pub fn slowdown(&self) -> f64 {
        match self.cause.effect {
            Effect::Down | Effect::Preempted { .. } => f64::INFINITY,
            Effect::BitFlip { .. } => 1.0,
            Effect::Slow(factor) => factor,
        }
    }

    /// Marks `entity` as degraded by `cause`, unless something worse affects it already.
    pub fn apply(commands: &mut Commands, entity: Entity, cause: Fault) {
        let mark = Self { cause };
        commands.entity(entity).queue(move |mut entity: EntityWorldMut| {
            if entity.get::<Self>().is_none_or(|known| known.slowdown() < mark.slowdown()) {
                entity.insert(mark);
            }
        });
    }
}

pub(super) fn spawn(world: &mut World, hardware: &Hardware) {
    let (chips, chip) = (hardware.chip_count(), hardware.chip());
    let core = |index| Core(DeviceId(index / chip.cores_per_device()));
    let parts = Parts {
        chips: world.spawn_batch((0..chips).map(|id| Chip(ChipId(id)))).collect(),
        cores: world.spawn_batch((0..chips * chip.cores_per_chip).map(core)).collect(),
        hosts: world.spawn_batch((0..hardware.host_count()).map(|id| Host(HostId(id)))).collect(),
        hardware: hardware.clone(),
    };
    world.insert_resource(parts);
}

/// Marks hosts, chips and cores afresh from the active faults. Returns whether there are any.
pub(super) fn mark(
    mut commands: Commands,
    parts: Res<Parts>,
    faults: Query<&ActiveFault>,
    marked: Query<Entity, With<Degraded>>,
) -> bool {
    for entity in marked {
        commands.entity(entity).remove::<Degraded>();
    }
    let hardware = &parts.hardware;
    for &ActiveFault(fault) in faults {
        let chips = match fault.part {
            Part::Chip(chip) => vec![chip],
            Part::Host(host) => {
                Degraded::apply(&mut commands, parts.hosts[host.0 as usize], fault);
                if fault.effect == Effect::Down {
                    hardware.chips_of(host).collect()
                } else {
                    vec![]
                }
            }
            Part::Machine => (0..hardware.chip_count()).map(ChipId).collect(),
            Part::Link(..) | Part::Switch(_) => vec![],
        };
        let per_chip = hardware.chip().cores_per_chip as usize;
        for index in chips.into_iter().map(|chip| chip.0 as usize) {
            let cores = &parts.cores[index * per_chip..][..per_chip];
            for &entity in cores.iter().chain([&parts.chips[index]]) {
                Degraded::apply(&mut commands, entity, fault);
            }
        }
    }
    !faults.is_empty()
}

/// The slowdown of the slowest core of a launch, or an error for the first device that is down.
pub(super) fn slowest(
    In(placement): In<Placement>,
    cores: Query<(&Core, &Degraded)>,
) -> Result<f64, RunError> {
    let involved = cores.iter().filter(|(core, _)| placement.devices().contains(&core.0));
    let worst = involved.max_by(|(a, a_state), (b, b_state)| {
        a_state.slowdown().total_cmp(&b_state.slowdown()).then(b.0.cmp(&a.0))
    });
    match worst {
        Some((core, state)) if state.slowdown().is_infinite() => {
            Err(RunError::DeviceDown { device: core.0, fault: Box::new(state.cause) })
        }
        _ => Ok(worst.map_or(1.0, |(_, state)| state.slowdown())),
    }
}
