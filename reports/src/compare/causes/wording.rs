//! What happened to an op, in the words of a finding.

use super::{Cause, waste};
use crate::Op;
use crate::text::{counted, percent};

/// `sides` is the op that changed the most, and `subject` its line.
pub(super) fn clause(
    mut subject: String,
    cause: Cause,
    sides: [Option<&Op>; 2],
    other_lines: usize,
) -> String {
    if let (Cause::NewCollective, Some(caller)) =
        (cause, sides[1].and_then(|op| op.caller.as_ref()))
    {
        subject += &format!(", called from {caller},");
    }
    let clause = format!("{subject} {}", predicate(cause, sides));
    match other_lines {
        0 => clause,
        _ => format!("{clause} (with {})", counted(other_lines as u64, "other line")),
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
            let [before, after] = [before, now].map(|op| percent(waste(op)));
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
