//! What a kernel sees of the running program.

use super::{Machine, Remembered, Scratch};
use crate::error::{Error, Result};
use crate::plan::Step;
use crate::tensor::{Tensor, common_lanes};

pub(crate) struct Call<'a, 'plan> {
    pub(crate) operands: &'a mut Vec<Tensor>,
    pub(crate) results: &'a mut Vec<Tensor>,
    pub(super) machine: &'a mut Machine<'plan>,
    pub(super) step: &'a Step,
}

impl<'plan> Call<'_, 'plan> {
    /// The devices, as lanes.
    pub(crate) fn grid(&self) -> &'plan [usize] {
        &self.machine.plan.grid
    }

    pub(crate) fn interrupt(&self) -> &'plan std::sync::atomic::AtomicBool {
        self.machine.interrupt
    }

    /// Notes the first device's operands as those that steer the step's Pallas kernel.
    pub(crate) fn observe_steering(&mut self) {
        let values = || self.operands.iter().map(|it| it.lane(&[], 0).integers()).collect();
        if let Some(op) = self.step.source {
            self.machine.observed.kernels.entry(op).or_insert_with(values);
        }
    }

    /// The operands, and the products that this run has kept.
    pub(crate) fn with_remembered(&mut self) -> (&[Tensor], &mut Remembered) {
        (self.operands, &mut self.machine.remembered)
    }

    /// Removes the first operand, so that it can be changed.
    pub(crate) fn take_first(&mut self) -> Tensor {
        self.operands.remove(0)
    }

    /// Turns the operands' lanes into leading dimensions, and returns how many there are.
    pub(crate) fn spread_lanes(&mut self) -> usize {
        let lanes = common_lanes(self.operands.iter());
        if !lanes.is_empty() {
            *self.operands =
                self.operands.drain(..).map(|operand| operand.spread(&lanes)).collect();
        }
        lanes.len()
    }

    pub(crate) fn batched(
        &mut self,
        run: &dyn Fn(&mut Self, usize) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        let lanes = self.spread_lanes();
        let results = run(self, lanes)?;
        self.results.extend(results.into_iter().map(|result| result.with_lanes(lanes)));
        Ok(())
    }

    /// Applies one of the step's regions, a function of scalars, to all elements of `arguments`,
    /// which have one shape and no lanes.
    pub(crate) fn apply(
        &mut self,
        region: usize,
        arguments: impl IntoIterator<Item = Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (machine, block) = (&mut *self.machine, &self.step.blocks[region]);
        if block
            .captures
            .iter()
            .any(|slot| machine.slots[slot.index()].as_ref().is_some_and(|value| value.lanes > 0))
        {
            return Err(Error::unimplemented(
                "a region that combines scalars cannot use an outer value that differs among devices",
            ));
        }
        let mut arguments = arguments.into_iter().peekable();
        let dims = arguments.peek().map(|first| first.layout.dims.clone()).unwrap_or_default();
        machine.write(
            &block.parameters,
            arguments.map(|argument| Some(argument.with_lanes(dims.len()))),
        );
        let outside = (machine.active.take(), std::mem::replace(&mut machine.in_region, true));
        let mut results = Vec::new();
        machine.block(block, &mut Scratch::default(), &mut results)?;
        (machine.active, machine.in_region) = outside;
        let unknown = || {
            Error::unimplemented(
                "a region that combines scalars cannot compute with unknown values",
            )
        };
        results
            .into_iter()
            .map(|result| result.map(|result| result.spread(&dims)).ok_or_else(unknown))
            .collect()
    }

    /// Where control flow has diverged, whether each device is on this path.
    pub(crate) fn active_devices(&self) -> Option<Vec<bool>> {
        self.machine.active_devices()
    }
}
