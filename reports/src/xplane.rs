//! A record as an XSpace with TPU planes, in the form that XProf gets from a real TPU.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use prost::{Message, Oneof};

use crate::events::{Event, traced};
use crate::{Op, Record, text};

/// Every device of a launch does the same, so a few planes say it all.
const MAX_PLANES: u32 = 4;
const PICOSECONDS: f64 = 1e12;

/// `start_ns` is when the trace began, on the clock of the host's own planes.
pub fn xspace(record: &Record, device_kind: &str, start_ns: i64) -> Vec<u8> {
    let plane = |device| {
        Writer { record, device, names: IndexSet::new(), metadata: BTreeMap::new() }
            .plane(device_kind, start_ns)
    };
    let devices = record.programs.iter().map(|program| program.devices).max().unwrap_or(1);
    XSpace { planes: (0..devices.min(MAX_PLANES)).map(plane).collect() }.encode_to_vec()
}

struct Writer<'a> {
    record: &'a Record,
    device: u32,
    /// Of statistics; a name's id is its index plus one.
    names: IndexSet<&'static str>,
    metadata: BTreeMap<i64, XEventMetadata>,
}

impl Writer<'_> {
    fn plane(mut self, device_kind: &str, timestamp_ns: i64) -> XPlane {
        let line =
            |id, name: &str| XLine { id, name: name.to_owned(), timestamp_ns, events: Vec::new() };
        let mut lines = [line(2, "XLA Modules"), line(3, "XLA Ops"), line(4, "Async XLA Ops")];
        let (record, device) = (self.record, self.device);
        for (program, begin, events) in
            traced(record).filter(|call| device < record.programs[call.0].devices)
        {
            let seconds = record.programs[program].seconds;
            let module = self.module(program);
            lines[0].events.push(self.event(module, begin, seconds));
            for event in events {
                let id = self.op(program, &event);
                lines[if event.lane.is_transfer() { 2 } else { 1 }].events.push(self.event(
                    id,
                    begin + event.start,
                    event.seconds,
                ));
            }
        }
        let hardware = &record.hardware;
        let stats = vec![
            self.stat("device_type_string", Value::Text(device_kind.to_owned())),
            self.stat(
                "peak_teraflops_per_second",
                Value::Real(hardware.device_flops_per_second / 1e12),
            ),
            self.stat(
                "peak_hbm_bw_gigabytes_per_second",
                Value::Real(hardware.device_hbm_bytes_per_second / 1e9),
            ),
        ];
        XPlane {
            id: device.into(),
            name: format!("/device:TPU:{device}"),
            lines: lines.into_iter().filter(|line| !line.events.is_empty()).collect(),
            stat_metadata: (1..)
                .zip(self.names)
                .map(|(id, name)| (id, XStatMetadata { id, name: name.to_owned() }))
                .collect(),
            event_metadata: self.metadata,
            stats,
        }
    }

    fn event(&mut self, metadata_id: i64, start: f64, seconds: f64) -> XEvent {
        // Ends are rounded, not lengths, so that neighbours never overlap.
        let [offset_ps, end] =
            [start, start + seconds].map(|time| (time * PICOSECONDS).round() as i64);
        let duration_ps = end - offset_ps;
        let stats = [("device_offset_ps", offset_ps), ("device_duration_ps", duration_ps)];
        XEvent {
            metadata_id,
            offset_ps: Some(offset_ps),
            duration_ps,
            stats: stats.map(|(name, it)| self.stat(name, Value::Count(it as u64))).into(),
        }
    }

    fn module(&mut self, program: usize) -> i64 {
        let id = metadata_id(program, 0);
        let name = format!("{}({})", self.record.programs[program].name, program + 1);
        self.metadata.entry(id).or_insert(XEventMetadata { id, name, ..XEventMetadata::default() });
        id
    }

    fn op(&mut self, program: usize, event: &Event) -> i64 {
        let is_transfer = event.lane.is_transfer();
        let symbol = 1 + 2 * event.index + usize::from(is_transfer);
        let id = metadata_id(program, symbol);
        if !self.metadata.contains_key(&id) {
            let op = event.op;
            let display_name = format!(
                "{}{}.{}",
                op.kind.replace(' ', "-"),
                if is_transfer { "-start" } else { "" },
                event.index
            );
            let each = |total: f64| Value::Count((total / op.calls.max(1) as f64) as u64);
            let stats = [
                ("hlo_category", Value::Text(category(op).to_owned())),
                ("program_id", Value::Count(program as u64 + 1)),
                ("symbol_id", Value::Count(symbol as u64)),
                ("tf_op", Value::Text(format!("{}:", op.name))),
                ("source", Value::Text(text::line(op.source.as_ref()))),
                ("flops", each(op.flops)),
                ("model_flops", each(op.flops)),
                ("bytes_accessed", each(op.hbm_bytes as f64)),
            ];
            let stats = stats.map(|(name, value)| self.stat(name, value)).into();
            let name = format!("%{display_name} = {} {}()", op.tile, op.kind.replace(' ', "-"));
            self.metadata.insert(id, XEventMetadata { id, name, display_name, stats });
        }
        id
    }

    fn stat(&mut self, name: &'static str, value: Value) -> XStat {
        XStat { metadata_id: self.names.insert_full(name).0 as i64 + 1, value: Some(value) }
    }
}

fn metadata_id(program: usize, symbol: usize) -> i64 {
    ((program as i64 + 1) << 32) + symbol as i64
}

/// The compiler's kinds are XProf's categories, but for these.
fn category(op: &Op) -> &str {
    match op.kind.as_str() {
        "matmul" => "convolution fusion",
        "to host" | "from host" => "copy-done",
        // XProf takes these for the parents of the ops in them, and so leaves their time out.
        "while" | "conditional" => "non-fusion elementwise",
        other => other,
    }
}

#[derive(Message)]
struct XSpace {
    #[prost(message, repeated, tag = "1")]
    planes: Vec<XPlane>,
}

#[derive(Message)]
struct XPlane {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "3")]
    lines: Vec<XLine>,
    #[prost(btree_map = "int64, message", tag = "4")]
    event_metadata: BTreeMap<i64, XEventMetadata>,
    #[prost(btree_map = "int64, message", tag = "5")]
    stat_metadata: BTreeMap<i64, XStatMetadata>,
    #[prost(message, repeated, tag = "6")]
    stats: Vec<XStat>,
}

#[derive(Message)]
struct XLine {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(int64, tag = "3")]
    timestamp_ns: i64,
    #[prost(message, repeated, tag = "4")]
    events: Vec<XEvent>,
}

#[derive(Message)]
struct XEvent {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(int64, optional, tag = "2")]
    offset_ps: Option<i64>,
    #[prost(int64, tag = "3")]
    duration_ps: i64,
    #[prost(message, repeated, tag = "4")]
    stats: Vec<XStat>,
}

#[derive(PartialEq, Message)]
struct XEventMetadata {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "4")]
    display_name: String,
    #[prost(message, repeated, tag = "5")]
    stats: Vec<XStat>,
}

#[derive(PartialEq, Message)]
struct XStatMetadata {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(string, tag = "2")]
    name: String,
}

#[derive(PartialEq, Message)]
struct XStat {
    #[prost(int64, tag = "1")]
    metadata_id: i64,
    #[prost(oneof = "Value", tags = "2, 3, 5")]
    value: Option<Value>,
}

#[derive(PartialEq, Oneof)]
enum Value {
    #[prost(double, tag = "2")]
    Real(f64),
    #[prost(uint64, tag = "3")]
    Count(u64),
    #[prost(string, tag = "5")]
    Text(String),
}
