//! The groups of a collective, which both readers resolve to lists of devices.

use itertools::{Itertools, iproduct};
use tpusim_ir::{AxisRef, Mesh, Module};

/// Two devices on each chip of the largest scenario.
pub(crate) const MAX_DEVICES: usize = 2 * 262_144;

/// What the ids in a collective's groups count.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Numbering {
    /// Each partition has its own copy of the groups.
    Replicas,
    /// Each replica has its own copy of the groups.
    Partitions,
    /// Replicas, each standing for all of its partitions, which HLO lists together.
    WholeReplicas,
    /// The same, listed a partition at a time, as StableHLO specifies.
    InterleavedReplicas,
    Devices,
}

impl Numbering {
    /// No lists at all mean one group of everybody.
    pub fn groups(
        self,
        mut lists: Vec<Vec<u32>>,
        module: &Module,
    ) -> Result<Vec<Vec<u32>>, String> {
        if lists.is_empty() {
            lists.push((0..self.count(module)).collect());
        }
        self.devices(lists, module)
    }

    /// The lists with the ids of devices, or what is wrong with them.
    pub fn devices(self, lists: Vec<Vec<u32>>, module: &Module) -> Result<Vec<Vec<u32>>, String> {
        let count = self.count(module);
        if let Some(member) = lists.iter().flatten().find(|&&member| member >= count) {
            return Err(format!("it names device {member} of {count}"));
        }
        // A permute names each device at most twice. The bound keeps the copies below small.
        if lists.iter().map(|list| list.len().max(1)).sum::<usize>() > 2 * count as usize {
            return Err(format!("its groups list too many members for {count} devices"));
        }
        let (replicas, partitions) = (module.replica_count as u32, module.partition_count as u32);
        let id = |replica: u32, partition: u32| replica * partitions + partition;
        Ok(match self {
            Self::Devices => lists,
            Self::Replicas => iproduct!(&lists, 0..partitions)
                .map(|(list, partition)| list.iter().map(|&it| id(it, partition)).collect())
                .collect(),
            Self::Partitions => iproduct!(0..replicas, &lists)
                .map(|(replica, list)| list.iter().map(|&it| id(replica, it)).collect())
                .collect(),
            Self::WholeReplicas => lists
                .iter()
                .map(|list| iproduct!(list, 0..partitions).map(|(&r, p)| id(r, p)).collect())
                .collect(),
            Self::InterleavedReplicas => lists
                .iter()
                .map(|list| iproduct!(0..partitions, list).map(|(p, &r)| id(r, p)).collect())
                .collect(),
        })
    }

    fn count(self, module: &Module) -> u32 {
        (match self {
            Self::Replicas | Self::WholeReplicas | Self::InterleavedReplicas => {
                module.replica_count
            }
            Self::Partitions => module.partition_count,
            Self::Devices => module.replica_count * module.partition_count,
        }) as u32
    }
}

/// The groups whose members differ only along `axes`. `None` if those overlap.
pub(crate) fn groups_along(mesh: &Mesh, axes: &[AxisRef]) -> Option<Vec<Vec<u32>>> {
    if !are_apart(axes) {
        return None;
    }
    let order = |&position: &usize| {
        let offsets = axes.iter().map(|&it| mesh.index_along(&[it], position) * mesh.stride(it));
        (position.wrapping_sub(offsets.sum()), mesh.index_along(axes, position))
    };
    let members = (0..mesh.size()).sorted_by_cached_key(order);
    let members = members.map(|position| mesh.partition_at(position) as u32).collect_vec();
    let size = axes.iter().map(|axis| axis.size as usize).product();
    Some(members.chunks(size).map(<[u32]>::to_vec).collect())
}

/// Whether no two of them have part of an axis in common.
pub(crate) fn are_apart(axes: &[AxisRef]) -> bool {
    axes.iter().tuple_combinations().all(|(first, second)| {
        first.axis != second.axis
            || first.pre_size * first.size <= second.pre_size
            || second.pre_size * second.size <= first.pre_size
    })
}

/// The part of a whole axis that is `size` long and follows `pre_size`, if there is one.
pub(crate) fn sub_axis(whole: AxisRef, pre_size: u32, size: u32) -> Option<AxisRef> {
    let fits = whole.size.is_multiple_of(pre_size.checked_mul(size)?);
    fits.then_some(AxisRef { pre_size, size, ..whole })
}
