//! Places replicas of a computation on a topology, as TensorFlow's `DeviceAssignment.build` does.

use itertools::{Itertools, iproduct};
use rustc_hash::FxHashMap;
use tpusim_ir::DeviceName;

use super::{Coordinates, TopologyProto};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct AssignmentOptions {
    /// The block of the mesh that one replica takes.
    pub shape: Vec<u32>,
    /// How far apart its cores are.
    pub stride: Vec<u32>,
    pub replicas: u32,
    pub order: DeviceOrder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceOrder {
    /// A ring where the replicas fill the mesh with whole chips, and otherwise the mesh's order.
    Auto,
    Ring,
    Mesh,
}

impl Default for AssignmentOptions {
    fn default() -> Self {
        Self { shape: vec![1; 4], stride: vec![1; 4], replicas: 1, order: DeviceOrder::Auto }
    }
}

#[derive(Debug)]
pub struct DeviceAssignment {
    /// By replica, then logical core.
    pub cores: Vec<Vec<Coordinates>>,
    /// Each device's task and its ordinal there.
    places: FxHashMap<Coordinates, (u32, u32)>,
}

const CORE: usize = 3;
/// From the axis that varies fastest between replicas.
const REPLICA_AXES: [usize; 4] = [CORE, 0, 1, 2];

impl DeviceAssignment {
    pub fn build(topology: &TopologyProto, options: &AssignmentOptions) -> Result<Self> {
        let shape = positive("computation_shape", &options.shape)?;
        let stride = positive("computation_stride", &options.stride)?;
        let (mesh, replicas) = (topology.shape(), options.replicas);
        let footprint: Coordinates = each(|axis| shape[axis].saturating_mul(stride[axis]));
        if (0..4).any(|axis| footprint[axis] > mesh[axis]) {
            return Err(Error::invalid(format!(
                "computation footprint {footprint:?} does not fit in TPU topology shape {mesh:?}"
            )));
        }
        let counts = each(|axis| mesh[axis] / footprint[axis] * stride[axis]);
        let most = volume(counts);
        if u64::from(replicas) > most {
            return Err(Error::invalid(format!(
                "requested {replicas} replicas but only {most} replicas with shape {shape:?} and computation_stride {stride:?} fit in a TPU mesh of shape {mesh:?}"
            )));
        }
        let fills_mesh =
            shape[CORE] == mesh[CORE] && stride == [1; 4] && u64::from(replicas) == most;
        let cores = match (options.order, fills_mesh) {
            _ if topology.has_missing_devices() => {
                in_task_order(topology, shape, stride, replicas)?
            }
            (DeviceOrder::Ring, false) => {
                return Err(Error::invalid(
                    "device_order_mode RING needs replicas of whole chips that fill the mesh",
                ));
            }
            (DeviceOrder::Mesh, _) | (DeviceOrder::Auto, false) => {
                in_mesh_order(replica_grid(counts, replicas), shape, stride, replicas)
            }
            _ => in_ring_order(replica_grid(counts, replicas), shape),
        };
        let per_task = topology.num_tpu_devices_per_task as u32;
        let places = topology
            .devices()
            .zip(0..)
            .map(|(at, index)| (at, (index / per_task, index % per_task)));
        Ok(Self { cores, places: places.collect() })
    }

    /// The core's device among its task's.
    pub fn tpu_ordinal(&self, replica: usize, core: usize) -> u32 {
        self.places[&self.cores[replica][core]].1
    }

    pub fn tpu_device(&self, replica: usize, core: usize, job: Option<&str>) -> DeviceName {
        self.host_device(replica, core, job).with_device("TPU", self.tpu_ordinal(replica, core))
    }

    pub fn host_device(&self, replica: usize, core: usize, job: Option<&str>) -> DeviceName {
        let task = Some(self.places[&self.cores[replica][core]].0);
        DeviceName { job: job.map(Into::into), task, ..DeviceName::default() }.with_device("CPU", 0)
    }

    /// The replicas that have their logical `core` on `task`.
    pub fn lookup_replicas(&self, task: u32, core: usize) -> Result<Vec<usize>> {
        let is_there =
            |cores: &Vec<Coordinates>| cores.get(core).is_some_and(|at| self.places[at].0 == task);
        let replicas = self.cores.iter().positions(is_there).collect_vec();
        match replicas.is_empty() {
            true => Err(Error::invalid(format!(
                "Can not find any replica in task: {task} contains logical_core: {core}"
            ))),
            false => Ok(replicas),
        }
    }
}

fn each(of_axis: impl FnMut(usize) -> u32) -> Coordinates {
    std::array::from_fn(of_axis)
}

fn volume(extents: Coordinates) -> u64 {
    extents.into_iter().fold(1, |volume: u64, extent| volume.saturating_mul(extent.into()))
}

fn positive(name: &str, extents: &[u32]) -> Result<Coordinates> {
    match <Coordinates>::try_from(extents) {
        Ok(extents) if !extents.contains(&0) => Ok(extents),
        Ok(_) => Err(Error::invalid(format!("{name} must be positive; got {extents:?}"))),
        Err(_) => Err(Error::invalid(format!("{name} must have shape [4]; got {extents:?}"))),
    }
}

/// How many replicas go along each axis: as near a cube as the shortest axes allow.
fn replica_grid(counts: Coordinates, replicas: u32) -> Coordinates {
    let (mut grid, mut remaining) = ([1; 4], replicas.max(1));
    for (axes_left, axis) in
        (1..=4).rev().zip(REPLICA_AXES.into_iter().sorted_by_key(|&axis| counts[axis]))
    {
        grid[axis] =
            counts[axis].min(f64::from(remaining).powf(1.0 / f64::from(axes_left)).ceil() as u32);
        remaining = remaining.div_ceil(grid[axis]);
    }
    grid
}

fn in_mesh_order(
    grid: Coordinates,
    shape: Coordinates,
    stride: Coordinates,
    replicas: u32,
) -> Vec<Vec<Coordinates>> {
    let place = |mut replica: u32| {
        let mut origin = [0; 4];
        for axis in REPLICA_AXES {
            let position = replica % grid[axis];
            origin[axis] =
                position / stride[axis] * shape[axis] * stride[axis] + position % stride[axis];
            replica /= grid[axis];
        }
        let within =
            iproduct!(0..shape[0], 0..shape[1], 0..shape[2], 0..shape[3]).map(Coordinates::from);
        within.map(|index| each(|axis| origin[axis] + index[axis] * stride[axis])).collect()
    };
    (0..replicas).map(place).collect()
}

fn in_ring_order(grid: Coordinates, shape: Coordinates) -> Vec<Vec<Coordinates>> {
    let chips = ring([shape[0], shape[1], shape[2]]);
    let place = |outer: [u32; 3]| {
        let cores = iproduct!(&chips, 0..shape[CORE]);
        cores
            .map(|(chip, core)| {
                each(
                    |axis| if axis == CORE { core } else { outer[axis] * shape[axis] + chip[axis] },
                )
            })
            .collect()
    };
    ring([grid[0], grid[1], grid[2]]).into_iter().map(place).collect()
}

fn in_task_order(
    topology: &TopologyProto,
    shape: Coordinates,
    stride: Coordinates,
    replicas: u32,
) -> Result<Vec<Vec<Coordinates>>> {
    let (devices, size) = (topology.devices().collect_vec(), volume(shape) as usize);
    if stride != [1; 4] || size * replicas as usize > devices.len() {
        return Err(Error::invalid(
            "with devices missing, the stride must be 1 and the replicas must fit those present",
        ));
    }
    Ok(devices.chunks(size).take(replicas as usize).map(<[_]>::to_vec).collect())
}

/// A tour of a box in which each step goes to a neighbour, if its extents allow one.
fn ring(extents: [u32; 3]) -> Vec<[u32; 3]> {
    let long = (0..3).filter(|&axis| extents[axis] > 1).collect_vec();
    if long.len() < 2 || long.iter().any(|&axis| extents[axis] % 2 == 1) {
        return iproduct!(0..extents[2], 0..extents[1], 0..extents[0])
            .map(|(z, y, x)| [x, y, z])
            .collect();
    }
    let [width, height, depth] =
        [0, 1, 2].map(|role| long.get(role).map_or(1, |&axis| extents[axis]));
    // One layer, less its corner: snake over the columns from 1, and come back along column 0.
    let snake = (0..height)
        .flat_map(|y| (1..width).map(move |x| (if y % 2 == 0 { x } else { width - x }, y)));
    let layer = snake.chain((1..height).rev().map(|y| (0, y))).collect_vec();
    let in_layer = |z: u32| (0..layer.len()).map(move |at| (at, z));
    let layers = (0..depth).flat_map(in_layer).map(|(at, z)| {
        let (x, y) = layer[if z % 2 == 0 { at } else { layer.len() - 1 - at }];
        [x, y, z]
    });
    let tour = [[0; 3]].into_iter().chain(layers).chain((1..depth).rev().map(|z| [0, 0, z]));
    tour.map(|roles| {
        std::array::from_fn(|axis| {
            long.iter().position(|&it| it == axis).map_or(0, |role| roles[role])
        })
    })
    .collect()
}
