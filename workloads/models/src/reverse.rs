//! Runs a tape forward into a module, and backward: reverse-mode differentiation.
//!
//! A tensor is emitted when it is first needed. So a backward pass that starts from a few kept
//! tensors computes again exactly what it needs, which is rematerialisation.

use smallvec::{SmallVec, smallvec};
use tpusim_ir::{BinaryOp, DType, Literal, OpKind, UnaryOp, Value};

use crate::coarse::{QUANTIZE, QUANTIZE_AT_RANDOM};
use crate::emit::{Array, Emitter, Shape};
use crate::tape::{Axes, Node, Op, Side, Tape, Tensor};

/// Gives the leaves of a tape, and any other tensor that is not to be computed.
pub(crate) type Source<'a> = &'a dyn Fn(&mut Emitter, Tensor) -> Option<Array>;

pub(crate) struct Frame<'a> {
    tape: &'a Tape,
    source: Source<'a>,
    /// What its ops' names start with.
    phase: &'static str,
    arrays: Vec<Option<Array>>,
    /// Arrays that were made narrow for a matmul, so that none is made so twice.
    narrowed: Vec<((Value, String), Array)>,
}

impl Tape {
    pub fn shape(&self, tensor: Tensor) -> Shape {
        let Node { axes, side, .. } = self[tensor];
        Shape { ty: self.ty(tensor), axes, side, is_stacked: false }
    }

    /// The activations that the backward pass reads and that `is_kept` lets it have.
    pub fn residuals(&self, is_kept: impl Fn(&Node) -> bool) -> Vec<Tensor> {
        let (mut is_read, mut kept) = (vec![false; self.nodes.len()], Vec::new());
        for tensor in self.tensors().rev() {
            let node = &self[tensor];
            if node.has_gradient {
                self.gradient_reads(tensor).iter().for_each(|read| is_read[read.0] = true);
            }
            let is_free = matches!(node.op, Op::Tokens | Op::Rename) || !node.is_activation;
            match is_read[tensor.0] {
                true if !is_free && is_kept(node) => kept.push(tensor),
                true => node.inputs.iter().for_each(|input| is_read[input.0] = true),
                false => {}
            }
        }
        kept
    }

    fn gradient_reads(&self, tensor: Tensor) -> SmallVec<[Tensor; 4]> {
        let inputs = &self[tensor].inputs;
        match self[tensor].op {
            Op::Einsum { .. } => (0..2)
                .filter(|&side| self[inputs[1 - side]].has_gradient)
                .map(|it| inputs[it])
                .collect(),
            Op::Unary(_) => smallvec![inputs[0], tensor],
            Op::Lookup => smallvec![inputs[1]],
            Op::Coarse(coarse, _) => {
                coarse.reads.iter().map(|&index| *inputs.get(index).unwrap_or(&tensor)).collect()
            }
            _ => SmallVec::new(),
        }
    }

    /// The factors of input `index` of a coarse op, or past the inputs, of its result.
    fn term(&self, tensor: Tensor, index: usize) -> &'static str {
        let node = &self[tensor];
        match node.op {
            Op::Coarse(coarse, _) if !coarse.terms.is_empty() => coarse.terms[index],
            _ => node.inputs.get(index).map_or(node.axes, |&input| self[input].axes),
        }
    }
}

impl<'a> Frame<'a> {
    pub fn new(tape: &'a Tape, phase: &'static str, source: Source<'a>) -> Self {
        Self { tape, source, phase, arrays: vec![None; tape.nodes.len()], narrowed: Vec::new() }
    }

    /// Runs the whole tape in the order in which it was written.
    pub fn forward(&mut self, out: &mut Emitter) -> Array {
        for tensor in self.tape.tensors().filter(|&tensor| self.tape[tensor].is_activation) {
            self.get(out, tensor);
        }
        self.get(out, self.tape.result())
    }

    pub fn get(&mut self, out: &mut Emitter, tensor: Tensor) -> Array {
        let known = self.arrays[tensor.0].or_else(|| (self.source)(out, tensor));
        let array = known.unwrap_or_else(|| self.compute(out, tensor));
        self.arrays[tensor.0] = Some(array);
        array
    }

    fn compute(&mut self, out: &mut Emitter, tensor: Tensor) -> Array {
        let (node, shape) = (&self.tape[tensor], self.tape.shape(tensor));
        let inputs: SmallVec<[_; 3]> = node.inputs.iter().map(|&it| self.get(out, it)).collect();
        out.locate(&[self.phase, self.tape.name, node.name]);
        match &node.op {
            Op::Input | Op::Tokens | Op::Weight => unreachable!("the source gives these"),
            Op::Cache => out.call("AllocateBuffer", &[], &shape),
            Op::Table(values) => {
                let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
                out.op(OpKind::Constant(Literal::Dense(bytes)), &[], &shape)
            }
            Op::Convert => out.convert(inputs[0], node.dtype, node.side),
            Op::Rename => Array { axes: node.axes, ..inputs[0] },
            Op::Add => out.add(inputs[0], inputs[1]),
            Op::Unary(op) => out.op(OpKind::Unary(*op), &[inputs[0].value], &shape),
            Op::Einsum { .. } => {
                self.multiply(out, node, [(inputs[0], false), (inputs[1], false)], &shape)
            }
            Op::Lookup => out.lookup(inputs[0], inputs[1], &shape),
            Op::Coarse(coarse, blocks) => {
                let terms: SmallVec<[_; 4]> =
                    (0..=inputs.len()).map(|index| self.tape.term(tensor, index)).collect();
                let op = (coarse.name, coarse.whole, &coarse.work, *blocks);
                out.coarse(op, &terms, &inputs, &[shape])[0]
            }
        }
    }

    /// Beside each array is whether it is a cotangent.
    fn multiply(
        &mut self,
        out: &mut Emitter,
        node: &Node,
        pair: [(Array, bool); 2],
        result: &Shape,
    ) -> Array {
        let Op::Einsum { operands, is_grouped } = node.op else { unreachable!("not an einsum") };
        let pair = pair.map(|it| self.narrow(out, it, operands, result.axes));
        if is_grouped { out.grouped_einsum(pair, result) } else { out.einsum(pair, result) }
    }

    fn narrow(
        &mut self,
        out: &mut Emitter,
        (array, is_cotangent): (Array, bool),
        dtype: DType,
        result: Axes,
    ) -> Array {
        if out.builder.module[array.value].dtype.bits() <= dtype.bits() {
            return array;
        }
        // Integers have a scale along each axis that the product keeps; floats have one for all.
        let scaled = array.axes.chars().filter(|&it| dtype.is_integer() && result.contains(it));
        let key = (array.value, scaled.collect());
        if let Some(&(_, narrow)) = self.narrowed.iter().find(|known| known.0 == key) {
            return Array { axes: array.axes, ..narrow };
        }
        let mut shape = out.shape(array);
        shape.ty.dtype = dtype;
        let work = if is_cotangent && dtype.is_integer() { &QUANTIZE_AT_RANDOM } else { &QUANTIZE };
        let op = ("quantize", "", work, None);
        let narrow = out.coarse(op, &[array.axes; 2], &[array], &[shape])[0];
        self.narrowed.push((key, narrow));
        narrow
    }

    /// From the cotangent of the tape's result, tells `found` that of each leaf as soon as it is
    /// known. A tensor that `is_leaf` accepts counts as one.
    pub fn backward(
        &mut self,
        out: &mut Emitter,
        seed: Array,
        is_leaf: impl Fn(&Node) -> bool,
        mut found: impl FnMut(&mut Emitter, Tensor, Array),
    ) {
        let mut cotangents = vec![None; self.tape.nodes.len()];
        cotangents[self.tape.result().0] = Some(seed);
        for tensor in self.tape.tensors().rev() {
            let node = &self.tape[tensor];
            let Some(cotangent) = cotangents[tensor.0].filter(|_| node.has_gradient) else {
                continue;
            };
            if node.inputs.is_empty() || is_leaf(node) {
                found(out, tensor, cotangent);
                continue;
            }
            for (input, term) in self.transpose(out, tensor, cotangent) {
                let sum = cotangents[input.0].map_or(term, |earlier| out.add(earlier, term));
                cotangents[input.0] = Some(sum);
            }
        }
    }

    /// What a tensor's cotangent adds to those of its inputs.
    fn transpose(&mut self, out: &mut Emitter, tensor: Tensor, cotangent: Array) -> Terms {
        let (tape, node) = (self.tape, &self.tape[tensor]);
        let reads: SmallVec<[_; 6]> =
            tape.gradient_reads(tensor).into_iter().map(|read| self.get(out, read)).collect();
        let first = node.inputs[0];
        if !matches!(node.op, Op::Rename | Op::Add) {
            out.locate(&["backward", tape.name, node.name]);
        }
        let term = match node.op {
            Op::Convert => out.convert(cotangent, tape[first].dtype, tape[first].side),
            Op::Rename => Array { axes: tape[first].axes, ..cotangent },
            Op::Add => return node.inputs.iter().map(|&input| (input, cotangent)).collect(),
            Op::Unary(op) => slope(out, op, [reads[0], reads[1], cotangent]),
            Op::Lookup => out.scatter(cotangent, reads[0], &gradient_shape(tape, first)),
            Op::Einsum { .. } => {
                // The weight's gradient comes first, so that its transfer has more to hide behind.
                let sides = [1, 0].into_iter().filter(|&side| tape[node.inputs[side]].has_gradient);
                let term = |side: usize| {
                    let (input, other) = (node.inputs[side], self.get(out, node.inputs[1 - side]));
                    let pair = [(cotangent, true), (other, false)];
                    (input, self.multiply(out, node, pair, &gradient_shape(tape, input)))
                };
                return sides.map(term).collect();
            }
            Op::Coarse(..) => return self.transpose_coarse(out, tensor, reads, cotangent),
            Op::Input | Op::Tokens | Op::Cache | Op::Weight | Op::Table(_) => {
                unreachable!("a leaf")
            }
        };
        smallvec![(first, term)]
    }

    fn transpose_coarse(
        &self,
        out: &mut Emitter,
        tensor: Tensor,
        mut operands: SmallVec<[Array; 6]>,
        cotangent: Array,
    ) -> Terms {
        let (tape, inputs) = (self.tape, &self.tape[tensor].inputs);
        let Op::Coarse(coarse, blocks) = tape[tensor].op else { unreachable!("not a coarse op") };
        operands.push(cotangent);
        let mut all = Terms::new();
        for (wrt, work) in coarse.gradient {
            let result = [inputs.len()];
            let indices = coarse.reads.iter().chain(&result).chain(*wrt);
            let terms: SmallVec<[_; 8]> = indices.map(|&index| tape.term(tensor, index)).collect();
            let shapes: SmallVec<[_; 2]> =
                wrt.iter().map(|&index| tape.shape(inputs[index])).collect();
            let made =
                out.coarse((coarse.name, coarse.whole, work, blocks), &terms, &operands, &shapes);
            all.extend(wrt.iter().map(|&index| inputs[index]).zip(made));
        }
        all
    }
}

type Terms = SmallVec<[(Tensor, Array); 3]>;

/// A gathered weight's gradient stays with the device that made it.
fn gradient_shape(tape: &Tape, tensor: Tensor) -> Shape {
    let shape = tape.shape(tensor);
    Shape { side: if shape.side == Side::Gathered { Side::Partial } else { shape.side }, ..shape }
}

fn slope(out: &mut Emitter, op: UnaryOp, [x, y, cotangent]: [Array; 3]) -> Array {
    use BinaryOp::{Divide, Multiply, Subtract};
    let shape = out.shape(x);
    let [one, minus_half] = [1.0, -0.5].map(|value| out.filled(&shape, value));
    let mut apply =
        |op, a: Array, b: Array| out.op(OpKind::Binary(op), &[a.value, b.value], &shape);
    let slope = match op {
        UnaryOp::Exponential => y,
        UnaryOp::Log => apply(Divide, one, x),
        UnaryOp::Logistic => {
            let rest = apply(Subtract, one, y);
            apply(Multiply, y, rest)
        }
        UnaryOp::Rsqrt => {
            let ratio = apply(Divide, y, x);
            apply(Multiply, minus_half, ratio)
        }
        other => unreachable!("no model uses {other:?}"),
    };
    apply(Multiply, cotangent, slope)
}
