//! The time of a kernel that takes a grid of blocks in steps: a Pallas kernel, or a coarse op that
//! stands for one.

use smallvec::SmallVec;
use tpusim_core::{ChipSpec, Work};
use tpusim_ir::{Kernel, KernelAxis};

use super::{LANES, Pricer};

/// What one step, or many together, ask of a device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub mxu_flops: f64,
    pub flops: f64,
    pub vector_seconds: f64,
    pub hbm_bytes: f64,
    pub sent_bytes: f64,
    /// What the kernel asks to wait for.
    pub delay_seconds: f64,
}

impl Load {
    /// The arithmetic of `work`, on values that stay in registers and VMEM.
    pub fn of(work: &Work, flops: f64, chip: &ChipSpec) -> Self {
        let vector = Work { mxu_flops: 0.0, ..work.clone() };
        let vector_seconds = vector.seconds(chip) / chip.pallas_vector_efficiency;
        Self { mxu_flops: work.mxu_flops, flops, vector_seconds, ..Self::default() }
    }

    pub fn add(&mut self, other: &Self, times: f64) {
        self.mxu_flops += other.mxu_flops * times;
        self.flops += other.flops * times;
        self.vector_seconds += other.vector_seconds * times;
        self.hbm_bytes += other.hbm_bytes * times;
        self.sent_bytes += other.sent_bytes * times;
        self.delay_seconds += other.delay_seconds * times;
    }

    /// A step's copies run beside its neighbours' arithmetic. The chip's rates are for all cores.
    pub fn step_seconds(&self, chip: &ChipSpec, busy_cores: f64) -> f64 {
        let matrix = self.mxu_flops / (chip.device_flops() * chip.mxu_efficiency);
        let hidden = matrix.min(self.vector_seconds) * chip.pallas_overlap;
        let arithmetic =
            (matrix + self.vector_seconds - hidden) * f64::from(chip.cores_per_device());
        let busy = (arithmetic + self.delay_seconds) / busy_cores;
        let copies = self.hbm_bytes / (chip.device_hbm_bandwidth().0 * chip.hbm_read_efficiency);
        busy.max(copies).max(self.sent_bytes / chip.link_bandwidth.0)
            + chip.grid_step_overhead.seconds() / busy_cores
    }
}

impl Pricer<'_> {
    /// Every step that is not skipped is like the others, so one stands for all.
    pub(super) fn stepped_seconds(&self, kernel: &Kernel) -> f64 {
        let chip = self.hardware.chip();
        let mut block: SmallVec<[f64; 8]> = self.factors.iter().map(|&size| size as f64).collect();
        let steps: SmallVec<[f64; 4]> =
            kernel.grid.iter().map(|axis| cut(axis, &mut block)).collect();
        let all: f64 = steps.iter().product();
        let live = all * kernel.share;

        let price = self.arithmetic(kernel, &block, 1.0);
        let mut load = Load::of(&price.work, price.flops, chip);
        for (tensor, array) in self.inputs.iter().chain(self.outputs).enumerate() {
            let links = kernel.rule.links.iter().filter(|link| link.tensor as usize == tensor);
            let factors: SmallVec<[usize; 6]> = links.map(|link| link.factor as usize).collect();
            let part: f64 = factors.iter().map(|&it| block[it] / self.factors[it] as f64).product();
            // A block stays in VMEM until a step needs another.
            let moves = |axis: &usize| {
                steps[*axis] > 1.0
                    && kernel.grid[*axis].factors.iter().any(|it| factors.contains(it))
            };
            let innermost = (0..steps.len()).rfind(moves).map_or(0, |axis| axis + 1);
            let copies = steps[..innermost].iter().product::<f64>().min(live);
            load.hbm_bytes += array.bytes as f64 * part * copies / live;
        }
        // A causal mask's skipped steps stay in the grid; those beyond a window are dropped from it.
        let skipped = (all - live).min(live);
        let cores = f64::from(chip.cores_per_device());
        live * load.step_seconds(chip, cores) + skipped * chip.grid_step_overhead.seconds() / cores
    }
}

/// Cuts the axis's factors down to one block, and returns its steps.
fn cut(axis: &KernelAxis, extents: &mut [f64]) -> f64 {
    let whole: f64 =
        axis.factors.iter().map(|&it| std::mem::replace(&mut extents[it], 1.0)).product();
    let (steps, block) = if axis.is_ragged {
        // A group starts anywhere in a block, and a block is computed for each group that it holds.
        let block = axis.block.min((whole as usize).next_multiple_of(LANES)) as f64;
        (1.0 + (whole - 1.0) / block, block)
    } else {
        let steps = (whole / axis.block as f64).ceil();
        (steps, (whole / steps).ceil())
    };
    axis.factors.iter().take(1).for_each(|&first| extents[first] = block);
    steps
}
