//! Many scenarios at once, on every core, with their results in input order.
//!
//! A row that is bad, or whose run fails, gives an error in its place and the others go on.

mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use crossbeam::channel::{Sender, bounded};
use serde_json::{Map, Value, json};
use tpusim_reports::text::{metric, percent, table};
use tpusim_reports::{Metrics, Record};

use self::rows::Trial;
use crate::problem::read_text;
use crate::{Machines, Problems, Scenario};

/// The most scenarios in a sweep.
pub const MAX_ROWS: usize = 10_000_000;

/// The result of one row.
pub struct Outcome {
    /// The row's label columns, or the keys that a `[sweep]` grid varies.
    pub labels: Vec<(String, String)>,
    /// The row's `measured.METRIC` columns, by metric.
    pub measured: Vec<(String, f64)>,
    pub result: Result<Record, Problems>,
}

/// Runs the scenarios of a CSV file, or of a TOML file with a `[sweep]` grid, with `assignments`
/// applied to each as `--set` does. Stops early if `report` fails.
pub fn sweep(
    path: &Path,
    assignments: &[String],
    mut report: impl FnMut(Outcome) -> Result<(), Problems>,
) -> Result<(), Problems> {
    let text = read_text(path)?;
    let mut trials = rows::read(&text, path, assignments)?;
    let workers = std::thread::available_parallelism().map_or(1, usize::from);
    let (work, queue) = bounded::<(Vec<Trial>, Sender<Vec<Outcome>>)>(workers);
    // Each batch's answer is queued as the batch is sent, which keeps the order and bounds memory.
    let (expect, answers) = bounded(4 * workers);
    std::thread::scope(|scope| {
        for queue in vec![queue; workers] {
            scope.spawn(move || {
                let mut machines = Machines::default();
                for (batch, answer) in queue {
                    // Nobody is listening once the sweep has been stopped.
                    _ = answer.send(batch.into_iter().map(|t| run(t, &mut machines)).collect());
                }
            });
        }
        scope.spawn(move || {
            // Batches grow, so that a few slow rows still use every core and many quick ones do
            // not spend their time on messages.
            for sent in 0.. {
                let batch: Vec<_> =
                    trials.by_ref().take((1 + sent / (16 * workers)).min(64)).collect();
                let (answer, answered) = bounded(1);
                if batch.is_empty()
                    || expect.send(answered).is_err()
                    || work.send((batch, answer)).is_err()
                {
                    break;
                }
            }
        });
        answers.into_iter().flatten().flatten().try_for_each(&mut report)
    })
}

fn run(Trial { labels, measured, settings }: Trial, machines: &mut Machines) -> Outcome {
    let attempt = catch_unwind(AssertUnwindSafe(|| Scenario::read(&settings?)?.run(machines)));
    let result = attempt.unwrap_or_else(|_| {
        *machines = Machines::default();
        Err(Problems::new("tpusim failed on this row, which is a bug in tpusim"))
    });
    Outcome { labels, measured, result }
}

impl Outcome {
    /// Predicted over measured, less one, for each metric that was measured.
    pub fn relative_errors(&self) -> impl Iterator<Item = (&str, f64)> {
        self.measured.iter().filter_map(|(name, measured)| {
            Some((name.as_str(), self.result.as_ref().ok()?.metric(name)? / measured - 1.0))
        })
    }

    /// One line of `sweep --json`.
    pub fn to_json(&self) -> String {
        let labels = self.labels.iter().map(|(name, text)| (name.clone(), json!(text)));
        let mut line: Map<String, Value> = labels.collect();
        match &self.result {
            Ok(record) => line.insert("metrics".into(), json!(record.metrics)),
            Err(problems) => line.insert("error".into(), json!(problems.to_string())),
        };
        if !self.measured.is_empty() {
            line.insert("measured".into(), self.measured.iter().cloned().collect());
            line.insert("relative_error".into(), self.relative_errors().collect());
        }
        Value::Object(line).to_string()
    }
}

/// The outcomes of a sweep as a table for people to read.
#[derive(Default)]
pub struct SweepTable {
    rows: Vec<Metrics>,
    errors: Vec<f64>,
}

impl SweepTable {
    pub fn add(&mut self, outcome: &Outcome) {
        let mut cells = outcome.labels.clone();
        match &outcome.result {
            Ok(record) => {
                cells.extend(record.metrics.iter().map(|(name, value)| metric(name, value)))
            }
            Err(problems) => cells.push(("error".into(), problems.to_string())),
        }
        for (name, error) in outcome.relative_errors() {
            let label = metric(name, &json!(0)).0;
            cells.push((format!("{label} against measured"), format!("{:+.1}%", 100.0 * error)));
            self.errors.push(error.abs());
        }
        self.rows.push(cells.into_iter().map(|(name, text)| (name, Value::String(text))).collect());
    }

    pub fn finish(mut self) -> String {
        let mut header: Vec<String> = Vec::new();
        for name in self.rows.iter().flat_map(Metrics::keys) {
            if !header.contains(name) {
                header.push(name.clone());
            }
        }
        header.sort_by_key(|name| name == "error");
        let cell = |row: &Metrics, name: &String| {
            row.get(name).and_then(Value::as_str).unwrap_or("").to_owned()
        };
        let body = self.rows.iter().map(|row| header.iter().map(|name| cell(row, name)).collect());
        let rows: Vec<_> = std::iter::once(header.clone()).chain(body).collect();
        let mut text = table(&"<".repeat(header.len()), &rows);
        self.errors.sort_by(f64::total_cmp);
        if let count @ 1.. = self.errors.len() {
            let median = percent((self.errors[(count - 1) / 2] + self.errors[count / 2]) / 2.0);
            let p90 = percent(self.errors[(9 * count).div_ceil(10) - 1]);
            text += &format!(
                "\n  Error on {count} measurements: median {median}, 90th percentile {p90}\n"
            );
        }
        text
    }
}
