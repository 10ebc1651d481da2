//! A record as a trace in Chrome's JSON format, which Perfetto opens.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::events::{Event, traced};
use crate::{Lane, Record};

const MICROSECONDS: f64 = 1e6;
// The threads of each process.
const PROGRAMS: u32 = 0;
const DEVICE: u32 = 1;

/// Each record is a process of the trace.
pub fn perfetto_trace(records: &[(String, Record)]) -> String {
    let mut trace = Vec::new();
    for (process, (name, record)) in records.iter().enumerate() {
        let named = |what: &str, thread: u32, name: &str| {
            let args = json!({ "name": name });
            json!({ "ph": "M", "name": what, "pid": process, "tid": thread, "args": args })
        };
        trace.extend([
            named("process_name", PROGRAMS, name),
            named("thread_name", PROGRAMS, "programs"),
            named("thread_name", DEVICE, "device"),
        ]);
        for (index, begin, events) in traced(record) {
            let program = &record.programs[index];
            trace.push(json!({
                "ph": "X", "name": program.name, "pid": process, "tid": PROGRAMS,
                "ts": begin * MICROSECONDS, "dur": program.seconds * MICROSECONDS,
            }));
            events.iter().for_each(|event| add_op(&mut trace, process, begin, event));
        }
    }
    format!("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", trace.iter().format(",\n"))
}

/// `begin` is when the event's call began.
fn add_op(trace: &mut Vec<Value>, process: usize, begin: f64, event: &Event) {
    let Event { op, lane, .. } = *event;
    let (start, length) = ((begin + event.start) * MICROSECONDS, event.seconds * MICROSECONDS);
    let waiting = if lane == Lane::Wait { "waiting for " } else { "" };
    let name = format!("{waiting}{} {}", op.kind, op.tile);
    let args = json!({ "op": op.name, "source": op.source.as_ref().map(ToString::to_string) });
    if !lane.is_transfer() {
        return trace.push(json!({
            "ph": "X", "name": name, "cat": op.kind, "pid": process, "tid": DEVICE,
            "ts": start, "dur": length, "args": args,
        }));
    }
    // Transfers overlap without nesting, which only asynchronous events may.
    let (id, (_, row)) = (trace.len(), lane.row());
    let edge = |phase: &str, at: f64| {
        json!({
            "ph": phase, "name": row, "cat": op.kind, "id": id, "pid": process, "tid": DEVICE,
            "ts": at, "args": { "transfer": name, "of": args },
        })
    };
    trace.extend([edge("b", start), edge("e", start + length)]);
}
