//! A convolution is a dot between the kernel and a view of the input's windows.

use tpusim_ir::{Convolution, Dims, Dot, TensorType, WindowDimension};

use super::Lowering;
use super::dot::{Contraction, Passes};
use crate::error::Result;
use crate::plan::Slot;

impl Lowering<'_> {
    pub(super) fn convolution(
        &mut self,
        input: Slot,
        kernel: Slot,
        numbers: &Convolution,
        ty: TensorType,
    ) -> Result<Slot> {
        if self.graph[kernel].element_count() == 0 {
            return Ok(self.graph.splat(ty, 0));
        }
        let spread = |window: &WindowDimension| {
            window.base_dilation > 1
                && window.size >= window.base_dilation
                && (window.stride, window.window_dilation, window.reversed) == (1, 1, false)
        };
        if let Some(index) =
            numbers.window.iter().position(spread).filter(|_| self.graph[input].element_count() > 0)
        {
            return self.convolution_by_phases(input, kernel, numbers, index, ty);
        }
        let (rank, spatial) = (ty.rank(), numbers.window.len());
        let groups = numbers.feature_group_count * numbers.batch_group_count;
        // With one output a group, the product runs as a fusion, which would round every window anew.
        let (input, kernel, passes) = match self.passes(numbers.precision) {
            Passes::One if ty.dims[numbers.output_feature] == groups && !ty.dtype.is_complex() => {
                (self.rounded(input)?, self.rounded(kernel)?, Passes::Exact)
            }
            passes => (input, kernel, passes),
        };
        let reversed: Dims = numbers
            .kernel_spatial
            .iter()
            .zip(&numbers.window)
            .filter(|(_, window)| window.reversed)
            .map(|(&dim, _)| dim)
            .collect();
        let kernel = self.reverse(kernel, &reversed);
        let mut window = vec![WindowDimension::of_size(1); rank];
        numbers
            .input_spatial
            .iter()
            .zip(&numbers.window)
            .for_each(|(&dim, &own)| window[dim] = own);
        let zero = self.graph.splat(TensorType::scalar(self.graph[input].dtype), 0);
        let windows = self.windows(input, zero, &window);

        // Both operands get a leading dimension of groups, and keep their own after it.
        let grouped =
            if numbers.batch_group_count > 1 { numbers.input_batch } else { numbers.input_feature };
        let operands = [
            self.split_off(windows, grouped, groups),
            self.split_off(kernel, numbers.kernel_output_feature, groups),
        ];
        let mut pairs: Vec<_> = (0..spatial)
            .map(|index| (numbers.input_spatial[index], rank, numbers.kernel_spatial[index]))
            .collect();
        pairs.push((numbers.input_feature, 0, numbers.kernel_input_feature));
        pairs.sort_unstable();
        let mut dot =
            Dot { lhs_batching: [0][..].into(), rhs_batching: [0][..].into(), ..Dot::default() };
        (dot.lhs_contracting, dot.rhs_contracting) =
            pairs.iter().map(|&(dim, shift, own)| (1 + shift + dim, 1 + own)).unzip();

        // The dot gives groups, positions, two unit windows and features; `places` orders them as the result does.
        let position = |dim: usize| {
            numbers
                .input_spatial
                .iter()
                .position(|&own| own == dim)
                .map_or(numbers.output_batch, |index| numbers.output_spatial[index])
        };
        let positions =
            (0..rank).filter(|&dim| dim != numbers.input_feature).map(|dim| (position(dim), 0));
        let feature = numbers.output_feature;
        let places: Vec<_> = [(feature, 0)]
            .into_iter()
            .chain(positions)
            .chain([(rank, 0), (rank, 1), (feature, 1)])
            .collect();
        let mut order: Dims = (0..places.len()).collect();
        order.sort_by_key(|&dim| places[dim]);
        let contraction = Contraction { numbers: dot, passes, order: Some(order.clone()) };
        let product = self.contract(operands, &contraction, ty.dtype)?;
        let ordered = self.graph.transpose(product, &order);
        Ok(self.graph.reshape(ordered, &ty.dims))
    }

    /// The gradient of a strided convolution spreads its input out with zeros. Outputs that are
    /// that spacing apart meet the same taps of the kernel, so each such phase is a dense convolution.
    fn convolution_by_phases(
        &mut self,
        input: Slot,
        kernel: Slot,
        numbers: &Convolution,
        index: usize,
        ty: TensorType,
    ) -> Result<Slot> {
        let (window, output, tap) =
            (numbers.window[index], numbers.output_spatial[index], numbers.kernel_spatial[index]);
        let (spacing, extent) =
            (window.base_dilation, self.graph[input].dims[numbers.input_spatial[index]]);
        let mut dims = ty.dims.clone();
        dims[output] = dims[output].div_ceil(spacing);
        let mut stacked = dims.clone();
        stacked.insert(output + 1, 1);
        let mut phases = Vec::new();
        for phase in 0..spacing as i64 {
            let first = (window.padding_low - phase).rem_euclid(spacing as i64);
            let (size, padding_low) = (
                (window.size - first as usize).div_ceil(spacing),
                (window.padding_low - phase - first) / spacing as i64,
            );
            let mut dense = numbers.clone();
            dense.window[index] = WindowDimension {
                padding_low,
                padding_high: (dims[output] + size - 1) as i64 - extent as i64 - padding_low,
                ..WindowDimension::of_size(size)
            };
            let (mut starts, mut taps, mut steps) = (
                Dims::from_elem(0, ty.rank()),
                self.graph[kernel].dims.clone(),
                Dims::from_elem(1, ty.rank()),
            );
            (starts[tap], taps[tap], steps[tap]) = (first as usize, size, spacing);
            let taps = self.slice(kernel, &starts, &taps, &steps);
            let outputs = self.convolution(input, taps, &dense, ty.with_dims(&dims))?;
            phases.push(self.graph.reshape(outputs, &stacked));
        }
        (stacked[output + 1], dims[output]) = (spacing, dims[output] * spacing);
        let interleaved = self.concatenate(&phases, output + 1, ty.with_dims(&stacked));
        let whole = self.graph.reshape(interleaved, &dims);
        Ok(self.crop(whole, &ty.dims))
    }
}
