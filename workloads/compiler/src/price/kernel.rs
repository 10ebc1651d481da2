//! The ops that state their own work as a [`Kernel`].

use smallvec::SmallVec;
use tpusim_core::cost::{Matmul, MxuFormat};
use tpusim_core::{Bytes, Work};
use tpusim_ir::{Kernel, KernelStyle, Precision};

use super::{Price, Pricer, product};
use crate::graph::Role;

impl Pricer<'_> {
    pub(super) fn kernel(&self, kernel: &Kernel, aliases: Vec<(usize, usize)>) -> Price {
        let chip = self.hardware.chip();
        let extents: SmallVec<[f64; 8]> = self.factors.iter().map(|&size| size as f64).collect();
        let mut price = self.arithmetic(kernel, &extents, kernel.share);
        let (kind, efficiency) = match kernel.style {
            KernelStyle::Fused => return Price { role: Role::Map, ..price },
            KernelStyle::Alone => ("kernel", 1.0),
            KernelStyle::Rows => ("norm or softmax", chip.row_kernel_efficiency),
            KernelStyle::Quantize => ("quantizing", chip.row_kernel_efficiency),
            KernelStyle::Routing => ("routing", chip.routing_efficiency),
            KernelStyle::GroupedMatmul => ("grouped matmul", chip.grouped_matmul_efficiency),
            KernelStyle::Attention => ("attention", chip.attention_efficiency),
            KernelStyle::PagedPrefill => ("attention", chip.paged_prefill_efficiency),
            KernelStyle::PagedDecode => ("attention", chip.paged_decode_efficiency),
        };
        let arrays = self.inputs.iter().chain(self.outputs);
        let hbm_bytes = Bytes(arrays.fold(0, |sum, array| array.bytes.saturating_add(sum)));
        let ideal = Work { hbm_bytes, ..price.work.clone() };
        // A narrow type speeds the matrix units up, but not what they wait for.
        let wide = products(kernel, &extents).map(|it| Matmul { format: MxuFormat::Bf16, ..it });
        let mxu_flops = wide.map(|it| it.mxu_flops(chip)).sum::<f64>() * kernel.share;
        let mut stall =
            Work { mxu_flops, ..ideal.clone() }.seconds(chip) * (1.0 / efficiency - 1.0);
        if !kernel.grid.is_empty() {
            stall = stall.max(self.stepped_seconds(kernel) - ideal.seconds(chip));
        }
        if kernel.style == KernelStyle::PagedDecode {
            let sequences: usize = self.inputs[0].ty.dims[..2].iter().product();
            let each = chip.paged_sequence_overhead.seconds() / f64::from(chip.cores_per_device());
            stall += sequences as f64 * each;
        }
        price.work.stall_seconds = stall;
        Price { role: Role::Alone(kind, aliases), ..price }
    }

    /// This share of the kernel's work on factors of these extents.
    pub(super) fn arithmetic(&self, kernel: &Kernel, extents: &[f64], share: f64) -> Price {
        let mut price = Price::free(Role::Matmul);
        for matmul in products(kernel, extents) {
            price.work.mxu_flops += matmul.mxu_flops(self.hardware.chip()) * share;
            price.flops += matmul.flops() * share;
        }
        for part in &kernel.loops {
            let points = span(&part.factors, extents) * share;
            price.work.vpu_ops += points * part.vector_ops;
            price.work.transcendentals += points * part.transcendentals;
        }
        price
    }
}

fn products(kernel: &Kernel, extents: &[f64]) -> impl Iterator<Item = Matmul> {
    kernel.matmuls.iter().map(|part| {
        let shape = part.factors.each_ref().map(|factors| span(factors, extents));
        product(shape, [part.dtype; 2], Precision::Default)
    })
}

fn span(factors: &[usize], extents: &[f64]) -> f64 {
    factors.iter().map(|&factor| extents[factor]).product()
}
