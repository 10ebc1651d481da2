//! Runs a training scenario, and fills its record.

use tpusim_compiler::BufferKind;
use tpusim_core::{Hardware, Machine};
use tpusim_models::{Holding, Steps};
use tpusim_reports::text::bytes;
use tpusim_reports::{Op, Record};

use super::{Step, Training, wait_for_slowest};
use crate::Problems;
use crate::hosts::Started;
use crate::price::report_cost;
use crate::program::profile_program;

const HOLDINGS: [(&str, Holding); 5] = [
    ("weights_bytes", Holding::Weights),
    ("optimizer_state_bytes", Holding::OptimizerState),
    ("gradients_bytes", Holding::Gradients),
    ("saved_activations_bytes", Holding::Checkpoints),
    ("temporaries_bytes", Holding::Temporaries),
];

impl Training {
    pub fn run(
        &self,
        machine: &mut Machine,
        steps: &mut Steps,
        record: &mut Record,
    ) -> Result<(), Problems> {
        let hardware = machine.hardware().clone();
        let started = Started::new(&self.hosts, machine)?;
        let (step, placement) = (self.compile(&hardware, steps), self.placement(&hardware));
        profile_program(step.module, &step.compiled, &placement, machine, record)?;
        let program = record.programs.last_mut().expect("it was just added");
        let waited = program.seconds * wait_for_slowest(&hardware);
        if waited > 0.0 {
            let [name, kind] = ["the slowest slice"; 2].map(String::from);
            program.ops.push(Op { name, kind, calls: 1, seconds: waited, ..Op::default() });
            program.seconds += waited;
            program.exposed_seconds += waited;
        }
        for op in program.ops.iter_mut().filter(|op| op.name == "optimizer") {
            op.kind.clone_from(&op.name);
        }
        let (seconds, exposed) = (program.seconds, program.exposed_seconds);

        let tokens = self.tokens_per_step();
        let peak = f64::from(hardware.chip_count()) * hardware.chip().bf16_flops;
        record.set_metric("step_seconds", seconds);
        record.set_metric("mfu", self.step_flops() / (seconds * peak));
        record.set_metric("tokens_per_second", tokens / seconds);
        record.set_metric("exposed_communication_seconds", exposed);
        record.set_metric("parameters", self.parameters);
        report_memory(&step, &hardware, record);
        started.report(machine, &placement, step.module.ops.len(), record)?;
        if let Some(all) = self.tokens {
            report_cost(&hardware, (all / tokens).ceil() * seconds, record);
        }
        record.assumptions.insert(0, self.accuracy(&hardware).to_owned());
        if self.recipe_on(&hardware).mesh.pipeline > 1 {
            let sentence = "the pipeline alternates forward and backward passes (1F1B), at the pace of its fullest stage";
            record.assumptions.push(sentence.to_owned());
        }
        if self.model.has_experts() && self.recipe.load_imbalance == 1.0 {
            record.assumptions.push("tokens are spread evenly over the experts".to_owned());
        }
        Ok(())
    }

    fn accuracy(&self, hardware: &Hardware) -> &'static str {
        use tpusim_core::Generation::{V2, V3, V4, V5e};
        match (hardware.generation(), self.model.has_experts()) {
            (V2 | V3, _) | (V4 | V5e, true) => {
                "no such training step has been measured on this generation"
            }
            (_, false) => {
                "steps of dense models are within about 5% of MaxText's at the median: see docs/accuracy.md"
            }
            (_, true) => {
                "steps of models with experts are within about 7% of MaxText's at the median, and 25% at worst: see docs/accuracy.md"
            }
        }
    }
}

fn report_memory(step: &Step, hardware: &Hardware, record: &mut Record) {
    let Step { module, compiled, .. } = step;
    let memory = &compiled.memory;
    record.set_metric("fits", step.fits(hardware));
    record.set_metric("peak_hbm_bytes", memory.peak.0);
    let mut left = memory.peak.0;
    for (metric, holding) in HOLDINGS {
        let buffers = memory.buffers.iter().filter(|buffer| {
            holding
                == Holding::of(match buffer.kind {
                    BufferKind::Argument(index) => &module.parameters[index].name,
                    _ => &module[buffer.location].name,
                })
        });
        let held = match holding {
            Holding::Temporaries => left,
            _ => buffers.fold(0, |sum, buffer| buffer.bytes.0.saturating_add(sum)),
        };
        left = left.saturating_sub(held);
        record.set_metric(metric, held);
    }
    if memory.host.0 > 0 {
        record.set_metric("offloaded_bytes", memory.host.0);
    }
    if !memory.fits() {
        record.assumptions.push(format!(
            "timed as if it fitted, but it needs {} of the {} of HBM on each device: try more \
             devices, microbatches, loss_chunks or offload",
            bytes(memory.peak.0 as f64),
            bytes(memory.limit.0 as f64),
        ));
    } else if !step.fits(hardware) {
        record
            .assumptions
            .push("timed as if it fitted, but it offloads more than the hosts hold".into());
    }
}
