//! The text in which newer XLA states groups and shardings over a mesh with named axes.

use std::sync::Arc;

use itertools::Itertools;
use tpusim_ir::{AxisRef, DeviceOrder, DimensionSharding, Dims, Mesh, MeshAxis, Sharding};

use crate::groups::{are_apart, groups_along, sub_axis};
use crate::hlo::fields::{inside, items};

/// One array's sharding over a named mesh.
pub(super) struct Named {
    /// Without dimensions, if none is cut or open.
    sharding: Arc<Sharding>,
    /// The axes of the `shard_map` whose tile the array is.
    pub manual_axes: Dims,
}

impl Named {
    /// `{mesh['x'=2,'y'=4], [{'x', ?}, {}], manual={'y'}}` or `{single_device[device_id=0]}`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = items(inside(text), b',').peekable();
        let first = parts.next()?;
        let order = parts.next_if(|part| part.starts_with("device_ids="));
        let mesh = match first.strip_prefix("single_device[device_id=") {
            Some(id) => {
                Mesh { axes: Vec::new(), partitions: vec![id.strip_suffix(']')?.parse().ok()?] }
            }
            None => mesh(first, order.and_then(|order| order.strip_prefix("device_ids=")))?,
        };
        let (mut sharding, mut manual) = (Sharding::new(Arc::new(mesh), Vec::new()), Vec::new());
        for part in parts {
            let mesh = &*sharding.mesh;
            let every_axis = || (0..mesh.axes.len()).map(|index| mesh.axis(index)).collect();
            match part.split_once('=').unwrap_or((part, "")) {
                _ if part.starts_with('[') => {
                    let dims = items(inside(part), b',').map(|dim| dimension(mesh, dim));
                    sharding.dims = dims.collect::<Option<_>>()?;
                }
                ("replicated", "") | ("metadata", _) => {}
                ("manual", "") => manual = every_axis(),
                ("unreduced", "") => sharding.unreduced = every_axis(),
                ("replicated", list) => sharding.replicated = axes(mesh, list)?,
                ("manual", list) => manual = axes(mesh, list)?,
                ("unreduced", list) => sharding.unreduced = axes(mesh, list)?,
                _ => return None,
            }
        }
        let manual_axes = manual.iter().map(|axis| axis.axis as usize).collect();
        are_apart(&sharding.axes().collect_vec())
            .then(|| Self { sharding: Arc::new(sharding), manual_axes })
    }

    pub fn mesh(&self) -> &Arc<Mesh> {
        &self.sharding.mesh
    }

    pub fn of_rank(&self, rank: usize) -> Arc<Sharding> {
        if rank == 0 || !self.sharding.dims.is_empty() {
            return self.sharding.clone();
        }
        let dims = vec![DimensionSharding::default(); rank];
        Arc::new(Sharding { dims, ..Sharding::clone(&self.sharding) })
    }
}

/// `mesh['x'=2,'y'=2] ([2,2]T(1,0)) {'y'}`
pub(super) fn groups(text: &str) -> Option<Vec<Vec<u32>>> {
    let (mesh, along) = match items(text, b' ').collect_vec()[..] {
        [sizes, along] => (mesh(sizes, None)?, along),
        [sizes, order, along] => (mesh(sizes, Some(order))?, along),
        _ => return None,
    };
    groups_along(&mesh, &axes(&mesh, along)?)
}

/// `mesh['x'=2,'y'=2]`, with its devices as `([2,2]T(1,0))` or `(0,2,1,3)` if they are out of order.
fn mesh(text: &str, order: Option<&str>) -> Option<Mesh> {
    let axis = |text: &str| {
        let (name, size) = text.rsplit_once('=')?;
        Some(MeshAxis { name: name.trim_matches('\'').to_owned(), size: size.parse().ok()? })
    };
    let axes = items(inside(text.strip_prefix("mesh")?), b',').map(axis);
    let axes: Vec<_> = axes.collect::<Option<_>>()?;
    let sizes = axes.iter().map(|axis| axis.size).join(",");
    let shaped = match order.map(inside) {
        Some(iota) if iota.starts_with('[') => format!("[{sizes}]<={iota}"),
        Some(list) => format!("[{sizes}]{list}"),
        None => format!("[{sizes}]<=[{sizes}]"),
    };
    let devices = DeviceOrder::parse_shaped(&shaped)?.1;
    let partitions = order.map_or_else(Vec::new, |_| devices.to_vec());
    let is_permutation = partitions.iter().copied().sorted().eq(0..partitions.len() as u32);
    is_permutation.then_some(Mesh { axes, partitions })
}

/// `{'x', 'y':(1)2}`
fn axes(mesh: &Mesh, text: &str) -> Option<Vec<AxisRef>> {
    items(inside(text), b',').map(|text| axis(mesh, text)).collect()
}

/// The same, with `?` last if it is open.
fn dimension(mesh: &Mesh, text: &str) -> Option<DimensionSharding> {
    let names = || items(inside(text), b',');
    let axes = names().filter(|&name| name != "?").map(|name| axis(mesh, name));
    let open = names().any(|name| name == "?");
    Some(DimensionSharding { axes: axes.collect::<Option<_>>()?, open, priority: None })
}

fn axis(mesh: &Mesh, text: &str) -> Option<AxisRef> {
    let whole = |name: &str| mesh.axis_named(name.trim_matches('\''));
    let Some((name, part)) = text.split_once(":(") else { return whole(text) };
    let (pre_size, size) = part.split_once(')')?;
    sub_axis(whole(name)?, pre_size.parse().ok()?, size.parse().ok()?)
}
