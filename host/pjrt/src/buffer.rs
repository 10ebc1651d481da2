//! Buffers: to and from the host, between devices, and what they are.

use tpusim_pjrt_abi::{self as abi, MemoryLayout, Slice, args};
use tpusim_runtime::{
    Buffer, Code, Error, Event, HostArray, MemoryKind, Place, Result, TensorType, xla,
};

use crate::boundary::{
    Handle, Shared, array, array_mut, calls, destroy, give, items, lend, object,
};
use crate::client::SharedClient;
use crate::device::DeviceObject;
use crate::layout::{layout_text, minor_to_major};
use crate::values::tensor_type;

pub struct BufferObject {
    pub buffer: Buffer,
    client: SharedClient,
}

impl Handle for abi::Buffer {
    type Object = BufferObject;
}

pub fn give_buffer(client: &SharedClient, buffer: Buffer) -> *mut abi::Buffer {
    give(BufferObject { buffer, client: client.clone() })
}

impl BufferObject {
    fn device(&self) -> Result<&DeviceObject> {
        self.client.0.device(self.buffer.place().device)
    }

    fn copy_to(&self, place: Place) -> Result<*mut abi::Buffer> {
        Ok(give_buffer(&self.client, self.buffer.copy_to(place)?))
    }

    /// Extents are far below 2^63, so the two integer types agree on them.
    fn dims(&self) -> Slice<i64> {
        const { assert!(size_of::<usize>() == size_of::<i64>()) };
        let dims = &self.buffer.ty().dims;
        Slice { data: dims.as_ptr().cast(), length: dims.len() }
    }
}

/// Callers give a memory or, failing that, a device.
fn place(memory: *mut abi::Memory, device: *mut abi::Device) -> Result<Place> {
    match object(memory) {
        Ok(memory) => Ok(memory.place),
        Err(_) => Ok(Place { device: object(device)?.id, memory: MemoryKind::Device }),
    }
}

/// The caller's array, whose first element need not be its lowest in memory.
fn host_array<'a>(ty: TensorType, first: *const u8, byte_strides: &[i64]) -> HostArray<'a> {
    if byte_strides.is_empty() || ty.element_count() == 0 {
        let bytes = array(first, ty.host_bytes());
        return HostArray::row_major(ty, bytes);
    }
    let strides: Vec<isize> = byte_strides.iter().map(|&stride| stride as isize).collect();
    let spans =
        || ty.dims.iter().zip(&strides).map(|(&extent, stride)| (extent as isize - 1) * stride);
    let offset = spans().filter(|&span| span < 0).sum::<isize>().unsigned_abs();
    let length = spans().map(isize::unsigned_abs).sum::<usize>() + ty.dtype.host_bytes();
    HostArray { bytes: array(first.wrapping_sub(offset), length), offset, strides, ty }
}

fn to_host(args: &mut args::BufferToHost) -> Result<()> {
    let buffer = &object(args.src)?.buffer;
    let size = buffer.ty().host_bytes();
    if args.dst.is_null() {
        args.dst_size = size;
        return Ok(());
    }
    if args.dst_size < size {
        let message = format!("{} bytes cannot hold a {}", args.dst_size, buffer.ty());
        return Err(Error::new(Code::InvalidArgument, message));
    }
    let order = minor_to_major(args.host_layout, buffer.ty().rank())?;
    let (destination, copied) = (Shared(args.dst), Event::pending());
    args.event = give(copied.clone());
    buffer.read(move |shard| {
        let destination = array_mut(destination.into_inner(), size);
        copied.complete(Error::catch(|| {
            tpusim_runtime::copy_to_host(&shard?, order.as_deref(), destination)
        }));
    });
    Ok(())
}

fn device_layout(layout: *const MemoryLayout, ty: &TensorType) -> Result<Option<String>> {
    Ok(minor_to_major(layout, ty.rank())?.map(|order| layout_text(&order, layout)))
}

calls! {
    BufferFromHost(args) {
        let (client, ty) = (object(args.client)?, tensor_type(args.r#type, &args.dims)?);
        let layout = device_layout(args.device_layout, &ty)?;
        let array = host_array(ty, args.data, items(&args.byte_strides));
        let buffer = client.0.client.upload(&array, place(args.memory, args.device)?, layout.as_deref())?;
        (args.buffer, args.done_with_host_buffer) = (give_buffer(client, buffer), give(Event::done()))
    }
    BufferUninitialized(args) {
        let (client, ty) = (object(args.client)?, tensor_type(args.shape_element_type, &args.shape_dims)?);
        let layout = device_layout(args.shape_layout, &ty)?;
        let zeros = HostArray { bytes: &[0; 16], offset: 0, strides: vec![0; ty.rank()], ty };
        let buffer = client.0.client.upload(&zeros, place(args.memory, args.device)?, layout.as_deref())?;
        args.buffer = give_buffer(client, buffer)
    }
    BufferToHost(args) { to_host(args)? }
    BufferCopyToMemory(args) { args.dst_buffer = object(args.buffer)?.copy_to(object(args.dst_memory)?.place)? }
    BufferCopyToDevice(args) {
        args.dst_buffer = object(args.buffer)?.copy_to(place(std::ptr::null_mut(), args.dst_device)?)?
    }

    BufferDestroy(args) { destroy(args.buffer) }
    BufferDelete(args) { object(args.buffer)?.buffer.delete() }
    BufferIsDeleted(args) { args.is_deleted = object(args.buffer)?.buffer.is_deleted() }
    BufferReadyEvent(args) { args.event = give(object(args.buffer)?.buffer.ready()) }

    BufferElementType(args) { args.r#type = xla::type_code(object(args.buffer)?.buffer.ty().dtype) }
    BufferDimensions(args) { args.dims = object(args.buffer)?.dims() }
    BufferUnpaddedDimensions(args) { args.unpadded_dims = object(args.buffer)?.dims() }
    BufferDynamicDimensionIndices(args) { args.dynamic_dim_indices = Slice::default() }
    BufferOnDeviceSize(args) { args.on_device_size_in_bytes = object(args.buffer)?.buffer.size().0 as usize }
    BufferIsOnCpu(args) { args.is_on_cpu = false }
    BufferDevice(args) { args.device = lend(object(args.buffer)?.device()?) }
    BufferMemory(args) {
        let buffer = object(args.buffer)?;
        args.memory = buffer.device()?.memory(buffer.buffer.place().memory)
    }
    BufferUnsafePointer(args) { args.buffer_pointer = object(args.buffer)?.buffer.address()? as usize }
}
