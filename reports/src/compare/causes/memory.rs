//! Says why a program's peak of HBM changed.

use indexmap::IndexMap;

use super::{Cause, Finding, subject};
use crate::compare::matching::{Family, Pairing};
use crate::text::bytes;
use crate::{Memory, Program, Source};

/// Gives the change of the peak to a lost donation, and the rest to the finding that explains it.
pub(super) fn explain<'a>(
    family: &Family,
    [base, head]: [&'a Program; 2],
    pairing: &Pairing<'a>,
    findings: &mut Vec<Finding>,
) {
    let mut rest = head.peak_hbm_bytes as f64 - base.peak_hbm_bytes as f64;
    if let Some(lost) = lost_donation(family, &base.memory, &head.memory) {
        rest = (rest - lost.hbm_bytes).max(rest.min(0.0));
        findings.push(lost);
    }
    if rest == 0.0 {
        return;
    }
    let source = line_that_moved_most(&base.memory, &head.memory, pairing, rest.signum());
    if let Some(finding) = likeliest_cause(findings, source, rest) {
        finding.hbm_bytes += rest;
        return;
    }
    let direction = if rest > 0.0 { "more" } else { "less" };
    let text = format!("{} holds {direction} at the peak", subject(source, family));
    let finding = Finding::new(Cause::LargerBuffers, family, text);
    findings.push(Finding { source: source.cloned(), hbm_bytes: rest, ..finding });
}

fn lost_donation(family: &Family, base: &Memory, head: &Memory) -> Option<Finding> {
    let unaliased = |it: &Memory| it.output_bytes as f64 - it.aliased_bytes as f64;
    let lost = (base.aliased_bytes as f64 - head.aliased_bytes as f64)
        .min(unaliased(head) - unaliased(base));
    if lost <= 0.0 {
        return None;
    }
    let was_donated =
        |name: &str| base.buffers.iter().any(|it| it.name == name && it.kind == "donated argument");
    let kept = head.buffers.iter().find(|it| it.kind == "argument" && was_donated(&it.name));
    let example = kept.map(|it| format!(", such as {}", it.name)).unwrap_or_default();
    let text =
        format!("{} no longer reuses {} of donated arguments{example}", family.name(), bytes(lost));
    Some(Finding { hbm_bytes: lost, ..Finding::new(Cause::LostDonation, family, text) })
}

/// The line whose buffers grew the most, or with a negative `sign`, shrank.
fn line_that_moved_most<'a>(
    base: &'a Memory,
    head: &'a Memory,
    pairing: &Pairing<'a>,
    sign: f64,
) -> Option<&'a Source> {
    let mut growth = IndexMap::<_, f64>::new();
    for buffer in &head.buffers {
        *growth.entry(buffer.source.as_ref()).or_default() += sign * buffer.bytes as f64;
    }
    for buffer in &base.buffers {
        let source = buffer.source.as_ref().map(|it| pairing.in_head(it));
        *growth.entry(source).or_default() -= sign * buffer.bytes as f64;
    }
    growth.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0
}

/// The largest change in time that would also change the peak by `bytes`, mostly at `source`.
fn likeliest_cause<'f>(
    findings: &'f mut [Finding],
    source: Option<&Source>,
    bytes: f64,
) -> Option<&'f mut Finding> {
    // A collective that reshards an array is the cause of the larger tiles that follow it.
    let is_resharded =
        findings.iter().any(|it| it.cause == Cause::Sharding && it.seconds * bytes > 0.0);
    let explains = |it: &Finding| match it.cause {
        Cause::NewCollective if is_resharded && bytes > 0.0 => true,
        Cause::Recomputation => it.seconds * bytes < 0.0,
        Cause::Precision | Cause::Padding | Cause::Shapes | Cause::Sharding => {
            it.seconds * bytes > 0.0
        }
        Cause::NewCollective | Cause::NewWork | Cause::RemovedWork => {
            source.is_some() && it.source.as_ref() == source
        }
        _ => false,
    };
    let candidates = findings.iter_mut().filter(|it| explains(it));
    candidates.max_by(|a, b| a.seconds.abs().total_cmp(&b.seconds.abs()))
}
