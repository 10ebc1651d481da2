//! A model's dimensions from a Hugging Face `config.json`.

use serde_json::Value;

use crate::Model;
use crate::model::or;

/// The values of `model_type` whose layers are those that a [`Model`] describes.
const TYPES: &str = "llama llama4 mistral mistral3 mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gemma3 \
    gemma4 deepseek_v2 deepseek_v3 kimi_k2 gpt2 gpt_oss phi3";

impl Model {
    /// Of a model with several encoders, reads the text decoder.
    pub fn from_hugging_face(json: &str) -> Result<Self, String> {
        let outer: Value =
            serde_json::from_str(json).map_err(|error| format!("is not JSON: {error}"))?;
        let config = outer.get("text_config").unwrap_or(&outer);
        let kind = config["model_type"].as_str().or(outer["model_type"].as_str());
        let kind = kind.ok_or("has no `model_type`")?.trim().to_lowercase();
        let kind = kind.trim_end_matches("_text");
        if !TYPES.split(' ').any(|known| known == kind) {
            return Err(format!("the model type `{kind}` is not supported; these are: {TYPES}"));
        }
        let is_count = |value: &Value| value.is_null() || value.is_u64();
        let bad = std::cell::Cell::new(None);
        let count = |keys: &'static str| {
            bad.set(bad.get().or(keys.split(' ').find(|&key| !is_count(&config[key]))));
            keys.split(' ').find_map(|key| config[key].as_u64()).unwrap_or(0) as usize
        };
        let flag = |key: &str| config[key].as_bool().or(outer[key].as_bool());
        let is_gemma = kind.starts_with("gemma");
        let mut model = Self {
            layers: count("num_hidden_layers n_layer"),
            d_model: count("hidden_size n_embd"),
            d_ff: count("intermediate_size_mlp intermediate_size n_inner"),
            heads: count("num_attention_heads n_head"),
            kv_heads: count("num_key_value_heads"),
            head_dim: count("qk_nope_head_dim head_dim"),
            vocab: count("vocab_size"),
            experts: count("n_routed_experts num_local_experts num_experts"),
            experts_per_token: count("num_experts_per_tok experts_per_token top_k_experts"),
            expert_d_ff: count("moe_intermediate_size expert_intermediate_size intermediate_size"),
            shared_experts: count("n_shared_experts"),
            dense_layers: count("first_k_dense_replace"),
            window: count("attention_chunk_size sliding_window"),
            global_every: count("sliding_window_pattern"),
            global_head_dim: count("global_head_dim"),
            global_kv_heads: count("num_global_key_value_heads"),
            kv_rank: count("kv_lora_rank"),
            query_rank: count("q_lora_rank"),
            rope_dim: count("qk_rope_head_dim"),
            shared_kv_layers: count("num_kv_shared_layers"),
            shared_kv_d_ff: 0,
            layer_embedding_dim: count("hidden_size_per_layer_input"),
            gated_mlp: kind != "gpt2",
            tied_embeddings: flag("tie_word_embeddings").unwrap_or(is_gemma || kind == "gpt2"),
            rotary: kind != "gpt2",
            qk_norm: matches!(kind, "qwen3" | "qwen3_moe" | "gemma3" | "gemma4"),
            post_norms: is_gemma && kind != "gemma",
            parallel_block: false,
            chunked_window: kind == "llama4",
            global_values_are_keys: flag("attention_k_eq_v").unwrap_or(false),
        };
        if flag("use_sliding_window") == Some(false) {
            model.window = 0;
        }
        if flag("use_double_wide_mlp") == Some(true) {
            model.shared_kv_d_ff = model.d_ff.saturating_mul(2);
        }
        match kind {
            "gpt2" if model.d_ff == 0 => model.d_ff = model.d_model.saturating_mul(4),
            "gemma2" | "gpt_oss" => model.global_every = 2,
            "gemma3" | "gemma4" => {
                // Files leave out what equals the configuration class's defaults.
                model.global_every = or(model.global_every, 6);
                model.head_dim = or(model.head_dim, 256);
                model.heads = or(model.heads, 8);
                model.kv_heads = or(model.kv_heads, 4);
                model.vocab = or(model.vocab, 262_208);
                model.shared_experts = model.d_ff / model.expert_width().max(1);
            }
            "llama4" => {
                let step = count("interleave_moe_layer_step").max(1);
                (model.global_every, model.shared_experts) = (4, 1);
                model.dense_layers = model.layers - model.layers / step;
            }
            _ => {}
        }
        let types = config["layer_types"].as_array();
        if let Some(first) = types.and_then(|it| it.iter().position(|it| it == "full_attention")) {
            model.global_every = first + 1;
        }
        bad.get().map_or(Ok(model), |key| Err(format!("`{key}` is not a whole number")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_gives_the_built_in_model() {
        let json = r#"{"model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168,
            "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_attention_heads": 128,
            "num_key_value_heads": 128, "vocab_size": 129280, "n_routed_experts": 256,
            "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
            "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}"#;
        let built_in = Model { kv_heads: 128, ..Model::named("deepseek3-671b").unwrap() };
        assert_eq!(Model::from_hugging_face(json), Ok(built_in));
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        let error = |json| Model::from_hugging_face(json).unwrap_err();
        assert!(error(r#"{"model_type": "mamba"}"#).contains("`mamba` is not supported"));
        assert!(error(r#"{"model_type": "llama", "head_dim": "64"}"#).contains("`head_dim`"));
    }
}
