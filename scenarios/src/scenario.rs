//! A scenario that has been checked, and running it.

use tpusim_core::{Fault, Hardware, Machine};
use tpusim_reports::Record;

use crate::benchmark::Benchmark;
use crate::program::Program;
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

enum Workload {
    Benchmark(Benchmark),
    Program(Box<Program>),
}

/// Reads a workload's table. Without the hardware it checks what it can, and gives `None`.
type ReadWorkload = fn(&mut Reader, Option<&Hardware>) -> Option<Workload>;

const WORKLOADS: &[(&str, ReadWorkload)] = &[
    ("benchmark", |reader, hardware| Benchmark::read(reader, hardware).map(Workload::Benchmark)),
    ("program", |reader, hardware| {
        Some(Workload::Program(Program::read(reader, hardware)?.into()))
    }),
];

impl Scenario {
    /// Checks `settings`, and reports all their problems at once.
    pub fn read(settings: &Settings) -> Result<Self, Problems> {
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
        let machine = machines.fresh(&self.hardware);
        let mut record = Record::new(&self.hardware);
        for (origin, fault) in &self.faults {
            machine.inject(*fault).map_err(|error| Problems::at(origin.clone(), error))?;
            record.faults.push(fault.to_string());
        }
        match &self.workload {
            Workload::Program(program) => program.run(machine, &mut record)?,
            Workload::Benchmark(benchmark) => benchmark.run(machine, &self.faults, &mut record)?,
        }
        Ok(record)
    }
}

fn read_workload(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Workload> {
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

/// The machines of the latest scenarios, which the next ones are likely to need again.
#[derive(Default)]
pub struct Machines(Vec<Machine>);

impl Machines {
    const KEPT: usize = 8;

    /// A healthy machine at time zero.
    pub fn fresh(&mut self, hardware: &Hardware) -> &mut Machine {
        let mut machine = match self.0.iter().position(|known| known.hardware() == hardware) {
            Some(index) => self.0.remove(index),
            None => tpusim_interconnect::machine(hardware),
        };
        machine.reset();
        self.0.truncate(Self::KEPT - 1);
        self.0.insert_mut(0, machine)
    }
}
