//! Builds a plan step by step, and decides where each step goes: loop invariants move out of their
//! loops, and what `--shapes-only` leaves unknown gets no kernel at all.

mod simplify;

use std::ops::Index;

use rustc_hash::FxHashMap;
use tpusim_ir::{Dims, OpId, TensorType};

pub(crate) use self::simplify::inverse;
use super::{Block, Op, Role, Slot, Slots, Step, Use};
use crate::error::Result;
use crate::fused::Element;
use crate::options::Options;
use crate::run::Call;
use crate::tensor::{Layout, Tensor};

/// A larger invariant stays in its loop, where it may be fused and never stored.
const HOISTED_BYTES: usize = 16 << 20;

pub(crate) struct Graph {
    types: Vec<TensorType>,
    definitions: Vec<Definition>,
    /// The scope in which each slot is written.
    depths: Vec<u16>,
    /// The open blocks, outermost first.
    scopes: Vec<(Scope, Vec<Step>)>,
    splats: FxHashMap<(TensorType, u128), Slot>,
    pub(crate) options: Options,
    /// The op that new steps are attributed to.
    pub(crate) source: Option<OpId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Steps may move out of it.
    Loop,
    Closed,
}

/// What simplifications need to know of a value.
#[derive(Clone)]
pub(crate) enum Definition {
    Splat(u128),
    /// A scalar that is computed from the device's number alone.
    PerDevice(Box<Tensor>),
    Iota(usize),
    Unknown,
    Broadcast(Slot, Dims),
    /// The same elements with other dimensions of size 1.
    Alias(Slot),
    /// An elementwise op with one operand, or with two.
    Single(Element, Slot),
    Pair(Element, [Slot; 2]),
    Other,
}

impl Index<Slot> for Graph {
    type Output = TensorType;

    fn index(&self, slot: Slot) -> &TensorType {
        &self.types[slot.index()]
    }
}

impl Graph {
    pub(crate) fn new(options: Options) -> Self {
        Self {
            types: Vec::new(),
            definitions: Vec::new(),
            depths: Vec::new(),
            scopes: Vec::new(),
            splats: FxHashMap::default(),
            options,
            source: None,
        }
    }

    pub(super) fn into_types(self) -> Vec<TensorType> {
        self.types
    }

    pub(super) fn slot_count(&self) -> usize {
        self.types.len()
    }

    pub(crate) fn definition(&self, slot: Slot) -> &Definition {
        &self.definitions[slot.index()]
    }

    fn is_unknown(&self, slot: Slot) -> bool {
        matches!(self.definition(slot), Definition::Unknown)
    }

    /// How many blocks enclose the one that writes `slot`.
    pub(crate) fn depth(&self, slot: Slot) -> usize {
        self.depths[slot.index()].into()
    }

    pub(crate) fn open(&mut self, scope: Scope) {
        self.scopes.push((scope, Vec::new()));
    }

    pub(crate) fn close(&mut self, parameters: &[Slot], results: &[Slot]) -> Block {
        let steps = self.scopes.pop().map(|scope| scope.1).unwrap_or_default();
        let results = results.iter().map(|&slot| Use { slot, last: false }).collect();
        Block { parameters: parameters.to_vec(), steps, results, ..Block::default() }
    }

    /// A parameter of the innermost block.
    pub(crate) fn parameter(&mut self, ty: TensorType) -> Slot {
        self.slot(ty, self.scopes.len() - 1)
    }

    fn slot(&mut self, ty: TensorType, depth: usize) -> Slot {
        self.types.push(ty);
        self.definitions.push(Definition::Other);
        self.depths.push(depth as u16);
        Slot(self.types.len() as u32 - 1)
    }

    fn place(
        &mut self,
        depth: usize,
        op: Op,
        inputs: &[Slot],
        types: &[TensorType],
        blocks: Vec<Block>,
    ) -> Slots {
        let outputs: Slots = types.iter().map(|ty| self.slot(ty.clone(), depth)).collect();
        self.scopes[depth]
            .1
            .push(Step { blocks, ..Step::new(op, inputs, outputs.clone(), self.source) });
        outputs
    }

    /// Appends a step that must stay where it is, and must run on unknown operands too.
    pub(crate) fn pinned(
        &mut self,
        op: Op,
        inputs: &[Slot],
        types: &[TensorType],
        blocks: Vec<Block>,
    ) -> Slots {
        self.place(self.scopes.len() - 1, op, inputs, types, blocks)
    }

    /// Appends a function of its operands.
    pub(crate) fn pure(
        &mut self,
        op: Op,
        inputs: &[Slot],
        types: &[TensorType],
        blocks: Vec<Block>,
    ) -> Slots {
        if types.iter().all(|ty| ty.element_count() == 0) {
            return types.iter().map(|ty| self.splat(ty.clone(), 0)).collect();
        }
        if inputs.iter().any(|&input| self.is_unknown(input))
            || !types.iter().all(|ty| self.options.keeps(ty))
        {
            return types.iter().map(|ty| self.unknown(ty.clone())).collect();
        }
        let light = matches!(op, Op::Broadcast(_) | Op::View(_))
            || types.iter().all(|ty| ty.host_bytes() <= HOISTED_BYTES);
        let floor = self
            .scopes
            .iter()
            .rposition(|scope| scope.0 == Scope::Closed || !light || !blocks.is_empty());
        let depth = inputs.iter().map(|&input| self.depth(input)).chain(floor).max();
        self.place(depth.unwrap_or(0), op, inputs, types, blocks)
    }

    fn single(&mut self, op: Op, inputs: &[Slot], ty: TensorType, definition: Definition) -> Slot {
        let slot = self.pure(op, inputs, &[ty], Vec::new())[0];
        if matches!(self.definition(slot), Definition::Other) {
            self.definitions[slot.index()] = definition;
        }
        slot
    }

    fn leaf(&mut self, op: Op, ty: TensorType, definition: Definition) -> Slot {
        let (op, definition) = if self.options.keeps(&ty) {
            (op, definition)
        } else {
            (Op::Unknown, Definition::Unknown)
        };
        let slot = self.place(0, op, &[], &[ty], Vec::new())[0];
        self.definitions[slot.index()] = definition;
        slot
    }

    pub(crate) fn unknown(&mut self, ty: TensorType) -> Slot {
        self.leaf(Op::Unknown, ty, Definition::Unknown)
    }

    /// Appends a kernel that deals with lanes itself.
    pub(crate) fn kernel(
        &mut self,
        inputs: &[Slot],
        ty: TensorType,
        run: impl Fn(&mut Call) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Slot {
        self.kernel_as(Role::Function, inputs, ty, run)
    }

    /// Like `kernel`, for one that would rather write over its first operand.
    pub(crate) fn update(
        &mut self,
        inputs: &[Slot],
        run: impl Fn(&mut Call) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Slot {
        self.kernel_as(Role::Update, inputs, self[inputs[0]].clone(), run)
    }

    pub(crate) fn kernel_as(
        &mut self,
        role: Role,
        inputs: &[Slot],
        ty: TensorType,
        run: impl Fn(&mut Call) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Slot {
        let run =
            Box::new(move |call: &mut Call| run(call).map(|result| call.results.push(result)));
        self.single(Op::Kernel { run, role }, inputs, ty, Definition::Other)
    }

    /// Appends a kernel that takes lanes as leading dimensions, and is told how many there are.
    pub(crate) fn batched(
        &mut self,
        inputs: &[Slot],
        types: &[TensorType],
        blocks: Vec<Block>,
        run: impl Fn(&mut Call, usize) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Slots {
        let run = Box::new(move |call: &mut Call| call.batched(&run));
        self.pure(Op::Kernel { run, role: Role::Function }, inputs, types, blocks)
    }

    /// Appends a view: `change` gets the operand's layout and its number of lanes.
    pub(crate) fn view(
        &mut self,
        x: Slot,
        dims: &[usize],
        change: impl Fn(&mut Layout, usize) + Send + Sync + 'static,
    ) -> Slot {
        if let Definition::Splat(bits) = *self.definition(x) {
            return self.splat(self[x].with_dims(dims), bits);
        }
        self.single(Op::View(Box::new(change)), &[x], self[x].with_dims(dims), Definition::Other)
    }
}
