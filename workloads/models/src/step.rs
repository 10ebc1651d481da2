//! A training step: the forward loops, the backward loops, and Adam.

mod head;
mod reuse;
mod scan;

use itertools::Itertools;
use tpusim_ir::{DType, Module, OpKind};

pub use self::reuse::Steps;
use self::scan::Scan;
use crate::coarse::ADAM;
use crate::emit::{Array, Emitter};
use crate::forward::Pass;
use crate::parallelism::PIPELINE;
use crate::reverse::Frame;
use crate::tape::{Op, Tape, Tensor};
use crate::{Model, Recipe};

/// What a buffer of a training step holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Weights,
    OptimizerState,
    Gradients,
    /// Activations that wait for the backward pass.
    Checkpoints,
    Temporaries,
}

impl Holding {
    /// From the name of a parameter, or of the op that makes a buffer.
    pub fn of(name: &str) -> Self {
        match name.split('/').next() {
            Some("weights") => Self::Weights,
            Some("mean" | "variance") => Self::OptimizerState,
            Some("gradients") => Self::Gradients,
            Some("checkpoints") => Self::Checkpoints,
            _ => Self::Temporaries,
        }
    }
}

/// The tapes of a model, and the module's parameters that they read.
pub(crate) struct Step<'a> {
    recipe: &'a Recipe,
    embedding: Block,
    layers: Vec<(Block, usize)>,
    head: Block,
    tokens: Array,
    pub weights: Vec<(String, Array)>,
}

struct Block {
    tape: Tape,
    /// For each tensor that is a weight, its index among the step's.
    weights: Vec<Option<usize>>,
}

/// The gradient of each weight, as far as it is known.
type Gradients = Vec<Option<Array>>;

impl Model {
    /// One step of Adam. It takes the tokens, then the weights, then their moments, and returns
    /// the new weights and moments in their place, and the loss of each position.
    pub fn training_step(&self, recipe: &Recipe) -> Module {
        let mut out = Emitter::new("train_step", recipe.mesh, true);
        let step = Step::new(&mut out, Pass::training(self, recipe), recipe, |tape| tape);
        let mut moment = |kind: &str, dtype: DType| {
            let moments = step.weights.iter().map(|(name, weight)| {
                let mut shape = out.shape(*weight);
                shape.ty.dtype = dtype;
                out.parameter([kind, "/", name].concat(), shape)
            });
            moments.collect_vec()
        };
        let (means, variances) =
            (moment("mean", recipe.moment_dtype), moment("variance", recipe.weight_dtype));
        let (loss, gradients) = step.accumulate(&mut out);
        out.locate(&["optimizer"]);
        let count = gradients.len();
        let mut results = vec![loss; 3 * count + 1];
        for (index, gradient) in gradients.into_iter().enumerate() {
            let operands = [step.weights[index].1, means[index], variances[index], gradient];
            for (kind, array) in adam(&mut out, operands).into_iter().enumerate() {
                results[kind * count + index] = array;
            }
        }
        let mut module = out.finish(&results);
        for (index, port) in module.parameters[1..].iter_mut().enumerate() {
            (port.donated, port.aliased_result) = (true, Some(index));
        }
        module
    }
}

fn adam(out: &mut Emitter, operands: [Array; 4]) -> impl IntoIterator<Item = Array> + use<> {
    let shapes = [0, 1, 2].map(|index| out.shape(operands[index]));
    let term = &"abcde"[..shapes[0].ty.rank()];
    let updated = out.coarse(("adam", "", &ADAM, None), &[term; 7], &operands, &shapes);
    if let Some(OpKind::CustomCall(call)) =
        out.builder.module.ops.last_mut().map(|(_, op)| &mut op.kind)
    {
        call.aliases = vec![(0, 0), (1, 1), (2, 2)];
    }
    updated
}

impl<'a> Step<'a> {
    /// Adds the tokens and the weights to the module's parameters. Each tape passes through `edit`.
    pub fn new(out: &mut Emitter, pass: Pass, recipe: &'a Recipe, edit: fn(Tape) -> Tape) -> Self {
        let embedding = edit(pass.embedding());
        let tokens = out.parameter("tokens".into(), embedding.shape(embedding.tokens()));
        let mut weights: Vec<(String, Array)> = Vec::new();
        let mut block = |tape: Tape, stack: Option<(usize, usize)>| {
            let mut indices = vec![None; tape.nodes.len()];
            for weight in tape.weights() {
                let (name, shape) = (tape[weight].name, tape.shape(weight));
                let (name, shape) = match stack {
                    None => (name.to_owned(), shape),
                    Some((group, count)) => {
                        let part = if shape.axes.contains('f') { "experts/" } else { "" };
                        (format!("layers_{group}/{part}{name}"), shape.stacked(count))
                    }
                };
                // A tied embedding is met twice.
                let known = weights.first().filter(|first| first.0 == name).map(|_| 0);
                indices[weight.0] = Some(known.unwrap_or_else(|| {
                    let array = out.parameter(["weights/", &name].concat(), shape);
                    weights.push((name, array));
                    weights.len() - 1
                }));
            }
            Block { tape, weights: indices }
        };
        let embedding = block(embedding, None);
        let kinds = pass.model.layer_kinds(pass.length).into_iter().enumerate();
        let layers = kinds.map(|(group, (layer, count))| {
            // Every stage runs the same program, which is that of the stage with the most layers.
            let count = count.div_ceil(recipe.mesh.pipeline);
            (block(edit(pass.layer(layer)), Some((group, count))), count)
        });
        let layers = layers.collect();
        let chunk = Pass { length: pass.length / recipe.loss_chunks, ..pass };
        let head = block(head::gather_once(edit(chunk.loss()), recipe.loss_chunks), None);
        Self { recipe, embedding, layers, head, tokens, weights }
    }

    /// The last microbatch's losses, and the gradients of all. A pipeline takes a further trip for
    /// each stage that it has to fill.
    pub fn accumulate(&self, out: &mut Emitter) -> (Array, Vec<Array>) {
        let trips = self.recipe.microbatches + self.recipe.mesh.pipeline - 1;
        if trips == 1 {
            return self.differentiate(out);
        }
        out.locate(&["gradients", "sum"]);
        let shapes = self.weights.iter().map(|(_, weight)| out.shape(*weight));
        let shapes = shapes.chain([self.head.tape.shape(self.head.tape.result())]).collect_vec();
        let zeros = shapes.iter().map(|shape| out.filled(shape, 0.0)).collect_vec();
        let mut sums = out.repeat(trips, &zeros, |out, _, sums| {
            let (loss, gradients) = self.differentiate(out);
            out.locate(&["gradients", "sum"]);
            let terms = gradients.into_iter().chain([loss]);
            sums.into_iter().zip(terms).map(|(sum, term)| out.add(sum, term)).collect()
        });
        (sums.pop().expect("the loss is last"), sums)
    }

    fn differentiate(&self, out: &mut Emitter) -> (Array, Vec<Array>) {
        let mut gradients: Gradients = vec![None; self.weights.len()];
        let source = |_: &mut Emitter, tensor| self.leaf(&self.embedding, tensor);
        let mut embedding = Frame::new(&self.embedding.tape, "forward", &source);
        let mut x = embedding.forward(out);
        let mut scans = Vec::new();
        for (block, count) in &self.layers {
            let (scan, result) = Scan::forward(self, block, *count, out, x);
            scans.push(scan);
            x = result;
        }
        let x = self.pass_on(out, x, false);
        let (loss, cotangent) = self.loss(out, x, &mut gradients);
        let mut cotangent = self.pass_on(out, cotangent, true);
        for scan in scans.iter().rev() {
            cotangent = scan.backward(out, cotangent, &mut gradients);
        }
        embedding.backward(
            out,
            cotangent,
            |_| false,
            |out, tensor, gradient| {
                self.embedding.add_gradient(out, tensor, gradient, &mut gradients);
            },
        );
        (loss, gradients.into_iter().map(|it| it.expect("every weight is used")).collect())
    }

    /// The tokens or a weight.
    fn leaf(&self, block: &Block, tensor: Tensor) -> Option<Array> {
        match block.tape[tensor].op {
            Op::Tokens => Some(self.tokens),
            _ => block.weights[tensor.0].map(|index| self.weights[index].1),
        }
    }

    /// Sends the residual stream to the next stage of a pipeline, or its cotangent to the last.
    fn pass_on(&self, out: &mut Emitter, x: Array, is_backward: bool) -> Array {
        let stages = self.recipe.mesh.pipeline as u32;
        if stages == 1 {
            return x;
        }
        let mesh = &out.rules.mesh;
        let stride = mesh.stride(mesh.axis(PIPELINE)) as u32;
        let mut pairs = Vec::with_capacity(mesh.size());
        for first in (0..mesh.size() as u32).step_by((stride * stages) as usize) {
            let onward = (first..first + stride * (stages - 1)).map(|from| (from, from + stride));
            pairs.extend(onward.map(|(a, b)| if is_backward { (b, a) } else { (a, b) }));
        }
        out.locate(&[if is_backward { "backward" } else { "forward" }, "next stage"]);
        out.on_each_device(OpKind::CollectivePermute(pairs.into()), x)
    }
}

impl Block {
    fn add_gradient(&self, out: &mut Emitter, weight: Tensor, term: Array, sums: &mut Gradients) {
        let sum = &mut sums[self.weights[weight.0].expect("a weight")];
        out.locate(&["gradients", self.tape[weight].name]);
        *sum = Some(sum.map_or(term, |earlier| out.add(earlier, term)));
    }
}
