//! A program loaded on a client's devices, and what a launch does before it runs: it checks its
//! arguments, takes those that are donated, and charges its results.

use std::sync::{Arc, OnceLock};

use itertools::{Itertools, izip};
use tpusim_compiler::Placed;
use tpusim_core::DeviceId;
use tpusim_eval::{Host, NoHost};
use tpusim_ir::{DType, MemoryKind};

use crate::backend::{Data, Runner, convert};
use crate::buffer::{Cell, Contents, Shape};
use crate::device_thread::DeviceThread;
use crate::{Buffer, Client, Error, Event, Place, Program, Result, hbm};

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

        let thread = self.client.thread();
        let spans_processes = self.positions.len() < self.program.devices().len();
        let calls_back = options.host.is_some();
        let is_quick = !calls_back
            && !spans_processes
            && !self.client.options().pace
            && self.program.is_quick();
        let cells = |_| self.positions.iter().map(|_| Cell::default()).collect();
        let outputs: Cells = self.results.iter().map(cells).collect();
        let job = Job {
            runner: self.runner.clone(),
            inputs,
            outputs: outputs.clone(),
            host: options.host,
        };
        let done = match DeviceThread::is_current() || (is_quick && thread.is_idle()) {
            true => Event::finished(job.run()),
            false => thread.submit(calls_back, move || job.run()),
        };

        let of_device = |(local, (device, addresses)): (usize, (DeviceId, Vec<u64>))| {
            let buffer =
                |(shape, placed, cells, address): (&Arc<Shape>, &Placed, &Vec<Cell>, u64)| {
                    let contents =
                        Contents { data: cells[local].clone(), ready: done.clone(), address };
                    Buffer::new(
                        &self.client,
                        Place { device, memory: placed.memory },
                        shape.clone(),
                        contents,
                    )
                };
            izip!(&self.results, &compiled.results, &outputs, addresses).map(buffer).collect()
        };
        let outputs = self.local_devices().zip(addresses).enumerate().map(of_device).collect();
        Ok(Launch { outputs, done })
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
        let in_hbm = |placed: &Placed| placed.memory == MemoryKind::Device;

        let mut memory = self.client.memory();
        for device in self.local_devices() {
            let new = izip!(&compiled.results, &is_new)
                .filter(|(placed, is_new)| **is_new && in_hbm(placed));
            let free = memory
                .of(device)
                .check_buffers(new.map(|(placed, _)| placed.bytes), self.client.coords(device))?;
            hbm::check_temporaries(&module.name, compiled.memory.temporaries, free)?;
        }
        let of_device = |(buffers, device): (&Vec<&Buffer>, DeviceId)| {
            let hbm = memory.of(device);
            let mut addresses = vec![None; self.results.len()];
            for (buffer, result) in
                izip!(buffers, aliases).filter_map(|(buffer, alias)| Some((buffer, (*alias)?)))
            {
                addresses[result] = buffer.contents.lock().take().map(|donated| donated.address);
                if addresses[result].is_some() && buffer.place().memory == MemoryKind::Device {
                    hbm.release(buffer.size());
                }
            }
            compiled
                .results
                .iter()
                .filter(|placed| in_hbm(placed))
                .for_each(|placed| hbm.allocate(placed.bytes));
            hbm.peak_reserved = hbm.peak_reserved.max(compiled.memory.temporaries);
            let address = |(taken, shape): (Option<u64>, &Arc<Shape>)| {
                taken.unwrap_or_else(|| self.client.new_address(shape.size))
            };
            izip!(addresses, &self.results).map(address).collect()
        };
        Ok((inputs, arguments.iter().zip(self.local_devices()).map(of_device).collect()))
    }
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

/// A launch, ready to run.
struct Job {
    runner: Arc<Runner>,
    inputs: Cells,
    outputs: Cells,
    host: Option<Box<dyn Host + Send>>,
}

impl Job {
    fn run(mut self) -> Result<()> {
        let results = Error::catch(|| {
            let arguments = convert(std::mem::take(&mut self.inputs), take)?;
            self.runner.run(arguments, self.host.as_deref_mut().unwrap_or(&mut NoHost))
        });
        let fill = |cell: &Cell, data: Result<Data>| drop(cell.set(data));
        match results {
            Ok(results) => {
                let pairs = izip!(self.outputs.iter().flatten(), results.into_iter().flatten());
                pairs.for_each(|(cell, shard)| fill(cell, Ok(shard)));
                Ok(())
            }
            Err(error) => {
                self.outputs.iter().flatten().for_each(|cell| fill(cell, Err(error.clone())));
                Err(error)
            }
        }
    }
}

/// Moves the data out of a cell that nothing else holds, so that it can be written in place.
fn take(cell: Cell) -> Result<Data> {
    let data =
        Arc::try_unwrap(cell).map_or_else(|shared| shared.get().cloned(), OnceLock::into_inner);
    // Launches run in order, so only one from inside a host callback can be ahead of its argument.
    data.unwrap_or_else(|| {
        Err(Error::invalid("a host callback used an array that waits for the callback"))
    })
}
