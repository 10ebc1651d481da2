//! The file by which a sweep resumes: the metrics of each finished row, under a hash of its input.
//!
//! Lines are only ever added. A row that has changed, or whose files have, is simply not found.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use tpusim_reports::Metrics;

use crate::settings::PATHS;
use crate::{Origin, Problems, Settings};

const HEADER: &str = "tpusim sweep journal 1\n";

pub(super) struct Journal {
    file: File,
    origin: Origin,
    /// As JSON, which is a tenth of the size.
    finished: HashMap<u64, String>,
}

impl Journal {
    pub fn open(path: &Path) -> Result<Self, Problems> {
        let origin = Origin::File(path.into());
        let failed = |error| Problems::at(origin.clone(), error);
        let mut file =
            File::options().read(true).append(true).create(true).open(path).map_err(failed)?;
        let mut lines = BufReader::new(&file).lines();
        let first = lines.next().transpose().map_err(failed)?;
        if first.as_ref().is_some_and(|line| line != HEADER.trim_end()) {
            return Err(Problems::at(origin, "is not a sweep's journal, and is left as it is"));
        }
        let entry = |line: String| {
            let (hash, metrics) = line.split_once(' ')?;
            Some((u64::from_str_radix(hash, 16).ok()?, metrics.to_owned()))
        };
        let finished = lines.map_while(Result::ok).filter_map(entry).collect();
        // The last run may have been stopped in the middle of a line.
        file.write_all(if first.is_none() { HEADER } else { "\n" }.as_bytes()).map_err(failed)?;
        Ok(Self { file, origin, finished })
    }

    pub fn key(settings: &Settings) -> u64 {
        let mut hasher = DefaultHasher::new();
        env!("CARGO_PKG_VERSION").hash(&mut hasher);
        for setting in &settings.entries {
            (&setting.key, setting.value.words()).hash(&mut hasher);
            if let (true, crate::Value::Text(path)) =
                (PATHS.contains(&&*setting.key), &setting.value)
            {
                let about = setting.origin.resolve(path).metadata().ok();
                about.map(|it| (it.len(), it.modified().ok())).hash(&mut hasher);
            }
        }
        hasher.finish()
    }

    pub fn find(&self, key: u64) -> Option<Metrics> {
        serde_json::from_str(self.finished.get(&key)?).ok()
    }

    pub fn add(&self, key: u64, metrics: &Metrics) -> Result<(), Problems> {
        let line = format!("{key:016x} {}\n", serde_json::json!(metrics));
        (&self.file)
            .write_all(line.as_bytes())
            .map_err(|error| Problems::at(self.origin.clone(), error))
    }
}
