//! Loops and branches.
//!
//! Where devices disagree about a condition, all of them run each path that any takes, and each
//! keeps the values of its own. Only the active ones reach the host or count in a collective.

use tpusim_ir::{BinaryOp, Comparison, DType};

use super::{Machine, Scratch, Trips, Value};
use crate::error::Result;
use crate::fused::{Element, apply};
use crate::plan::Step;
use crate::tensor::Tensor;

/// Which of the active lanes a condition holds for.
enum Lanes {
    None,
    All,
    Some(Box<Tensor>),
}

impl Machine<'_> {
    pub(super) fn repeat(&mut self, step: &Step, scratch: &mut Scratch) -> Result<()> {
        let (condition, body) = (&step.blocks[0], &step.blocks[1]);
        let mut values: Vec<Value> = step.inputs.iter().map(|&input| self.read(input)).collect();
        let (outer, mut trips) = (self.active.clone(), Trips { runs: 1, ..Trips::default() });
        let speculating = self.speculating;
        while !trips.unknown {
            self.write(&body.parameters, values.drain(..));
            if trips.iterations == super::tight::WARM_UP
                && self.active.is_none()
                && let Some(rest) = self.finish_on_tape(step)?
            {
                trips.iterations += rest;
                break;
            }
            self.block(condition, scratch, &mut values)?;
            let holds = values.pop().flatten();
            trips.unknown = holds.is_none();
            self.speculating |= trips.unknown;
            match holds.map_or(Ok(Lanes::All), |holds| self.among_active(holds))? {
                Lanes::None => break,
                Lanes::All if self.active.is_none() => self.block(body, scratch, &mut values)?,
                lanes => {
                    if let Lanes::Some(lanes) = lanes {
                        self.active = Some(*lanes);
                    }
                    let before: Vec<_> = body
                        .parameters
                        .iter()
                        .map(|slot| self.slots[slot.index()].clone())
                        .collect();
                    self.block(body, scratch, &mut values)?;
                    values = self.merge(values, before)?;
                }
            }
            trips.iterations += 1;
        }
        (self.active, self.speculating) = (outer, speculating);
        for (parameter, output) in body.parameters.iter().zip(&step.outputs) {
            self.slots[output.index()] =
                self.slots[parameter.index()].take().filter(|_| !trips.unknown);
        }
        self.observed.add_trips(step.source, trips);
        Ok(())
    }

    /// The step's operand is an `s32` that is in range.
    pub(super) fn branch(&mut self, step: &Step, scratch: &mut Scratch) -> Result<()> {
        let index = self.read(step.inputs[0]);
        let mut taken = smallvec::SmallVec::<[u64; 4]>::from_elem(0, step.blocks.len());
        let mut values = Vec::with_capacity(step.outputs.len());
        match &index {
            Some(index) if index.lanes == 0 => {
                let number = index.integer_at(index.layout.offset) as usize;
                taken[number] = 1;
                self.block(&step.blocks[number], scratch, &mut values)?;
            }
            _ => values = self.every_arm(step, index.as_ref(), &mut taken, scratch)?,
        }
        self.write(&step.outputs, values);
        self.observed.add_branches(step.source, &taken, index.is_none());
        Ok(())
    }

    /// Runs each arm that some lane takes. With an unknown index that is all, and results are unknown.
    fn every_arm(
        &mut self,
        step: &Step,
        index: Option<&Tensor>,
        taken: &mut [u64],
        scratch: &mut Scratch,
    ) -> Result<Vec<Value>> {
        const EQUAL: Element = Element::Compare { direction: Comparison::Eq, total_order: false };
        let (outer, speculating, mut merged) = (self.active.clone(), self.speculating, None);
        self.speculating |= index.is_none();
        // An arm may use up the values that die in this step, and the next needs them again.
        let captured: Vec<_> =
            step.dead.iter().map(|slot| self.slots[slot.index()].clone()).collect();
        for (number, block) in step.blocks.iter().enumerate() {
            if let Some(index) = index {
                let own = Tensor::splat(DType::S32, &[], number as u128)?;
                match self.among_active(apply(EQUAL, &[index, &own], DType::Pred)?)? {
                    Lanes::None => continue,
                    Lanes::All => {}
                    Lanes::Some(lanes) => self.active = Some(*lanes),
                }
                taken[number] = 1;
            }
            self.write(&step.dead, captured.iter().cloned());
            let mut results = Vec::new();
            self.block(block, scratch, &mut results)?;
            merged = Some(match merged {
                Some(earlier) => self.merge(results, earlier)?,
                None => results,
            });
            self.active.clone_from(&outer);
        }
        self.speculating = speculating;
        Ok(merged.filter(|_| index.is_some()).unwrap_or_else(|| vec![None; step.outputs.len()]))
    }

    fn among_active(&self, holds: Tensor) -> Result<Lanes> {
        if holds.lanes == 0 {
            return Ok(if holds.integer_at(holds.layout.offset) != 0 {
                Lanes::All
            } else {
                Lanes::None
            });
        }
        let lanes = match &self.active {
            Some(active) => apply(Element::Binary(BinaryOp::And), &[active, &holds], DType::Pred)?,
            None => holds,
        };
        let flags = lanes.integers();
        Ok(match flags.iter().filter(|&&flag| flag != 0).count() {
            0 => Lanes::None,
            count if count == flags.len() => Lanes::All,
            _ => Lanes::Some(Box::new(lanes)),
        })
    }

    /// `new` in the active lanes, and `old` in the others.
    fn merge(&self, new: Vec<Value>, old: Vec<Value>) -> Result<Vec<Value>> {
        let Some(active) = &self.active else { return Ok(new) };
        let select = |(new, old): (Tensor, Tensor)| {
            if new.layout.element_count() == 0 {
                Ok(new)
            } else {
                apply(Element::Select, &[active, &new, &old], new.dtype)
            }
        };
        new.into_iter().zip(old).map(|(new, old)| new.zip(old).map(select).transpose()).collect()
    }

    pub(super) fn active_devices(&self) -> Option<Vec<bool>> {
        let (active, grid) = (self.active.as_ref()?, &self.plan.grid);
        Some(
            (0..grid.iter().product())
                .map(|device| active.integer_at(active.lane_offset(grid, device)) != 0)
                .collect(),
        )
    }
}
