//! What a module becomes: blocks of steps over numbered slots.
//!
//! `ops` builds a [`Graph`]; this module removes what is dead, fuses elementwise steps and marks
//! each value's last use, which is what lets kernels write in place.

mod fuse;
mod graph;
mod idioms;
mod liveness;

use std::sync::Arc;

use smallvec::SmallVec;
use tpusim_ir::{Dims, Module, OpId, TensorType};

pub(crate) use self::graph::{Definition, Graph, Scope, inverse};
use crate::error::{Error, Result};
use crate::fused::{Element, Fusion, Monoid};
use crate::ops::Dense;
use crate::options::Options;
use crate::run::Call;
use crate::tensor::{Layout, Sizes, Tensor};

pub(crate) struct Plan {
    pub(crate) main: Block,
    /// Of each slot.
    pub(crate) types: Vec<TensorType>,
    pub(crate) module: Arc<Module>,
    /// The devices, as the lanes of a value that differs among them.
    pub(crate) grid: Sizes,
    pub(crate) options: Options,
}

/// Holds one value while a plan runs. Slots are numbered across all blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Slot(u32);

impl Slot {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

pub(crate) type Slots = SmallVec<[Slot; 4]>;

#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub(crate) slot: Slot,
    /// The value may be moved out of its slot.
    pub(crate) last: bool,
}

#[derive(Default)]
pub(crate) struct Block {
    pub(crate) parameters: Vec<Slot>,
    pub(crate) steps: Vec<Step>,
    pub(crate) results: Vec<Use>,
    /// Values that the block owns and never reads.
    pub(crate) unused: Slots,
    /// Values of enclosing blocks that it reads.
    pub(crate) captures: Slots,
}

pub(crate) struct Step {
    pub(crate) op: Op,
    pub(crate) inputs: SmallVec<[Use; 3]>,
    pub(crate) outputs: Slots,
    pub(crate) blocks: Vec<Block>,
    /// Captures and outputs that nothing reads after this step.
    pub(crate) dead: Slots,
    pub(crate) source: Option<OpId>,
}

/// Takes a call's operands and pushes its results.
pub(crate) type Kernel = Box<dyn Fn(&mut Call) -> Result<()> + Send + Sync>;

/// Changes a layout that has this many lanes.
pub(crate) type ViewChange = Box<dyn Fn(&mut Layout, usize) + Send + Sync>;

/// What the plan knows of a kernel.
pub(crate) enum Role {
    Function,
    /// It runs even if its results are unused.
    Effect,
    /// It would rather write over its first operand.
    Update,
    /// A dynamic slice, with the dimension of each index.
    Slice(Dims),
    UpdateSlice(Dims),
    Concatenate(usize),
    Product(Arc<Dense>),
}

pub(crate) enum Op {
    Constant(Box<Tensor>),
    Splat(u128),
    Iota(usize),
    Unknown,
    Broadcast(Dims),
    Reshape,
    View(ViewChange),
    /// Exists only until fusion.
    Element(Element),
    /// Exists only until fusion.
    Reduce(Box<(Monoid, Dims)>),
    Fused(Box<Fusion>),
    Kernel {
        run: Kernel,
        role: Role,
    },
    /// The condition has no parameters of its own: it reads the body's.
    While,
    Case,
    Send(Transfer),
    Recv(Transfer),
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) channel: i64,
    /// `None` if every device takes part.
    pub(crate) partition: Option<usize>,
}

impl Plan {
    pub(crate) fn new(
        graph: Graph,
        mut main: Block,
        module: Arc<Module>,
        grid: Sizes,
        options: Options,
    ) -> Result<Self> {
        liveness::prune(&mut main);
        fuse::fuse(&graph, &module, &mut main)?;
        liveness::prune(&mut main);
        liveness::mark_last_uses(&mut main, &[]);
        Ok(Self { main, types: graph.into_types(), module, grid, options })
    }
}

impl Step {
    fn new(op: Op, inputs: &[Slot], outputs: Slots, source: Option<OpId>) -> Self {
        let inputs = inputs.iter().map(|&slot| Use { slot, last: false }).collect();
        Self { op, inputs, outputs, blocks: Vec::new(), dead: Slots::new(), source }
    }

    /// The slots that the step's blocks read from outside it.
    pub(crate) fn captures(&self) -> impl Iterator<Item = Slot> {
        let carried =
            if matches!(self.op, Op::While) { &self.blocks[1].parameters[..] } else { &[] };
        // Slots are numbered as they are made, and a loop's parameters are made together.
        let is_carried = move |slot: &Slot| {
            carried
                .first()
                .zip(carried.last())
                .is_some_and(|(first, last)| (first..=last).contains(&slot))
        };
        self.blocks
            .iter()
            .flat_map(|block| block.captures.iter().copied())
            .filter(move |slot| !is_carried(slot))
    }

    /// Adds the step's op to an error.
    #[cold]
    pub(crate) fn locate(&self, error: Error, module: &Module) -> Error {
        error.at(|| self.source.map_or_else(|| module.name.clone(), |op| module.describe(op)))
    }

    fn reads(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().map(|input| input.slot).chain(self.captures())
    }
}

impl Op {
    pub(crate) fn updates_in_place(&self) -> bool {
        matches!(self, Self::Kernel { role: Role::Update | Role::UpdateSlice(_), .. })
    }

    /// Control flow runs even if its results are unused, since timing needs to know what it did.
    fn is_pinned(&self) -> bool {
        matches!(self, Self::While | Self::Case | Self::Send(_) | Self::Recv(_))
            || matches!(self, Self::Kernel { role: Role::Effect, .. })
    }
}
