//! Records a loop over small arrays onto a tape, and runs the rest of its iterations from there.

use rustc_hash::FxHashMap;

use super::{Machine, broadcast};
use crate::error::Result;
use crate::fused::{Array, Tape};
use crate::plan::{Block, Op, Role, Slot, Step};

/// Recording costs about as much as this many ordinary iterations.
pub(super) const WARM_UP: u64 = 8;

struct Recorder<'a, 'plan> {
    machine: &'a Machine<'plan>,
    tape: Tape,
    arrays: FxHashMap<Slot, Array>,
    /// The carried arrays that are too large for cells, and are updated where they are.
    stacks: Vec<Array>,
}

/// Where the parts of a loop are on its tape, which starts by filling the carried cells.
struct Marks {
    condition: usize,
    body: usize,
    flag: Array,
}

impl Machine<'_> {
    /// With the body's parameters set, runs the loop to its end and returns how many iterations that
    /// took, unless the loop does not suit a tape. Either way, the parameters hold the current values.
    pub(super) fn finish_on_tape(
        &mut self,
        condition: &Block,
        body: &Block,
    ) -> Result<Option<u64>> {
        let recordable = |step: &Step| {
            matches!(
                step.op,
                Op::Fused(_)
                    | Op::Reshape
                    | Op::Broadcast(_)
                    | Op::View(_)
                    | Op::Kernel { role: Role::Slice(_) | Role::UpdateSlice(_), .. }
            )
        };
        let plain =
            |slot: &Slot| self.slots[slot.index()].as_ref().is_some_and(|value| value.lanes == 0);
        if !condition.steps.iter().chain(&body.steps).all(recordable)
            || !body.parameters.iter().chain(&body.captures).chain(&condition.captures).all(plain)
        {
            return Ok(None);
        }
        let (mut tape, mut initial) = (Tape::default(), Vec::new());
        for slot in &body.parameters {
            let Some(value) = self.slots[slot.index()].take() else { continue };
            initial.push(tape.hold(if is_small(value.dims()) {
                value
            } else {
                value.into_writable()?
            }));
        }
        let mut recorder =
            Recorder { machine: self, tape, arrays: FxHashMap::default(), stacks: Vec::new() };
        let recorded = recorder.record(condition, body, &initial);
        let (mut tape, mut iterations) = (recorder.tape, None);
        if let Some((Marks { condition, body, flag }, carried)) = recorded {
            tape.run(0..body);
            let mut count = 0;
            while tape.holds(&flag) {
                self.check_interrupt()?;
                tape.run(body..tape.len());
                tape.run(condition..body);
                count += 1;
            }
            (initial, iterations) = (carried, Some(count));
        }
        self.write(&body.parameters, initial.iter().map(|array| tape.release(array)));
        Ok(iterations)
    }
}

fn is_small(dims: &[usize]) -> bool {
    dims.iter().product::<usize>() <= Tape::MOST_ELEMENTS
}

impl Recorder<'_, '_> {
    /// Also returns the carried arrays.
    fn record(
        &mut self,
        condition: &Block,
        body: &Block,
        initial: &[Array],
    ) -> Option<(Marks, Vec<Array>)> {
        let mut carried = Vec::new();
        for (&slot, array) in body.parameters.iter().zip(initial) {
            let own =
                if is_small(&array.layout.dims) { self.copied(array)? } else { array.clone() };
            self.stacks.extend((!own.is_cell).then(|| own.clone()));
            self.arrays.insert(slot, own.clone());
            carried.push(own);
        }
        let start = self.tape.len();
        let flag = self.block(condition)?.pop()?;
        let marks = Marks { condition: start, body: self.tape.len(), flag };
        let mut next = self.block(body)?;
        // A result that shows a carried cell is saved before any of those is overwritten.
        for result in next
            .iter_mut()
            .filter(|result| result.is_cell && carried.iter().any(|cell| cell.overlaps(result)))
        {
            *result = self.copied(result)?;
        }
        for (result, own) in next.iter().zip(&carried) {
            if own.is_cell {
                self.tape.copy(result, own)?
            } else {
                (result.overlaps(own) && result.layout == own.layout).then_some(())?
            }
        }
        Some((marks, carried))
    }

    fn block(&mut self, block: &Block) -> Option<Vec<Array>> {
        for step in &block.steps {
            let operands = step
                .inputs
                .iter()
                .map(|input| self.array(input.slot))
                .collect::<Option<Vec<_>>>()?;
            let results = match &step.op {
                Op::Fused(fusion) => self.tape.fusion(fusion, &operands)?,
                _ => vec![self.step(step, operands)?],
            };
            self.arrays.extend(step.outputs.iter().copied().zip(results));
        }
        block.results.iter().map(|result| self.array(result.slot)).collect()
    }

    fn step(&mut self, step: &Step, operands: Vec<Array>) -> Option<Array> {
        let (ty, mut x) = (&self.machine.plan.types[step.outputs[0].index()], operands[0].clone());
        let on_stack = self.stacks.iter().any(|stack| stack.overlaps(&x));
        match &step.op {
            Op::Kernel { role: Role::Slice(moving), .. } => {
                let part = self.tape.cell(ty.dtype, &ty.dims)?;
                self.tape.window(
                    &x,
                    &part,
                    &moving.iter().copied().zip(&operands[1..]).collect::<Vec<_>>(),
                    false,
                )?;
                return Some(part);
            }
            Op::Kernel { role: Role::UpdateSlice(moving), .. } => {
                x = if on_stack && step.inputs[0].last { x } else { self.copied(&x)? };
                self.tape.window(
                    &x,
                    &operands[1],
                    &moving.iter().copied().zip(&operands[2..]).collect::<Vec<_>>(),
                    true,
                )?;
                return Some(x);
            }
            Op::Reshape if x.layout.reshape(0, &ty.dims) => {}
            Op::Reshape => {
                x = self.copied(&x)?;
                x.layout.reshape(0, &ty.dims);
            }
            Op::Broadcast(dimensions) => broadcast(&mut x.layout, 0, &ty.dims, dimensions),
            Op::View(change) => change(&mut x.layout, 0),
            _ => return None,
        }
        // A view of a stack would change with it.
        if on_stack { self.copied(&x) } else { Some(x) }
    }

    fn array(&mut self, slot: Slot) -> Option<Array> {
        if !self.arrays.contains_key(&slot) {
            self.arrays.insert(slot, self.tape.hold(self.machine.slots[slot.index()].clone()?));
        }
        self.arrays.get(&slot).cloned()
    }

    fn copied(&mut self, array: &Array) -> Option<Array> {
        let cell = self.tape.cell(array.dtype, &array.layout.dims)?;
        self.tape.copy(array, &cell).map(|()| cell)
    }
}
