//! `tpusim describe --boot`: how a slice's hosts start it.

use serde_json::json;
use tpusim_core::{Fault, Hardware, Machine};
use tpusim_reports::row;
use tpusim_reports::text::{bytes, counted, seconds, table};
use tpusim_runtime::hosts::{Boot, Cluster, HostSettings, Span};

use crate::{Description, Problems};

/// A slice that has not started yet.
pub struct Startup {
    machine: Machine,
    cluster: Cluster,
}

impl Startup {
    pub fn new(
        hardware: &Hardware,
        hosts: HostSettings,
        faults: &[Fault],
    ) -> Result<Self, Problems> {
        let mut machine = tpusim_interconnect::machine(hardware);
        faults.iter().try_for_each(|&fault| machine.inject(fault)).map_err(Problems::new)?;
        Ok(Self { machine, cluster: Cluster::new(hardware, hosts) })
    }

    /// The serialized `TopologyProto` that starting gives.
    pub fn topology_proto(&mut self) -> Result<Vec<u8>, Problems> {
        self.cluster.start(&mut self.machine).map_err(Problems::new)?;
        Ok(self.cluster.topology().map(|topology| topology.to_bytes()).unwrap_or_default())
    }

    /// The rewritten graph of one attempt to start, and its timeline.
    pub fn describe(&mut self) -> Result<Description, Problems> {
        const NODES_SHOWN: usize = 40;
        let Boot { graph, execution } =
            self.cluster.boot(&mut self.machine).map_err(Problems::new)?;
        let op = |span: &Span| <&str>::from(&graph[span.node].op);
        let step = |spans: &[Span]| {
            let start = spans.iter().map(|span| span.start).min().unwrap_or_default();
            let end = spans.iter().map(|span| span.end).max().unwrap_or_default();
            row![
                op(&spans[0]),
                counted(spans.len() as u64, "host"),
                seconds(start.seconds()),
                seconds(end.seconds())
            ]
        };
        let steps = execution.spans.chunk_by(|a, b| op(a) == op(b)).map(step);
        let rows: Vec<_> =
            [row!["step", "on", "first starts", "last ends"]].into_iter().chain(steps).collect();
        let end = seconds(execution.end.seconds());
        let outcome = match &execution.outcome {
            Ok(()) => format!(
                "The system is up after {end}; its hosts sent {}.",
                bytes(execution.bytes_sent.0 as f64)
            ),
            Err(error) => format!("The system fails after {end}: {:?}: {error}", error.code),
        };
        let listing = graph.to_string();
        let mut shown: String =
            listing.lines().take(NODES_SHOWN).flat_map(|line| ["  ", line, "\n"]).collect();
        if graph.nodes().len() > NODES_SHOWN {
            shown += &format!(
                "  and {} more nodes, which --json lists\n",
                graph.nodes().len() - NODES_SHOWN
            );
        }

        let mut spans = execution.spans.iter().map(Some).chain(std::iter::repeat(None));
        let nodes = graph.nodes().map(|(_, node)| {
            let span = spans.next().flatten();
            json!({
                "name": node.name,
                "op": <&str>::from(&node.op),
                "device": node.device.to_string(),
                "inputs": node.inputs.iter().map(|input| &graph[input.node].name).collect::<Vec<_>>(),
                "after": node.after.iter().map(|&id| &graph[id].name).collect::<Vec<_>>(),
                "start_seconds": span.map(|span| span.start.seconds()),
                "end_seconds": span.map(|span| span.end.seconds()),
            })
        });
        let error = execution.outcome.as_ref().err().map(ToString::to_string);
        Ok(Description {
            json: json!({ "nodes": nodes.collect::<Vec<_>>(), "seconds": execution.end.seconds(), "error": error }),
            text: format!("Graph\n{shown}\nTimeline\n{}\n{outcome}\n", table("<>>>", &rows)),
        })
    }
}
