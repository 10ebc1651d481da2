//! Shardings that propagate, and the collectives that they lead to.

use crate::{Run, hlo, run};

fn reshard(from: &str, to: &str) -> Run {
    hlo(&format!(
        "x = f32[64,64] parameter(0), sharding={from}
         y = f32[64,64] custom-call(x), custom_call_target=\"Sharding\", sharding={to}"
    ))
}

#[test]
fn each_change_of_sharding_takes_the_collective_that_xla_uses() {
    let (rows, columns) = ("{devices=[8,1]<=[8]}", "{devices=[1,8]<=[8]}");
    assert_eq!(reshard("{replicated}", rows).transfers(), []);
    assert_eq!(reshard(rows, "{replicated}").transfers(), [("all-gather", 7 * 2048)]);
    assert_eq!(reshard(rows, columns).transfers(), [("all-to-all", 7 * 256)]);
    let shuffled = "{devices=[8,1]<=[2,4]T(1,0)}";
    assert_eq!(reshard(rows, shuffled).transfers(), [("collective-permute", 2048)]);
    assert_eq!(reshard("{unreduced}", rows).transfers(), [("reduce-scatter", 7 * 2048)]);
}

#[test]
fn a_sharded_contraction_is_scattered_if_its_result_is_sharded() {
    let product = |result: &str| {
        hlo(&format!(
            "x = f32[64,512] parameter(0), sharding={{devices=[1,8]<=[8]}}
             y = f32[512,64] parameter(1), sharding={{devices=[8,1]<=[8]}}
             z = f32[64,64] dot(x, y), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, sharding={result}"
        ))
    };
    assert_eq!(product("{devices=[8,1]<=[8]}").transfers(), [("reduce-scatter", 7 * 2048)]);
    assert_eq!(product("{replicated}").transfers(), [("all-reduce", 2 * 7 * 2048)]);
    assert_eq!(product("{unreduced}").transfers(), []);
    assert_eq!(product("{replicated}").compiled.cost.flops, 2.0 * 64.0 * 64.0 * 64.0);
}

#[test]
fn a_window_takes_its_neighbours_edge_and_uneven_tiles_round_up() {
    let run = hlo("x = f32[100,128] parameter(0), sharding={devices=[8,1]<=[8]}
         zero = f32[] constant(0)
         y = f32[100,128] reduce-window(x, zero), window={size=3x1 pad=1_1x0_0}, to_apply=sum, sharding={devices=[8,1]<=[8]}");
    assert_eq!(run.transfers(), [("collective-permute", 2 * 128 * 4)]);
    assert_eq!(run.compiled.results[0].tile.dims[..], [13, 128]);
}

#[test]
fn forced_replication_is_reported_with_its_line() {
    let run = hlo(r#"x = f32[1024] parameter(0), sharding={devices=[8]<=[8]}
        y = f32[1024] custom-call(x), custom_call_target="mine", metadata={source_file="model.py" source_line=88}"#);
    assert!(run.compiled.warnings[0].starts_with("mine at model.py:88 cannot run on a sharded"));
    assert_eq!(run.compiled.assumptions, ["mine at model.py:88 is not timed"]);
}

/// The sharding of `x + y` on the mesh a=4, b=2, reshaped to `result`.
fn sum_sharding(x: &str, y: &str, result: &str) -> String {
    let text = format!(
        r#"module attributes {{mhlo.num_partitions = 8 : i32}} {{
          sdy.mesh @mesh = <["a"=4, "b"=2]>
          func.func @main(%x: tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, {x}>}},
                          %y: tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, {y}>}}) -> tensor<{result}xf32> {{
            %0 = stablehlo.add %x, %y : tensor<8x8xf32>
            %1 = stablehlo.reshape %0 : (tensor<8x8xf32>) -> tensor<{result}xf32>
            return %1 : tensor<{result}xf32>
          }}
        }}"#
    );
    let sharding = run(&text, "v5e-8").compiled.results.remove(0).sharding;
    sharding.map_or("replicated".to_owned(), |sharding| sharding.to_string())
}

#[test]
fn factors_priorities_and_sub_axes_decide_as_in_shardy() {
    let (a, b) = (r#"[{"a"}, {}]"#, r#"[{"b"}, {}]"#);
    assert_eq!(sum_sharding(a, r#"[{}, {"b"}]"#, "8x8"), r#"[{"a"}, {"b"}]"#);
    assert_eq!(sum_sharding(a, b, "8x8"), "replicated");
    assert_eq!(sum_sharding(r#"[{"a"}p1, {}]"#, b, "8x8"), b);
    assert_eq!(sum_sharding(r#"[{"b", "a"}, {}]"#, b, "2x32"), r#"[{"b"}, {"a"}]"#);
    // Half of `a` would go to each dimension, which a result cannot express.
    assert_eq!(sum_sharding(a, a, "2x32"), "replicated");
}

#[test]
fn a_group_shards_values_that_no_op_connects() {
    let text = r#"module attributes {mhlo.num_partitions = 8 : i32} {
      sdy.mesh @mesh = <["a"=8]>
      func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>}) -> tensor<8xf32> {
        %zeros = stablehlo.constant dense<0.0> : tensor<8xf32>
        sdy.sharding_group %x group_id=0 : tensor<8xf32>
        sdy.sharding_group %zeros group_id=0 : tensor<8xf32>
        return %zeros : tensor<8xf32>
      }
    }"#;
    assert_eq!(run(text, "v5e-8").compiled.results[0].tile.dims[..], [1]);
}

#[test]
fn small_all_reduces_are_combined_unless_one_feeds_the_other() {
    let sums = |second: &str| {
        hlo(&format!(
            "x = f32[1024] parameter(0), sharding={{devices=[8]<=[8]}}
             zero = f32[] constant(0)
             a = f32[] reduce(x, zero), dimensions={{0}}, to_apply=sum
             b = f32[] reduce(x, {second}), dimensions={{0}}, to_apply=sum
             t = (f32[], f32[]) tuple(a, b)"
        ))
    };
    assert_eq!(sums("zero").transfers(), [("all-reduce", 14)]);
    assert_eq!(sums("a").transfers(), [("all-reduce", 7); 2]);
}
