//! A model's parameters and FLOPs, counted on its forward pass.

use crate::forward::Pass;
use crate::tape::{Axes, Tape, Tensor};
use crate::{Model, Recipe};

impl Model {
    pub fn parameter_count(&self) -> u64 {
        self.count_weights(|_, _| 1.0) as u64
    }

    /// The parameters without the experts that a token passes by.
    pub fn active_parameter_count(&self) -> u64 {
        self.count_weights(|_, axes| self.share_used(axes)) as u64
    }

    /// The FLOPs to train on one token, as MFU counts them: each product once forward and twice
    /// backward, with nothing for padding, masked scores or recomputation.
    pub fn training_flops_per_token(&self, length: usize) -> f64 {
        let multiplied = self.count_weights(|name, axes| match name {
            "embedding" => f64::from(self.tied_embeddings),
            "layer_embedding" => 0.0,
            _ => self.share_used(axes) * f64::from(axes.len() > 1),
        });
        let attended = self.layer_kinds(length).into_iter().map(|(layer, count)| {
            let keys = length as f64 * self.masked_share(layer, length, 1);
            keys * (count * self.heads * (2 * layer.head_dim + self.rope_dim)) as f64
        });
        6.0 * (multiplied + attended.sum::<f64>())
    }

    fn share_used(&self, axes: Axes) -> f64 {
        if axes.contains('f') { self.experts_per_token as f64 / self.experts as f64 } else { 1.0 }
    }

    fn count_weights(&self, share: impl Fn(&str, Axes) -> f64) -> f64 {
        let pass = Pass { has_scales: true, ..Pass::training(self, &Recipe::new(1, 1)) };
        pass.sum_over_weights(|tape, weight| {
            let elements: f64 = tape.ty(weight).dims.iter().map(|&size| size as f64).product();
            elements * share(tape[weight].name, tape[weight].axes)
        })
    }
}

impl Pass<'_> {
    /// Adds `measure` up over each weight of the whole model.
    pub fn sum_over_weights(self, measure: impl Fn(&Tape, Tensor) -> f64) -> f64 {
        let kinds = self.model.layer_kinds(1).into_iter();
        let layers = kinds.map(|(layer, count)| (self.layer(layer), count));
        let embedding = (self.embedding(), usize::from(!self.model.tied_embeddings));
        let sum = |(tape, copies): (Tape, usize)| {
            copies as f64 * tape.weights().map(|weight| measure(&tape, weight)).sum::<f64>()
        };
        layers.chain([embedding, (self.loss(), 1)]).map(sum).sum()
    }
}
