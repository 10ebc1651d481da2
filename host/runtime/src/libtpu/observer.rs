//! Records each program's time on real chips beside its predicted time.

use std::sync::Arc;
use std::time::Instant;

use hdrhistogram::Histogram;
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::engine::{Answer, Command, Engine};
use crate::{ClientOptions, Error, Program, Result};

/// The key in a record's `observed`: for each program its `name`, `file`, `predicted_seconds` and
/// `host_side_seconds`, the median from launch to completion as the host saw them.
pub const MEASURED: &str = "measured_programs";

pub struct Observer {
    engine: Arc<Engine>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A launch that is queued behind another starts only when that one ends.
    last_completion: Option<Instant>,
    /// By fingerprint.
    programs: IndexMap<u64, Measured>,
}

struct Measured {
    name: String,
    file: Option<String>,
    predicted_seconds: f64,
    nanoseconds: Histogram<u64>,
}

impl Observer {
    pub fn new(options: ClientOptions) -> Result<Self> {
        Ok(Self::of(Arc::new(Engine::new(options)?)))
    }

    pub(crate) fn of(engine: Arc<Engine>) -> Self {
        Self { engine, state: Mutex::default() }
    }

    /// The program as it would be compiled here; `None` if that cannot be predicted.
    pub fn predict(&self, source: &[u8], options: &[u8]) -> Option<Arc<Program>> {
        let compile = || {
            Program::compile_any_size(
                source,
                self.engine.hardware(),
                &crate::xla::compile_options(options)?,
            )
        };
        Error::catch(compile).ok().map(Arc::new)
    }

    /// Call when a launch ends. A prediction that fails leaves the launch out of the record.
    pub fn launched(&self, program: &Program, started: Instant) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let started = state.last_completion.replace(now).map_or(started, |last| last.max(started));
        let Ok(predicted) = Error::catch(|| self.engine.predict(program)) else { return };
        let measured = state.programs.entry(program.fingerprint()).or_insert_with(|| Measured {
            name: program.module.name.clone(),
            file: self.save(program),
            predicted_seconds: predicted.seconds(),
            nanoseconds: Histogram::new(3).expect("three digits are allowed"),
        });
        measured.nanoseconds.record((now - started).as_nanos() as u64).expect("it grows as needed");
    }

    /// Keeps the program, so that its measurement can be a row of a table.
    fn save(&self, program: &Program) -> Option<String> {
        let file = self
            .engine
            .options()
            .programs_folder
            .as_ref()?
            .join(format!("{:016x}.mlirbc", program.fingerprint()));
        tpusim_reports::write_atomically(&file, program.source()).ok()?;
        Some(file.display().to_string())
    }

    pub(crate) fn command(&self, command: Command) -> Result<Answer> {
        if let Command::Inject { .. } = command {
            return Err(Error::invalid("a fault cannot be injected into real chips"));
        }
        self.publish();
        self.engine.lock().command(command)
    }

    /// Puts the measurements so far into the engine's record.
    fn publish(&self) {
        let entry = |it: &Measured| {
            let seconds = it.nanoseconds.value_at_quantile(0.5) as f64 * 1e-9;
            json!({ "name": it.name, "file": it.file, "predicted_seconds": it.predicted_seconds, "host_side_seconds": seconds })
        };
        let entries: Value = self.state.lock().programs.values().map(entry).collect();
        self.engine.lock().observe(MEASURED, entries);
    }

    /// Sends the launcher its last report.
    pub fn finish(&self) {
        self.publish();
        self.engine.lock().finish();
    }
}
