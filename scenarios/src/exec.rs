//! `tpusim exec`: runs a command whose JAX sees a slice, and collects the record of what it ran.

mod backend;
mod children;
mod environment;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use clap::{Args, ValueEnum};
use tpusim_core::{Fault, SimTime};
use tpusim_reports::Record;
use tpusim_runtime::launcher::Launcher;
use tpusim_runtime::libtpu::{BackendChoice, select};
use tpusim_runtime::{ClientOptions, Numerics, Task};

use crate::{Origin, Problems, Reader, Settings, Value, read_faults, read_hardware, read_hosts};
use environment::Variables;

#[derive(Args)]
pub struct Exec {
    /// The slice that JAX sees, such as v5e-8 or v5p:4x4x8
    #[arg(long)]
    slice: Option<String>,
    /// How many such slices, joined by the data-centre network
    #[arg(long, value_name = "N")]
    slices: Option<String>,
    /// Runs the command once for each host, as on a pod [default: one process sees every device]
    #[arg(long)]
    processes: bool,
    /// Runs the command once for every N chips
    #[arg(long, value_name = "N")]
    chips_per_process: Option<u32>,
    /// How long a process waits for the others at a launch
    #[arg(long, value_name = "TIME", default_value = "5min")]
    host_timeout: SimTime,
    /// How values are computed
    #[arg(long, value_enum, ignore_case = true, default_value_t = NumericsName::Tpu)]
    numerics: NumericsName,
    /// Leaves large arrays without data, so that a program of any size can be timed
    #[arg(long)]
    shapes_only: bool,
    /// Makes each launch take its predicted time
    #[arg(long)]
    pace: bool,
    /// Adds a fault, such as kind=chip_down,chip=3,launch=10
    #[arg(long)]
    fault: Vec<Fault>,
    /// auto (libtpu if its chips are the slice, else emulation), emulated or libtpu
    #[arg(long, default_value = "auto")]
    backend: BackendChoice,
    /// With libtpu, writes each program's measured time to this CSV file, and the programs beside it
    #[arg(long, value_name = "FILE")]
    measurements: Option<PathBuf>,
    /// Prints, as JSON, the variables under which JAX sees the emulated slice, and runs nothing
    #[arg(long, conflicts_with_all = ["command", "processes", "chips_per_process"])]
    print_environment: bool,
    #[arg(long, hide = true)]
    probe_libtpu: Option<PathBuf>,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, required_unless_present_any = ["print_environment", "probe_libtpu"])]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum NumericsName {
    /// As a TPU does: bf16 matmul passes, no subnormals, few 64-bit operations
    Tpu,
    /// Exact f32 and f64 with subnormals, for all types
    Ieee,
}

/// How a command ended.
pub struct Ended {
    /// Of the first process that failed, if any did.
    pub status: ExitStatus,
    pub record: Record,
    /// Whether anything in the command started a TPU client.
    pub used_tpu: bool,
}

impl Exec {
    /// What to print instead of running a command, if the options ask for that. `assignments` are
    /// those of `--set`.
    pub fn answer(&self, assignments: &[String]) -> Result<Option<String>, Problems> {
        if !self.print_environment {
            return self.probe_libtpu.as_deref().map(backend::probe_here).transpose();
        }
        let mut options = self.options(assignments)?.ok_or_else(no_slice)?;
        options.backend_reason = "emulation was asked for".to_owned();
        options.check().map_err(Problems::new)?;
        Ok(Some(format!("{:#}\n", serde_json::json!(environment::for_slice(&options)?))))
    }

    /// With `owns_stdout`, what the command prints goes to stderr.
    pub fn run(&self, assignments: &[String], owns_stdout: bool) -> Result<Ended, Problems> {
        let timeout = Duration::from_secs_f64(self.host_timeout.seconds().min(1e9));
        let launcher =
            Launcher::start(self.switch(assignments)?, timeout).map_err(Problems::new)?;
        let options = launcher.options().clone();
        let status = children::run(&self.command, &self.environments(&options)?, owns_stdout)?;
        let record = launcher.finish();
        Ok(Ended {
            status,
            used_tpu: record.is_some(),
            record: record.unwrap_or_else(|| options.heading()),
        })
    }

    /// Writes what `--measurements` asks for.
    pub fn store_measurements(&self, record: &Record) -> Result<(), Problems> {
        self.measurements.iter().try_for_each(|path| backend::write_measurements(record, path))
    }

    /// The options, with the backend decided.
    fn switch(&self, assignments: &[String]) -> Result<ClientOptions, Problems> {
        let wanted = self.options(assignments)?;
        let shares = (self.processes || self.chips_per_process.is_some()).then_some("--processes");
        let needs_emulation = shares.or_else(|| wanted.as_ref()?.needs_emulation());
        let hardware = wanted.as_ref().map(|options| &options.hardware);
        let selection = select(self.backend, hardware, needs_emulation, backend::probe)
            .map_err(Problems::new)?;
        let (libtpu, found) = selection.real.unzip();
        let options = wanted.or(found.map(ClientOptions::new)).ok_or_else(no_slice)?;
        let programs_folder = self.measurements.as_ref().map(|table| {
            if libtpu.is_none() {
                return Err(format!("only libtpu can be measured, and {}", selection.reason));
            }
            let folder = table.with_extension("programs");
            std::fs::create_dir_all(&folder)
                .and_then(|()| folder.canonicalize())
                .map_err(|error| error.to_string())
        });
        let programs_folder = programs_folder
            .transpose()
            .map_err(|it| Problems::at(Origin::Option("--measurements"), it))?;
        Ok(ClientOptions { libtpu, backend_reason: selection.reason, programs_folder, ..options })
    }

    /// `None` if nothing at all is asked of the machine.
    fn options(&self, assignments: &[String]) -> Result<Option<ClientOptions>, Problems> {
        let mut settings = Settings::default();
        for (key, value, option) in [
            ("hardware.slice", &self.slice, "--slice"),
            ("hardware.slices", &self.slices, "--slices"),
        ] {
            if let Some(text) = value {
                settings.set(key, Value::Text(text.clone()), Origin::Option(option));
            }
        }
        settings.assign(assignments)?;
        let mut reader = Reader::new(&settings);
        if !reader.has("hardware.slice") {
            let asks_more = self.shapes_only
                || self.pace
                || self.numerics == NumericsName::Ieee
                || self.slices.is_some();
            return if asks_more || !self.fault.is_empty() || !assignments.is_empty() {
                Err(no_slice())
            } else {
                Ok(None)
            };
        }
        let (hardware, hosts) = (read_hardware(&mut reader), read_hosts(&mut reader));
        let faults = read_faults(&mut reader).into_iter().map(|(_, fault)| fault);
        reader.finish()?;
        Ok(Some(ClientOptions {
            numerics: match self.numerics {
                NumericsName::Tpu => Numerics::Tpu,
                NumericsName::Ieee => Numerics::Ieee,
            },
            shapes_only: self.shapes_only,
            pace: self.pace,
            faults: faults.chain(self.fault.iter().copied()).collect(),
            hosts,
            ..ClientOptions::new(hardware.expect("missing hardware is a problem"))
        }))
    }

    /// The variables of each process to start.
    fn environments(&self, options: &ClientOptions) -> Result<Vec<Variables>, Problems> {
        /// Each is a Python with JAX, of some hundreds of megabytes.
        const MAX_PROCESSES: usize = 256;
        if options.libtpu.is_some() {
            return Ok(vec![environment::for_plugin(options)?]);
        }
        let (hardware, common) = (&options.hardware, environment::for_slice(options)?);
        let block = match self.chips_per_process {
            Some(chips) => hardware
                .process_block(chips)
                .map_err(|error| Problems::at(Origin::Option("--chips-per-process"), error))?,
            None if self.processes => hardware.host_block(),
            None => return Ok(vec![environment::for_whole_machine(common)?]),
        };
        let tasks: Vec<_> = Task::all(hardware, block).collect();
        if tasks.len() > MAX_PROCESSES {
            let message = format!(
                "{} processes are more than the limit of {MAX_PROCESSES}; without this option, one process sees every device",
                tasks.len()
            );
            return Err(Problems::at(Origin::Option("--processes"), message));
        }
        environment::for_tasks(&common, hardware, &tasks)
    }
}

fn no_slice() -> Problems {
    Problems::new("choose a slice, such as `--slice v5e-8`; `tpusim describe` lists them")
}
