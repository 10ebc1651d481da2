//! Numbers and tables for people to read.

use serde_json::Value;
use tpusim_core::units::with_unit;
use tpusim_core::{Bytes, SimTime};

use crate::Source;

pub fn seconds(seconds: f64) -> String {
    SimTime::from_seconds(seconds).to_string()
}

pub fn bytes(bytes: f64) -> String {
    Bytes(bytes.round() as u64).to_string()
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

/// `model.py:88`, or nothing for a line that is not known.
pub(crate) fn line(source: Option<&Source>) -> String {
    source.map(ToString::to_string).unwrap_or_default()
}

/// `1.5 million`.
pub fn number(value: f64) -> String {
    with_unit(value, &[(1.0, ""), (1e6, "million"), (1e9, "billion"), (1e12, "trillion")])
}

/// `1 chip`, `8 chips`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A metric's label and value, by the unit that its name ends in.
pub fn metric(name: &str, value: &Value) -> (String, String) {
    let words = |name: &str| name.replace('_', " ").replace("hbm", "HBM");
    let Some(amount) = value.as_f64() else {
        let text = match value {
            Value::Bool(flag) => if *flag { "yes" } else { "no" }.to_owned(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        return (words(name), text);
    };
    if let Some(what) = name.strip_suffix("seconds") {
        (words(what) + "time", seconds(amount))
    } else if let Some(what) = name.strip_suffix("_bytes_per_second") {
        (words(what) + " bandwidth", tpusim_core::Bandwidth(amount).to_string())
    } else if let Some(what) = name.strip_suffix("_bytes") {
        (words(what), bytes(amount))
    } else if let Some(what) = name.strip_suffix("_usd") {
        (words(what), format!("${amount:.2}"))
    } else if let Some(what) = name.strip_suffix("_kwh") {
        (words(what), format!("{} kWh", number(amount)))
    } else if name == "mfu" {
        ("MFU (share of peak FLOP/s)".to_owned(), percent(amount))
    } else if ["goodput", "utilisation", "fraction"].iter().any(|end| name.ends_with(end)) {
        (words(name), percent(amount))
    } else {
        (words(name), number(amount))
    }
}

/// Lines up `rows` in indented columns. `alignment` has `<` or `>` for each column.
pub fn table(alignment: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        let lengths =
            rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count());
        lengths.max().unwrap_or(0).min(200)
    };
    let columns: Vec<_> = alignment.chars().enumerate().map(|(i, side)| (side, width(i))).collect();
    let mut text = String::new();
    for row in rows {
        let padded =
            row.iter().map(|cell| printable(cell)).zip(&columns).map(|(cell, &(side, width))| {
                if side == '>' { format!("  {cell:>width$}") } else { format!("  {cell:width$}") }
            });
        text += padded.collect::<String>().trim_end();
        text.push('\n');
    }
    text
}

/// Without control characters, which steer terminals and are illegal in XML.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), " ")
}

/// One row of a [`table`], from anything that prints.
#[macro_export]
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
