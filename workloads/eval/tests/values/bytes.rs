//! Fusions that compute in bytes, against the same ones in words.

use tpusim_ir::*;

use crate::{IEEE, evaluate, shard};

/// A conversion to `s32` at its end makes the same fusion compute in words.
#[test]
fn bytes_give_what_words_do_for_every_pair() {
    use BinaryOp::*;
    let binary = [
        Add,
        Subtract,
        Multiply,
        And,
        Or,
        Xor,
        Maximum,
        Minimum,
        ShiftLeft,
        ShiftRightLogical,
        ShiftRightArithmetic,
    ];
    let directions = [
        Comparison::Eq,
        Comparison::Ne,
        Comparison::Lt,
        Comparison::Le,
        Comparison::Gt,
        Comparison::Ge,
    ];
    let halves =
        [0, 8].map(|shift| (0..=u16::MAX).map(|pair| (pair >> shift) as u8).collect::<Vec<_>>());
    for dtype in [DType::S8, DType::U8] {
        for (index, op) in binary.into_iter().enumerate() {
            let module = |result_type| {
                let mut builder = Builder::new("bytes");
                let [a, b] =
                    [(); 2].map(|()| builder.parameter(TensorType::new(dtype, &[1 << 16])));
                let (x, holds) =
                    (builder.binary(op, a, b), builder.compare(directions[index % 6], a, b));
                let [fails, opposite] = [(UnaryOp::Not, holds), (UnaryOp::Negate, x)]
                    .map(|(op, x)| builder.apply(OpKind::Unary(op), &[x]));
                let chosen = builder.typed(
                    OpKind::Select,
                    &[fails, opposite, x],
                    TensorType::new(dtype, &[1 << 16]),
                );
                let result = builder.convert(chosen, result_type);
                builder.finish(&[result])
            };
            let arguments = halves.each_ref().map(|bytes| shard(dtype, &[1 << 16], bytes));
            let words: Vec<i32> = evaluate(module(DType::S32), IEEE, &arguments);
            let bytes: Vec<u8> = evaluate(module(dtype), IEEE, &arguments);
            assert!(words.iter().map(|&word| word as u8).eq(bytes), "{op:?} on {dtype}");
        }
    }
}

#[test]
fn bytes_shift_by_a_constant_as_by_an_array() {
    use BinaryOp::*;
    let bytes: Vec<u8> = (0..=255).collect();
    let ops = [ShiftLeft, ShiftRightLogical, ShiftRightArithmetic];
    for (dtype, op) in [DType::S8, DType::U8].into_iter().flat_map(|it| ops.map(|op| (it, op))) {
        for distance in 0..10 {
            let arguments = [&bytes, &vec![distance; 256]].map(|it| shard(dtype, &[256], it));
            let [constant, varying]: [Vec<u8>; 2] = [true, false].map(|is_constant| {
                let (mut builder, ty) = (Builder::new("shift"), TensorType::new(dtype, &[256]));
                let [x, by] = [(); 2].map(|()| builder.parameter(ty.clone()));
                let by = if is_constant { builder.splat(ty, distance.into()) } else { by };
                let shifted = builder.binary(op, x, by);
                evaluate(builder.finish(&[shifted]), IEEE, &arguments)
            });
            assert_eq!(constant, varying, "{op:?} on {dtype} by {distance}");
        }
    }
}
