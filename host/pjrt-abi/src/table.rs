//! The table of functions that a plugin exports, and the extensions chained to it.

use std::ffi::{c_int, c_void};
use std::ptr;

use crate::{Error, Header};

/// The major and minor version that these structs follow.
pub const API_VERSION: [c_int; 2] = [0, 115];

/// Every call has this form: its struct of arguments in, an error or null out.
pub type Function = unsafe extern "C" fn(*mut c_void) -> *mut Error;

#[repr(C)]
pub struct Api {
    /// `extension_start` points to the first [`Extension`].
    pub header: Header,
    pub version_header: Header,
    pub version: [c_int; 2],
    /// By [`Slot`]. Another plugin's table ends where its `struct_size` says.
    pub functions: [Function; Slot::ALL.len()],
}

/// What a plugin answers to the calls that it does not implement.
pub trait Fallback {
    fn answer(slot: Slot) -> *mut Error;
}

extern "C" fn fall_back<F: Fallback, const SLOT: usize>(_: *mut c_void) -> *mut Error {
    F::answer(Slot::ALL[SLOT])
}

macro_rules! slots {
    ($($name:ident)+) => {
        /// The calls in the table's order, under their C names less `PJRT_`.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
        pub enum Slot {
            $($name),+
        }

        impl Slot {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }

        impl Api {
            /// A table with every slot filled by `F`, since callers do not check for null.
            pub fn new<F: Fallback>() -> Self {
                Self {
                    header: Header::of_size(size_of::<Self>()),
                    version_header: Header::of_size(size_of::<(Header, [c_int; 2])>()),
                    version: API_VERSION,
                    functions: [$(fall_back::<F, { Slot::$name as usize }>),+],
                }
            }
        }
    };
}

slots! {
    Error_Destroy Error_Message Error_GetCode Plugin_Initialize Plugin_Attributes Event_Destroy
    Event_IsReady Event_Error Event_Await Event_OnReady Client_Create Client_Destroy
    Client_PlatformName Client_ProcessIndex Client_PlatformVersion Client_Devices
    Client_AddressableDevices Client_LookupDevice Client_LookupAddressableDevice
    Client_AddressableMemories Client_Compile Client_DefaultDeviceAssignment
    Client_BufferFromHostBuffer DeviceDescription_Id DeviceDescription_ProcessIndex
    DeviceDescription_Attributes DeviceDescription_Kind DeviceDescription_DebugString
    DeviceDescription_ToString Device_GetDescription Device_IsAddressable Device_LocalHardwareId
    Device_AddressableMemories Device_DefaultMemory Device_MemoryStats Memory_Id Memory_Kind
    Memory_DebugString Memory_ToString Memory_AddressableByDevices Executable_Destroy
    Executable_Name Executable_NumReplicas Executable_NumPartitions Executable_NumOutputs
    Executable_SizeOfGeneratedCodeInBytes Executable_GetCostAnalysis
    Executable_OutputMemoryKinds Executable_OptimizedProgram Executable_Serialize
    LoadedExecutable_Destroy LoadedExecutable_GetExecutable LoadedExecutable_AddressableDevices
    LoadedExecutable_Delete LoadedExecutable_IsDeleted LoadedExecutable_Execute
    Executable_DeserializeAndLoad LoadedExecutable_Fingerprint Buffer_Destroy Buffer_ElementType
    Buffer_Dimensions Buffer_UnpaddedDimensions Buffer_DynamicDimensionIndices
    Buffer_GetMemoryLayout Buffer_OnDeviceSizeInBytes Buffer_Device Buffer_Memory Buffer_Delete
    Buffer_IsDeleted Buffer_CopyToDevice Buffer_ToHostBuffer Buffer_IsOnCpu Buffer_ReadyEvent
    Buffer_UnsafePointer Buffer_IncreaseExternalReferenceCount
    Buffer_DecreaseExternalReferenceCount Buffer_OpaqueDeviceMemoryDataPointer
    CopyToDeviceStream_Destroy CopyToDeviceStream_AddChunk CopyToDeviceStream_TotalBytes
    CopyToDeviceStream_GranuleSize CopyToDeviceStream_CurrentBytes TopologyDescription_Create
    TopologyDescription_Destroy TopologyDescription_PlatformName
    TopologyDescription_PlatformVersion TopologyDescription_GetDeviceDescriptions
    TopologyDescription_Serialize TopologyDescription_Attributes Compile
    Executable_OutputElementTypes Executable_OutputDimensions Buffer_CopyToMemory
    Client_CreateViewOfDeviceBuffer Executable_Fingerprint Client_TopologyDescription
    Executable_GetCompiledMemoryStats Memory_Kind_Id ExecuteContext_Create
    ExecuteContext_Destroy Buffer_CopyRawToHost AsyncHostToDeviceTransferManager_Destroy
    AsyncHostToDeviceTransferManager_TransferData Client_CreateBuffersForAsyncHostToDevice
    AsyncHostToDeviceTransferManager_RetrieveBuffer AsyncHostToDeviceTransferManager_Device
    AsyncHostToDeviceTransferManager_BufferCount AsyncHostToDeviceTransferManager_BufferSize
    AsyncHostToDeviceTransferManager_SetBufferError AsyncHostToDeviceTransferManager_AddMetadata
    Client_DmaMap Client_DmaUnmap Client_CreateUninitializedBuffer
    Client_UpdateGlobalProcessInfo TopologyDescription_Deserialize Client_CreateAliasBuffer
    Client_FulfillAliasBuffer LoadedExecutable_GetDeviceAssignment Client_CreateErrorBuffer
    AsyncHostToDeviceTransferManager_TransferLiteral Buffer_CopyRawToHostFuture
    Device_PoisonExecution Device_CreateAsyncTrackingEvent AsyncTrackingEvent_Destroy
    Executable_GetCompileOptions Buffer_DonateWithControlDependency Event_Create Event_Set
    Device_GetAttributes Client_Load LoadedExecutable_AddressableDeviceLogicalIds Buffer_Bitcast
    Error_ForEachPayload TopologyDescription_Fingerprint Executable_ParameterMemoryKinds
    Device_ClearMemoryStats TopologyDescription_MakeCanonicalShapeForMemorySpace
    TopologyDescription_GetMemorySpaceKindIds
}

/// An extension that is a table of `N` functions.
#[repr(C)]
pub struct Extension<const N: usize> {
    pub struct_size: usize,
    pub kind: c_int,
    pub next: *mut c_void,
    pub functions: [Function; N],
}

#[derive(Clone, Copy)]
pub enum ExtensionKind {
    Profiler = 1,
    Layouts = 4,
    MemoryDescriptions = 6,
    CrossHostTransfers = 12,
    Shardings = 19,
}

impl<const N: usize> Extension<N> {
    pub fn new(kind: ExtensionKind, functions: [Function; N]) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            kind: kind as c_int,
            next: ptr::null_mut(),
            functions,
        }
    }
}
