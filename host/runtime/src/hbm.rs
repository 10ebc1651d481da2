//! Each device's HBM, as a component of its first core. It is charged and freed in the order of
//! the client's calls, whenever the launches run, so that running out of it repeats exactly.

use bevy_ecs::prelude::{Component, Entity, Resource, World};
use itertools::Itertools;
use parking_lot::MappedMutexGuard;
use tpusim_compiler::xla_size;
use tpusim_core::{Bytes, Core, DeviceId, Hardware};

use crate::{Code, Error, Result};

#[derive(Component, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryStats {
    pub limit: Bytes,
    /// Taken by buffers. A running program's temporaries are reserved instead.
    pub in_use: Bytes,
    pub peak_in_use: Bytes,
    /// How many buffers have been made, freed ones included.
    pub allocations: u64,
    pub largest_allocation: Bytes,
    /// The most that a launch has needed for its temporaries.
    pub peak_reserved: Bytes,
}

/// The entity that has each device's [`MemoryStats`].
#[derive(Resource)]
struct Memories(Vec<Entity>);

pub(crate) fn install(world: &mut World, hardware: &Hardware) {
    let mut cores = world.query::<(Entity, &Core)>();
    let cores = cores.iter(world).map(|(entity, core)| (core.0, entity));
    let first = cores.sorted_by_key(|&(device, _)| device).dedup_by(|a, b| a.0 == b.0);
    let entities = first.map(|(_, entity)| entity).collect_vec();
    let empty = MemoryStats { limit: hardware.chip().usable_hbm(), ..MemoryStats::default() };
    world.insert_batch(entities.iter().map(|&entity| (entity, empty)));
    world.insert_resource(Memories(entities));
}

/// Every device's HBM, locked.
pub(crate) struct Hbm<'a>(pub MappedMutexGuard<'a, World>);

impl Hbm<'_> {
    pub fn of(&mut self, device: DeviceId) -> &mut MemoryStats {
        let entity = self.0.resource::<Memories>().0[device.0 as usize];
        self.0.get_mut::<MemoryStats>(entity).expect("every device has HBM").into_inner()
    }

    /// The most that buffers have taken on any device.
    pub fn peak_in_use(&mut self) -> Option<Bytes> {
        self.0.query::<&MemoryStats>().iter(&self.0).map(|stats| stats.peak_in_use).max()
    }
}

impl MemoryStats {
    pub fn free(&self) -> Bytes {
        Bytes(self.limit.0.saturating_sub(self.in_use.0))
    }

    /// Fails as a TPU does unless these buffers fit together, and then returns what is left.
    pub(crate) fn check_buffers(
        &self,
        sizes: impl IntoIterator<Item = Bytes>,
        [x, y, z]: [u32; 3],
    ) -> Result<Bytes> {
        sizes.into_iter().try_fold(self.free(), |free, size| {
            free.0.checked_sub(size.0).map(Bytes).ok_or_else(|| {
                let (size, free) = (xla_size(size), xla_size(free));
                exhausted(format!(
                    "E0100: RuntimeBufferAllocationFailure:\nError allocating device buffer: \
                     Attempting to allocate {size}. That was not possible. There are {free} free.; \
                     ({x}x{y}x{z}_HBM0)"
                ))
            })
        })
    }

    pub(crate) fn allocate(&mut self, size: Bytes) {
        self.in_use.0 += size.0;
        self.allocations += 1;
        self.peak_in_use = self.peak_in_use.max(self.in_use);
        self.largest_allocation = self.largest_allocation.max(size);
    }

    pub(crate) fn release(&mut self, size: Bytes) {
        self.in_use.0 -= size.0;
    }

    /// Forgets the peaks.
    pub(crate) fn clear(&mut self) {
        let Self { limit, in_use, .. } = *self;
        *self = Self { limit, in_use, peak_in_use: in_use, ..Self::default() };
    }
}

/// Fails as a TPU does unless a program's temporaries fit in what its buffers leave `free`.
pub(crate) fn check_temporaries(program: &str, size: Bytes, free: Bytes) -> Result<()> {
    if size <= free {
        return Ok(());
    }
    let (size, free) = (xla_size(size), xla_size(free));
    Err(exhausted(format!(
        "E0101: RuntimeProgramAllocationFailure:\nError loading program '{program}': Attempting to \
         reserve {size} at the bottom of memory. That was not possible. There are {free} free, 0B \
         reserved, and {free} reservable."
    )))
}

fn exhausted(message: String) -> Error {
    Error::new(Code::ResourceExhausted, message)
}
