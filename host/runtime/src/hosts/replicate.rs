//! Compile replication: every host that needs a program compiles it, so no binary is shipped.

use std::convert::Infallible;

use rustc_hash::FxHashMap;

use super::{Graph, HostOp, Node};

/// A compile op's first result is its status.
pub(super) const PROGRAM: usize = 1;

/// Gives each other host that uses a compile op's program a copy of the op, and of its assertion.
pub fn replicate_compile(graph: &mut Graph) {
    let Ok(()) = graph.rewrite::<Infallible>(|graph, compile| {
        if !matches!(graph[compile].op, HostOp::Compile { .. }) {
            return Ok(());
        }
        let program = compile.output(PROGRAM);
        let mut copies = FxHashMap::from_iter([(graph[compile].device.address_space(), compile)]);
        for user in graph.users(compile) {
            if !graph[user].inputs.contains(&program) {
                continue;
            }
            let number = copies.len();
            let copy =
                *copies.entry(graph[user].device.address_space()).or_insert_with_key(|host| {
                    let (name, device) =
                        (format!("{}_{number}", graph[compile].name), host.with_device("CPU", 0));
                    let assertion =
                        Node::new(format!("{name}_succeeded"), HostOp::AssertCompiled, &device);
                    let copy = graph.add(Node { name, device, ..graph[compile].clone() });
                    graph.add(assertion.taking([copy.output(0)]));
                    copy
                });
            graph[user]
                .inputs
                .iter_mut()
                .filter(|input| **input == program)
                .for_each(|input| input.node = copy);
        }
        Ok(())
    });
}
