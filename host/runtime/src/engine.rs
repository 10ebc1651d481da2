//! Runs launches: computes their values, binds their plans to what that showed, times them on the
//! machine, and keeps the record.

mod command;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tpusim_compiler::Placed;
use tpusim_core::{Hardware, SimTime};
use tpusim_eval::{Host, Shard};

use crate::incidents::flip_bits;
use crate::{ClientOptions, Program, Result};
pub(crate) use command::{Answer, Command};
use state::State;

pub(crate) struct Engine {
    options: ClientOptions,
    state: Mutex<State>,
    is_interrupted: AtomicBool,
}

pub(crate) struct Loaded {
    pub program: Arc<Program>,
    evaluator: tpusim_eval::Executable,
}

impl Engine {
    pub fn new(options: ClientOptions) -> Result<Self> {
        let state = State::start(&options)?;
        Ok(Self { options, state: Mutex::new(state), is_interrupted: AtomicBool::new(false) })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn options(&self) -> &ClientOptions {
        &self.options
    }

    pub fn hardware(&self) -> &Hardware {
        &self.options.hardware
    }

    /// Stops computing values, for good.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Ordering::Relaxed);
    }

    pub fn load(&self, program: Arc<Program>) -> Result<Loaded> {
        let compiled = &program.compiled;
        let shardings =
            |ports: &[Placed]| ports.iter().map(|it| it.sharding.clone()).collect::<Vec<_>>();
        let (parameters, results) = (shardings(&compiled.parameters), shardings(&compiled.results));
        let evaluator = tpusim_eval::Executable::prepare(
            program.module.clone(),
            &parameters,
            &results,
            self.options.evaluation(),
        )?;
        Ok(Loaded { program, evaluator })
    }

    /// `arguments` and the results are by parameter or result, then by position.
    pub fn run(
        &self,
        loaded: &Loaded,
        arguments: Vec<Vec<Shard>>,
        host: &mut dyn Host,
    ) -> Result<Vec<Vec<Shard>>> {
        let (program, started) = (&loaded.program, self.options.pace.then(Instant::now));
        // A plan without parameters is timed first, so that a fault stops its callbacks too.
        let is_static = program.compiled.unknowns.is_empty();
        let early = is_static.then(|| self.predict(program)).transpose()?;
        let mut outcome = loaded.evaluator.run(arguments, host, &self.is_interrupted)?;
        let predicted =
            early.map_or_else(|| self.lock().time(program, Some(&outcome.observed)), Ok)?;
        flip_bits(&mut self.lock().machine, program.devices(), &mut outcome.results)?;
        if let Some(started) = started {
            self.pace(started, predicted);
        }
        Ok(outcome.results)
    }

    /// Times a launch without its values, assuming whatever depends on them.
    pub fn predict(&self, program: &Program) -> Result<SimTime> {
        self.lock().time(program, None)
    }

    fn pace(&self, started: Instant, predicted: SimTime) {
        const CHECK_INTERRUPT_EVERY: Duration = Duration::from_millis(50);
        let predicted = Duration::from_secs_f64(predicted.seconds());
        while let Some(left) = predicted.checked_sub(started.elapsed())
            && !self.is_interrupted.load(Ordering::Relaxed)
        {
            std::thread::sleep(left.min(CHECK_INTERRUPT_EVERY));
        }
    }
}
