//! What differs between a TPU's arithmetic and IEEE 754's.

use tpusim_eval::{ErrorKind, Options, Shard};
use tpusim_ir::*;

use crate::{IEEE, evaluate, prepare, shard};

fn matmul(lhs: &Shard, rhs: &Shard, precision: Precision) -> Module {
    let mut builder = Builder::new("matmul");
    builder.set_location(Location { file: "model.py".into(), line: 7, ..Location::default() });
    let [a, b] = [lhs, rhs].map(|operand| builder.parameter(operand.ty()));
    let numbers = Dot {
        lhs_contracting: [1][..].into(),
        rhs_contracting: [0][..].into(),
        precision,
        ..Dot::default()
    };
    let product = builder.dot(a, b, numbers, lhs.ty().dtype);
    builder.finish(&[product])
}

#[test]
fn precision_sets_how_many_bits_a_product_sees() {
    // One bf16 piece holds 1, two hold 1 + 2⁻⁹, and it takes three to hold the last bit.
    let (x, y) = (1.0 + 0.5f32.powi(9), 1.0 + 0.5f32.powi(9) + 0.5f32.powi(20));
    let first = |rows: usize, precision, options| {
        let operands = [
            shard(DType::F32, &[rows, 2], &[y, 0.0].repeat(rows)),
            shard(DType::F32, &[2, 2], &[1f32, 0.0, 0.0, 1.0]),
        ];
        evaluate::<f32>(matmul(&operands[0], &operands[1], precision), options, &operands)[0]
    };
    assert_eq!(first(2, Precision::Default, Options::default()), 1.0);
    assert_eq!(first(2, Precision::High, Options::default()), x);
    assert_eq!(first(2, Precision::Highest, Options::default()), y);
    assert_eq!(first(2, Precision::Default, IEEE), y);
    assert_eq!(first(1, Precision::Default, Options::default()), y, "one row is left in f32");
}

#[test]
fn subnormals_are_flushed_on_every_thread_and_only_while_running() {
    let tiny = [shard(DType::F32, &[1 << 18], &vec![1u32; 1 << 18])];
    for (options, expected) in [(Options::default(), 0), (IEEE, 2)] {
        let mut builder = Builder::new("double");
        let x = builder.parameter(tiny[0].ty());
        let sum = builder.binary(BinaryOp::Add, x, x);
        assert!(
            evaluate::<u32>(builder.finish(&[sum]), options, &tiny)
                .iter()
                .all(|&bits| bits == expected)
        );
        assert_eq!((std::hint::black_box(f32::from_bits(1)) * 2.0).to_bits(), 2);
    }
}

#[test]
fn a_tpu_refuses_what_it_cannot_split_into_words() {
    for (dtype, kind, words) in [
        (DType::S64, ErrorKind::Unimplemented, "X64 element types"),
        (DType::C128, ErrorKind::InvalidArgument, "C128 is not supported on TPU"),
    ] {
        let x = Shard::unknown(&TensorType::new(dtype, &[2, 2]));
        let error = prepare(matmul(&x, &x, Precision::Default), Options::default()).err().unwrap();
        assert!(
            error.kind == kind
                && error.message.contains(words)
                && error.message.contains("dot_general at model.py:7"),
            "{error}"
        );
        assert!(prepare(matmul(&x, &x, Precision::Default), IEEE).is_ok());
    }
}
