//! Sums a program's launches into its entry in a run record.
//!
//! Sums are whole picoseconds, so the entry does not depend on the order of the launches.

mod template;

use std::sync::Arc;

use itertools::{Itertools, izip};
use tpusim_compiler::Compiled;
use tpusim_core::{SimTime, SpanKind, TagTime, Timing, Traffic};
use tpusim_ir::Module;
use tpusim_reports::{Lane, Op, Program, Span};

/// How many of its launches a program keeps the starts of.
const STARTS_KEPT: usize = 256;

pub struct Profile {
    /// The entry without times, and with each op's figures for one execution.
    template: Program,
    /// By tag.
    lanes: Vec<Lane>,
    assumptions: Vec<String>,
    sums: Timing,
    /// The latest timing and how many launches in a row took it; not yet in `sums`.
    streak: Option<(Arc<Timing>, u64)>,
}

impl Profile {
    pub fn new(module: &Module, compiled: &Compiled) -> Self {
        let (template, lanes) = (
            template::template(module, compiled),
            compiled.ops.iter().map(template::lane).collect(),
        );
        let assumptions = compiled.assumptions.iter().chain(&compiled.warnings).cloned().collect();
        Self { template, lanes, assumptions, sums: Timing::default(), streak: None }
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

    /// Notes that the program was compiled again.
    pub(crate) fn add_compile(&mut self) {
        self.template.compiles += 1;
    }

    pub(crate) fn add_start(&mut self, since_first_launch: SimTime) {
        let starts = &mut self.template.start_seconds;
        starts.extend((starts.len() < STARTS_KEPT).then(|| since_first_launch.seconds()));
    }

    /// Returns whether the assumption is new.
    pub(crate) fn assume(&mut self, assumption: String) -> bool {
        let is_new = !self.assumptions.contains(&assumption);
        self.assumptions.extend(is_new.then_some(assumption));
        is_new
    }

    pub(crate) fn calls(&self) -> u64 {
        self.template.calls
    }

    pub fn assumptions(&self) -> &[String] {
        &self.assumptions
    }

    /// The sums over all launches.
    pub(crate) fn totals(&self) -> Timing {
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
                mxu_flops: op.mxu_flops * executions,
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
            memory: self.template.memory.clone(),
            timeline: self.timeline(&totals),
            start_seconds: self.template.start_seconds.clone(),
            ..self.template
        }
    }

    /// That of the latest launch. The entry lists only the ops that ran, so they are renumbered.
    fn timeline(&self, totals: &Timing) -> Vec<Span> {
        let ran = totals.tags.iter().positions(|sums| sums.count > 0).collect_vec();
        let span = |span: &tpusim_core::Span| {
            let tag = span.tag.0 as usize;
            let lane = match span.kind {
                SpanKind::Compute => Lane::Compute,
                SpanKind::Wait => Lane::Wait,
                SpanKind::Transfer => self.lanes[tag],
            };
            Some(Span(
                ran.binary_search(&tag).ok()?,
                lane,
                span.start.seconds(),
                span.duration.seconds(),
                span.repeats,
            ))
        };
        self.streak.iter().flat_map(|(timing, _)| &timing.spans).filter_map(span).collect()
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
