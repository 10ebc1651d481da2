//! Runs launches: computes their values, binds their plans to what that showed, times them on the
//! machine, and keeps the record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use itertools::{Itertools, izip};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tpusim_compiler::{Placed, Unknown, UnknownKind};
use tpusim_core::{Fault, Hardware, Machine, SimTime};
use tpusim_eval::{Host, Observed, Shard};
use tpusim_reports::Record;

use crate::hosts::Cluster;
use crate::incidents::{Tenants, flip_bits};
use crate::launcher::{Reporter, unexpected};
use crate::tally::{Launched, Tally};
use crate::{ClientOptions, Error, Program, Result};

pub(crate) struct Engine {
    options: ClientOptions,
    state: Mutex<State>,
    is_interrupted: AtomicBool,
}

pub(crate) struct State {
    pub machine: Machine,
    cluster: Cluster,
    /// What the record says before anything runs.
    heading: Record,
    tally: Tally,
    /// Stretches of the run that are also tallied on their own, by id.
    measurements: BTreeMap<u64, Tally>,
    reporter: Option<Reporter>,
    pub tenants: Tenants,
}

/// What can be asked of a machine from any process. Faults are in the words of `--fault`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub(crate) enum Command {
    Record,
    BeginMeasurement,
    EndMeasurement {
        id: u64,
    },
    Inject {
        fault: String,
    },
    /// Without a fault, repairs everything.
    Repair {
        fault: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Answer {
    Done,
    Id(u64),
    Record(Box<Record>),
}

pub(crate) struct Loaded {
    pub program: Arc<Program>,
    evaluator: tpusim_eval::Executable,
}

impl Answer {
    pub fn into_id(self) -> Result<u64> {
        let Self::Id(id) = self else { return unexpected() };
        Ok(id)
    }

    pub fn into_record(self) -> Result<Record> {
        let Self::Record(record) = self else { return unexpected() };
        Ok(*record)
    }
}

impl Engine {
    pub fn new(options: ClientOptions) -> Result<Self> {
        let mut machine = options.machine()?;
        let mut cluster = Cluster::new(&options.hardware, options.hosts.clone());
        cluster.start(&mut machine)?;
        let state = State {
            machine,
            cluster,
            heading: options.heading(),
            tenants: Tenants::default(),
            tally: Tally::default(),
            measurements: BTreeMap::new(),
            reporter: options.launcher.as_deref().map(Reporter::connect).transpose()?,
        };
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

impl State {
    pub fn command(&mut self, command: Command) -> Result<Answer> {
        let record = |state: &Self, tally: &Tally| {
            Box::new(tally.record(state.heading.clone(), state.machine.hardware()))
        };
        Ok(match command {
            Command::Record => {
                let mut record = record(self, &self.tally);
                self.cluster.report(&mut record);
                Answer::Record(record)
            }
            Command::BeginMeasurement => {
                let id = self.measurements.last_key_value().map_or(0, |(last, _)| last + 1);
                self.measurements.insert(id, Tally::with_starts());
                Answer::Id(id)
            }
            Command::EndMeasurement { id } => match self.measurements.remove(&id) {
                Some(tally) => Answer::Record(record(self, &tally)),
                None => return Err(Error::invalid(format!("measurement {id} is not under way"))),
            },
            Command::Inject { fault } => {
                let fault: Fault = fault.parse()?;
                self.machine.inject(fault)?;
                self.heading.faults.push(fault.to_string());
                self.tenants.serve_notice(&mut self.machine);
                Answer::Done
            }
            Command::Repair { fault: Some(fault) } => {
                self.machine.repair(fault.parse::<Fault>()?.part);
                Answer::Done
            }
            Command::Repair { fault: None } => {
                self.machine.repair_all();
                self.tenants.reprieve();
                self.heading.faults.clear();
                Answer::Done
            }
        })
    }

    fn time(&mut self, program: &Program, observed: Option<&Observed>) -> Result<SimTime> {
        let unknowns = &program.compiled.unknowns;
        let bound = unknowns.iter().map(|unknown| bind(unknown, observed?)).collect_vec();
        let parameters =
            izip!(&bound, unknowns).map(|(value, it)| value.unwrap_or(it.assumed)).collect_vec();
        let assumed = bound.iter().positions(Option::is_none).collect_vec();
        let plan = program.steered_plan(observed, self.machine.hardware());
        let timing = self.machine.run_shared(&plan, &program.placement, &parameters);
        self.tenants.serve_notice(&mut self.machine);
        let timing = timing?;
        let is_first = !program.has_launched.swap(true, Ordering::Relaxed);
        if is_first {
            self.cluster.compile(
                &mut self.machine,
                &program.placement,
                program.module.ops.len(),
            )?;
        }

        let launched = Launched { program, timing: &timing, assumed: &assumed, is_first };
        for measurement in self.measurements.values_mut() {
            measurement.add(&launched);
        }
        let (index, has_changed) = self.tally.add(&launched);
        if let Some(reporter) = &mut self.reporter {
            reporter.launched(index, has_changed, &self.tally.profiles);
        }
        Ok(timing.total)
    }

    pub fn observe(&mut self, name: &str, value: impl Into<serde_json::Value>) {
        self.heading.observed.insert(name.to_owned(), value.into());
    }

    /// Brings the launcher up to date.
    pub fn flush(&mut self) {
        if let Some(reporter) = &mut self.reporter {
            reporter.flush(&self.tally.profiles);
        }
    }

    /// Sends the last report, and shuts the system down.
    pub fn finish(&mut self) {
        self.flush();
        if let Some(reporter) = self.reporter.take() {
            let mut last = Record {
                network: self.tally.network(self.machine.hardware()),
                ..Record::default()
            };
            self.cluster.report(&mut last);
            last.observed = self.heading.observed.clone();
            reporter.finish(last);
        }
        self.tenants.reprieve();
        // A host that is down cannot be told, and the machine is not used again.
        drop(self.cluster.shut_down(&mut self.machine));
    }
}

/// The value of a plan's parameter in this launch; `None` if it depended on unknown data.
fn bind(unknown: &Unknown, observed: &Observed) -> Option<u64> {
    match unknown.kind {
        UnknownKind::Trips => observed.loops.get(&unknown.op).map_or(Some(0), |trips| {
            (!trips.unknown).then(|| (trips.iterations + trips.runs / 2) / trips.runs.max(1))
        }),
        UnknownKind::Steps => observed.kernels.get(&unknown.op).map(|_| 0),
        // A branch in a loop may go both ways; the plan takes the more frequent.
        UnknownKind::Branch => observed.branches.get(&unknown.op).map_or(Some(0), |branches| {
            let most = (0..branches.taken.len()).max_by_key(|&arm| branches.taken[arm]);
            most.filter(|_| !branches.unknown).map(|arm| arm as u64)
        }),
    }
}
