//! The `tpusim` command, from its arguments to its output and exit status.

mod command;
mod program;
mod reporting;
mod run;
mod sweep;
