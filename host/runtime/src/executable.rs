//! A program loaded on a client's devices, and what a launch does before it runs: it checks its
//! arguments, takes those that are donated, and charges its results.

mod job;

use std::sync::Arc;

use itertools::{Itertools, izip};
use tpusim_compiler::Placed;
use tpusim_core::DeviceId;
use tpusim_eval::Host;
use tpusim_ir::{DType, MemoryKind};

use crate::backend::Runner;
use crate::buffer::{Cell, Contents, Shape};
use crate::device_thread::DeviceThread;
use crate::{Buffer, Client, Error, Event, MemoryStats, Place, Program, Result, hbm};
use job::Job;

/// By parameter or result, then by device.
type Cells = Vec<Vec<Cell>>;

pub struct Executable {
    client: Client,
    program: Arc<Program>,
    runner: Arc<Runner>,
    /// The positions of the program's devices that belong to this process.
    positions: Vec<usize>,
    results: Vec<Arc<Shape>>,
}

#[derive(Default)]
pub struct LaunchOptions {
    /// Parameters whose buffers are not donated this time, although the program asks for them.
    pub kept: Vec<usize>,
    /// Answers the program's transfers to and from the host.
    pub host: Option<Box<dyn Host + Send>>,
}

pub struct Launch {
    /// For each local device, its part of each result. They can be passed on before they are ready.
    pub outputs: Vec<Vec<Buffer>>,
    pub done: Event,
}

impl Executable {
    pub(crate) fn new(client: &Client, program: Arc<Program>) -> Result<Self> {
        let shape = |placed: &Placed| {
            Arc::new(Shape {
                ty: placed.tile.clone(),
                layout: placed.layout.clone(),
                size: placed.bytes,
            })
        };
        Ok(Self {
            client: client.clone(),
            positions: program
                .devices()
                .iter()
                .positions(|&id| client.is_addressable(id))
                .collect(),
            results: program.compiled.results.iter().map(shape).collect(),
            runner: Arc::new(client.backend().load(&program)?),
            program,
        })
    }

    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    pub fn local_positions(&self) -> &[usize] {
        &self.positions
    }

    /// The devices whose arguments a launch takes, in order.
    pub fn local_devices(&self) -> impl Iterator<Item = DeviceId> {
        self.positions.iter().map(|&position| self.program().devices()[position])
    }

    /// Launches the program and waits for it.
    pub fn run(&self, arguments: &[Vec<&Buffer>]) -> Result<Vec<Vec<Buffer>>> {
        let launch = self.launch(arguments, LaunchOptions::default())?;
        launch.done.wait().map(|()| launch.outputs)
    }

    /// Starts the program. `arguments` has, for each local device, its part of each parameter.
    pub fn launch(&self, arguments: &[Vec<&Buffer>], options: LaunchOptions) -> Result<Launch> {
        let compiled = &self.program().compiled;
        let mut aliases = compiled.aliases.clone();
        for &index in &options.kept {
            aliases.get_mut(index).into_iter().for_each(|alias| *alias = None);
        }
        self.check(arguments, &aliases)?;
        let (inputs, addresses) = self.exchange(arguments, &aliases)?;

        let cells = |_| self.positions.iter().map(|_| Cell::default()).collect();
        let cells: Cells = self.results.iter().map(cells).collect();
        let runner = self.runner.clone();
        let done = self.start(Job { runner, inputs, outputs: cells.clone(), host: options.host });

        let mut outputs = Vec::with_capacity(self.positions.len());
        for (local, (device, addresses)) in self.local_devices().zip(addresses).enumerate() {
            let parts = izip!(&self.results, &compiled.results, &cells, addresses);
            let buffers = parts.map(|(shape, placed, cells, address)| {
                let place = Place { device, memory: placed.memory };
                let contents =
                    Contents { data: cells[local].clone(), ready: done.clone(), address };
                Buffer::new(&self.client, place, shape.clone(), contents)
            });
            outputs.push(buffers.collect());
        }
        Ok(Launch { outputs, done })
    }

    /// Runs a job here if it is quick and nothing is ahead of it, and otherwise queues it.
    fn start(&self, job: Job) -> Event {
        let (thread, calls_back) = (self.client.thread(), job.host.is_some());
        let spans_processes = self.positions.len() < self.program.devices().len();
        let may_wait = calls_back || spans_processes || self.client.options().pace;
        let is_quick = !may_wait && self.program.is_quick();
        match DeviceThread::is_current() || (is_quick && thread.is_idle()) {
            true => Event::finished(job.run()),
            false => thread.submit(calls_back, move || job.run()),
        }
    }

    fn check(&self, arguments: &[Vec<&Buffer>], aliases: &[Option<usize>]) -> Result<()> {
        self.client.check_open()?;
        let (name, parameters) = (&self.program().module.name, &self.program().compiled.parameters);
        if arguments.len() != self.positions.len() {
            let (given, needed) = (arguments.len(), self.positions.len());
            return Err(Error::invalid(format!(
                "{name} got arguments for {given} devices, but runs on {needed}"
            )));
        }
        for (buffers, device) in arguments.iter().zip(self.local_devices()) {
            if buffers.len() != parameters.len() {
                let (given, needed) = (buffers.len(), parameters.len());
                return Err(Error::invalid(format!(
                    "Execution supplied {given} buffers but compiled program expected {needed} buffers"
                )));
            }
            for (index, (buffer, parameter)) in izip!(buffers, parameters).enumerate() {
                let suits = *buffer.ty() == parameter.tile || parameter.tile.dtype == DType::Token;
                if !suits
                    || buffer.place().device != device
                    || !buffer.client().is_same(&self.client)
                {
                    return Err(Error::invalid(format!(
                        "argument {index} of {name} is a {buffer:?}, not a {} on device {device} of this client",
                        parameter.tile
                    )));
                }
            }
            check_donations(buffers, aliases)?;
        }
        Ok(())
    }

    /// Takes the arguments' data and charges the results, or changes nothing. Returns the data by
    /// parameter, and the results' addresses by device.
    fn exchange(
        &self,
        arguments: &[Vec<&Buffer>],
        aliases: &[Option<usize>],
    ) -> Result<(Cells, Vec<Vec<u64>>)> {
        let Program { module, compiled, .. } = &**self.program();
        let mut inputs = vec![Vec::with_capacity(arguments.len()); aliases.len()];
        for buffers in arguments {
            izip!(&mut inputs, buffers)
                .try_for_each(|(cells, buffer)| buffer.live().map(|it| cells.push(it.data)))?;
        }
        let mut is_new = vec![true; self.results.len()];
        aliases.iter().flatten().for_each(|&result| is_new[result] = false);

        let mut memory = self.client.memory();
        for device in self.local_devices() {
            let new = izip!(&compiled.results, &is_new)
                .filter(|(placed, is_new)| **is_new && in_hbm(placed));
            let free = memory
                .of(device)
                .check_buffers(new.map(|(placed, _)| placed.bytes), self.client.coords(device))?;
            hbm::check_temporaries(&module.name, compiled.memory.temporaries, free)?;
        }
        let of_devices = izip!(arguments, self.local_devices());
        let addresses =
            of_devices.map(|(buffers, device)| self.charge(buffers, aliases, memory.of(device)));
        Ok((inputs, addresses.collect()))
    }

    /// Takes one device's donated buffers, and charges its results. Returns their addresses.
    fn charge(
        &self,
        buffers: &[&Buffer],
        aliases: &[Option<usize>],
        hbm: &mut MemoryStats,
    ) -> Vec<u64> {
        let compiled = &self.program.compiled;
        let mut donated = vec![None; self.results.len()];
        for (buffer, &alias) in izip!(buffers, aliases) {
            let Some(result) = alias else { continue };
            donated[result] = buffer.contents.lock().take().map(|contents| contents.address);
            if donated[result].is_some() && buffer.place().memory == MemoryKind::Device {
                hbm.release(buffer.size());
            }
        }
        compiled.results.iter().filter(|it| in_hbm(it)).for_each(|it| hbm.allocate(it.bytes));
        hbm.peak_reserved = hbm.peak_reserved.max(compiled.memory.temporaries);
        izip!(donated, &self.results)
            .map(|(address, shape)| address.unwrap_or_else(|| self.client.new_address(shape.size)))
            .collect()
    }
}

fn in_hbm(placed: &Placed) -> bool {
    placed.memory == MemoryKind::Device
}

/// A donated buffer may be overwritten, so it cannot be another argument too.
fn check_donations(buffers: &[&Buffer], aliases: &[Option<usize>]) -> Result<()> {
    if aliases.iter().all(Option::is_none) {
        return Ok(());
    }
    let uses =
        buffers.iter().enumerate().map(|(index, &buffer)| (std::ptr::from_ref(buffer), index));
    for ((first, earlier), (second, later)) in uses.sorted_unstable().tuple_windows() {
        let problem = match (first == second, aliases[earlier], aliases[later]) {
            (true, Some(_), Some(_)) => "donate the same buffer twice in Execute()",
            (true, Some(_), None) => {
                "use a buffer that was previously donated in the same call to Execute()"
            }
            (true, None, Some(_)) => "donate a buffer which is used by the same call to Execute()",
            _ => continue,
        };
        return Err(Error::invalid(format!(
            "Attempt to {problem} (flattened argument {later}, first use: {earlier})."
        )));
    }
    Ok(())
}
