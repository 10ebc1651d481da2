//! Prints seeded random device assignments, one JSON line each, with the topology that each is on.
//! `host/python/tests/slow/test_tensorflow.py` compares them with TensorFlow's own.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tpusim_runtime::hosts::{AssignmentOptions, Cluster, DeviceAssignment, HostSettings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    for slice in ["v2-8", "v3-32", "v4-32", "v4-64", "v5e-32", "v5p-256", "v5p-384", "tpu7x-128"] {
        let hardware = slice.parse()?;
        let mut cluster = Cluster::new(&hardware, HostSettings::default());
        cluster.start(&mut tpusim_interconnect::machine(&hardware))?;
        let topology = cluster.topology().ok_or("a started cluster has a topology")?;
        for _ in 0..250 {
            let mesh = topology.shape();
            let mut extent = |axis: usize, choices: &[u32]| {
                mesh[axis].min(*choices.choose(&mut random).unwrap_or(&1))
            };
            let shape = [0, 1, 2, 3].map(|axis| extent(axis, &[1, 1, 2, 2, 3, 4]));
            let stride = [0, 1, 2, 3].map(|axis| extent(axis, &[1, 1, 1, 1, 1, 1, 1, 2]));
            let most: u32 = (0..4).map(|axis| mesh[axis] / shape[axis]).product();
            let replicas = if random.random() { most } else { random.random_range(1..=most) };
            let options = AssignmentOptions {
                shape: shape.to_vec(),
                stride: stride.to_vec(),
                replicas,
                ..Default::default()
            };
            let cores = DeviceAssignment::build(topology, &options).ok().map(|it| it.cores);
            let topology = topology.to_bytes();
            println!(
                "{}",
                serde_json::json!({ "topology": topology, "shape": shape, "stride": stride, "replicas": replicas, "cores": cores })
            );
        }
    }
    Ok(())
}
