//! Refuses a kernel whose blocks and scratch do not fit on the chip.

use std::cmp::Reverse;

use itertools::Itertools;
use tpusim_core::{Bytes, Hardware};
use tpusim_ir::mosaic::{Memory, Mosaic, Origin, Space};
use tpusim_ir::{Layout, Module, OpId};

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
                 allocation with size {used} and limit {limit} exceeded scoped vmem limit by {excess}.{}",
                allocations(module, op, kernel, hardware)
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

/// A line for each memory in VMEM, the largest first.
fn allocations(module: &Module, op: OpId, kernel: &Mosaic, hardware: &Hardware) -> String {
    let in_vmem = kernel.memories.iter().enumerate().filter(|(_, it)| it.space == Space::Vmem);
    let line = |(index, memory): (usize, &Memory)| {
        let (size, name) = (xla_size(Bytes(bytes(memory, hardware))), kernel.describe(index));
        let (side, array) = match memory.origin {
            Origin::Operand(index) => ("input", module[op].operands[index]),
            Origin::Result(index) => ("output", module[op].results[index]),
            _ => return format!("\n  {size}: {name}, {}", memory.ty),
        };
        let buffering = match buffers(memory) {
            1 => "is single buffered".to_owned(),
            levels => format!("has {levels} buffering levels"),
        };
        format!(
            "\n  {size}: {side} window allocation for operator {name}. The window shape is {}, while \
             the full shape is {}. This allocation {buffering}.",
            memory.ty, module[array]
        )
    };
    in_vmem.sorted_by_key(|it| Reverse(bytes(it.1, hardware))).map(line).collect()
}

fn buffers(memory: &Memory) -> u64 {
    memory.window.as_ref().map_or(1, |window| window.buffers)
}

fn bytes(memory: &Memory, hardware: &Hardware) -> u64 {
    let order = Layout { minor_to_major: (0..memory.ty.rank()).rev().collect(), ..<_>::default() };
    buffers(memory).saturating_mul(match memory.space {
        Space::Smem => memory.ty.host_bytes() as u64,
        _ => complete_layout(order, &memory.ty, hardware.generation()).padded_bytes(&memory.ty),
    })
}

fn peak(kernel: &Mosaic, space: Space, hardware: &Hardware) -> Bytes {
    let bytes = |memory: &Memory| if memory.space == space { bytes(memory, hardware) } else { 0 };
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
