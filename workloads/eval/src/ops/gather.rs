//! `gather`. A window that does not fit is moved inside the operand.

use tpusim_ir::{Dims, Gather, TensorType, other_dimensions};

use super::Lowering;
use super::addressing::Addressing;
use super::take::take_windows;
use crate::error::Result;
use crate::plan::{Slot, inverse};

impl Lowering<'_> {
    pub(super) fn gather(
        &mut self,
        x: Slot,
        indices: Slot,
        numbers: &Gather,
        ty: TensorType,
    ) -> Result<Slot> {
        if self.graph[x].element_count() == 0 {
            return Ok(self.graph.splat(ty, 0));
        }
        let (indices, batched) = self.index_vectors(
            indices,
            numbers.index_vector_dim,
            &numbers.start_indices_batching_dims,
            &numbers.operand_batching_dims,
        )?;
        let window = numbers.slice_sizes.iter().map(|&size| size.max(1)).collect();
        let mut addressing = Addressing::new(
            &self.graph[x],
            numbers.start_index_map.clone(),
            batched,
            window,
            true,
        )?;
        if let Some(starts) = self.single_start(indices, &addressing) {
            let window =
                self.dynamic_slice(&[&[x], &starts[..]].concat(), ty.with_dims(&addressing.window));
            return Ok(self.graph.reshape(window, &ty.dims));
        }
        let (indices, leading) = self.batch_leading_windows(indices, numbers, &mut addressing);
        let mut order = other_dimensions(ty.rank(), &numbers.offset_dims[leading..], &[]);
        order.extend_from_slice(&numbers.offset_dims[leading..]);
        let dims: Dims = order.iter().map(|&dim| ty.dims[dim]).collect();
        let gathered = self.graph.batched(
            &[x, indices],
            &[ty.with_dims(&dims)],
            Vec::new(),
            move |call, lanes| {
                let (x, indices) = (&call.operands[0], call.operands[1].clone().into_row_major()?);
                let starts = addressing.starts(&x.layout, &indices, lanes);
                Ok(vec![take_windows(
                    x,
                    &[&x.dims()[..lanes], &dims].concat(),
                    addressing.window_axes(&x.layout, lanes),
                    &|first, offsets| starts.fill(first, offsets),
                )?])
            },
        );
        Ok(self.graph.transpose(gathered[0], &inverse(&order)))
    }

    /// Treats the window's dimensions that lead the result as batches, so that `x[:, i]` reads and
    /// writes row by row. Returns the indices for that, and the number of such dimensions.
    fn batch_leading_windows(
        &mut self,
        indices: Slot,
        numbers: &Gather,
        addressing: &mut Addressing,
    ) -> (Slot, usize) {
        let windowed = other_dimensions(
            addressing.window.len(),
            &numbers.collapsed_slice_dims,
            &numbers.operand_batching_dims,
        );
        let leads = |&index: &usize| {
            numbers.offset_dims[index] == index && !addressing.indexed.contains(&windowed[index])
        };
        let leading = &windowed[..(0..windowed.len()).take_while(leads).count()];
        let own = &self.graph[indices].dims;
        let dims: Dims = leading
            .iter()
            .map(|&dim| std::mem::replace(&mut addressing.window[dim], 1))
            .chain(own.iter().copied())
            .collect();
        addressing.batched.splice(..0, leading.iter().copied().map(Some));
        (
            self.graph.broadcast(indices, &dims, &(leading.len()..dims.len()).collect::<Dims>()),
            leading.len(),
        )
    }
}
