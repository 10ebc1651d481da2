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
    /// Curves that the workload gives: latency against load, a frontier, goodput.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<Chart>,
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
    /// How often it was compiled, or loaded from a cache.
    pub compiles: u64,
    pub memory: Memory,
    pub ops: Vec<Op>,
    /// One call, for a run's longest programs only. It may stop short of the call's end.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Span>,
    /// When its first calls began, in a record of part of a run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub start_seconds: Vec<f64>,
}

/// One device's HBM. The peak is arguments + outputs - aliased + temporaries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub argument_bytes: u64,
    pub output_bytes: u64,
    /// The outputs that take over donated arguments.
    pub aliased_bytes: u64,
    pub temporary_bytes: u64,
    /// The largest buffers at the peak.
    pub buffers: Vec<Buffer>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Buffer {
    /// An argument's path, or the name of the op that makes it.
    pub name: String,
    /// `argument`, `donated argument`, `output` or `temporary`.
    pub kind: String,
    pub tile: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    pub bytes: u64,
    pub padding_bytes: u64,
}

/// An interval of a call: the index of its op, its lane, its start and its length in seconds, and
/// how many times it stands for, since a loop's later trips have no spans of their own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span(pub usize, pub Lane, pub f64, pub f64, pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lane {
    Compute,
    /// The device waits for one of the transfers below.
    Wait,
    Ici,
    Dcn,
    Host,
}

/// An axis is named like a metric, with its unit last: `ttft_seconds`, `cost_usd`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chart {
    pub title: String,
    pub x: String,
    pub y: String,
    pub series: Vec<Series>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    pub name: String,
    /// Whether the points lie on a curve, in order.
    pub is_joined: bool,
    pub points: Vec<[f64; 2]>,
    /// One for each point, or none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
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
    /// For a collective, whose line is often in a small helper: the line that called that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<Source>,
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
    /// The type of its result in the program as written, and one device's part of that.
    pub shape: String,
    pub tile: String,
    /// For a matmul: its operands' element types, and its precision if that is not the default.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub precision: String,
    /// The matrix units' load, with padding and every pass.
    pub mxu_flops: f64,
    /// The share of the arrays that it touches that is padding.
    pub padding: f64,
    /// The HBM in use while it runs.
    pub live_hbm_bytes: u64,
    /// For a collective that the compiler added: its mesh axes, and why it is there.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub axes: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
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

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

impl Program {
    /// The time of all its calls.
    pub fn total_seconds(&self) -> f64 {
        self.calls as f64 * self.seconds
    }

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
