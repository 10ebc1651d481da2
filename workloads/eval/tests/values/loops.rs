//! Loops give the same values whether their iterations are interpreted or run from a tape.

use tpusim_ir::DType;

use crate::{IEEE, elements, launch, parse, prepare, shard};

/// A scan that reads a row, keeps a rotating pair of states, stacks one and reads the stack back.
const SCAN: &str = "func.func @main(%xs: STACK) -> (STACK, ROW, ROW) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %end = stablehlo.constant dense<STEPS> : tensor<i32>
  %start = stablehlo.iota dim = 1 : ROW
  %r:4 = stablehlo.while(%i = %zero, %ys = %xs, %a = %start, %b = %start) : tensor<i32>, STACK, ROW, ROW cond {
    %go = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %before = stablehlo.subtract %i, %one : tensor<i32>
    %x = stablehlo.dynamic_slice %xs, %i, %zero, sizes = [1, WIDTH] : (STACK, tensor<i32>, tensor<i32>) -> ROW
    %y = stablehlo.dynamic_slice %ys, %before, %zero, sizes = [1, WIDTH] : (STACK, tensor<i32>, tensor<i32>) -> ROW
    %total = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [0, 1] : (ROW, tensor<i32>) -> tensor<i32>
    %totals = stablehlo.broadcast_in_dim %total, dims = [] : (tensor<i32>) -> ROW
    %flipped = stablehlo.reverse %a, dims = [1] : ROW
    %product = stablehlo.multiply %x, %flipped : ROW
    %sum = stablehlo.add %product, %totals : ROW
    %stacked = stablehlo.dynamic_update_slice %ys, %sum, %i, %zero : (STACK, ROW, tensor<i32>, tensor<i32>) -> STACK
    %mixed = stablehlo.add %b, %y : ROW
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %next, %stacked, %mixed, %flipped : tensor<i32>, STACK, ROW, ROW
  }
  return %r#1, %r#2, %r#3 : STACK, ROW, ROW
}";

#[test]
fn scans_of_every_size_match_a_plain_loop() {
    for (steps, width) in
        [(3usize, 5usize), (40, 1), (40, 5), (2000, 1), (50, 33), (20, 1024), (20, 3000)]
    {
        let xs: Vec<i32> = (0..steps * width).map(|index| (index * 7 % 11) as i32 - 5).collect();
        let (mut ys, mut a): (_, Vec<i32>) = (xs.clone(), (0..width as i32).collect());
        let mut b = a.clone();
        for step in 0..steps {
            let y = ys[step.saturating_sub(1) * width..][..width].to_vec();
            let total = y.iter().copied().fold(0, i32::wrapping_add);
            a.reverse();
            (0..width).for_each(|column| {
                ys[step * width + column] =
                    xs[step * width + column].wrapping_mul(a[column]).wrapping_add(total)
            });
            (a, b) = (b.iter().zip(y).map(|(b, y)| b.wrapping_add(y)).collect(), a);
        }
        let text =
            SCAN.replace("STACK", "tensor<STEPSxWIDTHxi32>").replace("ROW", "tensor<1xWIDTHxi32>");
        let module =
            parse(&text.replace("STEPS", &steps.to_string()).replace("WIDTH", &width.to_string()));
        let argument = shard(DType::S32, &[steps, width], &xs);
        let outcome =
            launch(&prepare(module, IEEE).unwrap(), vec![vec![argument.clone()]]).unwrap();
        assert!(
            outcome.results.iter().map(|shards| elements::<i32>(&shards[0])).eq([ys, a, b]),
            "{steps} x {width}"
        );
        assert!(outcome.observed.loops.values().map(|trips| trips.iterations).eq([steps as u64]));
        assert_eq!(elements::<i32>(&argument), xs);
    }
}
