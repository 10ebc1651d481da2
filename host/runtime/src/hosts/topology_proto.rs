//! TensorFlow's `TopologyProto`: where each task's devices are in the mesh.

use itertools::Itertools;
use prost::Message;

use crate::{Error, Result};

/// x, y, z and the device on the chip.
pub type Coordinates = [u32; 4];

#[derive(Clone, PartialEq, Message)]
pub struct TopologyProto {
    #[prost(int32, repeated, tag = "1")]
    pub mesh_shape: Vec<i32>,
    #[prost(int32, tag = "2")]
    pub num_tasks: i32,
    #[prost(int32, tag = "3")]
    pub num_tpu_devices_per_task: i32,
    /// Row-major over task, device and axis.
    #[prost(int32, repeated, tag = "4")]
    pub device_coordinates: Vec<i32>,
}

impl TopologyProto {
    /// Decodes a topology and checks it.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let topology = Self::decode(bytes)
            .map_err(|error| Error::invalid(format!("this is not a TopologyProto: {error}")))?;
        topology.check().map(|()| topology)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }

    fn check(&self) -> Result<()> {
        let Self { mesh_shape, num_tasks, num_tpu_devices_per_task: per_task, device_coordinates } =
            self;
        let problem = if mesh_shape.len() != 4 || mesh_shape.iter().any(|&extent| extent < 1) {
            format!(
                "`mesh_shape` must be a vector of size 4 with positive entries; got {mesh_shape:?}"
            )
        } else if *num_tasks < 0 || *per_task < 0 {
            format!(
                "`num_tasks` and `num_tpu_devices_per_task` must be >= 0; got {num_tasks} and {per_task}"
            )
        } else if device_coordinates.len() as u64 != *num_tasks as u64 * *per_task as u64 * 4 {
            format!(
                "`device_coordinates` must have shape {num_tasks} * {per_task} * 4; got {}",
                device_coordinates.len()
            )
        } else if device_coordinates.iter().any(|&coordinate| coordinate < 0) {
            "`device_coordinates` must be >= 0".to_owned()
        } else if let Some(off) =
            self.devices().find(|at| at.iter().zip(self.shape()).any(|(&at, extent)| at >= extent))
        {
            format!("the device at {off:?} is outside the mesh {mesh_shape:?}")
        } else if let Some(twice) = self.devices().duplicates().next() {
            format!("two devices are at {twice:?}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    /// Fails unless this is the topology of a cluster with so many tasks and devices.
    pub fn check_cluster(&self, tasks: usize, devices_per_task: usize) -> Result<()> {
        let ours = (self.num_tasks as usize, self.num_tpu_devices_per_task as usize);
        if ours == (tasks, devices_per_task) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the topology has {} tasks of {} devices, but the cluster has {tasks} of {devices_per_task}",
            ours.0, ours.1
        )))
    }

    pub fn shape(&self) -> Coordinates {
        std::array::from_fn(|axis| self.mesh_shape[axis] as u32)
    }

    /// In task order.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = Coordinates> {
        self.device_coordinates.as_chunks::<4>().0.iter().map(|at| at.map(|it| it as u32))
    }

    /// Whether some cell of the mesh has no device.
    pub fn has_missing_devices(&self) -> bool {
        (self.devices().len() as u128) < self.shape().map(u128::from).iter().product()
    }
}
