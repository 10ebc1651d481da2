//! Eigenvalues and vectors of a Hermitian matrix: reflections to a real tridiagonal one, then the
//! QL algorithm with implicit shifts.
//!
//! Unsorted results keep the blocks of a block-diagonal matrix where they are, as the TPU's Jacobi
//! method does. JAX's divide-and-conquer `eigh` relies on that.

use ndarray::ArrayViewMut2;

use super::qr::{apply_product, make_reflector};
use super::scalar::{Scalar, add_scaled, block, inner_product, rows_of};
use crate::cpu::isa::vectorized;
use crate::cpu::threads::for_each_chunk;

/// Columns of the eigenvectors' matrix that are rotated together.
const STRIP: usize = 32;

/// Each row holds a column of the matrix, from the diagonal on, and then an eigenvector.
pub(crate) fn eigh<T: Scalar>(mut columns: ArrayViewMut2<T>, values: &mut [f64], sorted: bool) {
    let n = values.len();
    let (mut coupling, taus) = tridiagonalize(&mut rows_of(&mut columns), values);
    // Strip by strip: row i of a strip holds part of vector i.
    let mut strips = vec![[0.0; STRIP]; n.div_ceil(STRIP) * n];
    (0..n).for_each(|index| strips[index / STRIP * n + index][index % STRIP] = 1.0);
    if !diagonalize(values, &mut coupling, &mut strips) {
        values.fill(f64::NAN);
        return columns.fill(T::real(f64::NAN));
    }
    let mut order: Vec<_> = (0..n).collect();
    if sorted {
        order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
        values.sort_by(f64::total_cmp);
    }
    let reflectors = columns.to_owned();
    for (vector, &source) in rows_of(&mut columns).into_iter().zip(&order) {
        vector
            .iter_mut()
            .enumerate()
            .for_each(|(index, x)| *x = T::real(strips[index / STRIP * n + source][index % STRIP]));
    }
    apply_product(block(reflectors.view(), 0..n - 1, 1..n), &taus, block(columns, 0..n, 1..n));
}

/// Leaves the reflectors in `columns`, and returns the off-diagonal and their factors.
fn tridiagonalize<T: Scalar>(columns: &mut [&mut [T]], diagonal: &mut [f64]) -> (Vec<f64>, Vec<T>) {
    let n = diagonal.len();
    let (mut coupling, mut taus) = (vec![0.0; n], Vec::with_capacity(n));
    for step in 0..n {
        let (done, rest) = columns.split_at_mut(step + 1);
        diagonal[step] = done[step][step].wide().re;
        let below = &mut done[step][step + 1..];
        if below.is_empty() {
            break;
        }
        let tau = make_reflector(below);
        coupling[step] = std::mem::replace(&mut below[0], T::real(1.0)).wide().re;
        taus.push(tau);
        // With p = tau A v, the reflected matrix is A - v wᴴ - w vᴴ for w = p - (tau pᴴ v / 2) v.
        let (v, mut w) = (&*below, vec![T::zeroed(); rest.len()]);
        for (index, column) in rest.iter().enumerate() {
            let column = &column[step + 1 + index..];
            w[index] = w[index]
                + tau
                    * (T::real(column[0].wide().re) * v[index]
                        + inner_product(&column[1..], &v[index + 1..]));
            add_scaled(&mut w[index + 1..], tau * v[index], &column[1..]);
        }
        let correction = T::real(-0.5) * tau * inner_product(&w, v);
        add_scaled(&mut w, correction, v);
        for (index, column) in rest.iter_mut().enumerate() {
            add_scaled(&mut column[step + 1 + index..], -w[index].conjugate(), &v[index..]);
            add_scaled(&mut column[step + 1 + index..], -v[index].conjugate(), &w[index..]);
        }
    }
    (coupling, taus)
}

/// Mixes vectors `index` and `index + 1`.
struct Rotation {
    index: usize,
    cosine: f64,
    sine: f64,
}

/// Whether it converged, which only a matrix that is not finite prevents.
fn diagonalize(diagonal: &mut [f64], coupling: &mut [f64], strips: &mut [[f64; STRIP]]) -> bool {
    let (n, mut rotations) = (diagonal.len(), Vec::new());
    let scale = diagonal.iter().chain(&*coupling).fold(0.0, |largest: f64, x| largest.max(x.abs()));
    for first in 0..n {
        for sweep in 0.. {
            let negligible = |index: usize| {
                coupling[index].abs()
                    <= f64::EPSILON
                        * (diagonal[index].abs() + diagonal[index + 1].abs()).max(1e-3 * scale)
            };
            let last = (first..n - 1).find(|&index| negligible(index)).unwrap_or(n - 1);
            if last == first {
                break;
            }
            if sweep == 60 {
                return false;
            }
            chase(&mut diagonal[..=last], &mut coupling[..=last], first, &mut rotations);
        }
        if rotations.len() > 1 << 14 || first == n - 1 {
            for_each_chunk(strips, n, &|_, strip| rotate(strip, &rotations));
            rotations.clear();
        }
    }
    true
}

/// One QL sweep with Wilkinson's shift, from the end up to `first`.
fn chase(diagonal: &mut [f64], coupling: &mut [f64], first: usize, rotations: &mut Vec<Rotation>) {
    let last = diagonal.len() - 1;
    let gap = (diagonal[first + 1] - diagonal[first]) / (2.0 * coupling[first]);
    let mut lead =
        diagonal[last] - diagonal[first] + coupling[first] / (gap + gap.hypot(1.0).copysign(gap));
    let (mut cosine, mut sine, mut shift) = (1.0, 1.0, 0.0);
    for index in (first..last).rev() {
        let (bulge, kept) = (sine * coupling[index], cosine * coupling[index]);
        let square = bulge * bulge + lead * lead;
        let radius = if square.is_normal() { square.sqrt() } else { bulge.hypot(lead) };
        coupling[index + 1] = radius;
        if radius == 0.0 {
            diagonal[index + 1] -= shift;
            coupling[last] = 0.0;
            return;
        }
        (sine, cosine) = (bulge / radius, lead / radius);
        let below = diagonal[index + 1] - shift;
        let mixed = (diagonal[index] - below) * sine + 2.0 * cosine * kept;
        shift = sine * mixed;
        diagonal[index + 1] = below + shift;
        lead = cosine * mixed - kept;
        rotations.push(Rotation { index, cosine, sine });
    }
    diagonal[first] -= shift;
    (coupling[first], coupling[last]) = (lead, 0.0);
}

fn rotate(strip: &mut [[f64; STRIP]], rotations: &[Rotation]) {
    vectorized(
        #[inline(always)]
        || {
            for &Rotation { index, cosine, sine } in rotations {
                let [upper, lower] = &mut strip[index..index + 2] else { continue };
                for (a, b) in upper.iter_mut().zip(lower) {
                    (*a, *b) = (cosine.mul_add(*a, -sine * *b), sine.mul_add(*a, cosine * *b));
                }
            }
        },
    );
}
