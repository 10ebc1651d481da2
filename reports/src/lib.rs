//! Run records and the reports made from them.
//!
//! Nothing here knows how a figure was computed: every report is a function of [`Record`]s.

pub mod compare;
mod document;
mod events;
mod figures;
mod file;
mod html;
mod layout;
mod perfetto;
mod record;
mod report;
mod summary;
pub mod text;
mod xplane;

pub use document::Document;
pub use file::{RecordError, write_atomically};
pub use perfetto::perfetto_trace;
pub use record::{
    Buffer, Chart, FORMAT, HardwareRecord, Lane, Memory, Metrics, Op, Program, Record, Series,
    Source, Span,
};
pub use report::report;
pub use xplane::xspace;
