//! A safe client of another plugin: just enough to list its devices and run programs on them.
//! Every call waits for its own completion.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;

use crate::loader::Padded;
use crate::{
    Buffer, Client, Device, Event, ExecuteOptions, Header, LoadedExecutable, NamedValue, Plugin,
    Program, Status, args,
};

type Result<T> = std::result::Result<T, Status>;

/// Makes a call with some fields set. Those are handles that the objects below keep alive, and
/// borrowed data that outlives the call.
macro_rules! call {
    ($plugin:expr, $args:ident { $($field:ident $(: $value:expr)?),* }) => {{
        let (plugin, arguments) = ($plugin, args::$args { $($field $(: $value)?,)* ..Default::default() });
        // SAFETY: see above.
        unsafe { plugin.call(arguments) }
    }};
}

pub struct ForeignClient {
    plugin: Plugin,
    handle: *mut Client,
    pub devices: Vec<ForeignDevice>,
}

pub struct ForeignDevice {
    handle: *mut Device,
    pub id: c_int,
    pub kind: String,
    pub coords: Vec<i64>,
}

pub struct ForeignBuffer {
    client: Arc<ForeignClient>,
    handle: *mut Buffer,
}

pub struct ForeignExecutable {
    client: Arc<ForeignClient>,
    handle: *mut LoadedExecutable,
    output_count: usize,
}

macro_rules! thread_safe {
    ($($object:ident),+) => {$(
        // SAFETY: PJRT's objects may be used from any thread.
        unsafe impl Send for $object {}
        // SAFETY: as above.
        unsafe impl Sync for $object {}
    )+};
}
thread_safe!(ForeignClient, ForeignBuffer, ForeignExecutable);

impl ForeignClient {
    pub fn create(plugin: Plugin) -> Result<Arc<Self>> {
        const ALREADY_EXISTS: c_int = 6;
        call!(plugin, PluginInitialize {})
            .map(drop)
            .or_else(|it| if it.code == ALREADY_EXISTS { Ok(()) } else { Err(it) })?;
        let mut client =
            Self { plugin, handle: call!(plugin, ClientCreate {})?.client, devices: Vec::new() };
        let listed = call!(plugin, ClientDevices { client: client.handle })?.devices;
        // SAFETY: the client owns the list.
        let handles = unsafe { listed.as_slice() };
        client.devices =
            handles.iter().map(|&device| describe(plugin, device)).collect::<Result<_>>()?;
        Ok(Arc::new(client))
    }

    /// Compiles MLIR with a serialized `CompileOptionsProto`.
    pub fn compile(self: &Arc<Self>, source: &[u8], options: &[u8]) -> Result<ForeignExecutable> {
        let program = Program {
            header: Header::of_size(size_of::<Program>()),
            code: source.into(),
            format: "mlir".into(),
        };
        let plugin = self.plugin;
        let handle = call!(
            plugin,
            ClientCompile {
                client: self.handle,
                program: &program,
                compile_options: options.into()
            }
        )?
        .executable;
        let mut loaded = ForeignExecutable { client: self.clone(), handle, output_count: 0 };
        let executable =
            call!(plugin, LoadedGetExecutable { loaded_executable: handle })?.executable;
        let outputs = call!(plugin, NumOutputs { executable });
        call!(plugin, ExecutableDestroy { executable })?;
        loaded.output_count = outputs?.num_outputs;
        Ok(loaded)
    }

    /// `bytes` are row-major elements, `element_bytes` each, of the type with this code.
    pub fn upload(
        self: &Arc<Self>,
        type_code: c_int,
        element_bytes: usize,
        dims: &[i64],
        bytes: &[u8],
        device: c_int,
    ) -> Result<ForeignBuffer> {
        assert_eq!(dims.iter().product::<i64>() as usize * element_bytes, bytes.len());
        let device = self.device(device)?;
        let made = call!(
            self.plugin,
            BufferFromHost {
                client: self.handle,
                data: bytes.as_ptr(),
                r#type: type_code,
                dims: dims.into(),
                device
            }
        )?;
        let buffer = ForeignBuffer { client: self.clone(), handle: made.buffer };
        self.wait(made.done_with_host_buffer).map(|()| buffer)
    }

    fn device(&self, id: c_int) -> Result<*mut Device> {
        let device = self.devices.iter().find(|device| device.id == id);
        device
            .map(|it| it.handle)
            .ok_or_else(|| Status::unavailable(format!("it has no device {id}")))
    }

    fn wait(&self, event: *mut Event) -> Result<()> {
        let outcome = call!(self.plugin, EventAwait { event });
        call!(self.plugin, EventDestroy { event }).and(outcome).map(drop)
    }
}

fn describe(plugin: Plugin, device: *mut Device) -> Result<ForeignDevice> {
    let device_description = call!(plugin, DeviceGetDescription { device })?.device_description;
    let kind = call!(plugin, DescriptionKind { device_description })?.device_kind;
    let listed = call!(plugin, DescriptionAttributes { device_description })?;
    let attributes = crate::Slice { data: listed.attributes, length: listed.num_attributes };
    // SAFETY: the description owns all of these, and a list's value is its pointer.
    let (kind, coords) = unsafe {
        let is_coords =
            |it: &&NamedValue| it.kind == NamedValue::INT64_LIST && it.name.as_slice() == b"coords";
        let list = |it: &NamedValue| {
            crate::Slice { data: it.value as *const i64, length: it.value_size }.as_slice()
        };
        (kind.as_slice(), attributes.as_slice().iter().find(is_coords).map(list))
    };
    Ok(ForeignDevice {
        handle: device,
        id: call!(plugin, DescriptionId { device_description })?.id,
        kind: String::from_utf8_lossy(kind).into_owned(),
        coords: coords.unwrap_or_default().to_vec(),
    })
}

impl ForeignBuffer {
    /// The elements of a buffer of this rank, row-major.
    pub fn download(&self, rank: usize) -> Result<Vec<u8>> {
        let order: Vec<i64> = (0..rank as i64).rev().collect();
        let header = Header::of_size(size_of::<crate::MemoryLayout>());
        let layout = crate::MemoryLayout {
            header,
            tiled_header: header,
            minor_to_major: order.as_slice().into(),
            ..Default::default()
        };
        let (plugin, src, host_layout) = (self.client.plugin, self.handle, &raw const layout);
        let mut bytes = vec![0; call!(plugin, BufferToHost { src, host_layout })?.dst_size];
        let copying = call!(
            plugin,
            BufferToHost { src, host_layout, dst: bytes.as_mut_ptr(), dst_size: bytes.len() }
        )?;
        self.client.wait(copying.event).map(|()| bytes)
    }

    pub fn copy_to(&self, device: c_int) -> Result<Self> {
        let dst_device = self.client.device(device)?;
        let copied =
            call!(self.client.plugin, BufferCopyToDevice { buffer: self.handle, dst_device })?;
        Ok(Self { client: self.client.clone(), handle: copied.dst_buffer })
    }
}

impl ForeignExecutable {
    /// Arguments and results are by device. The parameters in `kept` are not donated.
    pub fn run(
        &self,
        arguments: &[Vec<&ForeignBuffer>],
        kept: &[i64],
    ) -> Result<Vec<Vec<ForeignBuffer>>> {
        let num_args = arguments.first().map_or(0, Vec::len);
        assert!(arguments.iter().all(|list| list.len() == num_args));
        let handles: Vec<Vec<_>> =
            arguments.iter().map(|list| list.iter().map(|it| it.handle).collect()).collect();
        let argument_lists: Vec<_> = handles.iter().map(|list| list.as_ptr()).collect();
        let mut outputs = vec![vec![std::ptr::null_mut(); self.output_count]; arguments.len()];
        let output_lists: Vec<_> = outputs.iter_mut().map(|list| list.as_mut_ptr()).collect();
        let mut events = vec![std::ptr::null_mut(); arguments.len()];
        let header = Padded::<ExecuteOptions>::HEADER;
        let options = Padded::new(ExecuteOptions {
            header,
            non_donatable_input_indices: kept.into(),
            ..Default::default()
        });
        call!(
            self.client.plugin,
            Execute {
                executable: self.handle,
                options: (&raw const options).cast(),
                argument_lists: argument_lists.as_ptr(),
                num_devices: arguments.len(),
                num_args,
                output_lists: output_lists.as_ptr(),
                device_complete_events: events.as_mut_ptr()
            }
        )?;
        let buffer = |handle| ForeignBuffer { client: self.client.clone(), handle };
        let outputs =
            outputs.into_iter().map(|list| list.into_iter().map(buffer).collect()).collect();
        let outcomes: Vec<_> = events.into_iter().map(|event| self.client.wait(event)).collect();
        outcomes.into_iter().collect::<Result<()>>().map(|()| outputs)
    }
}

// Nothing can be done about an error in destroying an object.

impl Drop for ForeignClient {
    fn drop(&mut self) {
        drop(call!(self.plugin, ClientDestroy { client: self.handle }));
    }
}

impl Drop for ForeignBuffer {
    fn drop(&mut self) {
        drop(call!(self.client.plugin, BufferDestroy { buffer: self.handle }));
    }
}

impl Drop for ForeignExecutable {
    fn drop(&mut self) {
        drop(call!(self.client.plugin, LoadedDestroy { executable: self.handle }));
    }
}
