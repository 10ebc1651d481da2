//! Single-precision elementary functions without branches or tables, so that loops over them
//! vectorize. They use only correctly rounded operations and give the same bits on every processor.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// What `LN_2` lacks.
const LN_2_TAIL: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;

/// Coefficients go from the constant term up.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for index in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[index]);
    }
    sum
}

/// Like `f32::clamp`, in the form that compiles to a minimum and a maximum. It keeps NaN.
#[inline(always)]
fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if low > x { low } else { x };
    if high < x { high } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) << 23) as u32)
}

/// Splits e^x into 2^k and 1 + p, and returns k and p.
#[inline(always)]
fn exp_parts(x: f32) -> (i32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER);
    let k = shifted - ROUNDER;
    let r = k.mul_add(-LN_2_TAIL, k.mul_add(-LN_2, x));
    let taylor = [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    (
        (shifted.to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32),
        polynomial(r, taylor).mul_add(r * r, r),
    )
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let (k, p) = exp_parts(clamp(x, -105.0, 89.0));
    // Two factors reach both overflow and the subnormals.
    let half = power_of_two(k >> 1);
    p.mul_add(half, half) * power_of_two(k - (k >> 1))
}

#[inline(always)]
pub(super) fn exp_m1(x: f32) -> f32 {
    let (k, p) = exp_parts(clamp(x, -30.0, 89.0));
    let half = power_of_two(k - 1);
    if k == 0 { p.copysign(x) } else { p.mul_add(half, half - 0.5) * 2.0 }
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let magnitude = if x.abs() > 10.0 { 10.0 } else { x.abs() };
    let (k, p) = exp_parts(magnitude + magnitude);
    let grown = p.mul_add(power_of_two(k), power_of_two(k) - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Splits a positive finite number into 2^k and a factor within √2 of 1.
#[inline(always)]
fn log_parts(x: f32) -> (i32, f32) {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = if subnormal { x * power_of_two(24) } else { x }.to_bits() as i32;
    let k = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    (if subnormal { k - 24 } else { k }, f32::from_bits(bits.wrapping_sub(k << 23) as u32))
}

/// log(x) + `correction`, which is far smaller.
#[inline(always)]
fn log_plus(x: f32, correction: f32) -> f32 {
    let (k, factor) = log_parts(x);
    let (k, f) = (k as f32, factor - 1.0);
    // log(1 + f) = 2 atanh(s), arranged so that the exact `f` leads.
    let (s, half_square) = (f / (2.0 + f), 0.5 * f * f);
    let series = s * s * polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let tail = s.mul_add(half_square + series, k.mul_add(LN_2_TAIL, correction));
    let finite = k.mul_add(LN_2, f - (half_square - tail));
    let other = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < 0.0 {
        f32::NAN
    } else {
        x
    };
    if (x > 0.0) & (x < f32::INFINITY) { finite } else { other }
}

#[inline(always)]
pub(super) fn ln(x: f32) -> f32 {
    log_plus(x, 0.0)
}

#[inline(always)]
pub(super) fn ln_1p(x: f32) -> f32 {
    let sum = 1.0 + x;
    let log = log_plus(sum, (x - (sum - 1.0)) / sum);
    if sum == 1.0 { x } else { log }
}

/// The polynomials are Chebyshev interpolants of erf(√t)/√t on [0, 1] and log erfc(1 + t) on [0, 3].
#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    const NEAR: [f32; 7] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        -0.376_126_26,
        0.112_835_94,
        -0.026_854_211,
        0.005_189_087,
        -0.000_801_686_43,
        7.875_875e-5,
    ];
    const FAR: [f32; 9] = [
        -1.849_605_6,
        -2.638_967_8,
        -0.843_104_7,
        -0.041_575_74,
        0.010_077_808,
        -0.002_054_300_9,
        0.000_320_239_57,
        -3.296_083e-5,
        1.637_151_4e-6,
    ];
    let far = (1.0 - exp(polynomial(clamp(x.abs() - 1.0, 0.0, 3.0), FAR))).copysign(x);
    if x.abs() < 1.0 { x * polynomial(x * x, NEAR) } else { far }
}

/// Whether the functions below can reduce `x` to a quarter turn accurately.
#[inline(always)]
pub(super) fn is_moderate_angle(x: f32) -> bool {
    x.abs() < 1e6
}

/// The number of quarter turns in `x`, and the sine and cosine of the rest.
#[inline(always)]
fn quarter_turns(x: f32) -> (u32, f32, f32) {
    const TAIL: f64 = std::f64::consts::FRAC_PI_2 - FRAC_PI_2 as f64;
    const TAIL_OF_TAIL: f32 = (TAIL - TAIL as f32 as f64 + 6.123_233_995_736_766e-17) as f32;
    let shifted = x.mul_add(FRAC_2_PI, ROUNDER);
    let k = shifted - ROUNDER;
    let r = k.mul_add(-TAIL_OF_TAIL, k.mul_add(-TAIL as f32, k.mul_add(-FRAC_PI_2, x)));
    let square = r * r;
    let sine = polynomial(square, [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0])
        .mul_add(square * r, r);
    let cosine = polynomial(
        square,
        [1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0],
    );
    (shifted.to_bits(), if x == 0.0 { x } else { sine }, cosine)
}

#[inline(always)]
fn turned(quarters: u32, sine: f32, cosine: f32) -> f32 {
    let magnitude = if quarters & 1 == 0 { sine } else { cosine };
    f32::from_bits(magnitude.to_bits() ^ ((quarters & 2) << 30))
}

#[inline(always)]
pub(super) fn sin(x: f32) -> f32 {
    let (quarters, sine, cosine) = quarter_turns(x);
    turned(quarters, sine, cosine)
}

#[inline(always)]
pub(super) fn cos(x: f32) -> f32 {
    let (quarters, sine, cosine) = quarter_turns(x);
    turned(quarters.wrapping_add(1), sine, cosine)
}

#[inline(always)]
pub(super) fn tan(x: f32) -> f32 {
    let (quarters, sine, cosine) = quarter_turns(x);
    turned(quarters, sine, cosine) / turned(quarters.wrapping_add(1), sine, cosine)
}

/// Whether `pow` handles these operands: no zero base, nothing infinite and no NaN.
#[inline(always)]
pub(super) fn is_ordinary_power(base: f32, exponent: f32) -> bool {
    (base != 0.0) & (base.abs() < f32::INFINITY) & (exponent.abs() < f32::INFINITY)
}

/// Works in double precision, so that results which a float can hold come out exactly.
#[inline(always)]
pub(super) fn pow(base: f32, exponent: f32) -> f32 {
    use std::f64::consts::{LN_2, LOG2_E};
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let (k, factor) = log_parts(base.abs());
    let s = f64::from(factor - 1.0) / (f64::from(factor) + 1.0);
    let mut series: f64 = 2.0 / 15.0;
    for term in [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series.mul_add(s * s, term);
    }
    let log2 =
        (f64::from(exponent) * (s * series).mul_add(LOG2_E, f64::from(k))).clamp(-200.0, 200.0);
    let shifted = log2 + ROUNDER;
    let r = (log2 - (shifted - ROUNDER)) * LN_2;
    let mut taylor: f64 = 1.0 / 362_880.0;
    for term in [
        1.0 / 40_320.0,
        1.0 / 5040.0,
        1.0 / 720.0,
        1.0 / 120.0,
        1.0 / 24.0,
        1.0 / 6.0,
        0.5,
        1.0,
        1.0,
    ] {
        taylor = taylor.mul_add(r, term);
    }
    let magnitude = f64::from_bits(taylor.to_bits().wrapping_add(shifted.to_bits() << 52)) as f32;
    let (whole, even) = (exponent.floor() == exponent, (exponent * 0.5).floor() == exponent * 0.5);
    let signed = if even {
        magnitude
    } else if whole {
        -magnitude
    } else {
        f32::NAN
    };
    if base > 0.0 { magnitude } else { signed }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The largest error, in units of the last place, over a spread of all bit patterns.
    fn worst_error(fast: fn(f32) -> f32, exact: fn(f64) -> f64, applies: fn(f32) -> bool) -> f64 {
        let special = [0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, f32::MAX];
        let inputs = (0..u32::MAX).step_by(9973).map(f32::from_bits).chain(special);
        let error = |x: f32| {
            let (got, want) = (fast(x), exact(x.into()));
            let rounded = want as f32;
            if !rounded.is_finite() || want == 0.0 {
                assert!(
                    got.to_bits() == rounded.to_bits() || (got.is_nan() && want.is_nan()),
                    "{x:e} gives {got:e}"
                );
                return 0.0;
            }
            assert!(got.is_finite(), "{x:e} gives {got:e}");
            (f64::from(got) - want).abs() / f64::from(rounded.abs().next_up() - rounded.abs())
        };
        inputs.filter(|&x| applies(x)).map(error).fold(0.0, f64::max)
    }

    #[test]
    fn functions_are_within_their_stated_error() {
        let all = |_| true;
        let errors = [
            ("exp", worst_error(exp, f64::exp, all), 1.5),
            ("expm1", worst_error(exp_m1, f64::exp_m1, all), 2.0),
            ("log", worst_error(ln, f64::ln, all), 1.5),
            ("log1p", worst_error(ln_1p, f64::ln_1p, all), 1.5),
            ("tanh", worst_error(tanh, f64::tanh, all), 3.0),
            ("logistic", worst_error(logistic, |x| 1.0 / (1.0 + (-x).exp()), |x| x > -87.0), 3.0),
            ("erf", worst_error(erf, libm::erf, all), 3.0),
            ("sin", worst_error(sin, f64::sin, is_moderate_angle), 2.0),
            ("cos", worst_error(cos, f64::cos, is_moderate_angle), 2.0),
            ("tan", worst_error(tan, f64::tan, is_moderate_angle), 4.0),
            (
                "cube",
                worst_error(|x| pow(x, 3.0), |x| x.powi(3), |x| is_ordinary_power(x, 3.0)),
                1.0,
            ),
            ("power", worst_error(|x| pow(1.5, x), |x| 1.5f64.powf(x), |x| x.abs() < 1e3), 1.0),
        ];
        assert!(errors.iter().all(|(_, error, bound)| error <= bound), "{errors:?}");
    }
}
