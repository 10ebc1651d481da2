//! A program's parameters and results as each device holds them: their tiles and their layouts.

use std::sync::Arc;

use itertools::izip;
use tpusim_core::{Bytes, Generation};
use tpusim_ir::{Dims, Layout, Module, OpKind, Port, Sharding, Value};

use crate::flow::Flow;
use crate::sharding::Shardings;
use crate::{Placed, complete_layout, default_layout};

const CONSTRAINT: &str = "LayoutConstraint";

/// The parameters, and the results.
pub(crate) fn place(
    module: &Module,
    flow: &Flow,
    shardings: &Shardings,
    generation: Generation,
) -> [Vec<Placed>; 2] {
    let main = &module[module.main];
    let placer = Placer { module, flow, generation, parameters: &[] };
    let parameters = placer.all(&module.parameters, &main.parameters, &shardings.parameters);
    let placer = Placer { parameters: &parameters, ..placer };
    let results = placer.all(&module.results, &main.results, &shardings.results);
    [parameters, results]
}

struct Placer<'a> {
    module: &'a Module,
    flow: &'a Flow,
    generation: Generation,
    /// Empty while the parameters themselves are placed.
    parameters: &'a [Placed],
}

impl Placer<'_> {
    fn all(
        &self,
        ports: &[Port],
        values: &[Value],
        shardings: &[Option<Arc<Sharding>>],
    ) -> Vec<Placed> {
        let each = izip!(ports, values, shardings);
        each.map(|(port, &value, sharding)| self.one(port, value, sharding.clone())).collect()
    }

    fn one(&self, port: &Port, value: Value, sharding: Option<Arc<Sharding>>) -> Placed {
        let ty = &self.module[value];
        let tile = match &sharding {
            Some(sharding) => ty.with_dims(&sharding.tile_dims(&ty.dims)),
            None => ty.clone(),
        };
        let layout = match self.layout(port, value) {
            Some(layout) => complete_layout(layout, &tile, self.generation),
            None => default_layout(&tile, self.generation),
        };
        let bytes = Bytes(layout.padded_bytes(&tile));
        Placed { sharding, tile, layout, bytes, memory: port.memory }
    }

    /// The layout that a port asks for, or that XLA would choose for it.
    ///
    /// An automatic parameter is row-major. An automatic result keeps the order that its data
    /// already has, so that a transpose is free, or else takes that of a donated parameter whose
    /// buffer it could reuse. Any result follows a constraint that makes it.
    fn layout(&self, port: &Port, value: Value) -> Option<Layout> {
        let is_automatic = port.layout.as_deref() == Some(Port::AUTOMATIC_LAYOUT);
        let rank = self.module[value].rank();
        let chosen = || {
            let order = self.inherited(value, is_automatic).or_else(|| {
                is_automatic.then(|| self.donors_order(value).unwrap_or_else(|| row_major(rank)))
            });
            order.map(|minor_to_major| Layout { minor_to_major, ..Layout::default() })
        };
        let given = stated(port).or_else(|| self.module.layouts[value].as_deref().cloned());
        given.or_else(chosen).filter(|layout| layout.suits(rank))
    }

    /// Follows a value back to a constraint or, if its layout is automatic, to a parameter.
    fn inherited(&self, mut value: Value, is_automatic: bool) -> Option<Dims> {
        let module = self.module;
        let rank = module[value].rank();
        // Where each dimension of `value` ends up in the port.
        let mut becomes: Dims = (0..rank).collect();
        let in_port = |order: &[usize], becomes: &Dims| {
            order.iter().map(|&dim| becomes.get(dim).copied()).collect()
        };
        while let Some(op) = self.flow.definition(value).map(|op| &module[op]) {
            match &op.kind {
                OpKind::CustomCall(call) if call.target == CONSTRAINT => {
                    return in_port(call.result_layouts.first()?, &becomes);
                }
                OpKind::ShardingConstraint(_) => {}
                OpKind::Transpose { permutation } if is_automatic => {
                    permutation
                        .iter()
                        .zip(becomes.clone())
                        .for_each(|(&from, to)| becomes[from] = to);
                }
                kind if is_automatic && kind.is_elementwise() => {}
                _ => return None,
            }
            value = *op.operands.iter().find(|&&operand| module[operand].rank() == rank)?;
        }
        let mut parameters = module[module.main].parameters.iter().filter(|_| is_automatic);
        let placed = self.parameters.get(parameters.position(|&parameter| parameter == value)?)?;
        in_port(&placed.layout.minor_to_major, &becomes)
    }

    /// The order of a donated parameter of the value's type.
    fn donors_order(&self, value: Value) -> Option<Dims> {
        let module = self.module;
        let mut parameters =
            izip!(&module.parameters, &module[module.main].parameters, self.parameters);
        let (.., placed) =
            parameters.find(|(port, it, _)| port.donated && module[**it] == module[value])?;
        Some(placed.layout.minor_to_major.clone())
    }
}

fn stated(port: &Port) -> Option<Layout> {
    port.layout.as_ref()?.parse().ok()
}

fn row_major(rank: usize) -> Dims {
    (0..rank).rev().collect()
}
