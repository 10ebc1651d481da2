//! Loops for the combiners that reductions, scans and scatters nearly always use.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::{Complex32, Complex64};
use tpusim_ir::{BinaryOp, DType};

use super::kernels::class;
use crate::cpu::copy::prefetch;
use crate::cpu::isa::vectorized;

/// IEEE 754's maximum or minimum: NaN wins, and +0 is above -0.
macro_rules! extreme {
    ($T:ty, $a:ident $beats:tt $b:ident, $zeros:tt) => {{
        let (one, other) = (if $a $beats $b { $a } else { $b }, if $b $beats $a { $b } else { $a });
        let nan = <$T>::NAN.to_bits() * if $a.is_nan() | $b.is_nan() { 1 } else { 0 };
        <$T>::from_bits((one.to_bits() $zeros other.to_bits()) | nan)
    }};
}
pub(super) use extreme;

/// An associative, commutative op on one class of element. Its loops take elements as bytes.
#[derive(Clone, Copy)]
pub(crate) struct Monoid {
    pub(crate) op: BinaryOp,
    pub(crate) class: DType,
    pub(crate) identity: u128,
    /// Folds elements of shape `[outer, reduced, inner]` into totals of shape `[outer, inner]`,
    /// given `reduced` and `inner`.
    pub(crate) reduce: fn(&mut [u8], &[u8], usize, usize),
    /// Combines each element with the running total this many elements before it.
    pub(crate) accumulate: fn(&mut [u8], usize),
    /// Combines each run of updates, all of one length, into the elements at its offset. A
    /// negative offset drops its run.
    pub(crate) scatter: fn(&mut [u8], &[isize], &[u8], usize),
}

macro_rules! loops {
    ($op:expr, $class:expr, $T:ty, $identity:expr, |$a:ident, $b:ident| $body:expr $(, $fold:expr)?) => {{
        #[inline(always)]
        fn combine($a: $T, $b: $T) -> $T {
            $body
        }
        #[inline(always)]
        fn fold_row(row: &[$T]) -> $T {
            $(if row.len() >= 16 {
                return $fold(row);
            })?
            fold(row, IDENTITY, combine)
        }
        const IDENTITY: $T = $identity;
        let mut identity = [0; 16];
        identity[..size_of::<$T>()].copy_from_slice(bytemuck::bytes_of(&IDENTITY));
        Monoid {
            op: $op,
            class: $class,
            identity: u128::from_le_bytes(identity),
            reduce: |totals, elements, reduced, inner| {
                let (totals, elements) = (cast_slice_mut(totals), cast_slice(elements));
                vectorized(
                    #[inline(always)]
                    || reduce(totals, elements, reduced, inner, fold_row, combine),
                )
            },
            accumulate: |elements, distance| {
                accumulate(cast_slice_mut(elements), distance, IDENTITY, combine)
            },
            scatter: |target, offsets, updates, run| {
                scatter(cast_slice_mut(target), offsets, cast_slice(updates), run, combine)
            },
        }
    }};
}

impl Monoid {
    pub(crate) fn sum(dtype: DType) -> Self {
        Self::of(BinaryOp::Add, dtype).expect("every class has sums")
    }

    /// The loops that compute `op` for `dtype`, in its class.
    pub(crate) fn of(op: BinaryOp, dtype: DType) -> Option<Self> {
        use {BinaryOp::*, DType::*};
        let class = class(dtype);
        Some(match (class, op) {
            (U32, Add) if dtype == Pred => return Self::of(Or, dtype),
            (F32, Add) => loops!(op, class, f32, 0.0, |a, b| a + b),
            (F32, Multiply) => loops!(op, class, f32, 1.0, |a, b| a * b),
            (F32, Maximum) => {
                loops!(
                    op,
                    class,
                    f32,
                    f32::NEG_INFINITY,
                    |a, b| extreme!(f32, a > b, &),
                    extreme_of::<true>
                )
            }
            (F32, Minimum) => loops!(
                op,
                class,
                f32,
                f32::INFINITY,
                |a, b| extreme!(f32, a < b, |),
                extreme_of::<false>
            ),
            (F64, Add) => loops!(op, class, f64, 0.0, |a, b| a + b),
            (F64, Multiply) => loops!(op, class, f64, 1.0, |a, b| a * b),
            (F64, Maximum) => {
                loops!(op, class, f64, f64::NEG_INFINITY, |a, b| extreme!(f64, a > b, &))
            }
            (F64, Minimum) => loops!(op, class, f64, f64::INFINITY, |a, b| extreme!(f64, a < b, |)),
            (S32 | U32, Add) => loops!(op, class, u32, 0, |a, b| a.wrapping_add(b)),
            (S32 | U32, Multiply) => loops!(op, class, u32, 1, |a, b| a.wrapping_mul(b)),
            (S32 | U32, And) => loops!(op, class, u32, !0, |a, b| a & b),
            (S32 | U32, Or) => loops!(op, class, u32, 0, |a, b| a | b),
            (S32, Maximum) => loops!(op, class, i32, i32::MIN, |a, b| a.max(b)),
            (S32, Minimum) => loops!(op, class, i32, i32::MAX, |a, b| a.min(b)),
            (U32, Maximum) => loops!(op, class, u32, 0, |a, b| a.max(b)),
            (U32, Minimum) => loops!(op, class, u32, !0, |a, b| a.min(b)),
            (S64 | U64, Add) => loops!(op, class, u64, 0, |a, b| a.wrapping_add(b)),
            (S64, Maximum) => loops!(op, class, i64, i64::MIN, |a, b| a.max(b)),
            (S64, Minimum) => loops!(op, class, i64, i64::MAX, |a, b| a.min(b)),
            (C64, Add) => loops!(op, class, Complex32, Complex32::ZERO, |a, b| a + b),
            (C128, Add) => loops!(op, class, Complex64, Complex64::ZERO, |a, b| a + b),
            _ => return None,
        })
    }
}

#[inline(always)]
fn reduce<T: Pod>(
    totals: &mut [T],
    elements: &[T],
    reduced: usize,
    inner: usize,
    fold_row: impl Fn(&[T]) -> T,
    combine: impl Fn(T, T) -> T + Copy,
) {
    if inner == 1 {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = combine(*total, fold_row(&elements[index * reduced..][..reduced]));
        }
        return;
    }
    if inner.is_multiple_of(8) && inner <= 64 {
        // Short rows would spend their time starting and ending a loop, so go down the columns.
        let (width, elements) = (inner / 8, elements.as_chunks::<8>().0);
        for (index, total) in totals.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let column = &elements[index / width * width * reduced + index % width..];
            let mut sum = *total;
            for row in 0..reduced {
                sum = pairwise(&sum, &column[row * width], combine);
            }
            *total = sum;
        }
        return;
    }
    let mut rows = elements.chunks_exact(inner);
    for totals in totals.chunks_exact_mut(inner) {
        for row in rows.by_ref().take(reduced) {
            for (total, &element) in totals.iter_mut().zip(row) {
                *total = combine(*total, element);
            }
        }
    }
}

/// Compares floats as integers in the same order, whose reductions the compiler can vectorize.
#[inline(always)]
fn extreme_of<const LARGEST: bool>(row: &[f32]) -> f32 {
    let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let (mut low, mut high) = (i32::MAX, i32::MIN);
    for &bits in cast_slice::<f32, i32>(row) {
        (low, high) = (low.min(ordered(bits)), high.max(ordered(bits)));
    }
    let [low, high] = [f32::from_bits(ordered(low) as u32), f32::from_bits(ordered(high) as u32)];
    if low.is_nan() | high.is_nan() {
        f32::NAN
    } else if LARGEST {
        high
    } else {
        low
    }
}

/// The order is the same for every vector width.
#[inline(always)]
fn fold<T: Pod>(row: &[T], identity: T, combine: impl Fn(T, T) -> T + Copy) -> T {
    let (chunks, rest) = row.as_chunks::<8>();
    let mut total = identity;
    if !chunks.is_empty() {
        let (fours, others) = chunks.as_chunks::<4>();
        let mut partial = [identity; 8];
        for [a, b, c, d] in fours {
            partial = pairwise(
                &partial,
                &pairwise(&pairwise(a, b, combine), &pairwise(c, d, combine), combine),
                combine,
            );
        }
        for chunk in others {
            partial = pairwise(&partial, chunk, combine);
        }
        // Left in sight, the last steps make the compiler vectorize the loops by twos.
        let [a, b, c, d, e, f, g, h] = std::hint::black_box(partial);
        total =
            combine(combine(combine(a, e), combine(c, g)), combine(combine(b, f), combine(d, h)));
    }
    for &element in rest {
        total = combine(total, element);
    }
    total
}

#[inline(always)]
fn pairwise<T: Pod>(a: &[T; 8], b: &[T; 8], combine: impl Fn(T, T) -> T) -> [T; 8] {
    let mut combined = *a;
    for index in 0..8 {
        combined[index] = combine(a[index], b[index]);
    }
    combined
}

fn accumulate<T: Pod>(
    elements: &mut [T],
    distance: usize,
    identity: T,
    combine: impl Fn(T, T) -> T,
) {
    if distance == 1 {
        // Starting afresh in each block keeps the rounding error of a long sum small.
        let mut carry = identity;
        for block in elements.chunks_mut(256) {
            let mut total = identity;
            for element in block {
                total = combine(total, *element);
                *element = combine(carry, total);
            }
            carry = combine(carry, total);
        }
        return;
    }
    elements.chunks_exact_mut(distance).reduce(|totals, row| {
        row.iter_mut()
            .zip(totals)
            .for_each(|(element, total)| *element = combine(*total, *element));
        row
    });
}

fn scatter<T: Pod>(
    target: &mut [T],
    offsets: &[isize],
    updates: &[T],
    run: usize,
    combine: impl Fn(T, T) -> T,
) {
    if run == 1 {
        for (&offset, &update) in offsets.iter().zip(updates) {
            if let Some(element) = target.get_mut(offset as usize) {
                *element = combine(*element, update);
            }
        }
        return;
    }
    for (index, (&offset, updates)) in offsets
        .iter()
        .zip(updates.chunks_exact(run))
        .enumerate()
        .filter(|(_, (offset, _))| **offset >= 0)
    {
        prefetch(
            target.as_ptr().wrapping_offset(*offsets.get(index + 4).unwrap_or(&0)),
            size_of_val(updates),
        );
        let elements = target[offset as usize..][..run].iter_mut();
        elements.zip(updates).for_each(|(element, &update)| *element = combine(*element, update));
    }
}
