//! Runs the `tpusim` binary as a user does.

use std::process::Command;

use serde_json::Value;

pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `arguments`, split at spaces, in a new folder with `files`. `$CRATE` is this crate's folder.
pub fn tpusim(arguments: &str, files: &[(&str, &str)]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }
    let words =
        arguments.split_whitespace().map(|w| w.replace("$CRATE", env!("CARGO_MANIFEST_DIR")));
    let output = Command::new(env!("CARGO_BIN_EXE_tpusim"))
        .args(words)
        .current_dir(&folder)
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Output { status: output.status.code().unwrap(), stdout, stderr }
}

impl Output {
    /// The JSON values on stdout.
    pub fn json(&self) -> Vec<Value> {
        serde_json::Deserializer::from_str(&self.stdout).into_iter().map(Result::unwrap).collect()
    }

    #[track_caller]
    pub fn assert_refused(&self, cause: &str) {
        assert!(
            self.status == 2 && self.stderr.contains(cause),
            "{}: {}",
            self.status,
            self.stderr
        );
    }
}

/// The metrics of a run, whether or not it fits.
#[track_caller]
pub fn metrics(arguments: &str, files: &[(&str, &str)]) -> Value {
    let output = tpusim(&format!("{arguments} --json"), files);
    assert!(output.status < 2, "{}", output.stderr);
    output.json().remove(0)["metrics"].take()
}

/// The median and the 90th percentile of the errors on a table of measurements.
pub fn errors_against_measured(table: &str) -> (f64, f64) {
    let rows = tpusim(&format!("sweep $CRATE/measurements/{table}.csv --json"), &[]).json();
    let error = |row: &Value| row["relative_error"].as_object()?.values().next()?.as_f64();
    let mut errors: Vec<_> = rows.iter().map(|row| error(row).unwrap().abs()).collect();
    errors.sort_by(f64::total_cmp);
    let count = errors.len();
    ((errors[(count - 1) / 2] + errors[count / 2]) / 2.0, errors[(9 * count).div_ceil(10) - 1])
}
