//! One device's program as plain data and as text, as far as the passes have taken it.

use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use tpusim_core::{Count, Generation, Transfer};
use tpusim_ir::{EntityRef, Layout, Module, OpId, TensorType, Value};

use crate::emit::kind;
use crate::graph::{ArrayId, BlockId, ENTRY, Event, Graph, Node, Role, Space};
use crate::sharding::Shardings;
use crate::{Compiled, default_layout};

/// A block of lines in the order that they run. It may use arrays of the blocks around it.
#[derive(Clone, Debug)]
pub struct Listing {
    pub parameters: Vec<ListedArray>,
    pub lines: Vec<Line>,
    /// A loop's body returns what it carries, and then its condition.
    pub results: Vec<usize>,
}

/// A kernel, the start of a transfer, or a wait for one.
#[derive(Clone, Debug)]
pub struct Line {
    /// As in [`OpSummary`](crate::OpSummary), or `bitcast`, `allocate` or `wait`.
    pub kind: &'static str,
    pub op: Option<OpId>,
    pub results: Vec<ListedArray>,
    /// Ids of arrays. In a loop, some may be made further down, by the trip before.
    pub operands: Vec<usize>,
    pub transfer: Option<Transfer>,
    pub axes: Option<String>,
    /// For a loop, if known.
    pub trips: Option<u64>,
    /// A loop's body, or a conditional's arms.
    pub blocks: Vec<Listing>,
}

#[derive(Clone, Debug)]
pub struct ListedArray {
    /// Unique in the program.
    pub id: usize,
    pub ty: TensorType,
    pub layout: Layout,
}

impl Compiled {
    pub fn listing(&self, module: &Module) -> Listing {
        Lister { graph: &self.graph, module, generation: self.generation }.block(ENTRY)
    }

    /// The listing in the style of HLO.
    pub fn text(&self, module: &Module) -> String {
        Lister { graph: &self.graph, module, generation: self.generation }.text()
    }
}

/// The module with the sharding of every value that has one.
pub(crate) fn with_shardings(module: &Module, shardings: &Shardings) -> String {
    let mut annotated = module.clone();
    let sharding = |value: Value| {
        let split = Some(shardings.of(value)).filter(|split| !split.is_replicated())?;
        let grid = shardings.atoms().grid(split.used() | split.unreduced)?;
        Some(grid.sharding(&split, module[value].rank()).into())
    };
    module.values.keys().for_each(|value| annotated.shardings[value] = sharding(value));
    annotated.to_string()
}

pub(crate) struct Lister<'a> {
    pub graph: &'a Graph,
    pub module: &'a Module,
    pub generation: Generation,
}

impl Lister<'_> {
    pub fn text(&self) -> String {
        let listing = self.block(ENTRY);
        format!("{}{}\n", self.module.name, fmt::from_fn(|f| listing.print(f, self.module, 0)))
    }

    /// Lists events if there are any yet, or else kernels, or else nodes.
    fn block(&self, id: BlockId) -> Listing {
        let block = &self.graph.blocks[id];
        let nodes = block
            .nodes
            .iter()
            .filter(|_| block.kernels.is_empty())
            .map(|&node| &self.graph.nodes[node]);
        let mut lines =
            nodes.map(|node| self.line(node, &node.inputs, &node.outputs)).collect_vec();
        let unordered = (0..block.kernels.len()).filter(|_| block.order.is_empty()).map(Event::Run);
        for event in block.order.iter().copied().chain(unordered) {
            let (Event::Run(index) | Event::Wait(index)) = event;
            let (kernel, node) =
                (&block.kernels[index], &self.graph.nodes[block.kernels[index].hero]);
            let [reads, writes] = [&kernel.reads[..], &kernel.writes]
                .map(|touched| touched.iter().map(|it| it.0).collect_vec());
            lines.push(match event {
                Event::Run(_) => self.line(node, &reads, &writes),
                Event::Wait(_) => Line {
                    kind: "wait",
                    transfer: None,
                    axes: None,
                    ..self.line(node, &writes, &[])
                },
            });
        }
        Listing { parameters: self.arrays(&block.parameters), lines, results: ids(&block.results) }
    }

    fn line(&self, node: &Node, operands: &[ArrayId], results: &[ArrayId]) -> Line {
        let movement =
            if let Role::Transfer(movement) = &node.role { Some(movement) } else { None };
        Line {
            kind: kind(node, self.module),
            op: node.fusion.or(node.op),
            results: self.arrays(results),
            operands: ids(operands),
            transfer: movement.map(|movement| movement.transfer.clone()),
            axes: movement.and_then(|movement| movement.route.axes.as_deref()).map(str::to_owned),
            trips: if let Role::Loop { trips: Count::Fixed(trips), .. } = node.role {
                Some(trips)
            } else {
                None
            },
            blocks: node.blocks().iter().map(|&block| self.block(block)).collect(),
        }
    }

    fn arrays(&self, ids: &[ArrayId]) -> Vec<ListedArray> {
        let listed = |&id: &ArrayId| {
            let array = &self.graph.arrays[id];
            let layout = array.layout.as_deref().cloned().unwrap_or_else(|| {
                let memory_space = match self.graph.arrays[array.buffer].space {
                    Space::Hbm => Layout::HBM,
                    Space::OnChip => 1,
                    Space::Host => Layout::HOST,
                };
                Layout { memory_space, ..default_layout(&array.ty, self.generation) }
            });
            ListedArray { id: id.index(), ty: array.ty.clone(), layout }
        };
        ids.iter().map(listed).collect()
    }
}

fn ids(arrays: &[ArrayId]) -> Vec<usize> {
    arrays.iter().map(|array| array.index()).collect()
}

impl Listing {
    fn print(&self, f: &mut Formatter<'_>, module: &Module, indent: usize) -> fmt::Result {
        let names = |ids: &[usize]| ids.iter().map(|id| format!("%{id}")).join(", ");
        writeln!(f, " ({}) {{", self.parameters.iter().format(", "))?;
        for line in &self.lines {
            write!(f, "{:indent$}  ", "")?;
            if !line.results.is_empty() {
                write!(f, "{} = ", line.results.iter().format(", "))?;
            }
            write!(f, "{}({})", line.kind.replace(' ', "-"), names(&line.operands))?;
            if let Some(Transfer::Collective { groups, .. }) = &line.transfer {
                write!(f, ", group_size={}", groups.size())?;
            }
            line.axes.iter().try_for_each(|axes| write!(f, ", axes={{{axes}}}"))?;
            line.trips.iter().try_for_each(|trips| write!(f, ", trips={trips}"))?;
            line.blocks.iter().try_for_each(|block| block.print(f, module, indent + 2))?;
            line.op.iter().try_for_each(|&op| write!(f, "  // {}", module.describe(op)))?;
            writeln!(f)?;
        }
        write!(f, "{:indent$}  return {}\n{:indent$}}}", "", names(&self.results), "")
    }
}

impl Display for ListedArray {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}: {}{}", self.id, self.ty, self.layout)
    }
}
