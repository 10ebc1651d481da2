//! `plan`, `calibrate`, `schema`, and a sweep's journal and CSV.

use crate::command::{metrics, tpusim};

const TRAINING: &str = "plan $CRATE/examples/plan-training.toml --json";

#[test]
fn a_pruned_search_finds_what_an_exhaustive_one_does() {
    for options in ["", "--set search.goal=fastest --set search.budget=2e6"] {
        let [pruned, all] = [false, true].map(|is_exhaustive| {
            tpusim(&format!("{TRAINING} {options} --set search.exhaustive={is_exhaustive}"), &[])
                .json()
                .remove(0)
        });
        assert!(
            pruned["best"].is_object() && pruned["evaluated"].as_u64() < all["evaluated"].as_u64()
        );
        assert_eq!((&pruned["best"], &pruned["frontier"]), (&all["best"], &all["frontier"]));
    }
}

#[test]
fn maxtext_flags_say_what_was_timed() {
    let flags = |keys: &str| {
        let search = "--set search={remat='minimal'} --set hardware.slice=v6e-256 --set training.global_batch=256";
        let plan =
            tpusim(&format!("plan $CRATE/examples/train-llama.toml {search} {keys} --json"), &[]);
        plan.json()[0]["best"]["maxtext_flags"].as_str().unwrap().to_owned()
    };
    let dense = flags("");
    for flag in [" query_proj=offload ", " mlpwi_0=device ", " sa_block_kv=2048 ", "_kib=98304 "] {
        assert!(dense.contains(flag), "{flag} is not in {dense}");
    }
    let experts = flags(
        "--set model.experts=2 --set model.experts_per_token=1 --set training.attention_block=512",
    );
    assert!(experts.contains(" moe_mlpwi_0=device ") && !dense.contains("moe_"), "{experts}");
    assert!(!experts.contains("sa_block"), "{experts}");
}

#[test]
fn the_winner_is_a_scenario_that_runs() {
    let plan = tpusim("plan $CRATE/examples/train-llama.toml --set search={} --json", &[])
        .json()
        .remove(0);
    let best = &plan["best"];
    assert_eq!(
        metrics("run best.toml", &[("best.toml", best["scenario"].as_str().unwrap())]),
        best["metrics"]
    );
    assert!(
        (best["step_seconds"].as_f64().unwrap()
            / best["metrics"]["step_seconds"].as_f64().unwrap()
            - 1.0)
            .abs()
            < 1e-9
    );
    assert!(best["maxtext_flags"].as_str().unwrap().contains("per_device_batch_size=3 "));
    assert!(
        plan["runners_up"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["loses"].as_str().unwrap().contains("does not fit"))
    );
}

#[test]
fn a_server_is_planned_to_its_latencies() {
    let plan = |options: &str| {
        tpusim(&format!("plan $CRATE/examples/plan-serving.toml --json {options}"), &[])
    };
    let best = &plan("").json()[0]["best"]["metrics"];
    assert!(
        best["ttft_p99_seconds"].as_f64() <= Some(0.5)
            && best["tpot_p99_seconds"].as_f64() <= Some(0.03)
    );
    let hopeless = plan("--set search.tpot=1us");
    assert!(hopeless.status == 1 && hopeless.json()[0]["best"].is_null());
}

#[test]
fn calibration_recovers_a_constant_and_shows_in_the_record() {
    let mut table = "hardware.slice,model.name,training.sequence_length,training.global_batch,measured.step_seconds\n".to_owned();
    for (model, length) in [("llama3-8b", 8192), ("mistral-7b", 32768), ("qwen3-4b", 16384)] {
        let options = format!(
            "--set model.name={model} --set training={{sequence_length={length},global_batch=8}}"
        );
        let run = metrics(&format!("{options} --set hardware.attention_efficiency=0.4"), &[]);
        table += &format!("v6e-8,{model},{length},8,{}\n", run["step_seconds"]);
    }
    let fit = &tpusim("calibrate t.csv --fit attention_efficiency --json", &[("t.csv", &table)])
        .json()[0];
    assert!(
        (fit["constants"]["v6e"]["attention_efficiency"].as_f64().unwrap() - 0.4).abs() < 0.01,
        "{fit}"
    );
    assert!(
        fit["left_out"]["p90"].as_f64() < Some(0.02)
            && fit["before"]["median"].as_f64() > Some(0.1)
    );
    let second = &fit["errors"][1];
    assert!(second["row"] == "t.csv:3" && second["before"].as_f64() < Some(-0.1), "{second}");

    let file = [("c.toml", "[v6e]\nattention_efficiency = 4e-1\n[v5e]\nmxu_efficiency = 0.5")];
    let record = &tpusim("run --calibration c.toml --json", &file).json()[0];
    assert_eq!(
        record["hardware"]["overrides"],
        serde_json::json!({ "attention_efficiency": "0.4" })
    );
    tpusim("--calibration c.toml", &[("c.toml", "[v5e]\nmxu_eficiency = 1")])
        .assert_refused("c.toml:2");
}

/// Interference stops growing at a transfer's own time, so whole steps overshoot in this fit.
#[test]
fn the_manuals_fit_gives_the_catalogues_constants_and_predicts_other_models() {
    let command = "calibrate $CRATE/measurements/training-dense.csv \
        $CRATE/measurements/training-moe.csv $CRATE/measurements/training-reruns.csv \
        --calibration $CRATE/measurements/unfitted.toml \
        --json --fit training_matmul_efficiency,row_kernel_efficiency,routing_efficiency,\
        attention_efficiency,collective_interference,offload_interference,slice_jitter";
    let fit = tpusim(command, &[]).json().remove(0);
    for generation in ["v4", "v5e", "v5p", "v6e", "tpu7x"] {
        let hardware: tpusim_core::Hardware = format!("{generation}-8").parse().unwrap();
        let chip = hardware.chip();
        for (name, stored) in [
            ("training_matmul_efficiency", chip.training_matmul_efficiency),
            ("row_kernel_efficiency", chip.row_kernel_efficiency),
            ("collective_interference", chip.collective_interference),
        ] {
            let fitted = fit["constants"][generation][name].as_f64().unwrap();
            assert!((fitted / stored - 1.0).abs() < 0.03, "{generation} {name}: {fitted}");
        }
    }
    let [dense, experts] = ["dense", "moe"].map(|table| {
        let mut files = fit["left_out"]["files"].as_object().unwrap().iter();
        let (_, errors) = files.find(|it| it.0.ends_with(&format!("{table}.csv"))).unwrap();
        ["median", "p90"].map(|key| errors[key].as_f64().unwrap())
    });
    assert!(dense[0] < 0.05 && dense[1] < 0.12, "{dense:?}");
    assert!(experts[0] < 0.2 && experts[1] < 0.35, "{experts:?}");
}

/// A fit that began from the one with every row could stop short, and keep what that row taught.
#[test]
fn a_left_out_error_is_that_of_a_fit_which_never_saw_the_model() {
    let table = |rows: &[(&str, f64)]| {
        let rows = rows.iter().map(|(model, seconds)| format!("v6e-8,{model},8192,8,{seconds}\n"));
        "hardware.slice,model.name,training.sequence_length,training.global_batch,measured.step_seconds\n".to_owned()
            + &rows.collect::<String>()
    };
    let fit = |rows: &[(&str, f64)]| {
        let command = "calibrate t.csv --fit training_matmul_efficiency --json";
        tpusim(command, &[("t.csv", &table(rows))]).json().remove(0)
    };
    let rows = [("llama3-8b", 1.3), ("mistral-7b", 1.25), ("qwen3-4b", 0.9)];
    let efficiency = &fit(&rows[..2])["constants"]["v6e"]["training_matmul_efficiency"];
    let options = format!(
        "--set model.name=qwen3-4b --set training={{sequence_length=8192,global_batch=8}} \
         --set hardware.training_matmul_efficiency={efficiency}"
    );
    let error = metrics(&options, &[])["step_seconds"].as_f64().unwrap() / 0.9 - 1.0;
    assert!((fit(&rows)["errors"][2]["left_out"].as_f64().unwrap() - error).abs() < 1e-9);
}

#[test]
fn a_sweep_resumes_only_the_rows_that_are_unchanged() {
    let folder = tempfile::tempdir().unwrap();
    let journal = folder.path().join("journal");
    let sweep = |bytes: &str| {
        let table = format!(
            "id,hardware.slice,benchmark.op,benchmark.bytes\n=a,v5e-8,all_gather,1 MB\nb,v5e-8,all_gather,{bytes}\n"
        );
        tpusim(&format!("sweep t.csv --csv --resume {}", journal.display()), &[("t.csv", &table)])
    };
    let first = sweep("much");
    assert!(
        first.status == 2
            && first.stdout.starts_with("id,seconds,")
            && first.stdout.contains("\n'=a,")
    );
    let marked = std::fs::read_to_string(&journal)
        .unwrap()
        .replace("\"seconds\":", "\"seconds\":7,\"was\":");
    std::fs::write(&journal, marked + "0123 {\"cut off").unwrap();
    let second = sweep("2 MB");
    assert!(
        second.status == 0
            && second.stdout.contains("\n'=a,7,")
            && !second.stdout.contains("\nb,7,")
    );
    assert_eq!(sweep("2 MB").stdout, second.stdout);
    tpusim("sweep $CRATE/examples/twist.toml --resume notes", &[("notes", "mine")])
        .assert_refused("left as it is");
}

#[test]
fn the_stored_schema_is_current() {
    let stored = include_str!("../../scenario.schema.json");
    assert!(
        tpusim("schema", &[]).stdout == stored,
        "run `tpusim schema > scenarios/scenario.schema.json`"
    );
}
