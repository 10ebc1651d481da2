//! A module as text, one op a line, for people to read in dumps and tests.

use std::fmt::{self, Display, Formatter};

use itertools::{Itertools, izip};

use crate::{Module, OpId, OpKind, RegionId, Sharding, Value};

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "module {}, {} partitions", self.name, self.partition_count)?;
        for mesh in &self.meshes {
            writeln!(f, "mesh {mesh}")?;
        }
        let main = &self[self.main];
        let ports =
            izip!(&self.parameters, &main.parameters).chain(izip!(&self.results, &main.results));
        for (port, value) in ports {
            if let Some(sharding) = &port.sharding {
                writeln!(f, "sharding {value} {sharding}")?;
            }
        }
        write!(f, "main")?;
        self.print_region(f, self.main, 0)?;
        writeln!(f)
    }
}

impl Module {
    fn print_region(&self, f: &mut Formatter<'_>, id: RegionId, indent: usize) -> fmt::Result {
        let region = &self[id];
        writeln!(f, " ({}) {{", self.typed(&region.parameters))?;
        region.ops.iter().try_for_each(|&op| self.print_op(f, op, indent + 2))?;
        writeln!(f, "{:indent$}  return {}", "", region.results.iter().format(", "))?;
        write!(f, "{:indent$}}}", "")
    }

    fn print_op(&self, f: &mut Formatter<'_>, id: OpId, indent: usize) -> fmt::Result {
        let op = &self[id];
        write!(f, "{:indent$}", "")?;
        if !op.results.is_empty() {
            write!(f, "{} = ", self.typed(&op.results))?;
        }
        write!(f, "{}({})", op.kind.name(), op.operands.iter().format(", "))?;
        print_attributes(f, &op.kind)?;
        op.regions.iter().try_for_each(|&region| self.print_region(f, region, indent))?;
        match &self[op.location] {
            location if location.file.is_empty() => writeln!(f),
            location => writeln!(f, "  // {location}"),
        }
    }

    fn typed(&self, values: &[Value]) -> impl Display {
        values.iter().format_with(", ", |&value, write| {
            write(&format_args!("{value}: {}", self[value]))?;
            self.shardings[value]
                .iter()
                .try_for_each(|sharding| write(&format_args!(" {sharding}")))
        })
    }
}

fn print_attributes(f: &mut Formatter<'_>, kind: &OpKind) -> fmt::Result {
    let list = |shardings: &[std::sync::Arc<Sharding>]| shardings.iter().join("; ");
    match kind {
        OpKind::Unary(_) | OpKind::Binary(_) | OpKind::CustomCall(_) | OpKind::Composite(_) => {
            Ok(())
        }
        OpKind::ShardingConstraint(sharding) => write!(f, " {sharding}"),
        OpKind::ManualComputation(manual) => {
            write!(f, " in=({}) out=({})", list(&manual.in_shardings), list(&manual.out_shardings))
        }
        _ => {
            // The derived form, less the variant's name, which is already on the line.
            let debug = format!("{kind:?}");
            match debug.trim_start_matches(char::is_alphanumeric).trim_start() {
                "" => Ok(()),
                attributes => write!(f, " {attributes}"),
            }
        }
    }
}
