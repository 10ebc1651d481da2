//! PJRT's errors.

use std::ffi::{c_int, c_void};
use std::ptr;

use tpusim_pjrt_abi::{self as abi, ErrorTable, Fallback, Slice, Slot};
use tpusim_runtime::{Code, Error, Result};

use crate::boundary::{Handle, array_mut, calls, destroy, give, object, text};

#[repr(C)]
pub struct ErrorObject {
    table: &'static ErrorTable,
    error: Error,
}

impl Handle for abi::Error {
    type Object = ErrorObject;
}

/// Null stands for success.
pub fn into_raw(outcome: Result<()>) -> *mut abi::Error {
    outcome.map_or_else(|error| give(ErrorObject { table: &TABLE, error }), |()| ptr::null_mut())
}

pub fn from_raw(error: *mut abi::Error) -> Result<()> {
    destroy(error).map_or(Ok(()), |object| Err(object.error))
}

pub fn from_code(code: c_int, message: &Slice<u8>) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(Error::new(Code::from_repr(code).unwrap_or(Code::Unknown), text(message))),
    }
}

calls! {
    ErrorDestroy(args) { destroy(args.error) }
    ErrorMessage(args) { args.message = object(args.error)?.error.message.as_str().into() }
    ErrorGetCode(args) { args.code = object(args.error)?.error.code as c_int }
    ErrorForEachPayload(_) {}
}

pub struct Unimplemented;

impl Fallback for Unimplemented {
    fn answer(slot: Slot) -> *mut abi::Error {
        let message = format!("tpusim does not implement PJRT_{slot:?}");
        into_raw(Err(Error::new(Code::Unimplemented, message)))
    }
}

/// Newer clients reach the same four operations through the error itself.
static TABLE: ErrorTable = ErrorTable {
    struct_size: size_of::<ErrorTable>(),
    instance_size: size_of::<&ErrorTable>(),
    extension_start: 0,
    destroy: table_destroy,
    message: table_message,
    get_code: table_code,
    for_each_payload: table_payloads,
};

extern "C" fn table_destroy(error: *mut abi::Error) {
    destroy(error);
}

extern "C" fn table_message(error: *const abi::Error, data: *mut *const u8, size: *mut usize) {
    let message = object(error.cast_mut()).map_or("", |object| &object.error.message);
    array_mut(data, 1).fill(message.as_ptr());
    array_mut(size, 1).fill(message.len());
}

extern "C" fn table_code(error: *const abi::Error) -> c_int {
    object(error.cast_mut()).map_or(0, |object| object.error.code as c_int)
}

extern "C" fn table_payloads(_: *const abi::Error, _visitor: *mut c_void, _: *mut c_void) {}
