//! Records as files: written whole or not at all, and read with an error that says what is wrong.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::{FORMAT, Record};

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("cannot read {path}: {source}")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write {path}: {source}")]
    Write { path: PathBuf, source: io::Error },
    #[error("{0} is truncated: it ends before the run record does")]
    Truncated(PathBuf),
    #[error("{path} is not a tpusim run record: {cause}")]
    Foreign { path: PathBuf, cause: String },
    #[error("{path} is a newer run record (format {format}; this tpusim reads {FORMAT}): upgrade")]
    Newer { path: PathBuf, format: u64 },
}

/// What every format has.
#[derive(Deserialize)]
struct Header {
    format: u64,
    #[serde(rename = "backend")]
    _backend: IgnoredAny,
}

impl Record {
    /// The record as it is stored, with a final newline.
    pub fn to_json(&self) -> String {
        let mut json = serde_json::Serializer::with_formatter(Vec::new(), Layout::default());
        self.serialize(&mut json).expect("plain data");
        String::from_utf8(json.into_inner()).expect("JSON is UTF-8") + "\n"
    }

    pub fn write(&self, path: &Path) -> Result<(), RecordError> {
        write_atomically(path, self.to_json().as_bytes())
            .map_err(|source| RecordError::Write { path: path.into(), source })
    }

    pub fn read(path: &Path) -> Result<Self, RecordError> {
        let bytes = std::fs::read(path);
        let bytes = bytes.map_err(|source| RecordError::Read { path: path.into(), source })?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        // A number that is cut short would read as bad syntax rather than as an early end.
        let json =
            &json[..json.iter().rposition(|byte| !b".e+-".contains(byte)).map_or(0, |i| i + 1)];
        let refuse = |error: serde_json::Error| match error.is_eof() {
            true => RecordError::Truncated(path.into()),
            false => RecordError::Foreign { path: path.into(), cause: error.to_string() },
        };
        let whole = serde_json::from_slice::<Self>(json);
        if whole.as_ref().is_ok_and(|record| record.format == FORMAT && !record.backend.is_empty())
        {
            return whole.map_err(refuse);
        }
        // Only the header tells which way the file is wrong.
        let Header { format, .. } = serde_json::from_slice(json).map_err(refuse)?;
        if format > FORMAT {
            return Err(RecordError::Newer { path: path.into(), format });
        }
        whole.map_err(refuse)
    }
}

/// Replaces the file at `path` in one step, so that a reader never sees a part of it.
pub fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    // A link is followed, and a pipe, a device or a file that has no name left is written to: none
    // may be replaced.
    let existing = std::fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file() || path.canonicalize().is_err())
    {
        return std::fs::write(path, contents);
    }
    let path = follow_links(path)?;
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let mut file = builder.tempfile_in(path.parent().unwrap_or(&path)).map_err(|e| e.kind())?;
    if let Some(metadata) = existing {
        file.as_file().set_permissions(metadata.permissions())?;
    }
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}

/// The absolute path of the file that `path` leads to, whether or not that exists yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    match path.canonicalize() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => match path.read_link() {
            Ok(target) => follow_links(&path.with_file_name(target)),
            Err(_) => Ok(path),
        },
        resolved => resolved,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(contents: &str) -> Result<Record, RecordError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), contents).unwrap();
        Record::read(file.path())
    }

    fn sample() -> Record {
        let mut record = Record::new(&"v5e-8".parse().unwrap());
        record.set_metric("seconds", 0.1 + 0.2);
        record
    }

    #[test]
    fn a_record_reads_back_and_leaves_no_other_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.json");
        sample().write(&path).unwrap();
        sample().write(&path).unwrap();
        assert_eq!(Record::read(&path).unwrap(), sample());
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn a_link_is_kept_whether_or_not_its_file_exists() {
        let folder = tempfile::tempdir().unwrap();
        let link = folder.path().join("latest.json");
        std::os::unix::fs::symlink("run.json", &link).unwrap();
        for contents in ["first", "second"] {
            write_atomically(&link, contents.as_bytes()).unwrap();
            assert_eq!(std::fs::read_to_string(folder.path().join("run.json")).unwrap(), contents);
            assert!(link.is_symlink());
        }
    }

    #[test]
    fn every_truncation_is_called_one() {
        let json = sample().to_json();
        for length in 0..json.trim_end().len() {
            assert!(matches!(read(&json[..length]), Err(RecordError::Truncated(_))), "{length}");
        }
    }

    #[test]
    fn foreign_and_newer_files_are_told_apart() {
        for foreign in ["a,b\n1,2\n", "{}", r#"{"format": 1}"#, r#"{"format": "png"}"#] {
            assert!(matches!(read(foreign), Err(RecordError::Foreign { .. })), "{foreign}");
        }
        let newer = r#"{"format": 2, "backend": {}, "programs": 7}"#;
        assert!(matches!(read(newer), Err(RecordError::Newer { format: 2, .. })));
    }
}
