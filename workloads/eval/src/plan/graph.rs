//! Builds a plan step by step, simplifying as it goes: constants fold, loop invariants move out of
//! their loops, and what `--shapes-only` leaves unknown gets no kernel at all.

use std::ops::Index;

use rustc_hash::FxHashMap;
use tpusim_ir::{BinaryOp, DType, Dims, OpId, TensorType};

use super::{Block, Op, Role, Slot, Slots, Step, Use};
use crate::error::{Error, Result};
use crate::fused::{self, Element, Monoid, squeezed};
use crate::options::Options;
use crate::run::Call;
use crate::tensor::Tensor;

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

    pub(crate) fn is_unknown(&self, slot: Slot) -> bool {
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

    pub(crate) fn splat(&mut self, ty: TensorType, bits: u128) -> Slot {
        let key = (ty, bits);
        if let Some(&slot) = self.splats.get(&key) {
            return slot;
        }
        let slot = self.leaf(Op::Splat(bits), key.0.clone(), Definition::Splat(bits));
        *self.splats.entry(key).or_insert(slot)
    }

    pub(crate) fn iota(&mut self, ty: TensorType, dimension: usize) -> Result<Slot> {
        if ty.dims[dimension] == 1 || ty.element_count() == 0 {
            let zero = self.splat(ty.with_dtype(DType::U32), 0);
            return self.convert(zero, ty.dtype);
        }
        // Fusions count in 32 bits, which only integers that narrow cannot tell.
        let wraps = ty.dtype.is_integer() && ty.dtype.bits() <= 32;
        if ty.dims[dimension] > 1 << 32 && !wraps && self.options.keeps(&ty) {
            return Err(Error::unimplemented(format!(
                "an iota of {ty} counts more than {} elements. Pass --shapes-only to run without its values",
                1u64 << 32
            )));
        }
        Ok(self.leaf(Op::Iota(dimension), ty, Definition::Iota(dimension)))
    }

    pub(crate) fn constant(&mut self, tensor: Tensor) -> Slot {
        let ty = TensorType::new(tensor.dtype, tensor.shape());
        let definition = match (tensor.lanes, ty.element_count()) {
            (0, 1) => return self.splat(ty, tensor.bits_at(tensor.layout.offset)),
            (_, 1) => Definition::PerDevice(Box::new(tensor.clone())),
            _ => Definition::Other,
        };
        self.leaf(Op::Constant(Box::new(tensor)), ty, definition)
    }

    /// `dimensions` says where each of the operand's dimensions goes among `dims`.
    pub(crate) fn broadcast(&mut self, x: Slot, dims: &[usize], dimensions: &[usize]) -> Slot {
        let ty = self[x].with_dims(dims);
        match self.definition(x).clone() {
            Definition::Splat(bits) => self.splat(ty, bits),
            _ if ty.element_count() == self[x].element_count() && dimensions.is_sorted() => {
                self.reshape(x, dims)
            }
            Definition::Broadcast(source, inner) => self.broadcast(
                source,
                dims,
                &inner.iter().map(|&dim| dimensions[dim]).collect::<Dims>(),
            ),
            _ => self.single(
                Op::Broadcast(dimensions.into()),
                &[x],
                ty,
                Definition::Broadcast(x, dimensions.into()),
            ),
        }
    }

    pub(crate) fn transpose(&mut self, x: Slot, permutation: &[usize]) -> Slot {
        let dims: Dims = permutation.iter().map(|&dim| self[x].dims[dim]).collect();
        self.broadcast(x, &dims, &inverse(permutation))
    }

    pub(crate) fn reshape(&mut self, x: Slot, dims: &[usize]) -> Slot {
        let ty = self[x].with_dims(dims);
        match *self.definition(x) {
            _ if self[x] == ty => x,
            Definition::Splat(bits) => self.splat(ty, bits),
            Definition::Alias(source) => self.reshape(source, dims),
            _ if squeezed(&self[x].dims) == squeezed(dims) => {
                self.single(Op::Reshape, &[x], ty, Definition::Alias(x))
            }
            _ => self.single(Op::Reshape, &[x], ty, Definition::Other),
        }
    }

    /// The operands have one shape, or are scalars.
    pub(crate) fn element(
        &mut self,
        element: Element,
        operands: &[Slot],
        dtype: DType,
    ) -> Result<Slot> {
        let shaped = operands.iter().map(|&operand| &self[operand]).max_by_key(|ty| ty.rank());
        let ty = TensorType::new(dtype, shaped.map_or(&[], |ty| &ty.dims));
        let operands: Slots = operands
            .iter()
            .map(|&x| if self[x].rank() < ty.rank() { self.broadcast(x, &ty.dims, &[]) } else { x })
            .collect();
        if let Some(folded) = self.fold(element, &operands, dtype)? {
            let scalar = self.constant(folded);
            return Ok(self.broadcast(scalar, &ty.dims, &[]));
        }
        if let Some(operand) = self.unchanged(element, &operands) {
            return Ok(operand);
        }
        let (element, operands) =
            self.shorter(element, &operands, dtype).unwrap_or((element, operands));
        let definition = match operands[..] {
            [x] => Definition::Single(element, x),
            [a, b] => Definition::Pair(element, [a, b]),
            _ => Definition::Other,
        };
        Ok(self.single(Op::Element(element), &operands, ty, definition))
    }

    /// The op's value, if its operands are constant. This is how an axis index, which JAX computes
    /// from the partition's number, comes to vary along its own axis only.
    fn fold(&self, element: Element, operands: &[Slot], dtype: DType) -> Result<Option<Tensor>> {
        let constant = |slot: &Slot| {
            matches!(self.definition(*slot), Definition::Splat(_) | Definition::PerDevice(_))
        };
        if !operands.iter().all(constant) {
            return Ok(None);
        }
        let scalar = |&slot: &Slot| match self.definition(slot) {
            Definition::PerDevice(tensor) => tensor.as_ref().clone().reshape(&[]),
            Definition::Splat(bits) => Tensor::splat(self[slot].dtype, &[], *bits),
            _ => unreachable!("the operands are constant"),
        };
        let scalars = operands.iter().map(scalar).collect::<Result<Vec<_>>>()?;
        fused::apply(element, &scalars.iter().collect::<Vec<_>>(), dtype)?
            .merge_equal_lanes()
            .map(Some)
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Slot, b: Slot) -> Result<Slot> {
        self.element(Element::Binary(op), &[a, b], self[a].dtype)
    }

    pub(crate) fn compare(
        &mut self,
        direction: tpusim_ir::Comparison,
        a: Slot,
        b: Slot,
    ) -> Result<Slot> {
        self.element(Element::Compare { direction, total_order: false }, &[a, b], DType::Pred)
    }

    pub(crate) fn select(&mut self, test: Slot, a: Slot, b: Slot) -> Result<Slot> {
        self.element(Element::Select, &[test, a, b], self[a].dtype)
    }

    pub(crate) fn convert(&mut self, x: Slot, dtype: DType) -> Result<Slot> {
        if self[x].dtype == dtype { Ok(x) } else { self.element(Element::Convert, &[x], dtype) }
    }

    /// The totals, in the monoid's class.
    pub(crate) fn reduce(&mut self, monoid: Monoid, x: Slot, dimensions: &[usize]) -> Result<Slot> {
        let dims: Dims = (0..self[x].rank())
            .filter(|dim| !dimensions.contains(dim))
            .map(|dim| self[x].dims[dim])
            .collect();
        let (ty, x) = (TensorType::new(monoid.class, &dims), self.convert(x, monoid.class)?);
        Ok(match dimensions.iter().map(|&dim| self[x].dims[dim]).product() {
            0usize => self.splat(ty, monoid.identity),
            1 => self.reshape(x, &dims),
            _ => self.single(
                Op::Reduce(Box::new((monoid, dimensions.into()))),
                &[x],
                ty,
                Definition::Other,
            ),
        })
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
        change: impl Fn(&mut crate::tensor::Layout, usize) + Send + Sync + 'static,
    ) -> Slot {
        if let Definition::Splat(bits) = *self.definition(x) {
            return self.splat(self[x].with_dims(dims), bits);
        }
        self.single(Op::View(Box::new(change)), &[x], self[x].with_dims(dims), Definition::Other)
    }
}

pub(crate) fn inverse(permutation: &[usize]) -> Dims {
    let mut inverse = Dims::from_elem(0, permutation.len());
    permutation.iter().enumerate().for_each(|(place, &dim)| inverse[dim] = place);
    inverse
}
