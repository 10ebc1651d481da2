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
