//! Pictures as lists of marks, which the HTML template draws as SVG.

mod plot;
mod program;
mod torus;

pub(crate) use plot::{Scale, plot};
pub(crate) use program::{hbm_over_time, roofline, timeline};
pub(crate) use torus::torus;

pub(crate) struct Figure {
    pub width: f64,
    pub height: f64,
    pub caption: String,
    pub marks: Vec<Mark>,
    /// Classes and their meanings.
    pub legend: Vec<(String, String)>,
}

pub(crate) struct Mark {
    pub shape: Shape,
    /// Of the style sheet.
    pub class: String,
    /// A label's words, or any other shape's tooltip.
    pub text: String,
}

pub(crate) enum Shape {
    /// x, y, width and height.
    Box([f64; 4]),
    Dot([f64; 2], f64),
    Line(Vec<[f64; 2]>),
    Label([f64; 2]),
}

const WIDTH: f64 = 900.0;
const HUES: usize = 6;

impl Figure {
    fn new(width: f64, height: f64, caption: String) -> Self {
        Self { width, height, caption, marks: Vec::new(), legend: Vec::new() }
    }

    fn draw(&mut self, shape: Shape, class: impl ToString, text: impl ToString) {
        self.marks.push(Mark { shape, class: class.to_string(), text: text.to_string() });
    }
}

fn hue(index: usize) -> String {
    format!("hue{}", index % HUES)
}
