//! The messages between a launcher and its clients. Each is JSON, then a block of raw bytes.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tpusim_eval::Shard;
use tpusim_ir::TensorType;

use super::socket;
use crate::engine::{Answer, Command};
use crate::{Code, CompileOptions, Error, Result, Task};

pub(super) struct Wire(BufReader<UnixStream>);

/// What a connection is for.
#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    Reports,
    /// Joins the task's machine, and answers with its number. The task ends when this closes.
    Join(Task),
    Requests {
        machine: usize,
        task: u32,
    },
}

/// A task names what the launcher holds for it, shards and programs, by ids that it is given.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// Ids that the task no longer needs, once `action` has taken its arguments.
    pub released: Vec<u64>,
    pub action: Action,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    Store(Array),
    Fetch(u64),
    /// The bytes are the program's source.
    Load(CompileOptions),
    Launch {
        program: u64,
        arguments: Vec<Vec<u64>>,
    },
    /// Leaves a shard for the task that has `device`.
    Post {
        shard: u64,
        key: i64,
        device: u32,
    },
    Collect {
        key: i64,
        device: u32,
        from_device: u32,
    },
    Command(Command),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Held(u64),
    Array(Array),
    Results(Vec<Vec<u64>>),
    Answer(Answer),
    /// During a launch: a host callback, which the task answers with an array or an error.
    Send {
        channel: i64,
        position: usize,
        array: Array,
    },
    Recv {
        channel: i64,
        position: usize,
        array: Array,
    },
}

/// A type. The message's bytes are its elements, if they are known.
#[derive(Serialize, Deserialize)]
pub(super) struct Array {
    dtype: String,
    dims: Vec<usize>,
    is_known: bool,
}

impl Array {
    pub fn of_type(ty: &TensorType) -> Self {
        Self { dtype: ty.dtype.to_string(), dims: ty.dims.to_vec(), is_known: false }
    }

    pub fn of(shard: &Shard) -> Result<(Self, Vec<u8>)> {
        let is_known = shard.is_known();
        let bytes = if is_known { shard.to_bytes()? } else { Vec::new() };
        Ok((Self { is_known, ..Self::of_type(&shard.ty()) }, bytes))
    }

    pub fn ty(&self) -> Result<TensorType> {
        Ok(TensorType::new(self.dtype.parse().map_err(Error::invalid)?, &self.dims))
    }

    pub fn shard(&self, bytes: &[u8]) -> Result<Shard> {
        let ty = self.ty()?;
        Ok(if self.is_known { Shard::from_bytes(&ty, bytes)? } else { Shard::unknown(&ty) })
    }
}

impl Wire {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::with_capacity(1 << 16, stream))
    }

    pub fn connect(address: &str, hello: &Hello) -> Result<Self> {
        let wire = Self::new(socket::connect(address).map_err(lost)?);
        wire.send(hello, &[]).map(|()| wire)
    }

    pub fn stream(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn send(&self, message: &impl Serialize, bytes: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(message).expect("a message is plain data");
        let lengths = [json.len() as u64, bytes.len() as u64];
        let mut parts = [bytemuck::bytes_of(&lengths), &json, bytes].map(IoSlice::new);
        let mut parts = &mut parts[..];
        while !parts.is_empty() {
            match self.stream().write_vectored(parts) {
                Ok(written) => IoSlice::advance_slices(&mut parts, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(lost(error)),
            }
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<u8>)> {
        let mut lengths = [0u64; 2];
        self.0.read_exact(bytemuck::bytes_of_mut(&mut lengths)).map_err(lost)?;
        let [json, bytes] = lengths.map(|length| {
            let mut part = vec![0; length as usize];
            self.0.read_exact(&mut part).map(|()| part).map_err(lost)
        });
        Ok((serde_json::from_slice(&json?).map_err(|error| lost(error.into()))?, bytes?))
    }
}

fn lost(error: io::Error) -> Error {
    Error::new(
        Code::Unavailable,
        format!("the connection between `tpusim exec` and a process is lost: {error}"),
    )
}

pub(crate) fn unexpected<T>() -> Result<T> {
    Err(Error::new(Code::Internal, "the tpusim binary and its plugin are of different versions"))
}
