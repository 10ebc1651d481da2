//! What an engine keeps under its lock: the machine, its faults, and the tallies of what has run.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use itertools::{Itertools, izip};
use tpusim_compiler::{Unknown, UnknownKind};
use tpusim_core::{Fault, Machine, Onset, Part, SimTime};
use tpusim_eval::Observed;
use tpusim_reports::Record;

use super::{Answer, Command};
use crate::hosts::Cluster;
use crate::incidents::Tenants;
use crate::launcher::Reporter;
use crate::tally::{Launched, Tally};
use crate::{ClientOptions, Error, Program, Result};

pub(crate) struct State {
    pub machine: Machine,
    cluster: Cluster,
    /// What the record says before anything runs.
    heading: Record,
    /// Those that have not been repaired by a command. A new measurement lists them.
    faults: Vec<Fault>,
    tally: Tally,
    /// Stretches of the run that are also tallied on their own, by id.
    measurements: BTreeMap<u64, Tally>,
    reporter: Option<Reporter>,
    pub tenants: Tenants,
}

impl State {
    pub(super) fn start(options: &ClientOptions) -> Result<Self> {
        let mut machine = options.machine()?;
        let mut cluster = Cluster::new(&options.hardware, options.hosts.clone());
        cluster.start(&mut machine)?;
        Ok(Self {
            machine,
            cluster,
            heading: options.heading(),
            faults: options.faults.clone(),
            tally: Tally::new(&options.faults),
            measurements: BTreeMap::new(),
            reporter: options.launcher.as_deref().map(Reporter::connect).transpose()?,
            tenants: Tenants::default(),
        })
    }

    pub fn command(&mut self, command: Command) -> Result<Answer> {
        match command {
            Command::Record => {
                let mut record = self.record(&self.tally);
                self.cluster.report(&mut record);
                Ok(Answer::Record(record))
            }
            Command::BeginMeasurement => {
                let id = self.measurements.last_key_value().map_or(0, |(last, _)| last + 1);
                self.measurements.insert(id, Tally::with_starts(&self.faults));
                Ok(Answer::Id(id))
            }
            Command::EndMeasurement { id } => match self.measurements.remove(&id) {
                Some(tally) => Ok(Answer::Record(self.record(&tally))),
                None => Err(Error::invalid(format!("measurement {id} is not under way"))),
            },
            Command::Inject { fault } => self.inject(fault.parse()?).map(|()| Answer::Done),
            Command::Repair { fault } => {
                match fault {
                    Some(fault) => self.repair(fault.parse::<Fault>()?.part),
                    None => self.repair_all(),
                }
                Ok(Answer::Done)
            }
        }
    }

    fn record(&self, tally: &Tally) -> Box<Record> {
        Box::new(tally.record(self.heading.clone(), self.machine.hardware()))
    }

    fn inject(&mut self, fault: Fault) -> Result<()> {
        self.machine.inject(fault)?;
        self.faults.push(fault);
        self.tally.faults.push(fault);
        self.measurements.values_mut().for_each(|tally| tally.faults.push(fault));
        if let Some(reporter) = &mut self.reporter {
            reporter.injected(fault);
        }
        self.tenants.serve_notice(&mut self.machine);
        Ok(())
    }

    fn repair(&mut self, part: Part) {
        self.machine.repair(part);
        // One that may be still to come stays on the list.
        let has_begun = |onset| matches!(onset, Onset::At(time) if time <= self.machine.now());
        self.faults.retain(|fault| fault.part != part || !has_begun(fault.onset));
    }

    fn repair_all(&mut self) {
        self.machine.repair_all();
        self.tenants.reprieve();
        self.faults.clear();
    }

    /// Runs a launch's plan on the machine, and adds it to the tallies.
    pub(super) fn time(
        &mut self,
        program: &Program,
        observed: Option<&Observed>,
    ) -> Result<SimTime> {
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
