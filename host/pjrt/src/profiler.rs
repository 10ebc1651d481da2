//! The extension through which `jax.profiler.trace` gets the devices' planes.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use parking_lot::Mutex;
use tpusim_pjrt_abi::profiler::{self, CollectData, Create, Profiler, Use};
use tpusim_pjrt_abi::{self as abi, Api, ExtensionKind, args};
use tpusim_runtime::{Error, Result, Trace};

use crate::boundary::{Handle, array_mut, destroy, entry, give, object};
use crate::control::newest_client;

#[derive(Default)]
pub struct Session {
    trace: Mutex<Option<Trace>>,
    xspace: OnceLock<Vec<u8>>,
}

impl Handle for Profiler {
    type Object = Session;
}

pub fn extend(api: &mut Api) {
    let table = profiler::Api {
        struct_size: size_of::<profiler::Api>(),
        private: ptr::null_mut(),
        error_destroy: entry::<args::ErrorDestroy>,
        error_message: entry::<args::ErrorMessage>,
        error_get_code: entry::<args::ErrorGetCode>,
        create,
        destroy: discard,
        start,
        stop,
        collect_data,
    };
    let extension = profiler::Extension {
        struct_size: size_of::<profiler::Extension>(),
        kind: ExtensionKind::Profiler as c_int,
        next: api.header.extension_start,
        profiler_api: Box::into_raw(Box::new(table)),
        traceme_context_id: 0,
    };
    api.header.extension_start = Box::into_raw(Box::new(extension)).cast();
}

extern "C" fn create(args: *mut c_void) -> *mut abi::Error {
    answer(args, |args: &mut Create| {
        args.profiler = give(Session::default());
        Ok(())
    })
}

extern "C" fn start(args: *mut c_void) -> *mut abi::Error {
    answer(args, |args: &mut Use| {
        *object(args.profiler)?.trace.lock() =
            newest_client().as_ref().map(Trace::begin).transpose()?;
        Ok(())
    })
}

extern "C" fn stop(args: *mut c_void) -> *mut abi::Error {
    answer(args, |args: &mut Use| object(args.profiler)?.stop())
}

extern "C" fn collect_data(args: *mut c_void) -> *mut abi::Error {
    answer(args, |args: &mut CollectData| {
        args.buffer = object(args.profiler)?.xspace.get().map_or(&[][..], Vec::as_slice).into();
        Ok(())
    })
}

extern "C" fn discard(args: *mut c_void) -> *mut abi::Error {
    answer(args, |args: &mut Use| destroy(args.profiler).map_or(Ok(()), |session| session.stop()))
}

impl Session {
    fn stop(&self) -> Result<()> {
        if let Some(xspace) = self.trace.lock().take().map(Trace::end).transpose()? {
            self.xspace.get_or_init(|| xspace);
        }
        Ok(())
    }
}

fn answer<A>(args: *mut c_void, call: impl FnOnce(&mut A) -> Result<()>) -> *mut abi::Error {
    let outcome = Error::catch(|| array_mut(args.cast::<A>(), 1).first_mut().map_or(Ok(()), call));
    crate::error::into_raw(outcome)
}
