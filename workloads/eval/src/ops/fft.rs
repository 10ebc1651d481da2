//! Fourier transforms over the last dimensions, one dimension at a time.

use std::sync::LazyLock;

use bytemuck::Pod;
use num_complex::Complex;
use parking_lot::Mutex;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftNum, FftPlanner};
use tpusim_ir::{BinaryOp, DType, Dims, FftKind, TensorType};

use super::Lowering;
use crate::cpu::threads::for_each_chunk;
use crate::error::{Error, Result};
use crate::plan::{Slot, inverse};
use crate::tensor::Tensor;

/// Elements that one task transforms.
const TASK_LEN: usize = 1 << 13;

impl Lowering<'_> {
    pub(super) fn fft(
        &mut self,
        mut x: Slot,
        kind: FftKind,
        length: &[usize],
        ty: TensorType,
    ) -> Result<Slot> {
        let (own, rank) = (self.graph[x].clone(), ty.rank());
        let (signal, spectrum) = if kind == FftKind::Irfft { (&ty, &own) } else { (&own, &ty) };
        let real = matches!(kind, FftKind::Rfft | FftKind::Irfft);
        let mut expected = signal.dims.clone();
        expected.last_mut().into_iter().filter(|_| real).for_each(|last| *last = *last / 2 + 1);
        let typed = spectrum.dtype.is_complex()
            && signal.dtype == if real { spectrum.dtype.real() } else { spectrum.dtype };
        if own.element_count() == 0 {
            return Ok(self.graph.splat(ty, 0));
        }
        if length.is_empty()
            || !signal.dims.ends_with(length)
            || spectrum.dims != expected
            || !typed
        {
            return Err(Error::invalid(format!(
                "no transform of length {length:?} takes {own} to {ty}"
            )));
        }
        let forward = matches!(kind, FftKind::Fft | FftKind::Rfft);
        if kind == FftKind::Rfft {
            x = self.transform_rows(x, kind, ty.clone());
        }
        for dim in (rank - length.len()..rank - usize::from(real)).rev() {
            let order: Dims = (0..rank).filter(|&other| other != dim).chain([dim]).collect();
            let rows = self.graph.transpose(x, &order);
            let rows = self.transform_rows(
                rows,
                if forward { FftKind::Fft } else { FftKind::Ifft },
                self.graph[rows].clone(),
            );
            x = self.graph.transpose(rows, &inverse(&order));
        }
        if kind == FftKind::Irfft {
            x = self.transform_rows(x, kind, ty.clone());
        }
        if forward {
            return Ok(x);
        }
        let scale = self.number(ty.dtype.real(), 1.0 / length.iter().product::<usize>() as f64)?;
        if real {
            return self.graph.binary(BinaryOp::Multiply, x, scale);
        }
        let [re, im] =
            self.graph.parts(x)?.map(|it| self.graph.binary(BinaryOp::Multiply, it, scale));
        self.graph.complex(re?, im?)
    }

    /// Transforms the last dimension, without normalizing.
    fn transform_rows(&mut self, x: Slot, kind: FftKind, ty: TensorType) -> Slot {
        static SINGLE: Planners<f32> = planners();
        static DOUBLE: Planners<f64> = planners();
        self.graph.kernel(&[x], ty.clone(), move |call| match ty.dtype.real() {
            DType::F32 => transform(&SINGLE, call.take_first(), kind, &ty),
            _ => transform(&DOUBLE, call.take_first(), kind, &ty),
        })
    }
}

/// They keep the twiddle factors of each length that they have planned.
type Planners<T> = LazyLock<Mutex<(FftPlanner<T>, RealFftPlanner<T>)>>;

const fn planners<T: FftNum>() -> Planners<T> {
    LazyLock::new(|| Mutex::new((FftPlanner::new(), RealFftPlanner::new())))
}

fn transform<T: FftNum + Pod>(
    planners: &Planners<T>,
    x: Tensor,
    kind: FftKind,
    ty: &TensorType,
) -> Result<Tensor> {
    let (from, to) = (x.shape()[ty.rank() - 1], ty.dims[ty.rank() - 1]);
    let rows = TASK_LEN.div_ceil(to);
    if let FftKind::Fft | FftKind::Ifft = kind {
        let plan = planners.lock().0.plan_fft(
            to,
            if kind == FftKind::Fft { FftDirection::Forward } else { FftDirection::Inverse },
        );
        let mut x = x.into_writable()?;
        for_each_chunk(x.elements_mut::<Complex<T>>(), rows * to, &|_, rows| plan.process(rows));
        return Ok(x);
    }
    let (x, mut result) =
        (x.clone().into_row_major()?, Tensor::new(ty.dtype, &[x.lane_dims(), &ty.dims].concat())?);
    if kind == FftKind::Rfft {
        let plan = planners.lock().1.plan_fft_forward(from);
        for_each_chunk(result.elements_mut::<Complex<T>>(), rows * to, &|task, spectra| {
            let (mut signal, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
            for (row, spectrum) in x.elements::<T>()[task * rows * from..]
                .chunks_exact(from)
                .zip(spectra.chunks_exact_mut(to))
            {
                signal.copy_from_slice(row);
                plan.process_with_scratch(&mut signal, spectrum, &mut scratch)
                    .expect("the lengths are the plan's");
            }
        });
    } else {
        let plan = planners.lock().1.plan_fft_inverse(to);
        for_each_chunk(result.elements_mut::<T>(), rows * to, &|task, signals| {
            let (mut spectrum, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
            for (row, signal) in x.elements::<Complex<T>>()[task * rows * from..]
                .chunks_exact(from)
                .zip(signals.chunks_exact_mut(to))
            {
                spectrum.copy_from_slice(row);
                // A real signal has no imaginary part at these two frequencies.
                spectrum[0].im = T::zero();
                spectrum[if to % 2 == 0 { from - 1 } else { 0 }].im = T::zero();
                plan.process_with_scratch(&mut spectrum, signal, &mut scratch)
                    .expect("the lengths are the plan's");
            }
        });
    }
    Ok(result.with_lanes(x.lanes))
}
