//! A graph of ops placed on named devices, with data and control edges.

use std::fmt;
use std::ops::{Index, IndexMut};

use itertools::Itertools;
use tpusim_core::{Bytes, SimTime};
use tpusim_ir::DeviceName;

/// Nodes keep their ids for life, and have an order in which each follows its inputs.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    pub(super) order: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub(super) usize);

/// One result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Output {
    pub node: NodeId,
    pub index: usize,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub op: HostOp,
    pub device: DeviceName,
    pub inputs: Vec<Output>,
    /// Nodes that must end first, although no data comes from them.
    pub after: Vec<NodeId>,
}

/// They print under TensorFlow's names.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
pub enum HostOp {
    /// Stands for the whole of start-up, until it is rewritten.
    #[strum(serialize = "ConfigureDistributedTPU")]
    ConfigureSystem(Configuration),
    /// Stands for the whole of shutdown, until it is rewritten.
    #[strum(serialize = "ShutdownDistributedTPU")]
    ShutdownSystem,
    /// Leaves any earlier system, and gives the host's number of chips.
    #[strum(serialize = "_DisconnectHostFromDistributedTPUSystem")]
    DisconnectHost,
    /// From each host's number of chips, gives the hosts' configuration.
    #[strum(serialize = "_ConfigureDistributedTPU")]
    Configure {
        whole_mesh_compilations: bool,
    },
    /// From the configuration, starts the host's chips and gives its devices' global ids.
    #[strum(serialize = "_InitializeHostForDistributedTPU")]
    InitializeHost {
        whole_mesh_compilations: bool,
        cancellation_closes_chips: Option<bool>,
    },
    /// From each host's ids, gives the topology once every chip is up.
    #[strum(serialize = "_WaitForDistributedTPU")]
    WaitForSystem {
        timeout: SimTime,
    },
    /// Teaches a host the topology.
    #[strum(serialize = "_SetGlobalTPUArray")]
    SetGlobalArray,
    #[strum(serialize = "_ShutdownDistributedTPU")]
    Shutdown,
    Identity,
    NoOp,
    /// Gives a status, then the program.
    #[strum(serialize = "_TPUCompileMlir")]
    Compile {
        time: SimTime,
        size: Bytes,
    },
    #[strum(serialize = "TPUCompileSucceededAssert")]
    AssertCompiled,
    /// Loads the program that is its last input.
    #[strum(serialize = "TPUExecute")]
    Execute,
}

/// The attributes of `ConfigureDistributedTPU`.
#[derive(Clone, Debug, PartialEq)]
pub struct Configuration {
    pub embedding_config: String,
    pub whole_mesh_compilations: bool,
    pub cancellation_closes_chips: Option<bool>,
    pub startup_timeout: SimTime,
}

impl NodeId {
    pub fn output(self, index: usize) -> Output {
        Output { node: self, index }
    }
}

impl Node {
    pub fn new(name: impl Into<String>, op: HostOp, device: &DeviceName) -> Self {
        Self {
            name: name.into(),
            op,
            device: device.clone(),
            inputs: Vec::new(),
            after: Vec::new(),
        }
    }

    pub fn taking(self, inputs: impl IntoIterator<Item = Output>) -> Self {
        Self { inputs: inputs.into_iter().collect(), ..self }
    }

    pub fn after(self, after: impl IntoIterator<Item = NodeId>) -> Self {
        Self { after: after.into_iter().collect(), ..self }
    }
}

impl Graph {
    /// Appends a node, whose inputs must be in the graph already.
    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.order.push(NodeId(self.nodes.len() - 1));
        NodeId(self.nodes.len() - 1)
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (NodeId, &Node)> {
        self.order.iter().map(|&id| (id, &self[id]))
    }

    /// Visits each node. The nodes that `rewrite` adds go just before the one that it is visiting.
    pub(super) fn rewrite<E>(
        &mut self,
        mut rewrite: impl FnMut(&mut Self, NodeId) -> Result<(), E>,
    ) -> Result<(), E> {
        for id in std::mem::take(&mut self.order) {
            rewrite(self, id)?;
            self.order.push(id);
        }
        Ok(())
    }

    /// Every node that takes data from `source`, whether or not a rewrite has reached it.
    pub(super) fn users(&self, source: NodeId) -> Vec<NodeId> {
        let uses = |node: &Node| node.inputs.iter().any(|input| input.node == source);
        self.nodes.iter().positions(uses).map(NodeId).collect()
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl IndexMut<NodeId> for Graph {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0]
    }
}

/// One node a line: `name = Op(input, ^control) on device`.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        for (_, node) in self.nodes() {
            let data = node.inputs.iter().map(|input| match input.index {
                0 => self[input.node].name.clone(),
                index => format!("{}:{index}", self[input.node].name),
            });
            let edges = data.chain(node.after.iter().map(|&id| format!("^{}", self[id].name)));
            let hidden = (node.inputs.len() + node.after.len()).saturating_sub(SHOWN);
            let edges = edges.take(SHOWN).chain((hidden > 0).then(|| format!("and {hidden} more")));
            let op = <&str>::from(&node.op);
            writeln!(f, "{} = {op}({}) on {}", node.name, edges.format(", "), node.device)?;
        }
        Ok(())
    }
}
