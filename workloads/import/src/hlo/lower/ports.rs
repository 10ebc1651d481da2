//! The entry computation's parameters and results: their names, shardings, memories and aliases.

use std::mem::replace;
use std::sync::Arc;

use itertools::{Itertools, izip};
use tpusim_ir::{Layout, MemoryKind, Module};

use super::{Lowering, parameters};
use crate::error::{ImportError, Result};
use crate::hlo::fields::{inside, items, unquote};
use crate::hlo::{HloModule, Shape};

impl Lowering<'_> {
    pub(super) fn entry(mut self) -> Result<Module> {
        let entry = &self.hlo.computations[self.hlo.entry];
        let mut arguments = Vec::new();
        for parameter in parameters(entry)? {
            let values = self.parameter(parameter);
            let name = parameter.op_name();
            let first = self.builder.module.parameters.len() - values.len();
            for (leaf, (ty, layout)) in parameter.shape.leaves().into_iter().enumerate() {
                let sharding = self.sharding(parameter, leaf, ty.rank())?;
                let port = &mut self.builder.module.parameters[first + leaf];
                (port.name, port.sharding, port.memory) =
                    (unquote(name.unwrap_or(&parameter.name)), sharding, memory_kind(layout));
            }
            arguments.push(values);
        }
        let results = self.computation(entry, &arguments)?;
        let root = &entry.instructions[entry.root];
        let ranks = root.shape.leaves().into_iter().map(|(ty, _)| ty.rank()).enumerate();
        let shardings: Vec<_> =
            ranks.map(|(leaf, rank)| self.sharding(root, leaf, rank)).try_collect()?;
        let mut module = self.builder.finish(&results);
        for (port, sharding, (_, layout)) in
            izip!(&mut module.results, shardings, root.shape.leaves())
        {
            (port.sharding, port.memory) = (sharding, memory_kind(layout));
        }
        module.meshes = self.shardings.into_meshes();
        donate(&mut module, self.hlo).ok_or_else(|| {
            ImportError::Malformed("an alias names no parameter or result".into())
        })?;
        Ok(module)
    }
}

fn memory_kind(layout: &Option<Arc<Layout>>) -> MemoryKind {
    let is_on_host = layout.as_ref().is_some_and(|layout| layout.memory_space == Layout::HOST);
    if is_on_host { MemoryKind::PinnedHost } else { MemoryKind::Device }
}

fn donate(module: &mut Module, hlo: &HloModule) -> Option<()> {
    let entry = &hlo.computations[hlo.entry];
    let shapes = parameters(entry).ok()?.iter().map(|it| &it.shape).collect_vec();
    let result = &entry.instructions[entry.root].shape;
    for key in ["input_output_alias", "buffer_donor"] {
        for alias in aliases(hlo.attributes.get(key).unwrap_or(""), result, &shapes) {
            let (result, parameter) = alias?;
            let port = module.parameters.get_mut(parameter)?;
            (port.donated, port.aliased_result) =
                (true, Some(result).filter(|_| key != "buffer_donor"));
        }
    }
    Some(())
}

/// Reads `{ {0}: (3, {}, may-alias) }`, giving an array of the result and one of all the operands'.
pub(super) fn aliases(
    text: &str,
    result: &Shape,
    operands: &[&Shape],
) -> impl Iterator<Item = Option<(usize, usize)>> {
    let firsts = operands.iter().scan(0, |next, it| Some(replace(next, *next + it.leaf_count())));
    let firsts = firsts.collect_vec();
    items(inside(text), b',').map(move |entry| {
        let (output, input) = entry.split_once(':').unwrap_or(("{}", entry));
        let (number, path) = items(inside(input.trim()), b',').next_tuple()?;
        let number: usize = number.parse().ok()?;
        Some((leaf_at(result, output)?, firsts.get(number)? + leaf_at(operands[number], path)?))
    })
}

/// Which of a shape's arrays a path such as `{1,0}` leads to.
fn leaf_at(mut shape: &Shape, path: &str) -> Option<usize> {
    items(inside(path.trim()), b',').try_fold(0, |first, index| {
        let leaves;
        (shape, leaves) = shape.element(index.parse().ok()?)?;
        Some(first + leaves.start)
    })
}
