//! A chart of points and curves on two axes.

use super::{Figure, Shape, WIDTH, hue};
use crate::Chart;
use crate::text::metric;

const HEIGHT: f64 = 300.0;
/// Left, top, right and bottom.
const MARGINS: [f64; 4] = [92.0, 28.0, 40.0, 44.0];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scale {
    /// From zero.
    Linear,
    Logarithmic,
}

struct Axis<'a> {
    name: &'a str,
    scale: Scale,
    ticks: Vec<f64>,
    /// Where its first and last ticks are drawn.
    ends: [f64; 2],
}

/// `None` if there is no point to draw.
pub(crate) fn plot(chart: &Chart, scale: Scale) -> Option<Figure> {
    let is_drawable = |point: &[f64; 2]| {
        point.iter().all(|&it| it.is_finite() && (it > 0.0 || scale == Scale::Linear))
    };
    let points =
        || chart.series.iter().flat_map(|series| &series.points).filter(|it| is_drawable(it));
    let [left, top, right, bottom] = MARGINS;
    let x = Axis::new(&chart.x, scale, points().map(|it| it[0]), [left, WIDTH - right])?;
    let y = Axis::new(&chart.y, scale, points().map(|it| it[1]), [HEIGHT - bottom, top])?;

    let mut figure = Figure::new(WIDTH, HEIGHT, chart.title.clone());
    for &tick in &x.ticks {
        figure.draw(Shape::Line(y.ends.map(|end| [x.place(tick), end]).into()), "grid", "");
        figure.draw(Shape::Label([x.place(tick), y.ends[0] + 14.0]), "middle", x.print(tick));
    }
    for &tick in &y.ticks {
        figure.draw(Shape::Line(x.ends.map(|end| [end, y.place(tick)]).into()), "grid", "");
        figure.draw(Shape::Label([left - 8.0, y.place(tick)]), "end", y.print(tick));
    }
    figure.draw(Shape::Label([(left + WIDTH - right) / 2.0, HEIGHT - 10.0]), "middle", x.label());
    figure.draw(Shape::Label([left, 10.0]), "", y.label());

    for (index, series) in
        chart.series.iter().enumerate().filter(|(_, series)| !series.points.is_empty())
    {
        const MOST_DOTS_ON_A_CURVE: usize = 40;
        let place = |point: &[f64; 2]| [x.place(point[0]), y.place(point[1])];
        let drawn = || series.points.iter().enumerate().filter(|(_, point)| is_drawable(point));
        if series.is_joined {
            figure.draw(
                Shape::Line(drawn().map(|(_, point)| place(point)).collect()),
                hue(index),
                &series.name,
            );
        }
        if !series.is_joined || series.points.len() <= MOST_DOTS_ON_A_CURVE {
            for (number, point) in drawn() {
                let name = series.labels.get(number).unwrap_or(&series.name);
                figure.draw(
                    Shape::Dot(place(point), 4.0),
                    hue(index),
                    format!("{name}: {}, {}", x.print(point[0]), y.print(point[1])),
                );
            }
        }
        figure.legend.extend((chart.series.len() > 1).then(|| (hue(index), series.name.clone())));
    }
    Some(figure)
}

impl<'a> Axis<'a> {
    fn new(
        name: &'a str,
        scale: Scale,
        values: impl Iterator<Item = f64>,
        ends: [f64; 2],
    ) -> Option<Self> {
        let (low, high) = values.map(|it| (it, it)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let ticks = match scale {
            Scale::Logarithmic => {
                let (first, last) = (low.log10().floor() as i32, high.log10().floor() as i32 + 1);
                (first..=last).map(|power| 10f64.powi(power)).collect()
            }
            Scale::Linear => {
                let (low, high) = (low.min(0.0), if high > 0.0 { high } else { 1.0 });
                let step = round_step((high - low) / 5.0, name.ends_with("_bytes"));
                ((low / step).floor() as i64..=(high / step).ceil() as i64)
                    .map(|it| it as f64 * step)
                    .collect()
            }
        };
        Some(Self { name, scale, ticks, ends }).filter(|axis| axis.ticks.len() > 1)
    }

    fn place(&self, value: f64) -> f64 {
        let measured = |it: f64| if self.scale == Scale::Linear { it } else { it.log10() };
        let (first, last) = (measured(self.ticks[0]), measured(self.ticks[self.ticks.len() - 1]));
        self.ends[0] + (measured(value) - first) / (last - first) * (self.ends[1] - self.ends[0])
    }

    fn label(&self) -> String {
        metric(self.name, &0.0.into()).0
    }

    fn print(&self, value: f64) -> String {
        metric(self.name, &value.into()).1
    }
}

/// The next step that reads well: a power of two for bytes, or else 1, 2 or 5 times one of ten.
pub(super) fn round_step(least: f64, is_binary: bool) -> f64 {
    if is_binary {
        return least.log2().ceil().exp2();
    }
    let decade = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|it| it * decade)
        .into_iter()
        .find(|&step| step >= least)
        .unwrap_or(10.0 * decade)
}
