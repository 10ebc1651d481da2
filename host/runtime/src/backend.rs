//! Where a client's data lives and its launches run.

use std::sync::Arc;

use itertools::Itertools;
use tpusim_eval::{Host, Shard};

use crate::engine::{Answer, Command, Engine, Loaded};
use crate::launcher::{Held, Link};
use crate::libtpu::{Chips, Observer, RealData, RealExecutable};
use crate::{DeviceId, Error, Program, Result};

pub(crate) enum Backend {
    /// This process has the whole machine.
    Own(Arc<Engine>),
    /// The launcher has it, and this process is one of its tasks.
    Shared(Arc<Link>),
    Real(Chips, Arc<Observer>),
}

/// One device's part of an array.
#[derive(Clone)]
pub(crate) enum Data {
    Own(Shard),
    Shared(Arc<Held>),
    Real(RealData),
}

/// A program that a backend can launch.
pub(crate) enum Runner {
    Own(Arc<Engine>, Box<Loaded>),
    Shared(Arc<Link>, u64),
    Real(RealExecutable),
}

impl Backend {
    pub fn store(&self, shard: Shard, device: DeviceId) -> Result<Data> {
        match self {
            Self::Own(_) => Ok(Data::Own(shard)),
            Self::Shared(link) => link.store(&shard).map(Data::Shared),
            Self::Real(chips, _) => chips.store(&shard, device).map(Data::Real),
        }
    }

    pub fn load(&self, program: &Arc<Program>) -> Result<Runner> {
        Ok(match self {
            Self::Own(engine) => {
                Runner::Own(engine.clone(), Box::new(engine.load(program.clone())?))
            }
            Self::Shared(link) => Runner::Shared(link.clone(), link.load(program)?),
            Self::Real(chips, observer) => Runner::Real(chips.load(program, observer)?),
        })
    }

    pub fn command(&self, command: Command) -> Result<Answer> {
        match self {
            Self::Own(engine) => engine.lock().command(command),
            Self::Shared(link) => link.command(command),
            Self::Real(_, observer) => observer.command(command),
        }
    }
}

impl Data {
    pub fn fetch(self) -> Result<Shard> {
        match self {
            Self::Own(shard) => Ok(shard),
            Self::Shared(held) => held.fetch(),
            Self::Real(real) => Ok(Shard::from_bytes(&real.1, &real.0.download(real.1.rank())?)?),
        }
    }

    /// Emulated devices all share their data; real ones need a copy.
    pub fn on(self, device: DeviceId) -> Result<Self> {
        match self {
            Self::Real(real) => {
                Ok(Self::Real(Arc::new((real.0.copy_to(device.0 as i32)?, real.1.clone()))))
            }
            emulated => Ok(emulated),
        }
    }

    fn into_real(self) -> Result<RealData> {
        match self {
            Self::Real(real) => Ok(real),
            _ => Err(Error::invalid("an emulated buffer cannot be used on real chips")),
        }
    }

    pub fn into_held(self) -> Result<Arc<Held>> {
        match self {
            Self::Shared(held) => Ok(held),
            _ => Err(not_shared()),
        }
    }
}

impl Runner {
    /// `arguments` and the results are by parameter or result, then by local device.
    pub fn run(&self, arguments: Vec<Vec<Data>>, host: &mut dyn Host) -> Result<Vec<Vec<Data>>> {
        match self {
            Self::Own(engine, loaded) => {
                convert(engine.run(loaded, convert(arguments, Data::fetch)?, host)?, |it| {
                    Ok(Data::Own(it))
                })
            }
            Self::Shared(link, program) => {
                let results = link.launch(*program, convert(arguments, Data::into_held)?, host)?;
                convert(results, |held| Ok(Data::Shared(held)))
            }
            Self::Real(executable) => {
                convert(executable.run(convert(arguments, Data::into_real)?)?, |it| {
                    Ok(Data::Real(it))
                })
            }
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if let Self::Shared(link, program) = self {
            link.release(*program);
        }
    }
}

pub(crate) fn not_shared() -> Error {
    Error::invalid("this process shares its slice with no other")
}

/// Maps each device's part of each array.
pub(crate) fn convert<A, B>(
    arrays: Vec<Vec<A>>,
    mut each: impl FnMut(A) -> Result<B>,
) -> Result<Vec<Vec<B>>> {
    arrays.into_iter().map(|parts| parts.into_iter().map(&mut each).try_collect()).collect()
}
