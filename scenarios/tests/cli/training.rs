//! `[training]` and `[reliability]`.

use serde_json::Value;

use crate::command::{errors_against_measured, metrics, tpusim};

fn llama(options: &str) -> Value {
    metrics(&format!("run $CRATE/examples/train-llama.toml {options}"), &[])
}

fn number(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap_or_else(|| panic!("no {name} in {metrics}"))
}

#[test]
fn the_built_in_example_reads_plainly() {
    let output = tpusim("", &[]);
    for words in ["step time", "MFU", "peak HBM", "Where the time goes", "attention"] {
        assert!(output.stdout.contains(words), "{}", output.stdout);
    }
}

#[test]
fn steps_are_near_the_measured_ones() {
    for (table, median, p90) in [("training-dense", 0.04, 0.12), ("training-moe", 0.12, 0.30)] {
        let errors = errors_against_measured(table);
        assert!(errors.0 <= median && errors.1 <= p90, "{table}: {errors:?}");
    }
}

#[test]
fn the_figures_of_a_run_follow_from_its_step() {
    let run = llama("--set training.offload=");
    let step = number(&run, "step_seconds");
    // Six FLOPs for each weight but the embedding's, and for each unmasked score and value.
    let flops = 6.0 * (7.505e9 + 32.0 * 32.0 * 256.0 * 4096.5) * 24.0 * 8192.0;
    assert!((number(&run, "mfu") * step * 8.0 * 918e12 / flops - 1.0).abs() < 1e-3);
    let hours = (1e9f64 / (24.0 * 8192.0)).ceil() * step * 8.0 / 3600.0;
    assert!((number(&run, "cost_usd") / (hours * 2.70) - 1.0).abs() < 1e-9);
    assert!((number(&run, "weights_bytes") / (8.03e9 * 4.0 / 8.0) - 1.0).abs() < 0.01);
    let kinds = ["weights", "optimizer_state", "gradients", "saved_activations", "temporaries"];
    let sum: f64 = kinds.iter().map(|kind| number(&run, &format!("{kind}_bytes"))).sum();
    assert_eq!(sum, number(&run, "peak_hbm_bytes"));
    assert!(number(&run, "startup_seconds") > 5.0);
}

#[test]
fn memory_is_traded_for_time() {
    let run = |options: &str| {
        let metrics = llama(&format!("--set training.offload= {options}"));
        (number(&metrics, "step_seconds"), number(&metrics, "peak_hbm_bytes"))
    };
    let (full, minimal) = (run(""), run("--set training.remat=minimal"));
    let (none, accumulated) =
        (run("--set training.remat=none"), run("--set training.microbatches=3"));
    assert!(none.0 < minimal.0 && minimal.0 < full.0 && full.0 < accumulated.0);
    assert!(none.1 > minimal.1 && minimal.1 > full.1 && full.1 > accumulated.1);
}

#[test]
fn int8_gains_more_where_matmuls_are_wide_enough_to_pay_for_quantizing() {
    let gain = |width: u32| {
        let model = format!("--set model.d_model={width} --set model.d_ff={}", 4 * width);
        let [wide, narrow] = ["bf16", "int8"].map(|dtype| {
            let options = format!(
                "--slice v5e-8 --set training.offload= --set training.matmul_dtype={dtype}"
            );
            number(&llama(&format!("{model} {options} --set model.layers=2")), "step_seconds")
        });
        wide / narrow
    };
    assert!(gain(1024) < 1.1 && (1.25..1.7).contains(&gain(16384)), "{}", gain(16384));
}

#[test]
fn only_integer_gradients_pay_for_random_rounding() {
    let quantizing = |dtype: &str, phase: &str| {
        let record = tpusim(&format!("run --json --set training.matmul_dtype={dtype}"), &[]).json();
        let ops = record[0]["programs"][0]["ops"].as_array().unwrap().iter();
        let name = format!("{phase}/layer/out_proj");
        let ops = ops.filter(|op| op["kind"] == "quantizing" && op["name"] == name);
        ops.map(|op| number(op, "seconds")).fold(0.0, f64::max)
    };
    let plain = quantizing("fp8", "forward");
    assert_eq!([quantizing("int8", "forward"), quantizing("fp8", "backward")], [plain; 2]);
    assert!(quantizing("int8", "backward") > 2.0 * plain);
}

#[test]
fn a_pipeline_pays_for_its_bubble() {
    let step = |batch: usize| {
        let mesh = "--set training.offload= --set training.mesh={pipeline=4,fsdp=2}";
        number(&llama(&format!("{mesh} --set training.global_batch={batch}")), "step_seconds")
    };
    assert!((step(2 * 13) / step(2 * 5) - (13.0 + 3.0) / (5.0 + 3.0)).abs() < 0.03);
}

#[test]
fn all_problems_come_at_once_with_their_fixes() {
    let scenario = "[hardware]\nslice = 'v5p-128'\n[model]\nname = 'lama3-70b'\n[training]\n\
        sequence_length = 8192\nglobal_batch = 64\nmesh = { fsdp = 32, tensor = 4 }\nrematt = 'full'\n\
        [reliability]\nrepair_time = '3 GB'";
    let expected = "\
error: s.toml:4: `model.name`: no built-in model is `lama3-70b`; did you mean `llama3-70b`?
error: s.toml:8: `training.mesh`: fsdp=32 tensor=4 multiplies to 128, and one v5p-128 slice has 64 devices; try fsdp = 16
error: s.toml:9: unknown key `training.rematt`; did you mean `remat`?
error: s.toml:11: `reliability.repair_time`: `3 GB` is not a time, such as `1us`, `30 s` or `2h`
";
    assert_eq!(tpusim("run s.toml", &[("s.toml", scenario)]).stderr, expected);
    tpusim("--set training.global_batch=20", &[]).assert_refused("try 24");
}

#[test]
fn a_config_file_is_a_model() {
    let config = r#"{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 128256,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}"#;
    let from_file = metrics("--set model.name= --set model.config=c.json", &[("c.json", config)]);
    assert_eq!(from_file, llama(""));
}

/// Four hosts that each fail every 40 hours, and a checkpoint of 5 minutes.
const FLAKY: &str = "--slice v6e-16 --set training.mesh= --set training.global_batch=32 --set training.tokens= \
    --set reliability={host_mtbf='40h',link_mtbf='never',checkpoint_time=300,restart_time=600,duration='1y'}";

#[test]
fn goodput_is_dalys_and_the_best_interval_is_youngs() {
    let (mtbf, checkpoint, restart) = (10.0 * 3600.0f64, 300.0, 600.0);
    let mut goodputs = Vec::new();
    for interval in [1200.0, 4500.0, 20_000.0] {
        let run = llama(&format!("{FLAKY} --set reliability.checkpoint_interval={interval}"));
        let daly =
            interval / (mtbf * (restart / mtbf).exp() * ((interval + checkpoint) / mtbf).exp_m1());
        goodputs.push(number(&run, "goodput"));
        assert!((goodputs[goodputs.len() - 1] / daly - 1.0).abs() < 0.003, "{run} {daly}");
        assert!(
            number(&run, "days_p5") < number(&run, "days")
                && number(&run, "days") < number(&run, "days_p95")
        );
        let young = (2.0 * checkpoint * mtbf).sqrt();
        assert!((number(&run, "best_checkpoint_interval_seconds") / young - 1.0).abs() < 0.05);
    }
    assert!(goodputs[1] > goodputs[0].max(goodputs[2]));
}

#[test]
fn spares_and_elastic_slices_save_the_wait_for_repairs() {
    let goodput = |options: &str| {
        let slices = "--set hardware.slices=4 --set training.global_batch=64 --set reliability.repair_time=2h";
        number(&llama(&format!("{FLAKY} {slices} {options}")), "goodput")
    };
    let waiting = goodput("--set reliability.spares=0");
    let elastic = goodput("--set reliability.spares=0 --set reliability.elastic=true");
    assert!(waiting < elastic && elastic < goodput("--set reliability.spares=4"));
    assert!(goodput("--set reliability.preemption_mtbf=5h") < 0.9 * goodput(""));
}
