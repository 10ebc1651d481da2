//! The StableHLO readers: both forms give one module, and no input panics.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpusim_import::{ImportError, read_stablehlo};
use tpusim_ir::{MemoryKind, Module, OpKind, Precision};

const TEXT: &str = include_str!("stablehlo/tour.mlir");
const BYTECODE: &[u8] = include_bytes!("stablehlo/tour.mlirbc");

fn both() -> [Module; 2] {
    [TEXT.as_bytes(), BYTECODE].map(|bytes| read_stablehlo(bytes).unwrap())
}

fn error_of(text: &str) -> String {
    read_stablehlo(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn text_and_bytecode_hold_the_same_ops() {
    let kinds = |module: &Module| {
        let mut kinds: Vec<_> = module.ops.values().map(|op| format!("{:?}", op.kind)).collect();
        kinds.sort();
        kinds
    };
    let [text, bytecode] = both();
    assert_eq!(kinds(&text), kinds(&bytecode));
    assert_eq!(text.ops.len(), 14);
    let precise = |kind: &OpKind| matches!(kind, OpKind::DotGeneral(dot) if dot.precision == Precision::Highest);
    assert!(text.ops.values().any(|op| precise(&op.kind)));
}

#[test]
fn a_line_may_break_between_any_two_words() {
    let text = "func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {
        %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] {mhlo.name = 1} : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
        return %y : tensor<2x2xf32> }";
    let printed = |text: &str| read_stablehlo(text.as_bytes()).unwrap().ops.len();
    assert_eq!(printed(&text.replace(' ', "\r\n")), printed(text));
}

#[test]
fn ports_keep_what_jax_says_of_them() {
    for module in both() {
        assert_eq!((module.name.as_str(), module.partition_count), ("jit_tour", 4));
        let [weights, count] = &module.parameters[..] else { panic!("two parameters") };
        assert_eq!(weights.sharding.as_ref().unwrap().to_string(), r#"[{"x"}, {?}p1]"#);
        assert_eq!((weights.name.as_str(), weights.donated), ("weights", true));
        assert_eq!((count.memory, count.donated), (MemoryKind::PinnedHost, false));
        assert_eq!(module.results[0].name, "result[0]");
    }
}

#[test]
fn an_op_in_a_library_is_attributed_to_the_users_line() {
    for module in both() {
        let multiply = module.ops.values().find(|op| op.kind.name() == "multiply").unwrap();
        let location = &module[multiply.location];
        assert_eq!(location.to_string(), "model.py:88");
        assert_eq!(&*location.name, "jit(tour)/jit(square)/mul");
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let saved = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    assert_eq!(read_stablehlo(saved.as_bytes()).unwrap().to_string(), both()[0].to_string());
}

#[test]
fn every_truncation_is_reported() {
    for length in 4..BYTECODE.len() {
        let error = read_stablehlo(&BYTECODE[..length]).unwrap_err();
        assert!(error.to_string().contains("truncated"), "{length} bytes: {error}");
    }
    assert!(
        error_of(&TEXT[..TEXT.find("applies").unwrap()].replace("loc(#call)", ""))
            .contains("line 28, column")
    );
}

#[test]
fn what_cannot_run_is_named() {
    let unknown = TEXT.replace("stablehlo.multiply", "stablehlo.uniform_quantize");
    assert_eq!(error_of(&unknown), "the op uniform_quantize (from model.py:88) is not supported");
    assert!(error_of(&TEXT.replace("tensor<3xi1>", "tensor<?xi1>")).contains("dynamic shape"));
    assert!(error_of(&TEXT.replace("[0:4:2, 0:4]", "[0:5:2, 0:4]")).contains("slice: (C3)"));
    assert!(
        error_of(&TEXT.replace("[[0, 2], [1, 3]]", "[[0, 2], [1, 4]]")).contains("device 4 of 4")
    );
}

#[test]
fn recursion_meets_the_nesting_limit() {
    let recursive = TEXT.replace(
        "stablehlo.multiply %v, %v : tensor<8x4xf32>",
        "call @square(%v) : (tensor<8x4xf32>) -> tensor<8x4xf32>",
    );
    assert!(matches!(read_stablehlo(recursive.as_bytes()), Err(ImportError::Limit(_))));
}

#[test]
fn aliases_that_repeat_one_another_are_read_once() {
    let aliases: String = (0..40).map(|at| format!("#a{} = [#a{at}, #a{at}]\n", at + 1)).collect();
    let text = format!("#a0 = 1\n{aliases}func.func @main() attributes {{x = #a40}} {{ return }}");
    read_stablehlo(text.as_bytes()).unwrap();
}

#[test]
fn groups_may_not_repeat_an_axis_or_list_a_device_again_and_again() {
    let gather = |groups: &str| {
        error_of(&format!(
            r#"module attributes {{mhlo.num_partitions = 2 : i32}} {{
              sdy.mesh @mesh = <["x"=2]>
              func.func @main(%x: tensor<2xf32>) -> tensor<4xf32> {{
                %y = "stablehlo.all_gather"(%x) {{all_gather_dim = 0, replica_groups = {groups}}}
                  : (tensor<2xf32>) -> tensor<4xf32>
                return %y : tensor<4xf32> }} }}"#
        ))
    };
    let x = r#"#stablehlo.axis_ref<name = "x">"#;
    let twice = format!("#stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [{x}, {x}]>");
    assert!(gather(&twice).contains("use an axis twice"));
    assert!(gather("dense<0> : tensor<1000x1000xi64>").contains("too many members"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_is_refused_or_valid(
        is_text: bool,
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = if is_text { TEXT.as_bytes() } else { BYTECODE }.to_vec();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = if is_text { byte % 128 } else { byte };
        }
        if let Ok(module) = read_stablehlo(&bytes) {
            prop_assert!(module.verify().is_ok());
        }
    }
}
