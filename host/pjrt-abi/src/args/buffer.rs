//! Buffers, and the streams that host callbacks answer through.

use std::ffi::c_int;

use crate::{
    Buffer, Chunk, Client, CopyToDeviceStream, Device, Event, Memory, MemoryLayout, Slice,
};

structs! {
    BufferFromHost = Client_BufferFromHostBuffer {
        client: *mut Client,
        data: *const u8,
        r#type: c_int,
        dims: Slice<i64>,
        byte_strides: Slice<i64>,
        host_buffer_semantics: c_int,
        device: *mut Device,
        memory: *mut Memory,
        device_layout: *const MemoryLayout,
        done_with_host_buffer: *mut Event,
        buffer: *mut Buffer,
    }
    BufferUninitialized = Client_CreateUninitializedBuffer {
        client: *mut Client,
        shape_dims: Slice<i64>,
        shape_element_type: c_int,
        shape_layout: *const MemoryLayout,
        device: *mut Device,
        memory: *mut Memory,
        buffer: *mut Buffer,
    }

    BufferDestroy = Buffer_Destroy { buffer: *mut Buffer }
    BufferElementType = Buffer_ElementType { buffer: *mut Buffer, r#type: c_int }
    BufferDimensions = Buffer_Dimensions { buffer: *mut Buffer, dims: Slice<i64> }
    BufferUnpaddedDimensions = Buffer_UnpaddedDimensions {
        buffer: *mut Buffer,
        unpadded_dims: Slice<i64>,
    }
    BufferDynamicDimensionIndices = Buffer_DynamicDimensionIndices {
        buffer: *mut Buffer,
        dynamic_dim_indices: Slice<usize>,
    }
    BufferToHost = Buffer_ToHostBuffer {
        src: *mut Buffer,
        host_layout: *const MemoryLayout,
        dst: *mut u8,
        dst_size: usize,
        event: *mut Event,
    }
    BufferOnDeviceSize = Buffer_OnDeviceSizeInBytes {
        buffer: *mut Buffer,
        on_device_size_in_bytes: usize,
    }
    BufferDelete = Buffer_Delete { buffer: *mut Buffer }
    BufferIsDeleted = Buffer_IsDeleted { buffer: *mut Buffer, is_deleted: bool }
    BufferCopyToDevice = Buffer_CopyToDevice {
        buffer: *mut Buffer,
        dst_device: *mut Device,
        dst_buffer: *mut Buffer,
    }
    BufferCopyToMemory = Buffer_CopyToMemory {
        buffer: *mut Buffer,
        dst_memory: *mut Memory,
        dst_buffer: *mut Buffer,
    }
    BufferIsOnCpu = Buffer_IsOnCpu { buffer: *mut Buffer, is_on_cpu: bool }
    BufferDevice = Buffer_Device { buffer: *mut Buffer, device: *mut Device }
    BufferMemory = Buffer_Memory { buffer: *mut Buffer, memory: *mut Memory }
    BufferReadyEvent = Buffer_ReadyEvent { buffer: *mut Buffer, event: *mut Event }
    BufferUnsafePointer = Buffer_UnsafePointer { buffer: *mut Buffer, buffer_pointer: usize }

    StreamDestroy = CopyToDeviceStream_Destroy { stream: *mut CopyToDeviceStream }
    StreamAddChunk = CopyToDeviceStream_AddChunk {
        stream: *mut CopyToDeviceStream,
        chunk: *const Chunk,
        transfer_complete: *mut Event,
    }
    StreamTotalBytes = CopyToDeviceStream_TotalBytes {
        stream: *mut CopyToDeviceStream,
        total_bytes: i64,
    }
    StreamGranuleSize = CopyToDeviceStream_GranuleSize {
        stream: *mut CopyToDeviceStream,
        granule_size_in_bytes: i64,
    }
    StreamCurrentBytes = CopyToDeviceStream_CurrentBytes {
        stream: *mut CopyToDeviceStream,
        current_bytes: i64,
    }
}
