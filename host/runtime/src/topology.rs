//! A slice's devices as JAX lists them. It is all that compiling needs.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tpusim_core::{Device, Hardware, Processes};
use tpusim_ir::{Layout, TensorType};

use crate::{ClientOptions, Error, Result};

pub const PLATFORM: &str = "tpu";

#[derive(Debug)]
pub struct Topology {
    hardware: Hardware,
    processes: Processes,
    devices: Vec<Device>,
}

impl Topology {
    fn new(hardware: Hardware, processes: Processes) -> Result<Self> {
        Ok(Self { devices: hardware.devices(processes)?, hardware, processes })
    }

    /// What a client with these options sees.
    pub fn of(options: &ClientOptions) -> Result<Self> {
        match &options.task {
            Some(task) => Self::new(task.hardware(&options.hardware)?, task.processes()),
            None => Self::new(options.hardware.clone(), Processes::One),
        }
    }

    /// Slices that are only described, with one process on each host as on a real pod.
    pub fn named(slice: &str, slices: u64) -> Result<Self> {
        let hardware = slice.parse::<Hardware>()?.with_slices(slices)?;
        let per_host = Processes::PerBlock(hardware.host_block());
        Self::new(hardware, per_host)
    }

    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    pub fn processes(&self) -> Processes {
        self.processes
    }

    /// In the order of `jax.devices()`.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn default_layout(&self, ty: &TensorType) -> Layout {
        tpusim_compiler::default_layout(ty, self.hardware.generation())
    }

    pub fn serialize(&self) -> Vec<u8> {
        format!("{} {}", self.hardware.slices(), self.hardware.slice_name()).into_bytes()
    }

    pub fn deserialize(bytes: &[u8]) -> Result<Self> {
        let parts = str::from_utf8(bytes).ok().and_then(|text| text.split_once(' '));
        match parts.and_then(|(count, name)| Some((name, count.parse().ok()?))) {
            Some((name, slices)) => Self::named(name, slices),
            None => Err(Error::invalid("these bytes are not a topology that tpusim serialized")),
        }
    }

    pub fn fingerprint(&self) -> u64 {
        FxBuildHasher.hash_one(self.serialize())
    }
}
