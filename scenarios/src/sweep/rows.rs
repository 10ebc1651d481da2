//! The scenarios of a sweep: the rows of a CSV file, or every point of a `[sweep]` grid.

use std::path::Path;

use tpusim_core::units::parse_number;
use tpusim_core::{Bytes, SimTime};

use super::MAX_ROWS;
use crate::settings::{Setting, Value};
use crate::table::{Row, Table};
use crate::{Origin, Problems, Settings};

/// The names that a line of results has for itself.
const RESERVED: [&str; 4] = ["metrics", "error", "measured", "relative_error"];

/// A key of one of these marks the header.
const TABLES: [&str; 6] = ["hardware", "model", "training", "serving", "benchmark", "measured"];

pub(crate) struct Trial {
    pub labels: Vec<(String, String)>,
    pub measured: Vec<(String, f64)>,
    pub settings: Result<Settings, Problems>,
}

pub(crate) struct Trials<'a> {
    pub trials: Box<dyn Iterator<Item = Trial> + Send + 'a>,
    /// For a CSV file, that of the lines with something on them, less the header.
    pub count: usize,
}

pub(crate) fn read<'a>(
    text: &'a str,
    path: &Path,
    assignments: &'a [String],
) -> Result<Trials<'a>, Problems> {
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
        let mut settings = Settings::from_toml(text, path)?;
        settings.assign(assignments)?;
        return grid(settings);
    }
    Settings::default().assign(assignments)?;
    let mut table = Table::new(text, path, MAX_ROWS, |name| {
        name.split_once('.').is_some_and(|(table, _)| TABLES.contains(&table))
    })?;
    let (columns, count) = (table.columns.clone(), table.lines_left());
    if let Some(name) = columns.iter().find(|name| RESERVED.contains(&name.as_str())) {
        let problem = format!("results have their own `{name}`; give that column another name");
        return Err(Problems::at(table.origin(), problem));
    }
    if assignments.is_empty() && !columns.iter().any(|name| name.contains('.')) {
        let problem = "the first row must name scenario keys, such as hardware.slice,benchmark.op";
        return Err(Problems::at(table.origin(), problem));
    }
    let trials = Box::new(std::iter::from_fn(move || {
        let row = table.next_row()?.cloned();
        Some(match row {
            Ok(row) => trial(&columns, &row, table.origin(), assignments),
            Err(problem) => {
                let settings = Err(Problems::at(table.origin(), problem));
                Trial { settings, ..trial(&columns, table.latest_row(), table.origin(), &[]) }
            }
        })
    }));
    Ok(Trials { trials, count })
}

fn trial(columns: &[String], row: &Row, origin: Origin, assignments: &[String]) -> Trial {
    let (mut labels, mut measured) = (Vec::new(), Vec::new());
    let (mut settings, mut problems) = (Settings::new(origin.clone()), Problems::default());
    for (index, column) in columns.iter().enumerate().filter(|(_, column)| !column.is_empty()) {
        let cell = row.cell(index);
        match column.split_once('.') {
            None => labels.push((column.clone(), cell.to_owned())),
            Some(_) if cell.is_empty() => {}
            Some((table, metric)) if table.eq_ignore_ascii_case("measured") => {
                let metric = metric.to_lowercase();
                match measurement(&metric, &row.quantity(index)) {
                    Ok(value) => measured.push((metric, value)),
                    Err(error) => problems.add(origin.clone(), format!("`{column}`: {error}")),
                }
            }
            Some(_) => {
                settings.set(column, Value::Text(row.quantity(index).into()), origin.clone())
            }
        }
    }
    let checked = problems.into_result().and_then(|()| settings.assign(assignments));
    Trial { labels, measured, settings: checked.map(|()| settings) }
}

/// A number, which may carry the unit that the metric's name ends in.
fn measurement(metric: &str, text: &str) -> Result<f64, tpusim_core::UnitError> {
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ if metric.ends_with("seconds") => text.parse().map(SimTime::seconds),
        _ if metric.ends_with("bytes") => text.parse().map(|Bytes(bytes)| bytes as f64),
        _ => parse_number(text),
    }
}

/// Every combination of the lists in `[sweep]`, with the last key varying fastest.
fn grid(mut base: Settings) -> Result<Trials<'static>, Problems> {
    let mut axes: Vec<(String, Vec<String>, Origin)> = Vec::new();
    for Setting { key, value, origin } in base.take_table("sweep") {
        let Some(key) = key.strip_prefix("sweep.").filter(|_| value != Value::Table) else {
            continue;
        };
        let values: Vec<_> = value.words().into_iter().map(str::to_owned).collect();
        if values.is_empty() {
            return Err(Problems::at(origin, format!("`sweep.{key}` has no values")));
        }
        axes.push((key.to_owned(), values, origin));
    }
    let points = axes.iter().fold(1usize, |points, axis| points.saturating_mul(axis.1.len()));
    if axes.is_empty() || points > MAX_ROWS {
        let example = "such as hardware.slice = [\"v5e-8\", \"v6e-8\"]";
        let problem =
            format!("needs a [sweep] table of lists, {example}, with at most {MAX_ROWS} points");
        return Err(Problems::at(base.origin, problem));
    }
    let trials = Box::new((0..points).map(move |point| {
        let (mut settings, mut labels, mut run) = (base.clone(), Vec::new(), points);
        for (key, values, origin) in &axes {
            run /= values.len();
            let text = &values[point / run % values.len()];
            settings.set(key, Value::Text(text.clone()), origin.clone());
            labels.push((key.clone(), text.clone()));
        }
        Trial { labels, measured: Vec::new(), settings: Ok(settings) }
    }));
    Ok(Trials { trials, count: points })
}
