//! The calls of the extension for transfers between processes that are matched by a key.

use std::ffi::{c_int, c_void};

use crate::{Buffer, Client, Device, Event};

structs! {
    CrossHostReceive = Transfers_PJRT_Client_CrossHostReceiveBuffers {
        client: *mut Client,
        num_shapes: usize,
        shape_num_dims: *const usize,
        num_dims: *const *const i64,
        element_types: *const c_int,
        layouts: *const c_void,
        device: *mut Device,
        src_global_device_ids: *const i32,
        transfer_keys: *const i64,
        buffers: *mut *mut Buffer,
    }
    CrossHostSend = Transfers_PJRT_Client_CrossHostSendBuffers {
        client: *mut Client,
        num_buffers: usize,
        buffers: *const *mut Buffer,
        dst_global_device_ids: *const i32,
        transfer_keys: *const i64,
        send_events: *mut *mut Event,
    }
}
