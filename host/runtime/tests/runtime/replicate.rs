//! Compile replication, and what it saves.

use tpusim_core::{Bytes, Hardware, Placement, SimTime};
use tpusim_runtime::hosts::{Cluster, Graph, HostOp, HostSettings, Node, replicate_compile};

/// Each node's op and device, and the devices that its inputs come from.
fn replicated(users: &[(&str, usize)]) -> Vec<String> {
    let on = |op, device: &str| Node::new("node", op, &device.parse().unwrap());
    let mut graph = Graph::default();
    let compile = HostOp::Compile { time: SimTime::ZERO, size: Bytes(1) };
    let compile = graph.add(on(compile, "/task:0/device:CPU:0"));
    graph.add(on(HostOp::AssertCompiled, "/task:0/device:CPU:0").taking([compile.output(0)]));
    for &(device, result) in users {
        graph.add(on(HostOp::Execute, device).taking([compile.output(result)]));
    }
    replicate_compile(&mut graph);
    let line = |node: &Node| {
        let sources: String =
            node.inputs.iter().map(|it| format!(" <- {}", graph[it.node].device)).collect();
        format!("{} {}{sources}", <&str>::from(&node.op), node.device).replace("/device", "")
    };
    graph.nodes().map(|(_, node)| line(node)).collect()
}

#[test]
fn each_other_host_gets_one_copy_before_the_original() {
    let users =
        [("/task:0/device:TPU:0", 1), ("/task:1/device:TPU:0", 1), ("/task:1/device:TPU:1", 1)];
    let expected = [
        "_TPUCompileMlir /task:1:CPU:0",
        "TPUCompileSucceededAssert /task:1:CPU:0 <- /task:1:CPU:0",
        "_TPUCompileMlir /task:0:CPU:0",
        "TPUCompileSucceededAssert /task:0:CPU:0 <- /task:0:CPU:0",
        "TPUExecute /task:0:TPU:0 <- /task:0:CPU:0",
        "TPUExecute /task:1:TPU:0 <- /task:1:CPU:0",
        "TPUExecute /task:1:TPU:1 <- /task:1:CPU:0",
    ];
    assert_eq!(replicated(&users), expected);
}

#[test]
fn only_uses_of_the_program_are_rewired() {
    for other_result in [0, 2] {
        let nodes = replicated(&[("/task:1/device:TPU:0", other_result)]);
        assert_eq!(nodes[2..], ["TPUExecute /task:1:TPU:0 <- /task:0:CPU:0"]);
    }
}

#[test]
fn a_user_without_a_device_gets_a_plain_cpu_and_the_unused_original_stays() {
    let nodes = replicated(&[("", 1)]);
    assert_eq!([&nodes[0], &nodes[2]], ["_TPUCompileMlir :CPU:0", "_TPUCompileMlir /task:0:CPU:0"]);
    assert_eq!(nodes[4], "TPUExecute  <- :CPU:0");
}

#[test]
fn without_it_one_host_ships_the_binary_to_all_the_others() {
    let startup = |replicate| {
        let hardware: Hardware = "v5p-128".parse().unwrap();
        let mut settings = HostSettings::default();
        let keys =
            [("replicate_compile", replicate), ("compile_time", "60s"), ("binary_size", "1 GB")];
        keys.iter().for_each(|(key, text)| settings.set(key, text).unwrap());
        let mut machine = tpusim_interconnect::machine(&hardware);
        let mut cluster = Cluster::new(&hardware, settings);
        cluster.start(&mut machine).unwrap();
        cluster.compile(&mut machine, &Placement::first(64), 1).unwrap();
        let (time, shipped) = cluster.startup();
        ((time.seconds() * 100.0).round() / 100.0, shipped.0)
    };
    assert_eq!(startup("true"), (65.0, 0));
    // 15 other hosts, through one 200 Gb/s network card.
    assert_eq!(startup("false"), (65.6, 15_000_000_000));
}
