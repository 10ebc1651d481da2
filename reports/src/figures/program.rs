//! The pictures of one program: its timeline, its roofline, and its HBM over time.

use itertools::Itertools;

use super::plot::round_step;
use super::{Figure, Scale, Shape, WIDTH, hue, plot};
use crate::events::{Event, unroll};
use crate::text::seconds;
use crate::{Chart, HardwareRecord, Lane, Op, Program, Series};

/// The width of a picture shows no more than these.
const MAX_EVENTS: usize = 100_000;
const MAX_DOTS: usize = 300;

pub(crate) fn timeline(program: &Program) -> Option<Figure> {
    const LEFT: f64 = 64.0;
    const ROW: f64 = 30.0;
    let events = unroll(program, MAX_EVENTS);
    let end = events
        .iter()
        .map(|event| event.start + event.seconds)
        .reduce(f64::max)
        .filter(|&end| end > 0.0)?;
    let rows = events.iter().map(|event| event.lane.row()).sorted().dedup().collect_vec();
    let height = ROW * rows.len() as f64;
    let mut figure =
        Figure::new(WIDTH, height + 24.0, format!("One call of {}, on one device.", program.name));
    let place = |time: f64| LEFT + time / end * (WIDTH - LEFT - 30.0);

    let step = round_step(end / 8.0, false);
    for tick in (0..=(end / step) as u32).map(|it| f64::from(it) * step) {
        figure.draw(Shape::Line(vec![[place(tick), 0.0], [place(tick), height]]), "grid", "");
        figure.draw(Shape::Label([place(tick), height + 12.0]), "middle", seconds(tick));
    }
    for (index, &(row, name)) in rows.iter().enumerate() {
        let top = ROW * index as f64 + 3.0;
        figure.draw(Shape::Label([LEFT - 8.0, top + 12.0]), "end", name);
        // Of events that fall on the same pixel, the longest stands for all.
        let in_row = events.iter().filter(|event| event.lane.row().0 == row);
        for (_, together) in &in_row.chunk_by(|event| place(event.start) as u32) {
            let together = together.collect_vec();
            let longest = together.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
            let (start, stop) = (
                together[0].start,
                together.iter().map(|it| it.start + it.seconds).fold(0.0, f64::max),
            );
            let shape = Shape::Box([place(start), top, place(stop) - place(start), ROW - 6.0]);
            figure.draw(
                shape,
                hue(colour(longest)),
                format!("{}: {}", label(longest.op), seconds(longest.seconds)),
            );
        }
    }
    const COLOURS: [&str; 5] =
        ["matmul", "other compute", "transfer", "waiting", "data formatting"];
    let used = events.iter().map(colour).sorted().dedup();
    figure.legend = used.map(|colour| (hue(colour), COLOURS[colour].to_owned())).collect();
    Some(figure)
}

fn colour(event: &Event) -> usize {
    match (event.lane, event.op.kind.as_str()) {
        (Lane::Compute, _) if event.op.mxu_flops > 0.0 => 0,
        (Lane::Compute, "data formatting") => 4,
        (Lane::Compute, _) => 1,
        (Lane::Wait, _) => 3,
        _ => 2,
    }
}

fn label(op: &Op) -> String {
    let place = op.source.as_ref().map(|source| format!(" at {source}")).unwrap_or_default();
    format!("{} {}{place}", op.kind, op.tile)
}

pub(crate) fn roofline(program: &Program, hardware: &HardwareRecord) -> Option<Figure> {
    // Ops on a few scalars would stretch the axes by many decades.
    let least_flops = |op: &Op| 1e-5 * op.seconds * hardware.device_flops_per_second;
    let is_placed = |op: &&Op| op.flops > least_flops(op) && op.hbm_bytes > 0 && op.seconds > 0.0;
    let ops = program
        .ops
        .iter()
        .filter(is_placed)
        .k_largest_by(MAX_DOTS, |a, b| a.seconds.total_cmp(&b.seconds));
    let (matmuls, others): (Vec<_>, Vec<_>) = ops.partition(|op| op.mxu_flops > 0.0);
    let dots = |name: &str, ops: &[&Op]| Series {
        name: name.to_owned(),
        is_joined: false,
        points: ops
            .iter()
            .map(|op| [op.flops / op.hbm_bytes as f64, op.flops / op.seconds / 1e12])
            .collect(),
        labels: ops.iter().map(|op| label(op)).collect(),
    };
    let mut series = vec![dots("matmul", &matmuls), dots("other compute", &others)];
    let (peak, bandwidth) =
        (hardware.device_flops_per_second, hardware.device_hbm_bytes_per_second);
    let intensities = series.iter().flat_map(|it| &it.points).map(|point| point[0]);
    let ((low, high), ridge) = (intensities.minmax().into_option()?, peak / bandwidth);
    let roof = [low.min(ridge / 10.0), ridge, high.max(ridge * 2.0)]
        .map(|x| [x, peak.min(x * bandwidth) / 1e12]);
    series.push(Series {
        name: "the chip's limit".to_owned(),
        is_joined: true,
        points: roof.into(),
        labels: Vec::new(),
    });
    let title = format!("The slowest ops of {}.", program.name);
    plot(
        &Chart {
            title,
            x: "FLOPs_for_each_byte_of_hbm".to_owned(),
            y: "TFLOP/s".to_owned(),
            series,
        },
        Scale::Logarithmic,
    )
}

pub(crate) fn hbm_over_time(program: &Program) -> Option<Figure> {
    let events = unroll(program, MAX_EVENTS);
    let on_device =
        events.iter().filter(|event| event.lane == Lane::Compute && event.op.live_hbm_bytes > 0);
    let pixels = on_device.chunk_by(|event| (event.start / program.seconds * WIDTH) as u32);
    let mut points = Vec::new();
    for (_, together) in &pixels {
        let (start, end, bytes) = together.fold((f64::MAX, 0.0, 0), |(start, _, bytes), event| {
            (
                event.start.min(start),
                event.start + event.seconds,
                event.op.live_hbm_bytes.max(bytes),
            )
        });
        points.extend([[start, bytes as f64], [end, bytes as f64]]);
    }
    let series =
        vec![Series { name: "in use".to_owned(), is_joined: true, points, labels: Vec::new() }];
    let title = format!("HBM during one call of {}, on one device.", program.name);
    plot(
        &Chart { title, x: "seconds".to_owned(), y: "hbm_bytes".to_owned(), series },
        Scale::Linear,
    )
}
