//! `[training]`: a model's training step, compiled and timed, and what a whole run of them costs.

mod maxtext;
mod read;
mod report;

use tpusim_compiler::Compiled;
use tpusim_core::{Hardware, Machine, Placement};
use tpusim_ir::Module;
use tpusim_models::{Model, Parallelism, Recipe, Steps};
use tpusim_runtime::hosts::HostSettings;

pub(crate) use self::read::REMATS;
use crate::compile::compile_model;
use crate::placement::place;
use crate::{Machines, Problems};

#[derive(Clone)]
pub(crate) struct Training {
    pub model: Model,
    /// Its mesh is that of one slice, and 0 microbatches or a block of 0 stand for the default.
    pub recipe: Recipe,
    /// The index of the mesh axis that further slices extend.
    pub across: usize,
    /// Of the whole run.
    pub tokens: Option<f64>,
    pub hosts: HostSettings,
    /// Of the model, which a search asks for again and again.
    parameters: u64,
    flops_per_token: f64,
}

/// A step that is ready to launch.
pub(crate) struct Step<'a> {
    pub module: &'a Module,
    pub compiled: Compiled,
}

impl Training {
    /// The recipe over all slices, with its defaults filled in.
    pub fn recipe_on(&self, hardware: &Hardware) -> Recipe {
        let mut recipe = self.recipe.clone();
        let mut sizes = recipe.mesh.sizes();
        sizes[self.across] *= hardware.slices() as usize;
        recipe.mesh = Parallelism::from_sizes(sizes);
        if recipe.attention_block == 0 {
            recipe.attention_block = hardware.chip().attention_block as usize;
        }
        if recipe.microbatches == 0 {
            // A pipeline idles least with the smallest microbatches.
            let each = recipe.global_batch / recipe.mesh.batch_shards();
            recipe.microbatches = if recipe.mesh.pipeline > 1 { each.max(1) } else { 1 };
        }
        recipe
    }

    pub fn compile<'a>(&self, hardware: &Hardware, steps: &'a mut Steps) -> Step<'a> {
        let module = steps.get(&self.model, &self.recipe_on(hardware));
        let compiled = compile_model(module, hardware, hardware.chip().training_matmul_efficiency);
        Step { module, compiled }
    }

    /// The time of a step on a healthy machine.
    pub fn step_seconds(
        &self,
        hardware: &Hardware,
        machines: &mut Machines,
    ) -> Result<f64, Problems> {
        let (machine, steps) = machines.fresh_with_steps(hardware);
        self.compile(hardware, steps).seconds(machine, &self.placement(hardware))
    }

    pub fn placement(&self, hardware: &Hardware) -> Placement {
        place(hardware, self.recipe.mesh, self.across)
    }

    /// A bound below the step's time, from the chips' peak, and whether the weights and the
    /// optimizer's state leave any room.
    pub fn at_best(&self, hardware: &Hardware) -> (f64, bool) {
        let (recipe, chip) = (self.recipe_on(hardware), hardware.chip());
        let narrow =
            if recipe.matmul_dtype.bits() < 16 { chip.int8_ops.max(chip.fp8_flops) } else { 0.0 };
        let speed = chip.mxu_efficiency.max(1.0) * chip.narrow_mxu_efficiency.max(1.0);
        let peak = f64::from(hardware.chip_count()) * chip.bf16_flops.max(narrow) * speed;
        let kept = recipe.capacity_factor.unwrap_or(1.0).min(1.0);
        let state = self.state_bytes() / (recipe.mesh.devices() / recipe.mesh.data) as f64;
        (self.step_flops() * kept / peak, state <= chip.usable_hbm().0 as f64)
    }

    /// The weights and Adam's moments: what a checkpoint holds.
    pub fn state_bytes(&self) -> f64 {
        let bits = 2 * self.recipe.weight_dtype.bits() + self.recipe.moment_dtype.bits();
        self.parameters as f64 * bits as f64 / 8.0
    }

    /// As MFU counts them.
    pub fn step_flops(&self) -> f64 {
        self.tokens_per_step() * self.flops_per_token
    }

    pub fn tokens_per_step(&self) -> f64 {
        self.recipe.global_batch as f64 * self.recipe.sequence_length as f64
    }
}

impl Step<'_> {
    /// Whether it fits in HBM, and what it offloads in the hosts' memory.
    pub fn fits(&self, hardware: &Hardware) -> bool {
        let (memory, chip) = (&self.compiled.memory, hardware.chip());
        memory.fits() && memory.host.0 <= chip.host_memory.0 / u64::from(chip.devices_per_chip)
    }

    pub fn seconds(&self, machine: &mut Machine, placement: &Placement) -> Result<f64, Problems> {
        let timing = machine.run(&self.compiled.plan, placement, &[]).map_err(Problems::new)?;
        Ok(timing.total.seconds() * (1.0 + wait_for_slowest(machine.hardware())))
    }
}

/// Slices drift apart within a step, and all wait for the last. This is that wait as a share of the
/// step. A slice is only ever held up, so delays are exponential, and the expected longest of `n` is
/// the `n`th harmonic number times their mean; one slice's time has the first term in it already.
fn wait_for_slowest(hardware: &Hardware) -> f64 {
    let further: f64 = (2..=hardware.slices()).map(|count| f64::from(count).recip()).sum();
    hardware.chip().slice_jitter * further
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowest_of_four_slices_is_late_by_a_half_a_third_and_a_quarter_of_the_jitter() {
        let hardware = "v5e-8".parse::<Hardware>().unwrap().with_slices(4).unwrap();
        let deviations = wait_for_slowest(&hardware) / hardware.chip().slice_jitter;
        assert!((deviations - 13.0 / 12.0).abs() < 1e-12);
    }
}
