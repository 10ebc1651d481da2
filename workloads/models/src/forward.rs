//! The forward pass of every family: an embedding, a few kinds of layer, and the logits.

mod attention;
mod experts;

use tpusim_ir::DType;

pub(crate) use self::attention::Attending;
use crate::coarse::{ACTIVATION, CROSS_ENTROPY, GATE, NORM, SAMPLE, UNSCALED_NORM};
use crate::model::{Layer, or};
use crate::tape::{Axes, Op, Side, Tape, Tensor};
use crate::{Attention, Model, Recipe};

/// What a forward pass is written for.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub model: &'a Model,
    pub batch: usize,
    pub length: usize,
    pub attending: Attending,
    /// The devices that share the heads. Key heads are repeated until each has one.
    pub head_shards: usize,
    /// The experts that some token chose.
    pub experts_used: usize,
    pub capacity_factor: Option<f64>,
    pub load_imbalance: f64,
    /// Whether norms have their scales: a fifth of a step's ops, for no time or memory to speak of.
    pub has_scales: bool,
    /// Of activations.
    pub dtype: DType,
    pub weight_dtype: DType,
    pub matmul_dtype: DType,
}

struct Writer<'a> {
    pass: Pass<'a>,
    tape: Tape,
}

impl<'a> Pass<'a> {
    /// One microbatch.
    pub fn training(model: &'a Model, recipe: &Recipe) -> Self {
        Self {
            model,
            batch: recipe.global_batch / recipe.microbatches,
            length: recipe.sequence_length,
            attending: match recipe.attention {
                Attention::Flash => Attending::Flash { block: recipe.attention_block },
                Attention::DotProduct => Attending::DotProduct,
            },
            head_shards: recipe.mesh.tensor,
            experts_used: model.experts,
            capacity_factor: recipe.capacity_factor,
            load_imbalance: if recipe.mesh.expert > 1 { recipe.load_imbalance } else { 1.0 },
            has_scales: false,
            dtype: DType::Bf16,
            weight_dtype: recipe.weight_dtype,
            matmul_dtype: recipe.matmul_dtype,
        }
    }

    pub fn embedding(self) -> Tape {
        let mut writer = self.writer("embedding");
        writer.lookup("embedding", "ve", "bse");
        writer.tape
    }

    pub fn layer(self, layer: Layer) -> Tape {
        let model = self.model;
        let mut writer = self.writer(if layer.has_experts { "expert layer" } else { "layer" });
        let input = writer.input();
        let normed = writer.norm("attention_norm", input);
        let attended = writer.attention(normed, layer);
        let x = writer.join(input, attended, "post_attention_norm");
        let normed = if model.parallel_block { normed } else { writer.norm("mlp_norm", x) };
        let fed = if layer.has_experts {
            writer.experts(normed)
        } else {
            let wider = if layer.shares_kv { model.shared_kv_d_ff } else { 0 };
            writer.mlp(normed, or(wider, model.d_ff))
        };
        let x = writer.join(x, fed, "post_mlp_norm");
        if model.layer_embedding_dim > 0 {
            writer.layer_embedding(input, x);
        }
        writer.tape
    }

    /// The loss of each position.
    pub fn loss(self) -> Tape {
        let (mut writer, logits) = self.logits();
        let tokens = writer.tokens();
        let loss = writer.tape.coarse(&CROSS_ENTROPY, &[logits, tokens], "bs");
        writer.tape.nodes[loss.0].dtype = DType::F32;
        writer.tape
    }

    /// The next token of each position.
    pub fn sampling(self) -> Tape {
        let (mut writer, logits) = self.logits();
        let tokens = writer.tape.coarse(&SAMPLE, &[logits], "bs");
        writer.tape.nodes[tokens.0].dtype = DType::S32;
        writer.tape
    }

    fn logits(self) -> (Writer<'a>, Tensor) {
        let mut writer = self.writer("head");
        let input = writer.input();
        let normed = writer.norm("final_norm", input);
        let table =
            writer.weight(if self.model.tied_embeddings { "embedding" } else { "head" }, "ve");
        let logits = writer.tape.einsum("logits", [normed, table], "bsv");
        (writer, logits)
    }

    fn writer(self, name: &'static str) -> Writer<'a> {
        let Model { d_model, heads, vocab, layer_embedding_dim, .. } = *self.model;
        let sizes = [
            ('b', self.batch),
            ('s', self.length),
            ('e', d_model),
            ('h', heads),
            ('v', vocab),
            ('p', layer_embedding_dim),
        ];
        Writer { pass: self, tape: Tape::new(name, &sizes) }
    }
}

impl Writer<'_> {
    fn input(&mut self) -> Tensor {
        self.tape.leaf(Op::Input, "decoder_layer_input", "bse", self.pass.dtype)
    }

    fn tokens(&mut self) -> Tensor {
        self.tape.leaf(Op::Tokens, "tokens", "bs", DType::S32)
    }

    fn weight(&mut self, name: &'static str, axes: Axes) -> Tensor {
        let weight = self.tape.leaf(Op::Weight, name, axes, self.pass.weight_dtype);
        self.tape.convert(weight, self.pass.dtype, Side::Weight)
    }

    /// Each device looks its own tokens up in the gathered table.
    fn lookup(&mut self, name: &'static str, table: Axes, result: Axes) -> Tensor {
        let (table, tokens) = (self.weight(name, table), self.tokens());
        let gathered = self.tape.convert(table, self.pass.dtype, Side::Gathered);
        self.tape.lookup(gathered, tokens, result)
    }

    /// Multiplies by a weight that is called what the result is.
    fn project(&mut self, name: &'static str, x: Tensor, weight: Axes, result: Axes) -> Tensor {
        let is_grouped = weight.contains('f') && self.pass.capacity_factor.is_none();
        // A grouped matmul is a kernel, which widens a narrow weight as it reads it.
        let weight = match is_grouped && self.pass.weight_dtype.bits() < 16 {
            true => self.tape.leaf(Op::Weight, name, weight, self.pass.weight_dtype),
            false => self.weight(name, weight),
        };
        let op = Op::Einsum { operands: self.pass.matmul_dtype, is_grouped };
        self.tape.push(op, name, &[x, weight], result)
    }

    /// Over the last axis.
    fn norm(&mut self, name: &'static str, x: Tensor) -> Tensor {
        if !self.pass.has_scales {
            return self.tape.map(&UNSCALED_NORM, &[x]);
        }
        let axes = self.tape[x].axes;
        let scales =
            self.tape.leaf(Op::Weight, name, &axes[axes.len() - 1..], self.pass.weight_dtype);
        self.tape.map(&NORM, &[x, scales])
    }

    /// Adds a branch's result to the residual stream.
    fn join(&mut self, x: Tensor, branch: Tensor, norm: &'static str) -> Tensor {
        let branch = if self.pass.model.post_norms { self.norm(norm, branch) } else { branch };
        self.tape.add(x, branch)
    }

    fn mlp(&mut self, x: Tensor, width: usize) -> Tensor {
        self.tape.set_size('m', width);
        self.feed_forward(x, ["em", "bsm", "me"])
    }

    fn feed_forward(&mut self, x: Tensor, [up, hidden, down]: [Axes; 3]) -> Tensor {
        let first = self.project("mlpwi_0", x, up, hidden);
        let activated = if self.pass.model.gated_mlp {
            let second = self.project("mlpwi_1", x, up, hidden);
            self.tape.map(&GATE, &[first, second])
        } else {
            self.tape.map(&ACTIVATION, &[first])
        };
        self.project("mlpwo", activated, down, self.tape[x].axes)
    }

    /// Gemma's per-layer input: a table of the layer's own, which the stream gates.
    fn layer_embedding(&mut self, input: Tensor, x: Tensor) -> Tensor {
        self.tape.set_size('o', self.pass.model.layer_embedding_dim);
        let own = self.lookup("layer_embedding", "vo", "bsp");
        let projected = self.project("layer_input", input, "ep", "bsp");
        let own = self.tape.add(own, projected);
        let gate = self.project("layer_gate", x, "ep", "bsp");
        let gated = self.tape.map(&GATE, &[gate, own]);
        let result = self.project("layer_output", gated, "pe", "bse");
        self.join(x, result, "post_layer_norm")
    }
}
