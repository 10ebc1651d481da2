//! Compiling, and what a compiled program tells about itself.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use prost::Message;
use tpusim_pjrt_abi::{self as abi, LogicalDeviceIds, args};
use tpusim_runtime::{
    Bytes, Code, Error, Executable, Hardware, MemoryKind, Placed, Program, Result, xla,
};

use crate::boundary::{
    Handle, Shared, array_mut, calls, deref, destroy, give, items, lend, object, serialized, text,
    unlisted_calls,
};
use crate::client::SharedClient;
use crate::values::{NamedValues, StringList, Value};

/// A program, with the C forms of its descriptions, each made when first asked for.
pub struct Described {
    program: Arc<Program>,
    options: Vec<u8>,
    fingerprint: String,
    parameters: OnceLock<Ports>,
    results: OnceLock<Ports>,
    cost: OnceLock<NamedValues>,
    optimized: OnceLock<Vec<u8>>,
}

pub struct Ports {
    types: Vec<c_int>,
    dims: Vec<i64>,
    ranks: Vec<usize>,
    memories: StringList,
    shardings: StringList,
    pub layout_handles: Vec<*mut abi::Layout>,
    _layouts: Vec<String>,
}

pub struct LoadedObject {
    pub executable: Executable,
    pub client: SharedClient,
    described: SharedDescription,
    devices: Vec<*mut abi::Device>,
    logical_ids: Vec<LogicalDeviceIds>,
    is_deleted: AtomicBool,
}

type SharedDescription = Arc<Shared<Described>>;

impl Handle for abi::Executable {
    type Object = SharedDescription;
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

pub fn described<'a>(handle: *mut abi::Executable) -> Result<&'a Described> {
    Ok(&object(handle)?.0)
}

impl Described {
    fn compile(source: &[u8], options: &[u8], hardware: &Hardware) -> Result<SharedDescription> {
        let program =
            Arc::new(Program::compile(source, hardware, &xla::compile_options(options)?)?);
        Ok(Arc::new(Shared(Self {
            fingerprint: format!("{:016x}", program.fingerprint()),
            options: options.to_vec(),
            program,
            parameters: OnceLock::new(),
            results: OnceLock::new(),
            cost: OnceLock::new(),
            optimized: OnceLock::new(),
        })))
    }

    pub fn parameters(&self) -> &Ports {
        self.parameters.get_or_init(|| Ports::new(&self.program.compiled().parameters))
    }

    pub fn results(&self) -> &Ports {
        self.results.get_or_init(|| {
            let mut ports = Ports::new(&self.program.compiled().results);
            if ports.types.is_empty() {
                // XLA gives an empty tuple one sharding, and the empty message means replicated.
                ports.shardings = [""].into_iter().collect();
            }
            ports
        })
    }

    /// A program on one device has no shardings at all.
    fn shardings(&self, shardings: &StringList) -> abi::Strings {
        match self.program.module().partition_count {
            1 => abi::Strings::default(),
            _ => shardings.as_strings(),
        }
    }

    fn cost(&self) -> &NamedValues {
        self.cost.get_or_init(|| {
            let cost = &self.program.compiled().cost;
            let figures = [
                ("flops", cost.flops),
                ("transcendentals", cost.transcendentals),
                ("bytes accessed", cost.bytes_accessed),
                ("bytes sent", cost.sent_bytes),
            ];
            NamedValues::new(figures.map(|(name, value)| (name, Value::Float(value as f32))))
        })
    }
}

impl Ports {
    fn new(ports: &[Placed]) -> Self {
        let layouts: Vec<_> = ports.iter().map(|port| port.layout.to_string()).collect();
        Self {
            types: ports.iter().map(|port| xla::type_code(port.tile.dtype)).collect(),
            dims: ports.iter().flat_map(|port| &port.tile.dims).map(|&dim| dim as i64).collect(),
            ranks: ports.iter().map(|port| port.tile.rank()).collect(),
            memories: ports.iter().map(|port| <&str>::from(port.memory)).collect(),
            shardings: ports.iter().map(xla::sharding).collect(),
            layout_handles: layouts.iter().map(lend).collect(),
            _layouts: layouts,
        }
    }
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

fn memory_stats(args: &mut args::GetCompiledMemoryStats) -> Result<()> {
    let compiled = described(args.executable)?.program.compiled();
    let signed = |Bytes(bytes)| bytes as i64;
    let on_host =
        |port: &Placed| if port.memory == MemoryKind::Device { 0 } else { signed(port.bytes) };
    let aliased = compiled.aliases.iter().flatten().map(|&result| &compiled.results[result]);
    let memory = &compiled.memory;
    *args = args::GetCompiledMemoryStats {
        argument_size_in_bytes: signed(memory.arguments),
        output_size_in_bytes: signed(memory.outputs),
        alias_size_in_bytes: signed(memory.aliased),
        temp_size_in_bytes: signed(memory.temporaries),
        peak_memory_in_bytes: signed(memory.peak),
        total_size_in_bytes: signed(memory.peak),
        host_argument_size_in_bytes: compiled.parameters.iter().map(on_host).sum(),
        host_output_size_in_bytes: compiled.results.iter().map(on_host).sum(),
        host_alias_size_in_bytes: aliased.map(on_host).sum(),
        host_temp_size_in_bytes: signed(memory.host),
        generated_code_size_in_bytes: 0,
        host_generated_code_size_in_bytes: 0,
        ..*args
    };
    Ok(())
}

/// Called twice: without a destination for the size, then for the bytes.
fn optimized_program(args: &mut args::OptimizedProgram) -> Result<()> {
    let described = described(args.executable)?;
    let bytes = described.optimized.get_or_init(|| xla::optimized_module(&described.program));
    for program in array_mut(args.program, 1) {
        let destination = array_mut(program.code.data.cast_mut(), program.code.length);
        if let Some(destination) = destination.get_mut(..bytes.len()) {
            destination.copy_from_slice(bytes);
        }
        (program.format, program.code.length) = ("hlo_with_config".into(), bytes.len());
    }
    Ok(())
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

    ExecutableDestroy(args) { destroy(args.executable) }
    ExecutableName(args) { args.executable_name = described(args.executable)?.program.module().name.as_str().into() }
    ExecutableFingerprint(args) { args.executable_fingerprint = described(args.executable)?.fingerprint.as_str().into() }
    GetCompileOptions(args) { args.serialized_bytes = serialized(described(args.executable)?.options.clone()) }
    NumReplicas(args) { args.num_replicas = described(args.executable)?.program.module().replica_count }
    NumPartitions(args) { args.num_partitions = described(args.executable)?.program.module().partition_count }
    NumOutputs(args) { args.num_outputs = described(args.executable)?.program.module().results.len() }
    // No machine code is generated.
    GeneratedCodeSize(args) { args.size_in_bytes = 0 }
    GetCompiledMemoryStats(args) { memory_stats(args)? }
    OptimizedProgram(args) { optimized_program(args)? }
    GetCostAnalysis(args) {
        let properties = described(args.executable)?.cost().as_slice();
        (args.properties, args.num_properties) = (properties.data, properties.length)
    }
    OutputElementTypes(args) { args.output_types = described(args.executable)?.results().types.as_slice().into() }
    OutputDimensions(args) {
        let Ports { dims, ranks, .. } = described(args.executable)?.results();
        (args.num_outputs, args.dims, args.dim_sizes) = (ranks.len(), dims.as_ptr(), ranks.as_ptr())
    }
    OutputMemoryKinds(args) { args.num_outputs = described(args.executable)?.results().memories.as_strings() }
    ParameterMemoryKinds(args) { args.num_parameters = described(args.executable)?.parameters().memories.as_strings() }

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

    // A context carries data for foreign functions, of which there are none.
    ExecuteContextCreate(args) { args.context = std::ptr::dangling_mut() }
    ExecuteContextDestroy(_) {}
}

unlisted_calls! {
    ParameterShardings(args) {
        let described = described(args.executable)?;
        args.num_parameters = described.shardings(&described.parameters().shardings)
    }
    OutputShardings(args) {
        let described = described(args.executable)?;
        args.num_outputs = described.shardings(&described.results().shardings)
    }
}
