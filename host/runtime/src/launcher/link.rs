//! A task's end of a shared machine. The launcher holds the data, as the chips of a pod would, so
//! a launch that spans processes moves none of it.

use std::sync::Arc;

use parking_lot::Mutex;
use tpusim_eval::{Host, Shard};

use super::wire::{Action, Array, Hello, Reply, Request, Wire, unexpected};
use crate::backend::convert;
use crate::engine::{Answer, Command};
use crate::{Code, Error, Program, Result, Task};

pub(crate) struct Link {
    address: String,
    machine: usize,
    task: u32,
    /// The launcher sees the task end when this closes.
    lifeline: Wire,
    /// A request has a connection to itself, so that a launch which waits holds up no other thread.
    idle: Mutex<Vec<Wire>>,
    released: Mutex<Vec<u64>>,
}

/// A shard that the launcher holds until this is dropped.
pub(crate) struct Held {
    link: Arc<Link>,
    id: Option<u64>,
}

impl Link {
    pub fn join(address: &str, task: &Task) -> Result<Self> {
        let mut lifeline = Wire::connect(address, &Hello::Join(task.clone()))?;
        Ok(Self {
            machine: lifeline.receive::<Result<usize>>()?.0?,
            address: address.to_owned(),
            task: task.index,
            lifeline,
            idle: Mutex::default(),
            released: Mutex::default(),
        })
    }

    pub fn leave(&self) {
        // It fails only if the launcher has gone first.
        let _ = self.lifeline.stream().shutdown(std::net::Shutdown::Both);
    }

    pub fn store(self: &Arc<Self>, shard: &Shard) -> Result<Arc<Held>> {
        let (array, bytes) = Array::of(shard)?;
        self.request_id(Action::Store(array), &bytes).map(|id| self.hold(id))
    }

    pub fn load(&self, program: &Program) -> Result<u64> {
        self.request_id(Action::Load(program.options.clone()), &program.source)
    }

    pub fn release(&self, id: u64) {
        self.released.lock().push(id);
    }

    pub fn launch(
        self: &Arc<Self>,
        program: u64,
        arguments: Vec<Vec<Arc<Held>>>,
        host: &mut dyn Host,
    ) -> Result<Vec<Vec<Arc<Held>>>> {
        // An argument that nothing else holds is released with the launch, which may then write it.
        let (mut consumed, mut shared) = (Vec::new(), Vec::new());
        let arguments = convert(arguments, |held| {
            let id = held.id();
            match Arc::try_unwrap(held) {
                Ok(mut last) => consumed.extend(last.id.take()),
                Err(held) => shared.push(held),
            }
            Ok(id)
        })?;
        match self.request(Action::Launch { program, arguments }, &[], consumed, host)?.0 {
            Reply::Results(results) => convert(results, |id| Ok(self.hold(id))),
            _ => unexpected(),
        }
    }

    pub fn collect(self: &Arc<Self>, key: i64, device: u32, from_device: u32) -> Result<Arc<Held>> {
        self.request_id(Action::Collect { key, device, from_device }, &[]).map(|id| self.hold(id))
    }

    pub fn command(&self, command: Command) -> Result<Answer> {
        match self.simple_request(Action::Command(command), &[])?.0 {
            Reply::Answer(answer) => Ok(answer),
            _ => unexpected(),
        }
    }

    fn hold(self: &Arc<Self>, id: u64) -> Arc<Held> {
        Arc::new(Held { link: self.clone(), id: Some(id) })
    }

    fn request_id(&self, action: Action, bytes: &[u8]) -> Result<u64> {
        match self.simple_request(action, bytes)?.0 {
            Reply::Held(id) => Ok(id),
            _ => unexpected(),
        }
    }

    fn simple_request(&self, action: Action, bytes: &[u8]) -> Result<(Reply, Vec<u8>)> {
        self.request(action, bytes, Vec::new(), &mut tpusim_eval::NoHost)
    }

    fn request(
        &self,
        action: Action,
        bytes: &[u8],
        mut released: Vec<u64>,
        host: &mut dyn Host,
    ) -> Result<(Reply, Vec<u8>)> {
        let hello = Hello::Requests { machine: self.machine, task: self.task };
        let idle = self.idle.lock().pop();
        let mut wire = idle.map_or_else(|| Wire::connect(&self.address, &hello), Ok)?;
        released.append(&mut self.released.lock());
        wire.send(&Request { released, action }, bytes)?;
        loop {
            let (reply, bytes) = wire.receive::<Result<Reply>>()?;
            let answered = match reply {
                Ok(Reply::Send { channel, position, array }) => host
                    .send(channel, position, array.shard(&bytes)?)
                    .map(|()| Ok((array, Vec::new()))),
                Ok(Reply::Recv { channel, position, array }) => {
                    host.recv(channel, position, &array.ty()?).map(|shard| Array::of(&shard))
                }
                last => {
                    self.idle.lock().push(wire);
                    return Ok((last?, bytes));
                }
            };
            match answered.unwrap_or_else(|message| Err(Error::new(Code::Internal, message))) {
                Ok((array, bytes)) => wire.send(&Ok::<_, Error>(array), &bytes)?,
                Err(error) => wire.send(&Err::<Array, _>(error), &[])?,
            }
        }
    }
}

impl Held {
    fn id(&self) -> u64 {
        self.id.expect("only the last holder takes the id")
    }

    pub fn fetch(&self) -> Result<Shard> {
        match self.link.simple_request(Action::Fetch(self.id()), &[])? {
            (Reply::Array(array), bytes) => array.shard(&bytes),
            _ => unexpected(),
        }
    }

    pub fn post(&self, key: i64, device: u32) -> Result<()> {
        self.link.simple_request(Action::Post { shard: self.id(), key, device }, &[]).map(drop)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.id.into_iter().for_each(|id| self.link.release(id));
    }
}
