//! Host callbacks: a program's `send` and `recv`, passed to the functions that JAX supplies.

use std::ffi::{c_int, c_void};

use crossbeam::channel::{Sender, bounded};
use parking_lot::Mutex;
use tpusim_pjrt_abi::{
    self as abi, CallbackError, CallbackInfo, Chunk, ExecuteOptions, RecvCallback, SendCallback,
    Slice,
};
use tpusim_runtime::{Code, Error, Event, Host, Result, Shard, TensorType};

use crate::boundary::{
    Handle, Shared, array, calls, deref, destroy, free_serialized, give, items, object, serialized,
};
use crate::error::{from_code, from_raw, into_raw};

/// For each of this process's devices in a launch, its position and its callbacks.
pub struct Callbacks(Shared<Vec<DeviceCallbacks>>);

struct DeviceCallbacks {
    position: usize,
    sends: Vec<CallbackInfo<SendCallback>>,
    recvs: Vec<CallbackInfo<RecvCallback>>,
}

impl Callbacks {
    /// `None` if the launch has no callbacks.
    pub fn new(options: &ExecuteOptions, positions: &[usize]) -> Option<Self> {
        fn of_device<T: Copy>(lists: *const *const T, device: usize, count: usize) -> Vec<T> {
            let list = array(lists, if count == 0 { 0 } else { device + 1 }).last();
            list.map_or(Vec::new(), |&list| array(list, count).to_vec())
        }
        let read = |(device, &position)| DeviceCallbacks {
            position,
            sends: of_device(options.send_callbacks, device, options.num_send_ops),
            recvs: of_device(options.recv_callbacks, device, options.num_recv_ops),
        };
        let has_any = options.num_send_ops + options.num_recv_ops > 0;
        has_any.then(|| Self(Shared(positions.iter().enumerate().map(read).collect())))
    }

    fn find<C: Copy>(
        &self,
        channel: i64,
        position: usize,
        list: impl Fn(&DeviceCallbacks) -> &[CallbackInfo<C>],
    ) -> Result<CallbackInfo<C>> {
        let device = self.0.0.iter().find(|device| device.position == position);
        let info =
            device.and_then(|device| list(device).iter().find(|it| it.channel_id == channel));
        let missing = || format!("no host callback was given for channel {channel}");
        info.copied().ok_or_else(|| Error::new(Code::InvalidArgument, missing()))
    }

    fn send_chunk(&self, channel: i64, position: usize, data: &Shard) -> Result<()> {
        extern "C" fn make_error(code: c_int, data: *const u8, length: usize) -> *mut abi::Error {
            into_raw(from_code(code, &Slice { data, length }))
        }
        unsafe extern "C" fn free(_data: *mut c_void, owner: *mut c_void) {
            // SAFETY: the receiver passes back the owner made below, once.
            unsafe { free_serialized(owner) }
        }
        let info = self.find(channel, position, |device| &device.sends)?;
        let owned = serialized(data.to_bytes()?);
        let size = owned.bytes.length;
        let mut chunk = Chunk { data: owned.bytes, deleter: Some(free), deleter_arg: owned.owner };
        let mut make_error: CallbackError = make_error;
        // SAFETY: the callback and its argument live until the launch's events complete.
        from_raw(unsafe { (info.callback)(&mut chunk, &mut make_error, size, true, info.user_arg) })
    }

    fn receive(&self, channel: i64, position: usize, ty: &TensorType) -> Result<Shard> {
        let info = self.find(channel, position, |device| &device.recvs)?;
        let (finished, arrival) = bounded(1);
        let stream = Stream { total: ty.host_bytes(), bytes: Mutex::default(), finished };
        // SAFETY: as for sending; the callback takes the stream and destroys it.
        unsafe { (info.callback)(give(stream), info.user_arg) };
        let bytes = arrival.recv().unwrap_or_default();
        Ok(Shard::from_bytes(ty, &bytes)?)
    }
}

impl Host for Callbacks {
    fn send(&mut self, channel: i64, position: usize, data: Shard) -> Result<(), String> {
        self.send_chunk(channel, position, &data).map_err(|error| error.message)
    }

    fn recv(&mut self, channel: i64, position: usize, ty: &TensorType) -> Result<Shard, String> {
        self.receive(channel, position, ty).map_err(|error| error.message)
    }
}

pub struct Stream {
    total: usize,
    bytes: Mutex<Vec<u8>>,
    finished: Sender<Vec<u8>>,
}

impl Handle for abi::CopyToDeviceStream {
    type Object = Stream;
}

calls! {
    StreamDestroy(args) { destroy(args.stream) }
    StreamTotalBytes(args) { args.total_bytes = object(args.stream)?.total as i64 }
    StreamGranuleSize(args) { args.granule_size_in_bytes = 1 }
    StreamCurrentBytes(args) { args.current_bytes = object(args.stream)?.bytes.lock().len() as i64 }
    StreamAddChunk(args) {
        let (stream, chunk) = (object(args.stream)?, deref(args.chunk)?);
        let mut bytes = stream.bytes.lock();
        bytes.extend_from_slice(items(&chunk.data));
        if let Some(deleter) = chunk.deleter {
            // SAFETY: the chunk is ours to free, and has been copied.
            unsafe { deleter(chunk.data.data.cast_mut().cast(), chunk.deleter_arg) };
        }
        if bytes.len() >= stream.total {
            // The launch may have been interrupted, and then nobody waits for this.
            let _ = stream.finished.try_send(bytes.clone());
        }
        args.transfer_complete = give(Event::done())
    }
}
