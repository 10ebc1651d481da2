//! Bad input: where it is, what is wrong with it, and how to put it right.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where a setting or a row came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A line of a file, counted from 1.
    Line(Arc<Path>, usize),
    File(Arc<Path>),
    /// A command-line option, such as `--set`.
    Option(&'static str),
    #[default]
    Nowhere,
}

impl Origin {
    /// `path` as written here: in a file, it is relative to that file's folder.
    pub fn resolve(&self, path: &str) -> PathBuf {
        match self {
            Self::Line(file, _) | Self::File(file) => file.with_file_name("").join(path),
            Self::Option(_) | Self::Nowhere => path.into(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(file, line) => write!(f, "{}:{line}", file.display()),
            Self::File(file) => file.display().fmt(f),
            Self::Option(option) => f.write_str(option),
            Self::Nowhere => Ok(()),
        }
    }
}

/// Everything that is wrong with some input. It makes `tpusim` exit with status 2.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems(Vec<(Origin, String)>);

impl Problems {
    /// More than this are not listed, so a reader may stop looking.
    const LISTED: usize = 20;

    pub fn at(origin: Origin, message: impl fmt::Display) -> Self {
        Self(vec![(origin, message.to_string())])
    }

    /// A problem that has no place in a file.
    pub fn new(message: impl fmt::Display) -> Self {
        Self::at(Origin::Nowhere, message)
    }

    pub fn add(&mut self, origin: Origin, message: impl fmt::Display) {
        self.0.push((origin, message.to_string()));
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() > Self::LISTED
    }

    /// `Ok` if there are none; else the problems in the order of their lines.
    pub fn into_result(mut self) -> Result<(), Self> {
        self.0.sort_by(|a, b| a.0.cmp(&b.0));
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Problems {
    /// One line for each problem.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (origin, message)) in self.0.iter().take(Self::LISTED).enumerate() {
            f.write_str(if index > 0 { "\n" } else { "" })?;
            if *origin != Origin::Nowhere {
                write!(f, "{origin}: ")?;
            }
            f.write_str(&message.replace(char::is_control, " "))?;
        }
        f.write_str(if self.is_full() { "\nthere are more problems" } else { "" })
    }
}

impl std::error::Error for Problems {}

/// The contents of a text file, without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String, Problems> {
    let problem = |message: String| Problems::at(Origin::File(path.into()), message);
    let bytes = std::fs::read(path).map_err(|error| problem(format!("cannot be read: {error}")))?;
    let mut text = String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| problem("is not UTF-8 text; save it again with that encoding".to_owned()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
