//! Says why each op of a program changed, and sums the changes by cause and by line.

use indexmap::IndexMap;
use itertools::Itertools;
use serde::Serialize;

use super::matching::{Family, Pairing, Weighted, dims, is_recomputation};
use crate::text::counted;
use crate::{Op, Program, Source};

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
        let (cause, text) = if head_calls > 0.0 {
            (Cause::NewWork, "is new")
        } else {
            (Cause::RemovedWork, "no longer runs")
        };
        let slowest = family.sides[1]
            .iter()
            .flat_map(|it| &it.ops)
            .max_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let seconds = head_calls * change.seconds.head - base_calls * change.seconds.base;
        let source = slowest.and_then(|op| op.source.clone());
        return vec![Finding {
            seconds,
            source,
            compiles: change.compiles.difference(),
            ..Finding::new(cause, family, format!("{name} {text}"))
        }];
    };
    let pairing = family.pair_ops();
    let mut findings = explain_ops(family, &pairing, head_calls);
    explain_memory(family, [base, head], &pairing, &mut findings);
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

fn explain_ops(family: &Family, pairing: &Pairing, calls: f64) -> Vec<Finding> {
    let mut groups = IndexMap::<_, Vec<Changed>>::new();
    for pair in &pairing.pairs {
        let difference = |of: fn(&Op) -> f64| {
            let [base, head] =
                pair.map(|side| side.map_or(0.0, |Weighted { op, weight }| of(op) * weight));
            if (super::Change { base, head }).is_none() { 0.0 } else { calls * (head - base) }
        };
        let (seconds, sent_bytes) =
            (difference(|op| op.seconds), difference(|op| op.collective_bytes as f64));
        if seconds == 0.0 && sent_bytes == 0.0 {
            continue;
        }
        let sides = pair.map(|side| side.map(|it| it.op));
        let source = match sides {
            [_, Some(head)] => head.source.as_ref(),
            [base, None] => base
                .and_then(|op| op.source.as_ref())
                .map(|it| pairing.lines.get(it).map_or(it, |moved| *moved)),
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

    let subject = source.map_or_else(|| family.name().to_owned(), ToString::to_string);
    let caller = largest.sides[1].and_then(|op| op.caller.as_ref());
    let subject = match caller.filter(|_| cause == Cause::NewCollective) {
        Some(caller) => format!("{subject}, called from {caller},"),
        None => subject,
    };
    let others = if lines.len() > 1 {
        format!(" (with {})", counted(lines.len() as u64 - 1, "other line"))
    } else {
        String::new()
    };
    let text = format!("{subject} {}{others}", predicate(cause, largest.sides));
    Finding {
        source: source.cloned(),
        seconds,
        sent_bytes,
        lines: lines.into_values().collect(),
        ..Finding::new(cause, family, text)
    }
}

fn predicate(cause: Cause, [base, head]: [Option<&Op>; 2]) -> String {
    let now = head.or(base).expect("a change has a side");
    let (before, Op { kind, tile, .. }) = (base.unwrap_or(now), now);
    match cause {
        Cause::NewCollective => {
            let axes =
                if now.axes.is_empty() { String::new() } else { format!(" over {}", now.axes) };
            let reason =
                if now.reason.is_empty() { String::new() } else { format!(" ({})", now.reason) };
            format!("has a new {kind} of {tile}{axes}{reason}")
        }
        Cause::Precision if before.precision != now.precision => {
            format!("now multiplies {} instead of {}", now.precision, before.precision)
        }
        Cause::Precision => format!("now computes {tile} instead of {}", before.tile),
        Cause::Sharding => format!(
            "is sharded differently: each device now computes {tile} instead of {}",
            before.tile
        ),
        Cause::Padding => {
            let [before, after] = [before, now].map(|op| crate::text::percent(waste(op)));
            format!("spends {after} of its {kind} of {} on padding instead of {before}", now.shape)
        }
        Cause::Shapes if before.shape == now.shape => {
            format!("has its {kind} of {} with other operands", now.shape)
        }
        Cause::Shapes => format!("now computes {} instead of {}", now.shape, before.shape),
        Cause::Recomputation if head.is_some() => {
            "is now recomputed in the backward pass".to_owned()
        }
        Cause::Recomputation => {
            "is no longer recomputed in the backward pass, so its results are kept".to_owned()
        }
        Cause::Repeats => {
            format!("runs its {kind} {} instead of {}", counted(now.calls, "time"), before.calls)
        }
        Cause::NewWork => format!("has a new {kind} of {tile}"),
        Cause::RemovedWork => format!("no longer has its {kind} of {tile}"),
        _ => format!("has the same {kind}, fused or overlapped differently"),
    }
}

/// Gives the change of the peak to a lost donation, and the rest to the finding that explains it.
fn explain_memory(
    family: &Family,
    [base, head]: [&Program; 2],
    pairing: &Pairing,
    findings: &mut Vec<Finding>,
) {
    let mut rest = head.peak_hbm_bytes as f64 - base.peak_hbm_bytes as f64;
    let unaliased = |it: &Program| it.memory.output_bytes as f64 - it.memory.aliased_bytes as f64;
    let lost = (base.memory.aliased_bytes as f64 - head.memory.aliased_bytes as f64)
        .min(unaliased(head) - unaliased(base));
    if lost > 0.0 {
        let was_donated = |name: &&String| {
            base.memory.buffers.iter().any(|it| it.name == **name && it.kind == "donated argument")
        };
        let kept = head
            .memory
            .buffers
            .iter()
            .filter(|it| it.kind == "argument")
            .map(|it| &it.name)
            .find(was_donated);
        let example = kept.map(|name| format!(", such as {name}")).unwrap_or_default();
        let text = format!(
            "{} no longer reuses {} of donated arguments{example}",
            family.name(),
            crate::text::bytes(lost)
        );
        findings
            .push(Finding { hbm_bytes: lost, ..Finding::new(Cause::LostDonation, family, text) });
        rest = (rest - lost).max(rest.min(0.0));
    }
    if rest == 0.0 {
        return;
    }
    let mut growth = IndexMap::<Option<&Source>, f64>::new();
    for (program, sign) in [(head, 1.0), (base, -1.0)] {
        for buffer in &program.memory.buffers {
            let source = buffer
                .source
                .as_ref()
                .map(|it| pairing.lines.get(it).filter(|_| sign < 0.0).map_or(it, |moved| *moved));
            *growth.entry(source).or_default() += sign * rest.signum() * buffer.bytes as f64;
        }
    }
    let source =
        growth.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).and_then(|(source, _)| source);
    // A collective that reshards an array is the cause of the larger tiles that follow it.
    let is_resharded =
        findings.iter().any(|it| it.cause == Cause::Sharding && it.seconds * rest > 0.0);
    let explains = |it: &Finding| match it.cause {
        Cause::NewCollective if is_resharded && rest > 0.0 => true,
        Cause::Recomputation => it.seconds * rest < 0.0,
        Cause::Precision | Cause::Padding | Cause::Shapes | Cause::Sharding => {
            it.seconds * rest > 0.0
        }
        Cause::NewCollective | Cause::NewWork | Cause::RemovedWork => {
            source.is_some() && it.source.as_ref() == source
        }
        _ => false,
    };
    match findings
        .iter_mut()
        .filter(|it| explains(it))
        .max_by(|a, b| a.seconds.abs().total_cmp(&b.seconds.abs()))
    {
        Some(finding) => finding.hbm_bytes += rest,
        None => {
            let subject = source.map_or_else(|| family.name().to_owned(), ToString::to_string);
            let text =
                format!("{subject} holds {} at the peak", if rest > 0.0 { "more" } else { "less" });
            findings.push(Finding {
                source: source.cloned(),
                hbm_bytes: rest,
                ..Finding::new(Cause::LargerBuffers, family, text)
            });
        }
    }
}

/// Orders findings by the share of the base's time or memory that they add. What only follows from
/// other changes counts for less, and a recompile for more than all else.
pub(super) fn rank(findings: &mut Vec<Finding>, base_seconds: f64, base_bytes: f64) {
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
    *findings = findings.drain(..).sorted_by(|a, b| harm(b).total_cmp(&harm(a))).collect();
}
