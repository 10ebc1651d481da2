//! TensorFlow's rules for turning devices into XLA shardings, and for putting a replicated
//! computation's arguments and results on the cores of a replica. Messages are TensorFlow's.

use itertools::Itertools;
use tpusim_ir::{DeviceName, XlaSharding};

/// An op of a TensorFlow graph, with what these rules read of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub op: String,
    pub requested_device: String,
    pub assigned_device: String,
    /// Its `_XlaSharding` attribute.
    pub sharding: Option<XlaSharding>,
    pub inputs: Vec<Edge>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    /// An index into the graph's nodes.
    pub source: usize,
    /// `None` for a control edge.
    pub output: Option<usize>,
}

/// An `_Arg` or `_Retval` node.
#[derive(Clone, Debug, Default)]
pub struct Terminal {
    pub node: usize,
    pub kind: TerminalKind,
    pub bytes: Option<u64>,
    /// The sharding of the `TPUPartitionedInput` or `TPUPartitionedOutput` outside, which wins.
    pub partitioned: Option<XlaSharding>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TerminalKind {
    /// Data that differs between replicas, or is distributed over them.
    #[default]
    PerReplica,
    /// A resource of each replica's own.
    Resource,
    Broadcast,
    Variable,
    Constant,
    Result,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub cores_per_replica: u32,
    pub use_spmd: bool,
    /// Whether variables and results are spread over the cores.
    pub distribute_variables: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// One for each terminal.
    pub shardings: Vec<XlaSharding>,
    /// False if it was asked for, but something is on a single core.
    pub uses_spmd: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidArgument(pub String);

type Result<T> = std::result::Result<T, InvalidArgument>;

/// An explicit sharding wins, unchecked. Otherwise a `REPLICATED_CORE` device names a core.
pub fn sharding_from_device(
    name: &str,
    cores: u32,
    explicit: Option<&XlaSharding>,
) -> Result<Option<XlaSharding>> {
    let device = name.parse::<DeviceName>().map_err(|error| InvalidArgument(error.to_string()))?;
    match (explicit, device.kind, device.id) {
        (None, Some(kind), Some(id)) if kind.contains("REPLICATED_CORE") => {
            on_core(id.into(), cores).map(Some)
        }
        _ => Ok(explicit.cloned()),
    }
}

fn on_core(core: i64, cores: u32) -> Result<XlaSharding> {
    if !(0..cores.into()).contains(&core) {
        return Err(InvalidArgument(format!(
            "Invalid replicated core id: {core}; num_cores_per_replica={cores}"
        )));
    }
    Ok(XlaSharding::Maximal(core))
}

impl Node {
    pub fn sharding(&self, cores: u32) -> Result<Option<XlaSharding>> {
        sharding_from_device(self.device(), cores, self.sharding.as_ref())
    }

    /// Puts this node where `other` is.
    pub fn place_like(&mut self, other: &Self) {
        other.device().clone_into(&mut self.assigned_device);
        self.sharding = other.sharding.clone().or(self.sharding.take());
    }

    fn device(&self) -> &str {
        if self.assigned_device.is_empty() { &self.requested_device } else { &self.assigned_device }
    }
}

impl Edge {
    /// Its source's sharding or, if that is a tuple, the element for this output.
    pub fn sharding(&self, nodes: &[Node], cores: u32) -> Result<Option<XlaSharding>> {
        let source = nodes
            .get(self.source)
            .ok_or_else(|| InvalidArgument("Null src for the edge".into()))?;
        let Some(XlaSharding::Tuple(elements)) = source.sharding(cores)? else {
            return source.sharding(cores);
        };
        let element = self.output.and_then(|output| elements.get(output)).cloned();
        element.map(Some).ok_or_else(|| {
            InvalidArgument(format!(
                "Tuple index out of bound: {:?} of {}",
                self.output,
                elements.len()
            ))
        })
    }
}

/// Gives each argument and result a sharding, and writes it and its core, if any, on its node.
pub fn assign_to_cores(
    nodes: &mut [Node],
    terminals: &[Terminal],
    options: Options,
) -> Result<Assignment> {
    let cores = options.cores_per_replica.max(1);
    let known = terminals.iter().filter_map(|terminal| terminal.bytes).collect_vec();
    let usual = known.iter().sum::<u64>().checked_div(known.len() as u64).unwrap_or(1);
    let mut loads = vec![0; cores as usize];
    let mut shardings = Vec::new();
    for terminal in terminals {
        let lightest = loads.iter().position_min().unwrap_or(0);
        let sharding = match (annotation(nodes, terminal, cores)?, terminal.kind) {
            (Some(XlaSharding::Maximal(core)), _) => on_core(core, cores)?,
            (Some(sharding @ (XlaSharding::Replicated | XlaSharding::Tiled(_))), _) => sharding,
            (Some(other), _) => {
                return Err(InvalidArgument(format!(
                    "Unsupported argument or result sharding: {other}"
                )));
            }
            (None, TerminalKind::Resource | TerminalKind::Constant) => XlaSharding::Maximal(0),
            (None, _) if options.use_spmd => XlaSharding::Replicated,
            (None, TerminalKind::PerReplica) => XlaSharding::Maximal(lightest as i64),
            (None, TerminalKind::Variable | TerminalKind::Result)
                if options.distribute_variables =>
            {
                XlaSharding::Maximal(lightest as i64)
            }
            (None, _) => XlaSharding::Maximal(0),
        };
        let touched = match &sharding {
            XlaSharding::Maximal(core) => vec![*core as u32],
            XlaSharding::Tiled(tiling) => tiling.devices.to_vec(),
            _ => (0..cores).collect(),
        };
        for core in touched {
            on_core(core.into(), cores)?;
            loads[core as usize] += terminal.bytes.unwrap_or(usual);
        }
        shardings.push(sharding);
    }
    if options.use_spmd
        && shardings.iter().any(|sharding| matches!(sharding, XlaSharding::Maximal(_)))
    {
        return assign_to_cores(nodes, terminals, Options { use_spmd: false, ..options });
    }
    for (terminal, sharding) in terminals.iter().zip(&shardings) {
        if let XlaSharding::Maximal(core) = sharding {
            nodes[terminal.node].assigned_device = format!("/device:TPU_REPLICATED_CORE:{core}");
        }
        nodes[terminal.node].sharding = Some(sharding.clone());
    }
    Ok(Assignment { shardings, uses_spmd: options.use_spmd })
}

/// A result's is its producer's. An argument's comes from its consumers: the lowest of their
/// cores, or core 0 if they differ in any other way.
fn annotation(nodes: &[Node], terminal: &Terminal, cores: u32) -> Result<Option<XlaSharding>> {
    let node = nodes
        .get(terminal.node)
        .ok_or_else(|| InvalidArgument(format!("Missing node {}", terminal.node)))?;
    if terminal.partitioned.is_some() {
        return Ok(terminal.partitioned.clone());
    }
    if terminal.kind == TerminalKind::Result {
        return node.inputs.first().map_or(Ok(None), |edge| edge.sharding(nodes, cores));
    }
    let (mut chosen, mut pending, mut is_seen) =
        (None, vec![terminal.node], vec![false; nodes.len()]);
    while let Some(source) = pending.pop() {
        let reads = |node: &Node| {
            node.inputs.iter().any(|edge| edge.source == source && edge.output.is_some())
        };
        for (index, consumer) in nodes.iter().enumerate().filter(|(_, node)| reads(node)) {
            let is_transparent = matches!(&*consumer.op, "Identity" | "Cast" | "ReadVariableOp");
            chosen = match (chosen, consumer.sharding(cores)?) {
                (chosen, None) => {
                    pending.extend(
                        (is_transparent && !std::mem::replace(&mut is_seen[index], true))
                            .then_some(index),
                    );
                    chosen
                }
                (Some(XlaSharding::Maximal(a)), Some(XlaSharding::Maximal(b))) => {
                    Some(XlaSharding::Maximal(a.min(b)))
                }
                (Some(a), Some(b)) if a != b => Some(XlaSharding::Maximal(0)),
                (_, found) => found,
            };
        }
    }
    Ok(chosen)
}
