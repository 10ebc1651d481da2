//! Loops give the same values whether their iterations are interpreted or run from a tape.

use tpusim_ir::DType;

use crate::{IEEE, elements, evaluate, launch, parse, prepare, shard};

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

/// Adds up the lengths of the Collatz sequences that start below `%n`.
const COLLATZ: &str = "func.func @main(%n: INT) -> INT {
  %one = stablehlo.constant dense<1> : INT
  %two = stablehlo.constant dense<2> : INT
  %three = stablehlo.constant dense<3> : INT
  %all:2 = stablehlo.while(%start = %one, %total = %one) : INT, INT cond {
    %go = stablehlo.compare LT, %start, %n : (INT, INT) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %own:2 = stablehlo.while(%x = %start, %steps = %total) : INT, INT cond {
      %more = stablehlo.compare NE, %x, %one : (INT, INT) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %odd = stablehlo.and %x, %one : INT
      %y = \"stablehlo.case\"(%odd) ({
        %half = stablehlo.divide %x, %two : INT
        stablehlo.return %half : INT
      }, {
        %triple = stablehlo.multiply %x, %three : INT
        %up = stablehlo.add %triple, %one : INT
        stablehlo.return %up : INT
      }) : (INT) -> INT
      %counted = stablehlo.add %steps, %one : INT
      stablehlo.return %y, %counted : INT, INT
    }
    %next = stablehlo.add %start, %one : INT
    stablehlo.return %next, %own#1 : INT, INT
  }
  return %all#1 : INT
}";

#[test]
fn inner_loops_and_branches_are_counted_on_a_tape_too() {
    let mut taken = [0, 0];
    for mut x in 1..100 {
        while x != 1 {
            taken[x % 2] += 1;
            x = if x % 2 == 0 { x / 2 } else { 3 * x + 1 };
        }
    }
    let executable = prepare(parse(&COLLATZ.replace("INT", "tensor<i32>")), IEEE).unwrap();
    let outcome = launch(&executable, vec![vec![shard(DType::S32, &[], &[100])]]).unwrap();
    let steps: u64 = taken.iter().sum();
    assert_eq!(elements::<i32>(&outcome.results[0][0]), [1 + steps as i32]);
    let trips = outcome.observed.loops.values().map(|trips| (trips.runs, trips.iterations));
    assert!(trips.eq([(99, steps), (1, 99)]));
    assert!(outcome.observed.branches.values().map(|branches| &branches.taken).eq([&taken]));
}

#[test]
fn a_recurrence_through_a_matrix_runs_from_a_tape() {
    const SIDE: usize = 40;
    let text = "func.func @main(%w: tensor<40x40xi32>, %start: ROWS) -> ROWS {
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %end = stablehlo.constant dense<30> : tensor<i32>
      %r:2 = stablehlo.while(%i = %zero, %h = %start) : tensor<i32>, ROWS cond {
        %go = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %go : tensor<i1>
      } do {
        %product = stablehlo.dot_general %h, %w, contracting_dims = [1] x [1] : (ROWS, tensor<40x40xi32>) -> ROWS
        %sum = stablehlo.add %product, %start : ROWS
        %next = stablehlo.add %i, %one : tensor<i32>
        stablehlo.return %next, %sum : tensor<i32>, ROWS
      }
      return %r#1 : ROWS
    }";
    let numbers = |count: usize| (0..count).map(|it| (it * 7 % 13) as i32 - 6).collect::<Vec<_>>();
    let (weights, start) = (numbers(SIDE * SIDE), numbers(3 * SIDE));
    let step = |state: Vec<i32>, _| {
        let element = |at: usize| {
            let terms = state[at / SIDE * SIDE..].iter().zip(&weights[at % SIDE * SIDE..][..SIDE]);
            terms.fold(start[at], |sum, (a, b)| sum.wrapping_add(a.wrapping_mul(*b)))
        };
        (0..3 * SIDE).map(element).collect()
    };
    let arguments =
        [shard(DType::S32, &[SIDE, SIDE], &weights), shard(DType::S32, &[3, SIDE], &start)];
    let got: Vec<i32> =
        evaluate(parse(&text.replace("ROWS", "tensor<3x40xi32>")), IEEE, &arguments);
    assert_eq!(got, (0..30).fold(start.clone(), step));
}
