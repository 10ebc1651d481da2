//! Compiles a model's program.

use tpusim_compiler::{Compiled, Target, compile};
use tpusim_core::{Action, ChipSpec, Hardware, Step};
use tpusim_ir::Module;

/// Coarse ops leave out the small work that a real program fuses into its matmuls, so these keep
/// only `matmul_efficiency` of their speed.
pub(crate) fn compile_model(
    module: &Module,
    hardware: &Hardware,
    matmul_efficiency: f64,
) -> Compiled {
    let mut compiled = compile(module, &Target::new(hardware));
    slow_matmuls(&mut compiled.plan.steps, hardware.chip(), 1.0 / matmul_efficiency - 1.0);
    compiled
}

/// Kernels that stall have an efficiency of their own.
fn slow_matmuls(steps: &mut [Step], chip: &ChipSpec, extra: f64) {
    for step in steps {
        match &mut step.action {
            Action::Compute(work) if work.mxu_flops > 0.0 && work.stall_seconds == 0.0 => {
                work.stall_seconds = work.seconds(chip) * extra;
            }
            Action::Loop { body, .. } => slow_matmuls(body, chip, extra),
            _ => {}
        }
    }
}
