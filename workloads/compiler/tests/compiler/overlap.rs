//! Transfers that hide behind compute, within a trip of a loop and across trips.

use tpusim_core::Action;

use crate::{Run, run};

const LAYERS: u64 = 16;
const ROWS: &str = "sharding={devices=[8,1]<=[8]}";
const STACK: &str = "sharding={devices=[1,8,1]<=[8]}";

/// A scan whose `layer` makes `y` from `x`, and may make `kept` to be stacked. `w` is the trip's
/// weights, sharded as in FSDP.
fn scan(tokens: u64, layer: &str, stacked: &str) -> Run {
    let (x, stack) = (format!("bf16[{tokens},4096]"), format!("bf16[{LAYERS},4096,4096]"));
    let state = format!("(s32[], {x}, {stack}, {stack})");
    let text = format!(
        "HloModule scan
         test {{
           s = {state} parameter(0)
           i = s32[] get-tuple-element(s), index=0
           n = s32[] constant({LAYERS})
           c = pred[] compare(i, n), direction=LT
         }}
         body {{
           s = {state} parameter(0)
           i = s32[] get-tuple-element(s), index=0
           x = {x} get-tuple-element(s), index=1
           weights = {stack} get-tuple-element(s), index=2
           old = {stack} get-tuple-element(s), index=3
           zero = s32[] constant(0)
           one = s32[] constant(1)
           slice = bf16[1,4096,4096] dynamic-slice(weights, i, zero, zero)
           w = bf16[4096,4096] reshape(slice)
           {}
           row = bf16[1,4096,4096] reshape({stacked})
           new = {stack} dynamic-update-slice(old, row, i, zero, zero)
           j = s32[] add(i, one)
           t = {state} tuple(j, y, weights, new)
         }}
         ENTRY main {{
           x = {x} parameter(0), {ROWS}
           weights = {stack} parameter(1), {STACK}
           i = s32[] constant(0)
           empty = {stack} custom-call(), custom_call_target=\"AllocateBuffer\", {STACK}
           s = {state} tuple(i, x, weights, empty)
           w = {state} while(s), condition=test, body=body
           y = {x} get-tuple-element(w), index=1
         }}",
        layer.replace("X", &x)
    );
    run(&text, "v5e-8")
}

const PRODUCT: &str = "y = X dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding={devices=[8,1]<=[8]}";

fn hidden_share(run: &Run) -> f64 {
    let (hidden, exposed) = (run.timing.overlapped.seconds(), run.timing.exposed.seconds());
    hidden / (hidden + exposed)
}

#[test]
fn the_first_gather_of_a_trip_starts_in_the_trip_before() {
    let layers = "h = X dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding={devices=[8,1]<=[8]}
        v = bf16[4096,4096] negate(w)
        y = X dot(h, v), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding={devices=[8,1]<=[8]}";
    for layer in [layers, PRODUCT] {
        let run = scan(131_072, layer, "w");
        assert!(hidden_share(&run) > 0.9, "{}", run.compiled.text(&run.module));
    }
    assert!(hidden_share(&scan(512, layers, "w")) < 0.5);
}

#[test]
fn the_last_scatter_of_a_trip_ends_in_the_trip_after() {
    let layer = "y = X dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding={devices=[8,1]<=[8]}
        g = bf16[4096,4096] dot(y, y), lhs_contracting_dims={0}, rhs_contracting_dims={0}";
    let run = scan(131_072, layer, "g");
    assert_eq!(run.transfers().iter().filter(|it| it.0 == "reduce-scatter").count(), 1);
    assert!(hidden_share(&run) > 0.9, "{}", run.compiled.text(&run.module));
}

#[test]
fn an_offloaded_stack_is_in_host_memory_and_crosses_pcie() {
    let layer = format!(
        "{PRODUCT}\n kept = bf16[4096,4096] custom-call(w), custom_call_target=\"MoveToHost\""
    );
    let (offloaded, saved) = (scan(131_072, &layer, "kept"), scan(131_072, PRODUCT, "w"));
    let stack_bytes = LAYERS * 4096 * 4096 * 2 / 8;
    assert!(offloaded.kinds().contains(&"to host"));
    assert!(offloaded.compiled.memory.host.0 >= stack_bytes);
    assert!(offloaded.compiled.memory.peak.0 + stack_bytes / 2 < saved.compiled.memory.peak.0);
    assert!(offloaded.seconds() < 1.02 * saved.seconds());
}

#[test]
fn a_large_gather_and_scatter_run_beside_the_matmuls_that_need_them() {
    let windowed = |tokens: u32, devices: u32| {
        let [rows, columns] = [format!("{devices},1"), format!("1,{devices}")]
            .map(|tiles| format!("sharding={{devices=[{tiles}]<=[{devices}]}}"));
        let text = format!(
            "HloModule layer\nENTRY main {{
             x = bf16[{tokens},8192] parameter(0), {rows}
             w = bf16[8192,524288] parameter(1), {columns}
             h = bf16[{tokens},524288] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, {columns}
             y = bf16[{tokens},8192] dot(h, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}, {rows}\n}}"
        );
        let run = run(&text, &format!("v5e-{devices}"));
        let steps = run.compiled.plan.steps.iter();
        let count = steps.filter(|step| matches!(step.action, Action::StartWindowed(..))).count();
        (count, hidden_share(&run).round())
    };
    assert_eq!([windowed(16384, 8), windowed(16384, 32)], [(2, 1.0); 2]);
    assert_eq!([windowed(8192, 8), windowed(16384, 64)], [(0, 0.0); 2]);
}

#[test]
fn an_optimized_gather_that_is_spread_over_fusions_is_sent_once_and_hidden() {
    let text = "HloModule chain, num_partitions=8
        begin {
          s = SHARD parameter(0)
          g = GATHER
          c = (SHARD, WHOLE) custom-call(g), custom_call_target=\"AsyncCollectiveStart\"
        }
        middle {
          s = SHARD parameter(0)
          x = WHOLE parameter(1)
          g = GATHER
          y = WHOLE convolution(x, x), dim_labels=bf_io->bf
          t = (WHOLE, WHOLE) tuple(y, g)
        }
        end {
          s = SHARD parameter(0)
          w = WHOLE parameter(1)
          g = GATHER
          c = WHOLE custom-call(s, w, g), custom_call_target=\"AsyncCollectiveDone\"
        }
        ENTRY main {
          s = SHARD parameter(0)
          x = WHOLE parameter(1)
          started = (SHARD, WHOLE) fusion(s), calls=begin
          busy = (WHOLE, WHOLE) fusion(s, x), calls=middle
          w = WHOLE get-tuple-element(started), index=1
          y = WHOLE get-tuple-element(busy), index=0
          done = WHOLE fusion(s, w), calls=end
          t = (WHOLE, WHOLE) tuple(y, done)
        }";
    let gather = "WHOLE all-gather(s), dimensions={0}, channel_id=1, use_global_device_ids=true, frontend_attributes={chain_id=\"0\"}";
    let text = text
        .replace("GATHER", gather)
        .replace("SHARD", "bf16[1024,8192]")
        .replace("WHOLE", "bf16[8192,8192]");
    let run = run(&text, "v5e-8");
    assert_eq!(run.kinds(), ["all-gather", "matmul"]);
    assert!(hidden_share(&run) > 0.99);
}
