//! `[serving]` and `[fleet]`, against queueing theory where it applies.

use serde_json::Value;

use crate::command::{errors_against_measured, metrics, tpusim};

fn serve(keys: &str) -> Value {
    let scenario = format!(
        "hardware.slice = 'v6e-4'\nmodel.name = 'qwen3-8b'\n[serving]\n{}",
        keys.replace("; ", "\n")
    );
    metrics("run s.toml", &[("s.toml", &scenario)])
}

fn number(metrics: &Value, name: &str) -> f64 {
    metrics[name].as_f64().unwrap_or_else(|| panic!("no {name} in {metrics}"))
}

const SHORT: &str = "input_tokens = 512; output_tokens = 32";

#[test]
fn throughput_is_near_the_measured_one() {
    let (median, p90) = errors_against_measured("serving");
    assert!(median <= 0.10 && p90 <= 0.25, "{median} {p90}");
}

#[test]
fn one_request_at_a_time_is_an_md1_queue() {
    let service =
        number(&serve(&format!("{SHORT}; concurrency = 1")), "requests_per_second").recip();
    for load in [0.3, 0.7] {
        let run =
            serve(&format!("{SHORT}; max_batch = 1; requests = 200000; rate = {}", load / service));
        let wait = load * service / (2.0 * (1.0 - load));
        assert!((number(&run, "queue_mean_seconds") / wait - 1.0).abs() < 0.03, "{run} {wait}");
    }
}

#[test]
fn users_keep_to_littles_law() {
    let run = serve(&format!("{SHORT}; concurrency = 48; requests = 20000; mesh.tensor = 2"));
    let under_way = number(&run, "requests_per_second") * number(&run, "latency_p50_seconds");
    assert!((under_way / 48.0 - 1.0).abs() < 0.05, "{run}");
}

#[test]
fn a_full_cache_preempts_and_never_overflows() {
    let run = serve(
        "input_tokens = 4000; output_tokens = 4000; concurrency = 256; length_spread = 0.3; reserve = 0",
    );
    assert!(number(&run, "preemptions") > 0.0 && number(&run, "mean_batch") < 150.0, "{run}");
    let share = number(&run, "peak_hbm_bytes") / 33_550_237_696.0;
    assert!(0.79 < share && share < 0.8001, "{share}");
}

#[test]
fn bursts_queue_and_separate_prefill_steadies_decode() {
    let load =
        "input_tokens = 4000; output_tokens = 20; rate = 6; mesh.tensor = 1; requests = 3000";
    let (steady, bursts) = (serve(load), serve(&format!("{load}; burst = 16")));
    assert!(number(&bursts, "ttft_p99_seconds") > 2.0 * number(&steady, "ttft_p99_seconds"));
    let apart = serve(&format!("{load}; burst = 16; prefill_replicas = 2"));
    assert!(number(&apart, "ttft_p50_seconds") > number(&bursts, "ttft_p50_seconds"));
    assert!(
        number(&apart, "tpot_p99_seconds") < number(&bursts, "tpot_p99_seconds"),
        "{apart} {bursts}"
    );
}

#[test]
fn a_model_that_is_too_large_still_has_its_time() {
    let output = tpusim("run $CRATE/examples/serve-qwen.toml --slice v6e-1 --json", &[]);
    assert_eq!((output.status, &output.json()[0]["metrics"]["fits"]), (1, &Value::Bool(false)));
}

#[test]
fn a_bad_trace_names_its_lines() {
    let trace = "Arrival;input_tokens;output_tokens\n0;10;10\nsoon;1;1\n2;0;1\n";
    let output = tpusim(
        "run $CRATE/examples/serve-trace.toml --set serving.trace=t.csv",
        &[("t.csv", trace)],
    );
    output.assert_refused("t.csv:3: `soon` is not a time");
    output.assert_refused("t.csv:4: `input_tokens`: `0` is not from 1");
}

#[test]
fn a_pod_of_one_slice_is_an_md1_queue() {
    let scenario = "hardware.slice = 'v5p-128'\n[fleet]\nsizes = ['v5p-128']\nload = 0.6\njob_time = 600\n\
        job_time_spread = 0\nhost_mtbf = 'never'\nduration = '10 years'";
    let run = metrics("run s.toml", &[("s.toml", scenario)]);
    assert!((number(&run, "wait_mean_seconds") / (0.6 * 600.0 / 0.8) - 1.0).abs() < 0.03, "{run}");
    assert!((number(&run, "utilisation") - 0.6).abs() < 0.01);
}

#[test]
fn optical_switches_shorten_waits_and_priorities_order_them() {
    let run = |optical| {
        metrics(&format!("run $CRATE/examples/fleet.toml --set fleet.optical={optical}"), &[])
    };
    let (with, without) = (run(true), run(false));
    assert!(number(&with, "wait_mean_seconds") < number(&without, "wait_mean_seconds"));
    assert!(number(&with, "fragmented_fraction") < number(&without, "fragmented_fraction"));
    assert!(
        number(&with, "priority_2_wait_mean_seconds")
            < number(&with, "priority_0_wait_mean_seconds")
    );
}

#[test]
fn an_urgent_job_evicts_the_others() {
    let run = metrics("run $CRATE/examples/fleet-jobs.toml --set fleet.host_mtbf=never", &[]);
    assert_eq!((number(&run, "evictions"), number(&run, "jobs_finished")), (2.0, 4.0));
    // Two days, the urgent day between them, and one restart.
    assert!((number(&run, "days") - (3.0 + 600.0 / 86_400.0)).abs() < 1e-9);
}
