//! Topologies and the descriptions of their devices, which exist without a client too.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use tpusim_pjrt_abi as abi;
use tpusim_runtime::{ClientOptions, Code, Device, Error, MemoryKind, PLATFORM, Result, Topology};

use crate::boundary::{
    Handle, calls, destroy, give, items, lend, object, serialized, text, unlisted_calls,
};
use crate::values::{NamedValues, Value, read_options};

pub struct TopologyObject {
    pub topology: Arc<Topology>,
    pub descriptions: Box<[Description]>,
    handles: Vec<*mut abi::DeviceDescription>,
    attributes: NamedValues,
}

pub struct Description {
    pub device: Device,
    kind: String,
    cores: u32,
    repr: OnceLock<String>,
    debug_string: OnceLock<String>,
    attributes: OnceLock<NamedValues>,
}

impl Handle for abi::Topology {
    type Object = TopologyObject;
}

impl Handle for abi::DeviceDescription {
    type Object = Description;
}

impl Handle for abi::MemoryDescription {
    type Object = MemoryKind;
}

/// Each device's memories, the default first.
pub static MEMORY_KINDS: [MemoryKind; 3] =
    [MemoryKind::Device, MemoryKind::PinnedHost, MemoryKind::UnpinnedHost];

/// JAX's compilation cache is keyed by this, so it changes with each release.
pub const PLATFORM_VERSION: &str = concat!("tpusim ", env!("CARGO_PKG_VERSION"));

impl TopologyObject {
    pub fn new(topology: Arc<Topology>) -> Self {
        let chip = topology.hardware().chip();
        let describe = |&device: &Device| Description {
            device,
            kind: chip.device_kind.to_string(),
            cores: chip.cores_per_device(),
            repr: OnceLock::new(),
            debug_string: OnceLock::new(),
            attributes: OnceLock::new(),
        };
        let descriptions: Box<[_]> = topology.devices().iter().map(describe).collect();
        Self {
            handles: descriptions.iter().map(lend).collect(),
            attributes: NamedValues::new([(
                "topology_name",
                Value::String(topology.hardware().slice_name()),
            )]),
            descriptions,
            topology,
        }
    }
}

impl Description {
    pub fn attributes(&self) -> &NamedValues {
        self.attributes.get_or_init(|| {
            let always = [
                ("coords", Value::Integers(self.device.coords.map(i64::from).to_vec())),
                ("core_on_chip", Value::Integer(self.device.core_on_chip.into())),
                ("num_cores", Value::Integer(self.cores.into())),
            ];
            let slice =
                self.device.slice_index.map(|index| ("slice_index", Value::Integer(index.into())));
            NamedValues::new(always.into_iter().chain(slice))
        })
    }
}

/// Takes the keyword arguments of JAX's `get_topology_desc` that change what is described.
/// Without a name, it is the slice that a client would have.
fn create(name: &str, options: &[(String, Value)]) -> Result<Topology> {
    if name.is_empty() {
        return Topology::of(&ClientOptions::from_environment()?);
    }
    let mut slices = 1;
    for (key, value) in options {
        match (key.as_str(), value) {
            ("num_slices", &Value::Integer(count)) => slices = count.max(0) as u64,
            ("chip_config_name", Value::String(name))
                if !matches!(&**name, "" | "default" | "megacore") =>
            {
                let message = format!("the chip configuration {name:?} is not supported");
                return Err(Error::new(Code::Unimplemented, message));
            }
            _ => {}
        }
    }
    Topology::named(name, slices)
}

calls! {
    TopologyCreate(args) {
        let topology = create(&text(&args.topology_name), &read_options(&args.create_options))?;
        args.topology = give(TopologyObject::new(Arc::new(topology)))
    }
    TopologyDeserialize(args) {
        let topology = Topology::deserialize(items(&args.serialized_topology))?;
        args.topology = give(TopologyObject::new(Arc::new(topology)))
    }
    TopologySerialize(args) { args.serialized_bytes = serialized(object(args.topology)?.topology.serialize()) }
    TopologyDestroy(args) { destroy(args.topology) }
    TopologyPlatformName(args) { args.platform_name = PLATFORM.into() }
    TopologyPlatformVersion(args) { args.platform_version = PLATFORM_VERSION.into() }
    TopologyGetDeviceDescriptions(args) { args.descriptions = object(args.topology)?.handles.as_slice().into() }
    TopologyAttributes(args) { args.attributes = object(args.topology)?.attributes.as_slice() }
    TopologyFingerprint(args) { args.fingerprint = object(args.topology)?.topology.fingerprint() }

    DescriptionId(args) { args.id = object(args.device_description)?.device.id.0 as c_int }
    DescriptionProcessIndex(args) {
        args.process_index = object(args.device_description)?.device.process as c_int
    }
    DescriptionKind(args) { args.device_kind = object(args.device_description)?.kind.as_str().into() }
    DescriptionToString(args) {
        let Description { repr, device, .. } = object(args.device_description)?;
        args.to_string = repr.get_or_init(|| device.python_repr()).as_str().into()
    }
    DescriptionDebugString(args) {
        let Description { debug_string, device, .. } = object(args.device_description)?;
        args.debug_string = debug_string.get_or_init(|| device.python_str()).as_str().into()
    }
    DescriptionAttributes(args) {
        let attributes = object(args.device_description)?.attributes().as_slice();
        (args.attributes, args.num_attributes) = (attributes.data, attributes.length)
    }
}

unlisted_calls! {
    MemoryDescriptions(args) {
        static HANDLES: [&MemoryKind; 3] = [&MEMORY_KINDS[0], &MEMORY_KINDS[1], &MEMORY_KINDS[2]];
        args.memory_descriptions = abi::Slice { data: HANDLES.as_ptr().cast(), length: HANDLES.len() };
        args.default_memory_index = 0
    }
    MemoryDescriptionKind(args) {
        let kind = *object(args.memory_description)?;
        (args.kind, args.kind_id) = (<&str>::from(kind).into(), kind as c_int)
    }
}
