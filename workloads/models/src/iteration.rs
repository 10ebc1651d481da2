//! One iteration of a server: a forward pass over new tokens, with their keys and values cached.

use tpusim_ir::{DType, Module, OpKind, TensorType};

use crate::emit::{Array, Emitter, Shape};
use crate::forward::{Attending, Pass};
use crate::model::or;
use crate::parallelism::Rules;
use crate::reverse::Frame;
use crate::tape::{Op, Tape, Tensor};
use crate::{Model, Parallelism};

/// How a replica holds a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Engine {
    /// `data` counts the replicas, which `tensor` and `expert` cut.
    pub mesh: Parallelism,
    pub weight_dtype: DType,
    pub kv_dtype: DType,
    pub matmul_dtype: DType,
    /// The busiest expert shard's tokens over the mean.
    pub load_imbalance: f64,
}

/// What one iteration works on. `context` is how many tokens each attends to, on average.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Batch {
    /// Consecutive tokens of a prompt.
    Prefill { tokens: usize, context: usize },
    /// The next token of each of some sequences.
    Decode { sequences: usize, context: usize },
}

impl Engine {
    fn head_shards(&self) -> usize {
        self.mesh.tensor * self.mesh.expert
    }
}

impl Model {
    /// The layers of a loop read the same parameters, and experts that no token is likely to choose
    /// are left out. So the module has an iteration's time, and [`Self::weight_bytes`] its memory.
    pub fn iteration(&self, engine: &Engine, batch: Batch) -> Module {
        let cache = engine.kv_dtype;
        let (length, sampled, context, attending) = match batch {
            Batch::Prefill { tokens, context } => {
                (tokens, 1, context, Attending::Prefill { context, cache })
            }
            Batch::Decode { sequences, context } => {
                (sequences, sequences, context, Attending::Decode { context, cache })
            }
        };
        let pass = self.serving(engine, length, attending);
        let mut out = Emitter::new("iteration", engine.mesh, false);
        let mut kept = Vec::new();

        let embedding = pass.embedding();
        let tokens = out.parameter("tokens".into(), embedding.shape(embedding.tokens()));
        let leaves = parameters(&mut out, &embedding, tokens);
        let mut x = run(&mut out, &embedding, &leaves, tokens, &mut kept);
        for (layer, count) in self.layer_kinds(context + 1) {
            let tape = pass.layer(layer);
            let leaves = parameters(&mut out, &tape, tokens);
            let mut carried = vec![x];
            let new = new_cache_entries(&tape);
            carried.extend(new.iter().map(|&it| out.call("AllocateBuffer", &[], &tape.shape(it))));
            let results = out.repeat(count, &carried, |out, _, carried| {
                let mut written = Vec::new();
                let x = run(out, &tape, &leaves, carried[0], &mut written);
                std::iter::once(x).chain(written).collect()
            });
            x = results[0];
            kept.extend(&results[1..]);
        }

        let head = Pass { length: sampled, ..pass }.sampling();
        if sampled < length {
            let mut last = out.shape(x);
            last.ty.dims[1] = sampled;
            let zero = out.builder.splat(TensorType::scalar(DType::S32), 0.0);
            x = out.op(OpKind::DynamicSlice, &[x.value, zero, zero, zero], &last);
        }
        let leaves = parameters(&mut out, &head, tokens);
        let next = run(&mut out, &head, &leaves, x, &mut Vec::new());
        kept.push(next);
        out.finish(&kept)
    }

    /// The weights that each device of a replica holds.
    pub fn weight_bytes(&self, engine: &Engine) -> f64 {
        let attending = Attending::Prefill { context: 1, cache: engine.kv_dtype };
        let pass = Pass { experts_used: self.experts, ..self.serving(engine, 1, attending) };
        let rules = Rules::new(engine.mesh, false);
        pass.sum_over_weights(|tape, weight| {
            let Shape { ty, axes, side, .. } = tape.shape(weight);
            let dims = rules.sharding(axes, side, false).tile_dims(&ty.dims);
            dims.iter().map(|&size| size as f64).product::<f64>() * ty.dtype.bits() as f64 / 8.0
        })
    }

    /// The cache that each device holds for a sequence of `tokens`. Local layers keep their window.
    pub fn cache_bytes(&self, engine: &Engine, tokens: usize) -> f64 {
        let kinds = self.layer_kinds(tokens).into_iter().filter(|(layer, _)| !layer.shares_kv);
        let elements = kinds.map(|(layer, count)| {
            let width = match self.kv_rank {
                0 => 2 * layer.head_dim * layer.kv_heads.div_ceil(engine.head_shards()),
                rank => rank + self.rope_dim,
            };
            (count * width) as f64 * or(layer.window, tokens) as f64
        });
        elements.sum::<f64>() * engine.kv_dtype.bits() as f64 / 8.0
    }

    fn serving(&self, engine: &Engine, length: usize, attending: Attending) -> Pass<'_> {
        let passed_by = 1.0 - self.experts_per_token as f64 / self.experts.max(1) as f64;
        let used = self.experts as f64 * (1.0 - passed_by.powf(length as f64));
        Pass {
            model: self,
            batch: 1,
            length,
            attending,
            head_shards: engine.head_shards(),
            experts_used: (used.round() as usize).max(1).next_multiple_of(engine.mesh.expert),
            capacity_factor: None,
            load_imbalance: if engine.mesh.expert > 1 { engine.load_imbalance } else { 1.0 },
            has_scales: false,
            dtype: DType::Bf16,
            weight_dtype: engine.weight_dtype,
            matmul_dtype: engine.matmul_dtype,
        }
    }
}

/// The tokens, and a parameter for each weight and cache of the tape.
fn parameters(out: &mut Emitter, tape: &Tape, tokens: Array) -> Vec<Option<Array>> {
    let leaf = |tensor| match tape[tensor].op {
        Op::Tokens => Some(tokens),
        Op::Weight | Op::Cache => Some(out.parameter(tape[tensor].name.into(), tape.shape(tensor))),
        _ => None,
    };
    tape.tensors().map(leaf).collect()
}

/// The activations that nothing reads, but for the result: they are what goes into the cache.
fn new_cache_entries(tape: &Tape) -> Vec<Tensor> {
    let is_unread = |tensor| tape.nodes.iter().all(|node| !node.inputs.contains(&tensor));
    let entries = tape.tensors().filter(|&it| tape[it].is_activation && it != tape.result());
    entries.filter(|&tensor| is_unread(tensor)).collect()
}

fn run(
    out: &mut Emitter,
    tape: &Tape,
    leaves: &[Option<Array>],
    x: Array,
    new: &mut Vec<Array>,
) -> Array {
    let source = |_: &mut Emitter, tensor: Tensor| match tape[tensor].op {
        Op::Input => Some(x),
        _ => leaves[tensor.0],
    };
    let mut frame = Frame::new(tape, "forward", &source);
    let result = frame.forward(out);
    new.extend(new_cache_entries(tape).into_iter().map(|tensor| frame.get(out, tensor)));
    result
}
