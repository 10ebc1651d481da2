//! A machine's hosts as a cluster: starting it, giving it programs, and shutting it down.

use itertools::Itertools;
use tpusim_core::{Bytes, Hardware, HostId, Machine, Placement, SimTime};
use tpusim_ir::DeviceName;

use super::discovery::{SYSTEM, TPU};
use super::execute::execute;
use super::replicate::PROGRAM;
use super::system::ChipInitTime;
use super::{
    Configuration, Execution, Graph, HostOp, HostSettings, Node, TopologyProto, replicate_compile,
    rewrite_configure, rewrite_shutdown,
};
use crate::{Code, Error, Record, Result};

/// Each slice is a TPU system of its own, and they start side by side.
pub struct Cluster {
    settings: HostSettings,
    /// Those of one slice.
    devices: Vec<DeviceName>,
    /// Of the first slice, once it has started.
    topology: Option<TopologyProto>,
    startup: SimTime,
    bytes_shipped: Bytes,
}

/// One attempt to start every slice.
pub struct Boot {
    pub graph: Graph,
    /// Of the first slice that failed, or else the slowest.
    pub execution: Execution,
}

impl Cluster {
    pub fn new(hardware: &Hardware, settings: HostSettings) -> Self {
        let devices_per_host = hardware.host_block().len() * hardware.chip().devices_per_chip;
        let (cpu, system, tpu) =
            ["CPU", SYSTEM, TPU].map(|kind| host(0).with_device(kind, 0)).into();
        let of_host = |task| {
            let on_host = move |device: &DeviceName, id| DeviceName {
                task: Some(task),
                id: Some(id),
                ..device.clone()
            };
            let tpus = (0..devices_per_host).map(|id| on_host(&tpu, id)).collect_vec();
            [on_host(&cpu, 0), on_host(&system, 0)].into_iter().chain(tpus)
        };
        let devices = (0..hardware.host_count() / hardware.slices()).flat_map(of_host).collect();
        Self { settings, devices, topology: None, startup: SimTime::ZERO, bytes_shipped: Bytes(0) }
    }

    /// The devices of one slice's hosts.
    pub fn devices(&self) -> &[DeviceName] {
        &self.devices
    }

    pub fn topology(&self) -> Option<&TopologyProto> {
        self.topology.as_ref()
    }

    /// Starts the system, trying again until `init_retry_timeout`. It may have been running. The
    /// machine's clock moves only while attempts fail, so that faults count from the first launch.
    pub fn start(&mut self, machine: &mut Machine) -> Result<()> {
        let (started, timeout) = (machine.now(), self.settings.init_retry_timeout);
        retry_until(timeout, || {
            let Boot { graph, execution } = match self.boot(machine) {
                Ok(boot) => boot,
                Err(error) => return (Err(error), timeout),
            };
            if execution.outcome.is_ok() {
                let (last, _) = graph.nodes().last().expect("the graph has nodes");
                self.startup += execution.end + (machine.now() - started);
                let topology =
                    TopologyProto::read(execution.bytes(last.output(0)).unwrap_or_default());
                return (topology.map(|it| self.topology = Some(it)), SimTime::ZERO);
            }
            // Until a fault ends, every attempt fails alike.
            let unchanged =
                machine.next_change().map_or(timeout, |at| at.saturating_sub(machine.now()));
            let left = (started + timeout).saturating_sub(machine.now());
            let spent = execution.end.max(unchanged.min(left));
            machine.idle(spent);
            (execution.outcome, spent)
        })
    }

    /// One attempt to start the system.
    pub fn boot(&self, machine: &mut Machine) -> Result<Boot> {
        let configuration = Configuration {
            embedding_config: String::new(),
            whole_mesh_compilations: false,
            cancellation_closes_chips: None,
            startup_timeout: self.settings.startup_timeout,
        };
        let mut graph = Graph::default();
        graph.add(Node::new(
            "topology",
            HostOp::ConfigureSystem(configuration),
            &DeviceName::default(),
        ));
        rewrite_configure(&mut graph, &self.devices)?;
        Ok(Boot { execution: self.run_on_each_slice(&graph, machine), graph })
    }

    pub fn shut_down(&mut self, machine: &mut Machine) -> Result<()> {
        let mut graph = Graph::default();
        graph.add(Node::new("shutdown", HostOp::ShutdownSystem, &DeviceName::default()));
        rewrite_shutdown(&mut graph, &self.devices)?;
        self.topology = None;
        self.run_on_each_slice(&graph, machine).outcome
    }

    /// Runs a graph whose tasks are one slice's hosts.
    pub fn run_on_each_slice(&self, graph: &Graph, machine: &mut Machine) -> Execution {
        let hardware = machine.hardware().clone();
        machine.world_mut().insert_resource(ChipInitTime(self.settings.chip_init_time));
        let first_hosts = (0..hardware.host_count())
            .step_by((hardware.host_count() / hardware.slices()) as usize);
        let executions =
            first_hosts.map(|first| execute(graph, machine.world_mut(), &hardware, HostId(first)));
        let worst = executions.min_by_key(|it| {
            (it.outcome.is_ok(), it.outcome.is_ok().then_some(std::cmp::Reverse(it.end)))
        });
        worst.expect("there is a slice")
    }

    /// Gets a program of `ops` ops to the hosts of `placement`, which adds to the start-up time.
    pub fn compile(
        &mut self,
        machine: &mut Machine,
        placement: &Placement,
        ops: usize,
    ) -> Result<()> {
        let hardware = machine.hardware().clone();
        let hosts =
            placement.devices().iter().map(|&device| hardware.host_of(hardware.chip_of(device)).0);
        let mut graph = self.launch_graph(&hosts.sorted().dedup().collect_vec(), ops);
        if self.settings.replicate_compile {
            replicate_compile(&mut graph);
        }
        let execution = execute(&graph, machine.world_mut(), &hardware, HostId(0));
        execution.outcome?;
        self.startup += execution.end;
        self.bytes_shipped.0 += execution.bytes_sent.0;
        Ok(())
    }

    fn launch_graph(&self, tasks: &[u32], ops: usize) -> Graph {
        let (time, size) = self.settings.compilation(ops);
        let (mut graph, cpu) = (Graph::default(), host(tasks[0]).with_device("CPU", 0));
        let compile = graph.add(Node::new("compile", HostOp::Compile { time, size }, &cpu));
        graph.add(
            Node::new("compile_succeeded", HostOp::AssertCompiled, &cpu)
                .taking([compile.output(0)]),
        );
        for &task in tasks {
            let execute = Node::new(
                format!("execute_{task}"),
                HostOp::Execute,
                &host(task).with_device(TPU, 0),
            );
            graph.add(execute.taking([compile.output(PROGRAM)]));
        }
        graph
    }

    /// The time that starting and compiling have taken, and the bytes of programs shipped.
    pub fn startup(&self) -> (SimTime, Bytes) {
        (self.startup, self.bytes_shipped)
    }

    /// Adds [`Self::startup`] to a record, with what it assumes.
    pub fn report(&self, record: &mut Record) {
        record.set_metric("startup_seconds", self.startup.seconds());
        record.set_metric("program_shipped_bytes", self.bytes_shipped.0);
        record.assumptions.push(self.settings.assumption());
    }
}

fn host(task: u32) -> DeviceName {
    DeviceName {
        job: Some("worker".into()),
        replica: Some(0),
        task: Some(task),
        ..DeviceName::default()
    }
}

/// Repeats `attempt`, which also says how long it took, as XLA's TPU client does: whatever the
/// error, without backing off, until `timeout` has passed. With a timeout of zero it tries once.
pub fn retry_until(
    timeout: SimTime,
    mut attempt: impl FnMut() -> (Result<()>, SimTime),
) -> Result<()> {
    let (pause, mut elapsed) = (SimTime::from_seconds(10e-6), SimTime::ZERO);
    loop {
        match attempt() {
            (Ok(()) | Err(Error { code: Code::AlreadyExists, .. }), _) => return Ok(()),
            (Err(error), took) if took >= timeout.saturating_sub(elapsed) => return Err(error),
            (Err(_), took) => elapsed += took + pause,
        }
    }
}
