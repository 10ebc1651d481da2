//! Scenarios: what to simulate, read from TOML, `--set` or CSV, and the `tpusim` commands on them.
//!
//! Input becomes [`Settings`]; a [`Reader`] checks those into a [`Scenario`]; running that gives a
//! run record. Whatever is wrong on the way is a [`Problems`].

mod benchmark;
mod describe;
mod exec;
mod hardware;
mod hosts;
mod problem;
mod program;
mod reader;
mod reporting;
mod scenario;
mod settings;
mod sweep;
mod table;

pub use describe::{Description, describe_catalogue, describe_slice};
pub use exec::{Ended, Exec};
pub use hardware::{read_faults, read_hardware};
pub use hosts::{Startup, read_hosts};
pub use problem::{Origin, Problems};
pub use program::is_program;
pub use reader::Reader;
pub use reporting::{Compare, Compared, Report, is_same_file};
pub use scenario::{Machines, Scenario};
pub use settings::{Setting, Settings, Value};
pub use sweep::{MAX_ROWS, Outcome, SweepTable, sweep};
