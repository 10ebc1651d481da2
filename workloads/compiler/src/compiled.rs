//! What the compiler hands back. Its ids are those of the module that it was given.

use std::sync::Arc;

use tpusim_core::{Bytes, Generation, Plan};
use tpusim_ir::{Layout, LocationId, MemoryKind, Module, OpId, Sharding, TensorType};

use crate::graph::Graph;

/// A program as the TPU compiler would make it. Sizes and work are those of one device.
#[derive(Clone, Debug)]
pub struct Compiled {
    pub parameters: Vec<Placed>,
    pub results: Vec<Placed>,
    /// For each parameter, the result that takes over its buffer.
    pub aliases: Vec<Option<usize>>,
    pub plan: Plan,
    /// What a launch must bind, indexed by the plan's parameters.
    pub unknowns: Vec<Unknown>,
    /// Indexed by the plan's tags.
    pub ops: Vec<OpSummary>,
    pub memory: Memory,
    pub cost: Cost,
    /// What the program's author probably did not intend.
    pub warnings: Vec<String>,
    /// What the times rest on or leave out, whatever is bound to the unknowns.
    pub assumptions: Vec<String>,
    pub(crate) graph: Graph,
    pub(crate) generation: Generation,
    pub(crate) reserved: Bytes,
}

/// A parameter or a result as each device holds it.
#[derive(Clone, Debug)]
pub struct Placed {
    /// Closed. `None` is replication.
    pub sharding: Option<Arc<Sharding>>,
    pub tile: TensorType,
    pub layout: Layout,
    /// With padding.
    pub bytes: Bytes,
    pub memory: MemoryKind,
}

/// A number that only running the program can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unknown {
    /// The `while`, `case` or kernel.
    pub op: OpId,
    pub kind: UnknownKind,
    /// One trip, or the slowest arm.
    pub assumed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnknownKind {
    Trips,
    Branch,
    /// What a Pallas kernel's steps do. [`Compiled::plan_for`] binds it, and the plan's parameter is idle.
    Steps,
}

/// A kernel or a transfer. Work and bytes are for one execution.
#[derive(Clone, Debug)]
pub struct OpSummary {
    /// The op that it is named after or was added for; `None` for a copy of a parameter.
    pub op: Option<OpId>,
    pub location: LocationId,
    /// `matmul`, `loop fusion`, `data formatting`, `all-gather`, `to host`, `not timed`, ...
    pub kind: &'static str,
    /// Executions in one launch, with the unknowns as assumed.
    pub count: f64,
    pub flops: f64,
    pub hbm_bytes: Bytes,
    /// To other devices.
    pub sent_bytes: Bytes,
    /// The mesh axes of a collective that the compiler added.
    pub axes: Option<Arc<str>>,
    /// Whether its transfer leaves the slice.
    pub crosses_slices: bool,
    /// Why the compiler added it.
    pub reason: Option<&'static str>,
    /// False if its work is unknown, so that it takes no time in the plan.
    pub timed: bool,
    /// One device's part of its first result.
    pub tile: Option<TensorType>,
    /// The matrix units' load, with padding and every pass.
    pub mxu_flops: f64,
    /// The share of the arrays that it touches that is padding.
    pub padding: f64,
    /// The HBM in use while it runs, arguments aside.
    pub live_bytes: Bytes,
}

/// One device's memory. `peak` is `arguments + outputs - aliased + temporaries`.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub arguments: Bytes,
    pub outputs: Bytes,
    /// The outputs that take over donated arguments.
    pub aliased: Bytes,
    pub temporaries: Bytes,
    /// The most that the program holds in host memory, which no other figure includes.
    pub host: Bytes,
    pub peak: Bytes,
    /// The HBM that programs can use.
    pub limit: Bytes,
    /// What is in HBM at the peak, largest first.
    pub buffers: Vec<Buffer>,
}

#[derive(Clone, Debug)]
pub struct Buffer {
    pub ty: TensorType,
    /// `None` is the default.
    pub layout: Option<Arc<Layout>>,
    pub bytes: Bytes,
    pub unpadded: Bytes,
    pub kind: BufferKind,
    /// Whether a transfer fills it, as an all-gather does for `op`.
    pub is_received: bool,
    pub op: Option<OpId>,
    pub location: LocationId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    /// With the parameter's index.
    Argument(usize),
    Output,
    Temporary,
}

/// One device's totals for one launch, with loops counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub flops: f64,
    pub transcendentals: f64,
    /// In HBM.
    pub bytes_accessed: f64,
    pub sent_bytes: f64,
}

impl Compiled {
    /// The plan's parameters when nothing was observed.
    pub fn assumed_parameters(&self) -> Vec<u64> {
        self.unknowns.iter().map(|unknown| unknown.assumed).collect()
    }

    /// Assumes this many trips of each loop whose count is unknown. The summaries keep to one.
    pub fn assume_trips(&mut self, trips: u64) {
        let loops = self.unknowns.iter_mut().filter(|unknown| unknown.kind == UnknownKind::Trips);
        loops.for_each(|unknown| unknown.assumed = trips);
    }

    /// The sentence to list when unknown `index` is left as assumed.
    pub fn describe_assumption(&self, module: &Module, index: usize) -> String {
        let Unknown { op, kind, assumed } = self.unknowns[index];
        let op = module.describe(op);
        match kind {
            UnknownKind::Trips => {
                format!("the trips of the {op} depend on data; it is timed with {assumed}")
            }
            UnknownKind::Steps => format!(
                "the steps of the {op} depend on data; a mask is taken to skip a third of the blocks, any other branch counts half, and a loop once"
            ),
            UnknownKind::Branch => {
                format!("the {op} depends on data; its slowest branch, number {assumed}, is timed")
            }
        }
    }
}

impl Placed {
    pub(crate) fn is_on_host(&self) -> bool {
        self.memory != MemoryKind::Device
    }
}

impl Memory {
    pub fn fits(&self) -> bool {
        self.peak <= self.limit
    }
}
