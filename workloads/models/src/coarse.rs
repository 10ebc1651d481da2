//! The ops that stand for many: what each reads, and the work of it and of its gradient.
//!
//! Counts of vector operations are for one element, and are estimates from the usual formulas.

use tpusim_ir::KernelStyle::{self, *};

#[derive(Debug)]
pub(crate) struct Coarse {
    pub name: &'static str,
    /// The factors of each input and then of the result. Empty if they are the tensors' own axes.
    pub terms: &'static [&'static str],
    /// The factors that cannot be cut across devices.
    pub whole: &'static str,
    pub work: Work,
    /// The kernels of its gradient, each with the inputs whose cotangents it makes.
    pub gradient: &'static [(&'static [usize], Work)],
    /// What those read besides the cotangent: inputs, or the result, which follows them.
    pub reads: &'static [usize],
}

#[derive(Debug)]
pub(crate) struct Work {
    pub style: KernelStyle,
    /// The letters of each product's batch, rows, contraction and columns.
    pub matmuls: &'static [[&'static str; 4]],
    /// What the vector work is done over; empty for the first result.
    pub space: &'static str,
    pub vector_ops: f64,
    pub transcendentals: f64,
}

/// The squares of scores that flash attention computes whole or not at all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub side: usize,
    /// Of those that its mask leaves.
    pub share: f64,
}

const fn vector(style: KernelStyle, vector_ops: f64, transcendentals: f64) -> Work {
    Work { style, matmuls: &[], space: "", vector_ops, transcendentals }
}

const fn scores(style: KernelStyle, matmuls: &'static [[&'static str; 4]], ops: f64) -> Work {
    Work { style, matmuls, space: "bkgst", vector_ops: ops, transcendentals: 1.0 }
}

const fn plain(
    name: &'static str,
    work: Work,
    gradient: &'static [(&'static [usize], Work)],
    reads: &'static [usize],
) -> Coarse {
    Coarse { name, terms: &[], whole: "", work, gradient, reads }
}

/// Of a tensor and its scales.
pub(crate) static NORM: Coarse =
    plain("norm", vector(Rows, 6.0, 0.0), &[(&[0, 1], vector(Rows, 12.0, 0.0))], &[0, 1]);

pub(crate) static UNSCALED_NORM: Coarse =
    plain("norm", vector(Rows, 6.0, 0.0), &[(&[0], vector(Rows, 12.0, 0.0))], &[0]);

pub(crate) static ROTARY: Coarse =
    plain("rotary", vector(Rows, 6.0, 0.0), &[(&[0], vector(Rows, 6.0, 0.0))], &[]);

pub(crate) static ACTIVATION: Coarse =
    plain("activation", vector(Fused, 6.0, 1.0), &[(&[0], vector(Fused, 10.0, 1.0))], &[0]);

/// Of a gate and what it scales.
pub(crate) static GATE: Coarse =
    plain("gate", vector(Fused, 7.0, 1.0), &[(&[0, 1], vector(Fused, 13.0, 1.0))], &[0, 1]);

/// With the causal mask.
pub(crate) static SOFTMAX: Coarse =
    plain("softmax", vector(Rows, 8.0, 1.0), &[(&[0], vector(Rows, 5.0, 0.0))], &[1]);

/// Gives each query head its key head.
pub(crate) static REPEAT: Coarse = Coarse {
    terms: &["bskd", "bs(kg)d"],
    ..plain("repeat", vector(Fused, 0.0, 0.0), &[(&[0], vector(Rows, 1.0, 0.0))], &[])
};

/// Of logits and the right tokens.
pub(crate) static CROSS_ENTROPY: Coarse = plain(
    "cross_entropy",
    Work { space: "bsv", ..vector(Rows, 7.0, 1.0) },
    &[(&[0], vector(Rows, 7.0, 1.0))],
    &[0, 1],
);

pub(crate) static SAMPLE: Coarse =
    plain("sample", Work { space: "bsv", ..vector(Rows, 6.0, 1.0) }, &[], &[]);

/// Turns a router's logits into the weights of the chosen experts.
pub(crate) static TOP_K: Coarse =
    plain("top_k", vector(Rows, 48.0, 1.0), &[(&[0], vector(Rows, 5.0, 0.0))], &[1]);

/// Sorts tokens by their experts. Its slots are cut across devices as the positions are.
pub(crate) static DISPATCH: Coarse = Coarse {
    terms: &["bse", "bsx", "xbse"],
    ..plain("dispatch", vector(Routing, 0.0, 0.0), &[(&[0], vector(Routing, 1.0, 0.0))], &[1])
};

/// Puts tokens back in order, and adds up their experts' results.
pub(crate) static COMBINE: Coarse = Coarse {
    terms: &["xbse", "bsx", "bse"],
    ..plain("combine", vector(Routing, 2.0, 0.0), &[(&[0, 1], vector(Routing, 3.0, 0.0))], &[0, 1])
};

/// The one-hot matrix that sends each token to its slot of an expert with a capacity.
pub(crate) static SLOTS: Coarse =
    plain("slots", vector(Fused, 3.0, 0.0), &[(&[0], vector(Rows, 2.0, 0.0))], &[]);

const KEYS: [&str; 4] = ["bkg", "s", "d", "t"];
const VALUES: [&str; 4] = ["bkg", "s", "t", "w"];

/// The gradient finds the scores again, once, as splash attention's fused kernel does.
pub(crate) static FLASH: Coarse = Coarse {
    name: "context",
    terms: &["bs(kg)d", "btkd", "btkw", "bs(kg)w"],
    whole: "tdw",
    work: scores(Attention, &[KEYS, VALUES], 8.0),
    gradient: &[
        (&[0], scores(Attention, &[KEYS, ["bkg", "s", "w", "t"], ["bkg", "s", "t", "d"]], 10.0)),
        (
            &[1, 2],
            Work {
                transcendentals: 0.0,
                ..scores(Attention, &[["bkg", "t", "s", "d"], ["bkg", "t", "s", "w"]], 2.0)
            },
        ),
    ],
    reads: &[0, 1, 2, 3],
};

/// A chunk of a prompt, over the pages of its own sequence.
pub(crate) static PREFILL: Coarse = Coarse {
    terms: FLASH.terms,
    whole: "tdw",
    ..plain("prefill_attention", scores(PagedPrefill, &[KEYS, VALUES], 8.0), &[], &[])
};

/// One token of each sequence, over that sequence's pages.
pub(crate) static DECODE: Coarse = Coarse {
    terms: &["bs(kg)d", "sktd", "sktw", "bs(kg)w"],
    whole: "tdw",
    ..plain(
        "decode_attention",
        scores(PagedDecode, &[["bsk", "g", "d", "t"], ["bsk", "g", "t", "w"]], 8.0),
        &[],
        &[],
    )
};

/// The same in latent space, where all heads share one array of keys and values.
pub(crate) static LATENT_DECODE: Coarse = Coarse {
    terms: &["bshr", "str", "bshr"],
    whole: "tr",
    ..plain(
        "decode_attention",
        Work {
            space: "bhst",
            ..scores(PagedDecode, &[["bs", "h", "r", "t"], ["bs", "h", "t", "r"]], 8.0)
        },
        &[],
        &[],
    )
};

/// Finds the largest magnitudes, and then scales and rounds.
pub(crate) static QUANTIZE: Work = vector(Quantize, 6.0, 0.0);

/// A gradient is rounded to integers at random, as AQT does: 59 more operations draw each number.
pub(crate) static QUANTIZE_AT_RANDOM: Work = vector(Quantize, 65.0, 0.0);

pub(crate) static ADAM: Work = vector(Alone, 14.0, 2.0);
