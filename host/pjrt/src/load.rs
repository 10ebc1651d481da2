//! Compiling, storing and loading programs, and what a loaded one tells of its devices.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use prost::Message;
use tpusim_pjrt_abi::{self as abi, LogicalDeviceIds};
use tpusim_runtime::{Code, Error, Executable, Result, xla};

use crate::boundary::{Handle, calls, deref, destroy, give, items, lend, object, serialized, text};
use crate::client::SharedClient;
use crate::executable::{Described, SharedDescription, described};

pub struct LoadedObject {
    pub executable: Executable,
    pub client: SharedClient,
    described: SharedDescription,
    devices: Vec<*mut abi::Device>,
    logical_ids: Vec<LogicalDeviceIds>,
    is_deleted: AtomicBool,
}

impl Handle for abi::LoadedExecutable {
    type Object = LoadedObject;
}

/// Compiling is quick, so a serialized executable is simply its source.
#[derive(Message)]
struct Stored {
    #[prost(bytes, tag = "1")]
    source: Vec<u8>,
    #[prost(bytes, tag = "2")]
    options: Vec<u8>,
}

fn source<'a>(program: *const abi::Program) -> Result<&'a [u8]> {
    let program = deref(program)?;
    match text(&program.format).as_str() {
        "mlir" => Ok(items(&program.code)),
        other => Err(Error::new(
            Code::Unimplemented,
            format!("a program in the format {other:?} is not supported"),
        )),
    }
}

fn compile_and_load(
    client: *mut abi::Client,
    source: &[u8],
    options: &[u8],
) -> Result<*mut abi::LoadedExecutable> {
    let client = object(client)?;
    let described = Described::compile(source, options, client.0.client.topology().hardware())?;
    let executable = client.0.client.load(described.0.program.clone())?;
    let partitions = executable.program().module().partition_count;
    let logical_id = |&position: &usize| LogicalDeviceIds {
        replica: (position / partitions) as c_int,
        partition: (position % partitions) as c_int,
    };
    Ok(give(LoadedObject {
        devices: executable
            .local_devices()
            .map(|id| client.0.device(id).map(lend))
            .collect::<Result<_>>()?,
        logical_ids: executable.local_positions().iter().map(logical_id).collect(),
        client: client.clone(),
        is_deleted: AtomicBool::new(false),
        executable,
        described,
    }))
}

calls! {
    ClientCompile(args) {
        args.executable = compile_and_load(args.client, source(args.program)?, items(&args.compile_options))?
    }
    Compile(args) {
        let hardware = object(args.topology)?.topology.hardware();
        args.executable = give(Described::compile(source(args.program)?, items(&args.compile_options), hardware)?)
    }
    ClientLoad(args) {
        let Described { program, options, .. } = described(args.executable)?;
        let options = Some(items(&args.compile_options)).filter(|it| !it.is_empty()).unwrap_or(options);
        args.loaded_executable = compile_and_load(args.client, program.source(), options)?
    }
    ExecutableSerialize(args) {
        let Described { program, options, .. } = described(args.executable)?;
        let stored = Stored { source: program.source().to_vec(), options: options.clone() };
        args.serialized_bytes = serialized(stored.encode_to_vec())
    }
    DeserializeAndLoad(args) {
        let stored = Stored::decode(items(&args.serialized_executable)).map_err(|error| {
            Error::new(Code::InvalidArgument, format!("tpusim did not serialize this executable: {error}"))
        })?;
        let overridden = Some(items(&args.overridden_serialized_compile_options)).filter(|it| !it.is_empty());
        args.loaded_executable = compile_and_load(args.client, &stored.source, overridden.unwrap_or(&stored.options))?
    }

    LoadedDestroy(args) { destroy(args.executable) }
    LoadedDelete(args) { object(args.executable)?.is_deleted.store(true, Ordering::Relaxed) }
    LoadedIsDeleted(args) { args.is_deleted = object(args.executable)?.is_deleted.load(Ordering::Relaxed) }
    LoadedGetExecutable(args) { args.executable = give(object(args.loaded_executable)?.described.clone()) }
    LoadedFingerprint(args) {
        args.executable_fingerprint = object(args.executable)?.described.0.fingerprint.as_str().into()
    }
    LoadedDeviceAssignment(args) {
        args.serialized_bytes = serialized(xla::device_assignment(object(args.executable)?.executable.program()))
    }
    LoadedAddressableDevices(args) { args.addressable_devices = object(args.executable)?.devices.as_slice().into() }
    LoadedLogicalIds(args) {
        args.addressable_device_logical_ids = object(args.executable)?.logical_ids.as_slice().into()
    }
}
