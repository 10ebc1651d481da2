//! Runs a plan. A slot holds a tensor, or nothing if the value is unknown.

mod call;
mod control;
mod host;
mod observed;
mod remembered;
mod tight;

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use self::call::Call;
pub use self::host::{Host, NoHost};
pub use self::observed::{Branches, Observed, Trips};
use self::remembered::Remembered;
use crate::error::{Error, ErrorKind, Result};
use crate::fused;
use crate::options::Options;
use crate::plan::{Block, Op, Plan, Slot, Step, Use};
use crate::tensor::{Layout, Tensor, common_lanes};

type Value = Option<Tensor>;

pub(crate) struct Machine<'a> {
    plan: &'a Plan,
    host: &'a mut dyn Host,
    interrupt: &'a AtomicBool,
    slots: Vec<Value>,
    /// Where control flow has diverged, a `pred` that says which lanes are still on this path.
    active: Option<Tensor>,
    /// Whether a region is being applied, so that lanes are elements and not devices.
    in_region: bool,
    /// Whether a path is being tried that an unknown condition may not take. It reaches no host.
    speculating: bool,
    observed: Observed,
    remembered: Remembered,
}

impl<'a> Machine<'a> {
    pub(crate) fn new(plan: &'a Plan, host: &'a mut dyn Host, interrupt: &'a AtomicBool) -> Self {
        let slots = std::iter::repeat_with(|| None).take(plan.types.len()).collect();
        Self {
            plan,
            host,
            interrupt,
            slots,
            active: None,
            in_region: false,
            speculating: false,
            observed: Observed::default(),
            remembered: Remembered::default(),
        }
    }

    pub(crate) fn main(mut self, arguments: Vec<Value>) -> Result<(Vec<Value>, Observed)> {
        let main = &self.plan.main;
        self.write(&main.parameters, arguments);
        let mut results = Vec::with_capacity(main.results.len());
        self.block(main, &mut Scratch::default(), &mut results)?;
        Ok((results, self.observed))
    }

    /// Runs a block whose parameters are set, and appends its results.
    fn block(
        &mut self,
        block: &Block,
        scratch: &mut Scratch,
        results: &mut Vec<Value>,
    ) -> Result<()> {
        self.check_interrupt()?;
        self.clear(&block.unused);
        for step in &block.steps {
            self.step(step, scratch).map_err(|error| step.locate(error, &self.plan.module))?;
            self.clear(&step.dead);
        }
        results.extend(block.results.iter().map(|&result| self.read(result)));
        Ok(())
    }

    fn step(&mut self, step: &Step, scratch: &mut Scratch) -> Result<()> {
        let ty = || &self.plan.types[step.outputs[0].index()];
        let value = match &step.op {
            Op::Constant(tensor) => Some(tensor.as_ref().clone()),
            Op::Splat(bits) => Some(Tensor::splat(ty().dtype, &ty().dims, *bits)?),
            Op::Iota(dim) => Some(
                fused::iota(ty().dtype, ty().dims[*dim])?
                    .view(|layout| broadcast(layout, 0, &ty().dims, &[*dim])),
            ),
            Op::Unknown => None,
            Op::Broadcast(dimensions) => {
                let dims = &ty().dims;
                self.view(step, |layout, lanes| broadcast(layout, lanes, dims, dimensions))
            }
            Op::View(change) => self.view(step, change),
            Op::Reshape => {
                let dims = &ty().dims;
                self.read(step.inputs[0]).map(|x| x.reshape(dims)).transpose()?
            }
            Op::Fused(_) | Op::Kernel { .. } => return self.compute(step, scratch),
            Op::While => return self.repeat(step, scratch),
            Op::Case => return self.branch(step, scratch),
            Op::Send(_) | Op::Recv(_) if self.speculating => {
                self.clear(&step.outputs);
                return Ok(());
            }
            Op::Send(transfer) => return self.send(step, *transfer),
            Op::Recv(transfer) => return self.receive(step, *transfer),
            Op::Element(_) | Op::Reduce(_) => unreachable!("fusion leaves none of these"),
        };
        self.slots[step.outputs[0].index()] = value;
        Ok(())
    }

    #[inline]
    fn view(&mut self, step: &Step, change: impl FnOnce(&mut Layout, usize)) -> Value {
        let mut x = self.read(step.inputs[0])?;
        change(&mut x.layout, x.lanes);
        Some(x)
    }

    fn compute(&mut self, step: &Step, Scratch { operands, results }: &mut Scratch) -> Result<()> {
        self.check_interrupt()?;
        operands.extend(step.inputs.iter().filter_map(|&input| self.read(input)));
        let known = operands.len() == step.inputs.len()
            && (step.blocks.is_empty()
                || step.captures().all(|slot| self.slots[slot.index()].is_some()));
        if !known || self.is_too_large(step, operands) {
            operands.clear();
            self.clear(&step.outputs);
            return Ok(());
        }
        match &step.op {
            Op::Kernel { run, .. } => {
                if step.op.updates_in_place() {
                    self.detach_views(operands)?;
                }
                run(&mut Call { operands, results, machine: self, step })?;
            }
            Op::Fused(fusion) => fusion.run(operands, results)?,
            _ => unreachable!("other steps compute nothing"),
        }
        operands.clear();
        for (output, result) in step.outputs.iter().zip(results.drain(..)) {
            debug_assert_eq!(
                (result.dtype, result.shape()),
                (self.plan.types[output.index()].dtype, &self.plan.types[output.index()].dims[..])
            );
            self.slots[output.index()] = Some(result);
        }
        Ok(())
    }

    /// With `--shapes-only`, whether small arrays on many devices add up to a large one.
    fn is_too_large(&self, step: &Step, operands: &[Tensor]) -> bool {
        let lanes = || common_lanes(operands).iter().product::<usize>();
        let elements = || {
            step.inputs
                .iter()
                .map(|input| &input.slot)
                .chain(&step.outputs)
                .map(|slot| self.plan.types[slot.index()].element_count())
                .max()
        };
        self.plan.options.shapes_only
            && !self.in_region
            && lanes() * elements().unwrap_or(0) > 16 * Options::SMALL_ELEMENTS
    }

    /// Gives small views of the first operand buffers of their own. Otherwise a loop that reads one
    /// row and writes another would copy the whole array each time round.
    fn detach_views(&mut self, operands: &mut [Tensor]) -> Result<()> {
        let Some((target, others)) = operands.split_first_mut() else { return Ok(()) };
        self.remembered.forget(target);
        // Below this size, the copy costs less than the search.
        if target.is_unique() || target.storage::<u8>().len() < 16 * self.slots.len() {
            return Ok(());
        }
        for view in self.slots.iter_mut().flatten().chain(others) {
            if view.shares_buffer(target) && view.is_small_part() {
                *view = view.copy()?;
            }
        }
        Ok(())
    }

    #[inline]
    fn read(&mut self, Use { slot, last }: Use) -> Value {
        let value = &mut self.slots[slot.index()];
        if last { value.take() } else { value.clone() }
    }

    fn write(&mut self, slots: &[Slot], values: impl IntoIterator<Item = Value>) {
        slots.iter().zip(values).for_each(|(slot, value)| self.slots[slot.index()] = value);
    }

    #[inline]
    fn clear(&mut self, slots: &[Slot]) {
        slots.iter().for_each(|slot| self.slots[slot.index()] = None);
    }

    fn check_interrupt(&self) -> Result<()> {
        check_interrupt(self.interrupt)
    }
}

pub(crate) fn check_interrupt(interrupt: &AtomicBool) -> Result<()> {
    if interrupt.load(Ordering::Relaxed) {
        Err(Error::new(ErrorKind::Cancelled, "the program was interrupted"))
    } else {
        Ok(())
    }
}

/// Lists that every step reuses.
#[derive(Default)]
struct Scratch {
    operands: Vec<Tensor>,
    results: Vec<Tensor>,
}

fn broadcast(layout: &mut Layout, lanes: usize, dims: &[usize], dimensions: &[usize]) {
    let own = layout.clone();
    layout.dims.truncate(lanes);
    layout.strides.truncate(lanes);
    dims.iter().for_each(|&size| layout.dims.push(size));
    layout.strides.resize(lanes + dims.len(), 0);
    for (source, &dim) in (lanes..).zip(dimensions).filter(|(source, _)| own.dims[*source] != 1) {
        layout.strides[lanes + dim] = own.strides[source];
    }
}
