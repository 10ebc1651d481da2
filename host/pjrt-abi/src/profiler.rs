//! The profiler extension. Its arguments have no extension field, and clients leave their
//! `struct_size` unset. Its errors are handled through structs that are laid out as PJRT's own.

use std::ffi::{c_int, c_void};

use crate::{Function, Slice};

#[repr(C)]
pub struct Extension {
    pub struct_size: usize,
    pub kind: c_int,
    pub next: *mut c_void,
    pub profiler_api: *const Api,
    pub traceme_context_id: i64,
}

/// The table stops before the calls for continuous profiling.
#[repr(C)]
pub struct Api {
    pub struct_size: usize,
    pub private: *mut c_void,
    pub error_destroy: Function,
    pub error_message: Function,
    pub error_get_code: Function,
    pub create: Function,
    pub destroy: Function,
    pub start: Function,
    pub stop: Function,
    pub collect_data: Function,
}

/// An opaque profiling session.
pub enum Profiler {}

#[repr(C)]
pub struct Create {
    pub struct_size: usize,
    pub options: Slice<u8>,
    pub profiler: *mut Profiler,
}

/// For `destroy`, `start` and `stop`.
#[repr(C)]
pub struct Use {
    pub struct_size: usize,
    pub profiler: *mut Profiler,
}

#[repr(C)]
pub struct CollectData {
    pub struct_size: usize,
    pub profiler: *mut Profiler,
    /// An XSpace, which lives as long as the profiler.
    pub buffer: Slice<u8>,
}
