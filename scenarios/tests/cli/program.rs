//! Program files, and the benchmarks of one chip.

use crate::command::tpusim;

#[test]
fn matmuls_and_copies_are_close_to_their_measurements() {
    let lines = tpusim("sweep $CRATE/measurements/chip.csv --json", &[]).json();
    let error =
        |line: &serde_json::Value| line["relative_error"]["seconds"].as_f64().unwrap().abs();
    let mut errors: Vec<_> = lines.iter().map(error).collect();
    errors.sort_by(f64::total_cmp);
    assert!(
        errors[errors.len() / 2] <= 0.04 && errors[errors.len() * 9 / 10] <= 0.15,
        "{errors:?}"
    );
}

#[test]
fn an_hlo_file_with_domains_runs_and_its_array_crosses_between_cores() {
    let record = &tpusim("run $CRATE/examples/two-cores.hlo --slice v5e-4 --json", &[]).json()[0];
    let ops = record["programs"][0]["ops"].as_array().unwrap();
    let kinds: Vec<_> = ops.iter().map(|op| op["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["matmul", "collective-permute", "loop fusion"]);
}

const LARGE: &str = "func.func @main(%x: tensor<65536x65536xf32>) -> tensor<65536x65536xf32> {
  %0 = stablehlo.negate %x : tensor<65536x65536xf32>
  return %0 : tensor<65536x65536xf32>
}";

#[test]
fn a_scenario_names_a_stablehlo_file_and_one_that_does_not_fit_says_why() {
    let scenario = "hardware.slice = 'v5e-1'\nprogram = { file = 'f.mlir', dump_after = 'fuse' }";
    let output = tpusim("run s.toml", &[("s.toml", scenario), ("f.mlir", LARGE)]);
    assert_eq!(output.status, 1);
    assert!(output.stdout.contains("Used 32.00G of 15.75G hbm"), "{}", output.stdout);
    assert!(output.stderr.contains("loop-fusion(%0)"), "{}", output.stderr);
}

#[test]
fn a_bad_program_is_refused_with_its_cause() {
    let run = |slice: &str, text: &str| tpusim(&format!("run p.txt {slice}"), &[("p.txt", text)]);
    let hlo = include_str!("../../examples/two-cores.hlo");
    run("--slice v5e-1", hlo).assert_refused("needs 2 devices");
    run("--slice v5e-4", &hlo[..200]).assert_refused("line 5");
    run("", hlo).assert_refused("hardware.slice");
}
