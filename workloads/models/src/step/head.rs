//! The loss and its gradient, over the whole sequence or a chunk of it at a time.

use itertools::Itertools;
use smallvec::SmallVec;
use tpusim_ir::{OpKind, Value};

use super::{Gradients, Step};
use crate::emit::{Array, Emitter, Shape};
use crate::reverse::Frame;
use crate::tape::{Node, Op, Side, Tape};

/// With several chunks, the table is gathered once for all of them.
pub(super) fn gather_once(tape: Tape, chunks: usize) -> Tape {
    if chunks == 1 {
        return tape;
    }
    tape.rewritten(|tape, mut node| {
        if node.name == "logits" {
            node.inputs[1] = tape.convert(node.inputs[1], node.dtype, Side::Gathered);
        }
        tape.nodes.push(node);
    })
}

impl Step<'_> {
    /// The losses, summed over the chunks, and the cotangent of `x` for their mean.
    pub(super) fn loss(
        &self,
        out: &mut Emitter,
        x: Array,
        gradients: &mut Gradients,
    ) -> (Array, Array) {
        let (tape, chunks) = (&self.head.tape, self.recipe.loss_chunks);
        let positions = self.recipe.global_batch as f64 * self.recipe.sequence_length as f64;
        let seed = out.filled(&tape.shape(tape.result()), 1.0 / positions);
        if chunks > 1 {
            return self.chunked_loss(out, x, seed, gradients);
        }
        let source = |_: &mut Emitter, tensor| match tape[tensor].op {
            Op::Input => Some(x),
            _ => self.leaf(&self.head, tensor),
        };
        let mut frame = Frame::new(tape, "forward", &source);
        let (loss, mut cotangent) = (frame.forward(out), x);
        frame.backward(
            out,
            seed,
            |_| false,
            |out, tensor, term| match tape[tensor].op {
                Op::Input => cotangent = term,
                _ => self.head.add_gradient(out, tensor, term, gradients),
            },
        );
        (loss, cotangent)
    }

    /// One loop finds the losses; a second makes each chunk's logits again, and their gradient.
    fn chunked_loss(
        &self,
        out: &mut Emitter,
        x: Array,
        seed: Array,
        gradients: &mut Gradients,
    ) -> (Array, Array) {
        let (tape, chunks) = (&self.head.tape, self.recipe.loss_chunks);
        let is_shared = |node: &Node| {
            node.side == Side::Gathered || matches!(node.op, Op::Weight) && node.side == Side::Token
        };
        let weights = |_: &mut Emitter, tensor| self.leaf(&self.head, tensor);
        let mut outside = Frame::new(tape, "forward", &weights);
        let shared = tape.tensors().filter(|&tensor| is_shared(&tape[tensor]));
        let shared = shared.map(|tensor| (tensor, outside.get(out, tensor))).collect_vec();
        let [inputs, tokens] = [x, self.tokens].map(|array| split(out, array, chunks));
        let source = |out: &mut Emitter, tensor, index: Value| match tape[tensor].op {
            Op::Input => Some(out.take(inputs, index)),
            Op::Tokens => Some(out.take(tokens, index)),
            _ => shared.iter().find(|it| it.0 == tensor).map(|it| it.1),
        };

        let zero = out.filled(&out.shape(seed), 0.0);
        let loss = out.repeat(chunks, &[zero], |out, index, sums| {
            let source = |out: &mut Emitter, tensor| source(out, tensor, index);
            let loss = Frame::new(tape, "forward", &source).forward(out);
            vec![out.add(sums[0], loss)]
        });

        out.locate(&["backward", "head"]);
        let mut carried = vec![out.call("AllocateBuffer", &[], &out.shape(inputs))];
        for &(_, array) in &shared {
            let side = if array.side == Side::Gathered { Side::Partial } else { array.side };
            carried.push(out.filled(&Shape { side, ..out.shape(array) }, 0.0));
        }
        let sums = out.repeat(chunks, &carried, |out, index, mut sums| {
            let source = |out: &mut Emitter, tensor| source(out, tensor, index);
            Frame::new(tape, "recompute", &source).backward(
                out,
                seed,
                is_shared,
                |out, tensor, term| match shared.iter().position(|it| it.0 == tensor) {
                    Some(place) => sums[place + 1] = out.add(sums[place + 1], term),
                    None => sums[0] = out.put(sums[0], index, term),
                },
            );
            sums
        });
        for (&(mut weight, _), &sum) in shared.iter().zip(&sums[1..]) {
            while let Some(&earlier) = tape[weight].inputs.first() {
                weight = earlier;
            }
            let summed = out.convert(sum, out.shape(sum).ty.dtype, tape[weight].side);
            let gradient = out.convert(summed, tape[weight].dtype, summed.side);
            self.head.add_gradient(out, weight, gradient, gradients);
        }
        (loss[0], join(out, sums[0], x))
    }
}

/// A stack of chunks, each with every `chunks`th position, so that none leaves its device.
fn split(out: &mut Emitter, array: Array, chunks: usize) -> Array {
    let mut chunk = out.shape(array);
    chunk.ty.dims[1] /= chunks;
    let mut dims = chunk.ty.dims.clone();
    dims.insert(2, chunks);
    let parted = out.builder.reshape(array.value, &dims);
    let permutation = [2, 0, 1, 3][..dims.len()].into();
    out.op(OpKind::Transpose { permutation }, &[parted], &chunk.stacked(chunks))
}

/// The inverse of [`split`], for an array like `whole`.
fn join(out: &mut Emitter, stack: Array, whole: Array) -> Array {
    let permutation: SmallVec<[usize; 4]> = [1, 2, 0, 3].into();
    let parted = out.builder.transpose(stack.value, &permutation);
    out.op(OpKind::Reshape, &[parted], &out.shape(whole))
}
