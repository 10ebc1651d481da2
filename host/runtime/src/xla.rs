//! The few of XLA's protobuf messages that cross PJRT, with only the fields that are used.

mod hlo;
mod hlo_messages;
mod sharding;

use std::collections::BTreeMap;

pub use hlo::optimized_module;
use prost::Message;
pub use sharding::sharding;
use tpusim_ir::DType;

use crate::{CompileOptions, Error, Program, Result};

#[derive(Message)]
struct CompileOptionsProto {
    #[prost(message, optional, tag = "3")]
    build: Option<BuildOptions>,
    #[prost(btree_map = "string, message", tag = "7")]
    env_option_overrides: BTreeMap<String, OptionOverride>,
}

/// One of its fields is set.
#[derive(Message, PartialEq)]
struct OptionOverride {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(bool, optional, tag = "2")]
    switch: Option<bool>,
    #[prost(int64, optional, tag = "3")]
    integer: Option<i64>,
    #[prost(double, optional, tag = "4")]
    real: Option<f64>,
}

impl OptionOverride {
    /// XLA reads text for an option of any type.
    fn into_text(self) -> String {
        let switch = self.switch.map(|is_on| if is_on { "True" } else { "False" }.to_owned());
        let (integer, real) = (self.integer.map(|it| it.to_string()), self.real);
        self.text.or(switch).or(integer).or(real.map(|it| it.to_string())).unwrap_or_default()
    }
}

#[derive(Message)]
struct BuildOptions {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(int64, tag = "4")]
    num_replicas: i64,
    #[prost(int64, tag = "5")]
    num_partitions: i64,
    #[prost(bool, tag = "6")]
    use_spmd_partitioning: bool,
    #[prost(bool, tag = "19")]
    use_shardy_partitioner: bool,
    #[prost(message, optional, tag = "9")]
    device_assignment: Option<DeviceAssignment>,
    #[prost(bool, repeated, tag = "12")]
    allow_propagation_to_output: Vec<bool>,
    #[prost(bool, repeated, tag = "18")]
    allow_propagation_to_parameters: Vec<bool>,
}

#[derive(Message)]
struct DeviceAssignment {
    #[prost(int32, tag = "1")]
    replica_count: i32,
    #[prost(int32, tag = "2")]
    computation_count: i32,
    #[prost(message, repeated, tag = "3")]
    computation_devices: Vec<ComputationDevices>,
}

#[derive(Message)]
struct ComputationDevices {
    #[prost(int64, repeated, tag = "1")]
    replica_device_ids: Vec<i64>,
}

/// Reads a `CompileOptionsProto`.
pub fn compile_options(bytes: &[u8]) -> Result<CompileOptions> {
    let unreadable = |error| Error::invalid(format!("the compile options cannot be read: {error}"));
    let options = CompileOptionsProto::decode(bytes).map_err(unreadable)?;
    let (build, flags) = (options.build.unwrap_or_default(), options.env_option_overrides);
    let partitions = build.device_assignment.unwrap_or_default().computation_devices;
    let replicas = partitions.first().map_or(0, |first| first.replica_device_ids.len());
    let of_replica =
        |replica| partitions.iter().filter_map(move |it| it.replica_device_ids.get(replica));
    Ok(CompileOptions {
        devices: (0..replicas)
            .flat_map(of_replica)
            .map(|&id: &i64| u32::try_from(id).unwrap_or(u32::MAX))
            .collect(),
        free_parameters: build.allow_propagation_to_parameters,
        free_results: build.allow_propagation_to_output,
        flags: flags.into_iter().map(|(name, value)| (name, value.into_text())).collect(),
    })
}

/// The program's `DeviceAssignmentProto`.
pub fn device_assignment(program: &Program) -> Vec<u8> {
    assignment(program).encode_to_vec()
}

/// A `CompileOptionsProto` that asks another plugin for the same program.
pub(crate) fn compile_options_of(program: &Program) -> Vec<u8> {
    let is_partitioned = program.module.partition_count > 1;
    let build = BuildOptions {
        device_ordinal: -1,
        num_replicas: program.module.replica_count as i64,
        num_partitions: program.module.partition_count as i64,
        use_spmd_partitioning: is_partitioned,
        use_shardy_partitioner: is_partitioned,
        device_assignment: Some(assignment(program)),
        allow_propagation_to_output: program.options.free_results.clone(),
        allow_propagation_to_parameters: program.options.free_parameters.clone(),
    };
    let flag = |(name, text): (&String, &String)| {
        (name.clone(), OptionOverride { text: Some(text.clone()), ..OptionOverride::default() })
    };
    let env_option_overrides = program.options.flags.iter().map(flag).collect();
    CompileOptionsProto { build: Some(build), env_option_overrides }.encode_to_vec()
}

/// PJRT's code for an element type.
pub fn type_code(dtype: DType) -> i32 {
    let code = tpusim_pjrt_abi::BUFFER_TYPES.iter().position(|name| name.parse() == Ok(dtype));
    code.expect("PJRT has every element type") as i32
}

fn assignment(program: &Program) -> DeviceAssignment {
    let partitions = program.module.partition_count;
    let of_partition = |partition: usize| ComputationDevices {
        replica_device_ids: program.devices()[partition..]
            .iter()
            .step_by(partitions)
            .map(|id| id.0.into())
            .collect(),
    };
    DeviceAssignment {
        replica_count: program.module.replica_count as i32,
        computation_count: partitions as i32,
        computation_devices: (0..partitions).map(of_partition).collect(),
    }
}
