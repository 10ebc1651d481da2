//! The C structs of the PJRT plugin interface, version 0.115, written from its documented layout.
//!
//! It also loads another plugin, such as libtpu.
//!
//! Each call takes one struct of arguments that starts with its own size, and newer versions only
//! append fields. So a struct here may stop at the last field that this project uses.

pub mod args;
mod foreign;
mod loader;
pub mod profiler;
mod table;
mod types;

pub use foreign::{ForeignBuffer, ForeignClient, ForeignDevice, ForeignExecutable};
pub use loader::{Plugin, Status};
pub use table::{API_VERSION, Api, Extension, ExtensionKind, Fallback, Function, Slot};
pub use types::*;

/// A struct that starts with a [`Header`], for which all-zero bytes are a valid value.
pub trait Args: Default {
    /// The struct's name in C, less `PJRT_` and `_Args`.
    const NAME: &'static str;
    /// Where its last field ends: the least `struct_size` with which every field can be used.
    const SIZE: usize;
    /// Each field's name and offset.
    const FIELDS: &'static [(&'static str, usize)];
}
