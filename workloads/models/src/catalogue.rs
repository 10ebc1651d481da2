//! The built-in models, read from `data/models.toml`.

use std::sync::LazyLock;

use toml::de::{DeTable, DeValue};

use crate::Model;

const DATA: &str = include_str!("../data/models.toml");

impl Model {
    /// Every built-in model with its name.
    pub fn catalogue() -> &'static [(String, Self)] {
        static CATALOGUE: LazyLock<Vec<(String, Model)>> = LazyLock::new(read);
        &CATALOGUE
    }

    /// Letter case and separators do not matter: `Llama-3.1-8B` is `llama3.1-8b`.
    pub fn named(name: &str) -> Option<Self> {
        fn plain(name: &str) -> impl Iterator<Item = u8> {
            name.bytes().filter(|byte| !b"-_ ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
        }
        let found = Self::catalogue().iter().find(|(known, _)| plain(known).eq(plain(name)));
        found.map(|(_, model)| model.clone())
    }
}

fn read() -> Vec<(String, Model)> {
    let data = DeTable::parse(DATA).expect("valid TOML");
    let mut entries: Vec<_> = data.get_ref().iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    let mut models: Vec<(String, Model)> = Vec::new();
    for (name, entry) in entries {
        let get = |key: &str| entry.get_ref().get(key).map(|value| value.get_ref());
        let mut model = get("like").and_then(DeValue::as_str).map_or_else(Model::default, |like| {
            models.iter().find(|known| known.0 == like).expect("an earlier model").1.clone()
        });
        for (key, _, field) in Model::COUNTS {
            if let Some(count) = get(key).and_then(DeValue::as_integer) {
                *field(&mut model) = count.as_str().parse().expect("a count");
            }
        }
        for (key, _, field) in Model::FLAGS {
            if let Some(flag) = get(key).and_then(DeValue::as_bool) {
                *field(&mut model) = flag;
            }
        }
        models.push((name.get_ref().to_string(), model));
    }
    models
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameter_counts_are_the_published_ones() {
        let data: toml::Table = DATA.parse().unwrap();
        for (name, model) in Model::catalogue() {
            assert_eq!(model.problems(), [], "{name}");
            let Some(published) = data[name].get("billions") else { continue };
            let ratio = model.parameter_count() as f64 / 1e9 / published.as_float().unwrap();
            assert!((ratio - 1.0).abs() < 0.012, "{name}: {ratio}");
        }
    }

    #[test]
    fn experts_leave_most_parameters_idle() {
        let active = |name| Model::named(name).unwrap().active_parameter_count() as f64 / 1e9;
        assert!((active("DeepSeek3_671B") - 37.0).abs() < 1.0);
        assert!((active("mixtral-8x7b") - 12.9).abs() < 0.1);
    }
}
