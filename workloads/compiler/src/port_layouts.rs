//! The layouts of a program's parameters and results, where they are not the default.

use itertools::izip;
use tpusim_ir::{Dims, Layout, Module, OpId, OpKind, Port, SecondaryMap, Value};

use crate::Placed;

const CONSTRAINT: &str = "LayoutConstraint";

pub(crate) struct PortLayouts<'a> {
    module: &'a Module,
    /// Empty while the parameters themselves are placed.
    parameters: &'a [Placed],
    definitions: SecondaryMap<Value, Option<OpId>>,
}

impl<'a> PortLayouts<'a> {
    pub fn new(module: &'a Module, parameters: &'a [Placed]) -> Self {
        Self { module, parameters, definitions: module.definitions() }
    }

    /// The layout that a port asks for, or that XLA would choose for it.
    ///
    /// An automatic parameter is row-major. An automatic result keeps the order that its data
    /// already has, so that a transpose is free, or else takes that of a donated parameter whose
    /// buffer it could reuse. Any result follows a constraint that makes it.
    pub fn of(&self, port: &Port, value: Value) -> Option<Layout> {
        let is_automatic = port.layout.as_deref() == Some(Port::AUTOMATIC_LAYOUT);
        let rank = self.module[value].rank();
        let chosen = || {
            let order = self.inherited(value, is_automatic).or_else(|| {
                is_automatic.then(|| self.donors(value).unwrap_or_else(|| row_major(rank)))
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
        while let Some(op) = self.definitions[value].map(|op| &module[op]) {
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
    fn donors(&self, value: Value) -> Option<Dims> {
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
