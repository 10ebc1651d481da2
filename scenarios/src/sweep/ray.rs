//! A sweep on a Ray cluster. Rows are checked here, and run by the `tpusim` of each node.
//!
//! The Python driver gets a line of scenarios for each batch, and answers each with a line of records.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use crossbeam::channel::{Receiver, unbounded};
use tpusim_reports::Record;

use super::{Answer, Batch, attempt};
use crate::{Machines, Origin, Problems, Scenario, Settings};

pub(super) struct Driver(Child);

impl Driver {
    /// Returns once the driver has reached the cluster.
    pub fn start(address: &str) -> Result<(Self, ChildStdin, BufReader<ChildStdout>), Problems> {
        let beside = std::env::current_exe().map(|binary| binary.with_file_name("python3")).ok();
        let python = beside.filter(|python| python.is_file()).unwrap_or("python3".into());
        let failed = |cause: String| Problems::at(Origin::Option("--ray"), cause);
        let mut child = Command::new(python)
            .args(["-m", "tpusim._ray", address, env!("CARGO_PKG_VERSION")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .map_err(|error| failed(format!("cannot start Python: {error}")))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let (driver, mut output, mut greeting) =
            (Self(child), BufReader::new(output), String::new());
        match output.read_line(&mut greeting) {
            Ok(_) if greeting == "ready\n" => Ok((driver, input, output)),
            _ => Err(failed(
                "the driver did not start; it needs `pip install 'tpusim[ray]'` and a cluster"
                    .into(),
            )),
        }
    }
}

impl Drop for Driver {
    /// With its input closed, the driver ends by itself, and shuts Ray down as it does.
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

/// Passes batches to the driver as they come, and their answers back as those come.
pub(super) fn relay(queue: Receiver<Batch>, mut input: ChildStdin, output: BufReader<ChildStdout>) {
    let (sent, awaited) = unbounded();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for (rows, answer) in queue {
                let checked =
                    |settings: &Settings| Scenario::read(settings).map(|_| settings.to_toml());
                let texts: Vec<_> = rows.iter().map(checked).collect();
                let line = serde_json::json!(texts.iter().flatten().collect::<Vec<_>>());
                // If the driver is gone, that shows in its answers.
                _ = writeln!(input, "{line}");
                _ = sent.send((texts, answer));
            }
        });
        let mut lines = output.lines();
        for (texts, answer) in awaited {
            let line = lines.next().and_then(Result::ok).unwrap_or_default();
            let records: Vec<Result<Record, String>> =
                serde_json::from_str(&line).unwrap_or_default();
            let mut records = records.into_iter();
            let mut next = |_| {
                records
                    .next()
                    .unwrap_or(Err("the Ray driver has stopped".into()))
                    .map_err(Problems::new)
            };
            _ = answer.send(texts.into_iter().map(|text| text.and_then(&mut next)).collect());
        }
    });
}

/// What a node does with one line from the driver.
pub fn run_batch(line: &str) -> Result<String, Problems> {
    let texts: Vec<String> = serde_json::from_str(line).map_err(Problems::new)?;
    let mut machines = Machines::default();
    let mut run = |text: &String| -> Answer {
        attempt(&Settings::from_toml(text, "a row".as_ref())?, &mut machines)
    };
    let answers: Vec<_> = texts.iter().map(|text| run(text).map_err(|it| it.to_string())).collect();
    Ok(serde_json::json!(answers).to_string())
}
