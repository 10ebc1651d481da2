//! The PJRT plugin that shows JAX an emulated TPU slice: the C API as a thin layer over
//! `tpusim-runtime`, and one JSON call through which Python reaches the live machine.

// This whole crate is the C boundary.
#![allow(unsafe_code)]

mod boundary;
mod buffer;
mod callbacks;
mod client;
mod control;
mod device;
mod error;
mod event;
mod executable;
mod execute;
mod layout;
mod load;
mod passthrough;
mod profiler;
mod topology;
mod transfers;
mod values;

use std::ffi::c_void;
use std::sync::LazyLock;

use tpusim_pjrt_abi::{Api, Extension, ExtensionKind, args};
use tpusim_runtime::{ClientOptions, Error};

use boundary::{Shared, entry};

/// The one symbol that a PJRT client looks for.
#[unsafe(no_mangle)]
pub extern "C" fn GetPjrtApi() -> *const Api {
    static API: LazyLock<Shared<*const Api>> = LazyLock::new(|| {
        control::finish_at_exit();
        // Bad settings are reported when a client is created, where JAX shows the error.
        let options = Error::catch(ClientOptions::from_environment).ok();
        match options.and_then(|options| Some((options.libtpu.clone()?, options))) {
            None => Shared(Box::leak(Box::new(emulated_api()))),
            Some((library, options)) => Shared(
                Error::catch(|| passthrough::api(&library, options)).unwrap_or_else(|error| {
                    control::refuse_clients(error);
                    Box::leak(Box::new(emulated_api()))
                }),
            ),
        }
    });
    API.0
}

fn emulated_api() -> Api {
    let mut api = Api::new::<error::Unimplemented>();
    error::register(&mut api);
    event::register(&mut api);
    client::register(&mut api);
    device::register(&mut api);
    topology::register(&mut api);
    buffer::register(&mut api);
    callbacks::register(&mut api);
    executable::register(&mut api);
    load::register(&mut api);
    execute::register(&mut api);

    let layouts = [
        entry::<args::LayoutDestroy>,
        entry::<args::LayoutSerialize>,
        entry::<args::ClientDefaultLayout>,
        entry::<args::BufferLayout>,
        entry::<args::TopologyDefaultLayout>,
        entry::<args::OutputLayouts>,
        entry::<args::ParameterLayouts>,
    ];
    extend(&mut api, Extension::new(ExtensionKind::Layouts, layouts));
    let memories = [entry::<args::MemoryDescriptions>, entry::<args::MemoryDescriptionKind>];
    extend(&mut api, Extension::new(ExtensionKind::MemoryDescriptions, memories));
    let shardings = [entry::<args::ParameterShardings>, entry::<args::OutputShardings>];
    extend(&mut api, Extension::new(ExtensionKind::Shardings, shardings));
    extend(&mut api, Extension::new(ExtensionKind::CrossHostTransfers, transfers::FUNCTIONS));
    profiler::extend(&mut api);
    api
}

/// Chains an extension to the table, for the life of the process.
fn extend<const N: usize>(api: &mut Api, mut extension: Extension<N>) {
    extension.next = api.header.extension_start;
    api.header.extension_start = Box::into_raw(Box::new(extension)).cast::<c_void>();
}
