//! Transfers: the groups and pairs of those that the compiler adds, and those that a program asks
//! for itself, between devices or with the host.

use std::sync::Arc;

use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;
use tpusim_core::{Bytes, CollectiveKind, Groups, Hardware, Pairs, Transfer};
use tpusim_ir::{AxisRef, Module, OpId, OpKind, Value, xla};

use super::Partitioner;
use crate::graph::{ArrayId, Arrays, Movement, Role, Route, Space};
use crate::sharding::{AtomSet, Atoms, Axes, Split};

/// No set of atoms has bit 0, so these channels are unlike those of any mesh axes.
const TO_HOST: u64 = 1;
const FROM_HOST: u64 = 3;

/// Keeps what takes time in proportion to the devices, so that it is done once for all ops.
#[derive(Default)]
pub(super) struct Routes {
    along: FxHashMap<AtomSet, (Groups, Route)>,
    listed: FxHashMap<*const Vec<u32>, Option<(Groups, Route)>>,
    shifts: FxHashMap<Axes, Pairs>,
}

impl Routes {
    /// The groups that differ along `set`, whose atoms are of one mesh.
    pub fn along(
        &mut self,
        atoms: &Atoms,
        set: AtomSet,
        module: &Module,
        hardware: &Hardware,
    ) -> (Groups, Route) {
        let make = || {
            let grid = atoms.grid(set).expect("a split has one mesh");
            let sizes = grid.parts.iter().map(|part| part.1.size);
            let shape = [module.replica_count as u32].into_iter().chain(sizes).collect_vec();
            let axes = grid
                .parts
                .iter()
                .positions(|part| set >> part.0 & 1 == 1)
                .map(|index| index + 1)
                .collect_vec();
            let mut groups = Groups::along(&shape, &axes);
            let mut reach = shape[axes[0]..].iter().product::<u32>() - 1;
            if !grid.mesh.partitions.is_empty() {
                let count = module.partition_count as u32;
                let renumber = |member: &u32| {
                    member / count * count + grid.mesh.partitions[(member % count) as usize]
                };
                let members = groups.members().iter().map(renumber).collect_vec();
                reach = members[..groups.size() as usize].iter().copied().max().unwrap_or(0);
                groups = Groups::listed(groups.size(), members).unwrap_or(groups);
            }
            let name = |axis: &AxisRef| &grid.mesh.axes[axis.axis as usize].name;
            let names = grid.axes(grid.ordered(set).atoms()).iter().map(name).dedup().join(",");
            (
                groups,
                Route {
                    channel: set,
                    crosses_slices: leaves_first_slice(reach, hardware),
                    axes: Some(names.into()),
                },
            )
        };
        self.along.entry(set).or_insert_with(make).clone()
    }

    /// `None` if no device has anyone to talk to. Uneven groups are timed as the largest ones.
    fn listed(&mut self, groups: &Arc<[Vec<u32>]>, hardware: &Hardware) -> Option<(Groups, Route)> {
        let make = || {
            let size = groups.iter().map(Vec::len).max().filter(|&size| size > 1)?;
            let members =
                groups.iter().filter(|group| group.len() == size).flatten().copied().collect_vec();
            let reach = members[..size].iter().copied().max()?;
            let route = Route {
                channel: channel(members[0], members[1]),
                crosses_slices: leaves_first_slice(reach, hardware),
                axes: None,
            };
            Some((Groups::listed(size as u32, members)?, route))
        };
        self.listed.entry(groups.as_ptr()).or_insert_with(make).clone()
    }

    /// Each device sends to the next along `axes`.
    pub fn shift(&mut self, atoms: &Atoms, axes: Axes) -> Pairs {
        let make = || {
            let grid = atoms.grid(axes.set()).expect("a split has one mesh");
            let shape = grid.parts.iter().map(|part| part.1.size).collect_vec();
            let along = axes.atoms().map(|atom| usize::from(atom - grid.parts[0].0)).collect_vec();
            let groups = Groups::along(&shape, &along);
            let members = groups
                .members()
                .iter()
                .map(|&at| grid.mesh.partition_at(at as usize) as u32)
                .collect_vec();
            Pairs::new(
                members
                    .chunks(groups.size() as usize)
                    .flat_map(|group| group.iter().copied().tuple_windows()),
            )
        };
        self.shifts.entry(axes).or_insert_with(make).clone()
    }
}

/// Who sends to whom so that each device gets its tile of `goal`, which lies within one tile of
/// `now`. A device that has its tile already keeps it.
pub(super) fn between(atoms: &Atoms, now: &Split, goal: &Split, rank: usize) -> Option<Pairs> {
    // The tile of `now` that holds each device's tile of `split`.
    let by_tile = |split: &Split| {
        let grid = atoms.grid(split.used())?;
        let mut tiles = vec![0; grid.mesh.size()];
        for dim in 0..rank {
            let [count, own] = [now, split].map(|split| atoms.count(split.dim(dim)));
            let indices = if count > 1 { grid.indices(split.dim(dim)) } else { continue };
            for (position, index) in indices.into_iter().enumerate() {
                let tile = &mut tiles[grid.mesh.partition_at(position)];
                *tile = *tile * count + index as usize / (own / count);
            }
        }
        Some(tiles)
    };
    let (has, needs) = (by_tile(now)?, by_tile(goal)?);
    let movers =
        (0..has.len().min(needs.len()) as u32).filter(|&id| has[id as usize] != needs[id as usize]);
    let in_order = |tiles: &[usize]| movers.clone().sorted_by_key(|&id| tiles[id as usize]);
    Some(Pairs::new(izip!(in_order(&has), in_order(&needs))))
}

/// Launches usually number their devices slice by slice. This only guides the schedule.
fn leaves_first_slice(position: u32, hardware: &Hardware) -> bool {
    position >= hardware.device_count() / hardware.slices()
}

fn channel(from: u32, to: u32) -> u64 {
    u64::from(from.abs_diff(to)) << 3 | 5
}

impl Movement {
    pub fn new(transfer: Transfer, route: Route, reason: Option<&'static str>) -> Box<Self> {
        Box::new(Self { transfer, route, reason })
    }

    fn with_host(to_host: bool, bytes: Bytes) -> Box<Self> {
        let (transfer, channel) = if to_host {
            (Transfer::ToHost(bytes), TO_HOST)
        } else {
            (Transfer::FromHost(bytes), FROM_HOST)
        };
        Self::new(transfer, Route { channel, ..Route::default() }, None)
    }
}

impl Partitioner<'_> {
    /// The array in host memory or in HBM.
    pub(super) fn place(&mut self, array: ArrayId, on_host: bool) -> ArrayId {
        let from = &self.graph.arrays[array];
        if (from.space == Space::Host) == on_host {
            return array;
        }
        let movement = Movement::with_host(on_host, Bytes(from.bytes));
        let moved = self.derive(Role::Transfer(movement), array, from.ty.clone());
        self.graph.arrays[moved].space = if on_host { Space::Host } else { Space::Hbm };
        moved
    }

    /// Sends an operand that one device alone holds to the one other device that runs `user`.
    pub(super) fn hand_over(&mut self, array: ArrayId, operand: Value, user: OpId) -> ArrayId {
        let to =
            self.module[user].results.first().and_then(|&result| self.shardings.device_of(result));
        let pair =
            to.and_then(|to| Some((self.shardings.device_of(self.flow.source(operand))?, to)));
        let Some(pair) = pair.filter(|(from, to)| from != to) else { return array };
        let (bytes, ty) =
            (Bytes(self.graph.arrays[array].unpadded_bytes()), self.graph.arrays[array].ty.clone());
        let transfer = Transfer::Permute { bytes, pairs: Pairs::new([pair]) };
        let movement =
            Movement::new(transfer, Route::default(), Some("its user runs on another device"));
        self.derive(Role::Transfer(movement), array, ty)
    }

    /// Adds the node of an op that is itself a transfer, and says whether it was one.
    pub(super) fn communicate(&mut self, id: OpId, inputs: &Arrays, outputs: &Arrays) -> bool {
        let (kind, arrays) = (&self.module[id].kind, &self.graph.arrays);
        let bytes = |ids: &[ArrayId]| {
            Bytes(ids.iter().fold(0u64, |sum, &id| sum.saturating_add(arrays[id].unpadded_bytes())))
        };
        let is_on_host =
            |ids: &Arrays| ids.first().is_some_and(|&id| arrays[id].space == Space::Host);
        let mut collective = |kind, groups, sent: &[ArrayId]| {
            let (groups, route) = self.routes.listed(groups, self.hardware)?;
            Some(Movement::new(
                Transfer::Collective { kind, bytes: bytes(sent), groups },
                route,
                None,
            ))
        };
        let movement = match kind {
            OpKind::AllReduce(groups) => collective(CollectiveKind::AllReduce, groups, inputs),
            OpKind::AllGather { groups, .. } => {
                collective(CollectiveKind::AllGather, groups, inputs)
            }
            OpKind::ReduceScatter { groups, .. } => {
                collective(CollectiveKind::ReduceScatter, groups, inputs)
            }
            OpKind::AllToAll { groups, .. } => collective(CollectiveKind::AllToAll, groups, inputs),
            OpKind::CollectiveBroadcast(groups) => {
                collective(CollectiveKind::Broadcast, groups, inputs)
            }
            OpKind::CollectivePermute(pairs) => {
                pairs.iter().find(|(from, to)| from != to).map(|&(from, to)| {
                    let route = Route {
                        channel: channel(from, to),
                        crosses_slices: leaves_first_slice(from.abs_diff(to), self.hardware),
                        axes: None,
                    };
                    let mut moving = pairs.to_vec();
                    moving.retain(|(from, to)| from != to);
                    let pairs = Pairs::new(moving);
                    Movement::new(Transfer::Permute { bytes: bytes(inputs), pairs }, route, None)
                })
            }
            OpKind::Send { .. } => Some(Movement::with_host(true, bytes(inputs))),
            OpKind::Recv { .. } => Some(Movement::with_host(false, bytes(outputs))),
            OpKind::CustomCall(call)
                if matches!(&*call.target, xla::COPY | xla::COPY_START)
                    && is_on_host(inputs) != is_on_host(outputs) =>
            {
                Some(Movement::with_host(is_on_host(outputs), bytes(inputs)))
            }
            OpKind::CustomCall(call) if call.target == RAGGED_ALL_TO_ALL && !inputs.is_empty() => {
                let Some(groups) = ragged_groups(call) else { return false };
                let movement = collective(CollectiveKind::AllToAll, &groups, &inputs[..1]);
                self.routes.listed.remove(&groups.as_ptr());
                movement
            }
            _ => return false,
        };
        let role = movement.map_or(Role::Barrier, Role::Transfer);
        self.push(role, inputs.clone(), outputs.clone()).has_side_effect = kind.has_side_effect();
        true
    }
}

pub(crate) const RAGGED_ALL_TO_ALL: &str = "ragged_all_to_all";

fn ragged_groups(call: &tpusim_ir::CustomCall) -> Option<Arc<[Vec<u32>]>> {
    let groups = call.backend_config.as_ref()?.as_dictionary()?.get("replica_groups")?;
    let tpusim_ir::Attribute::Tensor(ty, _) = groups else { return None };
    let members: Vec<u32> =
        groups.as_integers()?.into_iter().map(|id| id.try_into().ok()).collect::<Option<_>>()?;
    Some(members.chunks(*ty.dims.last().filter(|&&size| size > 0)?).map(<[u32]>::to_vec).collect())
}
