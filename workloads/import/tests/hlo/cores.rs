//! Shardings from devices, nodes and edges, and arguments and results on cores.

use tpusim_import::hlo::cores::*;
use tpusim_ir::XlaSharding::{self, Maximal, Replicated, Tuple};

#[test]
fn only_a_replicated_core_in_range_gives_a_sharding() {
    let core = |name: &str| sharding_from_device(name, 100, None).map_err(|error| error.0);
    assert_eq!(core(""), Ok(None));
    assert_eq!(core("/cpu:0"), Ok(None));
    assert_eq!(core("/device:A_REPLICATED_CORE:55"), Ok(Some(Maximal(55))));
    assert_eq!(
        core("/device:A_REPLICATED_CORE:-1").unwrap_err(),
        "Malformed assigned device '/device:A_REPLICATED_CORE:-1'"
    );
    assert_eq!(
        core("/device:A_REPLICATED_CORE:100").unwrap_err(),
        "Invalid replicated core id: 100; num_cores_per_replica=100"
    );
    assert_eq!(
        sharding_from_device("/device:A_REPLICATED_CORE:0", 1, Some(&Maximal(7))),
        Ok(Some(Maximal(7)))
    );
    assert!(sharding_from_device("/tpu:0", 1, Some(&Replicated)).is_err());
}

fn node(op: &str, source: Option<(usize, usize)>, sharding: Option<XlaSharding>) -> Node {
    let inputs = source.map(|(source, output)| Edge { source, output: Some(output) });
    Node { op: op.into(), sharding, inputs: inputs.into_iter().collect(), ..Node::default() }
}

#[test]
fn an_assigned_device_beats_a_requested_one_and_can_be_copied() {
    let device = |core: u32| format!("/device:TPU_REPLICATED_CORE:{core}");
    let mut source = Node { requested_device: device(0), ..Node::default() };
    assert_eq!(source.sharding(2), Ok(Some(Maximal(0))));
    source.assigned_device = device(1);
    let mut other = Node::default();
    other.place_like(&source);
    assert_eq!(other.sharding(2), Ok(Some(Maximal(1))));
}

#[test]
fn an_edge_takes_its_element_of_a_tuple() {
    let nodes = [node("Split", None, Some(Tuple(vec![Maximal(0), Maximal(1)])))];
    let edge = |source, output| Edge { source, output }.sharding(&nodes, 2);
    assert_eq!(edge(0, Some(1)), Ok(Some(Maximal(1))));
    assert!(edge(0, Some(2)).is_err() && edge(0, None).is_err() && edge(1, Some(0)).is_err());
}

const TWO_CORES: Options =
    Options { cores_per_replica: 2, use_spmd: false, distribute_variables: false };

fn terminal(node: usize, kind: TerminalKind, bytes: Option<u64>) -> Terminal {
    Terminal { node, kind, bytes, partitioned: None }
}

#[test]
fn arguments_follow_their_consumers_and_results_their_producers() {
    let mut nodes = [
        node("_Arg", None, None),
        node("Cast", Some((0, 0)), None),
        node("XlaSharding", Some((1, 0)), Some(Maximal(1))),
        node("Split", Some((2, 0)), Some(Tuple(vec![Maximal(0), Maximal(1)]))),
        node("_Retval", Some((3, 1)), None),
        node("_Retval", Some((3, 0)), None),
    ];
    let terminals =
        [(0, TerminalKind::Broadcast), (4, TerminalKind::Result), (5, TerminalKind::Result)];
    let terminals = terminals.map(|(node, kind)| terminal(node, kind, None));
    let assigned =
        assign_to_cores(&mut nodes, &terminals, Options { use_spmd: true, ..TWO_CORES }).unwrap();
    assert_eq!(
        assigned,
        Assignment { shardings: vec![Maximal(1), Maximal(1), Maximal(0)], uses_spmd: false }
    );
    assert_eq!(nodes[4].assigned_device, "/device:TPU_REPLICATED_CORE:1");
    assert!(
        assign_to_cores(&mut nodes, &terminals, Options { cores_per_replica: 1, ..TWO_CORES })
            .is_err()
    );
}

#[test]
fn unannotated_arguments_are_balanced_or_replicated() {
    let assign = |kind, sizes: [Option<u64>; 3], options| {
        let terminals: Vec<_> = (0..3).map(|index| terminal(index, kind, sizes[index])).collect();
        assign_to_cores(&mut vec![node("_Arg", None, None); 3], &terminals, options)
            .unwrap()
            .shardings
    };
    let (data, sizes) = (TerminalKind::PerReplica, [100, 10, 10].map(Some));
    assert_eq!(assign(data, sizes, TWO_CORES), [0, 1, 1].map(Maximal));
    assert_eq!(assign(data, [None; 3], TWO_CORES), [0, 1, 0].map(Maximal));
    assert_eq!(assign(TerminalKind::Variable, sizes, TWO_CORES), [0, 0, 0].map(Maximal));
    assert_eq!(
        assign(TerminalKind::Variable, sizes, Options { distribute_variables: true, ..TWO_CORES }),
        [0, 1, 1].map(Maximal)
    );
    assert_eq!(
        assign(data, sizes, Options { use_spmd: true, ..TWO_CORES }),
        [Replicated, Replicated, Replicated]
    );
}
