//! `device_put` between the devices of different processes.

use std::ffi::c_void;

use itertools::izip;
use tpusim_pjrt_abi::{self as abi, Function, Slice, args};
use tpusim_runtime::{Code, DeviceId, Error};

use crate::boundary::{array, array_mut, entry, give, object, unlisted_calls};
use crate::buffer::give_buffer;
use crate::error::into_raw;
use crate::values::tensor_type;

/// The extension's table. JAX tries the calls by key first, and so never reaches the older two.
pub const FUNCTIONS: [Function; 4] =
    [by_descriptor, by_descriptor, entry::<args::CrossHostReceive>, entry::<args::CrossHostSend>];

extern "C" fn by_descriptor(_: *mut c_void) -> *mut abi::Error {
    into_raw(Err(Error::new(
        Code::Unimplemented,
        "tpusim matches transfers between hosts by key only",
    )))
}

unlisted_calls! {
    CrossHostSend(args) {
        let count = args.num_buffers;
        let sends = izip!(array(args.buffers, count), array(args.dst_global_device_ids, count), array(args.transfer_keys, count));
        for ((&buffer, &device, &key), event) in sends.zip(array_mut(args.send_events, count)) {
            *event = give(object(buffer)?.buffer.send(DeviceId(device as u32), key)?);
        }
    }
    CrossHostReceive(args) {
        let (count, client, device) = (args.num_shapes, object(args.client)?, object(args.device)?.id);
        let types = izip!(array(args.element_types, count), array(args.num_dims, count), array(args.shape_num_dims, count));
        let sources = izip!(array(args.src_global_device_ids, count), array(args.transfer_keys, count));
        for ((&code, &data, &length), (&source, &key), slot) in izip!(types, sources, array_mut(args.buffers, count)) {
            let ty = tensor_type(code, &Slice { data, length })?;
            *slot = give_buffer(client, client.0.client.receive(&ty, device, DeviceId(source as u32), key)?);
        }
    }
}
