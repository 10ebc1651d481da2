//! Compiling, describing and running programs.

use std::ffi::c_int;

use crate::{
    Buffer, Client, Device, Event, Executable, ExecuteContext, ExecuteOptions, LoadedExecutable,
    LogicalDeviceIds, NamedValue, Program, Serialized, Slice, Strings, Topology,
};

structs! {
    ClientCompile = Client_Compile {
        client: *mut Client,
        program: *const Program,
        compile_options: Slice<u8>,
        executable: *mut LoadedExecutable,
    }
    Compile = Compile {
        topology: *mut Topology,
        program: *const Program,
        compile_options: Slice<u8>,
        client: *mut Client,
        executable: *mut Executable,
    }
    ClientLoad = Client_Load {
        client: *mut Client,
        executable: *mut Executable,
        compile_options: Slice<u8>,
        loaded_executable: *mut LoadedExecutable,
    }
    DeserializeAndLoad = Executable_DeserializeAndLoad {
        client: *mut Client,
        serialized_executable: Slice<u8>,
        loaded_executable: *mut LoadedExecutable,
        overridden_serialized_compile_options: Slice<u8>,
    }

    ExecutableDestroy = Executable_Destroy { executable: *mut Executable }
    ExecutableName = Executable_Name { executable: *mut Executable, executable_name: Slice<u8> }
    NumReplicas = Executable_NumReplicas { executable: *mut Executable, num_replicas: usize }
    NumPartitions = Executable_NumPartitions { executable: *mut Executable, num_partitions: usize }
    NumOutputs = Executable_NumOutputs { executable: *mut Executable, num_outputs: usize }
    GeneratedCodeSize = Executable_SizeOfGeneratedCodeInBytes {
        executable: *mut Executable,
        size_in_bytes: i64,
    }
    ExecutableFingerprint = Executable_Fingerprint {
        executable: *mut Executable,
        executable_fingerprint: Slice<u8>,
    }
    OptimizedProgram = Executable_OptimizedProgram { executable: *mut Executable, program: *mut Program }
    GetCostAnalysis = Executable_GetCostAnalysis {
        executable: *mut Executable,
        num_properties: usize,
        properties: *const NamedValue,
    }
    GetCompiledMemoryStats = Executable_GetCompiledMemoryStats {
        executable: *mut Executable,
        generated_code_size_in_bytes: i64,
        argument_size_in_bytes: i64,
        output_size_in_bytes: i64,
        alias_size_in_bytes: i64,
        temp_size_in_bytes: i64,
        host_generated_code_size_in_bytes: i64,
        host_argument_size_in_bytes: i64,
        host_output_size_in_bytes: i64,
        host_alias_size_in_bytes: i64,
        host_temp_size_in_bytes: i64,
        peak_memory_in_bytes: i64,
        total_size_in_bytes: i64,
    }
    OutputElementTypes = Executable_OutputElementTypes {
        executable: *mut Executable,
        output_types: Slice<c_int>,
    }
    OutputDimensions = Executable_OutputDimensions {
        executable: *mut Executable,
        num_outputs: usize,
        dims: *const i64,
        dim_sizes: *const usize,
    }
    ParameterMemoryKinds = Executable_ParameterMemoryKinds {
        executable: *mut Executable,
        num_parameters: Strings,
    }
    OutputMemoryKinds = Executable_OutputMemoryKinds {
        executable: *mut Executable,
        num_outputs: Strings,
    }
    ExecutableSerialize = Executable_Serialize { executable: *mut Executable, serialized_bytes: Serialized }
    GetCompileOptions = Executable_GetCompileOptions {
        executable: *mut Executable,
        serialized_bytes: Serialized,
    }

    LoadedDestroy = LoadedExecutable_Destroy { executable: *mut LoadedExecutable }
    LoadedDelete = LoadedExecutable_Delete { executable: *mut LoadedExecutable }
    LoadedIsDeleted = LoadedExecutable_IsDeleted { executable: *mut LoadedExecutable, is_deleted: bool }
    LoadedGetExecutable = LoadedExecutable_GetExecutable {
        loaded_executable: *mut LoadedExecutable,
        executable: *mut Executable,
    }
    LoadedFingerprint = LoadedExecutable_Fingerprint {
        executable: *mut LoadedExecutable,
        executable_fingerprint: Slice<u8>,
    }
    LoadedDeviceAssignment = LoadedExecutable_GetDeviceAssignment {
        executable: *mut LoadedExecutable,
        serialized_bytes: Serialized,
    }
    LoadedAddressableDevices = LoadedExecutable_AddressableDevices {
        executable: *mut LoadedExecutable,
        addressable_devices: Slice<*mut Device>,
    }
    LoadedLogicalIds = LoadedExecutable_AddressableDeviceLogicalIds {
        executable: *mut LoadedExecutable,
        addressable_device_logical_ids: Slice<LogicalDeviceIds>,
    }
    Execute = LoadedExecutable_Execute {
        executable: *mut LoadedExecutable,
        options: *const ExecuteOptions,
        argument_lists: *const *const *mut Buffer,
        num_devices: usize,
        num_args: usize,
        output_lists: *const *mut *mut Buffer,
        device_complete_events: *mut *mut Event,
        execute_device: *mut Device,
    }

    ExecuteContextCreate = ExecuteContext_Create { context: *mut ExecuteContext }
    ExecuteContextDestroy = ExecuteContext_Destroy { context: *mut ExecuteContext }
}
