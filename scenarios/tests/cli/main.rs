//! The `tpusim` command, from its arguments to its output and exit status.

mod command;
mod run;
mod sweep;
