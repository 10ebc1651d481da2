//! What a tape is made of, and the loop that plays it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::{Array, Counter, Tape};
use crate::cpu::copy::copy_block;
use crate::cpu::walk::Axis;
use crate::fused::Monoid;
use crate::fused::machine::{Instruction, Port, Shortcut};
use crate::matmul::Job;

/// An `s32` that moves a window by `stride` bytes a step, up to `highest` steps.
#[derive(Clone)]
pub(super) struct Shift {
    pub(super) index: *const i32,
    pub(super) highest: i32,
    pub(super) stride: isize,
}

/// This enum has three variants, and a scalar op is found bit by bit: that keeps jump
/// tables, which cost more than the arithmetic, out of the loop.
#[repr(u8)]
pub(super) enum Action {
    /// With the addresses of two operands and the result.
    Scalar(Shortcut, [*mut u32; 3]),
    Control(Control),
    Block(Box<Work>),
}

pub(super) enum Control {
    /// Goes on at `to` unless a `pred` or an `s32` has this value.
    SkipUnless {
        choice: *const u8,
        is_pred: bool,
        value: i32,
        to: usize,
    },
    GoBack(usize),
    Count(Counter),
}

pub(super) enum Work {
    Compute(Instruction, usize),
    Move(Move),
    Reduce(Box<(Monoid, Array, Array, [usize; 2])>),
    Multiply(Box<Job>),
}

pub(super) struct Move {
    pub(super) size: usize,
    pub(super) ends: [*mut u8; 2],
    pub(super) axes: [Axis<2>; 2],
    pub(super) shifts: SmallVec<[Shift; 1]>,
    /// Which end the shifts move.
    pub(super) shifted: usize,
}

impl Tape {
    /// Runs to the end, or until `interrupt` is set.
    pub(crate) fn run(&mut self, interrupt: &AtomicBool) {
        let mut next = 0;
        while let Some(action) = self.actions.get(next) {
            next += 1;
            // SAFETY: the tape holds all memory. Ports are cells or chunks, windows are clamped to
            // their arrays, and only cells and tensors without other views are written.
            unsafe {
                match action {
                    &Action::Scalar(op, [a, b, result]) => {
                        result.write(op.apply(a.read(), b.read()))
                    }
                    Action::Block(work) => work.run(self.ports.as_ptr()),
                    &Action::Control(Control::SkipUnless { choice, is_pred, value, to }) => {
                        let found = if is_pred {
                            (choice.read() != 0).into()
                        } else {
                            choice.cast::<i32>().read()
                        };
                        if found != value {
                            // Keeps this a branch, which is predicted, and not a conditional move.
                            next = std::hint::black_box(to);
                        }
                    }
                    Action::Control(Control::GoBack(_)) if interrupt.load(Ordering::Relaxed) => {
                        return;
                    }
                    Action::Control(Control::GoBack(place)) => next = *place,
                    Action::Control(Control::Count(counter)) => self.counts[counter.0] += 1,
                }
            }
        }
    }
}

impl Shortcut {
    #[inline(always)]
    fn apply(self, a: u32, b: u32) -> u32 {
        let (x, y) = (f32::from_bits(a), f32::from_bits(b));
        let bit = |place: u8| self as u8 >> place & 1 != 0;
        match (bit(2), bit(1), bit(0)) {
            (false, false, false) => (x + y).to_bits(),
            (false, false, true) => (x - y).to_bits(),
            (false, true, false) => (x * y).to_bits(),
            (false, true, true) => (x / y).to_bits(),
            (true, false, false) => a.wrapping_add(b),
            (true, false, true) => ((a as i32) < b as i32).into(),
            (true, true, false) => (a as i32 as f32).to_bits(),
            (true, true, true) => a,
        }
    }
}

impl Work {
    /// # Safety
    /// The tape that recorded it must live, and `ports` must be that tape's.
    #[inline(always)]
    unsafe fn run(&self, ports: *const Port) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Compute(instruction, count) => {
                    (instruction.kernel)(instruction, ports, *count)
                }
                Self::Move(step) => step.run(),
                Self::Multiply(job) => job.run(),
                Self::Reduce(reduce) => {
                    let (monoid, terms, totals, [reduced, inner]) = &**reduce;
                    let len =
                        |array: &Array| array.layout.element_count() * array.dtype.host_bytes();
                    (monoid.reduce)(
                        std::slice::from_raw_parts_mut(totals.base, len(totals)),
                        std::slice::from_raw_parts(terms.base, len(terms)),
                        *reduced,
                        *inner,
                    );
                }
            }
        }
    }
}

impl Move {
    /// # Safety
    /// The tape that recorded it must live.
    #[inline]
    unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            let shift = self
                .shifts
                .iter()
                .map(|shift| shift.index.read().min(shift.highest).max(0) as isize * shift.stride)
                .sum();
            let [from, to] = [0, 1]
                .map(|end| self.ends[end].offset(if end == self.shifted { shift } else { 0 }));
            match (self.size, self.axes[1].size) {
                (4, 1) => to.cast::<u32>().write(from.cast::<u32>().read()),
                _ => copy_block(self.size, from, to, &self.axes[0], &self.axes[1]),
            }
        }
    }
}
