//! A training scenario as MaxText's configuration.

use tpusim_core::Hardware;
use tpusim_ir::DType;
use tpusim_models::{Attention, Parallelism, Remat};

use super::Training;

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
        let minimal = ["query_proj", "key_proj", "value_proj", "out_proj", "mlpwi_0", "mlpwi_1"];
        let saved = minimal.iter().filter(|_| recipe.remat == Remat::Minimal).chain(&recipe.save);
        let saved: indexmap::IndexSet<_> =
            saved.filter(|name| !recipe.offload.contains(name)).collect();
        match recipe.remat {
            Remat::None => flag("remat_policy", &"none"),
            _ if saved.is_empty() && recipe.offload.is_empty() => flag("remat_policy", &"full"),
            _ => {
                flag("remat_policy", &"custom");
                saved.into_iter().for_each(|name| flag(name, &"device"));
                recipe.offload.iter().for_each(|name| flag(name, &"offload"));
            }
        }
        flag(
            "attention",
            &if recipe.attention == Attention::Flash { "flash" } else { "dot_product" },
        );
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
}
