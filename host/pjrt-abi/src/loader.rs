//! Loads another PJRT plugin, such as libtpu, and makes calls into it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::offset_of;
use std::path::Path;

use crate::{API_VERSION, Api, Args, Error, Function, Header, Slice, Slot, args};

/// A plugin's table. The library stays loaded, since PJRT has no way to stop one.
#[derive(Clone, Copy)]
pub struct Plugin(*const Api);

// SAFETY: the table never changes, and PJRT's calls may be made from any thread.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// A plugin's error, with its status code.
#[derive(Clone, Debug)]
pub struct Status {
    pub code: c_int,
    pub message: String,
}

impl Status {
    pub(crate) fn unavailable(message: impl ToString) -> Self {
        const UNAVAILABLE: c_int = 14;
        Self { code: UNAVAILABLE, message: message.to_string() }
    }
}

/// A struct followed by zeros, which stand for the fields that a newer plugin expects.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Padded<T> {
    pub value: T,
    rest: [u64; 32],
}

impl<T> Padded<T> {
    pub const HEADER: Header = Header::of_size(size_of::<Self>());

    pub fn new(value: T) -> Self {
        Self { value, rest: [0; 32] }
    }
}

impl Plugin {
    /// The oldest minor version that JAX itself accepts.
    const OLDEST_MINOR: c_int = 29;

    /// Runs the library's initialisers, so `path` must be one that the user trusts, as for JAX.
    pub fn open(path: &Path) -> Result<Self, Status> {
        // SAFETY: the user chose this library as a PJRT plugin, whose entry point has this type.
        let api = unsafe {
            let library =
                Box::leak(Box::new(libloading::Library::new(path).map_err(Status::unavailable)?));
            let entry = library.get::<unsafe extern "C" fn() -> *const Api>(b"GetPjrtApi");
            entry.map_or(std::ptr::null(), |entry| entry())
        };
        if api.is_null() {
            const INVALID_ARGUMENT: c_int = 3;
            let message = "TpuPlatform is not available. The library has no PJRT table".to_owned();
            return Err(Status { code: INVALID_ARGUMENT, message });
        }
        // SAFETY: every version of the table starts with its size and its version.
        match unsafe { (*api).version } {
            [major, minor] if major == API_VERSION[0] && minor >= Self::OLDEST_MINOR => {
                Ok(Self(api))
            }
            [major, minor] => Err(Status::unavailable(format!(
                "it speaks PJRT {major}.{minor}, and {}.{} or later is needed",
                API_VERSION[0],
                Self::OLDEST_MINOR
            ))),
        }
    }

    /// The whole table as words, which may be more or fewer than [`Api`] has.
    pub fn words(self) -> &'static [usize] {
        // SAFETY: the table is as long as it says, and lives as long as its library.
        unsafe {
            std::slice::from_raw_parts(
                self.0.cast(),
                (*self.0).header.struct_size / size_of::<usize>(),
            )
        }
    }

    /// The index of a call's function among [`Self::words`].
    pub fn word_of(slot: Slot) -> usize {
        offset_of!(Api, functions) / size_of::<usize>() + slot as usize
    }

    pub fn function(self, slot: Slot) -> Option<Function> {
        let address = *self.words().get(Self::word_of(slot))?;
        // SAFETY: each slot holds a function of this type, or null.
        unsafe { std::mem::transmute::<usize, Option<Function>>(address) }
    }

    /// Makes a call, and returns its arguments with their outputs filled in.
    ///
    /// # Safety
    /// The pointers in `arguments` are valid for this call to this plugin.
    pub unsafe fn call<A: Args>(self, arguments: A) -> Result<A, Status> {
        let mut arguments = Padded::new(arguments);
        // SAFETY: as the caller promised.
        unsafe { self.check(self.invoke(&mut arguments)?) }.map(|()| arguments.value)
    }

    /// # Safety
    /// As for [`Self::call`].
    unsafe fn invoke<A: Args>(self, arguments: &mut Padded<A>) -> Result<*mut Error, Status> {
        let missing =
            || Status::unavailable(format!("the plugin is too old to have PJRT_{}", A::NAME));
        let function =
            A::NAME.parse().ok().and_then(|slot| self.function(slot)).ok_or_else(missing)?;
        let pointer = std::ptr::from_mut(arguments);
        // SAFETY: every struct of arguments starts with a header; the rest is the caller's promise.
        unsafe {
            pointer.cast::<Header>().write(Padded::<A>::HEADER);
            Ok(function(pointer.cast()))
        }
    }

    /// Reads and frees an error.
    ///
    /// # Safety
    /// `error` is null, or this plugin's and not used again.
    pub unsafe fn check(self, error: *mut Error) -> Result<(), Status> {
        if error.is_null() {
            return Ok(());
        }
        let mut message = Padded::new(args::ErrorMessage { error, ..Default::default() });
        let mut code = Padded::new(args::ErrorGetCode { error, ..Default::default() });
        // SAFETY: the error is alive until the last call. These calls report no errors of their own.
        unsafe {
            self.invoke(&mut message).and(self.invoke(&mut code))?;
            let message = String::from_utf8_lossy(message.value.message.as_slice()).into_owned();
            self.invoke(&mut Padded::new(args::ErrorDestroy { error, ..Default::default() }))?;
            Err(Status { code: code.value.code, message })
        }
    }
}

impl<T> Slice<T> {
    /// # Safety
    /// The pointer is null, or valid for `length` items for `'a`.
    pub unsafe fn as_slice<'a>(&self) -> &'a [T] {
        if self.data.is_null() {
            return &[];
        }
        // SAFETY: as the caller promised.
        unsafe { std::slice::from_raw_parts(self.data, self.length) }
    }
}
