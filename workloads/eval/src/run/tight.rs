//! Records a loop over small arrays onto a tape, and runs the rest of its iterations from there.

use rustc_hash::FxHashMap;

use super::{Machine, Trips, broadcast};
use crate::error::Result;
use crate::fused::{Array, Counter, Tape};
use crate::plan::{Block, Op, Role, Slot, Step};

/// Recording costs about as much as this many ordinary iterations.
pub(super) const WARM_UP: u64 = 8;

struct Recorder<'a, 'plan> {
    machine: &'a Machine<'plan>,
    tape: Tape,
    arrays: FxHashMap<Slot, Array>,
    /// The carried arrays that are too large for cells, and are updated where they are.
    stacks: Vec<Array>,
    /// For a loop, its runs and its iterations; for a branch, each of its arms.
    counters: Vec<(&'a Step, Vec<Counter>)>,
}

impl Machine<'_> {
    /// With the body's parameters set, runs the loop to its end and returns how many iterations that
    /// took, unless the loop does not suit a tape. Either way, the parameters hold the current values.
    pub(super) fn finish_on_tape(&mut self, step: &Step) -> Result<Option<u64>> {
        let parameters = &step.blocks[1].parameters;
        let plain =
            |slot: Slot| self.slots[slot.index()].as_ref().is_some_and(|value| value.lanes == 0);
        if !self.is_recordable(step)
            || !parameters.iter().copied().chain(step.captures()).all(plain)
        {
            return Ok(None);
        }
        let (mut tape, mut values) = (Tape::default(), Vec::new());
        for value in parameters.iter().filter_map(|slot| self.slots[slot.index()].take()) {
            values.push(tape.hold(if is_small(value.dims()) {
                value
            } else {
                value.into_writable()?
            }));
        }
        let stacks = values.iter().filter(|array| !is_small(&array.layout.dims)).cloned().collect();
        let mut recorder = Recorder {
            machine: self,
            tape,
            arrays: FxHashMap::default(),
            stacks,
            counters: Vec::new(),
        };
        let carried = recorder.repeat(step, &values);
        let (mut tape, mut iterations) = (recorder.tape, None);
        if let Some(carried) = carried {
            tape.run(self.interrupt);
            let counts = |(step, counters): (&Step, Vec<Counter>)| {
                (
                    step.source,
                    matches!(step.op, Op::While),
                    counters.iter().map(|&counter| tape.count(counter)).collect(),
                )
            };
            let mut counts: Vec<(_, _, Vec<u64>)> =
                recorder.counters.into_iter().map(counts).collect();
            self.check_interrupt()?;
            (values, iterations) = (carried, counts.pop().map(|outermost| outermost.2[1]));
            for (source, is_loop, counts) in
                counts.into_iter().filter(|(_, _, counts)| counts.iter().any(|&count| count > 0))
            {
                if is_loop {
                    self.observed.add_trips(
                        source,
                        Trips { runs: counts[0], iterations: counts[1], unknown: false },
                    );
                } else {
                    self.observed.add_branches(source, &counts, false);
                }
            }
        }
        self.write(parameters, values.iter().map(|array| tape.release(array)));
        Ok(iterations)
    }

    fn is_recordable(&self, step: &Step) -> bool {
        let small =
            || step.outputs.iter().all(|slot| is_small(&self.plan.types[slot.index()].dims));
        match &step.op {
            Op::While | Op::Case => step
                .blocks
                .iter()
                .flat_map(|block| &block.steps)
                .all(|step| self.is_recordable(step)),
            Op::Fused(_)
            | Op::Kernel {
                role: Role::Slice(_) | Role::Concatenate(_) | Role::Product(_), ..
            } => small(),
            Op::Reshape
            | Op::Broadcast(_)
            | Op::View(_)
            | Op::Kernel { role: Role::UpdateSlice(_), .. } => true,
            _ => false,
        }
    }
}

fn is_small(dims: &[usize]) -> bool {
    dims.iter().product::<usize>() <= Tape::MOST_ELEMENTS
}

impl<'a> Recorder<'a, '_> {
    /// Returns the carried arrays.
    fn repeat(&mut self, step: &'a Step, initial: &[Array]) -> Option<Vec<Array>> {
        let (condition, body) = (&step.blocks[0], &step.blocks[1]);
        let carried =
            initial.iter().map(|array| self.writable(array)).collect::<Option<Vec<_>>>()?;
        self.arrays.extend(body.parameters.iter().copied().zip(carried.iter().cloned()));
        let (runs, top) = (self.tape.counter(), self.tape.here());
        let flag = self.block(condition)?.pop()?;
        let (exit, iterations) = (self.tape.skip_unless(&flag, 1), self.tape.counter());
        let mut next = self.block(body)?;
        // A result that shows a carried cell is saved before any of those is overwritten.
        for result in next
            .iter_mut()
            .filter(|result| result.is_cell && carried.iter().any(|cell| cell.overlaps(result)))
        {
            *result = self.copied(result)?;
        }
        self.assign(&next, &carried)?;
        self.tape.go_back(top);
        self.tape.land(exit);
        self.counters.push((step, vec![runs, iterations]));
        Some(carried)
    }

    fn branch(&mut self, step: &'a Step, index: &Array) -> Option<Vec<Array>> {
        let (mut outputs, mut counters) = (Vec::new(), Vec::new());
        for (number, block) in (0..).zip(&step.blocks) {
            let skip = self.tape.skip_unless(index, number);
            counters.push(self.tape.counter());
            let results = self.block(block)?;
            if number == 0 {
                let place = |result: &Array| {
                    if is_small(&result.layout.dims) {
                        self.tape.cell(result.dtype, &result.layout.dims)
                    } else {
                        Some(result.clone())
                    }
                };
                outputs = results.iter().map(place).collect::<Option<_>>()?;
            }
            self.assign(&results, &outputs)?;
            self.tape.land(skip);
        }
        self.counters.push((step, counters));
        Some(outputs)
    }

    /// Cells are copied to; a large array must already be in its place.
    fn assign(&mut self, values: &[Array], places: &[Array]) -> Option<()> {
        values.iter().zip(places).try_for_each(|(value, place)| {
            if place.is_cell {
                self.tape.copy(value, place)
            } else {
                (value.overlaps(place) && value.layout == place.layout).then_some(())
            }
        })
    }

    fn block(&mut self, block: &'a Block) -> Option<Vec<Array>> {
        for step in &block.steps {
            let operands = step
                .inputs
                .iter()
                .map(|input| self.array(input.slot))
                .collect::<Option<Vec<_>>>()?;
            // What may write a stack must be its last reader.
            let written = if matches!(step.op, Op::While) {
                operands.len()
            } else {
                step.op.updates_in_place().into()
            };
            if step.inputs[..written]
                .iter()
                .zip(&operands)
                .any(|(input, operand)| !input.last && self.is_stack(operand))
            {
                return None;
            }
            let results = match &step.op {
                Op::Fused(fusion) => self.tape.fusion(fusion, &operands)?,
                Op::While => self.repeat(step, &operands)?,
                Op::Case => self.branch(step, &operands[0])?,
                _ => vec![self.step(step, &operands)?],
            };
            // Two names for one stack could not be updated apart.
            let shared = |(index, result): (usize, &Array)| {
                self.is_stack(result) && results[..index].iter().any(|other| other.overlaps(result))
            };
            let kept = |slot: Slot| {
                !step.dead.contains(&slot)
                    && self.arrays.get(&slot).is_some_and(|array| {
                        self.is_stack(array) && results.iter().any(|result| result.overlaps(array))
                    })
            };
            if results.iter().enumerate().any(shared) || step.captures().any(kept) {
                return None;
            }
            self.arrays.extend(step.outputs.iter().copied().zip(results));
        }
        block.results.iter().map(|result| self.array(result.slot)).collect()
    }

    fn step(&mut self, step: &Step, operands: &[Array]) -> Option<Array> {
        let (ty, mut x) = (&self.machine.plan.types[step.outputs[0].index()], operands[0].clone());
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
                x = self.writable(&x)?;
                self.tape.window(
                    &x,
                    &operands[1],
                    &moving.iter().copied().zip(&operands[2..]).collect::<Vec<_>>(),
                    true,
                )?;
                return Some(x);
            }
            &Op::Kernel { role: Role::Concatenate(dim), .. } => {
                let (whole, mut start) = (self.tape.cell(ty.dtype, &ty.dims)?, 0);
                for part in operands {
                    let mut window = whole.clone();
                    window.layout.slice(dim, start, part.layout.dims[dim], 1);
                    self.tape.copy(part, &window)?;
                    start += part.layout.dims[dim];
                }
                return Some(whole);
            }
            Op::Kernel { role: Role::Product(dense), .. } => {
                let result = self.tape.cell(ty.dtype, &ty.dims)?;
                let operands = [0, 1]
                    .map(|side| (operands[side].first().cast_const(), &operands[side].layout));
                self.tape.product(dense.product(operands, result.first(), &result.layout));
                return Some(result);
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
        if self.is_stack(&x) { self.copied(&x) } else { Some(x) }
    }

    fn is_stack(&self, array: &Array) -> bool {
        self.stacks.iter().any(|stack| stack.overlaps(array))
    }

    fn writable(&mut self, array: &Array) -> Option<Array> {
        if self.is_stack(array) { Some(array.clone()) } else { self.copied(array) }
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
