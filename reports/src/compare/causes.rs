//! Says why each op of a program changed, and sums the changes by cause and by line.

mod memory;
mod wording;

use indexmap::IndexMap;
use serde::Serialize;

use super::matching::{Family, Pairing, Weighted, dims, is_recomputation};
use super::{Change, ProgramChange};
use crate::text::counted;
use crate::{Op, Source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NewCollective,
    LostDonation,
    Padding,
    Recompile,
    Precision,
    /// The same array is split over fewer or more devices.
    Sharding,
    Shapes,
    Recomputation,
    /// A program, or an op in a loop, runs another number of times.
    Repeats,
    NewWork,
    RemovedWork,
    LargerBuffers,
    /// The same work is fused, placed or overlapped differently, because of something else.
    Schedule,
}

/// One cause in one program. Figures are the head's less the base's, over all the head's calls.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub cause: Cause,
    pub program: String,
    /// The line that changed the most.
    pub source: Option<Source>,
    /// A clause that says what happened there.
    pub text: String,
    pub seconds: f64,
    pub hbm_bytes: f64,
    pub sent_bytes: f64,
    pub compiles: f64,
    /// The largest first.
    pub lines: Vec<LineChange>,
}

#[derive(Debug, Serialize)]
pub struct LineChange {
    pub source: Option<Source>,
    pub seconds: f64,
    pub sent_bytes: f64,
}

/// An op that changed.
struct Changed<'a> {
    sides: [Option<&'a Op>; 2],
    source: Option<&'a Source>,
    seconds: f64,
    sent_bytes: f64,
}

impl Finding {
    fn new(cause: Cause, family: &Family, text: String) -> Self {
        let (seconds, hbm_bytes, sent_bytes, compiles, lines) = Default::default();
        Self {
            cause,
            program: family.name().to_owned(),
            source: None,
            text,
            seconds,
            hbm_bytes,
            sent_bytes,
            compiles,
            lines,
        }
    }
}

pub(super) fn explain(family: &Family) -> Vec<Finding> {
    let (change, name) = (family.change(), family.name());
    let (base_calls, head_calls) = (change.calls.base, change.calls.head);
    let [Some(base), Some(head)] = family.fullest() else {
        return vec![added_or_removed(family, &change)];
    };
    let pairing = family.pair_ops();
    let mut findings = explain_ops(family, &pairing, head_calls);
    memory::explain(family, [base, head], &pairing, &mut findings);
    if !change.calls.is_none() {
        let text =
            format!("{name} is called {}, not {base_calls}", counted(head_calls as u64, "time"));
        findings.push(Finding {
            seconds: change.calls.difference() * change.seconds.base,
            ..Finding::new(Cause::Repeats, family, text)
        });
    }
    if change.compiles.difference() > 0.0 {
        let text = format!(
            "{name} is compiled {} times, not {}",
            change.compiles.head, change.compiles.base
        );
        findings.push(Finding {
            compiles: change.compiles.difference(),
            ..Finding::new(Cause::Recompile, family, text)
        });
    }
    findings
}

fn added_or_removed(family: &Family, change: &ProgramChange) -> Finding {
    let (cause, text) = match change.calls.head > 0.0 {
        true => (Cause::NewWork, "is new"),
        false => (Cause::RemovedWork, "no longer runs"),
    };
    let ops = family.sides[1].iter().flat_map(|it| &it.ops);
    let slowest = ops.max_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Finding {
        seconds: change.added_seconds(),
        source: slowest.and_then(|op| op.source.clone()),
        compiles: change.compiles.difference(),
        ..Finding::new(cause, family, format!("{} {text}", family.name()))
    }
}

fn explain_ops(family: &Family, pairing: &Pairing, calls: f64) -> Vec<Finding> {
    let mut groups = IndexMap::<_, Vec<Changed>>::new();
    for pair in &pairing.pairs {
        let difference = |of: fn(&Op) -> f64| {
            let [base, head] =
                pair.map(|side| side.map_or(0.0, |Weighted { op, weight }| of(op) * weight));
            if (Change { base, head }).is_none() { 0.0 } else { calls * (head - base) }
        };
        let (seconds, sent_bytes) =
            (difference(|op| op.seconds), difference(|op| op.collective_bytes as f64));
        if seconds == 0.0 && sent_bytes == 0.0 {
            continue;
        }
        let sides = pair.map(|side| side.map(|it| it.op));
        let source = match sides {
            [_, Some(head)] => head.source.as_ref(),
            [base, None] => base.and_then(|op| op.source.as_ref()).map(|it| pairing.in_head(it)),
        };
        let cause = cause_of(sides);
        // One edit changes the types or shapes of many lines, but new work is each line's own.
        let is_per_line =
            matches!(cause, Cause::NewCollective | Cause::NewWork | Cause::RemovedWork);
        groups.entry((cause, source.filter(|_| is_per_line))).or_default().push(Changed {
            sides,
            source,
            seconds,
            sent_bytes,
        });
    }
    groups.into_iter().map(|((cause, _), changes)| sum_up(cause, family, &changes)).collect()
}

fn cause_of(sides: [Option<&Op>; 2]) -> Cause {
    let (base, head) = match sides {
        [Some(base), Some(head)] => (base, head),
        [None, Some(op)] | [Some(op), None] if is_recomputation(op) => return Cause::Recomputation,
        [None, Some(op)] if op.in_flight_seconds > 0.0 => return Cause::NewCollective,
        [None, _] => return Cause::NewWork,
        [_, None] => return Cause::RemovedWork,
    };
    let dtype = |op: &Op| op.tile.split('[').next().map(str::to_owned);
    if base.precision != head.precision || dtype(base) != dtype(head) {
        Cause::Precision
    } else if base.shape == head.shape && dims(&base.tile) != dims(&head.tile) {
        Cause::Sharding
    } else if (waste(head) - waste(base)).abs() > 0.02 {
        Cause::Padding
    } else if base.shape != head.shape
        || (base.calls == head.calls && base.mxu_flops != head.mxu_flops)
    {
        Cause::Shapes
    } else if base.calls != head.calls {
        Cause::Repeats
    } else {
        Cause::Schedule
    }
}

/// The share of an op's work that goes on padding, or on further passes of the matrix units.
fn waste(op: &Op) -> f64 {
    if op.mxu_flops > 0.0 { op.padding.max(1.0 - op.flops / op.mxu_flops) } else { op.padding }
}

fn sum_up(cause: Cause, family: &Family, changes: &[Changed]) -> Finding {
    let mut lines = IndexMap::<_, LineChange>::new();
    for change in changes {
        let line = lines.entry(change.source).or_insert_with(|| LineChange {
            source: change.source.cloned(),
            seconds: 0.0,
            sent_bytes: 0.0,
        });
        (line.seconds, line.sent_bytes) =
            (line.seconds + change.seconds, line.sent_bytes + change.sent_bytes);
    }
    let (seconds, sent_bytes) =
        lines.values().fold((0.0, 0.0), |sums, it| (sums.0 + it.seconds, sums.1 + it.sent_bytes));
    let size = |seconds_of_part: f64, sent: f64| (seconds_of_part * seconds.signum(), sent.abs());
    let order = |a: (f64, f64), b: (f64, f64)| b.0.total_cmp(&a.0).then(b.1.total_cmp(&a.1));
    lines.sort_by(|_, a, _, b| order(size(a.seconds, a.sent_bytes), size(b.seconds, b.sent_bytes)));
    let (&source, _) = lines.first().expect("a group is never empty");
    let there = changes.iter().filter(|change| change.source == source);
    let largest = there
        .min_by(|a, b| order(size(a.seconds, a.sent_bytes), size(b.seconds, b.sent_bytes)))
        .expect("its line has one");

    let subject = subject(source, family);
    let text = wording::clause(subject, cause, largest.sides, lines.len() - 1);
    Finding {
        source: source.cloned(),
        seconds,
        sent_bytes,
        lines: lines.into_values().collect(),
        ..Finding::new(cause, family, text)
    }
}

/// What a finding is said of: its line, or else its program.
fn subject(source: Option<&Source>, family: &Family) -> String {
    source.map_or_else(|| family.name().to_owned(), ToString::to_string)
}

/// Orders findings by the share of the base's time or memory that they add. What only follows from
/// other changes counts for less, and a recompile for more than all else.
pub(super) fn rank(findings: &mut [Finding], base_seconds: f64, base_bytes: f64) {
    let harm = |it: &Finding| {
        let shares =
            [it.seconds / base_seconds.max(f64::MIN_POSITIVE), it.hbm_bytes / base_bytes.max(1.0)];
        let worst =
            shares.into_iter().filter(|&share| share != 0.0).reduce(f64::max).unwrap_or(0.0);
        match it.cause {
            Cause::Recompile => f64::INFINITY,
            Cause::Schedule | Cause::LargerBuffers => worst / 4.0,
            _ => worst,
        }
    };
    findings.sort_by(|a, b| harm(b).total_cmp(&harm(a)));
}
