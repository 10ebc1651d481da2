//! The two rewrites that turn one op into the steps which start or stop a whole TPU system.
//!
//! The last step takes the original node's place, and so its name and its users.

use itertools::Itertools;
use tpusim_ir::DeviceName;

use super::{Graph, HostOp, Node, NodeId, host_system_devices, system_device, tpu_devices};
use crate::{Code, Error, Result};

/// Replaces each `ConfigureDistributedTPU` with 3N + 3 nodes on the N hosts among `devices`.
pub fn rewrite_configure(graph: &mut Graph, devices: &[DeviceName]) -> Result<()> {
    graph.rewrite(|graph, id| {
        let HostOp::ConfigureSystem(configuration) = graph[id].op.clone() else { return Ok(()) };
        let (system, hosts) = resolve(&graph[id], devices)?;
        if !configuration.embedding_config.is_empty() {
            return Err(Error::invalid("embedding_config must be empty."));
        }
        let whole_mesh_compilations = configuration.whole_mesh_compilations;

        let disconnected = disconnect_hosts(graph, id, &hosts);
        let configure = Node::new(
            "configure_distributed_tpu",
            HostOp::Configure { whole_mesh_compilations },
            &system,
        );
        let configure = graph.add(configure.taking(disconnected.iter().map(|node| node.output(0))));

        let cancellation_closes_chips = configuration.cancellation_closes_chips;
        let initialize =
            HostOp::InitializeHost { whole_mesh_compilations, cancellation_closes_chips };
        let initialized = on_each(graph, &hosts, "configure_tpu_host", initialize, |node| {
            node.taking([configure.output(0)])
        });

        let wait = HostOp::WaitForSystem { timeout: configuration.startup_timeout };
        let wait = Node::new("wait_for_distributed_tpu_system", wait, &system);
        let topology =
            graph.add(wait.taking(initialized.iter().map(|node| node.output(0)))).output(0);

        let taught =
            on_each(graph, &hosts, "set_global_tpu_array", HostOp::SetGlobalArray, |node| {
                node.taking([topology])
            });
        graph[id] = Node::new(&graph[id].name, HostOp::Identity, &hosts[0])
            .taking([topology])
            .after(taught);
        Ok(())
    })
}

/// Replaces each `ShutdownDistributedTPU` with N + 1 nodes.
pub fn rewrite_shutdown(graph: &mut Graph, devices: &[DeviceName]) -> Result<()> {
    graph.rewrite(|graph, id| {
        if graph[id].op != HostOp::ShutdownSystem {
            return Ok(());
        }
        let (system, hosts) = resolve(&graph[id], devices)?;
        if !graph.users(id).is_empty() {
            return Err(Error::new(Code::Internal, "Shutdown node had non-control edge output"));
        }
        let disconnected = disconnect_hosts(graph, id, &hosts);
        graph[id] = Node::new(&graph[id].name, HostOp::Shutdown, &system).after(disconnected);
        Ok(())
    })
}

/// The system device that a node asks for, and each host's own.
fn resolve(node: &Node, devices: &[DeviceName]) -> Result<(DeviceName, Vec<DeviceName>)> {
    if devices.is_empty() {
        return Err(Error::new(Code::Internal, "the rewrite needs the cluster's set of devices"));
    }
    if !node.inputs.is_empty() {
        return Err(Error::invalid(format!("{} may have only control inputs", node.name)));
    }
    let system = system_device(&node.device.to_string(), devices)?;
    tpu_devices(&system, devices)?;
    let hosts = host_system_devices(&system, devices)?;
    Ok((system, hosts))
}

fn disconnect_hosts(graph: &mut Graph, original: NodeId, hosts: &[DeviceName]) -> Vec<NodeId> {
    let after = graph[original].after.clone();
    on_each(graph, hosts, "disconnect_tpu_host", HostOp::DisconnectHost, |node| {
        node.after(after.clone())
    })
}

fn on_each(
    graph: &mut Graph,
    hosts: &[DeviceName],
    stem: &str,
    op: HostOp,
    connect: impl Fn(Node) -> Node,
) -> Vec<NodeId> {
    let add =
        |(index, host)| graph.add(connect(Node::new(format!("{stem}_{index}"), op.clone(), host)));
    hosts.iter().enumerate().map(add).collect_vec()
}
