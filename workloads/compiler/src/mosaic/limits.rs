//! Refuses a kernel whose blocks and scratch do not fit on the chip.

use tpusim_core::{Bytes, Hardware};
use tpusim_ir::mosaic::{Memory, Mosaic, Origin, Space};
use tpusim_ir::{Layout, Module};

use crate::{complete_layout, xla_size};

/// The TPU compiler's error for the first kernel that does not fit. `scoped_vmem` replaces the
/// chip's default limit, as `xla_tpu_scoped_vmem_limit_kib` does.
pub fn refuse_kernels(
    module: &Module,
    hardware: &Hardware,
    scoped_vmem: Option<Bytes>,
) -> Option<String> {
    let (chip, mut kernels) = (hardware.chip(), Vec::from_iter(&module.mosaics));
    kernels.sort_by_key(|kernel| kernel.0);
    kernels.into_iter().find_map(|(&op, kernel)| {
        let name = format!("the kernel {} ({})", kernel.name, module.describe(op));
        let [vmem, smem] = [Space::Vmem, Space::Smem].map(|space| peak(kernel, space, hardware));
        let asked = kernel.vmem_limit.map(Bytes).or(scoped_vmem).unwrap_or(chip.scoped_vmem);
        let sizes = |used: Bytes, limit: Bytes| [used, limit, Bytes(used.0 - limit.0)].map(xla_size);
        if vmem > asked.min(chip.vmem_per_core) {
            let [used, limit, excess] = sizes(vmem, asked.min(chip.vmem_per_core));
            return Some(format!(
                "Ran out of memory in memory space vmem while allocating on stack for {name}. Scoped \
                 allocation with size {used} and limit {limit} exceeded scoped vmem limit by {excess}. \
                 Blocks count twice, since they are double-buffered."
            ));
        }
        (smem > chip.smem_per_core).then(|| {
            let [used, limit, excess] = sizes(smem, chip.smem_per_core);
            format!(
                "XLA:TPU compile permanent error. Ran out of memory in memory space smem. Used {used} \
                 of {limit} smem. Exceeded smem capacity by {excess}. It is needed by {name}."
            )
        })
    })
}

fn peak(kernel: &Mosaic, space: Space, hardware: &Hardware) -> Bytes {
    let is_one_step = kernel.grid.iter().all(|axis| axis.extent == Some(1));
    let bytes = |memory: &Memory| {
        let buffers = memory.window.as_ref().filter(|_| !is_one_step).map_or(1, |it| it.buffers);
        let order =
            Layout { minor_to_major: (0..memory.ty.rank()).rev().collect(), ..<_>::default() };
        buffers
            * match memory.space {
                other if other != space => 0,
                Space::Smem => memory.ty.host_bytes() as u64,
                _ => complete_layout(order, &memory.ty, hardware.generation())
                    .padded_bytes(&memory.ty),
            }
    };
    // The height of the stack at each scratch memory, above all the others.
    let (mut others, mut heights) = (0, vec![0; kernel.memories.len()]);
    for (index, memory) in kernel.memories.iter().enumerate() {
        match memory.origin {
            Origin::Scratch { below } => {
                heights[index] = bytes(memory) + below.map_or(0, |it| heights[it])
            }
            _ => others += bytes(memory),
        }
    }
    Bytes(others + heights.into_iter().max().unwrap_or(0))
}
