//! A scenario before it is understood: dotted keys, their text, and where each was written.
//!
//! TOML files, `--set` and CSV rows all become [`Settings`], so they share one set of checks and
//! messages. The `n`th table of `[[faults]]` has the keys `faults.n.kind`, and so on.

use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::problem::{Origin, Problems, read_text};

/// The keys whose values are files.
pub(crate) const PATHS: [&str; 6] = [
    "hardware.calibration",
    "model.config",
    "serving.trace",
    "fleet.jobs",
    "program.file",
    "benchmark.flows",
];

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub(crate) entries: Vec<Setting>,
    /// Where to report what is missing.
    pub(crate) origin: Origin,
}

#[derive(Clone, Debug)]
pub struct Setting {
    /// In lower case.
    pub key: String,
    pub value: Value,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(String),
    List(Vec<String>),
    /// A table, whose own keys follow. An empty one still asks for something.
    Table,
}

impl Settings {
    pub fn new(origin: Origin) -> Self {
        Self { entries: Vec::new(), origin }
    }

    pub fn from_file(path: &Path) -> Result<Self, Problems> {
        Self::from_toml(&read_text(path)?, path)
    }

    /// `path` names the text in messages, and files are looked for beside it.
    pub fn from_toml(text: &str, path: &Path) -> Result<Self, Problems> {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let mut file = TomlFile {
            settings: Self::new(Origin::File(path.into())),
            problems: Problems::default(),
            path: path.into(),
            line_ends,
        };
        let (table, errors) = DeTable::parse_recoverable(text);
        for error in &errors {
            let origin = file.origin(error.span().map_or(0, |span| span.start));
            file.problems.add(origin, error.message());
        }
        if errors.is_empty() {
            file.add_table("", table.get_ref());
        }
        file.problems.into_result().map(|()| file.settings)
    }

    /// Sets `key`, replacing what was there.
    pub fn set(&mut self, key: &str, value: Value, origin: Origin) {
        let setting = Setting { key: key.trim().to_lowercase(), value, origin };
        match self.entries.iter_mut().find(|known| known.key == setting.key) {
            Some(known) => *known = setting,
            None => self.entries.push(setting),
        }
    }

    /// Applies each `KEY=VALUE` of `--set`. An empty value unsets the key and all below it.
    pub fn assign(&mut self, assignments: &[String]) -> Result<(), Problems> {
        let (origin, mut problems) = (Origin::Option("--set"), Problems::default());
        for assignment in assignments {
            let Some((key, text)) = assignment.split_once('=') else {
                let example = "such as hardware.slice=v5e-8";
                problems.add(origin.clone(), format!("`{assignment}` is not KEY=VALUE, {example}"));
                continue;
            };
            let (key, text) = (key.trim().to_lowercase(), text.trim());
            self.take_table(&key);
            // A value may also be written as in a file: quoted, as a list or as a table.
            let looks_like_toml = text.starts_with(['"', '\'', '[', '{']);
            match Self::from_toml(&format!("value = {text}"), Path::new("")) {
                Ok(parsed) if looks_like_toml => {
                    for setting in parsed.entries {
                        self.set(
                            &setting.key.replacen("value", &key, 1),
                            setting.value,
                            origin.clone(),
                        );
                    }
                }
                _ if text.is_empty() => {}
                _ => self.set(&key, Value::Text(text.to_owned()), origin.clone()),
            }
        }
        problems.into_result()
    }

    /// The settings as a file that reads the same from any folder.
    pub(crate) fn to_toml(&self) -> String {
        let typed = |text: &String| {
            let is_plain =
                |value: &toml::Value| value.is_integer() || value.is_float() || value.is_bool();
            text.parse().ok().filter(is_plain).unwrap_or_else(|| toml::Value::from(text.as_str()))
        };
        let mut file = toml::Table::new();
        for Setting { key, value, origin } in &self.entries {
            let mut path: Vec<_> = key.split('.').collect();
            let name = if *value == Value::Table { None } else { path.pop() };
            let table = path.into_iter().fold(&mut file, |table, name| {
                let entry = table.entry(name).or_insert_with(|| toml::Table::new().into());
                entry.as_table_mut().expect("the settings were read, so this is a table")
            });
            table.extend(name.map(|name| {
                let value = match value {
                    Value::Text(text) if PATHS.contains(&key.as_str()) => {
                        let path = origin.resolve(text);
                        std::path::absolute(&path).unwrap_or(path).display().to_string().into()
                    }
                    Value::Text(text) => typed(text),
                    list => list.words().into(),
                };
                (name.to_owned(), value)
            }));
        }
        file.to_string()
    }

    /// Removes `table` and the keys in it, and returns them.
    pub fn take_table(&mut self, table: &str) -> Vec<Setting> {
        self.entries.extract_if(.., |setting| setting.is_in(table)).collect()
    }
}

impl Setting {
    /// Whether this is `table` itself or a key below it.
    pub fn is_in(&self, table: &str) -> bool {
        self.key.strip_prefix(table).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

impl Value {
    /// The items of a list, which as text has spaces or commas between them.
    pub fn words(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => text.split([' ', '\t', ',']).filter(|w| !w.is_empty()).collect(),
            Self::List(items) => items.iter().map(String::as_str).collect(),
            Self::Table => Vec::new(),
        }
    }
}

struct TomlFile {
    settings: Settings,
    problems: Problems,
    path: Arc<Path>,
    line_ends: Vec<usize>,
}

impl TomlFile {
    fn origin(&self, offset: usize) -> Origin {
        Origin::Line(
            Arc::clone(&self.path),
            1 + self.line_ends.partition_point(|&end| end < offset),
        )
    }

    fn add_table(&mut self, prefix: &str, table: &DeTable) {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let mut seen = std::collections::HashSet::new();
        for (name, value) in entries {
            let key = format!("{prefix}{}", name.get_ref().trim().to_lowercase());
            if seen.insert(key.clone()) {
                self.add(key, name.span().start, value.get_ref());
            } else {
                self.problems
                    .add(self.origin(name.span().start), format!("`{key}` is given twice"));
            }
        }
    }

    fn add(&mut self, key: String, offset: usize, value: &DeValue) {
        let origin = self.origin(offset);
        let is_table = |item: &Spanned<DeValue>| item.get_ref().is_table();
        let flat = match value {
            DeValue::Table(_) => Some(Value::Table),
            DeValue::Array(items) if items.iter().any(is_table) => {
                for (index, item) in items.iter().enumerate() {
                    self.add(format!("{key}.{index}"), item.span().start, item.get_ref());
                }
                return;
            }
            DeValue::Array(items) => items
                .iter()
                .map(|item| scalar(item.get_ref()))
                .collect::<Option<_>>()
                .map(Value::List),
            other => scalar(other).map(Value::Text),
        };
        match flat {
            Some(flat) => {
                self.settings.entries.push(Setting { key: key.clone(), value: flat, origin })
            }
            None => self.problems.add(origin, format!("`{key}`: a list cannot hold lists")),
        }
        if let DeValue::Table(table) = value {
            self.add_table(&format!("{key}."), table);
        }
    }
}

fn scalar(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.trim().to_owned(),
        DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
            Ok(decimal) => decimal.to_string(),
            Err(_) => number.to_string(),
        },
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}
