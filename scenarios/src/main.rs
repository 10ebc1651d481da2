//! The `tpusim` command. It exits with 0 when done, 1 when a gate fails or a workload does not
//! fit, and 2 on bad input.

use std::io::{ErrorKind, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use tpusim::{
    Calibration, Ended, Exec, Machines, Origin, Planned, Problems, Reader, Scenario, Settings,
    Startup, SweepCsv, SweepOptions, SweepTable, Value,
};
use tpusim_core::Fault;

/// A search compiles thousands of programs a second, and the system's allocator was a fifth of that.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What `tpusim run` runs when it is given no file.
const BUILT_IN_EXAMPLE: &str = include_str!("../examples/train-llama.toml");

/// Simulates and emulates Google TPU slices. With no command, runs the built-in example.
#[derive(Parser)]
#[command(name = "tpusim", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Subcommand)]
enum Command {
    /// Runs a scenario and prints its predicted time
    Run(Run),
    /// Runs a command whose JAX sees a slice, then prints what its programs would take there
    Exec(Box<ExecArguments>),
    /// Runs many scenarios on all cores: the rows of a CSV file, or a TOML [sweep] grid
    Sweep(Sweep),
    /// Says what changed between two run records and on which line, and gates on it
    Compare(tpusim::Compare),
    /// Writes run records as HTML, Markdown or a trace
    Report(tpusim::Report),
    /// Searches what a scenario's [search] table leaves open, for the cheapest or fastest way
    Plan(Plan),
    /// Fits the model's constants to a CSV file's measured.* columns
    Calibrate(Calibrate),
    /// Runs the rows that a Ray task is given on standard input
    #[command(hide = true)]
    Batch,
    /// Prints the JSON Schema of scenario files
    Schema,
    /// Lists the generations, their slices and the models, or one slice's chips, hosts, links and devices
    Describe(Describe),
}

#[derive(Args, Default)]
struct Shared {
    /// Sets any scenario key, such as hardware.slice=v5p-128; an empty value unsets it
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Uses the constants that `tpusim calibrate` wrote to this file
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Prints the result as JSON, and nothing else
    #[arg(long)]
    json: bool,
}

impl Shared {
    /// Every `--set`, with `--calibration` as one more.
    fn assignments(&self) -> Vec<String> {
        let quoted = |path: &PathBuf| toml::Value::from(path.display().to_string());
        let calibration =
            self.calibration.iter().map(|path| format!("hardware.calibration={}", quoted(path)));
        self.set.iter().cloned().chain(calibration).collect()
    }
}

#[derive(Args, Default)]
struct Run {
    /// A scenario in TOML, or an HLO or StableHLO program to time on --slice [default: the built-in example]
    file: Option<PathBuf>,
    /// The slice to run on, such as v5e-8 or v5p:4x4x8
    #[arg(long)]
    slice: Option<String>,
    /// Adds a fault, such as kind=link_down,link=0-1
    #[arg(long)]
    fault: Vec<Fault>,
    /// Writes the run record to this file
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct ExecArguments {
    #[command(flatten)]
    exec: Exec,
    /// Writes the run record to this file, also when the command fails
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct Sweep {
    /// A CSV file with one scenario a row, or a .toml scenario with a [sweep] table
    file: PathBuf,
    /// Writes the run records to this folder, as 1.json, 2.json and so on
    #[arg(long, value_name = "FOLDER")]
    record: Option<PathBuf>,
    /// Prints the results as CSV, and nothing else
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Notes each finished row in this file, and does not run again those that it has
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    /// Runs the rows on the Ray cluster at this address, such as auto or HOST:6379
    #[arg(long, value_name = "ADDRESS")]
    ray: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct Plan {
    /// A [training] or [serving] scenario with a [search] table
    file: PathBuf,
    /// Writes the winner to this file, as a scenario
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Writes the winner's run record, with the frontier, to this file
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct Calibrate {
    /// CSV files with one scenario a row, and columns such as measured.step_seconds
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Writes the constants to this file, for --calibration
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Fits only these constants [default: all that the rows depend on]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    fit: Vec<String>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct Describe {
    /// A slice, such as v5e-8 or v5p:4x4x8
    slice: Option<String>,
    /// Shows the graph by which the slice's hosts start it, and its timeline
    #[arg(long, requires = "slice")]
    boot: bool,
    /// Adds a fault to the start, such as kind=host_down,host=1
    #[arg(long, requires = "boot")]
    fault: Vec<Fault>,
    /// Writes TensorFlow's TopologyProto for the slice to this file
    #[arg(long, value_name = "FILE", requires = "slice")]
    topology_proto: Option<PathBuf>,
    #[command(flatten)]
    shared: Shared,
}

fn main() -> ExitCode {
    let Cli { command, shared } = Cli::parse();
    let result = match command.unwrap_or(Command::Run(Run { shared, ..Run::default() })) {
        Command::Run(arguments) => run(arguments),
        Command::Exec(arguments) => exec(*arguments),
        Command::Sweep(arguments) => sweep(arguments),
        Command::Compare(arguments) => compare(arguments),
        Command::Report(report) => report.run().and_then(|it| print(&it)).map(|()| 0.into()),
        Command::Plan(arguments) => plan(arguments),
        Command::Calibrate(arguments) => calibrate(arguments),
        Command::Batch => batch(),
        Command::Schema => {
            print(&format!("{:#}\n", tpusim::scenario_schema())).map(|()| ExitCode::SUCCESS)
        }
        Command::Describe(arguments) => describe(arguments),
    };
    result.unwrap_or_else(|problems| {
        problems.to_string().lines().for_each(|line| tell(&format!("error: {line}\n")));
        ExitCode::from(2)
    })
}

fn run(Run { file, slice, fault, record: record_path, shared }: Run) -> Result<ExitCode, Problems> {
    let mut settings = match &file {
        Some(file) if tpusim::is_program(file) => {
            let mut settings = Settings::new(Origin::Nowhere);
            settings.set("program.file", Value::Text(file.display().to_string()), Origin::Nowhere);
            settings
        }
        Some(file) => Settings::from_file(file)?,
        None => Settings::from_toml(BUILT_IN_EXAMPLE, Path::new("the built-in example"))?,
    };
    if let Some(slice) = slice {
        settings.set("hardware.slice", Value::Text(slice), Origin::Option("--slice"));
    }
    settings.assign(&shared.assignments())?;
    let mut scenario = Scenario::read(&settings)?;
    scenario.faults.extend(fault.into_iter().map(|fault| (Origin::Option("--fault"), fault)));
    let record = scenario.run(&mut Machines::default())?;
    // The result is printed even if it cannot be stored.
    let stored = record_path.map_or(Ok(()), |path| store(&record, &path, file.as_deref()));
    print(&if shared.json { record.to_json() } else { record.summary() })?;
    stored.map(|()| ExitCode::from(u8::from(!record.fits())))
}

fn exec(ExecArguments { exec, record: path, shared }: ExecArguments) -> Result<ExitCode, Problems> {
    if let Some(answer) = exec.answer(&shared.assignments())? {
        return print(&answer).map(|()| ExitCode::SUCCESS);
    }
    // The command may run for hours, so find out now whether its record can be kept.
    if let Some(folder) =
        path.as_ref().map(|path| path.with_file_name(".")).filter(|it| !it.is_dir())
    {
        return Err(Problems::at(
            Origin::Option("--record"),
            format!("there is no folder {}", folder.display()),
        ));
    }
    let Ended { status, record, used_tpu } = exec.run(&shared.assignments(), shared.json)?;
    let stored = path.map_or(Ok(()), |path| store(&record, &path, None));
    if shared.json {
        print(&record.to_json())?;
    }
    if !used_tpu {
        tell(
            "tpusim: the command never used the TPU: it did not start JAX, or chose another backend\n",
        );
    } else if !shared.json {
        tell(&format!("\n{}", record.summary()));
    }
    stored.and(exec.store_measurements(&record))?;
    if let Some(signal) = status.signal() {
        signal_hook::low_level::emulate_default_handler(signal).map_err(Problems::new)?;
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}

fn sweep(
    Sweep { file, record: folder, csv, resume, ray, shared }: Sweep,
) -> Result<ExitCode, Problems> {
    let (mut table, mut rows, mut failed) = (SweepTable::default(), 0u64, 0u64);
    let mut first_failure = None;
    let mut sheet = SweepCsv::default();
    let options = SweepOptions {
        assignments: &shared.assignments(),
        resume: resume.as_deref(),
        ray: ray.as_deref(),
        shows_progress: !(shared.json && std::io::stdout().is_terminal()),
    };
    tpusim::sweep(&file, &options, |outcome| {
        rows += 1;
        if let Err(problems) = &outcome.result {
            failed += 1;
            first_failure.get_or_insert_with(|| problems.clone());
        }
        if let (Some(folder), Ok(record), true) = (&folder, &outcome.result, outcome.was_run) {
            let made = std::fs::create_dir_all(folder);
            made.map_err(|error| Problems::at(Origin::File(folder.as_path().into()), error))?;
            store(record, &folder.join(format!("{rows}.json")), Some(&file))?;
        }
        if shared.json {
            return print(&(outcome.to_json() + "\n"));
        }
        if csv {
            sheet.add(&outcome)
        } else {
            table.add(&outcome)
        }
        Ok(())
    })?;
    if !shared.json {
        print(&if csv { sheet.finish() } else { table.finish() })?;
    }
    match (rows, first_failure) {
        (0, _) => Err(Problems::at(Origin::File(file.into()), "has a header but no rows")),
        (_, None) => Ok(ExitCode::SUCCESS),
        (_, Some(mut problems)) => {
            problems.add(
                Origin::Nowhere,
                format!("{failed} of {rows} scenarios failed; that was the first"),
            );
            Err(problems)
        }
    }
}

fn compare(arguments: tpusim::Compare) -> Result<ExitCode, Problems> {
    let tpusim::Compared { text, verdict } = arguments.run()?;
    print(&text)?;
    verdict.map(|passed| ExitCode::from(u8::from(!passed)))
}

fn batch() -> Result<ExitCode, Problems> {
    let line = std::io::read_to_string(std::io::stdin()).map_err(Problems::new)?;
    print(&tpusim::run_batch(&line)?).map(|()| ExitCode::SUCCESS)
}

fn plan(Plan { file, output, record: record_path, shared }: Plan) -> Result<ExitCode, Problems> {
    let mut settings = Settings::from_file(&file)?;
    settings.assign(&shared.assignments())?;
    let Planned { report, winner } = tpusim::plan(&settings)?;
    let stored = winner.as_ref().map_or(Ok(()), |(scenario, record)| {
        output.map_or(Ok(()), |path| write_output(scenario, &path, std::slice::from_ref(&file)))?;
        record_path.map_or(Ok(()), |path| store(record, &path, Some(&file)))
    });
    print(&if shared.json { format!("{:#}\n", report.json) } else { report.text })?;
    stored.map(|()| ExitCode::from(u8::from(winner.is_none())))
}

fn calibrate(Calibrate { files, output, fit, shared }: Calibrate) -> Result<ExitCode, Problems> {
    let Calibration { toml, report } = tpusim::calibrate(&files, &shared.assignments(), &fit)?;
    let stored = output.map_or(Ok(()), |path| write_output(&toml, &path, &files));
    print(&if shared.json { format!("{:#}\n", report.json) } else { report.text })?;
    stored.map(|()| ExitCode::SUCCESS)
}

/// Writes what `--output` asks for, but never over a file that it was made from.
fn write_output(text: &str, path: &Path, inputs: &[PathBuf]) -> Result<(), Problems> {
    if inputs.iter().any(|input| tpusim::is_same_file(input, path)) {
        return Err(Problems::at(
            Origin::Option("--output"),
            "this would overwrite the input file",
        ));
    }
    let written = tpusim_reports::write_atomically(path, text.as_bytes());
    written.map_err(|error| Problems::at(Origin::File(path.into()), error))
}

fn describe(arguments: Describe) -> Result<ExitCode, Problems> {
    let Describe { slice, boot, fault, topology_proto, shared } = arguments;
    let description = if slice.is_none() && shared.assignments().is_empty() {
        tpusim::describe_catalogue()
    } else {
        let mut settings = Settings::default();
        if let Some(slice) = slice {
            settings.set("hardware.slice", Value::Text(slice), Origin::Nowhere);
        }
        settings.assign(&shared.assignments())?;
        let mut reader = Reader::new(&settings);
        let (hardware, hosts) =
            (tpusim::read_hardware(&mut reader), tpusim::read_hosts(&mut reader));
        reader.finish()?;
        let hardware = hardware.expect("missing hardware is a problem");
        let startup = || Startup::new(&hardware, hosts.clone(), &fault);
        if let Some(path) = topology_proto {
            let written = tpusim_reports::write_atomically(&path, &startup()?.topology_proto()?);
            written.map_err(|error| Problems::at(Origin::File(path.into()), error))?;
        }
        if boot { startup()?.describe()? } else { tpusim::describe_slice(&hardware) }
    };
    print(&if shared.json { format!("{:#}\n", description.json) } else { description.text })?;
    Ok(ExitCode::SUCCESS)
}

/// Writes a record, but never over the file that it was made from.
fn store(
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
fn print(text: &str) -> Result<(), Problems> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(141),
        result => result.map_err(|error| Problems::new(format!("cannot print: {error}"))),
    }
}

/// Writes to stderr. If that is closed or full, the exit status must still be the true one.
fn tell(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
