//! The commands and their options.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use tpusim::Exec;
use tpusim_core::Fault;

/// Simulates and emulates Google TPU slices. With no command, runs the built-in example.
#[derive(Parser)]
#[command(name = "tpusim", version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Subcommand)]
pub enum Command {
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
pub struct Shared {
    /// Sets any scenario key, such as hardware.slice=v5p-128; an empty value unsets it
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Uses the constants that `tpusim calibrate` wrote to this file
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    /// Prints the result as JSON, and nothing else
    #[arg(long)]
    pub json: bool,
}

impl Shared {
    /// Every `--set`, with `--calibration` as one more.
    pub fn assignments(&self) -> Vec<String> {
        let quoted = |path: &PathBuf| toml::Value::from(path.display().to_string());
        let calibration =
            self.calibration.iter().map(|path| format!("hardware.calibration={}", quoted(path)));
        self.set.iter().cloned().chain(calibration).collect()
    }
}

#[derive(Args, Default)]
pub struct Run {
    /// A scenario in TOML, or an HLO or StableHLO program to time on --slice [default: the built-in example]
    pub file: Option<PathBuf>,
    /// The slice to run on, such as v5e-8 or v5p:4x4x8
    #[arg(long)]
    pub slice: Option<String>,
    /// Adds a fault, such as kind=link_down,link=0-1
    #[arg(long)]
    pub fault: Vec<Fault>,
    /// Writes the run record to this file
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Args)]
pub struct ExecArguments {
    #[command(flatten)]
    pub exec: Exec,
    /// Writes the run record to this file, also when the command fails
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Args)]
pub struct Sweep {
    /// A CSV file with one scenario a row, or a .toml scenario with a [sweep] table
    pub file: PathBuf,
    /// Writes the run records to this folder, as 1.json, 2.json and so on
    #[arg(long, value_name = "FOLDER")]
    pub record: Option<PathBuf>,
    /// Prints the results as CSV, and nothing else
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Notes each finished row in this file, and does not run again those that it has
    #[arg(long, value_name = "FILE")]
    pub resume: Option<PathBuf>,
    /// Runs the rows on the Ray cluster at this address, such as auto or HOST:6379
    #[arg(long, value_name = "ADDRESS")]
    pub ray: Option<String>,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Args)]
pub struct Plan {
    /// A [training] or [serving] scenario with a [search] table
    pub file: PathBuf,
    /// Writes the winner to this file, as a scenario
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Writes the winner's run record, with the frontier, to this file
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Args)]
pub struct Calibrate {
    /// CSV files with one scenario a row, and columns such as measured.step_seconds
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// Writes the constants to this file, for --calibration
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Fits only these constants [default: all that the rows depend on]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub fit: Vec<String>,
    #[command(flatten)]
    pub shared: Shared,
}

#[derive(Args)]
pub struct Describe {
    /// A slice, such as v5e-8 or v5p:4x4x8
    pub slice: Option<String>,
    /// Shows the graph by which the slice's hosts start it, and its timeline
    #[arg(long, requires = "slice")]
    pub boot: bool,
    /// Adds a fault to the start, such as kind=host_down,host=1
    #[arg(long, requires = "boot")]
    pub fault: Vec<Fault>,
    /// Writes TensorFlow's TopologyProto for the slice to this file
    #[arg(long, value_name = "FILE", requires = "slice")]
    pub topology_proto: Option<PathBuf>,
    #[command(flatten)]
    pub shared: Shared,
}
