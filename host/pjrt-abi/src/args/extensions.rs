//! The calls of the layouts, memory descriptions and shardings extensions, each in its table's order.

use std::ffi::c_int;

use crate::{
    Buffer, Client, DeviceDescription, Executable, Layout, MemoryDescription, Serialized, Slice,
    Strings, Topology,
};

structs! {
    LayoutDestroy = Layouts_MemoryLayout_Destroy { layout: *mut Layout }
    LayoutSerialize = Layouts_MemoryLayout_Serialize { layout: *mut Layout, serialized_bytes: Serialized }
    ClientDefaultLayout = Layouts_PJRT_Client_GetDefaultLayout {
        client: *mut Client,
        r#type: c_int,
        dims: Slice<i64>,
        layout: *mut Layout,
    }
    BufferLayout = Layouts_PJRT_Buffer_MemoryLayout { buffer: *mut Buffer, layout: *mut Layout }
    TopologyDefaultLayout = Layouts_PJRT_Topology_GetDefaultLayout {
        topology_description: *mut Topology,
        r#type: c_int,
        dims: Slice<i64>,
        layout: *mut Layout,
    }
    OutputLayouts = Layouts_PJRT_Executable_GetOutputLayouts {
        executable: *mut Executable,
        num_outputs: usize,
        layouts: *const *mut Layout,
    }
    ParameterLayouts = Layouts_PJRT_Executable_GetParameterLayouts {
        executable: *mut Executable,
        num_parameters: usize,
        layouts: *const *mut Layout,
    }

    MemoryDescriptions = DeviceDescription_MemoryDescriptions {
        device_description: *mut DeviceDescription,
        memory_descriptions: Slice<*mut MemoryDescription>,
        default_memory_index: usize,
    }
    MemoryDescriptionKind = MemoryDescription_Kind {
        memory_description: *mut MemoryDescription,
        kind: Slice<u8>,
        kind_id: c_int,
    }

    ParameterShardings = Shardings_PJRT_Executable_ParameterShardings {
        executable: *mut Executable,
        num_parameters: Strings,
    }
    OutputShardings = Shardings_PJRT_Executable_OutputShardings {
        executable: *mut Executable,
        num_outputs: Strings,
    }
}
