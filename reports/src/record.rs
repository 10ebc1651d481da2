//! The run record, format 1: everything that a run found, as plain data.
//!
//! Stored records must open in every later release. So fields are only ever added, a missing field
//! reads as its default, and an unknown one is ignored. Names end in their unit.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tpusim_core::{Hardware, NetworkUse};

/// The format that this release writes, and the newest that it reads.
pub const FORMAT: u64 = 1;

/// Named numbers and flags, in the order in which they were set.
pub type Metrics = IndexMap<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub format: u64,
    /// The release of tpusim that wrote the record.
    pub version: String,
    /// `emulated` or `libtpu`.
    pub backend: String,
    /// Why that backend ran, where there was a choice.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub backend_reason: String,
    pub hardware: HardwareRecord,
    /// The injected faults, as `--fault` takes them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<String>,
    /// What was taken for granted, one sentence each.
    pub assumptions: Vec<String>,
    pub metrics: Metrics,
    pub programs: Vec<Program>,
    pub network: NetworkUse,
    /// In input order, for `op = "flows"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow_finish_seconds: Option<Vec<f64>>,
    /// What depends on a wall clock or a garbage collector. Comparisons ignore it.
    pub observed: Metrics,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HardwareRecord {
    /// The name of one slice.
    pub slice: String,
    pub generation: String,
    pub topology: String,
    pub twisted: bool,
    pub slices: u32,
    /// This count and the next two are over all slices.
    pub chips: u32,
    pub devices: u32,
    pub hosts: u32,
    /// The bf16 peak of one device.
    pub device_flops_per_second: f64,
    pub device_hbm_bytes_per_second: f64,
    /// The HBM that programs can use on one device.
    pub device_hbm_bytes: u64,
    /// The figures that differ from the catalogue's.
    pub overrides: IndexMap<String, String>,
}

/// A compiled program. Times, FLOPs and bytes are for one device and one call, on average.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Program {
    /// JAX's name for it, such as `jit_train_step`.
    pub name: String,
    pub calls: u64,
    pub devices: u32,
    pub seconds: f64,
    pub compute_seconds: f64,
    /// Time spent waiting for communication.
    pub exposed_seconds: f64,
    /// Time during which communication was hidden behind compute.
    pub overlapped_seconds: f64,
    /// Matrix FLOPs, without padding.
    pub flops: f64,
    pub peak_hbm_bytes: u64,
    pub ops: Vec<Op>,
}

/// One op of a program. Figures are for one device, summed over one call of the program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Op {
    pub name: String,
    /// What the summary groups by: `matmul`, `all_reduce`, ...
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// How often it runs in one call of the program.
    pub calls: u64,
    /// How long it held the device: for a collective, the part that was not hidden.
    pub seconds: f64,
    /// How long its transfers took, hidden or not.
    pub in_flight_seconds: f64,
    pub flops: f64,
    pub hbm_bytes: u64,
    /// The bytes that it put into collectives.
    pub collective_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    pub file: String,
    pub line: u32,
}

impl Record {
    /// The record of an emulated run on `hardware`, with nothing in it yet.
    pub fn new(hardware: &Hardware) -> Self {
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            backend: "emulated".to_owned(),
            hardware: hardware.into(),
            ..Self::default()
        }
    }

    pub fn set_metric(&mut self, name: &str, value: impl Into<Value>) {
        self.metrics.insert(name.to_owned(), value.into());
    }

    /// The metric called `name`, if it is a number.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.metrics.get(name)?.as_f64()
    }

    /// False only when the run found that the workload needs more HBM than there is.
    pub fn fits(&self) -> bool {
        self.metrics.get("fits") != Some(&Value::Bool(false))
    }
}

impl Program {
    /// The fraction of a device's peak FLOP/s that the program reaches.
    pub fn utilisation(&self, hardware: &HardwareRecord) -> f64 {
        let possible = self.seconds * hardware.device_flops_per_second;
        if possible > 0.0 { self.flops / possible } else { 0.0 }
    }
}

impl From<&Hardware> for HardwareRecord {
    fn from(hardware: &Hardware) -> Self {
        let (chip, catalogue) = (hardware.chip(), hardware.generation().spec());
        let changed = chip.differences_from(catalogue).into_iter();
        Self {
            slice: hardware.slice_name(),
            generation: hardware.generation().name().to_owned(),
            topology: hardware.topology(),
            twisted: hardware.is_twisted(),
            slices: hardware.slices(),
            chips: hardware.chip_count(),
            devices: hardware.device_count(),
            hosts: hardware.host_count(),
            device_flops_per_second: chip.device_flops(),
            device_hbm_bytes_per_second: chip.device_hbm_bandwidth().0,
            device_hbm_bytes: chip.usable_hbm().0,
            overrides: changed.map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }
}
