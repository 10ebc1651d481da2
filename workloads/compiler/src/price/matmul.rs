//! The ops that run on the matrix units, each reduced to plain matrix products.

use itertools::izip;
use tpusim_core::cost::{Matmul, MxuFormat};
use tpusim_core::{Bytes, Work};
use tpusim_ir::{Convolution, DType, Dot, Precision, TensorType, WindowDimension};

use super::{Price, Pricer, count};
use crate::graph::Role;

impl Pricer<'_> {
    pub(super) fn dot(&self, dot: &Dot) -> Price {
        let [lhs, rhs] = [0, 1].map(|index| &self.inputs[index].ty);
        let shape = dot_shape(dot, lhs, rhs);
        // With one product for each element read, the matrix units would only add padding.
        if shape[1] == 1.0 && shape[3] == 1.0 || dot.lhs_contracting.is_empty() {
            let products = shape.iter().product::<f64>();
            let role = if dot.lhs_contracting.is_empty() { Role::Map } else { Role::Reduce };
            return Price::vector(role, 2.0 * products, 2.0 * products);
        }
        let mut matmul = product(shape, [lhs.dtype, rhs.dtype], dot.precision);
        if let Some(algorithm) = dot.algorithm {
            let types =
                [algorithm.lhs_type, algorithm.rhs_type].map(|dtype| dtype.unwrap_or(DType::F32));
            let high =
                if algorithm.lhs_type.is_some() { Precision::Highest } else { Precision::High };
            matmul = product(shape, types, high);
            matmul.passes = matmul.passes.max(algorithm.primitive_operation_count);
        }
        self.on_matrix_units(matmul)
    }

    /// Taps that fall on padding or between dilated elements cost nothing. That is how the TPU
    /// compiler writes a dot's batch and extra free dimensions.
    pub(super) fn convolution(&self, numbers: &Convolution) -> Price {
        let (input, kernel, output) = (&self.inputs[0].ty, &self.inputs[1].ty, &self.outputs[0].ty);
        let groups = (numbers.feature_group_count * numbers.batch_group_count).max(1) as f64;
        let mut rows = output.dims[numbers.output_batch] as f64;
        let mut depth = kernel.dims[numbers.kernel_input_feature] as f64;
        let mut columns = (output.dims[numbers.output_feature] as f64 / groups).max(1.0);
        let mut batch = output.dims[numbers.output_feature] as f64 / columns;
        for (window, &from, &taps, &to) in izip!(
            &numbers.window,
            &numbers.input_spatial,
            &numbers.kernel_spatial,
            &numbers.output_spatial
        ) {
            let (extent, positions) = (input.dims[from], output.dims[to]);
            let window = WindowDimension { size: kernel.dims[taps], ..*window };
            let each = useful_taps(&window, extent, positions) / positions.max(1) as f64;
            depth *= each;
            *match (extent, window.size) {
                (1, _) => &mut columns,
                (_, 2..) if each == 1.0 && positions == window.size => &mut batch,
                _ => &mut rows,
            } *= positions as f64;
        }
        let shape = [batch, rows, depth, columns];
        if groups > 1.0 && columns == 1.0 {
            let flops = 2.0 * shape.iter().product::<f64>();
            return Price::vector(Role::Reduce, flops, flops);
        }
        self.on_matrix_units(product(shape, [input.dtype, kernel.dtype], numbers.precision))
    }

    /// Groups are taken to be equally large.
    pub(super) fn ragged_dot(&self) -> Price {
        let (lhs, output) = (&self.inputs[0].ty, &self.outputs[0].ty);
        let groups = count(self.inputs[2]).max(1.0);
        let [rows, inner] = [lhs.dims[0], lhs.dims[1]].map(|extent| extent as f64);
        let columns = output.dims[output.rank() - 1] as f64;
        let shape = match output.rank() {
            2 => [groups, rows / groups, inner, columns],
            _ => [groups, inner, rows / groups, columns],
        };
        let price = self.on_matrix_units(product(shape, [lhs.dtype; 2], Precision::Default));
        Price { role: Role::Alone("matmul", Vec::new()), ..price }
    }

    /// A transform is a product with the matrix of each stage, of up to 128 points a stage.
    pub(super) fn fft(&self, lengths: &[usize]) -> Price {
        let elements = count(self.inputs[0]).max(count(self.outputs[0]));
        let bits = lengths.iter().map(|&length| (length.max(1) as f64).log2());
        let stages: f64 = bits.clone().map(|bits| (bits / 7.0).ceil()).sum();
        let shape = [stages, elements / 128.0, 128.0, 128.0];
        let work = self.on_matrix_units(product(shape, [DType::C64; 2], Precision::Highest)).work;
        Price {
            role: Role::Alone(ROUGH, Vec::new()),
            work,
            flops: 5.0 * elements * bits.sum::<f64>(),
        }
    }

    /// `share` of n³ FLOPs at full precision, and a kernel for each column of each sweep.
    pub(super) fn factorization(&self, share: f64, sweeps: f64) -> Price {
        let matrix = self.inputs[0];
        let side = matrix.ty.dims.iter().rev().take(2).min().map_or(1.0, |&side| side as f64);
        let shape = [share * sweeps / 2.0, count(matrix) / side.max(1.0), side, side];
        let mut price =
            self.on_matrix_units(product(shape, [matrix.ty.dtype; 2], Precision::Highest));
        price.work.kernels = side * sweeps;
        Price { role: Role::Alone(ROUGH, Vec::new()), ..price }
    }

    fn on_matrix_units(&self, matmul: Matmul) -> Price {
        let chip = self.hardware.chip();
        let hbm_bytes = Bytes(matmul.bytes_read_again(chip) as u64);
        let work = Work { mxu_flops: matmul.mxu_flops(chip), hbm_bytes, ..Work::default() };
        Price { role: Role::Matmul, work, flops: matmul.flops() }
    }
}

/// The kind of the ops that are timed from their algorithm, with no measurement to check it.
pub(crate) const ROUGH: &str = "linear algebra";

/// The batch, rows, depth and columns of a dot.
pub(crate) fn dot_shape(dot: &Dot, lhs: &TensorType, rhs: &TensorType) -> [f64; 4] {
    let extent = |ty: &TensorType, dims: &[usize]| {
        dims.iter().map(|&dim| ty.dims[dim] as f64).product::<f64>()
    };
    [
        extent(lhs, &dot.lhs_batching),
        extent(lhs, &dot.lhs_free(lhs.rank())),
        extent(lhs, &dot.lhs_contracting),
        extent(rhs, &dot.rhs_free(rhs.rank())),
    ]
}

pub(crate) fn product(
    [batch, rows, depth, columns]: [f64; 4],
    types: [DType; 2],
    precision: Precision,
) -> Matmul {
    let widest = if types[0].bits() >= types[1].bits() { types[0] } else { types[1] };
    let integers = types.iter().all(|dtype| dtype.is_integer() || *dtype == DType::Pred);
    let format = match widest.bits() {
        ..=4 if integers => MxuFormat::Int4,
        8 if integers => MxuFormat::Int8,
        ..=8 if types.iter().all(|dtype| dtype.is_float()) => MxuFormat::Fp8,
        _ if widest == DType::F16 => MxuFormat::F16,
        _ => MxuFormat::Bf16,
    };
    let passes = match (widest.real(), precision) {
        (DType::F32, Precision::High) => 3,
        (DType::F32, Precision::Highest) => 6,
        (DType::F64, _) => 21,
        // Wide integers are multiplied a byte at a time, keeping the low half of the product.
        (dtype, _) if integers => (dtype.host_bytes() * (dtype.host_bytes() + 1) / 2) as u32,
        _ => 1,
    };
    let passes = passes * if widest.is_complex() { 3 } else { 1 };
    Matmul { batch, rows, depth, columns, format, passes }
}

/// The pairs of a window position and a tap that land on an element of the input.
fn useful_taps(window: &WindowDimension, extent: usize, positions: usize) -> f64 {
    const EXACT_UP_TO: usize = 1 << 16;
    let [stride, spacing, dilation] =
        [window.stride, window.base_dilation, window.window_dilation].map(|it| it.max(1) as i128);
    let last = (extent as i128 - 1) * spacing;
    let is_exact = window.size.saturating_mul(window.base_dilation) <= EXACT_UP_TO;
    let step = window.size.div_ceil(EXACT_UP_TO).max(1);
    let hits = |tap: usize| {
        let offset = tap as i128 * dilation - i128::from(window.padding_low);
        let first = (-offset + stride - 1).div_euclid(stride).max(0);
        let end = ((last - offset).div_euclid(stride) + 1).min(positions as i128);
        if !is_exact {
            return (end - first).max(0) as f64 / spacing as f64;
        }
        let phases =
            (first..end.min(first + spacing)).filter(|at| (at * stride + offset) % spacing == 0);
        phases.map(|at| ((end - at + spacing - 1) / spacing) as f64).sum()
    };
    (0..window.size).step_by(step).map(hits).sum::<f64>() * step as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taps_on_padding_and_holes_do_not_count() {
        let same =
            WindowDimension { padding_low: 1, padding_high: 1, ..WindowDimension::of_size(3) };
        assert_eq!(useful_taps(&same, 8, 8), 22.0);
        let free =
            WindowDimension { padding_low: 31, padding_high: 31, ..WindowDimension::of_size(32) };
        assert_eq!(useful_taps(&free, 1, 32), 32.0);
        let batch =
            WindowDimension { stride: 15, base_dilation: 16, ..WindowDimension::of_size(16) };
        assert_eq!(useful_taps(&batch, 16, 16), 16.0);
    }
}
