//! The faults that act outside the machine: a preemption on processes, and a bit flip on values.

use std::sync::Arc;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustix::fd::OwnedFd;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tpusim_core::{DeviceId, Effect, Fault, Machine, Part};
use tpusim_eval::Shard;

use crate::Result;

/// The processes that use a machine.
#[derive(Default)]
pub(crate) struct Tenants {
    processes: Vec<Pid>,
    /// Those that have had their notice, by handles that no later process can come to have. They
    /// are killed when their grace ends, unless this is dropped first.
    doomed: Option<Arc<Vec<OwnedFd>>>,
}

impl Tenants {
    pub fn add(&mut self, process: Pid) {
        self.processes.push(process);
    }

    /// Sends SIGTERM for a notice that has come. The grace passes on the wall clock, which is the
    /// one that a program's checkpoint is written on.
    pub fn serve_notice(&mut self, machine: &mut Machine) {
        for notice in machine.take_incidents(|fault| fault.part == Part::Machine) {
            let Effect::Preempted { grace } = notice.effect else { continue };
            let open = |&process| pidfd_open(process, PidfdFlags::empty()).ok();
            let handles = self
                .doomed
                .get_or_insert_with(|| Arc::new(self.processes.iter().filter_map(open).collect()));
            signal(handles, Signal::TERM);
            let handles = Arc::downgrade(handles);
            std::thread::spawn(move || {
                std::thread::sleep(grace);
                handles.upgrade().inspect(|handles| signal(handles, Signal::KILL));
            });
        }
    }

    pub fn reprieve(&mut self) {
        self.doomed = None;
    }
}

fn signal(processes: &[OwnedFd], signal: Signal) {
    for process in processes {
        // It may have ended already.
        let _ = pidfd_send_signal(process, signal);
    }
}

/// Applies the bit flips that are due on `devices` to a launch's largest result. One that finds no
/// data waits for a later launch.
pub(crate) fn flip_bits(
    machine: &mut Machine,
    devices: &[DeviceId],
    results: &mut [Vec<Shard>],
) -> Result<()> {
    if !machine.has_incidents() {
        return Ok(());
    }
    let size = |shards: &[Shard]| {
        shards.first().filter(|it| it.is_known()).map_or(0, |it| it.ty().host_bytes())
    };
    let Some(largest) =
        results.iter_mut().rev().filter(|it| size(it) > 0).max_by_key(|it| size(it))
    else {
        return Ok(());
    };
    let hardware = machine.hardware().clone();
    let position = |fault: &Fault| {
        devices.iter().position(|&device| fault.part == Part::Chip(hardware.chip_of(device)))
    };
    for fault in machine.take_incidents(|fault| position(fault).is_some()) {
        if let (Effect::BitFlip { bit, seed }, Some(position)) = (fault.effect, position(&fault)) {
            let (ty, mut bytes) = (largest[position].ty(), largest[position].to_bytes()?);
            let element = Xoshiro256PlusPlus::seed_from_u64(seed)
                .random_range(0..ty.element_count() as u64) as usize;
            let bit =
                if ty.dtype == tpusim_ir::DType::Pred { 0 } else { bit as usize % ty.dtype.bits() };
            bytes[element * ty.dtype.host_bytes() + bit / 8] ^= 1 << (bit % 8);
            largest[position] = Shard::from_bytes(&ty, &bytes)?;
        }
    }
    Ok(())
}
