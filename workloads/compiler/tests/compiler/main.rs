//! Programs written as HLO or StableHLO text, compiled and timed.

mod memory;
mod overlap;
mod partitioning;
mod random;
mod timing;

use tpusim_compiler::{Compiled, Target, compile};
use tpusim_core::{ChipSpec, Hardware, Placement, Timing};
use tpusim_ir::Module;

struct Run {
    module: Module,
    compiled: Compiled,
    timing: Timing,
}

fn run_module(module: Module, slice: &str) -> Run {
    // Transfers cost nothing here but their waits, so that tests see the schedule alone.
    let hardware: Hardware = slice.parse().unwrap();
    let chip = ChipSpec { collective_interference: 0.0, ..hardware.chip().clone() };
    let hardware = hardware.with_chip(chip).unwrap();
    let compiled = compile(&module, &Target::new(&hardware));
    let placement = Placement::first(module.partition_count as u32);
    let mut machine = tpusim_interconnect::machine(&hardware);
    let timing = machine.run(&compiled.plan, &placement, &compiled.assumed_parameters()).unwrap();
    Run { module, compiled, timing }
}

fn run(text: &str, slice: &str) -> Run {
    run_module(tpusim_import::read_program(text.as_bytes()).unwrap(), slice)
}

/// An HLO entry computation on a v5e-8, which may use the computation `sum` on f32.
fn hlo(body: &str) -> Run {
    let sum = "sum {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n c = f32[] add(a, b)\n}";
    run(&format!("HloModule test\n{sum}\nENTRY main {{\n{body}\n}}"), "v5e-8")
}

impl Run {
    fn kinds(&self) -> Vec<&str> {
        self.compiled.ops.iter().map(|op| op.kind).collect()
    }

    /// Each transfer's kind and the bytes that a device sends for it.
    fn transfers(&self) -> Vec<(&str, u64)> {
        let sending = self.compiled.ops.iter().filter(|op| op.sent_bytes.0 > 0);
        sending.map(|op| (op.kind, op.sent_bytes.0)).collect()
    }

    fn seconds(&self) -> f64 {
        self.timing.total.seconds()
    }
}
