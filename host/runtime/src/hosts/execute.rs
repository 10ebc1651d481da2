//! Runs a graph on the machine's hosts, in simulated time.
//!
//! A node starts once its inputs have reached its host. Data that crosses hosts goes over DCN, one
//! message after another out of the sender's network card, and once for each receiving host.

use bevy_ecs::prelude::World;
use rustc_hash::FxHashMap;
use tpusim_core::{Bytes, Hardware, HostId, SimTime};

use super::system::{Value, run_op, slowdown};
use super::{Graph, Node, NodeId, Output};
use crate::{Code, Error, Result};

/// What became of a graph. Times count from its start.
#[derive(Debug)]
pub struct Execution {
    /// The nodes that ended, in the graph's order.
    pub spans: Vec<Span>,
    /// When the last node ended, or the first error was met.
    pub end: SimTime,
    /// Sent between hosts.
    pub bytes_sent: Bytes,
    pub outcome: Result<()>,
    values: FxHashMap<NodeId, (HostId, SimTime, Vec<Value>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub node: NodeId,
    pub start: SimTime,
    pub end: SimTime,
}

struct Executor<'a> {
    world: &'a mut World,
    hardware: &'a Hardware,
    execution: Execution,
    /// When each host's network card is next free.
    sending_until: FxHashMap<HostId, SimTime>,
    arrivals: FxHashMap<(NodeId, usize, HostId), SimTime>,
}

/// `first_host` is the host of task 0.
pub(super) fn execute(
    graph: &Graph,
    world: &mut World,
    hardware: &Hardware,
    first_host: HostId,
) -> Execution {
    let (spans, values) = Default::default();
    let execution =
        Execution { spans, end: SimTime::ZERO, bytes_sent: Bytes(0), outcome: Ok(()), values };
    let (sending_until, arrivals) = Default::default();
    let mut executor = Executor { world, hardware, execution, sending_until, arrivals };
    let host = |node: &Node| HostId(first_host.0.saturating_add(node.device.task.unwrap_or(0)));
    let outcome = graph.nodes().try_for_each(|(id, node)| executor.run(id, node, host(node)));
    Execution { outcome, ..executor.execution }
}

impl Execution {
    /// The bytes that a node gave, such as a serialized topology.
    pub fn bytes(&self, output: Output) -> Option<&[u8]> {
        match self.values.get(&output.node)?.2.get(output.index)? {
            Value::Serialized(bytes) => Some(bytes),
            _ => None,
        }
    }
}

impl Executor<'_> {
    fn run(&mut self, id: NodeId, node: &Node, host: HostId) -> Result<()> {
        if host.0 >= self.hardware.host_count() {
            return Err(Error::invalid(format!(
                "{} is on {}, which {} lacks",
                node.name, node.device, self.hardware
            )));
        }
        let (mut start, mut inputs) = (SimTime::ZERO, Vec::with_capacity(node.inputs.len()));
        for &input in &node.inputs {
            let value = self.execution.values[&input.node].2.get(input.index).cloned();
            let value = value.ok_or_else(|| {
                Error::invalid(format!("{} takes a result that does not exist", node.name))
            })?;
            start = start.max(self.arrival(input, value.size(), host));
            inputs.push(value);
        }
        for &earlier in &node.after {
            start = start.max(self.arrival(earlier.output(usize::MAX), Bytes(0), host));
        }
        let mut end = start;
        let outputs = match slowdown(self.world, host).is_finite() {
            true => run_op(&node.op, &inputs, host, &mut end, self.world, self.hardware),
            false => Err(Error::new(
                Code::Unavailable,
                format!("{} cannot be reached: host {host} is down", node.device.address_space()),
            )),
        };
        self.execution.end = self.execution.end.max(end);
        self.execution.values.insert(id, (host, end, outputs?));
        self.execution.spans.push(Span { node: id, start, end });
        Ok(())
    }

    /// When `output` is on `host`.
    fn arrival(&mut self, output: Output, size: Bytes, host: HostId) -> SimTime {
        let &(sender, made, _) = &self.execution.values[&output.node];
        if sender == host {
            return made;
        }
        *self.arrivals.entry((output.node, output.index, host)).or_insert_with(|| {
            let chip = self.hardware.chip();
            let slowest = slowdown(self.world, sender).max(slowdown(self.world, host).min(1e6));
            let bandwidth =
                chip.dcn_bandwidth.0 * f64::from(self.hardware.host_block().len()) / slowest;
            let sent = self.sending_until.entry(sender).or_default();
            *sent = made.max(*sent) + SimTime::from_seconds(size.0 as f64 / bandwidth);
            self.execution.bytes_sent.0 += size.0;
            *sent + chip.dcn_latency
        })
    }
}
