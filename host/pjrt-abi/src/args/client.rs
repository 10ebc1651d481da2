//! Errors, events, the plugin itself and clients.

use std::ffi::{c_int, c_void};

use crate::{Client, Device, Error, Event, Memory, NamedValue, Slice, Topology};

structs! {
    ErrorDestroy = Error_Destroy { error: *mut Error }
    ErrorMessage = Error_Message { error: *mut Error, message: Slice<u8> }
    ErrorGetCode = Error_GetCode { error: *mut Error, code: c_int }
    ErrorForEachPayload = Error_ForEachPayload { error: *mut Error }

    EventDestroy = Event_Destroy { event: *mut Event }
    EventIsReady = Event_IsReady { event: *mut Event, is_ready: bool }
    EventError = Event_Error { event: *mut Event }
    EventAwait = Event_Await { event: *mut Event }
    EventOnReady = Event_OnReady {
        event: *mut Event,
        callback: Option<unsafe extern "C" fn(*mut Error, *mut c_void)>,
        user_arg: *mut c_void,
    }
    EventCreate = Event_Create { event: *mut Event }
    EventSet = Event_Set { event: *mut Event, error_code: c_int, error_message: Slice<u8> }

    PluginInitialize = Plugin_Initialize {}
    PluginAttributes = Plugin_Attributes { attributes: Slice<NamedValue> }

    // JAX leaves the key-value callbacks uninitialised unless it is distributed.
    ClientCreate = Client_Create {
        create_options: Slice<NamedValue>,
        kv_get_callback: [usize; 4],
        client: *mut Client,
    }
    ClientDestroy = Client_Destroy { client: *mut Client }
    ClientPlatformName = Client_PlatformName { client: *mut Client, platform_name: Slice<u8> }
    ClientPlatformVersion = Client_PlatformVersion {
        client: *mut Client,
        platform_version: Slice<u8>,
    }
    ClientProcessIndex = Client_ProcessIndex { client: *mut Client, process_index: c_int }
    ClientTopologyDescription = Client_TopologyDescription {
        client: *mut Client,
        topology: *mut Topology,
    }
    ClientDevices = Client_Devices { client: *mut Client, devices: Slice<*mut Device> }
    ClientAddressableDevices = Client_AddressableDevices {
        client: *mut Client,
        addressable_devices: Slice<*mut Device>,
    }
    ClientAddressableMemories = Client_AddressableMemories {
        client: *mut Client,
        addressable_memories: Slice<*mut Memory>,
    }
    ClientLookupDevice = Client_LookupDevice { client: *mut Client, id: c_int, device: *mut Device }
    ClientLookupAddressableDevice = Client_LookupAddressableDevice {
        client: *mut Client,
        local_hardware_id: c_int,
        addressable_device: *mut Device,
    }
    ClientUpdateGlobalProcessInfo = Client_UpdateGlobalProcessInfo { client: *mut Client }
    ClientDefaultDeviceAssignment = Client_DefaultDeviceAssignment {
        client: *mut Client,
        num_replicas: c_int,
        num_partitions: c_int,
        default_assignment_size: usize,
        default_assignment: *mut c_int,
    }
}
