//! Hands tensors to the matrix kernels, by turning a dot's dimension numbers into strided loops.
#![allow(unsafe_code)]

use tpusim_ir::{DType, Dims, Dot, TensorType};

use crate::cpu::walk::{Axes, Axis};
use crate::error::Result;
use crate::matmul::{Encoding, Product, Update};
use crate::plan::inverse;
use crate::tensor::{Layout, Tensor, common_lanes};

/// A product's loops: the result's dimensions, then the contracted ones.
#[derive(PartialEq)]
pub(super) struct Places {
    pub(super) dims: Dims,
    /// Of the result.
    pub(super) rank: usize,
    /// The loop of each dimension of each operand.
    pub(super) operands: [Dims; 2],
}

impl Places {
    pub(super) fn new([lhs, rhs]: [&TensorType; 2], numbers: &Dot) -> Self {
        let (lhs_free, rhs_free) = (numbers.lhs_free(lhs.rank()), numbers.rhs_free(rhs.rank()));
        let (batches, rank) = (
            numbers.lhs_batching.len(),
            numbers.lhs_batching.len() + lhs_free.len() + rhs_free.len(),
        );
        let mut dims = Dims::from_elem(0, rank + numbers.lhs_contracting.len());
        let mut place = |ty: &TensorType, groups: [(&[usize], usize); 3]| {
            let mut places = Dims::from_elem(0, ty.rank());
            for (&dim, place) in
                groups.into_iter().flat_map(|(group, first)| group.iter().zip(first..))
            {
                (places[dim], dims[place]) = (place, ty.dims[dim]);
            }
            places
        };
        let operands = [
            place(
                lhs,
                [
                    (&numbers.lhs_batching, 0),
                    (&lhs_free, batches),
                    (&numbers.lhs_contracting, rank),
                ],
            ),
            place(
                rhs,
                [
                    (&numbers.rhs_batching, 0),
                    (&rhs_free, batches + lhs_free.len()),
                    (&numbers.rhs_contracting, rank),
                ],
            ),
        ];
        Self { dims, rank, operands }
    }
}

/// A product that goes to the matrix kernels.
#[derive(PartialEq)]
pub(crate) struct Dense {
    pub(super) encodings: [Encoding; 2],
    pub(super) places: Places,
    pub(super) sums: DType,
    /// That of the result's dimensions in memory.
    pub(super) order: Dims,
}

impl Dense {
    #[cfg(test)]
    pub(crate) fn of_types(
        types: [&TensorType; 2],
        numbers: &Dot,
        encodings: [Encoding; 2],
    ) -> Self {
        let places = Places::new(types, numbers);
        Self { encodings, order: (0..places.rank).collect(), places, sums: types[0].dtype }
    }

    pub(super) fn multiply(&self, operands: &[Tensor]) -> Result<Tensor> {
        let (mut stored, order) = (common_lanes(operands), &self.order);
        let lanes = stored.len();
        stored.extend(order.iter().map(|&dim| self.places.dims[dim]));
        let mut result = Tensor::new(self.sums, &stored)?.view(|layout| {
            layout.pick((0..lanes).chain(inverse(order).iter().map(|dim| lanes + dim)))
        });
        let operands = [0, 1].map(|side| (operands[side].first_element(), &operands[side].layout));
        let product = self.product(operands, result.first_element_mut(), &result.layout);
        // SAFETY: the axes are the tensors' own, and the result is new.
        unsafe { product.run() };
        Ok(result.with_lanes(lanes))
    }

    /// Lanes are batches, or more rows where devices share the other operand.
    pub(crate) fn product(
        &self,
        operands: [(*const u8, &Layout); 2],
        result: *mut u8,
        layout: &Layout,
    ) -> Product {
        let (places, lanes) = (&self.places, layout.rank() - self.places.rank);
        let sizes = layout.dims[..lanes].iter().chain(&places.dims);
        let mut axes: Axes<3> = sizes.map(|&size| Axis { size, strides: [0; 3] }).collect();
        for (side, (_, operand)) in operands.iter().enumerate() {
            let own = &places.operands[side];
            let loops =
                (0..operand.rank() - own.len()).chain(own.iter().map(|place| lanes + place));
            for (dim, place) in loops.enumerate().filter(|(dim, _)| operand.dims[*dim] > 1) {
                axes[place].strides[side] = operand.strides[dim];
            }
        }
        axes.iter_mut().zip(&layout.strides).for_each(|(axis, &stride)| axis.strides[2] = stride);
        let depth = axes
            .drain(layout.rank()..)
            .map(|Axis { size, strides: [lhs, rhs, _] }| Axis { size, strides: [lhs, rhs] })
            .collect();
        let operands = [0, 1].map(|side| (operands[side].0, self.encodings[side]));
        Product { dtype: self.sums, operands, result, update: Update::Set, outer: axes, depth }
    }
}

/// Sets a window of `result` to the product of two matrices that are each `[depth, free]`.
pub(crate) fn multiply_into(
    result: &mut Tensor,
    window: &Layout,
    operands: [&Tensor; 2],
    encodings: [Encoding; 2],
) {
    let [lhs, rhs] = operands.map(|operand| &operand.layout);
    assert!(lhs.dims[0] == rhs.dims[0] && window.dims[..] == [lhs.dims[1], rhs.dims[1]]);
    let outer = [
        Axis { size: lhs.dims[1], strides: [lhs.strides[1], 0, window.strides[0]] },
        Axis { size: rhs.dims[1], strides: [0, rhs.strides[1], window.strides[1]] },
    ];
    let (dtype, start) = (result.dtype, window.offset as usize * result.element_size());
    let product = Product {
        dtype,
        operands: [0, 1].map(|side| (operands[side].first_element(), encodings[side])),
        result: result.storage_mut()[start..].as_mut_ptr(),
        update: Update::Set,
        outer: outer.into_iter().collect(),
        depth: [Axis { size: lhs.dims[0], strides: [lhs.strides[0], rhs.strides[0]] }]
            .into_iter()
            .collect(),
    };
    // SAFETY: the axes are the tensors' own, and nothing else sees the result's buffer.
    unsafe { product.run() };
}
