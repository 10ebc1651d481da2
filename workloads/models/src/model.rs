//! The dimensions of a decoder-only transformer, and the kinds of layer that follow from them.

macro_rules! dimensions {
    (counts { $($(#[doc = $count_doc:literal])+ $count:ident,)+ }
     flags { $($(#[doc = $flag_doc:literal])+ $flag:ident = $default:literal,)+ }) => {
        /// A count of 0 is unset: the feature is absent, or the count follows from the others.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Model {
            $($(#[doc = $count_doc])+ pub $count: usize,)+
            $($(#[doc = $flag_doc])+ pub $flag: bool,)+
        }

        impl Default for Model {
            fn default() -> Self {
                Self { $($count: 0,)+ $($flag: $default,)+ }
            }
        }

        impl Model {
            /// The name, the meaning and the place of each count.
            pub const COUNTS: &[Field<usize>] =
                &[$((stringify!($count), concat!($($count_doc),+), |model| &mut model.$count),)+];
            pub const FLAGS: &[Field<bool>] =
                &[$((stringify!($flag), concat!($($flag_doc),+), |model| &mut model.$flag),)+];
        }
    };
}

type Field<T> = (&'static str, &'static str, fn(&mut Model) -> &mut T);

dimensions! {
    counts {
        /// Decoder layers.
        layers,
        /// Width of the residual stream.
        d_model,
        /// Hidden width of an MLP.
        d_ff,
        /// Query heads.
        heads,
        /// Key and value heads; by default, one for each query head.
        kv_heads,
        /// Width of a head; by default, d_model / heads.
        head_dim,
        /// Tokens in the vocabulary.
        vocab,
        /// Routed experts in a layer.
        experts,
        /// Experts that each token goes to.
        experts_per_token,
        /// Hidden width of an expert; by default, d_ff.
        expert_d_ff,
        /// Experts that every token also goes to.
        shared_experts,
        /// Layers that have a plain MLP in place of experts.
        dense_layers,
        /// Tokens that a local layer attends to.
        window,
        /// With a window, one layer in this many attends to everything.
        global_every,
        /// Width of a head in those global layers, if it differs.
        global_head_dim,
        /// Key and value heads in those global layers, if they differ.
        global_kv_heads,
        /// Latent attention: the rank of the keys and values.
        kv_rank,
        /// Latent attention: the rank of the queries.
        query_rank,
        /// Latent attention: the rotary part of a key, beyond head_dim.
        rope_dim,
        /// The last this many layers reuse earlier keys and values.
        shared_kv_layers,
        /// Hidden width of the MLP in those layers, if it differs.
        shared_kv_d_ff,
        /// Width of the embedding that each layer has of its own.
        layer_embedding_dim,
    }
    flags {
        /// An MLP has a gate as well as an up projection.
        gated_mlp = true,
        /// The logits use the embedding table.
        tied_embeddings = false,
        /// Queries and keys get rotary position embeddings.
        rotary = true,
        /// Queries and keys are normalised.
        qk_norm = false,
        /// The results of attention and of the MLP are normalised too.
        post_norms = false,
        /// Attention and the MLP read the same input.
        parallel_block = false,
        /// The window is a fixed chunk of the sequence, and does not slide.
        chunked_window = false,
        /// Global layers have one projection for keys and values.
        global_values_are_keys = false,
    }
}

/// What tells one of a model's layers from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layer {
    /// 0 for a layer that attends to everything.
    pub window: usize,
    pub head_dim: usize,
    pub kv_heads: usize,
    pub values_are_keys: bool,
    pub shares_kv: bool,
    pub has_experts: bool,
}

impl Model {
    /// The most layers, and the largest of any other count.
    const MAX_LAYERS: usize = 4096;
    const MAX_COUNT: usize = 1 << 21;

    /// What keeps these dimensions from being a model, each with the key to blame.
    pub fn problems(&self) -> Vec<(&'static str, String)> {
        let mut problems = Vec::new();
        let mut copy = self.clone();
        for &(key, _, field) in Self::COUNTS {
            let limit = match key {
                "layers" | "heads" | "experts" | "shared_experts" => Self::MAX_LAYERS,
                _ => Self::MAX_COUNT,
            };
            let is_required = ["layers", "d_model", "d_ff", "heads", "vocab"].contains(&key);
            match *field(&mut copy) {
                0 if is_required => problems.push((key, "give it, or a `name` or `config`".into())),
                count if count > limit => problems.push((key, format!("the limit is {limit}"))),
                _ => {}
            }
        }
        if !problems.is_empty() {
            return problems;
        }
        let mut check = |key, holds: bool, message: String| {
            problems.extend((!holds).then_some((key, message)));
        };
        let (heads, layers) = (self.heads, self.layers);
        for (key, count) in [("kv_heads", self.kv_heads), ("global_kv_heads", self.global_kv_heads)]
        {
            check(
                key,
                heads.is_multiple_of(count.max(1)),
                format!("must divide the {heads} heads"),
            );
        }
        let is_even = self.head_dim > 0 || self.d_model.is_multiple_of(heads);
        check("heads", is_even, "must divide `d_model`, unless `head_dim` is given".into());
        let routed = match self.experts {
            0 | 1 => 0..=1,
            experts => 1..=experts,
        };
        let message = format!("must be from 1 to the number of `experts`, {}", self.experts);
        check("experts_per_token", routed.contains(&self.experts_per_token), message);
        let message = format!("must be fewer than the {layers} layers");
        check("shared_kv_layers", self.shared_kv_layers < layers, message);
        problems
    }

    pub fn has_experts(&self) -> bool {
        self.experts > 1 && self.dense_layers < self.layers
    }

    pub(crate) fn expert_width(&self) -> usize {
        or(self.expert_d_ff, self.d_ff)
    }

    /// Each kind of layer and how many there are. A window that holds `length` tokens is none.
    pub(crate) fn layer_kinds(&self, length: usize) -> Vec<(Layer, usize)> {
        let (head_dim, kv_heads) =
            (or(self.head_dim, self.d_model / self.heads), or(self.kv_heads, self.heads));
        let mut kinds: Vec<(Layer, usize)> = Vec::new();
        for index in 0..self.layers {
            let is_global = self.window > 0 && (index + 1).is_multiple_of(self.global_every);
            let global = |count: usize| if is_global { count } else { 0 };
            let layer = Layer {
                window: if is_global || self.window >= length { 0 } else { self.window },
                head_dim: or(global(self.global_head_dim), head_dim),
                kv_heads: or(global(self.global_kv_heads), kv_heads),
                values_are_keys: is_global && self.global_values_are_keys,
                shares_kv: index + self.shared_kv_layers >= self.layers,
                has_experts: self.experts > 1 && index >= self.dense_layers,
            };
            match kinds.iter_mut().find(|(known, _)| *known == layer) {
                Some((_, count)) => *count += 1,
                None => kinds.push((layer, 1)),
            }
        }
        kinds
    }
}

/// `count`, unless it is unset.
pub(crate) fn or(count: usize, default: usize) -> usize {
    if count == 0 { default } else { count }
}
