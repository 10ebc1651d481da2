//! The compile-time out-of-memory error, in the form that the TPU compiler gives it.

use std::fmt::{self, Write};

use tpusim_core::Bytes;
use tpusim_ir::{Layout, Module};

use crate::{Buffer, BufferKind, Compiled, default_layout};

const LISTED_BUFFERS: usize = 20;

/// A size as XLA writes it: `15.75G`, `530.00M`, `12.0K`, `0B`.
pub fn xla_size(bytes: Bytes) -> String {
    let Some(power @ 1..) = bytes.0.checked_ilog(1024) else { return format!("{}B", bytes.0) };
    let (scaled, unit) =
        (bytes.0 as f64 / 1024f64.powi(power as i32), b"KMGTPE"[power as usize - 1]);
    format!("{scaled:.*}{}", if power == 1 { 1 } else { 2 }, char::from(unit))
}

impl Compiled {
    /// The text that follows `RESOURCE_EXHAUSTED: `, if the program does not fit.
    pub fn out_of_memory(&self, module: &Module) -> Option<String> {
        let mut text = String::new();
        (!self.memory.fits() && self.write_out_of_memory(&mut text, module).is_ok()).then_some(text)
    }

    fn write_out_of_memory(&self, text: &mut String, module: &Module) -> fmt::Result {
        let memory = &self.memory;
        let size = |bytes: u64| xla_size(Bytes(bytes));
        let (used, limit, reserved) = (memory.peak.0, memory.limit.0, self.reserved.0);
        let program =
            memory.buffers.iter().filter(|buffer| !matches!(buffer.kind, BufferKind::Argument(_)));
        let total =
            |bytes: fn(&Buffer) -> u64| program.clone().map(bytes).fold(0, u64::saturating_add);
        let (padded, unpadded) = (total(|it| it.bytes.0), total(|it| it.unpadded.0));
        writeln!(
            text,
            "E1000: CompileTimeHbmOom:\nXLA:TPU compile permanent error. Ran out of memory in memory space hbm. Used {} of {} hbm. Exceeded hbm capacity by {}.\n",
            size(used),
            size(limit),
            size(used - limit),
        )?;
        if used - memory.arguments.0 > limit {
            writeln!(
                text,
                "Ran out of memory on HBM, the total memory required for HLO temporaries ({}) exceeds available HBM ({}).\n",
                size(used - memory.arguments.0),
                size(limit),
            )?;
        }
        writeln!(text, "Total hbm usage >= {}:", size(used.saturating_add(reserved)))?;
        let requirement = used - memory.arguments.0;
        for (part, bytes) in
            [("reserved", reserved), ("program", requirement), ("arguments", memory.arguments.0)]
        {
            writeln!(text, "    {part:<12} {:>10}", size(bytes))?;
        }
        writeln!(
            text,
            "\nOutput size {}; shares {} with arguments.\n",
            xla_size(memory.outputs),
            xla_size(memory.aliased)
        )?;
        writeln!(text, "Program hbm requirement {}:", size(requirement))?;
        let utilization = 100.0 * unpadded as f64 / padded.max(1) as f64;
        writeln!(
            text,
            "    HLO temp     {:>10} ({utilization:.1}% utilization: Unpadded ({}) Padded ({}))",
            size(padded),
            size(unpadded),
            size(padded)
        )?;
        writeln!(text, "\n  Largest program allocations in hbm:\n")?;
        memory
            .buffers
            .iter()
            .take(LISTED_BUFFERS)
            .zip(1..)
            .try_for_each(|(buffer, rank)| self.write_buffer(text, module, buffer, rank))
    }

    fn write_buffer(
        &self,
        text: &mut String,
        module: &Module,
        buffer: &Buffer,
        rank: usize,
    ) -> fmt::Result {
        let location = &module[buffer.location];
        let layout = buffer
            .layout
            .as_deref()
            .map_or_else(|| default_layout(&buffer.ty, self.generation), Layout::clone);
        writeln!(text, "  {rank}. Size: {}", xla_size(buffer.bytes))?;
        let (name, allocation) = match buffer.kind {
            BufferKind::Argument(index) => (module.parameters[index].name.as_str(), "Argument"),
            BufferKind::Output => (&*location.name, "Output"),
            BufferKind::Temporary => (&*location.name, "HLO temp"),
        };
        write!(text, "     Operator: op_name={name:?}")?;
        if !location.file.is_empty() {
            write!(text, " source_file={:?} source_line={}", location.file, location.line)?;
        }
        writeln!(
            text,
            "\n     Shape: {}{layout}\n     Unpadded size: {}",
            buffer.ty,
            xla_size(buffer.unpadded)
        )?;
        if buffer.bytes > buffer.unpadded {
            let (extra, growth) = (
                Bytes(buffer.bytes.0 - buffer.unpadded.0),
                buffer.bytes.0 as f64 / buffer.unpadded.0 as f64,
            );
            writeln!(
                text,
                "     Extra memory due to padding: {} ({growth:.1}x expansion)",
                xla_size(extra)
            )?;
        }
        let label = buffer.op.map_or("parameter", |op| module[op].kind.name());
        let label =
            if buffer.is_received { format!("transfer for {label}") } else { label.to_owned() };
        writeln!(
            text,
            "     XLA label: {label}\n     Allocation type: {allocation}\n     {}\n",
            "=".repeat(26)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_in_real_reports() {
        let sizes = [0, 12 << 10, 530 << 20, 16_909_332_480].map(|bytes| xla_size(Bytes(bytes)));
        assert_eq!(sizes, ["0B", "12.0K", "530.00M", "15.75G"]);
    }
}
