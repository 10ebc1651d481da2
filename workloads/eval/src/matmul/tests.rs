//! Every set of tiles, the bf16 dot's portable twin included, beside three plain loops.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::fused::round_to_bf16;

/// Values are quarters nudged off bf16's grid, so rounded sums are exact in any order.
fn check(tiles: Tiles, [batches, m, k, n]: [usize; 4], flips: [bool; 3], update: Update) {
    let values = |count: usize, seed: usize| -> Vec<f32> {
        (0..count)
            .map(|i| ((i * 7 + i / 5 + seed) % 17) as f32 * 0.25 * 1.001 - 2.002)
            .map(|x| if x.abs() < 0.1 { 0.0 } else { x })
            .collect()
    };
    let (a, b, mut c) =
        (values(batches * m * k, 1), values(batches * k * n, 2), vec![3.0; batches * m * n]);
    let strides =
        |flip: bool, rows: usize, columns: usize| if flip { [1, rows] } else { [columns, 1] };
    let ([am, ak], [bk, bn], [cm, cn]) =
        (strides(flips[0], m, k), strides(flips[1], k, n), strides(flips[2], m, n));
    let axis =
        |size, strides: [usize; 3]| Axis { size, strides: strides.map(|stride| stride as isize) };
    let product = Product {
        dtype: DType::F32,
        operands: [&a, &b].map(|operand| (operand.as_ptr().cast(), Encoding::RoundedF32)),
        result: c.as_mut_ptr().cast(),
        update,
        outer: [axis(batches, [m * k, k * n, m * n]), axis(m, [am, 0, cm]), axis(n, [0, bn, cn])]
            .into_iter()
            .collect(),
        depth: [Axis { size: k, strides: [ak as isize, bk as isize] }].into_iter().collect(),
    };
    // SAFETY: the strides describe the three vectors.
    unsafe { Job::new(product, tiles).run() };
    for (batch, i, j) in (0..batches * m * n).map(|at| (at / (m * n), at / n % m, at % n)) {
        let term = |l: usize| {
            round_to_bf16(a[batch * m * k + i * am + l * ak])
                * round_to_bf16(b[batch * k * n + l * bk + j * bn])
        };
        let sum: f32 = (0..k).map(term).sum();
        assert_eq!(
            c[batch * m * n + i * cm + j * cn],
            if update == Update::Set { sum } else { 3.0 - sum },
            "at {batch}, {i}, {j}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_tile_set_multiplies_like_three_loops(
        batches in 1..3usize,
        m in prop_oneof![1..10usize, 1..70usize],
        k in prop_oneof![1..40usize, 380..800usize],
        n in 1..220usize,
        flips: [bool; 3],
        subtract: bool,
    ) {
        for tiles in [
            Tiles::best(DType::F32, false),
            Tiles::best(DType::F32, true),
            Tiles::portable(DType::F32),
            tile::twin::paired(),
        ] {
            check(
                tiles,
                [batches, m, k, n],
                flips,
                if subtract { Update::Subtract } else { Update::Set },
            );
        }
    }
}
