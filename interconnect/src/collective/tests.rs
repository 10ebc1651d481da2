//! The fast forms of a collective against the slow ones.

use proptest::prelude::*;
use proptest::sample::select;
use tpusim_core::{Footprint, Groups, Hardware, Placement, SimTime, Traffic};

use super::layout;
use super::pattern::{Pattern, Site};
use crate::Topology;
use crate::link::PORTS;
use crate::network::Damage;
use crate::usage::{link_totals, network_use};

fn hardware() -> impl Strategy<Value = Hardware> {
    let names =
        ["v5e-8", "v5e-32", "v6e-128", "v4-64", "v5p:4x4x8", "tpu7x-16", "tpu7x-128", "v3-32"];
    let plain = |name: &str| name.parse::<Hardware>().unwrap();
    let twisted = ["v4:4x4x8", "tpu7x:4x4x8"].map(|name| plain(name).with_twist().unwrap());
    let all: Vec<_> = names.map(plain).into_iter().chain(twisted).collect();
    (select(all), 1..=2u64).prop_map(|(hardware, slices)| hardware.with_slices(slices).unwrap())
}

/// Groups along any bits of the device id, which gives blocks, strides and split axes.
fn groups(hardware: &Hardware, mask: u32) -> Groups {
    let bits = hardware.device_count().ilog2() as usize;
    let axes: Vec<_> =
        (0..bits).filter(|bit| mask >> bit & 1 == 1 || *bit == mask as usize % bits).collect();
    Groups::along(&vec![2; bits], &axes)
}

fn with_site(hardware: &Hardware, groups: &Groups, check: impl FnOnce(Site)) {
    let placement = Placement::first(hardware.device_count());
    check(Site {
        topology: &Topology::new(hardware),
        damage: &Damage::default(),
        positions: &layout::positions(hardware),
        members: layout::members(hardware, groups, &placement).unwrap(),
        size: groups.size(),
    });
}

fn assert_close(a: &[f64], b: &[f64]) {
    for (index, (a, b)) in a.iter().zip(b).enumerate() {
        assert!((a - b).abs() <= 1e-9 * a.max(*b), "{a} and {b} at {index}");
    }
}

fn bytes(hardware: &Hardware, footprint: &Footprint) -> Vec<f64> {
    let mut bytes = vec![0.0; (hardware.chip_count() * PORTS) as usize];
    for load in link_totals(&Topology::new(hardware), [(footprint, 1.0)], true) {
        bytes[load.link as usize] = load.bytes;
    }
    bytes
}

fn assert_agree(hardware: &Hardware, fast: &Pattern, slow: &Pattern) {
    assert!(!slow.footprint.is_folded);
    assert_close(&bytes(hardware, &fast.footprint), &bytes(hardware, &slow.footprint));
    assert_close(
        &[fast.local_seconds, fast.host_seconds],
        &[slow.local_seconds, slow.host_seconds],
    );
    assert_eq!(fast.chain, slow.chain);
    let [fast, slow] = [fast, slow].map(|pattern| {
        let traffic = Traffic::of(pattern.footprint.clone(), 1e15);
        let axes = network_use(hardware, &traffic, SimTime::from_seconds(1.0)).axes.into_iter();
        axes.flat_map(|axis| [axis.bytes, axis.utilisation]).collect::<Vec<_>>()
    });
    assert_eq!(fast.len(), slow.len());
    assert_close(&fast, &slow);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn one_line_an_axis_stands_for_all(hardware in hardware(), mask in prop_oneof![any::<u32>(), Just(u32::MAX)]) {
        with_site(&hardware, &groups(&hardware, mask), |site| {
            let mut grids = site.grids().unwrap();
            let (rings, all_to_all) = (site.rings(Some(&grids)), site.all_to_all(Some(&grids)));
            assert_eq!(rings.bulk.footprint.is_folded, !hardware.is_twisted());
            grids.is_symmetric = false;
            assert_agree(&hardware, &rings.bulk, &site.rings(Some(&grids)).bulk);
            assert_agree(&hardware, &rings.whole, &site.rings(Some(&grids)).whole);
            assert_agree(&hardware, &all_to_all, &site.all_to_all(Some(&grids)));
        });
    }

    #[test]
    fn an_all_to_all_by_axes_loads_ici_as_its_pairs_do(hardware in hardware(), mask in prop_oneof![any::<u32>(), Just(u32::MAX)]) {
        let hardware = hardware.with_slices(1).unwrap();
        with_site(&hardware, &groups(&hardware, mask), |site| {
            let ici = |pattern: Pattern| {
                let loads = bytes(&hardware, &pattern.footprint);
                loads.chunks(PORTS as usize).flat_map(|ports| &ports[..6]).copied().collect::<Vec<_>>()
            };
            assert_close(&ici(site.all_to_all(site.grids().as_ref())), &ici(site.all_to_all(None)));
        });
    }
}

#[test]
fn the_ring_through_a_mesh_takes_single_hops() {
    for name in ["v5e-4", "v5e-8", "v5e-32", "v4-16", "v4-32", "v4-64"] {
        let hardware: Hardware = name.parse().unwrap();
        with_site(&hardware, &groups(&hardware, u32::MAX), |site| {
            let ring = site.rings(site.grids().as_ref()).short.unwrap();
            assert_eq!(ring.footprint.loads.len() as u32, hardware.chip_count(), "{name}");
            assert_eq!(ring.chain.hops, hardware.chip_count() - 1, "{name}");
        });
    }
}
