//! What JAX says of a program's parameters and results: sharding, memory, layout and donation.

use itertools::izip;
use tpusim_ir::{Module, Port};

use super::shardy::{GSPMD, Meshes};
use crate::error::{Result, unsupported};
use crate::mlir::{Attr, Document, Operation};

pub(super) fn describe(
    module: &mut Module,
    main: &Operation,
    document: &Document,
    meshes: &Meshes,
) -> Result<()> {
    let attrs = |name: &str| main.get(name).map_or(Ok(&[][..]), Attr::list);
    let region = &module.regions[module.main];
    let parameters = izip!(&mut module.parameters, &region.parameters, attrs("arg_attrs")?);
    let results = izip!(&mut module.results, &region.results, attrs("res_attrs")?);
    for (port, &value, attrs) in parameters.chain(results) {
        if module.partition_count > 1 && attrs.get("mhlo.sharding").is_some() {
            return unsupported(GSPMD);
        }
        *port = read_port(attrs, module.values[value].rank(), meshes)?;
    }
    for (port, &(_, location)) in izip!(&mut module.parameters, &super::body_of(main)?.arguments) {
        port.name = document.locations[location as usize].location.name.to_string();
    }
    Ok(())
}

fn read_port(attrs: &Attr, rank: usize, meshes: &Meshes) -> Result<Port> {
    let text = |name: &str| attrs.get(name).map(Attr::text).transpose();
    let memory = text("mhlo.memory_kind")?.unwrap_or("device");
    let aliased_result = attrs.get("tf.aliasing_output").map(Attr::natural).transpose()?;
    let is_donor = attrs.get("jax.buffer_donor").map_or(Ok(false), Attr::boolean)?;
    Ok(Port {
        name: text("jax.result_info")?.unwrap_or_default().to_owned(),
        sharding: attrs.get("sdy.sharding").map(|it| meshes.sharding(it, rank)).transpose()?,
        memory: memory.parse().or_else(|_| unsupported(format!("the memory kind {memory:?}")))?,
        layout: text("mhlo.layout_mode")?.filter(|&mode| mode != "default").map(str::to_owned),
        donated: is_donor || aliased_result.is_some(),
        aliased_result,
    })
}
