//! A gather or scatter with one index is a dynamic slice or update. JAX writes `x[i]` and
//! `x.at[i].set(v)` that way, often in loops, where the simpler op is a view or runs from a tape.

use tpusim_ir::{BinaryOp, Comparison, DType, TensorType};

use super::Lowering;
use super::addressing::Addressing;
use crate::error::Result;
use crate::plan::Slot;

impl Lowering<'_> {
    /// A start for each of the operand's dimensions, if `indices` is one vector.
    pub(super) fn single_start(
        &mut self,
        indices: Slot,
        addressing: &Addressing,
    ) -> Option<Vec<Slot>> {
        let len = addressing.indexed.len();
        if len == 0 || self.graph[indices].element_count() != len {
            return None;
        }
        let vector = self.graph.reshape(indices, &[len]);
        let mut starts =
            vec![self.graph.splat(TensorType::scalar(DType::S32), 0); addressing.window.len()];
        for (entry, &dim) in addressing.indexed.iter().enumerate() {
            let start = self.slice(vector, &[entry], &[1], &[1]);
            starts[dim] = self.graph.reshape(start, &[]);
        }
        Some(starts)
    }

    /// Combines one window with `op`, or overwrites it, if it fits.
    pub(super) fn scatter_once(
        &mut self,
        [x, update]: [Slot; 2],
        starts: &[Slot],
        addressing: &Addressing,
        op: Option<BinaryOp>,
    ) -> Result<Slot> {
        let ty = self.graph[x].clone();
        let old = self.dynamic_slice(&[&[x], starts].concat(), ty.with_dims(&addressing.window));
        let (graph, mut fits) = (&mut self.graph, None);
        for &dim in &addressing.indexed {
            // As an unsigned number, a negative start is too high.
            let highest = graph.splat(
                TensorType::scalar(DType::U32),
                (ty.dims[dim] - addressing.window[dim]) as u128,
            );
            let start = graph.convert(starts[dim], DType::U32)?;
            let inside = graph.compare(Comparison::Le, start, highest)?;
            fits = Some(fits.map_or(Ok(inside), |fits| graph.binary(BinaryOp::And, fits, inside))?);
        }
        let update = graph.reshape(update, &addressing.window);
        let new = op.map_or(Ok(update), |op| graph.binary(op, old, update))?;
        let new = fits.map_or(Ok(new), |fits| graph.select(fits, new, old))?;
        Ok(self.dynamic_update_slice(&[&[x, new], starts].concat()))
    }
}
