//! The summary that `run` and `exec` print: the results first, then where the time goes.

use indexmap::IndexMap;
use itertools::Itertools;

use crate::document::{Block, Cell, cells};
use crate::text::{bytes, counted, line, metric, number, percent, seconds};
use crate::{Document, Op, Program, Record};

const PROGRAMS_SHOWN: usize = 10;
const KINDS_SHOWN: usize = 8;
const OPS_SHOWN: usize = 5;
const LINKS_SHOWN: usize = 4;
const CAVEATS_SHOWN: usize = 10;

impl Record {
    /// The record in a screen of plain text.
    pub fn summary(&self) -> String {
        let mut document = self.results();
        document.add("Slowest ops", [self.ops_table()]);
        document.add("Network", [self.axes_table()]);
        document.add("Busiest links", [self.links_table()]);
        self.add_caveats(&mut document, CAVEATS_SHOWN);
        document.to_text()
    }

    /// How every report starts.
    pub(crate) fn results(&self) -> Document {
        let metrics = self.metrics.iter().map(|(name, value)| metric(name, value));
        let mut document = Document::new(self.headline());
        document.add(
            "Predicted",
            [Block::table("<<", &[], metrics.map(|(label, value)| cells![label, value]))],
        );
        document.add("Programs", [self.programs_table()]);
        document.add("Where the time goes", self.kinds_table());
        document
    }

    pub(crate) fn add_caveats(&self, document: &mut Document, shown: usize) {
        document.add("Faults", [Block::list(&self.faults, shown)]);
        document.add("Assumed", [Block::list(&self.assumptions, shown)]);
    }

    fn headline(&self) -> String {
        let hardware = &self.hardware;
        let slices =
            if hardware.slices > 1 { format!("{} x ", hardware.slices) } else { "".into() };
        format!(
            "{slices}{} ({}): {} ({}{}), {}, {}, {} of HBM a device",
            hardware.slice,
            [&*self.backend, &self.backend_reason].join("; ").trim_end_matches("; "),
            counted(hardware.chips, "chip"),
            hardware.topology,
            if hardware.twisted { ", twisted" } else { "" },
            counted(hardware.devices, "device"),
            counted(hardware.hosts, "host"),
            bytes(hardware.device_hbm_bytes as f64),
        )
    }

    fn programs_table(&self) -> Option<Block> {
        let programs = self
            .programs
            .iter()
            .sorted_by(|a, b| b.total_seconds().total_cmp(&a.total_seconds()))
            .collect_vec();
        let (shown, rest) = programs.split_at(programs.len().min(PROGRAMS_SHOWN));
        let describe = |program: &&Program| {
            cells![
                &program.name,
                Cell::of(program.calls as f64, number),
                Cell::of(program.seconds, seconds),
                Cell::of(program.total_seconds(), seconds),
                Cell::of(program.utilisation(&self.hardware), percent),
                Cell::of(program.peak_hbm_bytes as f64, bytes),
            ]
        };
        let more = (!rest.is_empty()).then(|| {
            let calls = Cell::of(rest.iter().map(|program| program.calls as f64).sum(), number);
            let time = Cell::of(rest.iter().map(|program| program.total_seconds()).sum(), seconds);
            cells![format!("{} more", rest.len()), calls, "", time]
        });
        let header = ["program", "calls", "time a call", "in all", "utilisation", "peak HBM"];
        Block::table("<>>>>>", &header, shown.iter().map(describe).chain(more))
    }

    /// The time of all calls of all programs, summed by `key`, longest first, with its share.
    fn time_by<'a, K: Eq + std::hash::Hash>(&'a self, key: fn(&'a Op) -> K) -> Vec<(K, f64, f64)> {
        let mut times = IndexMap::<K, f64>::new();
        for program in &self.programs {
            for op in program.ops.iter().filter(|op| op.seconds > 0.0) {
                *times.entry(key(op)).or_default() += program.calls as f64 * op.seconds;
            }
        }
        times.sort_by(|_, a, _, b| b.total_cmp(a));
        let total: f64 = times.values().sum();
        times.into_iter().map(|(key, time)| (key, time, time / total)).collect()
    }

    fn kinds_table(&self) -> [Option<Block>; 2] {
        let kinds = self.time_by(|op| (op.kind.as_str(), op.in_flight_seconds > 0.0));
        let (shown, rest) = kinds.split_at(kinds.len().min(KINDS_SHOWN));
        let row = |label: &str, time: f64, share: f64| {
            cells![
                label,
                seconds(time),
                percent(share),
                "\u{2588}".repeat((share * 30.0).round() as usize)
            ]
        };
        let rows = shown.iter().map(|&((kind, is_transfer), time, share)| {
            row(
                &format!(
                    "{}{}",
                    if is_transfer { "waiting for " } else { "" },
                    kind.replace('_', " ")
                ),
                time,
                share,
            )
        });
        let more = (!rest.is_empty()).then(|| {
            row("the rest", rest.iter().map(|it| it.1).sum(), rest.iter().map(|it| it.2).sum())
        });
        let hidden: f64 =
            self.programs.iter().map(|it| it.calls as f64 * it.overlapped_seconds).sum();
        let note = (hidden > 0.0)
            .then(|| format!("Compute hides another {} of communication.", seconds(hidden)));
        [Block::table("<>><", &[], rows.chain(more)), note.map(Block::Note)]
    }

    fn ops_table(&self) -> Option<Block> {
        /// JAX's names start with every transformation around the op; their ends say the most.
        const NAME_PARTS_SHOWN: usize = 3;
        let ops = self.time_by(|op| (op.name.as_str(), op.source.as_ref()));
        let rows = ops.iter().take(OPS_SHOWN).map(|&((name, source), time, share)| {
            let start = name
                .rmatch_indices('/')
                .nth(NAME_PARTS_SHOWN - 1)
                .map_or(0, |(slash, _)| slash + 1);
            cells![seconds(time), percent(share), &name[start..], line(source)]
        });
        Block::table(">><<", &[], rows).filter(|_| ops.len() > 1)
    }

    pub(crate) fn axes_table(&self) -> Option<Block> {
        let rows = self.network.axes.iter().map(|axis| {
            let (mean, peak) =
                (Cell::of(axis.utilisation, percent), Cell::of(axis.peak_utilisation, percent));
            cells![&axis.axis, Cell::of(axis.bytes, bytes), mean, peak]
        });
        Block::table("<>>>", &["links", "carried", "busy", "busiest"], rows)
    }

    /// Nothing when the load is even, since any link would then do.
    pub(crate) fn links_table(&self) -> Option<Block> {
        let is_even =
            self.network.axes.iter().all(|axis| axis.peak_utilisation < 1.05 * axis.utilisation);
        let rows = self.network.hottest_links.iter().take(LINKS_SHOWN).map(|link| {
            cells![
                &link.axis,
                format!("{} to {}", link.from, link.to),
                bytes(link.bytes),
                percent(link.utilisation)
            ]
        });
        Block::table("<<>>", &[], rows).filter(|_| !is_even)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;

    #[test]
    fn the_summary_reads_in_human_units() {
        let mut record = Record::new(&"v5e-8".parse().unwrap());
        record.set_metric("step_seconds", 0.004);
        record.set_metric("fits", true);
        let source = Some(Source { file: "model.py".into(), line: 88 });
        let op = |kind: &str, seconds| Op {
            name: kind.into(),
            kind: kind.into(),
            seconds,
            ..Op::default()
        };
        record.programs.push(Program {
            name: "jit_step\x1b".into(),
            calls: 10,
            seconds: 0.004,
            flops: 0.002 * 197e12,
            peak_hbm_bytes: 3 << 29,
            ops: vec![
                Op { in_flight_seconds: 0.002, ..op("all_gather", 0.001) },
                Op { source, ..op("matmul", 0.003) },
            ],
            ..Program::default()
        });
        let expected = "\
v5e-8 (emulated): 8 chips (2x4), 8 devices, 1 host, 15.75 GiB of HBM a device

Predicted
  step time  4 ms
  fits       yes

Programs
  program    calls  time a call  in all  utilisation  peak HBM
  jit_step      10         4 ms   40 ms        50.0%   1.5 GiB

Where the time goes
  matmul                  30 ms  75.0%  ███████████████████████
  waiting for all gather  10 ms  25.0%  ████████

Slowest ops
  30 ms  75.0%  matmul      model.py:88
  10 ms  25.0%  all_gather
";
        assert_eq!(record.summary(), expected);
    }
}
