//! Layouts: the extension that reports them as XLA's text, and the C form that callers ask in.

use itertools::Itertools;
use tpusim_pjrt_abi::{self as abi, MemoryLayout};
use tpusim_runtime::{Code, Error, Result};

use crate::boundary::{
    Handle, array, deref, destroy, give, items, object, serialized, unlisted_calls,
};
use crate::client::client;
use crate::executable::described;
use crate::values::tensor_type;

impl Handle for abi::Layout {
    type Object = String;
}

/// The order of the dimensions in a caller's layout, if there is one.
pub fn minor_to_major(layout: *const MemoryLayout, rank: usize) -> Result<Option<Vec<usize>>> {
    let Ok(layout) = deref(layout) else { return Ok(None) };
    if layout.kind != 0 {
        return Err(Error::new(Code::Unimplemented, "a layout given as strides is not supported"));
    }
    let order = items(&layout.minor_to_major).iter().map(|&dim| dim as usize).collect_vec();
    if !order.iter().copied().sorted().eq(0..rank) {
        let message = format!("{order:?} is not an order of {rank} dimensions");
        return Err(Error::new(Code::InvalidArgument, message));
    }
    Ok(Some(order))
}

pub fn layout_text(order: &[usize], layout: *const MemoryLayout) -> String {
    let mut tiles = String::new();
    if let Ok(layout) = deref(layout) {
        let sizes = items(&layout.tile_dim_sizes);
        let mut extents = array(layout.tile_dims, sizes.iter().sum()).iter();
        tiles = sizes
            .iter()
            .map(|&size| format!("({})", extents.by_ref().take(size).format(",")))
            .collect();
    }
    format!("{{{}{}{tiles}}}", order.iter().format(","), if tiles.is_empty() { "" } else { ":T" })
}

unlisted_calls! {
    LayoutDestroy(args) { destroy(args.layout) }
    LayoutSerialize(args) { args.serialized_bytes = serialized(object(args.layout)?.clone().into_bytes()) }
    BufferLayout(args) { args.layout = give(object(args.buffer)?.buffer.layout().to_string()) }
    ClientDefaultLayout(args) {
        let topology = client(args.client)?.client.topology();
        args.layout = give(topology.default_layout(&tensor_type(args.r#type, &args.dims)?).to_string())
    }
    TopologyDefaultLayout(args) {
        let topology = &object(args.topology_description)?.topology;
        args.layout = give(topology.default_layout(&tensor_type(args.r#type, &args.dims)?).to_string())
    }
    OutputLayouts(args) {
        let layouts = &described(args.executable)?.results().layout_handles;
        (args.layouts, args.num_outputs) = (layouts.as_ptr(), layouts.len())
    }
    ParameterLayouts(args) {
        let layouts = &described(args.executable)?.parameters().layout_handles;
        (args.layouts, args.num_parameters) = (layouts.as_ptr(), layouts.len())
    }
}
