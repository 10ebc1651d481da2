//! Parts that stop or slow down, and come back.

use std::sync::Arc;

use tpusim_core::CollectiveKind::AllReduce;
use tpusim_core::{ChipId, DeviceId, Part};
use tpusim_interconnect::{Flow, Routing, network_use, run_flows};

use super::*;

fn broken(slice: &str, faults: &[&str]) -> Machine {
    let mut machine = machine(slice);
    faults.iter().for_each(|fault| machine.inject(fault.parse().unwrap()).unwrap());
    machine
}

fn all_reduce(devices: u32) -> Transfer {
    collective(AllReduce, 16 << 20, &[devices], &[0])
}

#[test]
fn five_detours_share_a_dead_links_traffic_until_it_is_repaired() {
    let healthy = seconds(&mut machine("v5p-128"), all_reduce(64));
    let mut machine = broken("v5p-128", &["kind=link_down,link=1-0"]);
    let timing = run(&mut machine, Step::blocking(Tag(0), all_reduce(64))).unwrap();
    // Four run beside it and one goes round its ring of four, so each carries a fifth more.
    assert!((1.15..1.2).contains(&(timing.total.seconds() / healthy)));
    let network = network_use(machine.hardware(), &timing.traffic, timing.total);
    assert_near(network.axes[0].peak_utilisation / network.axes[0].utilisation, 1.2, 0.01);
    assert_eq!(network.hottest_links[0].from, "chip 0 (0,0,0)");
    machine.repair(Part::Link(ChipId(1), ChipId(0)));
    assert_eq!(seconds(&mut machine, all_reduce(64)), healthy);
}

#[test]
fn slow_links_dead_switches_and_slow_hosts_cost_time() {
    for (fault, transfer, slowdown) in [
        ("kind=link_slow,link=0-1,factor=3", all_reduce(128), 2.7),
        ("kind=switch_down,switch=40", all_reduce(128), 1.25),
        ("kind=host_slow,host=5,factor=2", Transfer::FromHost(Bytes(1 << 30)), 2.0),
    ] {
        let healthy = seconds(&mut machine("v5p-256"), transfer.clone());
        assert_near(seconds(&mut broken("v5p-256", &[fault]), transfer) / healthy, slowdown, 0.1);
    }
}

#[test]
fn a_cut_names_the_chips_and_the_faults() {
    let faults = ["kind=link_down,link=4-6", "kind=link_down,link=5-7"];
    let error =
        run(&mut broken("v5e-8", &faults), Step::blocking(Tag(0), all_reduce(8))).unwrap_err();
    let expected = "the slice is cut in two: no route is left between chips 6, 7 and the rest \
        (faults: kind=link_down,link=4-6; kind=link_down,link=5-7)";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn a_host_takes_down_only_its_own_chips() {
    let mut machine = broken("v5e-16", &["kind=host_down,host=1"]);
    let error = run(&mut machine, [compute(0, 1)]).unwrap_err();
    assert_eq!(error.to_string(), "device 2 is down (kind=host_down,host=1)");
    let plan = Plan { steps: Step::blocking(Tag(0), all_reduce(2)).into() };
    assert!(machine.run(&plan, &Placement::new([0, 15].map(DeviceId)), &[]).is_ok());
}

#[test]
fn a_fault_reaches_cached_launches_and_ends_on_time() {
    let plan = Arc::new(Plan { steps: vec![compute(0, 1 << 30)] });
    let launch = |machine: &mut Machine| {
        machine.run_shared(&plan, &Placement::first(8), &[]).unwrap().total.seconds()
    };
    let healthy = launch(&mut machine("v5e-8"));
    let fault = format!("kind=chip_slow,chip=3,factor=2,launch=3,repair={}", 3.0 * healthy);
    let mut machine = broken("v5e-8", &[&fault]);
    // The repair comes half-way through the fourth launch, whose other half then takes half as long.
    for slowdown in [1.0, 1.0, 2.0, 1.5, 1.0] {
        assert_near(launch(&mut machine) / healthy, slowdown, 1e-6);
    }
}

#[test]
fn flows_go_round_a_dead_chip_and_balanced_ones_round_each_other() {
    let flow =
        |from, to| Flow { source: ChipId(from), destination: ChipId(to), bytes: Bytes(45_000_000) };
    let mut damaged = broken("v5e-16", &["kind=chip_down,chip=1"]);
    let detoured = run_flows(&mut damaged, &[flow(0, 2)], Routing::DimensionOrder).unwrap();
    assert_near(detoured.finish_seconds[0], 1e-3 + 4.0 * 0.9e-6, 1e-9);
    let error = run_flows(&mut damaged, &[flow(0, 1)], Routing::DimensionOrder).unwrap_err();
    assert_eq!(error.to_string(), "chip 1 is down");
    for (routing, expected) in [(Routing::DimensionOrder, 2e-3), (Routing::Balanced, 1e-3)] {
        let times = run_flows(&mut machine("v5e-16"), &[flow(0, 5), flow(0, 5)], routing).unwrap();
        assert_near(times.total.seconds(), expected, 0.01);
    }
}
