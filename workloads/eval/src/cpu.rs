//! What the kernels need from the host: vector instructions, threads, memory and strided copies.
//!
//! Nothing in here knows an element type or an op.

pub(crate) mod copy;
pub(crate) mod isa;
pub(crate) mod memory;
pub(crate) mod settings;
pub(crate) mod threads;
pub(crate) mod transpose;
pub(crate) mod walk;
