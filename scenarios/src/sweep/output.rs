//! A sweep's results as JSON lines, as a table, or as CSV.

use indexmap::IndexSet;
use serde_json::{Map, Value, json};
use tpusim_reports::Metrics;
use tpusim_reports::text::{metric, percent, table};

use super::Outcome;
use crate::table::to_csv;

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
        if let Some((median, p90)) = error_quantiles(&mut self.errors) {
            let (count, median, p90) = (self.errors.len(), percent(median), percent(p90));
            text += &format!(
                "\n  Error on {count} measurements: median {median}, 90th percentile {p90}\n"
            );
        }
        text
    }
}

/// The median and the 90th percentile of some errors, if there are any.
pub(crate) fn error_quantiles(errors: &mut [f64]) -> Option<(f64, f64)> {
    errors.sort_by(f64::total_cmp);
    let (count, last) = (errors.len(), errors.len().checked_sub(1)?);
    Some(((errors[last / 2] + errors[count / 2]) / 2.0, errors[(9 * count).div_ceil(10) - 1]))
}

/// The outcomes of a sweep with a column for each label and each metric, in plain numbers.
#[derive(Default)]
pub struct SweepCsv {
    columns: IndexSet<String>,
    /// Each row is as long as the columns were when it came.
    rows: Vec<Vec<String>>,
}

impl SweepCsv {
    pub fn add(&mut self, outcome: &Outcome) {
        let mut cells = outcome.labels.clone();
        match &outcome.result {
            Ok(record) => cells.extend(record.metrics.iter().map(|(name, value)| {
                let is_label = outcome.labels.iter().any(|label| label.0 == *name);
                let name = if is_label { format!("metrics.{name}") } else { name.clone() };
                (name, value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            })),
            Err(problems) => cells.push(("error".into(), problems.to_string())),
        }
        cells.extend(
            outcome.measured.iter().map(|(name, it)| (format!("measured.{name}"), it.to_string())),
        );
        cells.extend(
            outcome
                .relative_errors()
                .map(|(name, it)| (format!("relative_error.{name}"), it.to_string())),
        );
        let mut row = Vec::new();
        for (name, text) in cells {
            let column = self.columns.insert_full(name).0;
            row.resize(row.len().max(column + 1), String::new());
            row[column] = text;
        }
        self.rows.push(row);
    }

    pub fn finish(self) -> String {
        let width = self.columns.len();
        let rows = std::iter::once(Vec::from_iter(self.columns)).chain(self.rows);
        to_csv(rows.map(|mut row| {
            row.resize(width, String::new());
            row
        }))
    }
}
