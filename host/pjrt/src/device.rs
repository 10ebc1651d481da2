//! A client's devices and their memories.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use tpusim_pjrt_abi::{self as abi, Slice, Statistic};
use tpusim_runtime::{Bytes, Client, DeviceId, MemoryKind, Place};

use crate::boundary::{Handle, calls, lend, object};
use crate::topology::{Description, MEMORY_KINDS};

pub struct DeviceObject {
    client: Client,
    pub id: DeviceId,
    description: *mut abi::DeviceDescription,
    /// Its index among this process's devices, if it is one of them.
    pub local_index: Option<usize>,
    memories: Box<[MemoryObject]>,
    pub memory_handles: Vec<*mut abi::Memory>,
}

#[repr(C)]
pub struct MemoryObject {
    /// PJRT's optional table of functions for attaching user data.
    table: *const c_void,
    pub place: Place,
    /// Set once, when the device has its final address.
    device: Cell<*mut abi::Device>,
    text: OnceLock<String>,
}

impl Handle for abi::Device {
    type Object = DeviceObject;
}

impl Handle for abi::Memory {
    type Object = MemoryObject;
}

impl DeviceObject {
    pub fn all(client: &Client, descriptions: &[Description]) -> Box<[Self]> {
        let mut local_indices = 0..;
        let make = |description: &Description| {
            let id = description.device.id;
            let memories: Box<[_]> =
                MEMORY_KINDS.map(|memory| MemoryObject::new(id, memory)).into();
            Self {
                client: client.clone(),
                id,
                description: lend(description),
                local_index: client.is_addressable(id).then(|| local_indices.next()).flatten(),
                memory_handles: memories.iter().map(lend).collect(),
                memories,
            }
        };
        let devices: Box<[Self]> = descriptions.iter().map(make).collect();
        for device in &devices {
            device.memories.iter().for_each(|memory| memory.device.set(lend(device)));
        }
        devices
    }

    pub fn memory(&self, kind: MemoryKind) -> *mut abi::Memory {
        self.memory_handles[kind as usize]
    }
}

impl MemoryObject {
    fn new(device: DeviceId, memory: MemoryKind) -> Self {
        let (place, device) = (Place { device, memory }, Cell::new(ptr::null_mut()));
        Self { table: ptr::null(), place, device, text: OnceLock::new() }
    }

    fn id(&self) -> usize {
        self.place.device.0 as usize * MEMORY_KINDS.len() + self.place.memory as usize
    }

    fn text(&self) -> &str {
        let kind = <&str>::from(self.place.memory);
        let describe =
            || format!("TpuMemory(id={}, device={}, kind={kind})", self.id(), self.place.device);
        self.text.get_or_init(describe)
    }
}

extern "C" fn keep(_: *mut c_void) {}

calls! {
    DeviceGetDescription(args) { args.device_description = object(args.device)?.description }
    DeviceIsAddressable(args) { args.is_addressable = object(args.device)?.local_index.is_some() }
    DeviceLocalHardwareId(args) {
        args.local_hardware_id = object(args.device)?.local_index.map_or(-1, |index| index as c_int)
    }
    DeviceAddressableMemories(args) { args.memories = object(args.device)?.memory_handles.as_slice().into() }
    DeviceDefaultMemory(args) { args.memory = object(args.device)?.memory(MemoryKind::Device) }
    DeviceGetAttributes(args) {
        args.attributes = object(object(args.device)?.description)?.attributes().as_slice();
        (args.device_attributes, args.attributes_deleter) = (args.device.cast(), Some(keep as _))
    }
    DeviceMemoryStats(args) {
        let device = object(args.device)?;
        let stats = device.client.memory_stats(device.id)?;
        let set = |Bytes(value)| Statistic { value: value as i64, is_set: true };
        args.bytes_in_use = stats.in_use.0 as i64;
        args.peak_bytes_in_use = set(stats.peak_in_use);
        args.num_allocs = Statistic { value: stats.allocations as i64, is_set: true };
        args.largest_alloc_size = set(stats.largest_allocation);
        args.bytes_limit = set(stats.limit);
        args.bytes_reserved = set(Bytes(0));
        args.peak_bytes_reserved = set(stats.peak_reserved);
        args.bytes_reservable_limit = set(stats.free());
        args.largest_free_block_bytes = set(stats.free())
    }
    DeviceClearMemoryStats(args) {
        let device = object(args.device)?;
        device.client.clear_memory_stats(device.id)?
    }

    MemoryId(args) { args.id = object(args.memory)?.id() as c_int }
    MemoryKind(args) { args.kind = <&str>::from(object(args.memory)?.place.memory).into() }
    MemoryKindId(args) { args.kind_id = object(args.memory)?.place.memory as c_int }
    MemoryDebugString(args) { args.debug_string = object(args.memory)?.text().into() }
    MemoryToString(args) { args.to_string = object(args.memory)?.text().into() }
    MemoryAddressableByDevices(args) {
        args.devices = Slice { data: object(args.memory)?.device.as_ptr(), length: 1 }
    }
}
