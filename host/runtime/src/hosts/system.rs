//! What each op does to a host. The state of a TPU system is components of its `Host` entities.

use std::sync::Arc;

use bevy_ecs::prelude::{Component, Entity, Resource, World};
use itertools::Itertools;
use prost::Message;
use tpusim_core::{Bytes, ChipId, Degraded, DeviceId, Hardware, HostId, Parts, Processes, SimTime};

use super::{HostOp, TopologyProto};
use crate::{Code, Error, Result};

#[derive(Clone, Debug)]
pub(super) enum Value {
    Scalar(u32),
    Vector(Arc<[u32]>),
    Serialized(Arc<[u8]>),
    Program(Bytes),
}

/// On the host of the system device, from configuration to shutdown.
#[derive(Component)]
struct MeshState;

/// On a host whose chips belong to a system.
#[derive(Component)]
struct Attached {
    /// On the clock of the graph that started them.
    chips_up_at: SimTime,
    knows_topology: bool,
}

impl Value {
    pub fn size(&self) -> Bytes {
        match self {
            Self::Scalar(_) => Bytes(4),
            Self::Vector(items) => Bytes(4 * items.len() as u64),
            Self::Serialized(bytes) => Bytes(bytes.len() as u64),
            Self::Program(size) => *size,
        }
    }
}

/// How long a host's chips take to start; the cluster sets it.
#[derive(Resource)]
pub(super) struct ChipInitTime(pub SimTime);

fn entity(world: &World, host: HostId) -> Entity {
    world.resource::<Parts>().hosts[host.0 as usize]
}

/// Infinite for a host that is down.
pub(super) fn slowdown(world: &World, host: HostId) -> f64 {
    world.get::<Degraded>(entity(world, host)).map_or(1.0, Degraded::slowdown)
}

/// Runs `op` at the time `now`, which it moves to its end.
pub(super) fn run_op(
    op: &HostOp,
    inputs: &[Value],
    host: HostId,
    now: &mut SimTime,
    world: &mut World,
    hardware: &Hardware,
) -> Result<Vec<Value>> {
    let (own, slowdown) = (entity(world, host), slowdown(world, host));
    let slowed = |time: SimTime| SimTime::from_seconds(time.seconds() * slowdown);
    Ok(match op {
        HostOp::DisconnectHost => {
            world.entity_mut(own).remove::<Attached>();
            vec![Value::Scalar(working_chips(world, hardware, host).count() as u32)]
        }
        HostOp::Configure { .. } => {
            check_chips(inputs, hardware)?;
            world.entity_mut(own).insert(MeshState);
            vec![Value::Serialized(host.0.to_le_bytes().into())]
        }
        HostOp::InitializeHost { .. } => {
            let chips_up_at = *now + slowed(world.resource::<ChipInitTime>().0);
            world.entity_mut(own).insert(Attached { chips_up_at, knows_topology: false });
            let per_chip = hardware.chip().devices_per_chip;
            let ids = working_chips(world, hardware, host)
                .flat_map(|chip| chip.0 * per_chip..(chip.0 + 1) * per_chip);
            vec![Value::Vector(ids.sorted().collect())]
        }
        HostOp::WaitForSystem { timeout } => {
            check_configured(world, own)?;
            let ids = device_ids(inputs)?;
            wait_for_chips(&ids, now, *timeout, world, hardware)?;
            vec![Value::Serialized(topology(&ids, hardware).encode_to_vec().into())]
        }
        HostOp::SetGlobalArray => {
            world.get_mut::<Attached>(own).ok_or_else(not_initialized)?.knows_topology = true;
            Vec::new()
        }
        HostOp::Shutdown => {
            check_configured(world, own)?;
            world.entity_mut(own).remove::<MeshState>();
            Vec::new()
        }
        HostOp::Compile { time, size } => {
            *now += slowed(*time);
            vec![Value::Scalar(0), Value::Program(*size)]
        }
        HostOp::Execute => {
            world
                .get::<Attached>(own)
                .filter(|host| host.knows_topology)
                .ok_or_else(not_initialized)?;
            Vec::new()
        }
        HostOp::Identity => inputs.to_vec(),
        HostOp::NoOp | HostOp::AssertCompiled => Vec::new(),
        HostOp::ConfigureSystem(_) | HostOp::ShutdownSystem => {
            return Err(Error::new(
                Code::Internal,
                format!("{} must be rewritten before it runs", <&str>::from(op)),
            ));
        }
    })
}

fn working_chips(world: &World, hardware: &Hardware, host: HostId) -> impl Iterator<Item = ChipId> {
    let chips = &world.resource::<Parts>().chips;
    let works = move |chip: &ChipId| {
        world.get::<Degraded>(chips[chip.0 as usize]).is_none_or(|it| it.slowdown().is_finite())
    };
    hardware.chips_of(host).filter(works)
}

fn not_initialized() -> Error {
    Error::new(Code::FailedPrecondition, "The TPU system has not been initialized.")
}

fn check_configured(world: &World, host: Entity) -> Result<()> {
    world.get::<MeshState>(host).map(drop).ok_or_else(not_initialized)
}

fn check_even(counts: impl Iterator<Item = usize>, noun: &str) -> Result<()> {
    let counts = counts.collect_vec();
    match counts.iter().find_position(|&&count| count != counts[0]) {
        Some((host, count)) => Err(Error::new(
            Code::Internal,
            format!("Host {host} has {count} TPU {noun} but host 0 has {}", counts[0]),
        )),
        None => Ok(()),
    }
}

fn check_chips(inputs: &[Value], hardware: &Hardware) -> Result<()> {
    let count = |(index, input): (usize, &Value)| match input {
        Value::Scalar(chips) => Ok(*chips as usize),
        _ => Err(Error::invalid(format!("Input {index} should be a scalar"))),
    };
    let counts: Vec<usize> = inputs.iter().enumerate().map(count).try_collect()?;
    check_even(counts.iter().copied(), "chips")?;
    let (found, expected) = (counts.iter().sum::<usize>(), hardware.chips_per_slice());
    match found == expected as usize {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "The hosts have {found} TPU chips, but the topology {} has {expected}",
            hardware.topology()
        ))),
    }
}

fn device_ids(inputs: &[Value]) -> Result<Vec<&[u32]>> {
    let ids = inputs.iter().enumerate().map(|(index, input)| match input {
        Value::Vector(ids) => Ok(&ids[..]),
        _ => Err(Error::invalid(format!("Input {index} should be a vector"))),
    });
    let ids: Vec<_> = ids.try_collect()?;
    check_even(ids.iter().map(|ids| ids.len()), "devices").map(|()| ids)
}

fn wait_for_chips(
    ids: &[&[u32]],
    now: &mut SimTime,
    timeout: SimTime,
    world: &World,
    hardware: &Hardware,
) -> Result<()> {
    let hosts = ids
        .iter()
        .filter_map(|ids| Some(hardware.host_of(hardware.chip_of(DeviceId(*ids.first()?)))));
    let up_at = hosts
        .filter_map(|host| Some((world.get::<Attached>(entity(world, host))?.chips_up_at, host)));
    let (deadline, Some((last, host))) = (*now + timeout, up_at.max()) else { return Ok(()) };
    *now = last.clamp(*now, deadline);
    match last <= deadline {
        true => Ok(()),
        false => Err(Error::new(
            Code::DeadlineExceeded,
            format!(
                "The TPU system did not become stable within {timeout}: the chips of host {host} are not up"
            ),
        )),
    }
}

fn topology(ids: &[&[u32]], hardware: &Hardware) -> TopologyProto {
    let coordinates = |&id: &u32| {
        let device = hardware.device(DeviceId(id), Processes::One);
        let [x, y, z] = device.coords;
        [x, y, z, device.core_on_chip].map(|it| it as i32)
    };
    let [x, y, z] = hardware.shape().0;
    TopologyProto {
        mesh_shape: [x, y, z, hardware.chip().devices_per_chip].map(|it| it as i32).to_vec(),
        num_tasks: ids.len() as i32,
        num_tpu_devices_per_task: ids.first().map_or(0, |ids| ids.len() as i32),
        device_coordinates: ids.iter().copied().flatten().flat_map(coordinates).collect(),
    }
}
