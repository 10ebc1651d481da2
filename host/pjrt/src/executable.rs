//! What a compiled program tells about itself.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use tpusim_pjrt_abi::{self as abi, args};
use tpusim_runtime::{Bytes, Hardware, MemoryKind, Placed, Program, Result, xla};

use crate::boundary::{
    Handle, Shared, array_mut, calls, destroy, lend, object, serialized, unlisted_calls,
};
use crate::values::{NamedValues, StringList, Value};

/// A program, with the C forms of its descriptions, each made when first asked for.
pub struct Described {
    pub program: Arc<Program>,
    /// The serialized options that it was compiled with.
    pub options: Vec<u8>,
    pub fingerprint: String,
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

pub type SharedDescription = Arc<Shared<Described>>;

impl Handle for abi::Executable {
    type Object = SharedDescription;
}

pub fn described<'a>(handle: *mut abi::Executable) -> Result<&'a Described> {
    Ok(&object(handle)?.0)
}

impl Described {
    pub fn compile(
        source: &[u8],
        options: &[u8],
        hardware: &Hardware,
    ) -> Result<SharedDescription> {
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
