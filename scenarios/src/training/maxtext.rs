//! A training scenario as MaxText's configuration.

use tpusim_core::Hardware;
use tpusim_ir::DType;
use tpusim_models::{Attention, CHECKPOINT_NAMES, Keep, Parallelism, Recipe, Remat};

use super::Training;

const DEFAULT_BLOCK: usize = 512;
const BLOCK_FLAGS: [&str; 6] = [
    "sa_block_q",
    "sa_block_kv",
    "sa_block_kv_compute",
    "sa_block_q_dkv",
    "sa_block_kv_dkv",
    "sa_block_kv_dkv_compute",
];
/// What Google's recipes give kernels with large blocks.
const MOST_SCOPED_VMEM: u64 = 96 << 20;

impl Training {
    /// Everything but the model, the data and the run's name.
    pub fn maxtext_flags(&self, hardware: &Hardware) -> Vec<String> {
        let recipe = self.recipe_on(hardware);
        let mut flags = Vec::new();
        let mut flag =
            |name: &str, value: &dyn ToString| flags.push(format!("{name}={}", value.to_string()));
        // MaxText's own defaults give fsdp and data the devices that are left, so each is stated.
        for (index, (axis, size)) in
            Parallelism::NAMES.into_iter().zip(self.recipe.mesh.sizes()).enumerate()
        {
            if size > 1 || axis == "fsdp" {
                flag(&format!("ici_{axis}_parallelism"), &size);
            }
            if index == self.across && hardware.slices() > 1 {
                flag(&format!("dcn_{axis}_parallelism"), &hardware.slices());
            }
        }
        flag("allow_split_physical_axes", &true);
        let is_pipelined = recipe.mesh.pipeline > 1;
        let accumulated = if is_pipelined { 1 } else { recipe.microbatches };
        flag(
            "per_device_batch_size",
            &(recipe.global_batch as f64 / (accumulated * recipe.mesh.devices()) as f64),
        );
        flag("max_target_length", &recipe.sequence_length);
        if recipe.microbatches > 1 {
            flag(
                if is_pipelined {
                    "num_pipeline_microbatches"
                } else {
                    "gradient_accumulation_steps"
                },
                &recipe.microbatches,
            );
        }
        for (name, value) in
            self.remat_flags().into_iter().chain(attention_flags(&recipe, hardware))
        {
            flag(name, &value);
        }
        for (name, dtype) in
            [("weight_dtype", recipe.weight_dtype), ("mu_dtype", recipe.moment_dtype)]
        {
            flag(name, &if dtype == DType::F32 { "float32" } else { "bfloat16" });
        }
        if recipe.matmul_dtype != DType::Bf16 {
            flag(
                "quantization",
                &if recipe.matmul_dtype == DType::S8 { "int8" } else { "fp8_full" },
            );
        }
        if recipe.loss_chunks > 1 {
            flag("num_vocab_tiling", &recipe.loss_chunks);
        }
        if let Some(factor) = recipe.capacity_factor.filter(|_| self.model.has_experts()) {
            flag("sparse_matmul", &false);
            flag("capacity_factor", &factor);
        }
        flags
    }

    /// MaxText has names of its own for the tensors of experts and of latent attention.
    fn remat_flags(&self) -> Vec<(&'static str, String)> {
        let recipe = &self.recipe;
        let is_in_model = |name: &str, tensors: &[&str]| match name {
            _ if name.starts_with("moe_") => self.model.has_experts(),
            _ if name.starts_with("mla_") || name.contains("_wa_") => self.model.kv_rank > 0,
            _ => tensors == [name],
        };
        let kept = CHECKPOINT_NAMES.iter().filter(|it| is_in_model(it.0, it.1)).filter_map(
            |&(name, tensors)| match recipe.keeps(tensors[0])? {
                Keep::OnHost => Some((name, "offload")),
                Keep::InHbm => (name != "decoder_layer_input").then_some((name, "device")),
            },
        );
        let mut flags: Vec<_> = kept.filter(|_| recipe.remat != Remat::None).collect();
        let policy = match recipe.remat {
            Remat::None => "none",
            _ if flags.is_empty() => "full",
            _ => "custom",
        };
        flags.insert(0, ("remat_policy", policy));
        flags.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
    }
}

fn attention_flags(recipe: &Recipe, hardware: &Hardware) -> Vec<(&'static str, String)> {
    if recipe.attention != Attention::Flash {
        return vec![("attention", "dot_product".into())];
    }
    let mut flags = vec![("attention", "flash".into()), ("sa_use_fused_bwd_kernel", "true".into())];
    let block = recipe.attention_block;
    if block != DEFAULT_BLOCK {
        flags.extend(BLOCK_FLAGS.map(|name| (name, block.to_string())));
    }
    if block > DEFAULT_BLOCK {
        let kib = hardware.chip().vmem_per_core.0.min(MOST_SCOPED_VMEM) / 1024;
        flags.push(("compile_xla_flags", format!("--xla_tpu_scoped_vmem_limit_kib={kib}")));
    }
    flags
}
