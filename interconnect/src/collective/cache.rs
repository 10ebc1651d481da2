//! Keeps routed patterns, under what was posted and under the devices that that comes to.
//!
//! The first key is found in constant time. The second takes a pass over the devices, but a search
//! lays hundreds of meshes on a slice, and their axes keep landing on the same links.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tpusim_core::{Placement, RunError};

/// A search tries placements without end, and each key has an element for every device.
const LIMIT: usize = 256;

pub(super) struct Cache<Posted, Placed, Routed> {
    by_posted: FxHashMap<(Posted, Placement), Arc<Routed>>,
    by_placed: FxHashMap<Placed, Arc<Routed>>,
}

impl<Posted, Placed, Routed> Default for Cache<Posted, Placed, Routed> {
    fn default() -> Self {
        Self { by_posted: FxHashMap::default(), by_placed: FxHashMap::default() }
    }
}

impl<Posted: Clone + Eq + Hash, Placed: Eq + Hash, Routed> Cache<Posted, Placed, Routed> {
    /// `route` sees only what `place` gives, so the result is the same whoever asked first.
    pub fn get(
        &mut self,
        (posted, placement): (&Posted, &Placement),
        place: impl FnOnce() -> Result<Placed, RunError>,
        route: impl FnOnce(&Placed) -> Routed,
    ) -> Result<&Routed, RunError> {
        Ok(match entry(&mut self.by_posted, (posted.clone(), placement.clone())) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacant) => {
                let placed = entry(&mut self.by_placed, place()?);
                vacant.insert(placed.or_insert_with_key(|it| route(it).into()).clone())
            }
        })
    }
}

fn entry<K: Eq + Hash, V>(map: &mut FxHashMap<K, V>, key: K) -> Entry<'_, K, V> {
    if map.len() >= LIMIT && !map.contains_key(&key) {
        map.clear();
    }
    map.entry(key)
}
