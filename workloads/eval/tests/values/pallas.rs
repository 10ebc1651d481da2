//! Pallas kernels give what one core would, however many threads share their steps.

use tpusim_ir::mosaic::{
    Access, GridAxis, Instruction, Memory, Mosaic, Order, Origin, Space, Window,
};
use tpusim_ir::{Builder, CustomCall, DType, Dims, OpKind, TensorType};

use crate::{IEEE, evaluate, shard};

/// The first step keeps its block in one half of scratch. Every step writes the other half, and then
/// copies the first to its own output block.
#[test]
fn scratch_outlives_steps_that_are_wrongly_called_parallel() {
    const STEPS: usize = 64;
    const LEN: usize = 4096;
    let [step, bound, zero, half, input, output, scratch, value] =
        std::array::from_fn(|register| register);
    let block = TensorType::new(DType::S32, &[LEN]);
    let memory = |register, origin| {
        let window = Window {
            index_map: Vec::new(),
            indices: vec![step],
            padding: None,
            buffers: 2,
            is_restored: false,
        };
        let window = (register != scratch).then_some(window);
        let ty = block.with_dims(&[if register == scratch { 2 * LEN } else { LEN }]);
        Memory { register, ty, space: Space::Vmem, origin, window }
    };
    let at = |view, start| Access { view, starts: vec![start], strides: Dims::new() };
    let copy = |from, to, start| {
        vec![
            Instruction::Load { to: value, ty: block.clone(), at: at(from, zero) },
            Instruction::Store { value, ty: block.clone(), at: at(to, start) },
        ]
    };
    let mut body =
        vec![Instruction::If { condition: step, arms: [Vec::new(), copy(input, scratch, zero)] }];
    body.extend(copy(input, scratch, half));
    body.extend(copy(scratch, output, zero));
    let kernel = Mosaic {
        grid: vec![GridAxis { extent: Some(STEPS), order: Order::Parallel, index: step, bound }],
        memories: vec![
            memory(input, Origin::Operand(0)),
            memory(output, Origin::Result(0)),
            memory(scratch, Origin::Scratch { below: None }),
        ],
        body,
        constants: vec![(half, LEN as i64)],
        register_count: value + 1,
        ..Mosaic::default()
    };

    let (mut builder, ty) = (Builder::new("kernel"), block.with_dims(&[STEPS * LEN]));
    let x = builder.parameter(ty.clone());
    let call = CustomCall { target: "tpu_custom_call".into(), ..CustomCall::default() };
    let op = builder.op(OpKind::CustomCall(Box::new(call)), &[x], [ty], &[]);
    builder.module.mosaics.insert(op, kernel.into());
    let results = builder.module[op].results.clone();
    let numbers: Vec<i32> = (0..(STEPS * LEN) as i32).collect();
    let got: Vec<i32> =
        evaluate(builder.finish(&results), IEEE, &[shard(DType::S32, &[STEPS * LEN], &numbers)]);
    assert!(got == numbers[..LEN].repeat(STEPS));
}
