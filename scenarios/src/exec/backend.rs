//! The command line's side of the switch to libtpu.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tpusim_core::Hardware;
use tpusim_reports::{Record, row};
use tpusim_runtime::libtpu::{Chips, MEASURED, has_chips_on_the_bus};
use tpusim_runtime::{Code, Error, Result};

use crate::table::to_csv;
use crate::{Problems, write_file};

/// Asks a process of its own what chips a library has: libtpu keeps them locked until its process
/// ends, and may abort it.
pub(super) fn probe(library: &Path) -> Result<Hardware> {
    let unavailable = |message: String| Error::new(Code::Unavailable, message);
    let mut command =
        Command::new(std::env::current_exe().map_err(|error| unavailable(error.to_string()))?);
    command.args(["exec", "--probe-libtpu"]).arg(library).stdin(Stdio::null());
    if !has_chips_on_the_bus() {
        command.env("TPU_SKIP_MDS_QUERY", "1");
    }
    let output = command.output().map_err(|error| unavailable(error.to_string()))?;
    let last_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().last().map(str::to_owned);
    match (output.status.success(), last_line(&output.stdout), last_line(&output.stderr)) {
        (true, Some(slice), _) => Ok(slice.parse()?),
        (_, _, Some(error)) => Err(unavailable(error.trim_start_matches("error: ").to_owned())),
        _ => Err(unavailable(output.status.to_string())),
    }
}

/// What that process prints.
pub(super) fn probe_here(library: &Path) -> Result<String, Problems> {
    let hardware = Chips::start(library).and_then(|chips| chips.hardware());
    Ok(hardware.map_err(Problems::new)?.slice_name() + "\n")
}

/// Writes the times that libtpu took as a table that `sweep` and `calibrate` read.
pub(super) fn write_measurements(record: &Record, path: &Path) -> Result<(), Problems> {
    let header =
        ["id", "timing", "predicted_seconds", "hardware.slice", "program.file", "measured.seconds"];
    let row = |program: &Value| {
        let text = |key: &str| program[key].as_str().unwrap_or_default();
        let (predicted, measured) = (&program["predicted_seconds"], &program["host_side_seconds"]);
        row![text("name"), "host", predicted, record.hardware.slice, text("file"), measured]
    };
    let programs = record.observed.get(MEASURED).and_then(Value::as_array).into_iter().flatten();
    let rows = std::iter::once(header.map(str::to_owned).into()).chain(programs.map(row));
    write_file(path, to_csv(rows).as_bytes())
}
