//! The launcher: the process that starts a command and owns the one record of all that it runs.
//!
//! A process with a whole machine of its own reports to the launcher as it goes, so the record
//! survives a crash. Processes that share a slice are its tasks, and the launcher has their machine.

mod link;
mod rendezvous;
mod reporter;
mod reports;
mod shared_machine;
mod socket;
mod wire;

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tpusim_reports::Record;

use crate::device_thread::STACK_BYTES;
use crate::{ClientOptions, Code, Error, Result, Task};
pub(crate) use link::{Held, Link};
pub(crate) use reporter::Reporter;
use reports::Received;
use shared_machine::SharedMachine;
use socket::Listener;
pub(crate) use wire::unexpected;
use wire::{Hello, Wire};

pub struct Launcher {
    server: Arc<Server>,
    /// The acceptor owns it, so it is gone if that fails.
    listener: Weak<Listener>,
    acceptor: JoinHandle<io::Result<()>>,
}

struct Server {
    options: ClientOptions,
    host_timeout: Duration,
    connections: Mutex<Vec<(UnixStream, JoinHandle<()>)>>,
    machines: Mutex<Vec<Sharing>>,
    received: Mutex<Vec<Received>>,
}

struct Sharing {
    /// The tasks that have joined, whether or not they have since ended.
    tasks: Vec<Task>,
    machine: Arc<SharedMachine>,
}

impl Launcher {
    /// Fails at once on options that no client could start with. A task waits `host_timeout` for
    /// the others at each launch.
    pub fn start(mut options: ClientOptions, host_timeout: Duration) -> Result<Self> {
        options.check()?;
        let unavailable = |error| {
            Error::new(Code::Unavailable, format!("no local socket can be opened: {error}"))
        };
        let listener = Arc::new(Listener::bind().map_err(unavailable)?);
        options.launcher = Some(listener.address().to_owned());
        let (connections, machines, received) = Default::default();
        let server = Arc::new(Server { options, host_timeout, connections, machines, received });
        Ok(Self {
            server: server.clone(),
            listener: Arc::downgrade(&listener),
            acceptor: std::thread::spawn(move || server.accept_all(&listener)),
        })
    }

    /// The options for the command's clients.
    pub fn options(&self) -> &ClientOptions {
        &self.server.options
    }

    /// The record of all that has been reported; `None` if no client ever started.
    pub fn finish(self) -> Option<Record> {
        let server = self.server;
        for sharing in server.machines.lock().iter() {
            sharing.machine.engine.interrupt();
            sharing.machine.engine.lock().finish();
        }
        self.listener.upgrade().inspect(|listener| listener.close());
        let failure = self.acceptor.join().expect("accepting does not panic").err();
        // A process that outlives the command is not waited for; what it has sent is still read.
        let connections = std::mem::take(&mut *server.connections.lock());
        connections.iter().for_each(|(stream, _)| drop(stream.shutdown(Shutdown::Read)));
        connections.into_iter().for_each(|(_, thread)| drop(thread.join()));
        let received = std::mem::take(&mut *server.received.lock());
        if received.is_empty() && failure.is_none() {
            return None;
        }
        let mut heading = server.options.heading();
        let explain = |error| format!("`tpusim exec` could not let every process in: {error}.");
        heading.assumptions.extend(failure.map(explain));
        Some(reports::merge(heading, received))
    }
}

impl Server {
    fn accept_all(self: Arc<Self>, listener: &Listener) -> io::Result<()> {
        while let Some(stream) = listener.accept()? {
            let (server, wire) = (self.clone(), Wire::new(stream.try_clone()?));
            // A connection's error is its closing, which its client learns of by itself.
            let serve = move || drop(server.serve(wire));
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(serve)?;
            let mut connections = self.connections.lock();
            connections.retain(|(_, thread)| !thread.is_finished());
            connections.push((stream, thread));
        }
        Ok(())
    }

    fn serve(&self, mut wire: Wire) -> Result<()> {
        match wire.receive()?.0 {
            Hello::Reports => {
                let received = Received::read_all(wire);
                self.received.lock().push(received);
            }
            Hello::Join(task) => {
                let joined = self.join(&task, socket::peer_process(wire.stream()));
                let told = wire.send(&joined, &[]);
                let machine = self.machine(joined?)?;
                // Nothing more is sent: this returns when the task's process ends.
                drop(told.and_then(|()| wire.receive::<()>()));
                machine.end(task.index);
            }
            Hello::Requests { machine, task } => self.machine(machine)?.serve(task, wire)?,
        }
        Ok(())
    }

    fn machine(&self, number: usize) -> Result<Arc<SharedMachine>> {
        self.machines.lock().get(number).map_or_else(unexpected, |it| Ok(it.machine.clone()))
    }

    /// A task joins its peers' newest machine, unless its place there is taken: it has then been
    /// restarted, and so is the machine.
    fn join(&self, task: &Task, process: Option<rustix::process::Pid>) -> Result<usize> {
        let mut machines = self.machines.lock();
        let is_peer = |other: &Task| *other == Task { index: other.index, ..task.clone() };
        let newest = machines.iter().rposition(|sharing| sharing.tasks.iter().all(is_peer));
        let number = match newest.filter(|&number| !machines[number].tasks.contains(task)) {
            Some(number) => number,
            None => {
                let machine = Arc::new(SharedMachine::new(&self.options, task, self.host_timeout)?);
                machines.push(Sharing { tasks: Vec::new(), machine });
                machines.len() - 1
            }
        };
        machines[number].tasks.push(task.clone());
        process.into_iter().for_each(|it| machines[number].machine.engine.lock().tenants.add(it));
        Ok(number)
    }
}
