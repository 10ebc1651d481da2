//! A scenario that has been checked, and running it.

use std::collections::HashSet;

use tpusim_core::{Fault, Hardware, Machine, Placement};
use tpusim_models::{Model, Steps};
use tpusim_reports::Record;

use crate::benchmark::Benchmark;
use crate::fleet::Fleet;
use crate::program::Program;
use crate::reliability::Reliability;
use crate::serving::Serving;
use crate::training::Training;
use crate::{Origin, Problems, Reader, Settings, read_faults, read_hardware};

/// Hardware, faults, and one workload.
///
/// ```
/// use tpusim::{Machines, Scenario, Settings};
///
/// let text = "hardware.slice = 'v5e-8'\nbenchmark = { op = 'all_gather', bytes = '1 MiB' }";
/// let scenario = Scenario::read(&Settings::from_toml(text, "gather.toml".as_ref())?)?;
/// let record = scenario.run(&mut Machines::default())?;
/// assert!(record.metric("seconds").is_some_and(|seconds| seconds < 1e-3));
/// # Ok::<(), tpusim::Problems>(())
/// ```
pub struct Scenario {
    pub hardware: Hardware,
    pub faults: Vec<(Origin, Fault)>,
    workload: Workload,
}

pub(crate) enum Workload {
    Benchmark(Benchmark),
    Program(Box<Program>),
    Training(Box<Training>, Option<Box<Reliability>>),
    Fleet(Fleet),
    Serving(Box<Serving>),
}

/// Reads a workload's table. Without the hardware it checks what it can, and gives `None`.
type ReadWorkload = fn(&mut Reader, Option<&Hardware>) -> Option<Workload>;

const WORKLOADS: &[(&str, ReadWorkload)] = &[
    ("training", |reader, hardware| {
        let reliability = reader.has("reliability").then(|| Reliability::read(reader).into());
        Some(Workload::Training(Training::read(reader, hardware)?.into(), reliability))
    }),
    ("serving", |reader, hardware| {
        Some(Workload::Serving(Serving::read(reader, hardware)?.into()))
    }),
    ("fleet", |reader, hardware| Fleet::read(reader, hardware).map(Workload::Fleet)),
    ("benchmark", |reader, hardware| Benchmark::read(reader, hardware).map(Workload::Benchmark)),
    ("program", |reader, hardware| {
        Some(Workload::Program(Program::read(reader, hardware)?.into()))
    }),
];

impl Scenario {
    /// Checks `settings`, and reports all their problems at once.
    pub fn read(settings: &Settings) -> Result<Self, Problems> {
        if settings.entries.iter().any(|setting| setting.is_in("search")) {
            // That table is for `tpusim plan`; the rest is a scenario as it stands.
            let mut rest = settings.clone();
            rest.take_table("search");
            return Self::read(&rest);
        }
        let mut reader = Reader::new(settings);
        let hardware = read_hardware(&mut reader);
        let faults = read_faults(&mut reader);
        for (origin, fault) in &faults {
            if let Some(Err(error)) =
                hardware.as_ref().map(|h| tpusim_interconnect::check(h, fault.part))
            {
                reader.report(Problems::at(origin.clone(), error));
            }
        }
        let workload = read_workload(&mut reader, hardware.as_ref());
        reader.finish()?;
        let (hardware, workload) = hardware.zip(workload).expect("what is missing is a problem");
        Ok(Self { hardware, faults, workload })
    }

    pub fn run(&self, machines: &mut Machines) -> Result<Record, Problems> {
        self.run_on(&self.hardware, machines)
    }

    /// The model of a training or a serving scenario.
    pub(crate) fn model(&self) -> Option<&Model> {
        match &self.workload {
            Workload::Training(training, _) => Some(&training.model),
            Workload::Serving(serving) => Some(&serving.model),
            _ => None,
        }
    }

    /// Some metrics on the same slices with other figures. A healthy step's time needs no start-up
    /// and no record, which are half of a run's work.
    pub(crate) fn measure_on(
        &self,
        hardware: &Hardware,
        machines: &mut Machines,
        metrics: &[&str],
    ) -> Result<Vec<Option<f64>>, Problems> {
        if let (Workload::Training(training, _), ["step_seconds"], []) =
            (&self.workload, metrics, &self.faults[..])
        {
            return Ok(vec![Some(training.step_seconds(hardware, machines)?)]);
        }
        let record = self.run_on(hardware, machines)?;
        Ok(metrics.iter().map(|metric| record.metric(metric)).collect())
    }

    fn run_on(&self, hardware: &Hardware, machines: &mut Machines) -> Result<Record, Problems> {
        let (machine, steps) = machines.fresh_with_steps(hardware);
        let mut record = Record::new(hardware);
        for (origin, fault) in &self.faults {
            machine.inject(*fault).map_err(|error| Problems::at(origin.clone(), error))?;
            record.faults.push(fault.to_string());
        }
        match &self.workload {
            Workload::Training(training, reliability) => {
                training.run(machine, steps, &mut record)?;
                if let Some(reliability) = reliability {
                    reliability.run(training, hardware, machines, &mut record)?;
                }
            }
            Workload::Fleet(fleet) => fleet.run(hardware, &mut record)?,
            Workload::Serving(serving) => serving.run(machine, &mut record)?,
            Workload::Program(program) => program.run(machine, &mut record)?,
            Workload::Benchmark(benchmark) => benchmark.run(machine, &self.faults, &mut record)?,
        }
        Ok(record)
    }
}

pub(crate) fn read_workload(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Workload> {
    let present: Vec<_> = WORKLOADS.iter().filter(|(table, _)| reader.has(table)).collect();
    if let [(_, read)] = present[..] {
        return read(reader, hardware);
    }
    let tables: Vec<_> = WORKLOADS.iter().map(|(table, _)| format!("[{table}]")).collect();
    let count = present.len();
    let message = format!("a scenario has one workload, not {count}: {}", tables.join(" or "));
    reader.report(Problems::at(reader.origin_of(""), message));
    for (table, _) in present {
        reader.rest_of(table);
    }
    None
}

/// The machines and programs of the latest scenarios, which the next ones are likely to need again.
#[derive(Default)]
pub struct Machines {
    machines: Vec<Machine>,
    placements: HashSet<Placement>,
    steps: Steps,
}

impl Machines {
    const KEPT: usize = 8;
    const PLACEMENTS_KEPT: usize = 256;

    /// An equal placement that these machines may have seen, which their caches then know at once.
    pub(crate) fn shared(&mut self, placement: Placement) -> Placement {
        if let Some(known) = self.placements.get(&placement) {
            return known.clone();
        }
        if self.placements.len() >= Self::PLACEMENTS_KEPT {
            self.placements.clear();
        }
        self.placements.insert(placement.clone());
        placement
    }

    /// A healthy machine at time zero.
    pub fn fresh(&mut self, hardware: &Hardware) -> &mut Machine {
        self.fresh_with_steps(hardware).0
    }

    pub(crate) fn fresh_with_steps(&mut self, hardware: &Hardware) -> (&mut Machine, &mut Steps) {
        let mut machine = match self.machines.iter().position(|known| known.hardware() == hardware)
        {
            Some(index) => self.machines.remove(index),
            None => tpusim_interconnect::machine(hardware),
        };
        machine.reset();
        self.machines.truncate(Self::KEPT - 1);
        (self.machines.insert_mut(0, machine), &mut self.steps)
    }
}
