//! The plugin's own attributes, and clients.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock};

use tpusim_pjrt_abi as abi;
use tpusim_runtime::{Client, Code, DeviceId, Error, PLATFORM, Result, STABLEHLO_VERSION};

use crate::boundary::{Handle, Shared, array_mut, calls, destroy, give, lend, object};
use crate::device::DeviceObject;
use crate::topology::{PLATFORM_VERSION, TopologyObject};
use crate::values::{NamedValues, Value};

/// Buffers and executables share this, so the handles that they return outlive the client's own.
pub type SharedClient = Arc<Shared<ClientObject>>;

pub struct ClientObject {
    pub client: Client,
    topology: TopologyObject,
    devices: Box<[DeviceObject]>,
    /// Each device id's index in `devices`.
    indices: Vec<usize>,
    handles: Vec<*mut abi::Device>,
    local_handles: Vec<*mut abi::Device>,
    local_memories: Vec<*mut abi::Memory>,
}

impl Handle for abi::Client {
    type Object = SharedClient;
}

impl ClientObject {
    fn new(client: Client) -> Self {
        let topology = TopologyObject::new(client.topology().clone());
        let devices = DeviceObject::all(&client, &topology.descriptions);
        let mut indices: Vec<usize> = (0..devices.len()).collect();
        indices.sort_by_key(|&index| devices[index].id);
        let local = || devices.iter().filter(|device| device.local_index.is_some());
        Self {
            handles: devices.iter().map(lend).collect(),
            local_handles: local().map(lend).collect(),
            local_memories: local().flat_map(|device| device.memory_handles.clone()).collect(),
            client,
            topology,
            indices,
            devices,
        }
    }

    pub fn device(&self, id: DeviceId) -> Result<&DeviceObject> {
        let index = self.indices.get(id.0 as usize).ok_or_else(|| no_device(id.0 as c_int))?;
        Ok(&self.devices[*index])
    }
}

pub fn client<'a>(handle: *mut abi::Client) -> Result<&'a ClientObject> {
    Ok(&object(handle)?.0)
}

fn no_device(id: c_int) -> Error {
    Error::new(Code::InvalidArgument, format!("No matching device found for device_id {id}"))
}

static ATTRIBUTES: LazyLock<Shared<NamedValues>> = LazyLock::new(|| {
    Shared(NamedValues::new([
        ("supports_cross_host_transfers", Value::Bool(true)),
        ("xla_version", Value::Integer(2)),
        ("stablehlo_current_version", Value::Integers(STABLEHLO_VERSION.to_vec())),
        ("stablehlo_minimum_version", Value::Integers(vec![1, 0, 0])),
    ]))
});

calls! {
    PluginInitialize(_) {}
    PluginAttributes(args) { args.attributes = ATTRIBUTES.0.as_slice() }

    ClientCreate(args) {
        let client = crate::control::create_client()?;
        args.client = give(Arc::new(Shared(ClientObject::new(client))))
    }
    ClientDestroy(args) {
        if let Some(shared) = destroy(args.client) {
            crate::control::close_client(&shared.0.client);
        }
    }
    ClientPlatformName(args) { args.platform_name = PLATFORM.into() }
    ClientPlatformVersion(args) { args.platform_version = PLATFORM_VERSION.into() }
    ClientProcessIndex(args) { args.process_index = client(args.client)?.client.process() as c_int }
    ClientTopologyDescription(args) { args.topology = lend(&client(args.client)?.topology) }
    ClientDevices(args) { args.devices = client(args.client)?.handles.as_slice().into() }
    ClientAddressableDevices(args) {
        args.addressable_devices = client(args.client)?.local_handles.as_slice().into()
    }
    ClientAddressableMemories(args) {
        args.addressable_memories = client(args.client)?.local_memories.as_slice().into()
    }
    ClientLookupDevice(args) { args.device = lend(client(args.client)?.device(DeviceId(args.id as u32))?) }
    ClientLookupAddressableDevice(args) {
        let device = client(args.client)?.local_handles.get(args.local_hardware_id as usize);
        args.addressable_device = *device.ok_or_else(|| no_device(args.local_hardware_id))?
    }
    // The launcher tells each process of another's death.
    ClientUpdateGlobalProcessInfo(_) {}
    ClientDefaultDeviceAssignment(args) {
        let count = (args.num_replicas as usize).saturating_mul(args.num_partitions as usize);
        let devices = client(args.client)?.client.default_devices(count)?;
        let slots = array_mut(args.default_assignment, args.default_assignment_size);
        slots.iter_mut().zip(devices).for_each(|(slot, device)| *slot = device.0 as c_int)
    }
}
