//! A JSON Schema of scenarios, made by watching which keys the readers ask for.

use serde_json::{Map, Value as Json, json};
use tpusim_core::ChipSpec;
use tpusim_models::Model;
use tpusim_runtime::hosts::HostSettings;

use crate::{Reader, Settings, plan, read_hardware, scenario};

/// What a key takes, beyond a number or a text.
#[derive(Clone)]
pub(crate) enum Kind {
    Flag,
    Choice(Vec<String>),
    List,
}

/// Between them, these make every reader ask for all its keys.
const PROBES: &[&str] = &[
    "[training]\n[reliability]",
    "[serving]",
    "[fleet]",
    "[program]",
    "benchmark.op = 'matmul'",
    "benchmark.op = 'copy'",
    "benchmark.op = 'all_reduce'",
    "benchmark.op = 'ragged_all_to_all'",
    "benchmark.op = 'flows'",
];

pub fn scenario_schema() -> Json {
    let mut schema = table();
    let mut keys: Vec<(String, Option<Kind>)> = Vec::new();
    for probe in PROBES {
        let text = format!("hardware.slice = 'v5p-128'\n{probe}");
        let settings = Settings::from_toml(&text, "".as_ref()).expect("a probe is TOML");
        let mut reader = Reader::noting_kinds(&settings);
        let hardware = read_hardware(&mut reader);
        scenario::read_workload(&mut reader, hardware.as_ref());
        plan::Search::read(&mut reader, &settings, hardware.as_ref());
        keys.extend(reader.into_kinds());
    }
    keys.extend(ChipSpec::FIGURES.iter().map(|figure| (format!("hardware.{}", figure.0), None)));
    for (key, kind) in keys {
        let (path, name) = key.rsplit_once('.').expect("every key is in a table");
        let parent = path.split('.').fold(&mut schema, |parent, name| {
            let child = &mut parent["properties"][name];
            if child.is_null() {
                *child = table();
            }
            child
        });
        let known = &mut parent["properties"][name];
        // Where two readers differ on a key, it takes what either does.
        *known = property(
            &key,
            kind.filter(|kind| known.is_null() || *known == property(&key, Some(kind.clone()))),
        );
    }
    schema["properties"]["faults"] =
        json!({ "type": ["array", "object"], "items": { "type": "object" } });
    schema["properties"]["sweep"] = json!({ "type": "object" });
    schema["$schema"] = json!("https://json-schema.org/draft/2020-12/schema");
    schema["title"] = json!("A tpusim scenario");
    schema
}

fn table() -> Json {
    json!({ "type": "object", "additionalProperties": false, "properties": Map::new() })
}

fn property(key: &str, kind: Option<Kind>) -> Json {
    let mut property = match kind {
        None => json!({ "type": ["number", "string"] }),
        Some(Kind::Flag) => json!({ "type": "boolean" }),
        Some(Kind::Choice(names)) => json!({ "enum": names }),
        Some(Kind::List) => json!({ "type": ["array", "number", "string"] }),
    };
    let (table, name) = key.split_once('.').unwrap_or_default();
    let meanings: Vec<(&str, &str)> = match table {
        "hardware" => ChipSpec::FIGURES.into(),
        "hosts" => HostSettings::KEYS.into(),
        "model" => {
            let counts = Model::COUNTS.iter().map(|it| (it.0, it.1));
            counts.chain(Model::FLAGS.iter().map(|it| (it.0, it.1))).collect()
        }
        _ => Vec::new(),
    };
    if let Some((_, meaning)) = meanings.into_iter().find(|it| it.0 == name) {
        property["description"] = json!(meaning.trim());
    }
    if key == "model.name" {
        property["examples"] = Model::catalogue().iter().map(|it| it.0.as_str()).collect();
    }
    property
}
