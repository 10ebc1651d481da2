//! Lowers factorizations and solves. Views turn every variant into the one form that `linalg` has.

use ndarray::ArrayViewMut2;
use num_complex::{Complex32, Complex64};
use parking_lot::Mutex;
use smallvec::smallvec;
use tpusim_ir::{DType, Dims, TensorType, Transposition, TriangularSolve, UnaryOp};

use super::Lowering;
use crate::cpu::threads::for_each_task;
use crate::error::{Error, Result};
use crate::fused::class;
use crate::linalg::{self, Scalar};
use crate::plan::{Slot, Slots};
use crate::tensor::Tensor;

/// Calls a generic function for the element type at hand.
macro_rules! for_scalar {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $function::<f32>($($argument),*),
            DType::F64 => $function::<f64>($($argument),*),
            DType::C64 => $function::<Complex32>($($argument),*),
            _ => $function::<Complex64>($($argument),*),
        }
    };
}

/// One matrix's problem: its rows and columns, and its part of each array.
type Solver = fn([usize; 2], &mut [&mut [u8]]);

impl Lowering<'_> {
    pub(super) fn cholesky(&mut self, a: Slot, lower: bool) -> Result<Slot> {
        fn solver<T: Scalar>() -> Solver {
            |dims, arrays| linalg::cholesky::<T>(matrix(dims, arrays[0]))
        }
        let (dtype, a) = (self.graph[a].dtype, self.matrices(a, true)?);
        let upper = self.transpose_if(lower, a);
        let factor = self.each_matrix(&[upper], &[], for_scalar!(class(dtype), solver()))[0];
        let factor = self.transpose_if(lower, factor);
        self.graph.convert(factor, dtype)
    }

    pub(super) fn triangular_solve(
        &mut self,
        a: Slot,
        b: Slot,
        options: TriangularSolve,
    ) -> Result<Slot> {
        fn solver<T: Scalar>(unit: bool) -> Solver {
            fn solve<T: Scalar, const UNIT: bool>(dims: [usize; 2], arrays: &mut [&mut [u8]]) {
                let [b, a] = arrays else { return };
                linalg::solve_lower::<T>(
                    matrix([dims[0]; 2], a).view(),
                    false,
                    UNIT,
                    matrix(dims, b),
                );
            }
            if unit { solve::<T, true> } else { solve::<T, false> }
        }
        let (dtype, rank) = (self.graph[b].dtype, self.graph[b].rank());
        let (a, b) = (self.matrices(a, true)?, self.matrices(b, false)?);
        let transposed = (options.transpose_a != Transposition::NoTranspose) == options.left_side;
        let a = if options.transpose_a == Transposition::Adjoint { self.conjugate(a)? } else { a };
        let (a, b) = (self.transpose_if(transposed, a), self.transpose_if(!options.left_side, b));
        if self.graph[a].dtype != self.graph[b].dtype
            || self.graph[a].dims[..self.graph[a].rank() - 1] != self.graph[b].dims[..rank - 1]
        {
            return Err(Error::invalid(format!(
                "(C3) {} does not suit {}",
                self.graph[a], self.graph[b]
            )));
        }
        // Read backwards, an upper triangle is a lower one.
        let flipped = if options.lower == transposed { &[rank - 2, rank - 1][..] } else { &[] };
        let operands = [self.reverse(b, &flipped[..flipped.len() / 2]), self.reverse(a, flipped)];
        let x = self.each_matrix(
            &operands,
            &[],
            for_scalar!(class(dtype), solver(options.unit_diagonal)),
        )[0];
        let x = self.reverse(x, &flipped[..flipped.len() / 2]);
        let x = self.transpose_if(!options.left_side, x);
        self.graph.convert(x, dtype)
    }

    pub(super) fn lu(&mut self, a: Slot, types: &[TensorType]) -> Result<Slots> {
        fn solver<T: Scalar>() -> Solver {
            |dims, arrays| {
                let [a, pivots, permutation] = arrays else { return };
                linalg::lu::<T>(
                    matrix(dims, a),
                    bytemuck::cast_slice_mut(pivots),
                    bytemuck::cast_slice_mut(permutation),
                );
            }
        }
        let a = self.matrices(a, false)?;
        let [rows, columns] = last_two(&self.graph[a].dims);
        let vectors = [(DType::S32, rows.min(columns)), (DType::S32, rows)];
        let mut results =
            self.each_matrix(&[a], &vectors, for_scalar!(self.graph[a].dtype, solver()));
        results[0] = self.graph.convert(results[0], types[0].dtype)?;
        Ok(results)
    }

    pub(super) fn qr(&mut self, a: Slot, types: &[TensorType]) -> Result<Slots> {
        fn solver<T: Scalar>() -> Solver {
            |dims, arrays| {
                let [columns, taus] = arrays else { return };
                linalg::qr::<T>(matrix(dims, columns), bytemuck::cast_slice_mut(taus));
            }
        }
        let a = self.matrices(a, false)?;
        let (columns, dtype, [m, n]) =
            (self.transpose_if(true, a), self.graph[a].dtype, last_two(&self.graph[a].dims));
        let results =
            self.each_matrix(&[columns], &[(dtype, m.min(n))], for_scalar!(dtype, solver()));
        let packed = self.transpose_if(true, results[0]);
        Ok(smallvec![
            self.graph.convert(packed, types[0].dtype)?,
            self.graph.convert(results[1], types[0].dtype)?
        ])
    }

    pub(super) fn householder_product(&mut self, a: Slot, taus: Slot) -> Result<Slot> {
        fn solver<T: Scalar>() -> Solver {
            |dims, arrays| {
                let [columns, taus] = arrays else { return };
                linalg::householder_product::<T>(matrix(dims, columns), bytemuck::cast_slice(taus));
            }
        }
        let (dtype, a) = (self.graph[a].dtype, self.matrices(a, false)?);
        let (dims, ([m, n], batch)) =
            (&self.graph[taus].dims, (last_two(&self.graph[a].dims), self.graph[a].rank() - 2));
        if m < n
            || dims.len() != batch + 1
            || dims[..batch] != self.graph[a].dims[..batch]
            || dims[batch] > n
        {
            return Err(Error::invalid(format!(
                "{} does not hold the reflectors of {}",
                self.graph[a], self.graph[taus]
            )));
        }
        let operands = [self.transpose_if(true, a), self.graph.convert(taus, class(dtype))?];
        let columns = self.each_matrix(&operands, &[], for_scalar!(class(dtype), solver()))[0];
        let q = self.transpose_if(true, columns);
        self.graph.convert(q, dtype)
    }

    /// Gives the vectors, then the values.
    pub(super) fn eigh(&mut self, a: Slot, lower: bool, sorted: bool) -> Result<Slots> {
        fn solver<T: Scalar>(sorted: bool) -> Solver {
            fn solve<T: Scalar, const SORTED: bool>(dims: [usize; 2], arrays: &mut [&mut [u8]]) {
                let [columns, values] = arrays else { return };
                linalg::eigh::<T>(matrix(dims, columns), bytemuck::cast_slice_mut(values), SORTED);
            }
            if sorted { solve::<T, true> } else { solve::<T, false> }
        }
        let (dtype, a) = (self.graph[a].dtype, self.matrices(a, true)?);
        let columns = if lower { self.transpose_if(true, a) } else { self.conjugate(a)? };
        let wide = self
            .graph
            .convert(columns, if dtype.is_complex() { DType::C128 } else { DType::F64 })?;
        let solver =
            if dtype.is_complex() { solver::<Complex64>(sorted) } else { solver::<f64>(sorted) };
        let results =
            self.each_matrix(&[wide], &[(DType::F64, last_two(&self.graph[a].dims)[0])], solver);
        let vectors = self.transpose_if(true, results[0]);
        Ok(smallvec![
            self.graph.convert(vectors, dtype)?,
            self.graph.convert(results[1], dtype.real())?
        ])
    }

    /// The operand in a type that `linalg` computes in.
    fn matrices(&mut self, x: Slot, square: bool) -> Result<Slot> {
        let ty = &self.graph[x];
        if ty.rank() < 2
            || !ty.dtype.real().is_float()
            || (square && ty.dims[ty.rank() - 2] != ty.dims[ty.rank() - 1])
        {
            return Err(Error::invalid(format!(
                "{ty} does not hold {}matrices of floating-point numbers",
                if square { "square " } else { "" }
            )));
        }
        self.graph.convert(x, class(ty.dtype))
    }

    fn transpose_if(&mut self, wanted: bool, x: Slot) -> Slot {
        let rank = self.graph[x].rank();
        if wanted {
            self.graph.transpose(x, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Dims>())
        } else {
            x
        }
    }

    fn conjugate(&mut self, x: Slot) -> Result<Slot> {
        if !self.graph[x].dtype.is_complex() {
            return Ok(x);
        }
        let [real, imaginary] = self.graph.parts(x)?;
        let negated = self.graph.unary(UnaryOp::Negate, imaginary)?;
        self.graph.complex(real, negated)
    }

    /// Solves each matrix of the first operand in place. The solver also gets its part of the other
    /// operands, and then of a new array for each of `vectors`. Gives the matrices and the vectors.
    fn each_matrix(
        &mut self,
        operands: &[Slot],
        vectors: &[(DType, usize)],
        solver: Solver,
    ) -> Slots {
        let (ty, vectors) = (self.graph[operands[0]].clone(), vectors.to_vec());
        let (batch, dims) = (ty.rank() - 2, last_two(&ty.dims));
        let vector_types = vectors
            .iter()
            .map(|&(dtype, len)| TensorType::new(dtype, &[&ty.dims[..batch], &[len]].concat()));
        let types: Vec<_> = [ty.clone()].into_iter().chain(vector_types).collect();
        self.graph.batched(operands, &types, Vec::new(), move |call, lanes| {
            let (outer, given) =
                (Dims::from_slice(&call.operands[0].dims()[..lanes + batch]), call.operands.len());
            let fresh = vectors
                .iter()
                .map(|&(dtype, len)| Tensor::new(dtype, &[&outer[..], &[len]].concat()));
            let mut arrays = call
                .operands
                .drain(..)
                .map(Tensor::into_writable)
                .chain(fresh)
                .collect::<Result<Vec<_>>>()?;
            solve_all(&mut arrays, outer.iter().product(), dims, solver);
            arrays.drain(1..given);
            Ok(arrays)
        })
    }
}

fn solve_all(arrays: &mut [Tensor], count: usize, dims: [usize; 2], solver: Solver) {
    let sizes: Vec<_> = arrays.iter().map(|array| array.elements::<u8>().len() / count).collect();
    let per_task = (1usize << 14).div_ceil(dims[0] * dims[1] * dims[0].min(dims[1]) + 1);
    let mut rest: Vec<&mut [u8]> = arrays.iter_mut().map(Tensor::elements_mut).collect();
    let tasks: Vec<_> = (0..count)
        .step_by(per_task)
        .map(|first| per_task.min(count - first))
        .map(|count| Mutex::new((count, split_fronts(&mut rest, &sizes, count))))
        .collect();
    for_each_task(tasks.len(), &|task| {
        let (count, parts) = &mut *tasks[task].lock();
        (0..*count).for_each(|_| solver(dims, &mut split_fronts(parts, &sizes, 1)));
    });
}

/// Takes `count` problems' bytes from the front of each array.
fn split_fronts<'a>(
    arrays: &mut [&'a mut [u8]],
    sizes: &[usize],
    count: usize,
) -> smallvec::SmallVec<[&'a mut [u8]; 3]> {
    arrays
        .iter_mut()
        .zip(sizes)
        .map(|(array, size)| array.split_off_mut(..size * count).unwrap_or_default())
        .collect()
}

fn last_two(dims: &[usize]) -> [usize; 2] {
    [dims[dims.len() - 2], dims[dims.len() - 1]]
}

fn matrix<T: Scalar>(dims: [usize; 2], bytes: &mut [u8]) -> ArrayViewMut2<'_, T> {
    ArrayViewMut2::from_shape(dims, bytemuck::cast_slice_mut(bytes))
        .expect("the bytes are one matrix")
}
