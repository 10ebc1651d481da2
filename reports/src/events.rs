//! A record's timelines with their loops written out, for pictures and traces.

use crate::{Lane, Op, Program, Record, Span};

#[derive(Clone, Copy)]
pub(crate) struct Event<'a> {
    pub op: &'a Op,
    /// Among its program's ops.
    pub index: usize,
    pub lane: Lane,
    /// In seconds from the start of the call.
    pub start: f64,
    pub seconds: f64,
}

impl Lane {
    /// Whether it runs beside the device's own work, and may overlap others.
    pub(crate) fn is_transfer(self) -> bool {
        !matches!(self, Self::Compute | Self::Wait)
    }

    /// The number and name of the row that shows it.
    pub(crate) fn row(self) -> (u32, &'static str) {
        match self {
            Self::Compute | Self::Wait => (0, "device"),
            Self::Ici => (1, "ICI"),
            Self::Dcn => (2, "DCN"),
            Self::Host => (3, "host"),
        }
    }
}

/// The events of one call in the order of their starts; the first `limit` if there are more.
pub(crate) fn unroll(program: &Program, limit: usize) -> Vec<Event<'_>> {
    let mut events = Vec::new();
    repeat(program, &program.timeline, 1, 0.0, limit, &mut events);
    events.sort_by(|a, b| a.start.total_cmp(&b.start));
    events
}

/// Adds one of the `times` copies of `spans`, later by `shift`. Spans that stand for more than that
/// are the trip of an inner loop.
fn repeat<'a>(
    program: &'a Program,
    spans: &[Span],
    times: u64,
    shift: f64,
    limit: usize,
    events: &mut Vec<Event<'a>>,
) {
    for run in spans.chunk_by(|a, b| a.4 / 2 >= times && b.4 / 2 >= times) {
        let fewest = run.iter().map(|span| span.4).min().unwrap_or(times);
        if fewest / 2 < times {
            let Span(index, lane, start, seconds, _) = run[0];
            let event = program.ops.get(index).map(|op| Event {
                op,
                index,
                lane,
                start: start + shift,
                seconds,
            });
            match event.filter(|_| events.len() < limit) {
                Some(event) => events.push(event),
                None => return,
            }
            continue;
        }
        let on_device = run.iter().filter(|span| !span.1.is_transfer());
        let period: f64 = on_device.map(|span| span.3 * (span.4 / fewest) as f64).sum();
        for trip in 0..fewest / times {
            let before = events.len();
            repeat(program, run, fewest, shift + period * trip as f64, limit, events);
            if events.len() == before {
                return;
            }
        }
    }
}

/// Each call that a trace shows, with its start. A record of a whole run does not say when its
/// calls began, so there the first few of each program follow one another.
fn calls(record: &Record) -> Vec<(usize, f64)> {
    const CALLS_SHOWN: u64 = 3;
    let (mut calls, mut now) = (Vec::new(), 0.0);
    for (index, program) in record.programs.iter().enumerate() {
        calls.extend(program.start_seconds.iter().map(|&start| (index, start)));
        if program.start_seconds.is_empty() && !program.timeline.is_empty() {
            for _ in 0..program.calls.min(CALLS_SHOWN) {
                calls.push((index, now));
                now += program.seconds;
            }
        }
    }
    calls.sort_by(|a, b| a.1.total_cmp(&b.1));
    calls
}

/// The calls with their events, for as long as a viewer can hold them.
pub(crate) fn traced(record: &Record) -> impl Iterator<Item = (usize, f64, Vec<Event<'_>>)> {
    const MAX_EVENTS: usize = 500_000;
    calls(record).into_iter().scan(MAX_EVENTS, |room, (index, start)| {
        let events = (*room > 0).then(|| unroll(&record.programs[index], *room))?;
        *room -= events.len();
        Some((index, start, events))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_loops_are_written_out() {
        // Three trips of: one op, and then two trips of another. A last op follows.
        let span = |op, start, repeats| Span(op, Lane::Compute, start, 1.0, repeats);
        let timeline = vec![span(0, 0.0, 3), span(1, 1.0, 6), span(2, 9.0, 1)];
        let program = Program { ops: vec![Op::default(); 3], timeline, ..Program::default() };
        let events = unroll(&program, 100);
        assert!(events.iter().map(|event| event.index).eq([0, 1, 1, 0, 1, 1, 0, 1, 1, 2]));
        assert!(events.iter().map(|event| event.start).eq((0..10).map(f64::from)));
        assert_eq!(unroll(&program, 4).len(), 4);
    }
}
