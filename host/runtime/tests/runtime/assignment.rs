//! Topologies, and replicas placed on them.

use itertools::{Itertools, iproduct};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tpusim_runtime::hosts::{AssignmentOptions, DeviceAssignment, DeviceOrder, TopologyProto};

/// Two tasks that fill the mesh.
fn topology([x, y, z, cores]: [i32; 4]) -> TopologyProto {
    let coordinates =
        iproduct!(0..z, 0..y, 0..x, 0..cores).flat_map(|(z, y, x, core)| [x, y, z, core]);
    TopologyProto {
        mesh_shape: vec![x, y, z, cores],
        num_tasks: 2,
        num_tpu_devices_per_task: x * y * z * cores / 2,
        device_coordinates: coordinates.collect(),
    }
}

fn options(shape: [u32; 4], replicas: u32) -> AssignmentOptions {
    AssignmentOptions { shape: shape.to_vec(), replicas, ..AssignmentOptions::default() }
}

fn placed(mesh: [i32; 4], options: &AssignmentOptions) -> String {
    let cores = DeviceAssignment::build(&topology(mesh), options).unwrap().cores;
    cores.iter().map(|replica| replica.iter().map(|core| core.iter().join("")).join("+")).join(" ")
}

#[test]
fn replicas_follow_a_ring_only_when_they_fill_the_mesh_with_whole_chips() {
    assert_eq!(
        placed([2, 2, 1, 2], &options([1; 4], 8)),
        "0000 0001 1000 1001 0100 0101 1100 1101"
    );
    assert_eq!(placed([2, 2, 1, 2], &options([1; 4], 4)), "0000 0001 1000 1001");
    assert_eq!(
        placed([2, 2, 1, 2], &options([1, 1, 1, 2], 4)),
        "0000+0001 1000+1001 1100+1101 0100+0101"
    );
    assert_eq!(placed([2, 2, 1, 1], &options([1; 4], 4)), "0000 1000 1100 0100");
    let in_mesh_order = AssignmentOptions { order: DeviceOrder::Mesh, ..options([1; 4], 4) };
    assert_eq!(placed([2, 2, 1, 1], &in_mesh_order), "0000 1000 0100 1100");
}

#[test]
fn cores_are_named_by_task_and_ordinal() {
    let assignment = DeviceAssignment::build(&topology([2, 2, 1, 1]), &options([1; 4], 4)).unwrap();
    assert_eq!(
        assignment.tpu_device(2, 0, Some("worker")).to_string(),
        "/job:worker/task:1/device:TPU:1"
    );
    assert_eq!(assignment.host_device(1, 0, None).to_string(), "/task:0/device:CPU:0");
    assert_eq!(assignment.lookup_replicas(1, 0), Ok(vec![2, 3]));
    assert!(
        assignment.lookup_replicas(2, 0).unwrap_err().message.contains("any replica in task: 2")
    );
}

#[test]
fn with_devices_missing_the_rest_are_handed_out_in_order() {
    let topology = TopologyProto { mesh_shape: vec![2, 2, 2, 1], ..topology([2, 2, 1, 1]) };
    let cores = DeviceAssignment::build(&topology, &options([2, 1, 1, 1], 2)).unwrap().cores;
    assert_eq!(cores.concat(), topology.devices().collect_vec());
    let strided = AssignmentOptions { stride: vec![2, 1, 1, 1], ..options([1; 4], 1) };
    assert!(
        DeviceAssignment::build(&topology, &strided)
            .unwrap_err()
            .message
            .contains("stride must be 1")
    );
}

#[test]
fn impossible_assignments_are_refused() {
    let one = || options([1; 4], 1);
    for (options, cause) in [
        (AssignmentOptions { shape: vec![1; 3], ..one() }, "computation_shape must have shape [4]"),
        (
            AssignmentOptions { stride: vec![1; 5], ..one() },
            "computation_stride must have shape [4]",
        ),
        (options([1, 0, 1, 1], 1), "computation_shape must be positive"),
        (AssignmentOptions { stride: vec![0; 4], ..one() }, "computation_stride must be positive"),
        (options([4, 1, 1, 1], 1), "does not fit in TPU topology shape"),
        (options([1; 4], 9), "requested 9 replicas but only 8"),
        (AssignmentOptions { order: DeviceOrder::Ring, ..one() }, "RING"),
    ] {
        let error = DeviceAssignment::build(&topology([2, 2, 1, 2]), &options).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn malformed_topologies_are_refused() {
    let good = || topology([2, 1, 1, 1]);
    let at =
        |coordinates: &[i32]| TopologyProto { device_coordinates: coordinates.to_vec(), ..good() };
    assert_eq!(TopologyProto::read(&good().to_bytes()), Ok(good()));
    assert!(TopologyProto::read(b"\xff").is_err());
    for (topology, cause) in [
        (TopologyProto { mesh_shape: vec![2, 1, 1], ..good() }, "vector of size 4"),
        (TopologyProto { mesh_shape: vec![2, 1, 0, 1], ..good() }, "positive entries"),
        (TopologyProto { num_tasks: -1, ..good() }, "must be >= 0; got -1"),
        (at(&[0; 4]), "must have shape 2 * 1 * 4"),
        (at(&[0, 0, 0, 0, -1, 0, 0, 0]), "`device_coordinates` must be >= 0"),
        (at(&[0, 0, 0, 0, 2, 0, 0, 0]), "outside the mesh"),
        (at(&[0; 8]), "two devices"),
    ] {
        let error = TopologyProto::read(&topology.to_bytes()).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_ring_visits_every_chip_by_single_hops(halves in [1..4i32, 1..4], depth in 0..3i32) {
        let mesh = [2 * halves[0], 2 * halves[1], (2 * depth).max(1), 1];
        let chips: i32 = mesh.iter().product();
        let ring = DeviceAssignment::build(&topology(mesh), &options([1; 4], chips as u32))?.cores.concat();
        prop_assert_eq!(ring.iter().unique().count(), chips as usize);
        for (from, to) in ring.iter().circular_tuple_windows() {
            prop_assert_eq!(from.iter().zip(to).map(|(a, b)| a.abs_diff(*b)).sum::<u32>(), 1);
        }
    }
}
