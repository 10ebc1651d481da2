//! A client: one machine, its devices' memory, and the record of what ran on it.

mod memory;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::MutexGuard;
use tpusim_core::{DeviceId, Fault};
use tpusim_reports::Record;

use crate::backend::Backend;
use crate::device_thread::DeviceThread;
use crate::engine::{Answer, Command, Engine};
use crate::hbm::{self, Hbm};
use crate::launcher::Link;
use crate::libtpu::{BackendChoice, Chips, Observer, has_chips_on_the_bus, select};
use crate::{ClientOptions, Code, CompileOptions, Error, Executable, Program, Result, Topology};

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
    let probe = |library: &_| {
        // A library cannot safely set a variable in its caller's process, as `exec` does in its own.
        let would_ask = !has_chips_on_the_bus() && std::env::var_os("TPU_SKIP_MDS_QUERY").is_none();
        if would_ask && options.backend == BackendChoice::Auto {
            return Err(Error::new(Code::Unavailable, "this machine has no TPU on its PCI bus"));
        }
        chips.insert(Chips::start(library)?).hardware()
    };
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
