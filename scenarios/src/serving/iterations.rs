//! How long an iteration takes: the pipeline times a grid of batches and contexts, each point when
//! it is first needed, and the rest lie between.

use tpusim_core::{Machine, Placement, RunError};
use tpusim_models::Batch;

use super::Serving;
use crate::Problems;
use crate::placement::place;

/// Sizes are powers of two up to this one.
const POWERS: usize = 26;

pub(super) struct Iterations<'a> {
    serving: &'a Serving,
    machine: &'a mut Machine,
    placement: Placement,
    overhead: f64,
    /// Seconds by phase, tokens and context; 0 where not yet timed.
    grid: Box<[[[f64; POWERS]; POWERS]; 2]>,
    failure: Option<RunError>,
}

/// The tokens of one phase in an iteration, and how many tokens each attends to on average.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    pub tokens: usize,
    pub context: f64,
}

const PREFILL: usize = 0;
const DECODE: usize = 1;

impl<'a> Iterations<'a> {
    pub fn new(serving: &'a Serving, machine: &'a mut Machine) -> Self {
        let hardware = machine.hardware();
        Self {
            serving,
            placement: place(hardware, serving.engine.mesh, 0),
            overhead: hardware.chip().iteration_overhead.seconds(),
            grid: Box::new([[[0.0; POWERS]; POWERS]; 2]),
            failure: None,
            machine,
        }
    }

    /// Beside a prompt, the decoding sequences share its pass over the weights, and add their own
    /// attention.
    pub fn seconds(&mut self, prefill: Part, decode: Part) -> f64 {
        let tokens = prefill.tokens + decode.tokens;
        let busy = if prefill.tokens == 0 {
            self.between(DECODE, decode)
        } else {
            let context = prefill.context * prefill.tokens as f64 / tokens as f64;
            let attention = match decode.tokens {
                0 => 0.0,
                _ => {
                    self.between(DECODE, decode)
                        - self.between(DECODE, Part { context: 1.0, ..decode })
                }
            };
            self.between(PREFILL, Part { tokens, context }) + attention.max(0.0)
        };
        busy + self.overhead
    }

    /// Fails if a fault stopped any iteration.
    pub fn finish(self) -> Result<(), Problems> {
        self.failure.map_or(Ok(()), |error| Err(Problems::new(error)))
    }

    fn between(&mut self, phase: usize, Part { tokens, context }: Part) -> f64 {
        let corners = |size: f64| {
            let below = (size.max(1.0) as u64).ilog2() as usize;
            let share = (size / (1u64 << below) as f64 - 1.0).max(0.0);
            [(below, 1.0 - share), (below + 1, share)].into_iter().filter(|corner| corner.1 > 0.0)
        };
        let mut seconds = 0.0;
        for (row, across) in corners(tokens as f64) {
            for (column, down) in corners(context) {
                if self.grid[phase][row][column] == 0.0 {
                    self.grid[phase][row][column] = self.time(phase, 1 << row, 1 << column);
                }
                seconds += across * down * self.grid[phase][row][column];
            }
        }
        seconds
    }

    #[cold]
    fn time(&mut self, phase: usize, tokens: usize, context: usize) -> f64 {
        let batch = match phase {
            PREFILL => Batch::Prefill { tokens, context },
            _ => Batch::Decode { sequences: tokens, context },
        };
        let (_, compiled) = self.serving.compile(self.machine.hardware(), batch);
        match self.machine.run(&compiled.plan, &self.placement, &[]) {
            Ok(timing) => timing.total.seconds(),
            Err(error) => {
                // Any time will do: `finish` throws the simulation away.
                self.failure = Some(error);
                1.0
            }
        }
    }
}
