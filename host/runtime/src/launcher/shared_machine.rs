//! A machine that several processes share: it holds their data and runs their launches.

use std::sync::{Arc, Weak};
use std::time::Duration;

use itertools::{Itertools, izip};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tpusim_core::{DeviceId, Processes};
use tpusim_eval::{Host, Shard};
use tpusim_ir::TensorType;

use super::rendezvous::{Arrival, Rendezvous};
use super::wire::{Action, Array, Reply, Request, Wire, unexpected};
use crate::backend::convert;
use crate::engine::{Engine, Loaded};
use crate::{ClientOptions, CompileOptions, Error, Program, Result, Task};

pub(super) struct SharedMachine {
    pub engine: Engine,
    processes: Processes,
    /// By task.
    holdings: Vec<Mutex<Holdings>>,
    /// By fingerprint, so that a program is compiled once for all the tasks.
    programs: Mutex<FxHashMap<u64, Weak<Spanning>>>,
    rendezvous: Rendezvous<Entry, Arrays>,
}

#[derive(Default)]
struct Holdings {
    next_id: u64,
    items: FxHashMap<u64, Item>,
}

#[derive(Clone)]
enum Item {
    Shard(Shard),
    Program(Arc<Spanning>),
}

struct Spanning {
    loaded: Loaded,
    tasks: Arc<[u32]>,
    /// For each position, its task's index in `tasks`.
    owners: Vec<usize>,
}

/// By parameter or result, then by device.
type Arrays = Vec<Vec<Shard>>;

/// What a task brings to a launch.
struct Entry {
    arguments: Arrays,
    callbacks: Arc<Mutex<Wire>>,
}

impl SharedMachine {
    pub fn new(options: &ClientOptions, task: &Task, timeout: Duration) -> Result<Self> {
        let hardware = task.hardware(&options.hardware)?;
        let tasks = task.count(&hardware);
        Ok(Self {
            engine: Engine::new(ClientOptions { hardware, ..options.clone() })?,
            processes: task.processes(),
            holdings: (0..tasks).map(|_| Mutex::default()).collect(),
            programs: Mutex::default(),
            rendezvous: Rendezvous::new(tasks, timeout),
        })
    }

    pub fn end(&self, task: u32) {
        self.rendezvous.end(task);
        self.holdings[task as usize].lock().items.clear();
    }

    /// Answers one connection's requests until it closes.
    pub fn serve(&self, task: u32, wire: Wire) -> Result<()> {
        let wire = Arc::new(Mutex::new(wire));
        loop {
            let (request, bytes) = wire.lock().receive()?;
            match Error::catch(|| self.answer(task, request, &bytes, &wire)) {
                Ok((reply, bytes)) => wire.lock().send(&Ok::<_, Error>(reply), &bytes)?,
                Err(error) => wire.lock().send(&Err::<Reply, _>(error), &[])?,
            }
        }
    }

    fn answer(
        &self,
        task: u32,
        request: Request,
        bytes: &[u8],
        wire: &Arc<Mutex<Wire>>,
    ) -> Result<(Reply, Vec<u8>)> {
        let holdings = &self.holdings[task as usize];
        let release =
            || request.released.iter().for_each(|id| drop(holdings.lock().items.remove(id)));
        if !matches!(request.action, Action::Launch { .. }) {
            release();
        }
        let hold = |item| holdings.lock().hold(item);
        let reply = match request.action {
            Action::Store(array) => Reply::Held(hold(Item::Shard(array.shard(bytes)?))),
            Action::Fetch(id) => {
                let shard = holdings.lock().shard(id)?;
                return Array::of(&shard).map(|(array, bytes)| (Reply::Array(array), bytes));
            }
            Action::Load(options) => Reply::Held(hold(Item::Program(self.load(bytes, &options)?))),
            Action::Launch { program, arguments } => {
                let Some(Item::Program(program)) = holdings.lock().items.get(&program).cloned()
                else {
                    return unexpected();
                };
                let arguments = convert(arguments, |id| holdings.lock().shard(id))?;
                release();
                let results =
                    self.launch(task, &program, Entry { arguments, callbacks: wire.clone() })?;
                Reply::Results(convert(results, |shard| Ok(hold(Item::Shard(shard))))?)
            }
            Action::Post { shard, key, device } => {
                self.rendezvous.post(key, device, holdings.lock().shard(shard)?);
                Reply::Held(shard)
            }
            Action::Collect { key, device, from_device } => {
                let sender = self.task_of(DeviceId(from_device));
                Reply::Held(hold(Item::Shard(self.rendezvous.collect(task, key, device, sender)?)))
            }
            Action::Command(command) => Reply::Answer(self.engine.lock().command(command)?),
        };
        Ok((reply, Vec::new()))
    }

    fn task_of(&self, device: DeviceId) -> u32 {
        self.engine.hardware().device(device, self.processes).process
    }

    fn load(&self, source: &[u8], options: &CompileOptions) -> Result<Arc<Spanning>> {
        let (mut programs, fingerprint) =
            (self.programs.lock(), Program::fingerprint_of(source, options));
        if let Some(known) = programs.get(&fingerprint).and_then(Weak::upgrade) {
            return Ok(known);
        }
        // The task has held it to the chip's limits, which its own environment may have raised.
        let program = Program::compile_any_size(source, self.engine.hardware(), options)?;
        let by_position =
            program.devices().iter().map(|&device| self.task_of(device)).collect_vec();
        let tasks: Arc<[u32]> = by_position.iter().copied().sorted().dedup().collect();
        let owners =
            by_position.iter().map(|task| tasks.partition_point(|other| other < task)).collect();
        let spanning =
            Arc::new(Spanning { loaded: self.engine.load(Arc::new(program))?, tasks, owners });
        if programs.len() == programs.capacity() {
            programs.retain(|_, program| program.strong_count() > 0);
        }
        programs.insert(fingerprint, Arc::downgrade(&spanning));
        Ok(spanning)
    }

    fn launch(&self, task: u32, program: &Spanning, entry: Entry) -> Result<Arrays> {
        let run = |entries| self.run(program, entries);
        match *program.tasks {
            [only] if only == task => run(vec![entry]).map(|mut results| results.remove(0)),
            _ if program.tasks.contains(&task) => {
                let arrival = Arrival {
                    program: program.loaded.program.clone(),
                    tasks: program.tasks.clone(),
                };
                self.rendezvous.meet(task, arrival, entry, run)
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Evaluates once for all the tasks, and returns each one's part of the results.
    fn run(
        &self,
        Spanning { loaded, owners, tasks }: &Spanning,
        entries: Vec<Entry>,
    ) -> Result<Vec<Arrays>> {
        let (mut parts, wires): (Vec<_>, Vec<_>) =
            entries.into_iter().map(|it| (it.arguments.into_iter(), it.callbacks)).unzip();
        let gather = |_| {
            let mut of_task =
                parts.iter_mut().map(|it| it.next().unwrap_or_default().into_iter()).collect_vec();
            owners.iter().map(|&owner| of_task[owner].next().map_or_else(unexpected, Ok)).collect()
        };
        let arguments =
            loaded.program.compiled.parameters.iter().map(gather).collect::<Result<_>>()?;
        let results = self.engine.run(loaded, arguments, &mut Callbacks { owners, wires })?;

        let mut scattered = vec![vec![Vec::new(); results.len()]; tasks.len()];
        for (index, shards) in results.into_iter().enumerate() {
            izip!(owners, shards).for_each(|(&owner, shard)| scattered[owner][index].push(shard));
        }
        Ok(scattered)
    }
}

impl Holdings {
    fn hold(&mut self, item: Item) -> u64 {
        self.next_id += 1;
        self.items.insert(self.next_id, item);
        self.next_id
    }

    fn shard(&self, id: u64) -> Result<Shard> {
        match self.items.get(&id) {
            Some(Item::Shard(shard)) => Ok(shard.clone()),
            _ => Err(Error::invalid("this process has left the slice")),
        }
    }
}

/// Passes each host callback to the process that has its device.
struct Callbacks<'a> {
    owners: &'a [usize],
    wires: Vec<Arc<Mutex<Wire>>>,
}

impl Callbacks<'_> {
    fn ask(&self, position: usize, question: Reply, bytes: &[u8]) -> Result<(Array, Vec<u8>)> {
        let mut wire = self.wires[self.owners[position]].lock();
        wire.send(&Ok::<_, Error>(question), bytes)?;
        let (answer, bytes) = wire.receive::<Result<Array>>()?;
        Ok((answer?, bytes))
    }
}

impl Host for Callbacks<'_> {
    fn send(&mut self, channel: i64, position: usize, data: Shard) -> Result<(), String> {
        let ask = |(array, bytes): (_, Vec<u8>)| {
            self.ask(position, Reply::Send { channel, position, array }, &bytes)
        };
        Array::of(&data).and_then(ask).map(drop).map_err(|error| error.message)
    }

    fn recv(&mut self, channel: i64, position: usize, ty: &TensorType) -> Result<Shard, String> {
        let answer =
            self.ask(position, Reply::Recv { channel, position, array: Array::of_type(ty) }, &[]);
        answer.and_then(|(array, bytes)| array.shard(&bytes)).map_err(|error| error.message)
    }
}
