//! The full report of a run, and of a series of runs.

use itertools::Itertools;

use crate::document::{Block, Cell, cells};
use crate::figures::{Scale, hbm_over_time, plot, roofline, timeline, torus};
use crate::text::{bytes, line, metric, number, percent, seconds};
use crate::{Chart, Document, Program, Record, Series};

const PROGRAMS_PICTURED: usize = 3;
/// A program with less of the run's time than this gets no pictures.
const LEAST_SHARE: f64 = 0.05;
const OPS_LISTED: usize = 1000;

/// The report of the last of some named records, with the trends over all of them.
pub fn report(records: &[(String, Record)]) -> Option<Document> {
    let (_, record) = records.last()?;
    let mut document = record.results();
    if records.len() > 1 {
        document.add("Trends", trends(records));
    }
    document.add(
        "Charts",
        record.charts.iter().map(|chart| plot(chart, Scale::Linear).map(Block::Figure)),
    );

    let total: f64 = record.programs.iter().map(Program::total_seconds).sum();
    let longest = record
        .programs
        .iter()
        .k_largest_by(PROGRAMS_PICTURED, |a, b| a.total_seconds().total_cmp(&b.total_seconds()));
    for program in longest.filter(|program| program.total_seconds() >= LEAST_SHARE * total) {
        let name = &program.name;
        document.add(&format!("Timeline of {name}"), [timeline(program).map(Block::Figure)]);
        document.add(
            &format!("Roofline of {name}"),
            [roofline(program, &record.hardware).map(Block::Figure)],
        );
        let pictured = hbm_over_time(program).map(Block::Figure);
        document.add(
            &format!("Memory of {name}"),
            [Some(memory_note(program)), pictured, buffers(program)],
        );
    }
    let pictured = record.network.plane.as_ref().and_then(torus).map(Block::Figure);
    document.add("Network", [record.axes_table(), pictured, record.links_table()]);
    record.add_caveats(&mut document, 200);
    document.add("Ops", ops(record));
    Some(document)
}

fn trends(records: &[(String, Record)]) -> Vec<Option<Block>> {
    const METRICS_SHOWN: usize = 4;
    let last = &records[records.len() - 1].1;
    let varies = |name: &&String| {
        !records.iter().map(|(_, record)| record.metric(name).map(f64::to_bits)).all_equal()
    };
    let numeric = last.metrics.keys().filter(|name| last.metric(name).is_some());
    let names = numeric.sorted_by_key(|name| !varies(name)).take(METRICS_SHOWN).collect_vec();

    let labels = names.iter().map(|name| metric(name, &0.into()).0).collect_vec();
    let header =
        ["record", "slice"].into_iter().chain(labels.iter().map(String::as_str)).collect_vec();
    let row = |(label, record): &(String, Record)| {
        let value = |name: &&String| {
            record
                .metric(name)
                .map_or("".into(), |it| Cell::of(it, |it| metric(name, &it.into()).1))
        };
        cells![label, &record.hardware.slice].into_iter().chain(names.iter().map(value)).collect()
    };
    let curve = |name: &String| {
        let known = (1..).zip(records).filter_map(|(run, (label, record))| {
            Some(([f64::from(run), record.metric(name)?], label.clone()))
        });
        let (points, labels) = known.unzip();
        let series = vec![Series { name: name.clone(), is_joined: true, points, labels }];
        plot(
            &Chart { title: String::new(), x: "record".to_owned(), y: name.clone(), series },
            Scale::Linear,
        )
        .map(Block::Figure)
    };
    let table = Block::table(&"<<>>>>"[..header.len()], &header, records.iter().map(row));
    [table].into_iter().chain(names.iter().copied().filter(varies).map(curve)).collect()
}

fn memory_note(program: &Program) -> Block {
    let memory = &program.memory;
    let parts = [
        program.peak_hbm_bytes,
        memory.argument_bytes,
        memory.output_bytes,
        memory.aliased_bytes,
        memory.temporary_bytes,
    ];
    let [peak, arguments, outputs, aliased, temporaries] = parts.map(|it| bytes(it as f64));
    Block::Note(format!(
        "The peak is {peak}: {arguments} of arguments, {temporaries} of temporaries, and {outputs} \
         of outputs, of which {aliased} reuse donated arguments."
    ))
}

fn buffers(program: &Program) -> Option<Block> {
    let rows = program.memory.buffers.iter().map(|it| {
        cells![
            Cell::of(it.bytes as f64, bytes),
            Cell::of(it.padding_bytes as f64, bytes),
            &it.kind,
            &it.tile,
            line(it.source.as_ref()),
            &it.name
        ]
    });
    Block::table(">><<<<", &["at the peak", "padding", "kind", "on a device", "line", "name"], rows)
}

fn ops(record: &Record) -> [Option<Block>; 2] {
    let all = || {
        record
            .programs
            .iter()
            .flat_map(|program| program.ops.iter().map(move |op| (program.calls as f64, op)))
    };
    let slowest = all().k_largest_by(OPS_LISTED, |(a_calls, a), (b_calls, b)| {
        (a_calls * a.seconds).total_cmp(&(b_calls * b.seconds))
    });
    let rows = slowest.map(|(calls, op)| {
        let blank_if_zero = |amount: f64, print: fn(f64) -> String| {
            Cell::of(amount, |it| if it > 0.0 { print(it) } else { String::new() })
        };
        cells![
            Cell::of(calls * op.seconds, seconds),
            Cell::of(calls * op.calls as f64, number),
            &op.kind,
            line(op.source.as_ref()),
            &op.tile,
            blank_if_zero(op.flops / op.seconds / record.hardware.device_flops_per_second, percent),
            blank_if_zero(calls * op.hbm_bytes as f64, bytes),
            blank_if_zero(calls * op.collective_bytes as f64, bytes),
            &op.name,
        ]
    });
    let header =
        ["time in all", "runs", "kind", "line", "result", "of peak", "HBM", "sent", "name"];
    let note = (all().count() > OPS_LISTED)
        .then(|| Block::Note(format!("The slowest {OPS_LISTED} of {}.", all().count())));
    [Block::table(">><<<>>><", &header, rows), note]
}
