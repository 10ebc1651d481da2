//! The program that one device runs, in the form that the passes after partitioning work on.
//!
//! It keeps only what time and memory depend on: the arrays, who makes and reads them, and each
//! node's work and way of touching memory.

use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;
use tpusim_core::{Count, Parameter, Transfer, Work};
use tpusim_ir::{Layout, OpId, TensorType};

#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub arrays: PrimaryMap<ArrayId, Array>,
    pub nodes: PrimaryMap<NodeId, Node>,
    /// The first is the entry, and a block comes before those inside it.
    pub blocks: PrimaryMap<BlockId, Block>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ArrayId(u32);
entity_impl!(ArrayId, "%");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct NodeId(u32);
entity_impl!(NodeId, "node");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BlockId(u32);
entity_impl!(BlockId, "block");

pub(crate) const ENTRY: BlockId = BlockId(0);

#[derive(Clone, Debug)]
pub(crate) struct Array {
    pub ty: TensorType,
    /// With padding.
    pub bytes: u64,
    /// `None` is the default.
    pub layout: Option<Arc<Layout>>,
    pub space: Space,
    pub block: BlockId,
    /// `None` for a block's parameter.
    pub producer: Option<NodeId>,
    /// The array whose memory this one is in: itself, unless it is a view or is made in place.
    pub buffer: ArrayId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Hbm,
    /// VMEM, or any other memory on the chip.
    OnChip,
    Host,
}

impl Array {
    pub fn is_scalar(&self) -> bool {
        self.ty.dims.iter().all(|&extent| extent == 1)
    }

    /// The elements that the vector unit goes through, padding included.
    pub fn lanes(&self) -> f64 {
        self.bytes as f64 * 8.0 / self.ty.dtype.bits().max(1) as f64
    }

    pub fn unpadded_bytes(&self) -> u64 {
        (self.ty.element_count() * self.ty.dtype.bits()).div_ceil(8) as u64
    }
}

pub(crate) type Arrays = SmallVec<[ArrayId; 4]>;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub role: Role,
    /// The op that it comes from, or that it was added for.
    pub op: Option<OpId>,
    /// In an optimized program, the fusion that it is part of.
    pub fusion: Option<OpId>,
    pub inputs: Arrays,
    pub outputs: Arrays,
    /// Beyond reading the inputs and writing the outputs once.
    pub work: Work,
    /// Without padding, and counting a product once however many passes it takes.
    pub flops: f64,
    pub has_side_effect: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Role {
    /// Memory that takes the device no time to fill: a constant, or an uninitialised array.
    Allocate,
    /// The output is the input's memory in another shape.
    View,
    /// Each output is its input, and nothing fuses across.
    Barrier,
    /// Each output element comes from a few input elements, or from none.
    Map,
    /// A map that only moves elements.
    Move,
    /// Reads only as much of its first input as it outputs.
    Slice,
    /// Writes its second input into its first, in place.
    Update,
    Reduce,
    Matmul,
    Gather,
    /// Works in place on the first of its inputs, one for each output.
    Scatter,
    /// A kernel that nothing fuses with, such as a sort. The pairs are outputs and the inputs
    /// that they overwrite.
    Alone(&'static str, Vec<(usize, usize)>),
    /// An op whose work is unknown.
    Untimed(Vec<(usize, usize)>),
    Transfer(Box<Movement>),
    /// Its first inputs are carried in place, one for each output; the body captures the rest.
    Loop {
        body: BlockId,
        trips: Count,
    },
    Branch {
        arms: Vec<BlockId>,
        selector: Parameter,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Movement {
    pub transfer: Transfer,
    pub route: Route,
    /// Why the compiler added it; `None` if the program asks for it.
    pub reason: Option<&'static str>,
}

/// What the scheduler and the reader need to know of the way that a transfer takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Route {
    /// Transfers with the same channel share links.
    pub channel: u64,
    pub crosses_slices: bool,
    /// The names of the mesh axes.
    pub axes: Option<Arc<str>>,
}

impl Node {
    /// A node that comes from no op and has no work of its own.
    pub fn new(role: Role, inputs: Arrays, outputs: Arrays) -> Self {
        let (op, fusion, work) = (None, None, Work::default());
        Self { role, op, fusion, inputs, outputs, work, flops: 0.0, has_side_effect: false }
    }

    /// Each output that overwrites an input, with that input, as indices.
    pub fn overwrites(&self) -> impl Iterator<Item = (usize, usize)> {
        let (leading, listed) = match &self.role {
            Role::Update | Role::Scatter | Role::Loop { .. } => (self.outputs.len(), &[][..]),
            Role::Alone(_, pairs) | Role::Untimed(pairs) => (0, &pairs[..]),
            _ => (0, &[][..]),
        };
        (0..leading).map(|index| (index, index)).chain(listed.iter().copied())
    }

    pub fn is_view(&self) -> bool {
        matches!(self.role, Role::View | Role::Barrier)
    }

    pub fn blocks(&self) -> &[BlockId] {
        match &self.role {
            Role::Loop { body, .. } => std::slice::from_ref(body),
            Role::Branch { arms, .. } => arms,
            _ => &[],
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Block {
    pub parameters: Vec<ArrayId>,
    pub nodes: Vec<NodeId>,
    /// A loop's body returns what it carries, and then its condition.
    pub results: Vec<ArrayId>,
    /// Whether it is the body of a loop that may run more than once.
    pub repeats: bool,
    /// From fusion on.
    pub kernels: Vec<Kernel>,
    /// From scheduling on. In a loop, a wait may come before its start: it is for the last trip's.
    pub order: Vec<Event>,
    /// From the memory pass on: the HBM that the block itself holds at each event.
    pub held: Vec<u64>,
}

/// Nodes that run as one, passing nothing between them through memory.
#[derive(Clone, Debug)]
pub(crate) struct Kernel {
    pub class: Class,
    /// The node that it is named after.
    pub hero: NodeId,
    /// Each array with the bytes of it that are touched.
    pub reads: SmallVec<[(ArrayId, u64); 4]>,
    pub writes: SmallVec<[(ArrayId, u64); 2]>,
    /// Without `reads` and `writes`, whose cost depends on the memory that they end up in.
    pub work: Work,
    pub flops: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Takes no time: views, allocations, scalar arithmetic and indexing of host memory.
    Free,
    Loop,
    Matmul,
    Alone,
    Transfer,
    Control,
}

/// A step of a schedule, with the index of a kernel of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// For a transfer, its start.
    Run(usize),
    Wait(usize),
}

impl Graph {
    /// A kernel's work with its traffic to and from HBM.
    pub fn work(&self, kernel: &Kernel) -> Work {
        let in_hbm = |touched: &[(ArrayId, u64)]| {
            let is_in_hbm = |array: &Array| {
                array.space == Space::Hbm && self.arrays[array.buffer].space == Space::Hbm
            };
            let touched = touched.iter().filter(|(array, _)| is_in_hbm(&self.arrays[*array]));
            touched.fold(0u64, |sum, (_, bytes)| sum.saturating_add(*bytes))
        };
        let (read, written) = (in_hbm(&kernel.reads), in_hbm(&kernel.writes));
        let mut work = Work::default();
        (work.hbm_bytes.0, work.hbm_written.0) = (read.saturating_add(written), written);
        work += &kernel.work;
        work
    }

    pub fn movement(&self, kernel: &Kernel) -> Option<&Movement> {
        match &self.nodes[kernel.hero].role {
            Role::Transfer(movement) => Some(movement),
            _ => None,
        }
    }
}
