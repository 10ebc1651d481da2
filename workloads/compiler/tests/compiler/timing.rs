//! Fusion, precision, and counted loops.

use tpusim_compiler::{Pass, Target, UnknownKind, compile_group};

use crate::{hlo, run};

const SOFTMAX_OF_A_PRODUCT: &str = "x = f32[8192,512] parameter(0)
    y = f32[8192,8192] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
    e = f32[8192,8192] exponential(y)
    zero = f32[] constant(0)
    total = f32[8192] reduce(e, zero), dimensions={1}, to_apply=sum
    wide = f32[8192,8192] broadcast(total), dimensions={0}
    p = f32[8192,8192] divide(e, wide)";

#[test]
fn a_matmul_takes_in_what_follows_it_up_to_a_reduction() {
    let run = hlo(SOFTMAX_OF_A_PRODUCT);
    assert_eq!(run.kinds(), ["matmul", "loop fusion"]);
    // The operand is read, the scores are written and read, and the result is written.
    assert_eq!(run.compiled.cost.bytes_accessed, f64::from((16 + 3 * 256) << 20));
}

#[test]
fn a_slice_within_the_lanes_of_a_register_has_a_kernel_of_its_own() {
    let kernels = |width: u32| {
        let body = format!(
            "x = f32[4096,256] parameter(0)
             part = f32[4096,{width}] slice(x), slice={{[0:4096], [0:{width}]}}
             y = f32[4096,4096] dot(part, part), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}"
        );
        hlo(&body).kinds().len()
    };
    assert_eq!([kernels(128), kernels(64)], [1, 2]);
}

#[test]
fn any_pass_can_be_dumped() {
    let (module, hardware) = (hlo(SOFTMAX_OF_A_PRODUCT).module, "v5e-1".parse().unwrap());
    let dump = |pass| compile_group([&module], &Target::new(&hardware), Some(pass)).remove(0).1;
    assert!(Pass::ALL.into_iter().all(|pass| dump(pass).is_some()));
    assert!(dump(Pass::Partition).unwrap().contains("exponential"));
    assert!(!dump(Pass::Fuse).unwrap().contains("exponential"));
}

#[test]
fn precision_and_type_set_the_matmul_rate() {
    let seconds = |operand: &str, result: &str, precision: &str| {
        let text = format!(
            "x = {operand}[8192,8192] parameter(0)
             y = {result}[8192,8192] dot(x, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, operand_precision={{{precision},{precision}}}"
        );
        hlo(&text).seconds()
    };
    let ratio = |seconds_taken: f64| {
        (seconds_taken / seconds("bf16", "f32", "default") * 2.0).round() / 2.0
    };
    assert_eq!(ratio(seconds("f32", "f32", "default")), 1.0);
    assert_eq!(ratio(seconds("f32", "f32", "high")), 3.0);
    assert_eq!(ratio(seconds("f32", "f32", "highest")), 6.0);
    assert_eq!(ratio(seconds("s8", "s32", "default")), 0.5);
}

fn counted(start: &str, direction: &str, limit: i32, step: i32) -> crate::Run {
    let state = "(s32[], f32[1024])";
    let text = format!(
        "HloModule loop
         test {{
           s = {state} parameter(0)
           i = s32[] get-tuple-element(s), index=0
           n = s32[] constant({limit})
           c = pred[] compare(i, n), direction={direction}
         }}
         body {{
           s = {state} parameter(0)
           i = s32[] get-tuple-element(s), index=0
           x = f32[1024] get-tuple-element(s), index=1
           step = s32[] constant({step})
           j = s32[] add(i, step)
           y = f32[1024] add(x, x)
           t = {state} tuple(j, y)
         }}
         ENTRY main {{
           x = f32[1024] parameter(0)
           i = s32[] {start}
           s = {state} tuple(i, x)
           w = {state} while(s), condition=test, body=body
         }}"
    );
    run(&text, "v5e-1")
}

#[test]
fn counted_loops_are_counted_and_others_are_left_to_the_launch() {
    let trips = |run: crate::Run| (run.compiled.cost.flops / 1024.0).floor();
    assert_eq!(trips(counted("constant(0)", "LT", 10, 3)), 4.0);
    assert_eq!(trips(counted("constant(9)", "GE", 0, -1)), 10.0);
    assert_eq!(trips(counted("constant(5)", "LT", 0, 1)), 0.0);
    for unknown in [counted("parameter(1)", "LT", 10, 1), counted("constant(0)", "LT", 10, 0)] {
        assert_eq!(unknown.compiled.unknowns[0].kind, UnknownKind::Trips);
    }
}
