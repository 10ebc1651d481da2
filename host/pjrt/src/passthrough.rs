//! With real libtpu, JAX gets libtpu's own table. Only the few calls below are wrapped: they note
//! which program is launched and when it ends, and change nothing that libtpu sees.

use std::ffi::c_void;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tpusim_pjrt_abi::{self as abi, Api, Function, NamedValue, Plugin, Slot, args};
use tpusim_runtime::libtpu::Observer;
use tpusim_runtime::{ClientOptions, Error, Program, Result, STABLEHLO_VERSION};

use crate::boundary::{Shared, array, array_mut, deref, items};

struct Passthrough {
    libtpu: Plugin,
    observer: Observer,
    /// By the address of libtpu's loaded executable.
    programs: Mutex<FxHashMap<usize, Arc<Program>>>,
    attributes: OnceLock<Shared<Vec<NamedValue>>>,
}

/// PJRT's functions take no context.
static PASSTHROUGH: OnceLock<Passthrough> = OnceLock::new();

/// libtpu's table with the wrappers in it.
pub fn api(library: &Path, options: ClientOptions) -> Result<*const Api> {
    let (libtpu, observer) = (Plugin::open(library)?, Observer::new(options)?);
    PASSTHROUGH.get_or_init(|| Passthrough {
        libtpu,
        observer,
        programs: Mutex::default(),
        attributes: OnceLock::new(),
    });
    let table = libtpu.words().to_vec().leak();
    let wrappers: [(Slot, Function); 4] = [
        (Slot::Plugin_Attributes, attributes),
        (Slot::Client_Compile, compile),
        (Slot::LoadedExecutable_Destroy, destroy),
        (Slot::LoadedExecutable_Execute, execute),
    ];
    for (slot, wrapper) in wrappers.into_iter().filter(|&(slot, _)| libtpu.function(slot).is_some())
    {
        table[Plugin::word_of(slot)] = wrapper as usize;
    }
    Ok(table.as_ptr().cast())
}

pub fn finish() {
    PASSTHROUGH.get().into_iter().for_each(|it| it.observer.finish());
}

/// Calls libtpu, and then `after` if that succeeded. Whatever becomes of `after`, the call stands.
///
/// # Safety
/// `arguments` are those of a call to `slot`, whose struct is `A`.
unsafe fn forward<A>(
    slot: Slot,
    arguments: *mut c_void,
    after: impl FnOnce(&'static Passthrough, &mut A) -> Result<()>,
) -> *mut abi::Error {
    let Some((passthrough, function)) =
        PASSTHROUGH.get().and_then(|it| Some((it, it.libtpu.function(slot)?)))
    else {
        unreachable!("a wrapper is installed only over a function");
    };
    // SAFETY: the caller's own call, unchanged.
    let error = unsafe { function(arguments) };
    if let (true, [arguments]) = (error.is_null(), array_mut(arguments.cast::<A>(), 1)) {
        drop(Error::catch(|| after(passthrough, arguments)));
    }
    error
}

/// JAX writes the newest StableHLO that a plugin advertises, and we must be able to read it too.
unsafe extern "C" fn attributes(arguments: *mut c_void) -> *mut abi::Error {
    static VERSION: [i64; 3] = STABLEHLO_VERSION;
    let capped = |attribute: &NamedValue| {
        let is_newer = attribute.kind == NamedValue::INT64_LIST
            && items(&attribute.name) == b"stablehlo_current_version"
            && array(attribute.value as *const i64, attribute.value_size) > &VERSION[..];
        let value = if is_newer { VERSION.as_ptr() as u64 } else { attribute.value };
        NamedValue { name: items(&attribute.name).into(), value, ..*attribute }
    };
    let after = |passthrough: &Passthrough, args: &mut args::PluginAttributes| {
        let ours = passthrough
            .attributes
            .get_or_init(|| Shared(items(&args.attributes).iter().map(capped).collect()));
        args.attributes = ours.0.as_slice().into();
        Ok(())
    };
    // SAFETY: this function is in that slot.
    unsafe { forward(Slot::Plugin_Attributes, arguments, after) }
}

unsafe extern "C" fn compile(arguments: *mut c_void) -> *mut abi::Error {
    let after = |passthrough: &Passthrough, args: &mut args::ClientCompile| {
        let program = passthrough
            .observer
            .predict(items(&deref(args.program)?.code), items(&args.compile_options));
        passthrough.programs.lock().extend(program.map(|it| (args.executable.addr(), it)));
        Ok(())
    };
    // SAFETY: this function is in that slot.
    unsafe { forward(Slot::Client_Compile, arguments, after) }
}

unsafe extern "C" fn destroy(arguments: *mut c_void) -> *mut abi::Error {
    // First, since another thread may be given the same address once it is free.
    if let (Some(passthrough), Ok(args)) =
        (PASSTHROUGH.get(), deref(arguments.cast::<args::LoadedDestroy>()))
    {
        passthrough.programs.lock().remove(&args.executable.addr());
    }
    // SAFETY: this function is in that slot.
    unsafe {
        forward::<args::LoadedDestroy>(Slot::LoadedExecutable_Destroy, arguments, |_, _| Ok(()))
    }
}

type Launch = (&'static Passthrough, Arc<Program>, Instant);

unsafe extern "C" fn execute(arguments: *mut c_void) -> *mut abi::Error {
    let started = Instant::now();
    let after = |passthrough: &'static Passthrough, args: &mut args::Execute| {
        let program = passthrough.programs.lock().get(&args.executable.addr()).cloned();
        if let (Some(program), Some(&event)) =
            (program, array(args.device_complete_events, args.num_devices).first())
        {
            let user_arg =
                Box::into_raw(Box::<Launch>::new((passthrough, program, started))).cast();
            let waiting = args::EventOnReady {
                event,
                callback: Some(completed),
                user_arg,
                ..Default::default()
            };
            // SAFETY: libtpu has just made the event, and JAX does not have it yet.
            unsafe { passthrough.libtpu.call(waiting) }?;
        }
        Ok(())
    };
    // SAFETY: this function is in that slot.
    unsafe { forward(Slot::LoadedExecutable_Execute, arguments, after) }
}

unsafe extern "C" fn completed(error: *mut abi::Error, launch: *mut c_void) {
    // SAFETY: libtpu calls this once, with an error that is ours to free and the launch boxed above.
    let ((passthrough, program, started), succeeded) = unsafe {
        let launch = *Box::from_raw(launch.cast::<Launch>());
        let succeeded = launch.0.libtpu.check(error).is_ok();
        (launch, succeeded)
    };
    if succeeded {
        // A panic must not unwind into libtpu, and whatever becomes of the record, the launch stands.
        drop(Error::catch(|| {
            passthrough.observer.launched(&program, started);
            Ok(())
        }));
    }
}
