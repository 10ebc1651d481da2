//! Reads typed values from [`Settings`] and collects every problem on the way.
//!
//! A table's reader asks for each key that it knows, and never stops at a problem: a bad value
//! reads as `None`. What nobody asked for is then an unknown key, and the keys that were asked for
//! supply the suggestion. So there is no separate list of keys to keep true.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use tpusim_core::units::{parse_count, parse_number};
use tpusim_core::{SimTime, closest, suggest};

use crate::problem::{Origin, Problems};
use crate::schema::Kind;
use crate::settings::{Setting, Settings, Value};

pub struct Reader<'a> {
    settings: &'a Settings,
    is_read: Vec<bool>,
    /// The keys and tables that were asked for.
    known: Vec<String>,
    problems: Problems,
    /// For the schema: each key whose value was asked for, and what it takes.
    kinds: Option<Vec<(String, Option<Kind>)>>,
}

impl<'a> Reader<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let is_read = vec![false; settings.entries.len()];
        Self { settings, is_read, known: Vec::new(), problems: Problems::default(), kinds: None }
    }

    pub(crate) fn noting_kinds(settings: &'a Settings) -> Self {
        Self { kinds: Some(Vec::new()), ..Self::new(settings) }
    }

    pub(crate) fn into_kinds(self) -> Vec<(String, Option<Kind>)> {
        self.kinds.unwrap_or_default()
    }

    /// Says what the key that was last asked for takes, and passes its value on.
    fn of_kind<T>(&mut self, kind: impl FnOnce() -> Kind, value: T) -> T {
        if let Some(last) = self.kinds.as_mut().and_then(|kinds| kinds.last_mut()) {
            last.1 = Some(kind());
        }
        value
    }

    /// The value of `key` as `parse` reads it; `None` if it is unset or bad.
    pub fn with<T, E: Display>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        let text = self.text(key)?;
        self.check(key, parse(text))
    }

    /// A size, a time, a bandwidth, a shape, or anything else that parses.
    pub fn get<T: FromStr<Err: Display>>(&mut self, key: &str) -> Option<T> {
        self.with(key, str::parse)
    }

    pub fn count(&mut self, key: &str, limit: usize) -> Option<usize> {
        self.with(key, |text| count_up_to(text, limit))
    }

    pub fn number(&mut self, key: &str, range: RangeInclusive<f64>) -> Option<f64> {
        self.with(key, |text| match parse_number(text).map_err(|error| error.to_string())? {
            number if range.contains(&number) => Ok(number),
            _ => Err(format!("`{text}` is not from {} to {}", range.start(), range.end())),
        })
    }

    pub fn seconds(&mut self, key: &str) -> Option<f64> {
        self.get(key).map(SimTime::seconds)
    }

    pub fn positive_seconds(&mut self, key: &str) -> Option<f64> {
        let seconds = self.seconds(key)?;
        self.check(key, if seconds > 0.0 { Ok(seconds) } else { Err("must be above 0") })
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        let flag = self.with(key, |text| match text.to_lowercase().as_str() {
            "true" | "yes" | "1" => Ok(true),
            "false" | "no" | "0" => Ok(false),
            _ => Err(format!("`{text}` is neither true nor false")),
        });
        self.of_kind(|| Kind::Flag, flag)
    }

    pub fn choice<T: Clone>(&mut self, key: &str, options: &[(&str, T)]) -> Option<T> {
        let chosen = self.with(key, |text| one_of(text, options));
        self.of_kind(|| Kind::Choice(options.iter().map(|it| it.0.to_owned()).collect()), chosen)
    }

    /// The items of a list, each as `parse` reads it.
    pub fn list<T, E: Display>(
        &mut self,
        key: &str,
        parse: impl FnMut(&str) -> Result<T, E>,
    ) -> Option<Vec<T>> {
        let setting = self.setting(key);
        let words = self.of_kind(|| Kind::List, setting)?.value.words();
        self.check(key, words.into_iter().map(parse).collect::<Result<_, _>>())
    }

    /// A path, which in a file is relative to that file.
    pub fn path(&mut self, key: &str) -> Option<PathBuf> {
        let text = self.text(key)?;
        Some(self.origin_of(key).resolve(text))
    }

    /// Makes it a problem for `key` to be unset.
    pub fn require(&mut self, key: &str, example: &str) {
        if !self.settings.entries.iter().any(|setting| setting.key == key) {
            self.problems
                .add(self.origin_of(key), format!("`{key}` is missing; for example, {example}"));
        }
    }

    /// Whether `table` is there, even if it is empty.
    pub fn has(&mut self, table: &str) -> bool {
        self.known.push(table.to_owned());
        self.settings.entries.iter().any(|setting| setting.is_in(table))
    }

    /// Takes what has not been read of `table`: for a table whose keys are not fixed, or to say no
    /// more about one that makes no sense.
    pub fn rest_of(&mut self, table: &str) -> Vec<&'a Setting> {
        self.known.push(table.to_owned());
        let entries = self.settings.entries.iter().zip(&mut self.is_read);
        let inside = entries.filter(|(setting, _)| setting.is_in(table));
        inside
            .filter_map(|(setting, is_read)| (!std::mem::replace(is_read, true)).then_some(setting))
            .collect()
    }

    /// The value in `result`, or else its error becomes a problem with `key`.
    pub fn check<T, E: Display>(&mut self, key: &str, result: Result<T, E>) -> Option<T> {
        result.map_err(|error| self.problem(key, error)).ok()
    }

    pub fn problem(&mut self, key: &str, message: impl Display) {
        self.problems.add(self.origin_of(key), format!("`{key}`: {message}"));
    }

    /// How many problems there are so far: a reader compares two counts to tell if it found one.
    pub fn problem_count(&self) -> usize {
        self.problems.count()
    }

    /// Adds problems that have their own places, such as those of another file.
    pub fn report(&mut self, problems: Problems) {
        self.problems.extend(problems);
    }

    /// Where `key` was set; if it was not, where the nearest table around it was.
    pub fn origin_of(&self, key: &str) -> Origin {
        match (
            self.settings.entries.iter().find(|setting| setting.key == key),
            key.rsplit_once('.'),
        ) {
            (Some(setting), _) => setting.origin.clone(),
            (None, Some((table, _))) => self.origin_of(table),
            (None, None) => self.settings.origin.clone(),
        }
    }

    /// Fails with every problem, the keys that nothing read among them.
    pub fn finish(mut self) -> Result<(), Problems> {
        let mut reported: Vec<&str> = Vec::new();
        for (setting, _) in
            self.settings.entries.iter().zip(&self.is_read).filter(|(_, read)| !**read)
        {
            let prefix = format!("{}.", setting.key);
            let is_known = |key: &String| *key == setting.key || key.starts_with(&prefix);
            let is_known_table = setting.value == Value::Table && self.known.iter().any(is_known);
            if is_known_table || reported.iter().any(|table| setting.is_in(table)) {
                continue;
            }
            self.problems.add(setting.origin.clone(), self.unknown(&setting.key));
            reported.push(&setting.key);
            if self.problems.is_full() {
                break;
            }
        }
        self.problems.into_result()
    }

    /// Lets `key` be suggested without reading it.
    pub(crate) fn mention(&mut self, key: String) {
        self.known.push(key);
    }

    pub(crate) fn unread(&self, table: &str) -> Vec<&'a Setting> {
        let entries = self.settings.entries.iter().zip(&self.is_read);
        entries.filter(|(s, is_read)| !**is_read && s.is_in(table)).map(|(s, _)| s).collect()
    }

    fn unknown(&self, key: &str) -> String {
        let (table, name) = key.rsplit_once('.').unwrap_or(("", key));
        let split = self.known.iter().map(|known| known.rsplit_once('.').unwrap_or(("", known)));
        let mut siblings: Vec<_> = split.clone().filter(|k| k.0 == table).map(|k| k.1).collect();
        siblings.sort_unstable();
        siblings.dedup();
        let elsewhere = split.clone().find(|known| known.1 == name && known.0 != table);
        let fix = if self.known.iter().any(|known| known.starts_with(&format!("{key}."))) {
            "it is a table, and takes keys rather than a value".to_owned()
        } else if let Some((table, name)) = elsewhere.filter(|known| !known.0.is_empty()) {
            format!("did you mean `{table}.{name}`?")
        } else if !siblings.is_empty() {
            suggest(name, siblings)
        } else if let Some(close) = closest(key, self.known.iter().map(String::as_str)) {
            format!("did you mean `{close}`?")
        } else {
            format!("there is no table `{table}`")
        };
        format!("unknown key `{key}`; {fix}")
    }

    fn setting(&mut self, key: &str) -> Option<&'a Setting> {
        self.known.push(key.to_owned());
        self.kinds.iter_mut().for_each(|kinds| kinds.push((key.to_owned(), None)));
        let index = self.settings.entries.iter().position(|setting| setting.key == key)?;
        self.is_read[index] = true;
        Some(&self.settings.entries[index])
    }

    fn text(&mut self, key: &str) -> Option<&'a str> {
        match &self.setting(key)?.value {
            Value::Text(text) => Some(text),
            _ => self.check(key, Err("takes one value, not a list or a table")),
        }
    }
}

/// A whole number from 1 to `limit`.
pub(crate) fn count_up_to(text: &str, limit: usize) -> Result<usize, String> {
    match parse_count(text).map_err(|error| error.to_string())? {
        count if (1..=limit as u64).contains(&count) => Ok(count as usize),
        _ => Err(format!("`{text}` is not from 1 to the limit of {limit}")),
    }
}

/// One of some names, in any letter case, with `-` or `_` between words.
pub(crate) fn one_of<T: Clone>(text: &str, options: &[(&str, T)]) -> Result<T, String> {
    let plain = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
    let found = options.iter().find(|(name, _)| plain(name) == plain(text));
    let fix = || suggest(text, options.iter().map(|it| it.0));
    found.map(|it| it.1.clone()).ok_or_else(|| format!("`{text}` is unknown; {}", fix()))
}
