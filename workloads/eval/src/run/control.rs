//! Loops and branches, and the record of what they did.
//!
//! Where devices disagree about a condition, all of them run each path that any takes, and each
//! keeps the values of its own. Only the active ones reach the host or count in a collective.

use std::collections::BTreeMap;

use tpusim_ir::{BinaryOp, Comparison, DType, OpId};

use super::{Machine, Scratch, Value};
use crate::error::Result;
use crate::fused::{Element, apply};
use crate::plan::Step;
use crate::tensor::Tensor;

/// What a run's control flow did. An op that never ran is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Observed {
    pub loops: BTreeMap<OpId, Trips>,
    pub branches: BTreeMap<OpId, Branches>,
    /// The operands that steered a Pallas kernel when it first ran with all of them known.
    pub kernels: BTreeMap<OpId, Vec<Vec<i64>>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Trips {
    /// How often the loop was entered.
    pub runs: u64,
    /// Over all runs, on the device that took the most.
    pub iterations: u64,
    /// In some run the condition was unknown. The body then ran once more, and that is counted.
    pub unknown: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Branches {
    /// How often any device took each branch.
    pub taken: Vec<u64>,
    /// In some run the index was unknown. Every branch then ran, and none is counted.
    pub unknown: bool,
}

impl Observed {
    pub(super) fn add_trips(&mut self, op: Option<OpId>, trips: Trips) {
        if let Some(total) = op.map(|op| self.loops.entry(op).or_default()) {
            total.runs += trips.runs;
            total.iterations += trips.iterations;
            total.unknown |= trips.unknown;
        }
    }

    pub(super) fn add_branches(&mut self, op: Option<OpId>, taken: &[u64], unknown: bool) {
        if let Some(total) = op.map(|op| self.branches.entry(op).or_default()) {
            total.taken.resize(taken.len(), 0);
            total.taken.iter_mut().zip(taken).for_each(|(total, count)| *total += count);
            total.unknown |= unknown;
        }
    }
}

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
            _ => {
                let (outer, mut merged) = (self.active.clone(), None);
                let speculating = self.speculating;
                self.speculating |= index.is_none();
                let captured: Vec<_> =
                    step.dead.iter().map(|slot| self.slots[slot.index()].clone()).collect();
                for (number, block) in step.blocks.iter().enumerate() {
                    if let Some(index) = &index {
                        let equal =
                            Element::Compare { direction: Comparison::Eq, total_order: false };
                        match self.among_active(apply(
                            equal,
                            &[index, &Tensor::splat(DType::S32, &[], number as u128)?],
                            DType::Pred,
                        )?)? {
                            Lanes::None => continue,
                            Lanes::All => {}
                            Lanes::Some(lanes) => self.active = Some(*lanes),
                        }
                        taken[number] = 1;
                    }
                    self.write(&step.dead, captured.iter().cloned());
                    let mut results = Vec::new();
                    self.block(block, scratch, &mut results)?;
                    merged = Some(if let Some(earlier) = merged {
                        self.merge(results, earlier)?
                    } else {
                        results
                    });
                    self.active.clone_from(&outer);
                }
                self.speculating = speculating;
                values = merged
                    .filter(|_| index.is_some())
                    .unwrap_or_else(|| vec![None; step.outputs.len()]);
            }
        }
        self.write(&step.outputs, values);
        self.observed.add_branches(step.source, &taken, index.is_none());
        Ok(())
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
