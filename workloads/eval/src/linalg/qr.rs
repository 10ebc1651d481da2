//! Householder reflections. Matrices arrive transposed, so that a column is a contiguous row.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};
use num_complex::Complex64;

use super::scalar::{Scalar, add_scaled, block, inner_product, multiply, rows_of};
use crate::matmul::Update;

/// Reflections that are applied together.
const PANEL: usize = 32;

/// Leaves R on and above the diagonal and the reflectors below it, as LAPACK's `geqrf` does.
pub(crate) fn qr<T: Scalar>(mut columns: ArrayViewMut2<T>, taus: &mut [T]) {
    let (count, height) = columns.dim();
    for (first, taus) in (0..).step_by(PANEL).zip(taus.chunks_mut(PANEL)) {
        let (mut panel, rest) =
            block(columns.view_mut(), first..count, first..height).split_at(Axis(0), taus.len());
        let mut own = rows_of(&mut panel);
        for (step, tau) in taus.iter_mut().enumerate() {
            let (done, later) = own.split_at_mut(step + 1);
            let column = &mut done[step][step..];
            *tau = make_reflector(column);
            later
                .iter_mut()
                .for_each(|other| reflect(&column[1..], tau.conjugate(), &mut other[step..]));
        }
        drop(own);
        reflect_all(panel.view(), taus, true, rest);
    }
}

/// Replaces the reflectors with the first columns of their product, as LAPACK's `orgqr` does.
pub(crate) fn householder_product<T: Scalar>(mut columns: ArrayViewMut2<T>, taus: &[T]) {
    let (reflectors, (count, height)) = (columns.to_owned(), columns.dim());
    for (index, column) in rows_of(&mut columns).into_iter().enumerate() {
        column.fill(T::zeroed());
        column[index] = T::real(1.0);
    }
    for (panel, taus) in taus.chunks(PANEL).enumerate().rev() {
        let first = panel * PANEL;
        reflect_all(
            block(reflectors.view(), first..first + taus.len(), first..height),
            taus,
            false,
            block(columns.view_mut(), first..count, first..height),
        );
    }
}

/// Finds `I - tau v vᴴ` whose adjoint leaves only a real first element of `x`. That element and the
/// rest of `v`, which starts with 1, replace `x`.
pub(super) fn make_reflector<T: Scalar>(x: &mut [T]) -> T {
    let (first, rest) = (x[0].wide(), norm(&x[1..]));
    if rest == 0.0 && first.im == 0.0 {
        return T::zeroed();
    }
    let length = -first.norm().hypot(rest).copysign(first.re);
    let divisor = T::narrow(first - length);
    x[1..].iter_mut().for_each(|x| *x = x.over(divisor));
    x[0] = T::real(length);
    T::narrow(Complex64::new(length - first.re, -first.im) / length)
}

fn norm<T: Scalar>(x: &[T]) -> f64 {
    let square = inner_product(x, x).wide().re;
    // Squares of very small or large elements leave the type's range.
    if (1e-25..1e25).contains(&square) {
        square.sqrt()
    } else {
        x.iter().fold(0.0, |norm, x| x.wide().norm().hypot(norm))
    }
}

/// Applies `I - tau v vᴴ`, given `v` without its leading 1.
fn reflect<T: Scalar>(tail: &[T], tau: T, column: &mut [T]) {
    let factor = -(tau * (column[0] + inner_product(tail, &column[1..])));
    column[0] = column[0] + factor;
    add_scaled(&mut column[1..], factor, tail);
}

/// Applies the product of a panel's reflectors, or its adjoint, to each of `columns`.
pub(super) fn reflect_all<T: Scalar>(
    panel: ArrayView2<T>,
    taus: &[T],
    adjoint: bool,
    mut columns: ArrayViewMut2<T>,
) {
    let count = taus.len();
    if columns.is_empty() {
        return;
    }
    let mut vectors = Array2::from_elem(panel.dim(), T::zeroed());
    vectors.assign(&panel);
    for (index, vector) in rows_of(&mut vectors.view_mut()).into_iter().enumerate() {
        vector[..index].fill(T::zeroed());
        vector[index] = T::real(1.0);
    }
    let (mut overlaps, mut weights) = (
        Array2::from_elem((count, count), T::zeroed()),
        Array2::from_elem((count, columns.nrows()), T::zeroed()),
    );
    multiply(overlaps.view_mut(), Update::Set, vectors.view(), true, vectors.t());
    multiply(weights.view_mut(), Update::Set, vectors.view(), true, columns.t());
    // Each reflection sees the columns as the ones before it have left them.
    let (mut view, nth) =
        (weights.view_mut(), |step: usize| if adjoint { step } else { count - 1 - step });
    let mut rows = rows_of(&mut view);
    for step in 0..count {
        let (index, weight) = (nth(step), std::mem::take(&mut rows[nth(step)]));
        (0..step)
            .map(nth)
            .for_each(|earlier| add_scaled(weight, -overlaps[[index, earlier]], rows[earlier]));
        let tau = if adjoint { taus[index].conjugate() } else { taus[index] };
        weight.iter_mut().for_each(|x| *x = *x * tau);
        rows[index] = weight;
    }
    drop(rows);
    multiply(columns.view_mut(), Update::Subtract, weights.t(), false, vectors.view());
}

/// Applies the product of all `reflectors` to each of `columns`.
pub(super) fn apply_product<T: Scalar>(
    reflectors: ArrayView2<T>,
    taus: &[T],
    mut columns: ArrayViewMut2<T>,
) {
    let (count, height) = columns.dim();
    for (panel, taus) in taus.chunks(PANEL).enumerate().rev() {
        let first = panel * PANEL;
        reflect_all(
            block(reflectors, first..first + taus.len(), first..height),
            taus,
            false,
            block(columns.view_mut(), 0..count, first..height),
        );
    }
}
