//! The types that the calls' arguments are made of.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr;

/// The first two fields of nearly every struct.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Header {
    pub struct_size: usize,
    pub extension_start: *mut c_void,
}

impl Header {
    pub const fn of_size(struct_size: usize) -> Self {
        Self { struct_size, extension_start: ptr::null_mut() }
    }
}

/// A pointer and the count that follows it.
#[repr(C)]
pub struct Slice<T> {
    pub data: *const T,
    pub length: usize,
}

impl<T> Default for Slice<T> {
    fn default() -> Self {
        Self { data: ptr::null(), length: 0 }
    }
}

impl<T> From<&[T]> for Slice<T> {
    fn from(items: &[T]) -> Self {
        Self { data: items.as_ptr(), length: items.len() }
    }
}

impl From<&str> for Slice<u8> {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

macro_rules! opaque {
    ($($name:ident),+) => {$(
        /// An object that only the plugin which made it can look into.
        #[repr(C)]
        pub struct $name {
            _private: PhantomData<*mut u8>,
        }
    )+};
}

opaque!(Buffer, Client, CopyToDeviceStream, Device, DeviceDescription, Error, Event, Executable);
opaque!(ExecuteContext, Layout, LoadedExecutable, Memory, MemoryDescription, Topology);

/// What every [`Error`] points to first.
#[repr(C)]
pub struct ErrorTable {
    pub struct_size: usize,
    pub instance_size: usize,
    pub extension_start: usize,
    pub destroy: unsafe extern "C" fn(*mut Error),
    pub message: unsafe extern "C" fn(*const Error, *mut *const u8, *mut usize),
    pub get_code: unsafe extern "C" fn(*const Error) -> c_int,
    pub for_each_payload: unsafe extern "C" fn(*const Error, *mut c_void, *mut c_void),
}

/// Element types by their C code, named as XLA names them.
#[rustfmt::skip]
pub const BUFFER_TYPES: [&str; 34] = [
    "invalid", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64",
    "bf16", "c64", "c128", "f8e5m2", "f8e4m3fn", "f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz", "s4",
    "u4", "token", "s2", "u2", "f8e4m3", "f8e3m4", "f8e8m0fnu", "f4e2m1fn", "s1", "u1", "f6e2m3fn",
    "f6e3m2fn",
];

/// An attribute or option. `value` holds the bits of a number, or a pointer to `value_size` items.
#[repr(C)]
pub struct NamedValue {
    pub header: Header,
    pub name: Slice<u8>,
    pub kind: c_int,
    pub value: u64,
    pub value_size: usize,
}

impl NamedValue {
    pub const STRING: c_int = 0;
    pub const INT64: c_int = 1;
    pub const INT64_LIST: c_int = 2;
    pub const FLOAT: c_int = 3;
    pub const BOOL: c_int = 4;
}

/// A layout in its tiled form, which is the one that `kind` 0 selects.
#[repr(C)]
#[derive(Default)]
pub struct MemoryLayout {
    pub header: Header,
    pub tiled_header: Header,
    pub minor_to_major: Slice<i64>,
    pub tile_dims: *const i64,
    pub tile_dim_sizes: Slice<usize>,
    pub kind: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct Program {
    pub header: Header,
    pub code: Slice<u8>,
    pub format: Slice<u8>,
}

#[repr(C)]
pub struct LogicalDeviceIds {
    pub replica: c_int,
    pub partition: c_int,
}

/// Bytes that the receiver of a call owns until it calls `deleter`.
#[repr(C)]
#[derive(Default)]
pub struct Serialized {
    pub bytes: Slice<u8>,
    pub owner: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut c_void)>,
}

#[repr(C)]
pub struct Chunk {
    pub data: Slice<u8>,
    pub deleter: Option<unsafe extern "C" fn(*mut c_void, *mut c_void)>,
    pub deleter_arg: *mut c_void,
}

/// Lets a callback make an error of the plugin's from a code and a message.
pub type CallbackError = unsafe extern "C" fn(c_int, *const u8, usize) -> *mut Error;

pub type SendCallback =
    unsafe extern "C" fn(*mut Chunk, *mut CallbackError, usize, bool, *mut c_void) -> *mut Error;

pub type RecvCallback = unsafe extern "C" fn(*mut CopyToDeviceStream, *mut c_void);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CallbackInfo<Callback> {
    pub channel_id: i64,
    pub user_arg: *mut c_void,
    pub callback: Callback,
}

#[repr(C)]
#[derive(Default)]
pub struct ExecuteOptions {
    pub header: Header,
    /// One list for each device of the launch.
    pub send_callbacks: *const *const CallbackInfo<SendCallback>,
    pub recv_callbacks: *const *const CallbackInfo<RecvCallback>,
    pub num_send_ops: usize,
    pub num_recv_ops: usize,
    pub launch_id: c_int,
    pub non_donatable_input_indices: Slice<i64>,
}

/// A statistic that a plugin may leave out.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Statistic {
    pub value: i64,
    pub is_set: bool,
}

/// A count, then as many pointers, then as many sizes.
#[repr(C)]
#[derive(Default)]
pub struct Strings {
    pub count: usize,
    pub data: *const *const u8,
    pub sizes: *const usize,
}
