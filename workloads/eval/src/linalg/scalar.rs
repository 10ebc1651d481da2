//! The four element types of linear algebra, and the vector and matrix products on them.
#![allow(unsafe_code)]

use std::ops::{Add, Mul, Neg, Range, Sub};

use bytemuck::Pod;
use ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Ix2, RawData, Slice};
use num_complex::{Complex32, Complex64};
use tpusim_ir::DType;

use crate::cpu::isa::vectorized;
use crate::cpu::walk::Axis;
use crate::matmul::{Encoding, Product, Update};

pub(crate) trait Scalar:
    Pod
    + PartialEq
    + Send
    + Sync
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Neg<Output = Self>
{
    const DTYPE: DType;
    fn wide(self) -> Complex64;
    fn narrow(z: Complex64) -> Self;
    fn conjugate(self) -> Self;
    /// `self + a * b`.
    fn plus_product(self, a: Self, b: Self) -> Self;
    fn over(self, divisor: Self) -> Self;

    fn real(x: f64) -> Self {
        Self::narrow(x.into())
    }
}

macro_rules! scalars {
    ($Real:ty, $real:ident, $Complex:ty, $complex:ident) => {
        impl Scalar for $Real {
            const DTYPE: DType = DType::$real;
            fn wide(self) -> Complex64 {
                f64::from(self).into()
            }
            fn narrow(z: Complex64) -> Self {
                z.re as Self
            }
            fn conjugate(self) -> Self {
                self
            }
            #[inline(always)]
            fn plus_product(self, a: Self, b: Self) -> Self {
                a.mul_add(b, self)
            }
            fn over(self, divisor: Self) -> Self {
                self / divisor
            }
        }

        impl Scalar for $Complex {
            const DTYPE: DType = DType::$complex;
            fn wide(self) -> Complex64 {
                Complex64::new(self.re.into(), self.im.into())
            }
            fn narrow(z: Complex64) -> Self {
                Self::new(z.re as $Real, z.im as $Real)
            }
            fn conjugate(self) -> Self {
                self.conj()
            }
            #[inline(always)]
            fn plus_product(self, a: Self, b: Self) -> Self {
                self + a * b
            }
            fn over(self, divisor: Self) -> Self {
                Self::narrow(crate::fused::divide_complex(self.wide(), divisor.wide()))
            }
        }
    };
}
scalars!(f32, F32, Complex32, C64);
scalars!(f64, F64, Complex64, C128);

/// Adds `factor` times `source`.
#[inline(never)]
pub(super) fn add_scaled<T: Scalar>(target: &mut [T], factor: T, source: &[T]) {
    vectorized(
        #[inline(always)]
        || {
            for (sum, &x) in target.iter_mut().zip(source) {
                *sum = sum.plus_product(factor, x)
            }
        },
    );
}

/// The sum of `conj(a) * b`.
#[inline(never)]
pub(super) fn inner_product<T: Scalar>(a: &[T], b: &[T]) -> T {
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [T::zeroed(); 16];
    vectorized(
        #[inline(always)]
        || {
            let mut partial = sums;
            for (a, b) in a_chunks.iter().zip(b_chunks) {
                for lane in 0..16 {
                    partial[lane] = partial[lane].plus_product(a[lane].conjugate(), b[lane]);
                }
            }
            sums = partial;
        },
    );
    let rest = a_rest.iter().zip(b_rest).fold(T::zeroed(), |sum, (&a, &b)| sum + a.conjugate() * b);
    sums.as_chunks::<4>().0.iter().fold(rest, |sum, &[a, b, c, d]| sum + ((a + b) + (c + d)))
}

pub(super) fn block<S: RawData>(
    mut matrix: ArrayBase<S, Ix2>,
    rows: Range<usize>,
    columns: Range<usize>,
) -> ArrayBase<S, Ix2> {
    matrix.slice_axis_inplace(ndarray::Axis(0), Slice::from(rows));
    matrix.slice_axis_inplace(ndarray::Axis(1), Slice::from(columns));
    matrix
}

pub(super) fn rows_of<'a, T>(
    matrix: &'a mut ArrayViewMut2<T>,
) -> smallvec::SmallVec<[&'a mut [T]; 16]> {
    matrix
        .rows_mut()
        .into_iter()
        .map(|row| row.into_slice().expect("rows are contiguous"))
        .collect()
}

/// Updates `result` with `a * b`, or with `conj(a) * b`.
pub(super) fn multiply<T: Scalar>(
    mut result: ArrayViewMut2<T>,
    update: Update,
    a: ArrayView2<T>,
    conjugate: bool,
    b: ArrayView2<T>,
) {
    assert!(result.dim() == (a.nrows(), b.ncols()) && a.ncols() == b.nrows());
    let strides =
        [a.strides(), b.strides(), result.strides()].map(|strides| [strides[0], strides[1]]);
    let pointers = [a.as_ptr().cast(), b.as_ptr().cast(), result.as_mut_ptr().cast_const().cast()];
    // SAFETY: the views are valid, and only `result` is mutable.
    unsafe {
        multiply_parts(
            T::DTYPE,
            [a.nrows(), a.ncols(), b.ncols()],
            pointers,
            strides,
            update,
            conjugate,
        )
    };
}

/// A complex product is four real ones, over every other number.
///
/// # Safety
/// The three matrices must be valid, and the result must overlap neither operand.
unsafe fn multiply_parts(
    dtype: DType,
    [m, k, n]: [usize; 3],
    [a, b, result]: [*const u8; 3],
    strides: [[isize; 2]; 3],
    update: Update,
    conjugate: bool,
) {
    let (real, parts) = (dtype.real(), if dtype.is_complex() { 2 } else { 1 });
    let (size, [[am, ak], [bk, bn], [cm, cn]]) =
        (real.host_bytes(), strides.map(|strides| strides.map(|stride| stride * parts as isize)));
    let encoding = if size == 4 { Encoding::Word } else { Encoding::DoubleWord };
    for (left, right) in (0..parts * parts).map(|pair| (pair / 2, pair % 2)).filter(|_| k > 0) {
        let negative = left == 1 && (right == 1) != conjugate;
        let product = Product {
            dtype: real,
            operands: [
                (a.wrapping_add(left * size), encoding),
                (b.wrapping_add(right * size), encoding),
            ],
            result: result.wrapping_add((left ^ right) * size).cast_mut(),
            update: if left == 0 {
                update
            } else if negative == (update == Update::Subtract) {
                Update::Add
            } else {
                Update::Subtract
            },
            outer: [Axis { size: m, strides: [am, 0, cm] }, Axis { size: n, strides: [0, bn, cn] }]
                .into_iter()
                .collect(),
            depth: [Axis { size: k, strides: [ak, bk] }].into_iter().collect(),
        };
        // SAFETY: the caller's promise.
        unsafe { product.run() };
    }
}
