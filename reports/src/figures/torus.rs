//! One plane of the torus, with each cable coloured by its load.

use itertools::Itertools;
use tpusim_core::PlaneUse;

use super::{Figure, Shape};
use crate::text::percent;

const LEVELS: usize = 4;

pub(crate) fn torus(plane: &PlaneUse) -> Option<Figure> {
    let (width, height) = (plane.rows.first()?.len(), plane.rows.len());
    let loads = plane.rows.iter().flatten().flatten().flatten().map(|&load| f64::from(load));
    let (least, busiest) = loads.filter(|&it| it > 0.0).minmax().into_option().unwrap_or_default();
    // The colours span the loads that occur, so that a detour stands out from its neighbours.
    let step = (busiest - least).max(busiest / 10.0) / LEVELS as f64;
    let limit = |level: usize| busiest - step * (LEVELS - level) as f64;
    let pitch = (480.0 / width.max(height) as f64).clamp(16.0, 64.0);
    let has_depth = plane.rows.iter().flatten().any(|cables| cables[2].is_some());
    let caption = match has_depth {
        true => format!(
            "The chips at z = {}, with x across and y down. Slanted cables lead to the next z.",
            plane.z
        ),
        false => "The chips, with x across and y down.".to_owned(),
    };
    let mut figure =
        Figure::new(pitch * (width as f64 + 0.5), pitch * (height as f64 + 0.5), caption);
    let chips = || {
        plane
            .rows
            .iter()
            .enumerate()
            .flat_map(|(y, row)| row.iter().enumerate().map(move |(x, cables)| (x, y, cables)))
    };
    let centre = |x: usize, y: usize| [x, y].map(|it| pitch * (it as f64 + 0.75));

    for (x, y, cables) in chips() {
        for (axis, load) in
            cables.iter().enumerate().filter_map(|(axis, load)| Some((axis, f64::from((*load)?))))
        {
            let level = (1..LEVELS).find(|&level| load <= limit(level)).unwrap_or(LEVELS);
            let level = if load > 0.0 { level } else { 0 };
            let class = format!("cable load{level}");
            let text = format!(
                "{} from ({x},{y},{}): {} busy",
                ["x", "y", "z"][axis],
                plane.z,
                percent(load)
            );
            let [across, down] = [[1.0, 0.0], [0.0, 1.0], [0.38, -0.38]][axis].map(|it| it * pitch);
            let reach = |from: [f64; 2], share: f64| {
                Shape::Line(vec![from, [from[0] + across * share, from[1] + down * share]])
            };
            // A cable that wraps round leaves one edge and comes in at the other.
            let wraps_to = [
                (x + 1 == width).then(|| centre(0, y)),
                (y + 1 == height).then(|| centre(x, 0)),
                None,
            ][axis];
            figure.draw(
                reach(centre(x, y), if wraps_to.is_some() { 0.5 } else { 1.0 }),
                &class,
                &text,
            );
            wraps_to.into_iter().for_each(|first| figure.draw(reach(first, -0.5), &class, &text));
        }
    }
    for (x, y, _) in chips() {
        let ([left, top], side) =
            (centre(x, y).map(|it| (it - pitch / 6.0).round()), (pitch / 3.0).round());
        figure.draw(
            Shape::Box([left, top, side, side]),
            "plain",
            format!("chip ({x},{y},{})", plane.z),
        );
    }
    let level = |it: usize| (format!("load{it}"), format!("up to {}", percent(limit(it))));
    figure.legend = [("load0".to_owned(), "idle".to_owned())]
        .into_iter()
        .chain((1..=LEVELS).map(level))
        .collect();
    Some(figure)
}
