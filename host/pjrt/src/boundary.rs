//! Where raw pointers become references, and panics become errors.
//!
//! The helpers here are safe to call only because they are private to the plugin and are given
//! nothing but fields of a call's arguments, which PJRT's contract makes valid during the call: a
//! handle is null or one that this plugin made and has not destroyed, and a slice has its length.

use std::ffi::c_void;
use std::ptr;

use tpusim_pjrt_abi::{self as abi, Api, Args, Header, Serialized, Slice, Slot};
use tpusim_runtime::{Code, Error, Result};

/// What the plugin does for one struct of arguments.
pub trait Call: Args {
    fn call(&mut self) -> Result<()>;
}

/// Implements [`Call`] for each struct, and a `register` that puts them in the table.
macro_rules! calls {
    ($($args:ident($this:pat) $body:block)+) => {
        crate::boundary::unlisted_calls! { $($args($this) $body)+ }

        pub fn register(api: &mut tpusim_pjrt_abi::Api) {
            $(crate::boundary::register::<tpusim_pjrt_abi::args::$args>(api);)+
        }
    };
}

/// The same for calls that are not in the main table.
macro_rules! unlisted_calls {
    ($($args:ident($this:pat) $body:block)+) => {$(
        impl crate::boundary::Call for tpusim_pjrt_abi::args::$args {
            fn call(&mut self) -> tpusim_runtime::Result<()> {
                let $this = self;
                $body;
                Ok(())
            }
        }
    )+};
}
pub(crate) use {calls, unlisted_calls};

pub fn register<A: Call>(api: &mut Api) {
    let slot: Slot = A::NAME.parse().expect("the struct is named after its slot");
    api.functions[slot as usize] = entry::<A>;
}

/// The C function for a call.
///
/// # Safety
/// `args` is null or points to the call's struct, of at least the size that it states.
pub unsafe extern "C" fn entry<A: Call>(args: *mut c_void) -> *mut abi::Error {
    let outcome = Error::catch(|| {
        let size = deref(args.cast::<Header>().cast_const())?.struct_size;
        if size < A::SIZE {
            let message = format!("PJRT_{}_Args has {size} bytes, not {}", A::NAME, A::SIZE);
            return Err(Error::new(Code::InvalidArgument, message));
        }
        // SAFETY: the caller's struct has every field that `A` declares, and is lent for the call.
        unsafe { &mut *args.cast::<A>() }.call()
    });
    crate::error::into_raw(outcome)
}

/// An opaque C type, and what this plugin keeps behind it.
pub trait Handle: Sized {
    type Object;
}

pub fn object<'a, H: Handle>(handle: *mut H) -> Result<&'a H::Object> {
    deref(handle.cast::<H::Object>().cast_const())
}

/// A handle to an object that something else owns.
pub fn lend<H: Handle>(object: &H::Object) -> *mut H {
    ptr::from_ref(object).cast_mut().cast()
}

/// A handle that owns its object until [`destroy`].
pub fn give<H: Handle>(object: H::Object) -> *mut H {
    Box::into_raw(Box::new(object)).cast()
}

pub fn destroy<H: Handle>(handle: *mut H) -> Option<H::Object> {
    // SAFETY: a handle that is destroyed came from `give`, and is not used again.
    (!handle.is_null()).then(|| *unsafe { Box::from_raw(handle.cast::<H::Object>()) })
}

pub fn deref<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: see the module's header.
    let reference = unsafe { pointer.as_ref() };
    reference.ok_or_else(|| Error::new(Code::InvalidArgument, "a PJRT argument is null"))
}

pub fn items<'a, T>(slice: &Slice<T>) -> &'a [T] {
    // SAFETY: see the module's header.
    unsafe { slice.as_slice() }
}

pub fn array<'a, T>(data: *const T, length: usize) -> &'a [T] {
    items(&Slice { data, length })
}

pub fn array_mut<'a, T>(data: *mut T, length: usize) -> &'a mut [T] {
    // SAFETY: see the module's header; the caller lends an output array to nobody else.
    if data.is_null() { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(data, length) } }
}

pub fn text(slice: &Slice<u8>) -> String {
    String::from_utf8_lossy(items(slice)).into_owned()
}

/// Hands bytes to the caller, with the function that frees them.
pub fn serialized(bytes: Vec<u8>) -> Serialized {
    let view = bytes.as_slice().into();
    let owner = Box::into_raw(Box::new(bytes)).cast();
    Serialized { bytes: view, owner, deleter: Some(free_serialized) }
}

/// # Safety
/// `owner` came from [`serialized`], and is not used again.
pub unsafe extern "C" fn free_serialized(owner: *mut c_void) {
    // SAFETY: as the caller promised.
    drop(unsafe { Box::from_raw(owner.cast::<Vec<u8>>()) });
}

/// Lets a value with raw pointers cross threads.
pub struct Shared<T>(pub T);

// SAFETY: it wraps only pointers to data that never changes, and pointers that PJRT lets any
// thread use until an event completes.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    /// Takes the whole wrapper, so that a closure captures it and not its field.
    pub fn into_inner(self) -> T {
        self.0
    }
}
