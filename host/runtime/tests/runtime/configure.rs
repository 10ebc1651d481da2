//! Device discovery, the two rewrites, and starting and stopping a system, with all their errors.

use tpusim_core::{Hardware, Machine, Processes, SimTime};
use tpusim_ir::DeviceName;
use tpusim_runtime::hosts::{
    Cluster, Configuration, Graph, HostOp, HostSettings, Node, host_system_devices, retry_until,
    rewrite_configure, rewrite_shutdown, system_device, tpu_devices,
};
use tpusim_runtime::{Client, ClientOptions, Code, Error, Result};

fn name(text: &str) -> DeviceName {
    text.parse().unwrap()
}

fn names(texts: &[&str]) -> Vec<DeviceName> {
    texts.iter().map(|text| name(text)).collect()
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, code: Code, text: &str) {
    let error = outcome.err().expect("it fails");
    assert!(error.code == code && error.message.contains(text), "{error:?}");
}

fn cluster(slice: &str, faults: &[&str], keys: &[(&str, &str)]) -> (Cluster, Machine) {
    let hardware: Hardware = slice.parse().unwrap();
    let mut machine = tpusim_interconnect::machine(&hardware);
    faults.iter().for_each(|fault| machine.inject(fault.parse().unwrap()).unwrap());
    let mut settings = HostSettings::default();
    keys.iter().for_each(|(key, text)| settings.set(key, text).unwrap());
    (Cluster::new(&hardware, settings), machine)
}

fn start(slice: &str, faults: &[&str], keys: &[(&str, &str)]) -> Result<SimTime> {
    let (mut cluster, mut machine) = cluster(slice, faults, keys);
    cluster.start(&mut machine).map(|()| cluster.startup().0)
}

fn configuration(embedding_config: &str) -> HostOp {
    HostOp::ConfigureSystem(Configuration {
        embedding_config: embedding_config.to_owned(),
        whole_mesh_compilations: true,
        cancellation_closes_chips: Some(false),
        startup_timeout: SimTime::from_seconds(20.0),
    })
}

fn node(name: &str, op: HostOp) -> Node {
    Node::new(name, op, &DeviceName::default())
}

#[test]
fn the_lowest_system_device_wins() {
    let devices = names(&[
        "/job:a/replica:0/task:10/device:TPU_SYSTEM:0",
        "/job:a/replica:0/task:2/device:TPU_SYSTEM:0",
        "/job:a/replica:0/task:0/device:CPU:0",
    ]);
    for spec in ["", "not a name", "/job:a/device:CPU:3"] {
        assert_eq!(system_device(spec, &devices), Ok(devices[1].clone()), "{spec}");
    }
    assert_eq!(system_device("/task:10", &devices), Ok(devices[0].clone()));
    let in_task_order = vec![devices[1].clone(), devices[0].clone()];
    assert_eq!(host_system_devices(&devices[0], &devices), Ok(in_task_order));
}

#[test]
fn discovery_names_what_is_wrong_with_a_cluster() {
    let invalid = Code::InvalidArgument;
    let cpu = names(&["/job:a/replica:0/task:0/device:CPU:0"]);
    assert_fails(system_device("", &cpu), invalid, "No TPU_SYSTEM device found");
    assert_fails(system_device("/job:b", &cpu), invalid, "No matching devices found for '/job:b'");
    assert_fails(host_system_devices(&name(""), &cpu), Code::Internal, "No host devices");

    let two_jobs =
        names(&["/job:a/task:0/device:TPU_SYSTEM:0", "/job:b/task:0/device:TPU_SYSTEM:0"]);
    assert_fails(system_device("", &two_jobs), invalid, "jobs. Found: a, b");
    assert_fails(host_system_devices(&name(""), &two_jobs), invalid, "jobs. Found: a, b");
    let two_replicas = names(&["/replica:0/device:TPU_SYSTEM:0", "/replica:1/device:TPU_SYSTEM:0"]);
    assert_fails(host_system_devices(&name(""), &two_replicas), invalid, "replicas. Found: 0, 1");

    let mut uneven = names(&["/task:0/device:TPU_SYSTEM:0", "/task:1/device:TPU_SYSTEM:0"]);
    assert_eq!(tpu_devices(&name(""), &uneven), Ok(vec![vec![], vec![]]));
    uneven.push(name("/task:1/device:TPU:0"));
    assert_fails(tpu_devices(&name(""), &uneven), invalid, "TPU devices in cluster 0 vs. 1");
}

#[test]
fn one_configure_op_becomes_three_for_each_host_and_three_more() {
    let mut graph = Graph::default();
    let before = graph.add(node("before", HostOp::NoOp));
    let original = graph.add(node("configure", configuration("")).after([before]));
    graph.add(node("user", HostOp::Identity).taking([original.output(0)]));
    rewrite_configure(&mut graph, cluster("v4-16", &[], &[]).0.devices()).unwrap();
    let text =
        graph.to_string().replace("/job:worker/replica:0", "").replace("/device:TPU_SYSTEM:0", "");
    let expected = "\
before = NoOp() on 
disconnect_tpu_host_0 = _DisconnectHostFromDistributedTPUSystem(^before) on /task:0
disconnect_tpu_host_1 = _DisconnectHostFromDistributedTPUSystem(^before) on /task:1
configure_distributed_tpu = _ConfigureDistributedTPU(disconnect_tpu_host_0, disconnect_tpu_host_1) on /task:0
configure_tpu_host_0 = _InitializeHostForDistributedTPU(configure_distributed_tpu) on /task:0
configure_tpu_host_1 = _InitializeHostForDistributedTPU(configure_distributed_tpu) on /task:1
wait_for_distributed_tpu_system = _WaitForDistributedTPU(configure_tpu_host_0, configure_tpu_host_1) on /task:0
set_global_tpu_array_0 = _SetGlobalTPUArray(wait_for_distributed_tpu_system) on /task:0
set_global_tpu_array_1 = _SetGlobalTPUArray(wait_for_distributed_tpu_system) on /task:1
configure = Identity(wait_for_distributed_tpu_system, ^set_global_tpu_array_0, ^set_global_tpu_array_1) on /task:0
user = Identity(configure) on 
";
    assert!(text.lines().map(str::trim_end).eq(expected.lines().map(str::trim_end)), "{text}");
    let passed_on = HostOp::InitializeHost {
        whole_mesh_compilations: true,
        cancellation_closes_chips: Some(false),
    };
    assert_eq!(graph.nodes().filter(|(_, node)| node.op == passed_on).count(), 2);
}

#[test]
fn shutdown_follows_every_disconnect() {
    let mut graph = Graph::default();
    let original = graph.add(node("stop", HostOp::ShutdownSystem));
    rewrite_shutdown(&mut graph, cluster("v4-32", &[], &[]).0.devices()).unwrap();
    assert_eq!(graph.nodes().len(), 5);
    let Node { name, op, after, .. } = &graph[original];
    assert_eq!((name.as_str(), op, after.len()), ("stop", &HostOp::Shutdown, 4));
}

#[test]
fn the_rewrites_refuse_what_tensorflow_refuses() {
    let (cluster, _) = cluster("v4-16", &[], &[]);
    let with = |op: HostOp, has_input: bool, has_user: bool| {
        let mut graph = Graph::default();
        let input = graph.add(node("input", HostOp::NoOp)).output(0);
        let own = graph.add(node("own", op).taking(has_input.then_some(input))).output(0);
        graph.add(node("user", HostOp::Identity).taking(has_user.then_some(own)));
        graph
    };
    let (devices, invalid) = (cluster.devices(), Code::InvalidArgument);
    let configure = |mut graph, devices| rewrite_configure(&mut graph, devices);
    assert_fails(
        configure(with(configuration("x"), false, true), devices),
        invalid,
        "embedding_config",
    );
    assert_fails(
        configure(with(configuration(""), true, true), devices),
        invalid,
        "only control inputs",
    );
    assert_fails(
        configure(with(configuration(""), false, true), &[]),
        Code::Internal,
        "set of devices",
    );
    assert_fails(
        configure(with(configuration(""), false, true), &devices[..11]),
        invalid,
        "Mismatched",
    );
    let shut_down = |mut graph, devices| rewrite_shutdown(&mut graph, devices);
    assert_fails(
        shut_down(with(HostOp::ShutdownSystem, false, true), devices),
        Code::Internal,
        "non-control edge",
    );
    assert_fails(
        shut_down(with(HostOp::ShutdownSystem, false, false), &[]),
        Code::Internal,
        "set of devices",
    );
}

#[test]
fn the_topology_has_each_hosts_devices_as_jax_lists_them() {
    for slice in ["v3-32", "v4-32", "v5e-16", "tpu7x-16", "v5p-256"] {
        let (mut cluster, mut machine) = cluster(slice, &[], &[]);
        cluster.start(&mut machine).unwrap();
        let (topology, hardware) = (cluster.topology().unwrap(), machine.hardware());
        let devices = hardware.devices(Processes::PerBlock(hardware.host_block())).unwrap();
        let listed =
            devices.iter().map(|it| [it.coords[0], it.coords[1], it.coords[2], it.core_on_chip]);
        assert!(topology.devices().eq(listed), "{slice}");
        let hosts = hardware.host_count() as usize;
        assert_eq!(topology.check_cluster(hosts, devices.len() / hosts), Ok(()));
        assert_fails(
            topology.check_cluster(hosts + 1, 4),
            Code::InvalidArgument,
            "but the cluster has",
        );
    }
}

#[test]
fn a_system_can_be_configured_again_but_shut_down_only_once() {
    let (mut cluster, mut machine) = cluster("v5e-16", &[], &[]);
    assert_fails(cluster.shut_down(&mut machine), Code::FailedPrecondition, "not been initialized");
    for _ in 0..2 {
        assert_eq!(cluster.start(&mut machine), Ok(()));
    }
    assert_eq!(cluster.shut_down(&mut machine), Ok(()));
    assert_fails(cluster.shut_down(&mut machine), Code::FailedPrecondition, "not been initialized");
    assert_eq!(cluster.start(&mut machine), Ok(()));
}

#[test]
fn faults_stop_a_system_from_starting() {
    let starts_with = |faults| start("v4-32", faults, &[]);
    assert!((5.0..5.01).contains(&starts_with(&[]).unwrap().seconds()));
    assert!(
        (15.0..15.01)
            .contains(&starts_with(&["kind=host_slow,host=2,factor=3"]).unwrap().seconds())
    );
    assert_fails(
        starts_with(&["kind=chip_down,chip=5"]),
        Code::Internal,
        "Host 1 has 3 TPU chips but host 0 has 4",
    );
    assert_fails(
        starts_with(&["kind=host_down,host=2"]),
        Code::Unavailable,
        "task:2 cannot be reached",
    );
    assert_fails(
        starts_with(&["kind=host_slow,host=3,factor=5"]),
        Code::DeadlineExceeded,
        "20 s: the chips of host 3",
    );
    assert_fails(
        start("v5e-8", &["kind=chip_down,chip=5"], &[]),
        Code::InvalidArgument,
        "the topology 2x4 has 8",
    );
}

#[test]
fn the_system_ops_check_their_inputs() {
    let run = |faults: &[&str], configured: bool, first: HostOp, second: HostOp| {
        let (cluster, mut machine) = cluster("v4-16", faults, &[]);
        let mut graph = Graph::default();
        if configured {
            let hosts = ["/task:0", "/task:0"]
                .map(|task| graph.add(Node::new("count", HostOp::DisconnectHost, &name(task))));
            graph.add(
                node("configure", HostOp::Configure { whole_mesh_compilations: false })
                    .taking(hosts.map(|it| it.output(0))),
            );
        }
        let inputs = ["/task:0", "/task:1"]
            .map(|task| graph.add(Node::new("first", first.clone(), &name(task))).output(0));
        graph.add(node("second", second).taking(inputs));
        cluster.run_on_each_slice(&graph, &mut machine).outcome
    };
    let ids = || HostOp::InitializeHost {
        whole_mesh_compilations: false,
        cancellation_closes_chips: None,
    };
    let wait = || HostOp::WaitForSystem { timeout: SimTime::from_seconds(20.0) };
    let configure = HostOp::Configure { whole_mesh_compilations: false };
    assert_eq!(run(&[], true, ids(), wait()), Ok(()));
    assert_fails(run(&[], false, ids(), configure), Code::InvalidArgument, "should be a scalar");
    assert_fails(
        run(&[], true, HostOp::DisconnectHost, wait()),
        Code::InvalidArgument,
        "should be a vector",
    );
    assert_fails(
        run(&[], false, ids(), wait()),
        Code::FailedPrecondition,
        "The TPU system has not been initialized.",
    );
    let uneven = run(&["kind=chip_down,chip=7"], true, ids(), wait());
    assert_fails(uneven, Code::Internal, "Host 1 has 3 TPU devices but host 0 has 4");
    assert_fails(
        run(&[], false, HostOp::DisconnectHost, configuration("")),
        Code::Internal,
        "must be rewritten",
    );
}

#[test]
fn a_client_tries_again_until_its_timeout() {
    let fault = ["kind=host_down,host=1,repair=30s"];
    let waiting = |timeout| start("v4-16", &fault, &[("init_retry_timeout", timeout)]);
    assert!((35.0..35.01).contains(&waiting("1min").unwrap().seconds()));
    assert_fails(waiting("29s"), Code::Unavailable, "host 1 is down");

    let mut options = ClientOptions::new("v4-16".parse().unwrap());
    options.faults.push(fault[0].parse().unwrap());
    assert_fails(Client::new(options.clone()), Code::Unavailable, "host 1 is down");
    options.hosts.set("init_retry_timeout", "1min").unwrap();
    assert!(
        Client::new(options).unwrap().record().unwrap().metric("startup_seconds").unwrap() > 35.0
    );
}

#[test]
fn any_error_is_retried_without_backing_off() {
    let attempts = |timeout: f64, code: Code| {
        let mut count = 0;
        let outcome = retry_until(SimTime::from_seconds(timeout), || {
            count += 1;
            (Err(Error::new(code, "no")), SimTime::ZERO)
        });
        (count, outcome.is_ok())
    };
    assert_eq!(attempts(0.0, Code::Unavailable), (1, false));
    assert_eq!(attempts(1e-3, Code::InvalidArgument), (101, false));
    assert_eq!(attempts(1.0, Code::AlreadyExists), (1, true));
}
