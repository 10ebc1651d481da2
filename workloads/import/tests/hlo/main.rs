//! The HLO reader, its domains, and TensorFlow's device rules.

mod cores;
mod domains;
mod shardings;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpusim_import::hlo::HloModule;
use tpusim_import::{ImportError, read_program};
use tpusim_ir::{Module, OpKind};

const OPTIMIZED: &str = include_str!("optimized.hlo");

fn read(text: &str) -> Module {
    read_program(text.as_bytes()).unwrap()
}

#[test]
fn a_custom_call_may_alias_an_array_inside_a_tuple() {
    let module = read(
        r#"HloModule m
        ENTRY e {
          a = (f32[2], f32[3]) parameter(0)
          b = f32[4] parameter(1)
          ROOT c = (f32[4], f32[3]) custom-call(a, b), custom_call_target="f", output_to_operand_aliasing={{0}: (1, {}), {1}: (0, {1})}
        }"#,
    );
    let OpKind::CustomCall(call) = &module.ops.values().last().unwrap().kind else { panic!() };
    assert_eq!(call.aliases, [(0, 2), (1, 1)]);
}

#[test]
fn a_constant_cannot_be_a_token() {
    let error = read_program(b"HloModule m\nENTRY e {\n ROOT c = token[] constant(0)\n}\n");
    assert!(error.unwrap_err().to_string().contains("a token has no elements"));
}

#[test]
fn an_optimized_dump_keeps_its_fusions_layouts_aliases_and_lines() {
    let module = read(OPTIMIZED);
    let main = &module[module.main];
    let names: Vec<_> = main.ops.iter().map(|&op| module[op].kind.name()).collect();
    let barrier = "optimization_barrier";
    assert_eq!(names, ["all_gather", "xla.copy_start", barrier, barrier, "xla.fusion"]);
    assert!(module.is_optimized && module.partition_count == 4);
    assert_eq!(module.layouts[main.results[0]].as_ref().unwrap().to_string(), "{0,1:T(8,128)}");
    assert_eq!(module.parameters[0].aliased_result, Some(0));
    assert_eq!(module.describe(main.ops[4]), "xla.fusion at model.py:7");
}

#[test]
fn printing_and_line_endings_change_nothing() {
    let ops = |text: &str| read(text).ops.values().map(|op| op.kind.clone()).collect::<Vec<_>>();
    assert_eq!(ops(&HloModule::parse(OPTIMIZED).unwrap().to_string()), ops(OPTIMIZED));
    assert_eq!(ops(&format!("\u{feff}{}", OPTIMIZED.replace('\n', "\r\n"))), ops(OPTIMIZED));
}

#[test]
fn the_three_forms_of_groups_agree() {
    for form in [
        "{{0,2},{1,3}}",
        "[2,2]<=[2,2]T(1,0)",
        "mesh['x'=2,'y'=2] {'x'}",
        "mesh['x'=4], device_ids=([2,2]T(1,0)) {'x':(2)2}",
    ] {
        let module = read(&OPTIMIZED.replace("[2,2]<=[4]", form));
        let OpKind::AllGather { groups, .. } = &module[module[module.main].ops[0]].kind else {
            panic!()
        };
        assert_eq!(groups[..], [[0, 2], [1, 3]], "{form}");
    }
}

#[test]
fn an_error_names_the_line() {
    let error = read_program(
        OPTIMIZED.replace("all-gather-done(%start)", "all-gather-done(%x)").as_bytes(),
    );
    assert!(error.unwrap_err().to_string().contains("line 30, done: its operand x is not defined"));
}

#[test]
fn calls_that_make_no_op_still_count_towards_the_limit() {
    let twice = |level: usize| {
        let call = format!("f32[] call(p), to_apply=c{level}");
        format!("c{} {{ p = f32[] parameter(0)\n a = {call}\n b = {call} }}\n", level + 1)
    };
    let levels: String = (0..40).map(twice).collect();
    let text = format!("HloModule m c0 {{ p = f32[] parameter(0) }}\n{levels}");
    assert!(matches!(read_program(text.as_bytes()), Err(ImportError::Limit(_))));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_text_is_an_error_or_a_module(at in 0..OPTIMIZED.len(), cut in 0..12usize, patch in "[-0-9(){}\\[\\],\"=% é\n]{0,2}") {
        let rest = OPTIMIZED.get(at + cut..).unwrap_or("");
        for text in [format!("{}{patch}{rest}", &OPTIMIZED[..at]), OPTIMIZED[..at].to_owned()] {
            prop_assert!(read_program(text.as_bytes()).map_or(true, |module| module.verify().is_ok()));
        }
    }
}

#[test]
fn an_operand_may_name_an_element_of_a_tuple() {
    let program = |operands: &str| {
        format!(
            "HloModule m ENTRY e {{
              p = (f32[2], (s32[], f32[2])) parameter(0)
              ROOT sum = f32[2] subtract({operands})
            }}"
        )
    };
    let module = read(&program("%p#1#1, f32[2] %p#0"));
    let main = &module[module.main];
    assert_eq!(module[main.ops[0]].operands[..], [main.parameters[2], main.parameters[0]]);
    for missing in ["p#2", "p#0#0", "p#"] {
        let error = read_program(program(&format!("p#0, {missing}")).as_bytes()).unwrap_err();
        assert!(error.to_string().contains(&format!("operand {missing} is not")), "{error}");
    }
}
