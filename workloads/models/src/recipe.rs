//! How a model is trained: the batch, the mesh, what is kept for the backward pass, and the types.

use tpusim_ir::DType;

use crate::Parallelism;

/// MaxText's names for the tensors that can be kept, each with the names here that it stands for.
pub const CHECKPOINT_NAMES: &[(&str, &[&str])] = &[
    ("decoder_layer_input", &["decoder_layer_input"]),
    ("query_proj", &["query_proj"]),
    ("key_proj", &["key_proj"]),
    ("value_proj", &["value_proj"]),
    ("kv_proj", &["key_proj", "value_proj"]),
    ("qkv_proj", &["query_proj", "key_proj", "value_proj"]),
    ("query_wa_proj", &["query_wa_proj"]),
    ("kv_wa_proj", &["kv_wa_proj"]),
    ("mla_q", &["query_proj"]),
    ("mla_kv", &["key_proj", "value_proj"]),
    ("context", &["context"]),
    ("attention_out", &["context"]),
    ("out_proj", &["out_proj"]),
    ("mlpwi", &["mlpwi_0", "mlpwi_1"]),
    ("mlpwi_0", &["mlpwi_0"]),
    ("mlpwi_1", &["mlpwi_1"]),
    ("mlpwo", &["mlpwo"]),
    ("moe_mlpwi_0", &["mlpwi_0"]),
    ("moe_mlpwi_1", &["mlpwi_1"]),
    ("moe_mlpwo", &["mlpwo"]),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// Sequences in a step, over all devices and microbatches.
    pub global_batch: usize,
    pub sequence_length: usize,
    /// Over all slices.
    pub mesh: Parallelism,
    /// The parts of the batch whose gradients are added up; a pipeline streams them.
    pub microbatches: usize,
    pub remat: Remat,
    /// Keys of [`CHECKPOINT_NAMES`] that stay in HBM, and that go to host memory.
    pub save: Vec<&'static str>,
    pub offload: Vec<&'static str>,
    pub attention: Attention,
    /// The side of a flash attention kernel's blocks, which it computes whole or not at all.
    pub attention_block: usize,
    pub weight_dtype: DType,
    /// Of Adam's first moment; the second has the weights' type.
    pub moment_dtype: DType,
    pub matmul_dtype: DType,
    /// The logits are made for one of this many parts of the sequence at a time.
    pub loss_chunks: usize,
    /// `None` is dropless.
    pub capacity_factor: Option<f64>,
    /// The busiest expert shard's tokens over the mean.
    pub load_imbalance: f64,
}

/// What the backward pass computes again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remat {
    /// All but each layer's input.
    Full,
    /// All but the attention projections and the MLP's input projections.
    Minimal,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    Flash,
    /// The scores pass through HBM.
    DotProduct,
}

/// Where the forward pass leaves a tensor for the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    InHbm,
    OnHost,
}

impl Recipe {
    /// On one device, with MaxText's defaults.
    pub fn new(global_batch: usize, sequence_length: usize) -> Self {
        Self {
            global_batch,
            sequence_length,
            mesh: Parallelism::default(),
            microbatches: 1,
            remat: Remat::Full,
            save: Vec::new(),
            offload: Vec::new(),
            attention: Attention::Flash,
            attention_block: 512,
            weight_dtype: DType::F32,
            moment_dtype: DType::F32,
            matmul_dtype: DType::Bf16,
            loss_chunks: 1,
            capacity_factor: None,
            load_imbalance: 1.0,
        }
    }

    pub fn keeps(&self, name: &str) -> Option<Keep> {
        let is_in = |list: &[&str]| {
            let meanings = |key| CHECKPOINT_NAMES.iter().find(|known| known.0 == key);
            list.iter().filter_map(|&key| meanings(key)).any(|(_, names)| names.contains(&name))
        };
        let is_kept = match self.remat {
            Remat::Full => false,
            Remat::Minimal => name.ends_with("_proj") || name.starts_with("mlpwi"),
            Remat::None => true,
        };
        if is_in(&self.offload) {
            return Some(Keep::OnHost);
        }
        (is_kept || name == "decoder_layer_input" || is_in(&self.save)).then_some(Keep::InHbm)
    }
}
