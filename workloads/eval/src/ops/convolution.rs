//! A convolution is a dot between the kernel and a view of the input's windows.

use tpusim_ir::{Convolution, Dims, Dot, TensorType, WindowDimension};

use super::Lowering;
use super::dot::Contraction;
use crate::error::Result;
use crate::plan::{Slot, inverse};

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
        let (rank, spatial) = (ty.rank(), numbers.window.len());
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
        let groups = numbers.feature_group_count * numbers.batch_group_count;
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
        let contraction = Contraction {
            numbers: dot,
            passes: self.passes(numbers.precision),
            order: Some(order.clone()),
        };
        let product = self.contract(operands, &contraction, ty.dtype)?;
        let ordered = self.graph.transpose(product, &order);
        Ok(self.graph.reshape(ordered, &ty.dims))
    }

    /// Cuts a dimension into `parts`, which become a new first dimension.
    pub(super) fn split_off(&mut self, x: Slot, dimension: usize, parts: usize) -> Slot {
        let mut dims = self.graph[x].dims.clone();
        dims[dimension] /= parts;
        dims.insert(dimension, parts);
        let split = self.graph.reshape(x, &dims);
        let order: Dims = [dimension]
            .into_iter()
            .chain((0..dims.len()).filter(|&dim| dim != dimension))
            .collect();
        self.graph.transpose(split, &order)
    }

    /// The reverse of `split_off`.
    pub(super) fn merge_into(&mut self, x: Slot, dimension: usize) -> Slot {
        let mut dims = self.graph[x].dims.clone();
        let order: Dims = [dimension]
            .into_iter()
            .chain((0..dims.len()).filter(|&dim| dim != dimension))
            .collect();
        let moved = self.graph.transpose(x, &inverse(&order));
        let parts = dims.remove(0);
        dims[dimension] *= parts;
        self.graph.reshape(moved, &dims)
    }
}
