//! A comparison in words: its headline, its document, and JUnit.

use askama::Template;
use itertools::Itertools;

use super::{Cause, Change, Comparison, Finding, ProgramChange};
use crate::Document;
use crate::document::{Block, Cell, cells};
use crate::text::{bytes, metric, number, percent, printable, seconds};

const FINDINGS_SHOWN: usize = 10;
const IMPROVEMENTS_SHOWN: usize = 3;
const ROWS_SHOWN: usize = 15;

#[derive(Template)]
#[template(path = "junit.xml")]
struct Junit<'a> {
    comparison: &'a Comparison,
    failures: usize,
    details: String,
}

/// `The run is 7% slower and needs 1.2 GiB more, because model.py:88 has a new all-gather.`
pub(super) fn headline(
    incomparable: &[String],
    findings: &[Finding],
    time: Option<Change>,
    memory: Option<Change>,
) -> String {
    if !incomparable.is_empty() {
        return "These runs differ in more than their code, so no line is blamed.".to_owned();
    }
    let (time, memory) = (time.filter(|it| !it.is_none()), memory.filter(|it| !it.is_none()));
    let pace = time.map(|it| {
        format!(
            "is {} {}",
            percent(it.relative().abs()),
            if it.head > it.base { "slower" } else { "faster" }
        )
    });
    let room = memory.map(|it| {
        format!(
            "needs {} {} HBM",
            bytes(it.difference().abs()),
            if it.head > it.base { "more" } else { "less" }
        )
    });
    let effect = pace.into_iter().chain(room).join(" and ");
    let recompiles = findings.first().is_some_and(|it| it.cause == Cause::Recompile);
    let is_worse = recompiles || [time, memory].into_iter().flatten().any(|it| it.head > it.base);
    let reason = if is_worse { findings.first() } else { findings.last() };
    match (effect.is_empty(), reason) {
        (true, Some(finding)) if recompiles => {
            format!("Time and memory are the same, but {}.", finding.text)
        }
        (true, _) => "Time and memory are the same.".to_owned(),
        (false, Some(finding)) => format!("The run {effect}, because {}.", finding.text),
        (false, None) => format!("The run {effect}."),
    }
}

impl Comparison {
    pub fn document(&self) -> Document {
        let mut document = Document::new(self.headline.clone());
        document.add("What differs", [Block::list(&self.incomparable, ROWS_SHOWN)]);
        let checks = self.checks.iter().sorted_by_key(|check| check.passed).take(ROWS_SHOWN);
        let checks = checks
            .map(|it| cells![if it.passed { "passed" } else { "FAILED" }, &it.name, &it.detail]);
        document.add("Gates", [Block::table("<<<", &[], checks)]);
        document.add("Causes", self.causes());
        document.add("Lines", [self.lines()]);
        document.add("Programs that changed", [self.programs_table()]);
        let metrics = self.metrics.iter().map(|(name, change)| {
            let [(label, base), (_, head)] =
                [change.base, change.head].map(|it| metric(name, &it.into()));
            cells![label, base, head, relative(*change)]
        });
        document.add("Metrics", [Block::table("<>>>", &["", "base", "head", "change"], metrics)]);
        document
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("plain data") + "\n"
    }

    /// Each gate is a test case.
    pub fn to_junit(&self) -> String {
        let failures = self.checks.iter().filter(|check| !check.passed).count();
        let junit = Junit { comparison: self, failures, details: self.document().to_text() };
        junit.render().expect("the template only prints").split('\n').map(printable).join("\n")
    }

    fn causes(&self) -> [Option<Block>; 2] {
        let left_out = self.findings.len().saturating_sub(FINDINGS_SHOWN + IMPROVEMENTS_SHOWN);
        let (worst, rest) = self.findings.split_at(self.findings.len().min(FINDINGS_SHOWN));
        let row = |it: &Finding| {
            cells![
                signed(it.seconds, seconds),
                signed(it.hbm_bytes, bytes),
                signed(it.sent_bytes, bytes),
                &it.program,
                &it.text
            ]
        };
        let table = Block::table(
            ">>><<",
            &["time", "HBM", "sent", "program", "what happened"],
            worst.iter().chain(&rest[left_out..]).map(row),
        );
        [
            table,
            (left_out > 0)
                .then(|| Block::Note(format!("{left_out} smaller changes are left out."))),
        ]
    }

    /// The net change of each line, whatever its causes.
    fn lines(&self) -> Option<Block> {
        let changes = self.findings.iter().flat_map(|finding| &finding.lines);
        let by_line = changes.filter_map(|it| Some((it.source.as_ref()?, it))).into_grouping_map();
        let sums = by_line.fold((0.0, 0.0), |sums: (f64, f64), _, it| {
            (sums.0 + it.seconds, sums.1 + it.sent_bytes)
        });
        let largest = sums.into_iter().k_largest_by(FINDINGS_SHOWN, |(a_line, a), (b_line, b)| {
            a.0.abs()
                .total_cmp(&b.0.abs())
                .then_with(|| (&b_line.file, b_line.line).cmp(&(&a_line.file, a_line.line)))
        });
        let rows = largest
            .map(|(line, (time, sent))| cells![signed(time, seconds), signed(sent, bytes), line]);
        Block::table(">><", &["time", "sent", "line"], rows)
    }

    fn programs_table(&self) -> Option<Block> {
        let effect = |it: &ProgramChange| it.added_seconds().abs();
        let rows = self
            .programs
            .iter()
            .k_largest_by(ROWS_SHOWN, |a, b| effect(a).total_cmp(&effect(b)))
            .map(|it| {
                let name = if it.name == it.base_name {
                    it.name.clone()
                } else {
                    format!("{} (was {})", it.name, it.base_name)
                };
                let both = |change: Change, print: fn(f64) -> String| match change.is_none() {
                    true => Cell::of(change.head, print),
                    false => Cell::of(change.head, |head| {
                        format!("{} to {}", print(change.base), print(head))
                    }),
                };
                cells![
                    name,
                    both(it.calls, number),
                    both(it.compiles, number),
                    both(it.seconds, seconds),
                    relative(it.seconds),
                    both(it.peak_hbm_bytes, bytes),
                    both(it.sent_bytes, bytes)
                ]
            });
        Block::table(
            "<>>>>>>",
            &["program", "calls", "compiles", "time a call", "change", "peak HBM", "sent a call"],
            rows,
        )
    }
}

fn signed(amount: f64, print: fn(f64) -> String) -> Cell {
    Cell::of(amount, |it| {
        if it == 0.0 {
            String::new()
        } else {
            format!("{}{}", if it > 0.0 { '+' } else { '-' }, print(it.abs()))
        }
    })
}

fn relative(change: Change) -> Cell {
    Cell::of(change.relative(), |it| {
        if change.is_none() || !it.is_finite() { String::new() } else { signed_percent(it) }
    })
}

pub(super) fn signed_percent(fraction: f64) -> String {
    format!("{:+.2}%", fraction * 100.0)
}
