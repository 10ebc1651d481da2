//! Writes results to files and streams, without losing an input or the exit status.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use tpusim::{Origin, Problems};

/// Writes what `--output` asks for, but never over a file that it was made from.
pub fn write_output(text: &str, path: &Path, inputs: &[PathBuf]) -> Result<(), Problems> {
    if inputs.iter().any(|input| tpusim::is_same_file(input, path)) {
        return Err(Problems::at(
            Origin::Option("--output"),
            "this would overwrite the input file",
        ));
    }
    tpusim::write_file(path, text.as_bytes())
}

/// Writes a record, but never over the file that it was made from.
pub fn store(
    record: &tpusim_reports::Record,
    path: &Path,
    input: Option<&Path>,
) -> Result<(), Problems> {
    if input.is_some_and(|input| tpusim::is_same_file(input, path)) {
        return Err(Problems::at(
            Origin::Option("--record"),
            "this would overwrite the input file",
        ));
    }
    tpusim::uninterrupted(path, || record.write(path)).map_err(Problems::new)
}

/// Writes to stdout. A reader that has gone away, as `head` does, ends the command quietly.
pub fn print(text: &str) -> Result<(), Problems> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(141),
        result => result.map_err(|error| Problems::new(format!("cannot print: {error}"))),
    }
}

/// Writes to stderr. If that is closed or full, the exit status must still be the true one.
pub fn tell(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
