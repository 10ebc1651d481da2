//! The simulated machine: one ECS world of chips, cores and hosts, a clock, and an event queue.
//!
//! Every device of a launch takes the same steps in lock-step, so one timeline stands for them
//! all, at the pace of the slowest. The machine knows no routes: it posts each transfer to the
//! [`Carrier`] system that the interconnect installs. An active fault is an entity; when the set
//! of them changes, systems mark the parts that they affect as [`Degraded`].

mod flights;
mod launch;
mod parts;
mod timing;

pub use parts::{ActiveFault, Chip, Core, Degraded, Host, Parts};
pub use timing::{Span, SpanKind, TagTime, Timing};

use std::sync::Arc;

use bevy_ecs::prelude::{Entity, In, World};
use bevy_ecs::system::SystemId;
use rustc_hash::FxHashMap;

use crate::{
    Demand, DeviceId, Effect, EventQueue, Fault, FaultError, Hardware, Onset, Part, Placement,
    Plan, SimTime, Transfer,
};

/// A transfer, and the devices that post it.
pub type Posted = (Transfer, Placement);

/// The interconnect's part of a machine.
pub struct Carrier {
    /// Answers a posted transfer.
    pub carry: SystemId<In<Posted>, Result<Demand, RunError>>,
    /// Reacts to a change of faults, after chips and hosts have been marked.
    pub react: SystemId,
    /// Refuses a part that the hardware lacks.
    pub check: fn(&Hardware, Part) -> Result<(), FaultError>,
}

/// Why a launch did not finish.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RunError {
    /// A simulated failure. The machine runs again once the fault is repaired.
    #[error("device {device} is down ({fault})")]
    DeviceDown { device: DeviceId, fault: Box<Fault> },
    /// A simulated failure, as above.
    #[error("{0}")]
    SliceCut(String),
    /// The plan, its parameters or its placement are at fault.
    #[error("{0}")]
    Invalid(String),
}

enum Event {
    Begin(Fault),
    /// A preemption's grace is over.
    Take(Fault),
    Repair(Entity),
}

/// The plan's address, which its entry keeps alive, with the rest of what a timing depends on.
type LaunchKey = (usize, Placement, Vec<u64>);

/// Caches start afresh at this size, so that a long run does not grow.
const CACHE_LIMIT: usize = 4096;

/// One or more slices with their own clock. `tpusim_interconnect::machine` makes one.
pub struct Machine {
    hardware: Arc<Hardware>,
    world: World,
    carrier: Carrier,
    now: SimTime,
    launches: u64,
    events: EventQueue<Event>,
    awaiting_launch: Vec<Fault>,
    incidents: Vec<Fault>,
    has_faults: bool,
    /// Counts the changes of faults.
    epoch: u64,
    demands: FxHashMap<Posted, Arc<Demand>>,
    timings: FxHashMap<LaunchKey, (Arc<Plan>, Arc<Timing>)>,
}

impl Machine {
    /// Spawns the chips, cores and hosts; `connect` then adds the links and their systems.
    pub fn new(hardware: &Hardware, connect: impl FnOnce(&mut World) -> Carrier) -> Self {
        let hardware = Arc::new(hardware.clone());
        let mut world = World::new();
        parts::spawn(&mut world, &hardware);
        let carrier = connect(&mut world);
        Self {
            hardware,
            world,
            carrier,
            now: SimTime::ZERO,
            launches: 0,
            events: EventQueue::default(),
            awaiting_launch: Vec::new(),
            incidents: Vec::new(),
            has_faults: false,
            epoch: 0,
            demands: FxHashMap::default(),
            timings: FxHashMap::default(),
        }
    }

    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// For the crates that add components and systems of their own.
    pub fn world_mut(&mut self) -> &mut World {
        &mut self.world
    }

    pub fn now(&self) -> SimTime {
        self.now
    }

    /// Runs `plan` on the devices of `placement` and moves the clock to its end. The time that
    /// this takes depends on the number of steps, not on trip counts, nor on the number of devices
    /// once each pattern of communication has been seen.
    pub fn run(
        &mut self,
        plan: &Plan,
        placement: &Placement,
        parameters: &[u64],
    ) -> Result<Timing, RunError> {
        self.count_launch();
        launch::run(self, plan, placement, parameters)
    }

    /// [`Self::run`] for a plan that is launched again and again: a repeat takes constant time
    /// until a fault begins or ends.
    pub fn run_shared(
        &mut self,
        plan: &Arc<Plan>,
        placement: &Placement,
        parameters: &[u64],
    ) -> Result<Arc<Timing>, RunError> {
        self.count_launch();
        let key = (Arc::as_ptr(plan).addr(), placement.clone(), parameters.to_vec());
        if let Some((_, timing)) = self.timings.get(&key)
            && self.events.next_time().is_none_or(|next| next > self.now + timing.total)
        {
            self.now += timing.total;
            return Ok(Arc::clone(timing));
        }
        let epoch = self.epoch;
        let timing = Arc::new(launch::run(self, plan, placement, parameters)?);
        if self.timings.len() >= CACHE_LIMIT {
            self.timings.clear();
        }
        if self.epoch == epoch {
            self.timings.insert(key, (Arc::clone(plan), Arc::clone(&timing)));
        }
        Ok(timing)
    }

    /// When a fault next begins or ends, unless that waits for a launch.
    pub fn next_change(&self) -> Option<SimTime> {
        self.events.next_time()
    }

    /// Lets time pass with nothing running.
    pub fn idle(&mut self, time: SimTime) {
        self.now += time;
        self.fire_due_events();
    }

    /// Schedules `fault`; one whose time has come takes effect at once.
    pub fn inject(&mut self, fault: Fault) -> Result<(), FaultError> {
        (self.carrier.check)(&self.hardware, fault.part)?;
        match fault.onset {
            Onset::At(time) => self.events.push(time.max(self.now), Event::Begin(fault)),
            Onset::Launch(_) => self.awaiting_launch.push(fault),
        }
        self.fire_due_events();
        Ok(())
    }

    pub fn has_incidents(&self) -> bool {
        !self.incidents.is_empty()
    }

    /// Takes the preemption notices and bit flips that have come, and that `wanted` accepts. They
    /// act on processes and on values, of which the machine knows nothing.
    pub fn take_incidents(&mut self, wanted: impl Fn(&Fault) -> bool) -> Vec<Fault> {
        self.incidents.extract_if(.., |fault| wanted(fault)).collect()
    }

    /// Ends the active faults of `part`.
    pub fn repair(&mut self, part: Part) {
        self.end_faults(|fault| fault.part == part);
    }

    /// Ends every fault, and forgets those still to come.
    pub fn repair_all(&mut self) {
        self.events = EventQueue::default();
        self.awaiting_launch.clear();
        self.incidents.clear();
        self.end_faults(|_| true);
    }

    /// Makes the machine as good as new. What it has learnt about healthy routes stays.
    pub fn reset(&mut self) {
        self.repair_all();
        (self.now, self.launches) = (SimTime::ZERO, 0);
    }

    fn end_faults(&mut self, is_ended: impl Fn(&Fault) -> bool) {
        let mut faults = self.world.query::<(Entity, &ActiveFault)>();
        for (entity, _) in faults.iter(&self.world).filter(|(_, fault)| is_ended(&fault.0)) {
            self.events.push(self.now, Event::Repair(entity));
        }
        self.fire_due_events();
    }

    fn count_launch(&mut self) {
        self.launches += 1;
        let is_due =
            |fault: &mut Fault| matches!(fault.onset, Onset::Launch(n) if n <= self.launches);
        for fault in self.awaiting_launch.extract_if(.., is_due) {
            self.events.push(self.now, Event::Begin(fault));
        }
        self.fire_due_events();
    }

    /// Returns whether anything happened.
    fn fire_due_events(&mut self) -> bool {
        let mut changed = false;
        while let Some((at, event)) = self.events.pop_due(self.now) {
            changed = true;
            match event {
                Event::Begin(fault @ Fault { effect: Effect::BitFlip { .. }, .. }) => {
                    self.incidents.push(fault)
                }
                Event::Begin(fault @ Fault { effect: Effect::Preempted { grace }, .. }) => {
                    self.incidents.push(fault);
                    self.events
                        .push(at + SimTime::from_seconds(grace.as_secs_f64()), Event::Take(fault));
                }
                Event::Begin(fault) | Event::Take(fault) => {
                    let entity = self.world.spawn(ActiveFault(fault)).id();
                    if let Some(repair) = fault.repair {
                        self.events.push(at + repair, Event::Repair(entity));
                    }
                }
                // It may have been repaired by hand before its time.
                Event::Repair(entity) => drop(self.world.try_despawn(entity)),
            }
        }
        if changed {
            self.has_faults = self.world.run_system_cached(parts::mark).expect("a valid system");
            self.world.run_system(self.carrier.react).expect("a registered system");
            self.epoch += 1;
            self.demands.clear();
            self.timings.clear();
        }
        changed
    }

    /// How many times as long as a healthy device the slowest device of `placement` takes.
    fn slowdown(&mut self, placement: &Placement) -> Result<f64, RunError> {
        if !self.has_faults {
            return Ok(1.0);
        }
        let slowest = self.world.run_system_cached_with(parts::slowest, placement.clone());
        slowest.expect("a valid system")
    }

    fn post(
        &mut self,
        transfer: &Transfer,
        placement: &Placement,
    ) -> Result<Arc<Demand>, RunError> {
        let posted = (transfer.clone(), placement.clone());
        if let Some(demand) = self.demands.get(&posted) {
            return Ok(Arc::clone(demand));
        }
        let answer = self.world.run_system_with(self.carrier.carry, posted.clone());
        let demand = Arc::new(answer.expect("a registered system")?);
        if self.demands.len() >= CACHE_LIMIT {
            self.demands.clear();
        }
        self.demands.insert(posted, Arc::clone(&demand));
        Ok(demand)
    }
}
