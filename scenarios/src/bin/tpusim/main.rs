//! The `tpusim` command. It exits with 0 when done, 1 when a gate fails or a workload does not
//! fit, and 2 on bad input.

mod arguments;
mod output;

use std::io::IsTerminal;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use tpusim::{
    Calibration, Ended, Machines, Origin, Planned, Problems, Reader, Scenario, Settings, Startup,
    SweepCsv, SweepOptions, SweepTable, Value,
};

use self::arguments::{Calibrate, Cli, Command, Describe, ExecArguments, Plan, Run, Sweep};
use self::output::{print, store, tell, write_output};

/// A search compiles thousands of programs a second, and the system's allocator was a fifth of that.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What `tpusim run` runs when it is given no file.
const BUILT_IN_EXAMPLE: &str = include_str!("../../../examples/train-llama.toml");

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
            tpusim::write_file(&path, &startup()?.topology_proto()?)?;
        }
        if boot { startup()?.describe()? } else { tpusim::describe_slice(&hardware) }
    };
    print(&if shared.json { format!("{:#}\n", description.json) } else { description.text })?;
    Ok(ExitCode::SUCCESS)
}
