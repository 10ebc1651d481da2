//! Keeps the matrix products of a forward pass that `jax.checkpoint` asks for again.
//!
//! A TPU computes them twice to save HBM; a host has memory to spare and no matrix unit. A product
//! is taken from here only if its operands have the same bits, so no result depends on this file.

use std::collections::VecDeque;
use std::sync::Arc;

use itertools::Itertools;

use crate::ops::Dense;
use crate::tensor::Tensor;

/// Of the buffers that nothing else needs.
const MOST_BYTES: usize = 256 << 20;
const MOST_PRODUCTS: usize = 256;

struct Product {
    dense: Arc<Dense>,
    /// The operands, and the result.
    tensors: [Tensor; 3],
}

/// Oldest first. A backward pass asks for the newest first.
#[derive(Default)]
pub(crate) struct Remembered(VecDeque<Product>);

impl Remembered {
    pub(crate) fn keep(&mut self, dense: &Arc<Dense>, operands: &[Tensor], result: &Tensor) {
        let tensors = [&operands[0], &operands[1], result].map(Tensor::clone);
        self.0.push_back(Product { dense: dense.clone(), tensors });
        while self.0.len() > MOST_PRODUCTS || self.own_bytes() > MOST_BYTES {
            self.0.pop_front();
        }
    }

    pub(crate) fn take(&mut self, dense: &Dense, operands: &[Tensor]) -> Option<Tensor> {
        let is_same = |product: &Product| {
            let pairs = || product.tensors.iter().zip(operands);
            let first = |x: &Tensor| (x.lanes, x.bits_at(x.layout.offset));
            // Many products share one operand, so a glance at both comes before a pass over either.
            *product.dense == *dense
                && pairs().all(|(a, b)| a.dims() == b.dims() && first(a) == first(b))
                && pairs().all(|(a, b)| a.same_bits(b).is_ok_and(|same| same))
        };
        let [.., result] = self.0.remove(self.0.iter().rposition(is_same)?)?.tensors;
        Some(result)
    }

    /// Lets `target` be written in place.
    pub(super) fn forget(&mut self, target: &Tensor) {
        self.0.retain(|product| !product.tensors.iter().any(|it| it.shares_buffer(target)));
    }

    fn own_bytes(&self) -> usize {
        let tensors = self.0.iter().flat_map(|product| &product.tensors);
        let buffers = tensors.sorted_unstable_by_key(|it| it.storage::<u8>().as_ptr());
        let buffers = buffers.dedup_by_with_count(|a, b| a.shares_buffer(b));
        let own = buffers.filter(|(views, tensor)| *views == tensor.view_count());
        own.map(|(_, tensor)| tensor.storage::<u8>().len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use tpusim_ir::{DType, Dot, TensorType};

    use super::*;
    use crate::matmul::Encoding;

    fn dense(encoding: Encoding) -> Arc<Dense> {
        let (ty, dim) = (TensorType::new(DType::F32, &[2, 2]), |dim: usize| [dim][..].into());
        let numbers = Dot { lhs_contracting: dim(1), rhs_contracting: dim(0), ..Dot::default() };
        Arc::new(Dense::of_types([&ty; 2], &numbers, [encoding; 2]))
    }

    fn matrix(elements: [f32; 4]) -> Tensor {
        Tensor::from_elements(DType::F32, &[2, 2], &elements).unwrap()
    }

    #[test]
    fn only_the_same_product_of_the_same_bits_is_taken() {
        let (mut remembered, exact) = (Remembered::default(), dense(Encoding::Word));
        let (a, b) = (matrix([1.0, 2.0, 3.0, 0.0]), matrix([5.0, 6.0, 7.0, 8.0]));
        let result = matrix([19.0, 22.0, 15.0, 18.0]);
        remembered.keep(&exact, &[a.clone(), b.clone()], &result);
        let turned = |x: Tensor| x.view(|layout| layout.pick([1, 0]));
        for other in [matrix([1.0, 2.0, 3.0, -0.0]), turned(a.clone()), a.clone().with_lanes(1)] {
            assert!(remembered.take(&exact, &[other, b.clone()]).is_none());
        }
        assert!(remembered.take(&dense(Encoding::RoundedF32), &[a, b.clone()]).is_none());
        let equal = [turned(matrix([1.0, 3.0, 2.0, 0.0])), b.copy().unwrap()];
        assert!(remembered.take(&exact, &equal).unwrap().shares_buffer(&result));
        assert!(result.is_unique());
    }

    #[test]
    fn only_buffers_that_nothing_else_needs_count_against_the_limit() {
        let (mut remembered, dense) = (Remembered::default(), dense(Encoding::Word));
        let large = || Tensor::new(DType::U8, &[MOST_BYTES / 5 * 2]).unwrap();
        let operands = [large(), large()];
        (0..5).for_each(|_| remembered.keep(&dense, &operands, &large()));
        assert_eq!(remembered.0.len(), 3);
        remembered.forget(&operands[1]);
        assert!(operands[1].is_unique());
    }
}
