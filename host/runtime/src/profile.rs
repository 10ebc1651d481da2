//! Sums a program's launches into its entry in a run record.
//!
//! Sums are whole picoseconds, so the entry does not depend on the order of the launches.

use std::sync::Arc;

use itertools::{Itertools, izip};
use tpusim_compiler::{Compiled, OpSummary};
use tpusim_core::{SimTime, TagTime, Timing, Traffic};
use tpusim_ir::Module;
use tpusim_reports::{Op, Program, Record, Source};

pub struct Profile {
    /// The entry without times, and with each op's figures for one execution.
    template: Program,
    assumptions: Vec<String>,
    sums: Timing,
    /// The latest timing and how many launches in a row took it; not yet in `sums`.
    streak: Option<(Arc<Timing>, u64)>,
}

impl Profile {
    pub fn new(module: &Module, compiled: &Compiled) -> Self {
        let template = Program {
            name: module.name.clone(),
            devices: (module.partition_count * module.replica_count) as u32,
            peak_hbm_bytes: compiled.memory.peak.0,
            ops: compiled.ops.iter().map(|summary| describe(module, summary)).collect(),
            ..Program::default()
        };
        let assumptions = compiled.assumptions.iter().chain(&compiled.warnings).cloned().collect();
        Self { template, assumptions, sums: Timing::default(), streak: None }
    }

    /// Adds a launch. Returns whether it changed more than the number of calls.
    pub fn add(&mut self, timing: &Arc<Timing>) -> bool {
        self.template.calls += 1;
        match &mut self.streak {
            Some((latest, count)) if Arc::ptr_eq(latest, timing) || latest == timing => {
                *count += 1;
                *count < self.template.calls
            }
            streak => {
                if let Some((earlier, count)) = streak.replace((timing.clone(), 1)) {
                    add_to(&mut self.sums, &earlier, count);
                }
                true
            }
        }
    }

    /// Returns whether the assumption is new.
    pub fn assume(&mut self, assumption: String) -> bool {
        let is_new = !self.assumptions.contains(&assumption);
        self.assumptions.extend(is_new.then_some(assumption));
        is_new
    }

    pub fn calls(&self) -> u64 {
        self.template.calls
    }

    pub fn assumptions(&self) -> &[String] {
        &self.assumptions
    }

    /// The sums over all launches.
    pub fn totals(&self) -> Timing {
        let mut totals = self.sums.clone();
        self.streak.iter().for_each(|(timing, count)| add_to(&mut totals, timing, *count));
        totals
    }

    /// The mean launch.
    pub fn program(&self) -> Program {
        let (totals, calls) = (self.totals(), self.calls().max(1));
        let mean = |time: SimTime| SimTime(time.0 / u128::from(calls)).seconds();
        let ran = izip!(&self.template.ops, &totals.tags).filter(|(_, sums)| sums.count > 0);
        let op = |(op, sums): (&Op, &TagTime)| {
            let executions = sums.count as f64 / calls as f64;
            Op {
                calls: sums.count.div_ceil(calls),
                seconds: mean(sums.time),
                in_flight_seconds: mean(sums.in_flight),
                flops: op.flops * executions,
                hbm_bytes: (op.hbm_bytes as f64 * executions) as u64,
                collective_bytes: (op.collective_bytes as f64 * executions) as u64,
                ..op.clone()
            }
        };
        let ops = ran.map(op).collect_vec();
        Program {
            name: self.template.name.clone(),
            seconds: mean(totals.total),
            compute_seconds: mean(totals.compute),
            exposed_seconds: mean(totals.exposed),
            overlapped_seconds: mean(totals.overlapped),
            flops: ops.iter().map(|op| op.flops).fold(0.0, |sum, flops| sum + flops),
            ops,
            ..self.template
        }
    }
}

fn describe(module: &Module, summary: &OpSummary) -> Op {
    let location = &module[summary.location];
    let source = Source { file: location.file.to_string(), line: location.line };
    Op {
        name: if location.name.is_empty() { summary.kind } else { &location.name }.to_owned(),
        kind: summary.kind.to_owned(),
        source: (!source.file.is_empty()).then_some(source),
        flops: summary.flops,
        hbm_bytes: summary.hbm_bytes.0,
        collective_bytes: summary.sent_bytes.0,
        ..Op::default()
    }
}

fn add_to(sums: &mut Timing, timing: &Timing, count: u64) {
    let add = |sum: &mut SimTime, time: SimTime| sum.0 += time.0 * u128::from(count);
    add(&mut sums.total, timing.total);
    add(&mut sums.compute, timing.compute);
    add(&mut sums.exposed, timing.exposed);
    add(&mut sums.overlapped, timing.overlapped);
    sums.tags.resize(sums.tags.len().max(timing.tags.len()), TagTime::default());
    for (sum, tag) in izip!(&mut sums.tags, &timing.tags) {
        sum.count = sum.count.saturating_add(tag.count.saturating_mul(count));
        add(&mut sum.time, tag.time);
        add(&mut sum.in_flight, tag.in_flight);
    }
    Traffic::add(&mut sums.traffic, &timing.traffic, count);
}

/// Sets the metrics of a record of launched programs, and drops repeated assumptions.
pub fn finish_record(record: &mut Record) {
    // Threads and processes launch in no fixed order, so the record takes its own.
    let total = |program: &Program| program.seconds * program.calls as f64;
    record.programs.sort_by(|a, b| total(b).total_cmp(&total(a)).then_with(|| a.name.cmp(&b.name)));
    let programs = &record.programs;
    let seconds = programs.iter().fold(0.0, |sum, it| sum + total(it));
    let launches: u64 = programs.iter().map(|program| program.calls).sum();
    let peak = programs.iter().map(|program| program.peak_hbm_bytes).max().unwrap_or(0);
    record.set_metric("seconds", seconds);
    record.set_metric("peak_hbm_bytes", peak);
    record.set_metric("fits", peak <= record.hardware.device_hbm_bytes);
    record.set_metric("launches", launches);
    record.assumptions = std::mem::take(&mut record.assumptions).into_iter().unique().collect();
}
