//! What a record says of a program that the compiler alone knows: all but its times.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use tpusim_compiler::{BufferKind, Compiled, OpSummary};
use tpusim_ir::{LocationId, Module, OpKind, Precision};
use tpusim_reports::{Buffer, Lane, Memory, Op, Program, Source};

const BUFFERS_KEPT: usize = 32;

struct Describer<'a> {
    module: &'a Module,
    compiled: &'a Compiled,
    /// Files below it get relative paths, which are the same in every checkout.
    folder: PathBuf,
}

/// The entry, with each op's figures for one execution.
pub(super) fn template(module: &Module, compiled: &Compiled) -> Program {
    let describer =
        Describer { module, compiled, folder: std::env::current_dir().unwrap_or_default() };
    let memory = &compiled.memory;
    Program {
        name: module.name.clone(),
        devices: (module.partition_count * module.replica_count) as u32,
        peak_hbm_bytes: memory.peak.0,
        compiles: 1,
        memory: Memory {
            argument_bytes: memory.arguments.0,
            output_bytes: memory.outputs.0,
            aliased_bytes: memory.aliased.0,
            temporary_bytes: memory.temporaries.0,
            buffers: memory
                .buffers
                .iter()
                .take(BUFFERS_KEPT)
                .map(|it| describer.buffer(it))
                .collect(),
        },
        ops: compiled.ops.iter().map(|summary| describer.op(summary)).collect(),
        ..Program::default()
    }
}

/// The lane of an op's transfers.
pub(super) fn lane(summary: &OpSummary) -> Lane {
    match summary.kind {
        "to host" | "from host" => Lane::Host,
        _ if summary.crosses_slices => Lane::Dcn,
        _ => Lane::Ici,
    }
}

impl Describer<'_> {
    fn op(&self, summary: &OpSummary) -> Op {
        let (module, op) = (self.module, summary.op.map(|op| &self.module[op]));
        let operand_types =
            |op: &tpusim_ir::Op| op.operands.iter().map(|&it| module[it].dtype).join(" x ");
        let precision = op.filter(|_| summary.kind == "matmul").map(|op| match &op.kind {
            OpKind::DotGeneral(dot) if dot.precision != Precision::Default => {
                format!("{}, {:?}", operand_types(op), dot.precision).to_lowercase()
            }
            _ => operand_types(op),
        });
        let caller = module[summary.location].caller.as_ref().filter(|_| summary.sent_bytes.0 > 0);
        Op {
            name: self.name(summary.location).unwrap_or(summary.kind).to_owned(),
            kind: summary.kind.to_owned(),
            source: self.source(summary.location),
            caller: caller.map(|(file, line)| self.line(file, *line)),
            flops: summary.flops,
            hbm_bytes: summary.hbm_bytes.0,
            collective_bytes: summary.sent_bytes.0,
            shape: op
                .and_then(|op| op.results.first())
                .map(|&it| module[it].to_string())
                .unwrap_or_default(),
            tile: summary.tile.as_ref().map(ToString::to_string).unwrap_or_default(),
            precision: precision.unwrap_or_default(),
            mxu_flops: summary.mxu_flops,
            padding: (summary.padding * 1e4).round() / 1e4,
            live_hbm_bytes: summary.live_bytes.0.saturating_add(self.compiled.memory.arguments.0),
            axes: summary.axes.as_deref().unwrap_or_default().to_owned(),
            reason: summary.reason.unwrap_or_default().to_owned(),
            ..Op::default()
        }
    }

    fn buffer(&self, buffer: &tpusim_compiler::Buffer) -> Buffer {
        let made_by = self.name(buffer.location).unwrap_or_default();
        let (name, kind) = match buffer.kind {
            BufferKind::Argument(index) => {
                let is_donated = self.compiled.aliases[index].is_some();
                (
                    &*self.module.parameters[index].name,
                    if is_donated { "donated argument" } else { "argument" },
                )
            }
            BufferKind::Output => (made_by, "output"),
            BufferKind::Temporary => (made_by, "temporary"),
        };
        Buffer {
            name: name.to_owned(),
            kind: kind.to_owned(),
            tile: buffer.ty.to_string(),
            source: self.source(buffer.location),
            bytes: buffer.bytes.0,
            padding_bytes: buffer.bytes.0.saturating_sub(buffer.unpadded.0),
        }
    }

    fn name(&self, location: LocationId) -> Option<&str> {
        Some(&*self.module[location].name).filter(|name| !name.is_empty())
    }

    fn source(&self, location: LocationId) -> Option<Source> {
        let location = Some(&self.module[location]).filter(|it| !it.file.is_empty())?;
        Some(self.line(&location.file, location.line))
    }

    fn line(&self, file: &str, line: u32) -> Source {
        let file = Path::new(file);
        Source { file: file.strip_prefix(&self.folder).unwrap_or(file).display().to_string(), line }
    }
}
