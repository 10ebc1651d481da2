//! Devices, their descriptions and memories, and topologies.

use std::ffi::{c_int, c_void};

use crate::{
    Device, DeviceDescription, Memory, NamedValue, Serialized, Slice, Statistic, Topology,
};

structs! {
    DescriptionId = DeviceDescription_Id { device_description: *mut DeviceDescription, id: c_int }
    DescriptionProcessIndex = DeviceDescription_ProcessIndex {
        device_description: *mut DeviceDescription,
        process_index: c_int,
    }
    DescriptionAttributes = DeviceDescription_Attributes {
        device_description: *mut DeviceDescription,
        num_attributes: usize,
        attributes: *const NamedValue,
    }
    DescriptionKind = DeviceDescription_Kind {
        device_description: *mut DeviceDescription,
        device_kind: Slice<u8>,
    }
    DescriptionDebugString = DeviceDescription_DebugString {
        device_description: *mut DeviceDescription,
        debug_string: Slice<u8>,
    }
    DescriptionToString = DeviceDescription_ToString {
        device_description: *mut DeviceDescription,
        to_string: Slice<u8>,
    }

    DeviceGetDescription = Device_GetDescription {
        device: *mut Device,
        device_description: *mut DeviceDescription,
    }
    DeviceIsAddressable = Device_IsAddressable { device: *mut Device, is_addressable: bool }
    DeviceLocalHardwareId = Device_LocalHardwareId { device: *mut Device, local_hardware_id: c_int }
    DeviceAddressableMemories = Device_AddressableMemories {
        device: *mut Device,
        memories: Slice<*mut Memory>,
    }
    DeviceDefaultMemory = Device_DefaultMemory { device: *mut Device, memory: *mut Memory }
    DeviceGetAttributes = Device_GetAttributes {
        device: *mut Device,
        attributes: Slice<NamedValue>,
        device_attributes: *mut c_void,
        attributes_deleter: Option<unsafe extern "C" fn(*mut c_void)>,
    }
    DeviceMemoryStats = Device_MemoryStats {
        device: *mut Device,
        bytes_in_use: i64,
        peak_bytes_in_use: Statistic,
        num_allocs: Statistic,
        largest_alloc_size: Statistic,
        bytes_limit: Statistic,
        bytes_reserved: Statistic,
        peak_bytes_reserved: Statistic,
        bytes_reservable_limit: Statistic,
        largest_free_block_bytes: Statistic,
    }
    DeviceClearMemoryStats = Device_ClearMemoryStats { device: *mut Device }

    MemoryId = Memory_Id { memory: *mut Memory, id: c_int }
    MemoryKind = Memory_Kind { memory: *mut Memory, kind: Slice<u8> }
    MemoryKindId = Memory_Kind_Id { memory: *mut Memory, kind_id: c_int }
    MemoryDebugString = Memory_DebugString { memory: *mut Memory, debug_string: Slice<u8> }
    MemoryToString = Memory_ToString { memory: *mut Memory, to_string: Slice<u8> }
    MemoryAddressableByDevices = Memory_AddressableByDevices {
        memory: *mut Memory,
        devices: Slice<*mut Device>,
    }

    TopologyCreate = TopologyDescription_Create {
        topology_name: Slice<u8>,
        create_options: Slice<NamedValue>,
        topology: *mut Topology,
    }
    TopologyDestroy = TopologyDescription_Destroy { topology: *mut Topology }
    TopologyPlatformName = TopologyDescription_PlatformName {
        topology: *mut Topology,
        platform_name: Slice<u8>,
    }
    TopologyPlatformVersion = TopologyDescription_PlatformVersion {
        topology: *mut Topology,
        platform_version: Slice<u8>,
    }
    TopologyGetDeviceDescriptions = TopologyDescription_GetDeviceDescriptions {
        topology: *mut Topology,
        descriptions: Slice<*mut DeviceDescription>,
    }
    TopologySerialize = TopologyDescription_Serialize {
        topology: *mut Topology,
        serialized_bytes: Serialized,
    }
    TopologyDeserialize = TopologyDescription_Deserialize {
        serialized_topology: Slice<u8>,
        topology: *mut Topology,
    }
    TopologyAttributes = TopologyDescription_Attributes {
        topology: *mut Topology,
        attributes: Slice<NamedValue>,
    }
    TopologyFingerprint = TopologyDescription_Fingerprint { topology: *mut Topology, fingerprint: u64 }
}
