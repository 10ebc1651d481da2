//! The `tpusim` command, from its arguments to its output and exit status.

mod command;
mod planning;
mod program;
mod reporting;
mod run;
mod serving;
mod sweep;
mod training;
