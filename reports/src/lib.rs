//! Run records and the reports made from them.
//!
//! Nothing here knows how a figure was computed: every report is a function of [`Record`]s.

mod file;
mod record;
mod summary;
pub mod text;

pub use file::{RecordError, write_atomically};
pub use record::{FORMAT, HardwareRecord, Metrics, Op, Program, Record, Source};
