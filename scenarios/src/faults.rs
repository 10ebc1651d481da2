//! `[[faults]]`.

use indexmap::IndexMap;
use tpusim_core::Fault;

use crate::{Origin, Problems, Reader, Setting, Value};

/// The faults, each with its place. `faults.kind` with no number, as in a CSV, is one fault.
pub fn read_faults(reader: &mut Reader) -> Vec<(Origin, Fault)> {
    let mut tables = IndexMap::new();
    for Setting { key, value, origin } in reader.rest_of("faults") {
        let (table, entry) = match (value, key.rsplit_once('.')) {
            (Value::Table, _) if key == "faults" => continue,
            (Value::Table, _) => (key.as_str(), None),
            (Value::Text(text), Some((table, name))) => (table, Some((name, text.clone()))),
            (Value::List(items), Some((table, name))) => (table, Some((name, items.join(" ")))),
            (Value::List(items), None) if items.is_empty() => continue,
            (_, None) => {
                reader.problem(key, "each fault is a table: write [[faults]] and then its keys");
                continue;
            }
        };
        tables.entry(table).or_insert((origin, Vec::new())).1.extend(entry);
    }
    let mut faults = Vec::new();
    for (origin, entries) in tables.into_values() {
        let keys: Vec<_> = entries.iter().map(|(name, text)| (*name, text.as_str())).collect();
        match Fault::from_keys(&keys) {
            Ok(fault) => faults.push((origin.clone(), fault)),
            Err(error) => reader.report(Problems::at(origin.clone(), error)),
        }
    }
    faults
}
