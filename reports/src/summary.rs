//! The summary that `run` and `exec` print: the results first, then where the time goes.

use indexmap::IndexMap;

use crate::text::{bytes, counted, metric, percent, seconds, table};
use crate::{Op, Program, Record, row};

const PROGRAMS_SHOWN: usize = 10;
const KINDS_SHOWN: usize = 8;
const OPS_SHOWN: usize = 5;
const LINKS_SHOWN: usize = 4;

impl Record {
    /// The record in a screen of plain text.
    pub fn summary(&self) -> String {
        let metrics = self.metrics.iter().map(|(name, value)| metric(name, value));
        let metrics: Vec<_> = metrics.map(|(label, value)| vec![label, value]).collect();
        let list =
            |lines: &[String]| table("<", &lines.iter().map(|l| row![l]).collect::<Vec<_>>());
        let sections = [
            ("Predicted", table("<<", &metrics)),
            ("Programs", self.programs_table()),
            ("Where the time goes", self.kinds_table()),
            ("Slowest ops", self.ops_table()),
            ("Network", self.axes_table()),
            ("Busiest links", self.links_table()),
            ("Faults", list(&self.faults)),
            ("Assumed", list(&self.assumptions)),
        ];
        let filled = sections.iter().filter(|(_, body)| !body.is_empty());
        filled.fold(self.headline(), |text, (title, body)| text + "\n" + title + "\n" + body)
    }

    fn headline(&self) -> String {
        let hardware = &self.hardware;
        let slices =
            if hardware.slices > 1 { format!("{} x ", hardware.slices) } else { "".into() };
        format!(
            "{slices}{} ({}): {} ({}{}), {}, {}, {} of HBM a device\n",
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

    fn programs_table(&self) -> String {
        let mut programs: Vec<_> = self.programs.iter().collect();
        programs.sort_by(|a, b| all_calls(b, b.seconds).total_cmp(&all_calls(a, a.seconds)));
        let (shown, rest) = programs.split_at(programs.len().min(PROGRAMS_SHOWN));
        let describe = |program: &&Program| {
            row![
                program.name,
                program.calls,
                seconds(program.seconds),
                seconds(all_calls(program, program.seconds)),
                percent(program.utilisation(&self.hardware)),
                bytes(program.peak_hbm_bytes as f64),
            ]
        };
        let mut rows: Vec<_> = shown.iter().map(describe).collect();
        if !rest.is_empty() {
            let calls = rest.iter().fold(0u64, |sum, program| sum.saturating_add(program.calls));
            let time = rest.iter().map(|program| all_calls(program, program.seconds)).sum();
            rows.push(row![format!("{} more", rest.len()), calls, "", seconds(time)]);
        }
        let header = row!["program", "calls", "time a call", "in all", "utilisation", "peak HBM"];
        headed("<>>>>>", header, rows)
    }

    /// The time of all calls of all programs, summed by `key`, longest first, with its share.
    fn time_by<'a, K: Eq + std::hash::Hash>(&'a self, key: fn(&'a Op) -> K) -> Vec<(K, f64, f64)> {
        let mut times = IndexMap::<K, f64>::new();
        for program in &self.programs {
            for op in program.ops.iter().filter(|op| op.seconds > 0.0) {
                *times.entry(key(op)).or_default() += all_calls(program, op.seconds);
            }
        }
        times.sort_by(|_, a, _, b| b.total_cmp(a));
        let total: f64 = times.values().sum();
        times.into_iter().map(|(key, time)| (key, time, time / total)).collect()
    }

    fn kinds_table(&self) -> String {
        let kinds = self.time_by(|op| (op.kind.as_str(), op.in_flight_seconds > 0.0));
        let (shown, rest) = kinds.split_at(kinds.len().min(KINDS_SHOWN));
        let line = |label: &str, time: f64, share: f64| {
            row![label, seconds(time), percent(share), "#".repeat((share * 30.0).round() as usize)]
        };
        let mut rows = Vec::new();
        for &((kind, is_transfer), time, share) in shown {
            let prefix = if is_transfer { "waiting for " } else { "" };
            rows.push(line(&format!("{prefix}{}", kind.replace('_', " ")), time, share));
        }
        if !rest.is_empty() {
            rows.push(line(
                "the rest",
                rest.iter().map(|k| k.1).sum(),
                rest.iter().map(|k| k.2).sum(),
            ));
        }
        let hidden: f64 = self.programs.iter().map(|p| all_calls(p, p.overlapped_seconds)).sum();
        let mut text = table("<>><", &rows);
        if hidden > 0.0 {
            text += &format!("  Compute hides another {} of communication.\n", seconds(hidden));
        }
        text
    }

    fn ops_table(&self) -> String {
        let ops = self.time_by(|op| (op.name.as_str(), op.source.as_ref()));
        let rows = ops.iter().take(OPS_SHOWN).map(|&((name, source), time, share)| {
            let place = source.map(|source| format!("{}:{}", source.file, source.line));
            row![seconds(time), percent(share), name, place.unwrap_or_default()]
        });
        if ops.len() > 1 { table(">><<", &rows.collect::<Vec<_>>()) } else { String::new() }
    }

    fn axes_table(&self) -> String {
        let rows = self.network.axes.iter().map(|axis| {
            let (mean, peak) = (percent(axis.utilisation), percent(axis.peak_utilisation));
            row![axis.axis, bytes(axis.bytes), mean, peak]
        });
        headed("<>>>", row!["links", "carried", "busy", "busiest"], rows.collect())
    }

    /// Empty when the load is even, since any link would then do.
    fn links_table(&self) -> String {
        if self.network.axes.iter().all(|axis| axis.peak_utilisation < 1.05 * axis.utilisation) {
            return String::new();
        }
        let rows = self.network.hottest_links.iter().take(LINKS_SHOWN).map(|link| {
            let ends = format!("{} to {}", link.from, link.to);
            row![link.axis, ends, bytes(link.bytes), percent(link.utilisation)]
        });
        table("<<>>", &rows.collect::<Vec<_>>())
    }
}

fn all_calls(program: &Program, seconds_a_call: f64) -> f64 {
    program.calls as f64 * seconds_a_call
}

/// A table under its header, or nothing when it has no rows.
fn headed(alignment: &str, header: Vec<String>, mut rows: Vec<Vec<String>>) -> String {
    if !rows.is_empty() {
        rows.insert(0, header);
    }
    table(alignment, &rows)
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
  matmul                  30 ms  75.0%  #######################
  waiting for all gather  10 ms  25.0%  ########

Slowest ops
  30 ms  75.0%  matmul      model.py:88
  10 ms  25.0%  all_gather
";
        assert_eq!(record.summary(), expected);
    }
}
