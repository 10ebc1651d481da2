//! Each hard kernel against the specification's own index-at-a-time definition, on operands that
//! arrive through random views.

use ndarray::{ArrayD, Axis, Dimension, IxDyn, indices};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpusim_ir::*;

use crate::{IEEE, evaluate, shard};

type Array = ArrayD<i32>;

/// A program under construction, and the arguments that it will get.
struct Problem {
    builder: Builder,
    arguments: Vec<tpusim_eval::Shard>,
    seed: u64,
}

impl Problem {
    fn new(seed: u64) -> Self {
        Self { builder: Builder::new("problem"), arguments: Vec::new(), seed }
    }

    fn below(&mut self, bound: usize) -> usize {
        self.seed = self
            .seed
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.seed >> 33) as usize % bound
    }

    /// Small numbers from `low` on, stored transposed, reversed or broadcast at random.
    fn operand(&mut self, dims: &[usize], low: i32, span: usize) -> (Value, Array) {
        let mut order: Vec<_> = (0..dims.len()).collect();
        order.rotate_left(self.below(dims.len() + 1).min(dims.len()));
        let stored: Vec<_> =
            order.iter().map(|&dim| if self.below(5) == 0 { 1 } else { dims[dim] }).collect();
        let mut array =
            Array::from_shape_simple_fn(IxDyn(&stored), || low + self.below(span) as i32);
        self.arguments.push(shard(DType::S32, &stored, array.as_slice().unwrap()));
        let parameter = self.builder.parameter(TensorType::new(DType::S32, &stored));
        let flipped: Dims = (0..dims.len()).filter(|_| self.below(4) == 0).collect();
        flipped.iter().for_each(|&dim| array.invert_axis(Axis(dim)));
        let reversed = self.builder.apply(OpKind::Reverse { dimensions: flipped }, &[parameter]);
        let back: Vec<_> =
            (0..dims.len()).map(|dim| order.iter().position(|&own| own == dim).unwrap()).collect();
        (
            self.builder.broadcast(reversed, dims, &order),
            array.permuted_axes(back).broadcast(dims).unwrap().to_owned(),
        )
    }

    fn check(mut self, result: Value, expected: &Array) {
        assert_eq!(self.builder.module[result].dims[..], *expected.shape());
        let result = self.builder.convert(result, DType::S32);
        let got: Vec<i32> = evaluate(self.builder.finish(&[result]), IEEE, &self.arguments);
        assert!(got.iter().eq(expected), "{got:?} is not {expected}");
    }
}

fn window() -> impl Strategy<Value = WindowDimension> {
    (1..4usize, 1..3usize, -1..3i64, -1..3i64, 1..3usize, 1..3usize).prop_map(
        |(size, stride, padding_low, padding_high, base_dilation, window_dilation)| {
            WindowDimension {
                size,
                stride,
                padding_low,
                padding_high,
                base_dilation,
                window_dilation,
                reversed: false,
            }
        },
    )
}

/// The operand's index under a place of a window, unless that is padding.
fn under(window: &WindowDimension, extent: usize, position: usize, place: usize) -> Option<usize> {
    let dilated = usize::try_from(
        (position * window.stride + place * window.window_dilation) as i64 - window.padding_low,
    )
    .ok()?;
    Some(dilated / window.base_dilation)
        .filter(|&index| dilated % window.base_dilation == 0 && index < extent)
}

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    let oblong = (1..40usize, 200..5000usize, any::<bool>())
        .prop_map(|(a, b, flip)| if flip { vec![b, a] } else { vec![a, b] });
    prop_oneof![4 => vec(1..7usize, 0..5), 2 => vec(1..60usize, 1..4), 1 => oblong]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fused_chains_and_reductions(
        seed: u64,
        dims in shapes(),
        mask: u8,
        dtype in prop::sample::select(vec![DType::S32, DType::S16, DType::F32, DType::F64]),
    ) {
        let mut problem = Problem::new(seed);
        let [(a, x), (b, y)] = [(); 2].map(|()| problem.operand(&dims, -3, 7));
        let builder = &mut problem.builder;
        let (a, b) = (builder.convert(a, dtype), builder.convert(b, dtype));
        let (product, less) =
            (builder.binary(BinaryOp::Multiply, a, b), builder.compare(Comparison::Lt, a, b));
        let chosen = builder.select(less, product, b);
        let mut expected =
            ndarray::Zip::from(&x).and(&y).map_collect(|&x, &y| if x < y { x * y } else { y });
        let reduced: Vec<_> = (0..dims.len()).filter(|dim| mask >> dim & 1 == 1).collect();
        let chosen = builder.convert(chosen, if dtype == DType::S16 { DType::S64 } else { dtype });
        let total = builder.reduce(BinaryOp::Add, chosen, 5.0, &reduced);
        reduced.iter().rev().for_each(|&dim| expected = expected.sum_axis(Axis(dim)));
        problem.check(total, &(expected + 5));
    }

    #[test]
    fn a_reducer_without_a_monoid_keeps_the_order(seed: u64, dims in vec(1..12usize, 1..4)) {
        let mut problem = Problem::new(seed);
        let (dim, (a, x)) = (problem.below(dims.len()), problem.operand(&dims, 0, 3));
        let (builder, scalar) = (&mut problem.builder, TensorType::scalar(DType::S32));
        let zero = builder.splat(scalar.clone(), 0.0);
        let last_nonzero = builder.region(&[scalar.clone(), scalar], |builder, pair| {
            let empty = builder.compare(Comparison::Eq, pair[1], zero);
            vec![builder.select(empty, pair[0], pair[1])]
        });
        let result = builder.inferred(
            OpKind::Reduce { dimensions: [dim][..].into() },
            &[a, zero],
            DType::S32,
            &[last_nonzero],
        );
        problem.check(
            result,
            &x.fold_axis(Axis(dim), 0, |&last, &next| if next == 0 { last } else { next }),
        );
    }

    #[test]
    fn reduce_window(
        seed: u64,
        axes in vec((2..9usize, window()), 1..4),
        op in prop::sample::select(vec![BinaryOp::Add, BinaryOp::Xor]),
    ) {
        let (mut problem, (dims, window)): (_, (Vec<_>, Vec<_>)) =
            (Problem::new(seed), axes.into_iter().unzip());
        let (a, x) = problem.operand(&dims, -9, 19);
        let (zero, body) = (
            problem.builder.splat(TensorType::scalar(DType::S32), 0.0),
            problem.builder.combiner(op, DType::S32),
        );
        let result = problem.builder.inferred(
            OpKind::ReduceWindow(window.clone()),
            &[a, zero],
            DType::S32,
            &[body],
        );
        let sizes: Vec<_> = window.iter().map(|window| window.size).collect();
        let expected = Array::from_shape_fn(&problem.builder.module[result].dims[..], |position| {
            let element = |place: IxDyn| {
                (0..dims.len())
                    .map(|dim| under(&window[dim], dims[dim], position[dim], place[dim]))
                    .collect::<Option<Vec<_>>>()
            };
            indices(&sizes[..]).into_iter().filter_map(element).fold(0, |total, index| {
                if op == BinaryOp::Add { total + x[&index[..]] } else { total ^ x[&index[..]] }
            })
        });
        problem.check(result, &expected);
    }

    #[test]
    fn convolution(
        seed: u64,
        windows in [window(), window()],
        [batch, inputs, outputs, groups] in [1..4usize, 1..5usize, 1..20usize, 1..3usize],
        by_batch: bool,
        float: bool,
    ) {
        let mut problem = Problem::new(seed);
        let (batch_groups, feature_groups) = if by_batch { (groups, 1) } else { (1, groups) };
        let (a, x) = problem.operand(&[batch * batch_groups, 5, 6, inputs * feature_groups], -3, 7);
        let (b, w) =
            problem.operand(&[outputs * groups, inputs, windows[0].size, windows[1].size], -3, 7);
        let numbers = Convolution {
            window: windows.to_vec(),
            input_batch: 0,
            input_feature: 3,
            input_spatial: [1, 2][..].into(),
            kernel_input_feature: 1,
            kernel_output_feature: 0,
            kernel_spatial: [2, 3][..].into(),
            output_batch: 1,
            output_feature: 2,
            output_spatial: [3, 0][..].into(),
            feature_group_count: feature_groups,
            batch_group_count: batch_groups,
            precision: Precision::Default,
        };
        let operands = [a, b].map(|operand| {
            problem.builder.convert(operand, if float { DType::F32 } else { DType::S32 })
        });
        let result = problem.builder.apply(OpKind::Convolution(Box::new(numbers)), &operands);
        let expected = Array::from_shape_fn(&problem.builder.module[result].dims[..], |at| {
            let group = at[2] / outputs;
            let term = |(input, i, j)| {
                let (row, column) =
                    (under(&windows[0], 5, at[3], i)?, under(&windows[1], 6, at[0], j)?);
                Some(
                    x[[
                        group % batch_groups * batch + at[1],
                        row,
                        column,
                        group % feature_groups * inputs + input,
                    ]] * w[[at[2], input, i, j]],
                )
            };
            indices((inputs, windows[0].size, windows[1].size)).into_iter().filter_map(term).sum()
        });
        problem.check(result, &expected);
    }

    #[test]
    fn gather(
        seed: u64,
        [batch, count, rows, columns, width] in [1..4usize, 1..700usize, 1..6usize, 4..9usize, 1..5usize],
    ) {
        let mut problem = Problem::new(seed);
        let ((a, x), (i, starts)) = (
            problem.operand(&[rows, batch, columns], 0, 1000),
            problem.operand(&[count, 2, batch], -2, 12),
        );
        let numbers = Gather {
            offset_dims: [1][..].into(),
            collapsed_slice_dims: [0][..].into(),
            operand_batching_dims: [1][..].into(),
            start_indices_batching_dims: [2][..].into(),
            start_index_map: [2, 0][..].into(),
            index_vector_dim: 1,
            slice_sizes: [1, 1, width][..].into(),
        };
        let result = problem.builder.apply(OpKind::Gather(Box::new(numbers)), &[a, i]);
        let start = |at: &IxDyn, entry, highest: usize| {
            starts[[at[0], entry, at[2]]].clamp(0, highest as i32) as usize
        };
        problem.check(
            result,
            &Array::from_shape_fn(&[count, width, batch][..], |at| {
                x[[start(&at, 1, rows - 1), at[2], start(&at, 0, columns - width) + at[1]]]
            }),
        );
    }

    #[test]
    fn scatter(
        seed: u64,
        [count, rows, columns, height, width] in [1..40usize, 3..6usize, 4..9usize, 1..4usize, 1..5usize],
        op in prop::sample::select(vec![BinaryOp::Add, BinaryOp::Subtract, BinaryOp::Maximum]),
    ) {
        let mut problem = Problem::new(seed);
        let ((a, mut x), (i, starts)) =
            (problem.operand(&[rows, columns], 0, 100), problem.operand(&[count, 2], -1, 7));
        let (u, updates) = problem.operand(&[height, count, width], 0, 200);
        let numbers = Scatter {
            update_window_dims: [0, 2][..].into(),
            scatter_dims_to_operand_dims: [0, 1][..].into(),
            index_vector_dim: 1,
            ..Scatter::default()
        };
        let body = problem.builder.combiner(op, DType::S32);
        let result = problem.builder.inferred(
            OpKind::Scatter(Box::new(numbers)),
            &[a, i, u],
            DType::S32,
            &[body],
        );
        for (at, &update) in updates.indexed_iter() {
            let (row, column) = (starts[[at[1], 0]] as usize, starts[[at[1], 1]] as usize);
            if row <= rows - height && column <= columns - width {
                let element = &mut x[[row + at[0], column + at[2]]];
                *element = match op {
                    BinaryOp::Add => *element + update,
                    BinaryOp::Subtract => *element - update,
                    _ => update.max(*element),
                };
            }
        }
        problem.check(result, &x);
    }

    #[test]
    fn sorts_are_stable_with_any_comparator(
        seed: u64,
        dims in vec(1..20usize, 1..3),
        by_difference: bool,
    ) {
        let mut problem = Problem::new(seed);
        let (dim, (a, mut x)) = (problem.below(dims.len()), problem.operand(&dims, -40, 80));
        let (builder, scalar) = (&mut problem.builder, TensorType::scalar(DType::S32));
        let (zero, ten) = (builder.splat(scalar.clone(), 0.0), builder.splat(scalar.clone(), 10.0));
        let larger_tens = builder.region(&[scalar.clone(), scalar], |builder, pair| {
            let [a, b] = [0, 1].map(|side| builder.binary(BinaryOp::Divide, pair[side], ten));
            let (a, b) = if by_difference {
                (builder.binary(BinaryOp::Subtract, a, b), zero)
            } else {
                (a, b)
            };
            vec![builder.compare(Comparison::Gt, a, b)]
        });
        let result = builder.inferred(
            OpKind::Sort { dimension: dim, is_stable: true },
            &[a],
            DType::S32,
            &[larger_tens],
        );
        for mut lane in x.lanes_mut(Axis(dim)) {
            let mut sorted = lane.to_vec();
            sorted.sort_by_key(|x| -(x / 10));
            lane.iter_mut().zip(sorted).for_each(|(place, x)| *place = x);
        }
        problem.check(result, &x);
    }

    #[test]
    fn host_arrays_arrive_with_any_strides(dims in shapes(), turn: usize, flip: usize) {
        let stored =
            Array::from_shape_vec(&dims[..], (0..dims.iter().product::<usize>() as i32).collect())
                .unwrap();
        let (mut view, mut order) = (stored.view(), (0..dims.len()).collect::<Vec<_>>());
        (0..dims.len())
            .filter(|dim| flip >> dim & 1 == 1)
            .for_each(|dim| view.invert_axis(Axis(dim)));
        order.rotate_left(turn % dims.len().max(1));
        let view = view.permuted_axes(order);
        let strides: Vec<_> = view.strides().iter().map(|stride| 4 * stride).collect();
        let (bytes, first) =
            (bytemuck::cast_slice(stored.as_slice().unwrap()), 4 * *view.first().unwrap() as usize);
        let shard = tpusim_eval::Shard::from_host(
            &TensorType::new(DType::S32, view.raw_dim().slice()),
            bytes,
            first,
            &strides,
        )
        .unwrap();
        prop_assert!(crate::elements::<i32>(&shard).iter().eq(&view));
    }
}
