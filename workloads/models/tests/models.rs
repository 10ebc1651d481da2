//! Gradients against JAX's, and that every family makes programs that verify.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpusim_eval::{Executable, NoHost, Numerics, Options, Shard};
use tpusim_ir::{DType, Module, OpKind};
use tpusim_models::{Attention, Batch, Engine, Model, Parallelism, Recipe, Remat, Steps};

/// The model and the inputs of jax_gradients.py.
fn evaluate(recipe: &Recipe) -> Vec<Vec<f32>> {
    let (layers, d_model, d_ff, heads, kv_heads, head_dim, vocab) = (2, 6, 5, 4, 2, 2, 7);
    let model =
        Model { layers, d_model, d_ff, heads, kv_heads, head_dim, vocab, ..Model::default() };
    let module = model.loss_and_gradients(recipe).unwrap();
    module.verify().unwrap();
    let argument = |(index, ty): (usize, &tpusim_ir::TensorType)| {
        let element = |at: usize| match index {
            0 => (at as i32 * 3 % 7).to_le_bytes(),
            _ => {
                ((0.5 * ((at * at) as f64 * 0.37 + (index - 1) as f64).sin()) as f32).to_le_bytes()
            }
        };
        let bytes: Vec<u8> = (0..ty.element_count()).flat_map(element).collect();
        vec![Shard::from_bytes(ty, &bytes).unwrap()]
    };
    let arguments = module.parameter_types().enumerate().map(argument).collect();
    let (inputs, outputs) = (vec![None; module.parameters.len()], vec![None; module.results.len()]);
    let options = Options { numerics: Numerics::Ieee, ..Options::default() };
    let executable = Executable::prepare(Arc::new(module), &inputs, &outputs, options).unwrap();
    let results = executable.run(arguments, &mut NoHost, &AtomicBool::new(false)).unwrap().results;
    let floats = |shards: &Vec<Shard>| {
        shards[0]
            .to_bytes()
            .unwrap()
            .as_chunks()
            .0
            .iter()
            .map(|&it| f32::from_le_bytes(it))
            .collect()
    };
    results.iter().map(floats).collect()
}

#[test]
fn gradients_are_those_of_jax_whatever_is_kept() {
    let jax: serde_json::Value = serde_json::from_str(include_str!("jax_gradients.json")).unwrap();
    let expected: Vec<Vec<f32>> = serde_json::from_value(jax["gradients"].clone()).unwrap();
    let plain = Recipe::new(2, 4);
    for recipe in [
        Recipe { remat: Remat::None, ..plain.clone() },
        Recipe { remat: Remat::Minimal, loss_chunks: 2, ..plain.clone() },
        Recipe { save: vec!["context", "mlpwi"], offload: vec!["qkv_proj"], ..plain.clone() },
        plain,
    ] {
        let mut results = evaluate(&recipe);
        let loss = results.pop().unwrap().iter().sum::<f32>() / 8.0;
        assert!((f64::from(loss) - jax["loss"].as_f64().unwrap()).abs() < 1e-5, "{loss}");
        assert_eq!(results.concat().len(), expected.concat().len());
        for (ours, theirs) in results.concat().iter().zip(expected.concat()) {
            assert!(
                (ours - theirs).abs() < 1e-5 + 2e-4 * theirs.abs(),
                "{ours} {theirs} {recipe:?}"
            );
        }
    }
}

#[test]
fn what_is_kept_is_not_computed_again() {
    let matmuls = |remat, save| {
        let module: Module = Model::named("llama3-8b").unwrap().training_step(&Recipe {
            remat,
            save,
            ..Recipe::new(1, 128)
        });
        module.ops.values().filter(|op| matches!(op.kind, OpKind::DotGeneral(_))).count()
    };
    // Seven a layer and the logits, three times each. Nothing needs the MLP's result again.
    assert_eq!(matmuls(Remat::None, vec![]), 24);
    assert_eq!(matmuls(Remat::Full, vec![]), 24 + 6);
    assert_eq!(matmuls(Remat::Full, vec!["qkv_proj"]), 24 + 3);
}

#[test]
fn a_layers_own_embedding_leaves_the_rank_of_its_queries_alone() {
    let added = |query_rank| {
        let plain = Model { query_rank, ..Model::named("deepseek3-671b").unwrap() };
        Model { layer_embedding_dim: 256, ..plain.clone() }.parameter_count()
            - plain.parameter_count()
    };
    assert_eq!(added(1536), added(0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_step_that_is_used_again_is_the_one_that_would_be_written(
        index in 0..Model::catalogue().len(),
        axes in any::<[bool; 6]>(),
        powers in prop::collection::vec(prop::array::uniform6(1..4u32), 3),
        loss_chunks in 1..3usize,
    ) {
        let (model, mut steps) = (&Model::catalogue()[index].1, Steps::default());
        for powers in powers {
            let sizes = std::array::from_fn(|axis| 1 << (powers[axis] * u32::from(axes[axis])));
            let mesh = Parallelism { pipeline: sizes[1].min(powers[0] as usize), ..Parallelism::from_sizes(sizes) };
            let recipe = Recipe { mesh, loss_chunks, load_imbalance: 1.5, ..Recipe::new(512, 4096) };
            let text = |module: &Module| format!("{module}{:?}", (&module.results, module.partition_count));
            prop_assert!(text(steps.get(model, &recipe)) == text(&model.training_step(&recipe)), "{mesh}");
        }
    }

    #[test]
    fn every_model_makes_programs_that_verify(
        index in 0..Model::catalogue().len(),
        sizes in [1..3usize, 1..3, 1..3, 1..3, 1..3, 1..3],
        [is_flash, has_capacity, is_narrow, is_chunked, is_saved] in any::<[bool; 5]>(),
    ) {
        let (model, mesh) = (&Model::catalogue()[index].1, Parallelism::from_sizes(sizes));
        let narrow = if is_narrow { DType::S8 } else { DType::Bf16 };
        let recipe = Recipe {
            mesh,
            microbatches: 2,
            remat: if is_saved { Remat::None } else { Remat::Full },
            offload: vec!["decoder_layer_input"],
            attention: if is_flash { Attention::Flash } else { Attention::DotProduct },
            capacity_factor: has_capacity.then_some(1.25),
            matmul_dtype: narrow,
            loss_chunks: if is_chunked { 4 } else { 1 },
            ..Recipe::new(16, 16384)
        };
        prop_assert_eq!(model.training_step(&recipe).verify().map_err(|it| it.to_string()), Ok(()));
        let mesh = Parallelism { tensor: mesh.tensor, expert: mesh.expert, ..Parallelism::default() };
        let engine =
            Engine { mesh, weight_dtype: narrow, kv_dtype: narrow, matmul_dtype: DType::Bf16, load_imbalance: 1.0 };
        for batch in [Batch::Prefill { tokens: 64, context: 256 }, Batch::Decode { sequences: 3, context: 4096 }] {
            prop_assert_eq!(model.iteration(&engine, batch).verify().map_err(|it| it.to_string()), Ok(()));
        }
    }
}
