//! Real chips behind the Rust client.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use tpusim_core::{DeviceId, Generation, Hardware, Shape};
use tpusim_eval::Shard;
use tpusim_ir::TensorType;
use tpusim_pjrt_abi::{ForeignBuffer, ForeignClient, ForeignExecutable, Plugin, Status};

use super::Observer;
use crate::{Code, Error, Program, Result, xla};

/// A started libtpu.
#[derive(Clone)]
pub struct Chips(Arc<ForeignClient>);

pub(crate) struct RealExecutable {
    executable: ForeignExecutable,
    program: Arc<Program>,
    observer: Arc<Observer>,
}

/// A real buffer, and the type that the program gave it.
pub(crate) type RealData = Arc<(ForeignBuffer, TensorType)>;

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::new(Code::from_repr(status.code).unwrap_or(Code::Unknown), status.message)
    }
}

impl Chips {
    pub fn start(library: &Path) -> Result<Self> {
        Ok(Self(ForeignClient::create(Plugin::open(library)?)?))
    }

    /// The slice that the devices' kind and coordinates make.
    pub fn hardware(&self) -> Result<Hardware> {
        let devices = &self.0.devices;
        let kind = &devices.first().ok_or_else(|| Error::invalid("No TPU devices found."))?.kind;
        let generation = Generation::ALL.iter().find(|it| *it.spec().device_kind == **kind);
        let generation = generation.ok_or_else(|| {
            Error::new(Code::Unimplemented, format!("its chips, {kind}, are not in the catalogue"))
        })?;
        let extent = |axis| {
            devices.iter().filter_map(|it| it.coords.get(axis)).unique().count().max(1) as u32
        };
        Ok(format!("{}:{}", generation.name(), Shape([0, 1, 2].map(extent))).parse()?)
    }

    pub(crate) fn store(&self, shard: &Shard, device: DeviceId) -> Result<RealData> {
        let ty = shard.ty();
        let dims = ty.dims.iter().map(|&dim| dim as i64).collect_vec();
        let (code, width) = (xla::type_code(ty.dtype), ty.dtype.host_bytes());
        Ok(Arc::new((self.0.upload(code, width, &dims, &shard.to_bytes()?, device.0 as i32)?, ty)))
    }

    pub(crate) fn load(
        &self,
        program: &Arc<Program>,
        observer: &Arc<Observer>,
    ) -> Result<RealExecutable> {
        let executable = self.0.compile(program.source(), &xla::compile_options_of(program))?;
        Ok(RealExecutable { executable, program: program.clone(), observer: observer.clone() })
    }
}

impl RealExecutable {
    /// `arguments` and the results are by parameter or result, then by device.
    pub fn run(&self, arguments: Vec<Vec<RealData>>) -> Result<Vec<Vec<RealData>>> {
        let of_device = |device: usize| arguments.iter().map(|parts| &parts[device].0).collect();
        let by_device = (0..self.program.devices().len()).map(of_device).collect_vec();
        let is_shared =
            |parts: &Vec<RealData>| parts.iter().any(|part| Arc::strong_count(part) > 1);
        let kept = arguments.iter().positions(is_shared).map(|index| index as i64).collect_vec();

        let started = Instant::now();
        let mut outputs =
            self.executable.run(&by_device, &kept)?.into_iter().map(Vec::into_iter).collect_vec();
        self.observer.launched(&self.program, started);
        let results = self.program.compiled.results.iter().map(|result| {
            outputs
                .iter_mut()
                .filter_map(Iterator::next)
                .map(|buffer| Arc::new((buffer, result.tile.clone())))
                .collect()
        });
        Ok(results.collect())
    }
}
