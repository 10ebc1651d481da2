//! Like layers as one loop over stacked weights, and the loop that runs them backward.

use itertools::Itertools;
use tpusim_ir::{BinaryOp, DType, TensorType, Value};

use super::{Block, Gradients, Step};
use crate::emit::{Array, Emitter};
use crate::recipe::Keep;
use crate::reverse::Frame;
use crate::tape::{Op, Tensor};

pub(super) struct Scan<'a> {
    step: &'a Step<'a>,
    block: &'a Block,
    layers: usize,
    /// What the forward loop kept of each layer.
    kept: Vec<(Tensor, Array)>,
}

impl<'a> Scan<'a> {
    /// Also returns the last layer's result.
    pub fn forward(
        step: &'a Step<'a>,
        block: &'a Block,
        layers: usize,
        out: &mut Emitter,
        x: Array,
    ) -> (Self, Array) {
        let (tape, recipe) = (&block.tape, step.recipe);
        let mut scan = Self { step, block, layers, kept: Vec::new() };
        let residuals = tape.residuals(|node| recipe.keeps(node.name).is_some());
        // The first stage of a pipeline holds a microbatch for each stage.
        let depth = layers * recipe.mesh.pipeline.min(recipe.microbatches);
        let mut carried = vec![x];
        for &tensor in &residuals {
            out.locate(&["checkpoints", tape[tensor].name]);
            carried.push(out.call("AllocateBuffer", &[], &tape.shape(tensor).stacked(depth)));
        }
        out.locate(&["checkpoints"]);
        let results = out.repeat(layers, &carried, |out, index, mut carried| {
            let input = carried[0];
            let source = |out: &mut Emitter, tensor| match tape[tensor].op {
                Op::Input => Some(input),
                _ => scan.leaf(out, tensor, index),
            };
            let mut frame = Frame::new(tape, "forward", &source);
            let mut writes = Vec::new();
            for tensor in tape.tensors().filter(|&tensor| tape[tensor].is_activation) {
                carried[0] = frame.get(out, tensor);
                if let Some(place) = residuals.iter().position(|&kept| kept == tensor) {
                    out.locate(&["checkpoints", tape[tensor].name]);
                    let array = scan.move_if_offloaded(out, "MoveToHost", tensor, carried[0]);
                    match recipe.keeps(tape[tensor].name) {
                        Some(Keep::OnHost) => writes.push((place + 1, array)),
                        _ => carried[place + 1] = out.put(carried[place + 1], index, array),
                    }
                }
            }
            put_last(out, carried, index, writes)
        });
        scan.kept = residuals.into_iter().zip(results[1..].iter().copied()).collect();
        (scan, results[0])
    }

    /// From the cotangent of the last layer's result, that of the first layer's input.
    pub fn backward(
        &self,
        out: &mut Emitter,
        cotangent: Array,
        gradients: &mut Gradients,
    ) -> Array {
        let tape = &self.block.tape;
        let weights = tape.weights().collect_vec();
        let mut carried = vec![cotangent];
        out.locate(&["gradients"]);
        for &weight in &weights {
            carried.push(out.call("AllocateBuffer", &[], &tape.shape(weight).stacked(self.layers)));
        }
        let results = out.repeat(self.layers, &carried, |out, trip, mut carried| {
            let last = out.builder.splat(TensorType::scalar(DType::S32), (self.layers - 1) as f64);
            let index = out.builder.binary(BinaryOp::Subtract, last, trip);
            let source =
                |out: &mut Emitter, tensor| match self.kept.iter().find(|it| it.0 == tensor) {
                    Some(&(_, stack)) => {
                        out.locate(&["backward", "checkpoints", tape[tensor].name]);
                        let array = out.take(stack, index);
                        Some(self.move_if_offloaded(out, "MoveToDevice", tensor, array))
                    }
                    None => self.leaf(out, tensor, index),
                };
            let mut frame = Frame::new(tape, "recompute", &source);
            let mut writes = Vec::new();
            frame.backward(
                out,
                carried[0],
                |_| false,
                |_, tensor, gradient| match weights.iter().position(|&weight| weight == tensor) {
                    Some(place) => writes.push((place + 1, gradient)),
                    None => carried[0] = gradient,
                },
            );
            out.locate(&["gradients"]);
            put_last(out, carried, index, writes)
        });
        for (weight, &gradient) in weights.into_iter().zip(&results[1..]) {
            gradients[self.block.weights[weight.0].expect("a weight")] = Some(gradient);
        }
        results[0]
    }

    fn leaf(&self, out: &mut Emitter, tensor: Tensor, index: Value) -> Option<Array> {
        let array = self.step.leaf(self.block, tensor)?;
        Some(if array.is_stacked { out.take(array, index) } else { array })
    }

    fn move_if_offloaded(
        &self,
        out: &mut Emitter,
        how: &str,
        tensor: Tensor,
        array: Array,
    ) -> Array {
        match self.step.recipe.keeps(self.block.tape[tensor].name) {
            Some(Keep::OnHost) => out.call(how, &[array.value], &out.shape(array)),
            _ => array,
        }
    }
}

/// What comes from a transfer is stored at the end of a trip, so that nothing queues behind it.
fn put_last(
    out: &mut Emitter,
    mut stacks: Vec<Array>,
    index: Value,
    writes: Vec<(usize, Array)>,
) -> Vec<Array> {
    writes
        .into_iter()
        .for_each(|(place, array)| stacks[place] = out.put(stacks[place], index, array));
    stacks
}
