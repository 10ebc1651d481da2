//! Collectives against published measurements, and against what the links allow.

use proptest::prelude::*;
use tpusim_core::CollectiveKind::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
use tpusim_core::{Action, Generation, Hardware, Pairs, Slot, Work};

use super::*;

const MIB: u64 = 1 << 20;

/// The TPU v4 paper measured 1.63 and 1.31.
#[test]
fn twisting_speeds_up_an_all_to_all() {
    for (name, chips, measured) in [("v4:4x4x8", 128, 1.63), ("v4:4x8x8", 256, 1.31)] {
        let plain: Hardware = name.parse().unwrap();
        let [plain, twisted] = [plain.clone(), plain.with_twist().unwrap()].map(|hardware| {
            let exchange = collective(AllToAll, 256 * MIB, &[chips], &[0]);
            seconds(&mut tpusim_interconnect::machine(&hardware), exchange)
        });
        assert_near(plain / twisted, measured, 0.15);
    }
}

/// From a profile of a real v6e-8, in XProf's tests.
#[test]
fn pairs_two_hops_apart_share_links() {
    let strided = seconds(&mut machine("v6e-8"), collective(AllReduce, 5 << 30, &[2, 4], &[0]));
    let adjacent = seconds(&mut machine("v6e-8"), collective(AllReduce, 5 << 30, &[4, 2], &[1]));
    assert_near(strided, 0.121_688, 0.15);
    assert_near(strided / adjacent, 2.0, 0.1);
}

/// Bytes a second, read off the charts of "How to Scale Your Model".
#[test]
fn bandwidth_rises_with_size_as_on_real_rings() {
    let mut v5e = machine("v5e-128");
    for (bytes, rate) in
        [(MIB / 8, 8.7e9), (MIB / 2, 27e9), (4 * MIB, 72e9), (16 * MIB, 86e9), (1 << 32, 90e9)]
    {
        let time = seconds(&mut v5e, collective(AllGather, bytes / 16, &[16, 8], &[0]));
        assert_near(bytes as f64 / time, rate, 0.06);
    }
    let mut v5p = machine("v5p-128");
    for (bytes, rate) in [(128 * MIB, 102e9), (1 << 30, 104e9), (1 << 34, 109e9)] {
        let time = seconds(&mut v5p, collective(AllReduce, bytes, &[16, 4], &[1]));
        assert_near(bytes as f64 / time, rate, 0.15);
    }
}

#[test]
fn transfers_in_flight_contend_only_where_they_share_links() {
    let slowdown = |slice: &str, first: Transfer, second: Transfer| {
        let alone = seconds(&mut machine(slice), first.clone());
        let start =
            |slot, transfer| Step { tag: Tag(slot), action: Action::Start(Slot(slot), transfer) };
        run(&mut machine(slice), [start(0, first), start(1, second)]).unwrap().total.seconds()
            / alone
    };
    let along = |axis| collective(AllGather, 8 * MIB, &[4, 4, 4], &[axis]);
    assert_near(slowdown("v5p-128", along(0), along(0)), 2.0, 0.05);
    assert_near(slowdown("v5p-128", along(0), along(1)), 1.0, 1e-6);

    let ring = [0, 1, 3, 5, 7, 6, 4, 2];
    let shift = |by: usize| {
        let pairs = Pairs::new((0..8).map(|index| (ring[index], ring[(index + by) % 8])));
        Transfer::Permute { bytes: Bytes(8 * MIB), pairs }
    };
    assert_near(slowdown("v5e-8", shift(1), shift(1)), 2.0, 0.05);
    assert_near(slowdown("v5e-8", shift(1), shift(7)), 1.0, 1e-6);
}

#[test]
fn a_collective_delays_the_compute_beside_it_unless_it_is_permutes_or_the_device_has_idled() {
    let gather = collective(AllGather, 8 * MIB, &[4, 4, 4], &[0]);
    let chip = Generation::V4.spec();
    let work = Work { stall_seconds: 1.0, ..Work::default() };
    let compute = Step::compute(Tag(1), work);
    let [start, wait] = Step::blocking(Tag(0), gather.clone());
    let beyond =
        |steps: Vec<Step>| run(&mut machine("v4-128"), steps).unwrap().total.seconds() - 1.0;
    let lost = (3 * 8 * MIB) as f64 * chip.collective_interference / chip.hbm_bandwidth.0;
    assert_near(beyond(vec![start.clone(), compute.clone()]), lost, 1e-6);
    let windowed = Step { tag: Tag(0), action: Action::StartWindowed(Slot(0), gather.clone()) };
    let permute = Transfer::Permute { bytes: Bytes(8 * MIB), pairs: Pairs::new([(0, 1)]) };
    for copy in [windowed, Step::blocking(Tag(0), permute)[0].clone()] {
        assert_eq!(beyond(vec![copy, compute.clone()]), 0.0);
    }
    assert_near(beyond(vec![start, wait, compute]), seconds(&mut machine("v4-128"), gather), 1e-6);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Orders of axes put different groups on the same devices, and the same on different ones.
    #[test]
    fn a_transfer_takes_as_long_whatever_was_routed_before(
        orders in prop::collection::vec(Just(vec![1u32, 4, 16]).prop_shuffle(), 2..6),
    ) {
        let mut used = machine("v5p:4x4x4");
        let shift = Transfer::Permute { bytes: Bytes(MIB), pairs: Pairs::new((4..64).map(|to| (to - 4, to))) };
        let transfers = [AllGather, AllToAll].map(|kind| collective(kind, MIB, &[8, 2, 4], &[1, 2]));
        for order in orders {
            let placement = Placement::strided(order.into_iter().map(|stride| (4, stride)));
            for transfer in transfers.iter().chain([&shift]) {
                let plan = Plan { steps: Step::blocking(Tag(0), transfer.clone()).into() };
                let [old, new] = [&mut used, &mut machine("v5p:4x4x4")]
                    .map(|machine| machine.run(&plan, &placement, &[]).unwrap());
                prop_assert_eq!((old.total, old.traffic), (new.total, new.traffic));
            }
        }
    }
}

#[test]
fn only_shards_cross_between_slices() {
    let hardware = "v5p-128".parse::<Hardware>().unwrap().with_slices(2).unwrap();
    let mut machine = tpusim_interconnect::machine(&hardware);
    let within = seconds(&mut machine, collective(AllReduce, 1 << 30, &[2, 64], &[1]));
    let across = seconds(&mut machine, collective(AllReduce, 1 << 30, &[128], &[0]));
    // Each chip sends its 64th of the operand, at its 50 Gb/s.
    let dcn = (16 * MIB) as f64 / 6.25e9;
    assert!(across > within + 0.6 * dcn && across < within + 1.1 * dcn, "{across} and {within}");
}

#[test]
fn devices_of_a_chip_share_its_pcie_link_and_talk_over_their_own() {
    assert_near(
        seconds(&mut machine("tpu7x-8"), Transfer::ToHost(Bytes(63_000_000_000))),
        2.0,
        1e-3,
    );
    let gather = collective(AllGather, 12_000_000, &[4, 2], &[1]);
    assert_near(seconds(&mut machine("tpu7x-8"), gather), 12e-6, 0.05);
}

#[test]
fn a_ragged_all_to_all_waits_for_its_largest_part() {
    let ragged = |sends: [u64; 4]| {
        let (sends, groups) = (sends.map(|n| Bytes(n * MIB)).into(), Groups::along(&[2, 2], &[1]));
        seconds(&mut machine("v5e-4"), Transfer::RaggedAllToAll { sends, groups })
    };
    let even = seconds(&mut machine("v5e-4"), collective(AllToAll, 8 * MIB, &[2, 2], &[1]));
    assert_near(ragged([4, 4, 4, 4]), even, 1e-6);
    assert_near(ragged([0, 8, 1, 7]), 2.0 * even, 0.02);
}

#[test]
fn groups_that_do_not_fit_the_launch_are_errors() {
    for (members, cause) in [(vec![0, 9], "device 9 of a launch on 8"), (vec![1, 1], "twice")] {
        let groups = Groups::listed(2, members).unwrap();
        let transfer = Transfer::Collective { kind: AllReduce, bytes: Bytes(4), groups };
        let error = run(&mut machine("v5e-8"), Step::blocking(Tag(0), transfer)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_groups_take_longer_for_more_bytes_and_never_beat_their_links(
        slice in prop::sample::select(vec!["v5e-16", "v4-32", "v5p-128", "tpu7x-16"]),
        kind in prop::sample::select(vec![AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter]),
        members in prop_oneof![Just(Vec::from_iter(0..16u32)), Just(Vec::from_iter(0..16u32)).prop_shuffle()],
        size in prop::sample::select(vec![2, 4, 8, 16]),
        power in 0..32,
    ) {
        let (mut machine, groups) = (machine(slice), Groups::listed(size, members).unwrap());
        let [less, more] = [1u64 << power, 2u64 << power].map(|bytes| {
            let transfer = Transfer::Collective { kind, bytes: Bytes(bytes), groups: groups.clone() };
            run(&mut machine, Step::blocking(Tag(0), transfer)).unwrap()
        });
        prop_assert!(less.total <= more.total);
        let axes = tpusim_interconnect::network_use(machine.hardware(), &more.traffic, more.total).axes;
        prop_assert!(!axes.is_empty() && axes.iter().all(|axis| axis.peak_utilisation <= 1.0));
    }
}
