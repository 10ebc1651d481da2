//! Programs too large to compute, and input that is refused.

use std::sync::atomic::AtomicBool;

use tpusim_eval::{ErrorKind, NoHost, Options, Shard, Trips};
use tpusim_ir::{Builder, DType, OpKind, TensorType, UnaryOp};

use crate::{elements, evaluate, launch, parse, prepare, shard};

/// Doubles four pebibytes while a condition holds.
fn huge_loop(condition: &str) -> tpusim_ir::Module {
    let text = "func.func @main(%n: tensor<i32>) -> (tensor<i32>, BIG) {
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %big = stablehlo.iota dim = 0 : BIG
      %r:2 = stablehlo.while(%i = %zero, %x = %big) : tensor<i32>, BIG cond {
        %corner = stablehlo.slice %x [0:1, 0:1] : (BIG) -> tensor<1x1xi32>
        %first = stablehlo.reshape %corner : (tensor<1x1xi32>) -> tensor<i32>
        %go = stablehlo.compare LT, CONDITION, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %go : tensor<i1>
      } do {
        %next = stablehlo.add %i, %one : tensor<i32>
        %twice = stablehlo.add %x, %x : BIG
        stablehlo.return %next, %twice : tensor<i32>, BIG
      }
      return %r#0, %r#1 : tensor<i32>, BIG
    }";
    parse(&text.replace("BIG", "tensor<33554432x33554432xi32>").replace("CONDITION", condition))
}

fn seven() -> Vec<Vec<Shard>> {
    vec![vec![shard(DType::S32, &[], &[7])]]
}

#[test]
fn shapes_only_computes_counters_and_never_guesses_from_unknown_data() {
    let options = Options { shapes_only: true, ..Options::default() };
    let counted = launch(&prepare(huge_loop("%i"), options).unwrap(), seven()).unwrap();
    assert_eq!(elements::<i32>(&counted.results[0][0]), [7]);
    assert!(!counted.results[1][0].is_known());
    assert!(counted.observed.loops.values().eq(&[Trips {
        runs: 1,
        iterations: 7,
        unknown: false
    }]));

    let dependent = launch(&prepare(huge_loop("%first"), options).unwrap(), seven()).unwrap();
    assert!(!dependent.results[0][0].is_known());
    assert_eq!(elements::<i32>(&dependent.results[0][0]), [0], "unknown data reads as zeros");
    assert!(dependent.observed.loops.values().eq(&[Trips {
        runs: 1,
        iterations: 1,
        unknown: true
    }]));
}

#[test]
fn a_program_too_large_for_the_host_points_to_shapes_only() {
    let error =
        launch(&prepare(huge_loop("%i"), Options::default()).unwrap(), seven()).unwrap_err();
    assert!(
        error.kind == ErrorKind::ResourceExhausted && error.message.contains("--shapes-only"),
        "{error}"
    );
}

#[test]
fn a_run_can_be_interrupted() {
    let executable =
        prepare(huge_loop("%zero"), Options { shapes_only: true, ..Options::default() }).unwrap();
    let interrupt = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let endless = scope.spawn(|| executable.run(seven(), &mut NoHost, &interrupt));
        std::thread::sleep(std::time::Duration::from_millis(5));
        interrupt.store(true, std::sync::atomic::Ordering::Relaxed);
        assert_eq!(endless.join().unwrap().unwrap_err().kind, ErrorKind::Cancelled);
    });
}

#[test]
fn bad_input_is_named() {
    let call = "func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %y = stablehlo.custom_call @my_kernel(%x) : (tensor<f32>) -> tensor<f32>
      return %y : tensor<f32>
    }";
    let error = prepare(parse(call), Options::default()).err().unwrap();
    assert!(
        error.kind == ErrorKind::Unimplemented && error.message.contains("`my_kernel`"),
        "{error}"
    );

    let executable =
        prepare(huge_loop("%i"), Options { shapes_only: true, ..Options::default() }).unwrap();
    let error = launch(&executable, vec![vec![shard(DType::F32, &[], &[7f32])]]).unwrap_err();
    assert!(
        error.message.contains("f32[] where s32[] is expected")
            && error.message.contains("argument 0"),
        "{error}"
    );

    let mut builder = Builder::new("mistyped");
    let x = builder.parameter(TensorType::new(DType::F64, &[64]));
    let narrow = builder.inferred(OpKind::Unary(UnaryOp::Negate), &[x], DType::U8, &[]);
    let error = prepare(builder.finish(&[narrow]), Options::default()).err().unwrap();
    assert!(error.message.contains("(f64[64]), regions and results do not agree"), "{error}");

    let ty = TensorType::new(DType::F32, &[2, 2]);
    assert!(Shard::from_host(&ty, &[0; 16], 0, &[8, -4]).is_err());
    assert!(Shard::from_host(&ty, &[0; 16], 0, &[isize::MAX, 4]).is_err());
    assert!(Shard::from_bytes(&ty, &[0; 15]).is_err());
}

#[test]
fn the_deepest_nesting_fits_a_small_stack() {
    fn nest(builder: &mut Builder, x: tpusim_ir::Value, depth: usize) -> tpusim_ir::Value {
        if depth == 0 {
            return builder.unary(UnaryOp::Negate, x);
        }
        let branch = builder.region(&[], |builder, _| vec![nest(builder, x, depth - 1)]);
        let op = builder.op(OpKind::Case, &[x], [TensorType::scalar(DType::S32)], &[branch]);
        builder.module[op].results[0]
    }
    let mut builder = Builder::new("deep");
    let x = builder.parameter(TensorType::scalar(DType::S32));
    let result = nest(&mut builder, x, tpusim_ir::MAX_NESTING);
    let outcome = launch(&prepare(builder.finish(&[result]), Options::default()).unwrap(), seven());
    assert_eq!(elements::<i32>(&outcome.unwrap().results[0][0]), [-7]);
}

#[test]
fn a_composite_whose_operands_do_not_suit_its_kernel_runs_its_decomposition() {
    // There are always three sizes, however many groups have weights.
    let text = r#"func.func @main(%x: ROWS, %w: WEIGHTS, %sizes: SIZES) -> ROWS {
      %r = stablehlo.composite "chlo.ragged_dot" %x, %w, %sizes {decomposition = @first, composite_attributes = {
        ragged_dot_dimension_numbers = [NONE, NONE, dense<1> : ONE, dense<1> : ONE, dense<0> : ONE, dense<0> : ONE]
      }} : (ROWS, WEIGHTS, SIZES) -> ROWS
      return %r : ROWS
    }
    func.func private @first(%x: ROWS, %w: WEIGHTS, %sizes: SIZES) -> ROWS {
      return %x : ROWS
    }"#;
    let run = |groups: usize| {
        let text = text
            .replace("ROWS", "tensor<3x1xf32>")
            .replace("WEIGHTS", &format!("tensor<{groups}x1x1xf32>"))
            .replace("SIZES", "tensor<3xi32>")
            .replace("NONE", "dense<> : tensor<0xi64>")
            .replace("ONE", "tensor<1xi64>");
        let arguments = [
            shard(DType::F32, &[3, 1], &[1f32, 2.0, 3.0]),
            shard(DType::F32, &[groups, 1, 1], &vec![2f32; groups]),
            shard(DType::S32, &[3], &[1; 3]),
        ];
        evaluate::<f32>(parse(&text), Options::default(), &arguments)
    };
    assert_eq!(run(3), [2.0, 4.0, 6.0]);
    assert_eq!(run(1), [1.0, 2.0, 3.0]);
}
