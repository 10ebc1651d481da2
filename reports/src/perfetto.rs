//! A record as a trace in Chrome's JSON format, which Perfetto opens.

use itertools::Itertools;
use serde_json::json;

use crate::events::traced;
use crate::{Lane, Record};

const MICROSECONDS: f64 = 1e6;

/// Each record is a process of the trace.
pub fn perfetto_trace(records: &[(String, Record)]) -> String {
    let mut trace = Vec::new();
    for (process, (name, record)) in records.iter().enumerate() {
        let named = |what: &str, thread: u32, name: &str| json!({ "ph": "M", "name": what, "pid": process, "tid": thread, "args": { "name": name } });
        trace.extend([
            named("process_name", 0, name),
            named("thread_name", 0, "programs"),
            named("thread_name", 1, "device"),
        ]);
        for (index, begin, events) in traced(record) {
            let program = &record.programs[index];
            let (start, length) = (begin * MICROSECONDS, program.seconds * MICROSECONDS);
            trace.push(json!({ "ph": "X", "name": program.name, "pid": process, "tid": 0, "ts": start, "dur": length }));
            for event in events {
                let (op, (row, row_name)) = (event.op, event.lane.row());
                let (start, length) =
                    ((begin + event.start) * MICROSECONDS, event.seconds * MICROSECONDS);
                let name = format!(
                    "{}{} {}",
                    if event.lane == Lane::Wait { "waiting for " } else { "" },
                    op.kind,
                    op.tile
                );
                let args =
                    json!({ "op": op.name, "source": op.source.as_ref().map(ToString::to_string) });
                if row == 0 {
                    trace.push(json!({ "ph": "X", "name": name, "cat": op.kind, "pid": process, "tid": 1, "ts": start, "dur": length, "args": args }));
                    continue;
                }
                // Transfers overlap without nesting, which only asynchronous events may.
                let id = trace.len();
                let edge = |phase: &str, at: f64| json!({ "ph": phase, "name": row_name, "cat": op.kind, "id": id, "pid": process, "tid": 1, "ts": at, "args": { "transfer": name, "of": args } });
                trace.extend([edge("b", start), edge("e", start + length)]);
            }
        }
    }
    format!("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", trace.iter().format(",\n"))
}
