//! Attention: grouped or latent, over a whole sequence or over a cache.

use tpusim_ir::DType;

use super::Writer;
use crate::Model;
use crate::coarse::{Blocks, DECODE, FLASH, LATENT_DECODE, PREFILL, REPEAT, ROTARY, SOFTMAX};
use crate::model::{Layer, or};
use crate::tape::{Op, Tensor};

#[derive(Clone, Copy)]
pub(crate) enum Attending {
    Flash {
        block: usize,
    },
    DotProduct,
    /// The positions are one sequence's, and attend to this many tokens on average.
    Prefill {
        context: usize,
        cache: DType,
    },
    /// Each position is a sequence of its own, with this many tokens behind it.
    Decode {
        context: usize,
        cache: DType,
    },
}

impl Writer<'_> {
    pub(super) fn attention(&mut self, x: Tensor, layer: Layer) -> Tensor {
        let model = self.pass.model;
        self.tape.set_size('k', model.key_heads(layer).max(self.pass.head_shards.min(model.heads)));
        self.tape.set_size('d', layer.head_dim + model.rope_dim);
        self.tape.set_size('w', layer.head_dim);
        self.tape.set_size(
            't',
            match self.pass.attending {
                Attending::Prefill { context, .. } | Attending::Decode { context, .. } => {
                    context.min(or(layer.window, context))
                }
                _ => self.pass.length,
            },
        );
        let context =
            if model.kv_rank > 0 { self.latent(x, layer) } else { self.grouped(x, layer) };
        self.project("out_proj", context, "hwe", "bse")
    }

    fn grouped(&mut self, x: Tensor, layer: Layer) -> Tensor {
        let queries = self.project("query_proj", x, "ehd", "bshd");
        let queries = self.position("query_norm", queries);
        if layer.shares_kv {
            let [keys, values] = ["bskd", "bskw"]
                .map(|axes| self.tape.leaf(Op::Cache, "shared", axes, self.pass.dtype));
            return self.attend([queries, keys, values], layer);
        }
        let keys = self.project("key_proj", x, "ekd", "bskd");
        let values = match layer.values_are_keys {
            true => self.tape.push(Op::Rename, "values", &[keys], "bskw"),
            false => self.project("value_proj", x, "ekw", "bskw"),
        };
        let keys = self.position("key_norm", keys);
        self.attend([queries, keys, values], layer)
    }

    fn position(&mut self, norm: &'static str, heads: Tensor) -> Tensor {
        let heads = if self.pass.model.qk_norm { self.norm(norm, heads) } else { heads };
        if self.pass.model.rotary { self.tape.map(&ROTARY, &[heads]) } else { heads }
    }

    /// The rotary part of a key, which the heads share, is counted as part of the latent.
    fn latent(&mut self, x: Tensor, layer: Layer) -> Tensor {
        let model = self.pass.model;
        self.tape.set_size('q', model.query_rank);
        self.tape.set_size('r', model.kv_rank);
        let queries = if model.query_rank > 0 {
            let low = self.project("query_wa_proj", x, "eq", "bsq");
            let low = self.norm("query_norm", low);
            self.project("query_proj", low, "qhd", "bshd")
        } else {
            self.project("query_proj", x, "ehd", "bshd")
        };
        let queries = self.tape.map(&ROTARY, &[queries]);
        let latent = self.project("kv_wa_proj", x, "er", "bsr");
        let latent = self.norm("kv_norm", latent);
        if let Attending::Decode { cache, .. } = self.pass.attending {
            // The key and value projections move to the query's side, so the cache stays small.
            self.tape.set_size('r', model.kv_rank + model.rope_dim);
            let absorbed = self.project("key_proj", queries, "hdr", "bshr");
            let cache = self.tape.leaf(Op::Cache, "cache", "str", cache);
            let context = self.tape.map(&LATENT_DECODE, &[absorbed, cache]);
            return self.project("value_proj", context, "hrw", "bshw");
        }
        let keys = self.project("key_proj", latent, "rkd", "bskd");
        let keys = self.tape.map(&ROTARY, &[keys]);
        let values = self.project("value_proj", latent, "rkw", "bskw");
        self.attend([queries, keys, values], layer)
    }

    fn attend(&mut self, [queries, keys, values]: [Tensor; 3], layer: Layer) -> Tensor {
        let (kernel, cache, axes) = match self.pass.attending {
            Attending::Flash { block } => {
                let share = self.pass.model.masked_share(layer, self.pass.length, block);
                let op = Op::Coarse(&FLASH, Some(Blocks { side: block, share }));
                return self.tape.push(op, FLASH.name, &[queries, keys, values], "bshw");
            }
            Attending::DotProduct => return self.dot_product([queries, keys, values]),
            Attending::Prefill { cache, .. } => (&PREFILL, cache, ["btkd", "btkw"]),
            Attending::Decode { cache, .. } => (&DECODE, cache, ["sktd", "sktw"]),
        };
        let [keys, values] = axes.map(|axes| self.tape.leaf(Op::Cache, "cache", axes, cache));
        self.tape.coarse(kernel, &[queries, keys, values], "bshw")
    }

    fn dot_product(&mut self, [queries, keys, values]: [Tensor; 3]) -> Tensor {
        let [keys, values] =
            [(keys, "bshd", "bthd"), (values, "bshw", "bthw")].map(|(x, own, attended)| {
                let is_grouped = self.tape.size('k') < self.tape.size('h');
                let x = if is_grouped { self.tape.coarse(&REPEAT, &[x], own) } else { x };
                self.tape.push(Op::Rename, "attended", &[x], attended)
            });
        let scores = self.tape.einsum("scores", [queries, keys], "bhst");
        let weights = self.tape.map(&SOFTMAX, &[scores]);
        self.tape.einsum("context", [weights, values], "bshw")
    }
}

impl Model {
    /// Latent attention makes keys for every head.
    pub(crate) fn key_heads(&self, layer: Layer) -> usize {
        if self.kv_rank > 0 { self.heads } else { layer.kv_heads }
    }

    /// The share of a layer's scores that lie in blocks which the mask does not wholly hide.
    pub(crate) fn masked_share(&self, layer: Layer, length: usize, block: usize) -> f64 {
        let block = block.min(length);
        let side = length.div_ceil(block) as f64;
        let reach = match (layer.window, self.chunked_window) {
            (0, _) => side,
            (window, true) => return (window.div_ceil(block) as f64 + 1.0) / (2.0 * side),
            (window, false) => side.min((window - 1).div_ceil(block) as f64 + 1.0),
        };
        reach * (side - (reach - 1.0) / 2.0) / (side * side)
    }
}
