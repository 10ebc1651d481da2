//! A forward pass as it is written: a list of tensors, each with named axes and the op that made it.
//!
//! An axis is a letter, whose size the tape knows and whose sharding [`Rules`] gives:
//!
//! | | | | |
//! |---|---|---|---|
//! | `b` sequences | `s` positions | `t` positions attended to | `e` residual stream |
//! | `h` query heads | `k` key heads | `g` queries a key head | `d`, `w` width of a key, a value |
//! | `m` hidden units | `x` experts | `c` an expert's tokens | `f` an expert's hidden units |
//! | `v` vocabulary | `q`, `r` latent ranks | `p`, `o` a layer's own embedding, its table's width | `l` layers |
//!
//! [`Rules`]: crate::parallelism::Rules

use std::ops::Index;
use std::sync::Arc;

use smallvec::SmallVec;
use tpusim_ir::{DType, TensorType, UnaryOp};

use crate::coarse::{Blocks, Coarse};

pub(crate) type Axes = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tensor(pub usize);

/// Which sharding rules a tensor follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    /// It is with its tokens.
    Token,
    /// It is with the experts that its tokens chose.
    Expert,
    Weight,
    /// A weight that has been gathered.
    Gathered,
    /// The gradient of one, before the devices' terms are summed.
    Partial,
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// The residual stream.
    Input,
    Tokens,
    /// Keys or values that earlier tokens or layers left.
    Cache,
    Weight,
    /// Row-major constants.
    Table(Arc<[f32]>),
    /// To the node's type and side.
    Convert,
    /// The same array, with other letters.
    Rename,
    Add,
    Unary(UnaryOp),
    /// Each letter is in at least two of the three tensors. The operands are first made `operands`.
    Einsum {
        operands: DType,
        is_grouped: bool,
    },
    /// The rows of a table that tokens pick.
    Lookup,
    /// Attention has blocks.
    Coarse(&'static Coarse, Option<Blocks>),
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: SmallVec<[Tensor; 3]>,
    pub axes: Axes,
    pub dtype: DType,
    pub side: Side,
    /// For reports, and for a recipe to keep it by.
    pub name: &'static str,
    /// Whether it depends on the residual stream or on the tokens.
    pub is_activation: bool,
    pub has_gradient: bool,
}

/// The last node is the result.
#[derive(Clone)]
pub(crate) struct Tape {
    pub name: &'static str,
    pub nodes: Vec<Node>,
    sizes: [usize; 26],
}

impl Tape {
    pub fn new(name: &'static str, sizes: &[(char, usize)]) -> Self {
        let mut tape = Self { name, nodes: Vec::with_capacity(64), sizes: [1; 26] };
        sizes.iter().for_each(|&(letter, size)| tape.set_size(letter, size));
        tape
    }

    /// A tape on which `write` has put, for each node, others that end in the same result.
    pub fn rewritten(self, mut write: impl FnMut(&mut Self, Node)) -> Self {
        let mut tape = Self { nodes: Vec::with_capacity(self.nodes.len()), ..self };
        let mut renamed: Vec<Tensor> = Vec::with_capacity(self.nodes.len());
        for mut node in self.nodes {
            node.inputs.iter_mut().for_each(|input| *input = renamed[input.0]);
            write(&mut tape, node);
            renamed.push(tape.result());
        }
        tape
    }

    pub fn set_size(&mut self, letter: char, size: usize) {
        self.sizes[letter as usize - 'a' as usize] = size;
    }

    pub fn size(&self, letter: char) -> usize {
        self.sizes[letter as usize - 'a' as usize]
    }

    pub fn ty(&self, tensor: Tensor) -> TensorType {
        let Node { axes, dtype, .. } = self[tensor];
        TensorType { dtype, dims: axes.chars().map(|letter| self.size(letter)).collect() }
    }

    pub fn result(&self) -> Tensor {
        Tensor(self.nodes.len() - 1)
    }

    pub fn tensors(&self) -> impl DoubleEndedIterator<Item = Tensor> + use<> {
        (0..self.nodes.len()).map(Tensor)
    }

    /// Of a tape that reads them.
    pub fn tokens(&self) -> Tensor {
        self.tensors().find(|&tensor| matches!(self[tensor].op, Op::Tokens)).expect("it has tokens")
    }

    pub fn weights(&self) -> impl Iterator<Item = Tensor> {
        self.tensors().filter(|&tensor| matches!(self[tensor].op, Op::Weight))
    }

    pub fn leaf(&mut self, op: Op, name: &'static str, axes: Axes, dtype: DType) -> Tensor {
        let is_weight = matches!(op, Op::Weight);
        // A vector of scales is too small to be worth gathering.
        let side = if is_weight && axes.len() > 1 { Side::Weight } else { Side::Token };
        let is_activation = matches!(op, Op::Input | Op::Tokens);
        let has_gradient = is_weight || matches!(op, Op::Input);
        let inputs = SmallVec::new();
        self.nodes.push(Node { op, inputs, axes, dtype, side, name, is_activation, has_gradient });
        self.result()
    }

    /// The result has the type and the side of the first input.
    pub fn push(&mut self, op: Op, name: &'static str, inputs: &[Tensor], axes: Axes) -> Tensor {
        let Node { dtype, side, .. } = self[inputs[0]];
        let is_activation = inputs.iter().any(|&input| self[input].is_activation);
        let has_gradient = inputs.iter().any(|&input| self[input].has_gradient);
        let inputs = inputs.into();
        self.nodes.push(Node { op, inputs, axes, dtype, side, name, is_activation, has_gradient });
        self.result()
    }

    pub fn convert(&mut self, tensor: Tensor, dtype: DType, side: Side) -> Tensor {
        let node = &self[tensor];
        if (node.dtype, node.side) == (dtype, side) {
            return tensor;
        }
        let name = if node.is_activation { "resharded" } else { node.name };
        let converted = self.push(Op::Convert, name, &[tensor], node.axes);
        (self.nodes[converted.0].dtype, self.nodes[converted.0].side) = (dtype, side);
        converted
    }

    pub fn add(&mut self, left: Tensor, right: Tensor) -> Tensor {
        self.push(Op::Add, "residual", &[left, right], self[left].axes)
    }

    pub fn einsum(&mut self, name: &'static str, inputs: [Tensor; 2], axes: Axes) -> Tensor {
        let op = Op::Einsum { operands: self[inputs[0]].dtype, is_grouped: false };
        self.push(op, name, &inputs, axes)
    }

    pub fn lookup(&mut self, table: Tensor, tokens: Tensor, axes: Axes) -> Tensor {
        let rows = self.push(Op::Lookup, self[table].name, &[table, tokens], axes);
        self.nodes[rows.0].side = Side::Token;
        rows
    }

    pub fn coarse(&mut self, op: &'static Coarse, inputs: &[Tensor], axes: Axes) -> Tensor {
        self.push(Op::Coarse(op, None), op.name, inputs, axes)
    }

    /// A coarse op whose result is like its first input.
    pub fn map(&mut self, op: &'static Coarse, inputs: &[Tensor]) -> Tensor {
        self.coarse(op, inputs, self[inputs[0]].axes)
    }
}

impl Index<Tensor> for Tape {
    type Output = Node;

    fn index(&self, tensor: Tensor) -> &Node {
        &self.nodes[tensor.0]
    }
}
