//! A client: one machine, its devices' memory, and the record of what ran on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::MutexGuard;
use tpusim_core::{Bytes, DeviceId, Fault};
use tpusim_eval::Shard;
use tpusim_ir::{Layout, MemoryKind, TensorType};
use tpusim_reports::Record;

use crate::backend::{Backend, Data};
use crate::buffer::{Cell, Contents, Shape};
use crate::device_thread::DeviceThread;
use crate::engine::{Answer, Command, Engine};
use crate::hbm::{self, Hbm};
use crate::launcher::Link;
use crate::libtpu::{BackendChoice, Chips, Observer, select};
use crate::{
    Buffer, ClientOptions, Code, CompileOptions, Element, Error, Event, Executable, HostArray,
    MemoryStats, Place, Program, Result, Topology,
};

/// Clones are the same client, and may be used from any thread.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    options: ClientOptions,
    topology: Arc<Topology>,
    /// A task's launches run in the launcher, and its own machine only keeps its devices' HBM.
    engine: Arc<Engine>,
    backend: Backend,
    thread: DeviceThread,
    is_closed: AtomicBool,
    next_address: AtomicU64,
}

impl Client {
    pub fn new(mut options: ClientOptions) -> Result<Self> {
        let chips = apply_switch(&mut options)?;
        let topology = Arc::new(Topology::of(&options)?);
        options.hardware = topology.hardware().clone();
        let link = join_peers(&mut options)?;
        let engine = Arc::new(Engine::new(options.clone())?);
        hbm::install(engine.lock().machine.world_mut(), &options.hardware);
        engine.lock().tenants.add(rustix::process::getpid());
        Ok(Self(Arc::new(Inner {
            backend: match (link, chips) {
                (Some(link), _) => Backend::Shared(link),
                (None, Some(chips)) => Backend::Real(chips, Arc::new(Observer::of(engine.clone()))),
                (None, None) => Backend::Own(engine.clone()),
            },
            options,
            topology,
            engine,
            thread: DeviceThread::default(),
            is_closed: AtomicBool::new(false),
            next_address: AtomicU64::new(1 << 20),
        })))
    }

    pub fn options(&self) -> &ClientOptions {
        &self.0.options
    }

    pub fn topology(&self) -> &Arc<Topology> {
        &self.0.topology
    }

    pub fn process(&self) -> u32 {
        self.options().task.as_ref().map_or(0, |task| task.index)
    }

    pub fn is_addressable(&self, device: DeviceId) -> bool {
        let hardware = self.topology().hardware();
        device.0 < hardware.device_count()
            && hardware.device(device, self.topology().processes()).process == self.process()
    }

    /// The devices for a program that names none: this process's own if they are enough.
    pub fn default_devices(&self, count: usize) -> Result<Vec<DeviceId>> {
        let all = self.topology().devices().iter().map(|device| device.id);
        let local: Vec<_> = all.clone().filter(|&id| self.is_addressable(id)).collect();
        let mut devices = if count <= local.len() { local } else { all.collect() };
        if count > devices.len() {
            return Err(Error::invalid(format!(
                "{count} devices were asked for, of {}",
                devices.len()
            )));
        }
        devices.truncate(count);
        Ok(devices)
    }

    /// Compiles StableHLO, as bytecode or text, and loads it.
    pub fn compile(&self, source: &[u8], options: &CompileOptions) -> Result<Executable> {
        self.load(Arc::new(Program::compile(source, self.topology().hardware(), options)?))
    }

    /// Fails if the program has an op whose values cannot be computed.
    pub fn load(&self, program: Arc<Program>) -> Result<Executable> {
        self.check_open()?;
        Executable::new(self, program)
    }

    /// Copies row-major elements to a device's HBM.
    pub fn buffer<T: Element>(
        &self,
        elements: &[T],
        dims: &[usize],
        device: DeviceId,
    ) -> Result<Buffer> {
        let ty = TensorType::new(T::DTYPE, dims);
        if !ty.is_addressable() || ty.element_count() != elements.len() {
            return Err(Error::invalid(format!("{} elements are not a {ty}", elements.len())));
        }
        let array = HostArray::row_major(ty, bytemuck::cast_slice(elements));
        self.upload(&array, Place { device, memory: MemoryKind::Device }, None)
    }

    /// Copies any array to any memory. `layout` is XLA's text; by default the TPU's own choice.
    pub fn upload(
        &self,
        array: &HostArray<'_>,
        place: Place,
        layout: Option<&str>,
    ) -> Result<Buffer> {
        let HostArray { ty, bytes, offset, strides } = array;
        self.new_buffer(ty, place, layout, |cell| {
            let shard = match self.options().evaluation().keeps(ty) {
                true => Shard::from_host(ty, bytes, *offset, strides)?,
                false => Shard::unknown(ty),
            };
            drop(cell.set(Ok(self.backend().store(shard, place.device)?)));
            Ok(Event::done())
        })
    }

    /// A buffer for what another process [sends](Buffer::send) from `source` with `key`.
    pub fn receive(
        &self,
        ty: &TensorType,
        device: DeviceId,
        source: DeviceId,
        key: i64,
    ) -> Result<Buffer> {
        let Backend::Shared(link) = self.backend() else {
            return Err(Error::invalid("this process shares its slice with no other"));
        };
        let link = link.clone();
        self.new_buffer(ty, Place { device, memory: MemoryKind::Device }, None, |cell| {
            let collect = move || link.collect(key, device.0, source.0).map(Data::Shared);
            Ok(self.thread().submit(false, move || cell.get_or_init(collect).clone().map(drop)))
        })
    }

    /// Charges a buffer before `fill` makes its data, so that one which cannot fit copies nothing.
    fn new_buffer(
        &self,
        ty: &TensorType,
        place: Place,
        layout: Option<&str>,
        fill: impl FnOnce(Cell) -> Result<Event>,
    ) -> Result<Buffer> {
        let layout = self.layout(ty, layout)?;
        let size = Bytes(layout.padded_bytes(ty));
        let (data, address) = (Cell::default(), self.allocate(place, size)?);
        let ready = fill(data.clone()).inspect_err(|_| self.release(place, size))?;
        let shape = Arc::new(Shape { ty: ty.clone(), layout, size });
        Ok(Buffer::new(self, place, shape, Contents { data, ready, address }))
    }

    fn layout(&self, ty: &TensorType, text: Option<&str>) -> Result<Layout> {
        let Some(text) = text else { return Ok(self.topology().default_layout(ty)) };
        let layout = text.parse::<Layout>().ok().filter(|layout| layout.suits(ty.rank()));
        let layout =
            layout.ok_or_else(|| Error::invalid(format!("{text} is not a layout of {ty}")))?;
        Ok(tpusim_compiler::complete_layout(layout, ty, self.topology().hardware().generation()))
    }

    pub fn memory_stats(&self, device: DeviceId) -> Result<MemoryStats> {
        self.check_addressable(device)?;
        Ok(*self.memory().of(device))
    }

    /// Forgets a device's peaks.
    pub fn clear_memory_stats(&self, device: DeviceId) -> Result<()> {
        self.check_addressable(device).map(|()| self.memory().of(device).clear())
    }

    /// Schedules a fault for the launches that follow this call.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        self.command(Command::Inject { fault: fault.to_string() }).map(drop)
    }

    /// Ends the faults of one fault's part, or else every fault, those still to come included.
    pub fn repair(&self, fault: Option<Fault>) -> Result<()> {
        self.command(Command::Repair { fault: fault.map(|fault| fault.to_string()) }).map(drop)
    }

    /// What has run so far, with its predicted time.
    pub fn record(&self) -> Result<Record> {
        self.command(Command::Record)?.into_record()
    }

    /// What `body` returns, and the record of the launches that were made while it ran.
    pub fn measure<T>(&self, body: impl FnOnce() -> T) -> Result<(T, Record)> {
        let id = self.command(Command::BeginMeasurement)?.into_id()?;
        Ok((body(), self.command(Command::EndMeasurement { id })?.into_record()?))
    }

    pub(crate) fn command(&self, command: Command) -> Result<Answer> {
        self.synchronize();
        self.backend().command(command)
    }

    /// Waits for every launch so far.
    pub fn synchronize(&self) {
        self.0.thread.drain();
    }

    /// Ends the client although buffers may remain; they then give errors. Launches that are still
    /// queued are timed, but their values are not computed.
    pub fn close(&self) {
        self.0.close();
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.backend
    }

    pub(crate) fn memory(&self) -> Hbm<'_> {
        self.0.memory()
    }

    pub(crate) fn thread(&self) -> &DeviceThread {
        &self.0.thread
    }

    pub(crate) fn flush_record(&self) {
        self.0.engine.lock().flush();
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.0.is_closed.load(Ordering::Relaxed) {
            true => Err(Error::new(Code::FailedPrecondition, "the TPU client has been closed")),
            false => Ok(()),
        }
    }

    fn check_addressable(&self, device: DeviceId) -> Result<()> {
        match self.is_addressable(device) {
            true => Ok(()),
            false => {
                Err(Error::invalid(format!("device {device} is not addressable from this process")))
            }
        }
    }

    /// Charges a new buffer, and returns its address.
    pub(crate) fn allocate(&self, place: Place, size: Bytes) -> Result<u64> {
        self.check_open().and(self.check_addressable(place.device))?;
        if place.memory == MemoryKind::Device {
            let mut memory = self.memory();
            let hbm = memory.of(place.device);
            hbm.check_buffers([size], self.coords(place.device))?;
            hbm.allocate(size);
        }
        Ok(self.new_address(size))
    }

    pub(crate) fn new_address(&self, size: Bytes) -> u64 {
        self.0.next_address.fetch_add(size.0.max(512), Ordering::Relaxed)
    }

    pub(crate) fn release(&self, place: Place, size: Bytes) {
        if place.memory == MemoryKind::Device {
            self.memory().of(place.device).release(size);
        }
    }

    pub(crate) fn coords(&self, device: DeviceId) -> [u32; 3] {
        let hardware = self.topology().hardware();
        hardware.coords_of(hardware.chip_of(device))
    }
}

/// Joins the launcher's machine, if this process shares its slice. The launcher then has the faults
/// and keeps the record.
fn join_peers(options: &mut ClientOptions) -> Result<Option<Arc<Link>>> {
    let Some(task) = options.task.as_ref().filter(|task| task.count(&options.hardware) > 1) else {
        return Ok(None);
    };
    let alone = || {
        Error::new(Code::FailedPrecondition, "processes can share a slice only under `tpusim exec`")
    };
    options.faults.clear();
    Ok(Some(Arc::new(Link::join(&options.launcher.take().ok_or_else(alone)?, task)?)))
}

/// The real chips, if the options' choice of backend leads to them.
fn apply_switch(options: &mut ClientOptions) -> Result<Option<Chips>> {
    if options.backend == BackendChoice::Emulated {
        return Ok(None);
    }
    let mut chips = None;
    let probe = |library: &_| chips.insert(Chips::start(library)?).hardware();
    let selection =
        select(options.backend, Some(&options.hardware), options.needs_emulation(), probe)?;
    (options.libtpu, options.backend_reason) =
        (selection.real.map(|real| real.0), selection.reason);
    Ok(chips.filter(|_| options.libtpu.is_some()))
}

impl Inner {
    fn memory(&self) -> Hbm<'_> {
        Hbm(MutexGuard::map(self.engine.lock(), |state| state.machine.world_mut()))
    }

    fn close(&self) {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return;
        }
        self.engine.interrupt();
        self.thread.drain_unless_calling_back();
        let peak = self.memory().peak_in_use().unwrap_or_default();
        self.engine.lock().observe("peak_bytes_in_use", peak.0);
        self.engine.lock().finish();
        if let Backend::Shared(link) = &self.backend {
            link.leave();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.close();
    }
}
