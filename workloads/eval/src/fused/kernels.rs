//! Which loop computes which op on which class of element.
#![allow(unsafe_code)]

use num_complex::{Complex32, Complex64};
use tpusim_ir::{BinaryOp, Comparison, DType, UnaryOp};

use super::machine::{Kernel, Shortcut, kernel, widest};
use super::monoid::extreme;
use super::{complex, math};

/// The type that elements of `dtype` are computed in. A `pred` is 0 or 1.
pub(crate) fn class(dtype: DType) -> DType {
    match dtype {
        DType::S64 | DType::U64 | DType::F64 | DType::C64 | DType::C128 => dtype,
        _ if dtype.is_float() => DType::F32,
        _ if dtype.is_signed() => DType::S32,
        _ => DType::U32,
    }
}

/// Like `kernel!`, for a function that leaves rare operands to `libm`.
macro_rules! mostly {
    (|$a:ident, $b:tt: $B:ty| if $suits:expr => $fast:expr, else $slow:expr) => {
        widest!(|instruction, cursor, count| {
            let cursor: Cursor<f32, $B, (), f32> = cursor;
            cursor.map_or(
                count,
                #[inline(always)]
                |$a, $b, ()| $suits,
                #[inline(always)]
                |$a, $b, ()| $fast,
                |$a, $b| $slow,
            )
        })
    };
}

macro_rules! float_unary {
    ($op:expr, $T:ty) => {
        match $op {
            UnaryOp::Abs => kernel!(|x: $T| x.abs()),
            UnaryOp::Ceil => kernel!(|x: $T| x.ceil()),
            UnaryOp::Floor => kernel!(|x: $T| x.floor()),
            UnaryOp::IsFinite => kernel!(|x: $T| u32::from(x.is_finite())),
            UnaryOp::Negate => kernel!(|x: $T| -x),
            UnaryOp::RoundNearestAfz => kernel!(|x: $T| x.round()),
            UnaryOp::RoundNearestEven => kernel!(|x: $T| x.round_ties_even()),
            UnaryOp::Rsqrt => kernel!(|x: $T| 1.0 / x.sqrt()),
            UnaryOp::Sign => {
                kernel!(|x: $T| if x.abs() > 0.0 { <$T>::copysign(1.0, x) } else { x * 0.5 })
            }
            UnaryOp::Sqrt => kernel!(|x: $T| x.sqrt()),
            _ => return None,
        }
    };
}

macro_rules! integer_unary {
    ($op:expr, $Signed:ty, $Unsigned:ty) => {
        match $op {
            UnaryOp::Abs => kernel!(|x: $Signed| x.wrapping_abs()),
            UnaryOp::CountLeadingZeros => kernel!(scalar |x: $Unsigned| <$Unsigned>::from(x.leading_zeros())),
            UnaryOp::Popcnt => kernel!(|x: $Unsigned| <$Unsigned>::from(x.count_ones())),
            _ => return None,
        }
    };
}

/// `None` if the class has no loop of its own for the op.
pub(super) fn unary(op: UnaryOp, class: DType) -> Option<Kernel> {
    use {DType::*, UnaryOp::*};
    Some(match (class, op) {
        (F32, Cbrt) => kernel!(scalar |x: f32| libm::cbrtf(x)),
        (F32, Cosine) => {
            mostly!(|x, _: ()| if math::is_moderate_angle(x) => math::cos(x), else libm::cosf(x))
        }
        (F32, Sine) => {
            mostly!(|x, _: ()| if math::is_moderate_angle(x) => math::sin(x), else libm::sinf(x))
        }
        (F32, Tan) => {
            mostly!(|x, _: ()| if math::is_moderate_angle(x) => math::tan(x), else libm::tanf(x))
        }
        (F32, Exponential) => kernel!(|x: f32| math::exp(x)),
        (F32, ExponentialMinusOne) => kernel!(|x: f32| math::exp_m1(x)),
        (F32, Log) => kernel!(|x: f32| math::ln(x)),
        (F32, LogPlusOne) => kernel!(|x: f32| math::ln_1p(x)),
        (F32, Logistic) => kernel!(|x: f32| math::logistic(x)),
        (F32, Tanh) => kernel!(|x: f32| math::tanh(x)),
        (F32, _) => float_unary!(op, f32),
        (F64, Cbrt) => kernel!(scalar |x: f64| libm::cbrt(x)),
        (F64, Cosine) => kernel!(scalar |x: f64| libm::cos(x)),
        (F64, Sine) => kernel!(scalar |x: f64| libm::sin(x)),
        (F64, Tan) => kernel!(scalar |x: f64| libm::tan(x)),
        (F64, Exponential) => kernel!(scalar |x: f64| libm::exp(x)),
        (F64, ExponentialMinusOne) => kernel!(scalar |x: f64| libm::expm1(x)),
        (F64, Log) => kernel!(scalar |x: f64| libm::log(x)),
        (F64, LogPlusOne) => kernel!(scalar |x: f64| libm::log1p(x)),
        (F64, Logistic) => kernel!(scalar |x: f64| 1.0 / (1.0 + libm::exp(-x))),
        (F64, Tanh) => kernel!(scalar |x: f64| libm::tanh(x)),
        (F64, _) => float_unary!(op, f64),
        (S32 | U32, _) => integer_unary!(op, i32, u32),
        (S64 | U64, _) => integer_unary!(op, i64, u64),
        (C64, Abs) => kernel!(|z: Complex32| complex::magnitude(z)),
        (C64, Real) => kernel!(|z: Complex32| z.re),
        (C64, Imag) => kernel!(|z: Complex32| z.im),
        (C64, Negate) => kernel!(|z: Complex32| -z),
        (C128, Abs) => kernel!(scalar |z: Complex64| z.norm()),
        (C128, Real) => kernel!(scalar |z: Complex64| z.re),
        (C128, Imag) => kernel!(scalar |z: Complex64| z.im),
        (C128, Negate) => kernel!(scalar |z: Complex64| -z),
        (C128, Cbrt) => kernel!(scalar |z: Complex64| z.cbrt()),
        (C128, Cosine) => kernel!(scalar |z: Complex64| z.cos()),
        (C128, Sine) => kernel!(scalar |z: Complex64| z.sin()),
        (C128, Tan) => kernel!(scalar |z: Complex64| complex::tan(z)),
        (C128, Exponential) => kernel!(scalar |z: Complex64| complex::exp(z)),
        (C128, ExponentialMinusOne) => kernel!(scalar |z: Complex64| complex::exp_m1(z)),
        (C128, Log) => kernel!(scalar |z: Complex64| complex::ln(z)),
        (C128, LogPlusOne) => kernel!(scalar |z: Complex64| complex::ln_1p(z)),
        (C128, Logistic) => {
            kernel!(scalar |z: Complex64| complex::divide(Complex64::ONE, 1.0 + complex::exp(-z)))
        }
        (C128, Rsqrt) => {
            kernel!(scalar |z: Complex64| complex::divide(Complex64::ONE, complex::sqrt(z)))
        }
        (C128, Sign) => kernel!(scalar |z: Complex64| complex::sign(z)),
        (C128, Sqrt) => kernel!(scalar |z: Complex64| complex::sqrt(z)),
        (C128, Tanh) => kernel!(scalar |z: Complex64| complex::tanh(z)),
        _ => return None,
    })
}

macro_rules! float_binary {
    ($op:expr, $T:ty) => {
        match $op {
            BinaryOp::Add => kernel!(|a: $T, b: $T| a + b),
            BinaryOp::Subtract => kernel!(|a: $T, b: $T| a - b),
            BinaryOp::Multiply => kernel!(|a: $T, b: $T| a * b),
            BinaryOp::Divide => kernel!(|a: $T, b: $T| a / b),
            BinaryOp::Remainder => kernel!(scalar |a: $T, b: $T| a % b),
            BinaryOp::Maximum => kernel!(|a: $T, b: $T| extreme!($T, a > b, &)),
            BinaryOp::Minimum => kernel!(|a: $T, b: $T| extreme!($T, a < b, |)),
            BinaryOp::Complex => kernel!(|a: $T, b: $T| [a, b]),
            _ => return None,
        }
    };
}

/// The ops for which signedness makes no difference.
macro_rules! bitwise_binary {
    ($op:expr, $Signed:ty, $T:ty) => {
        match $op {
            BinaryOp::Add => kernel!(|a: $T, b: $T| a.wrapping_add(b)),
            BinaryOp::Subtract => kernel!(|a: $T, b: $T| a.wrapping_sub(b)),
            BinaryOp::Multiply => kernel!(|a: $T, b: $T| a.wrapping_mul(b)),
            BinaryOp::And => kernel!(|a: $T, b: $T| a & b),
            BinaryOp::Or => kernel!(|a: $T, b: $T| a | b),
            BinaryOp::Xor => kernel!(|a: $T, b: $T| a ^ b),
            BinaryOp::ShiftLeft => {
                kernel!(|a: $T, b: $T| if b < <$T>::BITS.into() { a << b } else { 0 })
            }
            BinaryOp::ShiftRightLogical => {
                kernel!(|a: $T, b: $T| if b < <$T>::BITS.into() { a >> b } else { 0 })
            }
            BinaryOp::ShiftRightArithmetic => {
                kernel!(|a: $Signed, b: $T| a >> b.min((<$T>::BITS - 1).into()))
            }
            _ => return None,
        }
    };
}

macro_rules! ordered_binary {
    ($op:expr, $T:ty) => {
        match $op {
            BinaryOp::Maximum => kernel!(|a: $T, b: $T| a.max(b)),
            BinaryOp::Minimum => kernel!(|a: $T, b: $T| a.min(b)),
            _ => kernel!(scalar |a: $T, b: $T| integer_power(a.into(), b.into()) as $T),
        }
    };
}

/// Division by zero gives all ones and leaves the whole remainder, as in XLA.
macro_rules! long_division {
    ($op:expr, $T:ty) => {
        match $op {
            BinaryOp::Divide => kernel!(scalar |a: $T, b: $T| if b == 0 { !0 } else { a.wrapping_div(b) }),
            _ => kernel!(scalar |a: $T, b: $T| if b == 0 { a } else { a.wrapping_rem(b) }),
        }
    };
}

/// The low bits of a quotient of 32-bit integers. Doubles give it exactly, and they vectorize.
#[inline(always)]
fn quotient(a: f64, b: f64) -> u32 {
    ((a / b).trunc() + (3u64 << 51) as f64).to_bits() as u32
}

/// A negative power of anything but 1 or -1 rounds to zero.
fn integer_power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut square, mut bits, mut power) = (base as u64, exponent as u64, 1u64);
    while bits != 0 {
        power = if bits & 1 == 1 { power.wrapping_mul(square) } else { power };
        (square, bits) = (square.wrapping_mul(square), bits >> 1);
    }
    power
}

pub(super) fn binary(op: BinaryOp, class: DType) -> Option<Kernel> {
    use {BinaryOp::*, DType::*};
    Some(match (class, op) {
        (F32, Atan2) => kernel!(scalar |a: f32, b: f32| libm::atan2f(a, b)),
        (F32, Power) => {
            mostly!(|a, b: f32| if math::is_ordinary_power(a, b) => math::pow(a, b), else libm::powf(a, b))
        }
        (F32, _) => float_binary!(op, f32),
        (F64, Atan2) => kernel!(scalar |a: f64, b: f64| libm::atan2(a, b)),
        (F64, Power) => kernel!(scalar |a: f64, b: f64| libm::pow(a, b)),
        (F64, _) => float_binary!(op, f64),
        (S32, Divide) => {
            kernel!(|a: i32, b: i32| if b == 0 { !0 } else { quotient(a.into(), b.into()) })
        }
        (U32, Divide) => {
            kernel!(|a: u32, b: u32| if b == 0 { !0 } else { quotient(a.into(), b.into()) })
        }
        (S32, Remainder) => {
            kernel!(|a: i32, b: i32| a
                .wrapping_sub(b.wrapping_mul(quotient(a.into(), b.into()) as i32)))
        }
        (U32, Remainder) => {
            kernel!(|a: u32, b: u32| a.wrapping_sub(b.wrapping_mul(quotient(a.into(), b.into()))))
        }
        (S32, Maximum | Minimum | Power) => ordered_binary!(op, i32),
        (U32, Maximum | Minimum | Power) => ordered_binary!(op, u32),
        (S64, Divide | Remainder) => long_division!(op, i64),
        (U64, Divide | Remainder) => long_division!(op, u64),
        (S64, Maximum | Minimum | Power) => ordered_binary!(op, i64),
        (U64, Maximum | Minimum | Power) => ordered_binary!(op, u64),
        (S32 | U32, _) => bitwise_binary!(op, i32, u32),
        (S64 | U64, _) => bitwise_binary!(op, i64, u64),
        (C64, Add) => kernel!(|a: Complex32, b: Complex32| a + b),
        (C64, Subtract) => kernel!(|a: Complex32, b: Complex32| a - b),
        (C64, Multiply) => kernel!(|a: Complex32, b: Complex32| a * b),
        (C128, Add) => kernel!(scalar |a: Complex64, b: Complex64| a + b),
        (C128, Subtract) => kernel!(scalar |a: Complex64, b: Complex64| a - b),
        (C128, Multiply) => kernel!(scalar |a: Complex64, b: Complex64| a * b),
        (C128, Divide) => kernel!(scalar |a: Complex64, b: Complex64| complex::divide(a, b)),
        (C128, Power) => kernel!(scalar |a: Complex64, b: Complex64| complex::pow(a, b)),
        (C128, Atan2) => kernel!(scalar |a: Complex64, b: Complex64| complex::atan2(a, b)),
        (C128, Maximum) => {
            kernel!(scalar |a: Complex64, b: Complex64| if complex::less(b, a) { a } else { b })
        }
        (C128, Minimum) => {
            kernel!(scalar |a: Complex64, b: Complex64| if complex::less(a, b) { a } else { b })
        }
        _ => return None,
    })
}

macro_rules! compare {
    ($direction:expr, $T:ty, $first:ident $test:tt $second:ident else $other:tt) => {
        if matches!($direction, Comparison::Eq | Comparison::Lt) {
            kernel!(|$first: $T, $second: $T| u32::from($first $test $second))
        } else {
            kernel!(|$first: $T, $second: $T| u32::from($first $other $second))
        }
    };
}

/// The caller has turned `Gt` and `Ge` round, and widened complex operands.
pub(super) fn compare(direction: Comparison, class: DType) -> Kernel {
    use {Comparison::*, DType::*};
    match (class, direction) {
        (F32, Eq | Ne) => compare!(direction, f32, a == b else !=),
        (F64, Eq | Ne) => compare!(direction, f64, a == b else !=),
        (S32 | U32, Eq | Ne) => compare!(direction, u32, a == b else !=),
        (S64 | U64, Eq | Ne) => compare!(direction, u64, a == b else !=),
        (F32, _) => compare!(direction, f32, a < b else <=),
        (F64, _) => compare!(direction, f64, a < b else <=),
        (S32, _) => compare!(direction, i32, a < b else <=),
        (U32, _) => compare!(direction, u32, a < b else <=),
        (S64, _) => compare!(direction, i64, a < b else <=),
        (U64, _) => compare!(direction, u64, a < b else <=),
        (_, Eq) => kernel!(scalar |a: Complex64, b: Complex64| u32::from(a == b)),
        (_, Ne) => kernel!(scalar |a: Complex64, b: Complex64| u32::from(a != b)),
        (_, Lt) => kernel!(scalar |a: Complex64, b: Complex64| u32::from(complex::less(a, b))),
        _ => kernel!(scalar |a: Complex64, b: Complex64| u32::from(complex::less(a, b) || a == b)),
    }
}

/// Maps floats to signed integers that are in IEEE 754's total order.
pub(super) fn total_order(class: DType) -> Kernel {
    match class {
        DType::F32 => kernel!(|x: i32| x ^ ((x >> 31) & i32::MAX)),
        _ => kernel!(|x: i64| x ^ ((x >> 63) & i64::MAX)),
    }
}

pub(super) fn select(size: usize) -> Kernel {
    match size {
        4 => kernel!(|test: u32, a: u32, b: u32| a ^ ((a ^ b) & test.wrapping_sub(1))),
        8 => kernel!(|test: u32, a: u64, b: u64| a ^ ((a ^ b) & u64::from(test).wrapping_sub(1))),
        _ => kernel!(scalar |test: u32, a: u128, b: u128| if test != 0 { a } else { b }),
    }
}

pub(super) fn copy(size: usize) -> Kernel {
    match size {
        1 => kernel!(|x: u8| x),
        4 => kernel!(|x: u32| x),
        8 => kernel!(|x: u64| x),
        _ => kernel!(scalar |x: u128| x),
    }
}

pub(super) fn erf(class: DType) -> Kernel {
    match class {
        DType::F32 => kernel!(|x: f32| math::erf(x)),
        _ => kernel!(scalar |x: f64| libm::erf(x)),
    }
}

pub(super) fn add_if_negative() -> Kernel {
    kernel!(|a: i32, b: i32| a.wrapping_add(b & (a >> 31)))
}

/// The immediate is the power. A signed quotient rounds towards zero.
pub(super) fn by_power_of_two(op: BinaryOp, class: DType) -> Kernel {
    #[inline(always)]
    fn signed_quotient(a: i32, power: u64) -> i32 {
        (a + ((a >> 31) & ((1 << power) - 1))) >> power
    }
    match (op, class) {
        (BinaryOp::Divide, DType::S32) => kernel!(power; |a: i32| signed_quotient(a, power)),
        (BinaryOp::Divide, _) => kernel!(power; |a: u32| a >> power),
        (BinaryOp::ShiftRightArithmetic, _) => kernel!(power; |a: i32| a >> power),
        (BinaryOp::Remainder, DType::S32) => {
            kernel!(power; |a: i32| a - (signed_quotient(a, power) << power))
        }
        _ => kernel!(power; |a: u32| a & ((1 << power) - 1)),
    }
}

/// The heart of a Threefry round. The immediate is the distance.
pub(super) fn xor_rotated() -> Kernel {
    kernel!(distance; |a: u32, b: u32| a ^ b.rotate_left(distance as u32))
}

/// Two `f32` ops in one pass, each rounded as if alone: `first` on `a` and `b`, then `second` on that
/// and `c`, with `c` on the left if `swapped`.
pub(super) fn pair(first: Shortcut, second: Shortcut, swapped: bool) -> Option<Kernel> {
    macro_rules! after {
        ($op:tt) => {
            match (second, swapped) {
                (Shortcut::Add, _) => kernel!(|a: f32, b: f32, c: f32| (a $op b) + c),
                (Shortcut::Multiply, _) => kernel!(|a: f32, b: f32, c: f32| (a $op b) * c),
                (Shortcut::Subtract, false) => kernel!(|a: f32, b: f32, c: f32| (a $op b) - c),
                (Shortcut::Subtract, true) => kernel!(|a: f32, b: f32, c: f32| c - (a $op b)),
                _ => return None,
            }
        };
    }
    Some(match first {
        Shortcut::Add => after!(+),
        Shortcut::Subtract => after!(-),
        Shortcut::Multiply => after!(*),
        _ => return None,
    })
}
