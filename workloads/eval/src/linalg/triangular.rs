//! Triangular solves, and the Cholesky and LU factorizations.

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::scalar::{Scalar, add_scaled, block, multiply, rows_of};
use crate::matmul::Update;

/// Problems up to this size are solved row by row.
const BASE: usize = 16;

fn half(size: usize) -> usize {
    (size / 2).next_multiple_of(BASE).min(size - 1)
}

/// Replaces `b` with the solution of `a x = b`, or `conj(a) x = b`. Only `a`'s lower triangle is read.
pub(crate) fn solve_lower<T: Scalar>(
    a: ArrayView2<T>,
    conjugate: bool,
    unit_diagonal: bool,
    mut b: ArrayViewMut2<T>,
) {
    let n = a.nrows();
    if n > BASE {
        let (middle, (mut top, mut bottom)) = (half(n), b.split_at(Axis(0), half(n)));
        solve_lower(block(a, 0..middle, 0..middle), conjugate, unit_diagonal, top.view_mut());
        multiply(
            bottom.view_mut(),
            Update::Subtract,
            block(a, middle..n, 0..middle),
            conjugate,
            top.view(),
        );
        return solve_lower(block(a, middle..n, middle..n), conjugate, unit_diagonal, bottom);
    }
    let (entry, mut rows) = (
        |row, column| if conjugate { T::conjugate(a[[row, column]]) } else { a[[row, column]] },
        rows_of(&mut b),
    );
    for index in 0..n {
        let (solved, rest) = rows.split_at_mut(index);
        solved
            .iter()
            .enumerate()
            .for_each(|(earlier, row)| add_scaled(rest[0], -entry(index, earlier), row));
        if !unit_diagonal {
            let pivot = entry(index, index);
            rest[0].iter_mut().for_each(|x| *x = x.over(pivot));
        }
    }
}

/// Replaces the upper triangle with `u` such that `uᴴ u = a`, and the rest with zeros. A matrix that
/// is not positive definite becomes all NaN.
pub(crate) fn cholesky<T: Scalar>(mut a: ArrayViewMut2<T>) {
    let definite = factor_upper(a.view_mut());
    for (index, row) in rows_of(&mut a).into_iter().enumerate() {
        if definite {
            row[..index].fill(T::zeroed())
        } else {
            row.fill(T::narrow(num_complex::Complex64::new(f64::NAN, f64::NAN)))
        }
    }
}

fn factor_upper<T: Scalar>(mut a: ArrayViewMut2<T>) -> bool {
    let n = a.nrows();
    if n > BASE {
        let (middle, (top, bottom)) = (half(n), a.split_at(Axis(0), half(n)));
        let ((mut corner, mut right), mut rest) =
            (top.split_at(Axis(1), middle), block(bottom, 0..n - middle, middle..n));
        let definite = factor_upper(corner.view_mut());
        solve_lower(corner.t(), true, false, right.view_mut());
        subtract_gram(rest.view_mut(), right.view());
        return definite && factor_upper(rest);
    }
    let mut rows = rows_of(&mut a);
    for index in 0..n {
        let (done, rest) = rows.split_at_mut(index + 1);
        let row = &mut done[index][index..];
        let square = row[0].wide().re;
        if square.is_nan() || square <= 0.0 {
            return false;
        }
        row[0] = T::real(square.sqrt());
        row[1..].iter_mut().for_each(|x| *x = x.over(T::real(square.sqrt())));
        (1..).zip(rest).for_each(|(step, below)| {
            add_scaled(&mut below[index + step..], -row[step].conjugate(), &row[step..])
        });
    }
    true
}

/// Subtracts `xᴴ x` from the upper triangle, and from little of the rest.
fn subtract_gram<T: Scalar>(mut target: ArrayViewMut2<T>, x: ArrayView2<T>) {
    let (depth, n) = x.dim();
    for first in (0..n).step_by(192) {
        let rows = first..n.min(first + 192);
        multiply(
            block(target.view_mut(), rows.clone(), first..n),
            Update::Subtract,
            block(x.t(), rows, 0..depth),
            true,
            block(x, 0..depth, first..n),
        );
    }
}

/// LU with partial pivoting, packed in place. `pivots` are the rows swapped in at each step.
pub(crate) fn lu<T: Scalar>(mut a: ArrayViewMut2<T>, pivots: &mut [i32], permutation: &mut [i32]) {
    let (steps, columns) = (pivots.len(), a.ncols());
    if steps > 0 {
        factor_columns(&mut a, 0, steps, pivots);
        let (left, right) = block(a.view_mut(), 0..steps, 0..columns).split_at(Axis(1), steps);
        solve_lower(left.view(), false, true, right);
    }
    permutation.iter_mut().zip(0..).for_each(|(place, row)| *place = row);
    pivots.iter().enumerate().for_each(|(row, &pivot)| permutation.swap(row, pivot as usize));
}

fn factor_columns<T: Scalar>(
    a: &mut ArrayViewMut2<T>,
    first: usize,
    end: usize,
    pivots: &mut [i32],
) {
    let (rows, width) = (a.nrows(), end - first);
    if width <= BASE {
        return factor_panel(a, first, end, pivots);
    }
    let middle = half(width);
    factor_columns(a, first, first + middle, pivots);
    let (left, right) = block(a.view_mut(), first..rows, first..end).split_at(Axis(1), middle);
    let ((corner, below), (mut top, bottom)) =
        (left.split_at(Axis(0), middle), right.split_at(Axis(0), middle));
    solve_lower(corner.view(), false, true, top.view_mut());
    multiply(bottom, Update::Subtract, below.view(), false, top.view());
    factor_columns(a, first + middle, end, pivots);
}

/// Factors a few columns in a copy where they are contiguous, and swaps whole rows of `a`.
fn factor_panel<T: Scalar>(a: &mut ArrayViewMut2<T>, first: usize, end: usize, pivots: &mut [i32]) {
    let mut rows = rows_of(a);
    let rows = &mut rows[first..];
    let height = rows.len();
    let mut panel = vec![T::zeroed(); (end - first) * height];
    for (index, row) in rows.iter().enumerate() {
        panel[index..]
            .iter_mut()
            .step_by(height)
            .zip(&row[first..end])
            .for_each(|(place, &x)| *place = x);
    }
    for step in 0..end - first {
        let sizes = panel[step * height..][step..height].iter().map(|x| x.wide().l1_norm());
        let pivot = (step..)
            .zip(sizes)
            .fold((step, -1.0), |best, next| if next.1 > best.1 { next } else { best })
            .0;
        pivots[first + step] = (first + pivot) as i32;
        panel.chunks_exact_mut(height).for_each(|column| column.swap(step, pivot));
        if let Ok([one, other]) = rows.get_disjoint_mut([step, pivot]) {
            one.swap_with_slice(other);
        }
        let (column, rest) = panel[step * height..].split_at_mut(height);
        let divisor = column[step];
        if divisor != T::zeroed() {
            column[step + 1..].iter_mut().for_each(|x| *x = x.over(divisor));
        }
        for other in rest.chunks_exact_mut(height) {
            let factor = -other[step];
            add_scaled(&mut other[step + 1..], factor, &column[step + 1..]);
        }
    }
    for (index, row) in rows.iter_mut().enumerate() {
        panel[index..]
            .iter()
            .step_by(height)
            .zip(&mut row[first..end])
            .for_each(|(&x, place)| *place = x);
    }
}
