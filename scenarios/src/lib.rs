//! Scenarios: what to simulate, read from TOML, `--set` or CSV, and the `tpusim` commands on them.
//!
//! Input becomes [`Settings`]; a [`Reader`] checks those into a [`Scenario`]; running that gives a
//! run record. Whatever is wrong on the way is a [`Problems`].

mod benchmark;
mod calibrate;
mod compile;
mod describe;
mod durations;
mod exec;
mod faults;
mod files;
mod fleet;
mod hardware;
mod hosts;
mod mesh;
mod model;
mod parallel;
mod placement;
mod plan;
mod price;
mod problem;
mod program;
mod random;
mod reader;
mod reliability;
mod reporting;
mod scenario;
mod schema;
mod serving;
mod settings;
mod startup;
mod sweep;
mod table;
mod training;

pub use calibrate::{Calibration, calibrate};
pub use describe::{Description, describe_catalogue, describe_slice};
pub use exec::{Ended, Exec};
pub use faults::read_faults;
pub use files::{is_same_file, uninterrupted, write_file};
pub use hardware::read_hardware;
pub use hosts::read_hosts;
pub use plan::{Planned, plan};
pub use problem::{Origin, Problems};
pub use program::is_program;
pub use reader::Reader;
pub use reporting::{Compare, Compared, Report};
pub use scenario::{Machines, Scenario};
pub use schema::scenario_schema;
pub use settings::{Setting, Settings, Value};
pub use startup::Startup;
pub use sweep::{MAX_ROWS, Outcome, SweepCsv, SweepOptions, SweepTable, run_batch, sweep};
