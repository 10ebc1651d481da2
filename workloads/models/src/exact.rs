//! The same forward pass with each coarse op written out, so that it has values as well as a time.
//!
//! Whatever is linear is an einsum with a table of constants. That is slow, and plain to check.

use itertools::Itertools;
use tpusim_ir::{DType, Module, UnaryOp};

use crate::emit::Emitter;
use crate::forward::{Attending, Pass};
use crate::step::Step;
use crate::tape::{Axes, Op, Tape, Tensor};
use crate::{Model, Recipe};

const NORM_EPSILON: f32 = 1e-5;
const ROTARY_BASE: f32 = 10_000.0;

impl Model {
    /// A program in f32 that can be evaluated, for a small Llama-style model: from the tokens and
    /// the weights, the weights' gradients and then the losses. Each position predicts its own
    /// token. `None` for a model with experts, windows or latent attention.
    pub fn loss_and_gradients(&self, recipe: &Recipe) -> Option<Module> {
        if self.has_experts() || self.window + self.kv_rank + self.shared_kv_layers > 0 {
            return None;
        }
        let pass = Pass {
            attending: Attending::DotProduct,
            has_scales: true,
            dtype: DType::F32,
            weight_dtype: DType::F32,
            matmul_dtype: DType::F32,
            ..Pass::training(self, recipe)
        };
        let mut out = Emitter::new("loss_and_gradients", recipe.mesh, true);
        let (loss, mut results) = Step::new(&mut out, pass, recipe, expand).accumulate(&mut out);
        results.push(loss);
        Some(out.finish(&results))
    }
}

fn expand(mut coarse: Tape) -> Tape {
    coarse.set_size('j', coarse.size('d'));
    coarse.rewritten(|tape, node| match &node.op {
        Op::Coarse(op, _) => tape.write_out(op.name, &node.inputs, node.axes),
        _ => tape.nodes.push(node),
    })
}

impl Tape {
    fn write_out(&mut self, name: &str, inputs: &[Tensor], axes: Axes) {
        let x = inputs[0];
        match name {
            "norm" => self.norm(x, inputs[1]),
            "rotary" => self.rotate(x),
            "activation" => self.silu(x),
            "gate" => {
                let gate = self.silu(x);
                self.einsum("gate", [gate, inputs[1]], axes)
            }
            "repeat" => {
                let group = self.size('h') / self.size('k');
                let owners = self.table("kh", |at| f32::from(at[0] == at[1] / group));
                self.einsum("repeat", [x, owners], axes)
            }
            "softmax" => self.softmax(x),
            "cross_entropy" => self.cross_entropy(x, inputs[1]),
            other => unreachable!("{other} is not in a Llama-style model"),
        };
    }

    fn norm(&mut self, x: Tensor, scales: Tensor) -> Tensor {
        let axes = self[x].axes;
        let rows = &axes[..axes.len() - 1];
        let squares = self.einsum("norm", [x, x], rows);
        let width = self.ty(scales).element_count() as f32;
        let mean = self.scale(squares, 1.0 / width);
        let epsilon = self.table(rows, |_| NORM_EPSILON);
        let shifted = self.add(mean, epsilon);
        let factor = self.unary(UnaryOp::Rsqrt, shifted);
        let normed = self.einsum("norm", [x, factor], axes);
        self.einsum("norm", [normed, scales], axes)
    }

    /// Pairs element `i` of a head with element `i + d / 2`.
    fn rotate(&mut self, x: Tensor) -> Tensor {
        let half = self.size('d') / 2;
        let rotation = self.table("sdj", |at| {
            let angle = at[0] as f32 * ROTARY_BASE.powf(-((at[1] % half) as f32) / half as f32);
            match (at[1], at[2]) {
                (from, to) if from == to => angle.cos(),
                (from, to) if from + half == to => angle.sin(),
                (from, to) if to + half == from => -angle.sin(),
                _ => 0.0,
            }
        });
        let axes = self[x].axes;
        let rotated =
            self.einsum("rotary", [x, rotation], if axes == "bshd" { "bshj" } else { "bskj" });
        self.push(Op::Rename, "rotary", &[rotated], axes)
    }

    fn silu(&mut self, x: Tensor) -> Tensor {
        let sigmoid = self.unary(UnaryOp::Logistic, x);
        self.einsum("silu", [x, sigmoid], self[x].axes)
    }

    fn softmax(&mut self, scores: Tensor) -> Tensor {
        let scaled = self.scale(scores, (self.size('d') as f32).powf(-0.5));
        let powers = self.unary(UnaryOp::Exponential, scaled);
        let mask = self.table("st", |at| f32::from(at[1] <= at[0]));
        let visible = self.einsum("softmax", [powers, mask], "bhst");
        let sums = self.einsum("softmax", [powers, mask], "bhs");
        let root = self.unary(UnaryOp::Rsqrt, sums);
        let inverse = self.einsum("softmax", [root, root], "bhs");
        self.einsum("softmax", [visible, inverse], "bhst")
    }

    fn cross_entropy(&mut self, logits: Tensor, tokens: Tensor) -> Tensor {
        let powers = self.unary(UnaryOp::Exponential, logits);
        let ones = self.table("v", |_| 1.0);
        let sums = self.einsum("loss", [powers, ones], "bs");
        let normaliser = self.unary(UnaryOp::Log, sums);
        self.set_size('u', self.size('v'));
        let minus_identity = self.table("uv", |at| -f32::from(at[0] == at[1]));
        let picks = self.lookup(minus_identity, tokens, "bsv");
        let picked = self.einsum("loss", [logits, picks], "bs");
        self.add(normaliser, picked)
    }

    fn unary(&mut self, op: UnaryOp, x: Tensor) -> Tensor {
        self.push(Op::Unary(op), "function", &[x], self[x].axes)
    }

    fn scale(&mut self, x: Tensor, factor: f32) -> Tensor {
        let factor = self.table("", |_| factor);
        self.einsum("scale", [x, factor], self[x].axes)
    }

    fn table(&mut self, axes: Axes, entry: impl Fn(&[usize]) -> f32) -> Tensor {
        let indices = axes.chars().map(|letter| 0..self.size(letter)).multi_cartesian_product();
        let values = indices.map(|index| entry(&index)).collect();
        self.leaf(Op::Table(values), "table", axes, DType::F32)
    }
}
