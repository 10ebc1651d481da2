//! Reads `[training]`, and checks that its model, batch and mesh suit each other.

use tpusim_core::{Hardware, suggest};
use tpusim_models::{Attention, CHECKPOINT_NAMES, Model, Parallelism, Recipe, Remat};

use super::Training;
use crate::mesh::{mismatch, read_axes};
use crate::model::{narrow_types, read_model, wide_types};
use crate::{Reader, read_hosts};

pub(crate) const REMATS: [(&str, Remat); 3] =
    [("full", Remat::Full), ("minimal", Remat::Minimal), ("none", Remat::None)];
const ATTENTIONS: [(&str, Attention); 2] =
    [("flash", Attention::Flash), ("dot_product", Attention::DotProduct)];
const ACROSS: [(&str, usize); 3] = [("data", 0), ("pipeline", 1), ("fsdp", 2)];

const MAX_LENGTH: usize = 1 << 24;
const MAX_BATCH: usize = 1 << 24;
/// Tokens in a step times the widest axis, so that every array's size is exact.
const MAX_ELEMENTS: f64 = (1u64 << 52) as f64;

impl Training {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        let before = reader.problem_count();
        let model = read_model(reader);
        let (mut recipe, has_sizes) = read_recipe(reader);
        let across = reader.choice("training.across_slices", &ACROSS).unwrap_or(0);
        let tokens = reader.count("training.tokens", usize::MAX).map(|tokens| tokens as f64);
        let hosts = read_hosts(reader);
        let before_mesh = reader.problem_count();
        let axes = read_axes(reader, "training.mesh", &Parallelism::NAMES);
        recipe.mesh = Parallelism::from_sizes(axes.map(|size| size.unwrap_or(1)));

        let hardware = hardware.filter(|_| reader.problem_count() == before_mesh)?;
        let devices = hardware.devices_per_slice() as usize;
        if axes.iter().all(Option::is_none) {
            recipe.mesh.fsdp = devices;
        }
        // A search chooses what is open, and checks each of its candidates.
        let is_searched = reader.has("search");
        let slice = format!("one {} slice", hardware.slice_name());
        if let Some(message) = mismatch(recipe.mesh, devices, &slice).filter(|_| !is_searched) {
            reader.problem("training.mesh", message);
            return None;
        }
        let model = model.filter(|_| has_sizes)?;
        let parameters = model.parameter_count();
        let flops_per_token = model.training_flops_per_token(recipe.sequence_length);
        let training = Self { model, recipe, across, tokens, hosts, parameters, flops_per_token };
        if !is_searched {
            for (key, message) in training.conflicts(hardware) {
                reader.problem(key, message);
            }
        }
        (reader.problem_count() == before).then_some(training)
    }

    /// What keeps the mesh from cutting the model and the batch, each with the key to blame.
    pub fn conflicts(&self, hardware: &Hardware) -> Vec<(&'static str, String)> {
        let (recipe, model) = (self.recipe_on(hardware), &self.model);
        let Recipe { mesh, global_batch, sequence_length, microbatches, loss_chunks, .. } = recipe;
        let mut conflicts = Vec::new();
        let mut divide = |key, parts: usize, whole: usize, what: &str| {
            if !whole.is_multiple_of(parts) {
                conflicts.push((key, format!("{whole} {what} do not divide into {parts} parts")));
            }
        };
        let experts = if model.has_experts() { model.experts } else { 1 };
        divide("training.mesh.tensor", mesh.tensor, model.heads, "heads");
        divide("training.mesh.expert", mesh.expert, experts, "experts");
        divide("training.mesh.context", mesh.context, sequence_length, "positions");
        divide(
            "training.loss_chunks",
            loss_chunks,
            sequence_length / mesh.context,
            "positions a device",
        );
        let parts = mesh.batch_shards() * microbatches;
        if !global_batch.is_multiple_of(parts) {
            let message = format!(
                "{global_batch} sequences do not divide among data x fsdp x expert x microbatches \
                 = {parts}; try {}",
                global_batch.next_multiple_of(parts)
            );
            conflicts.push(("training.global_batch", message));
        }
        if mesh.pipeline > model.layers {
            let message =
                format!("{} stages are more than the {} layers", mesh.pipeline, model.layers);
            conflicts.push(("training.mesh.pipeline", message));
        }
        if largest_array(model, &recipe) > MAX_ELEMENTS {
            conflicts.push((
                "training.global_batch",
                "an array would pass the limit of 2^52 elements".into(),
            ));
        }
        conflicts
    }
}

/// An upper bound, in elements.
fn largest_array(model: &Model, recipe: &Recipe) -> f64 {
    let [layers, heads, length] =
        [model.layers, model.heads, recipe.sequence_length].map(|it| it as f64);
    let routed = model.experts_per_token.max(1) as f64
        * recipe.capacity_factor.map_or(recipe.load_imbalance, |factor| factor.max(1.0));
    let hidden = [model.d_model, model.d_ff, model.expert_d_ff * model.shared_experts.max(1)];
    let hidden = hidden.into_iter().max().unwrap_or(0) as f64;
    let attended = heads * (model.head_dim.max(model.global_head_dim) + model.rope_dim) as f64;
    let is_square = recipe.attention == Attention::DotProduct || recipe.capacity_factor.is_some();
    let width = hidden.max(attended).max(if is_square { heads * length } else { 0.0 });
    let activations =
        recipe.global_batch as f64 * length * (layers * width * routed).max(model.vocab as f64);
    activations
        .max(layers * model.experts.max(1) as f64 * hidden.max(attended) * model.d_model as f64)
}

/// Also says whether the batch and the length were both given.
fn read_recipe(reader: &mut Reader) -> (Recipe, bool) {
    reader.require("training.sequence_length", "sequence_length = 8192");
    reader.require("training.global_batch", "global_batch = 256");
    let length = reader.count("training.sequence_length", MAX_LENGTH);
    let batch = reader.count("training.global_batch", MAX_BATCH);
    let defaults = Recipe::new(batch.unwrap_or(1), length.unwrap_or(1));
    let weight_dtype =
        reader.choice("training.weight_dtype", &wide_types()).unwrap_or(defaults.weight_dtype);
    let recipe = Recipe {
        microbatches: reader.count("training.microbatches", MAX_BATCH).unwrap_or(0),
        remat: reader.choice("training.remat", &REMATS).unwrap_or(defaults.remat),
        save: reader.list("training.save", checkpoint).unwrap_or_default(),
        offload: reader.list("training.offload", checkpoint).unwrap_or_default(),
        attention: reader.choice("training.attention", &ATTENTIONS).unwrap_or(defaults.attention),
        attention_block: reader.count("training.attention_block", MAX_LENGTH).unwrap_or(0),
        weight_dtype,
        moment_dtype: reader.choice("training.moment_dtype", &wide_types()).unwrap_or(weight_dtype),
        matmul_dtype: reader
            .choice("training.matmul_dtype", &narrow_types())
            .unwrap_or(defaults.matmul_dtype),
        loss_chunks: reader.count("training.loss_chunks", MAX_LENGTH).unwrap_or(1),
        capacity_factor: reader.number("training.capacity_factor", 0.01..=1024.0),
        load_imbalance: reader.number("training.load_imbalance", 1.0..=1024.0).unwrap_or(1.0),
        ..defaults
    };
    if let Some(name) = recipe.save.iter().find(|name| recipe.offload.contains(name)) {
        reader.problem("training.save", format!("`{name}` is also in `offload`; choose one"));
    }
    (recipe, batch.and(length).is_some())
}

fn checkpoint(name: &str) -> Result<&'static str, String> {
    let names = CHECKPOINT_NAMES.iter().map(|known| known.0);
    let found = names.clone().find(|known| known.eq_ignore_ascii_case(name));
    found.ok_or_else(|| format!("no tensor is called `{name}`; {}", suggest(name, names)))
}
