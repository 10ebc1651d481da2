//! Collectives, with StableHLO's four ways of numbering group members resolved to one.

use itertools::{Itertools, iproduct};
use tpusim_ir::{Groups, Module, OpKind};

use super::Lowering;
use crate::error::{ImportError, Result, unsupported};
use crate::mlir::{Attr, Operation, natural};

/// Two devices on each chip of the largest scenario.
pub(crate) const MAX_DEVICES: usize = 2 * 262_144;

/// What the ids in a collective's groups count.
#[derive(Clone, Copy)]
enum Numbering {
    /// Replicas; each partition has its own copy of the groups.
    CrossReplica,
    /// Partitions; each replica has its own copy of the groups.
    CrossPartition,
    /// Replicas, each standing for all of its partitions.
    CrossReplicaAndPartition,
    Flattened,
}

pub(super) fn check_device_count(module: &Module) -> Result<()> {
    match module.partition_count.checked_mul(module.replica_count) {
        Some(1..=MAX_DEVICES) => Ok(()),
        _ => Err(ImportError::Limit(format!("it must run on 1 to {MAX_DEVICES} devices"))),
    }
}

impl Lowering<'_> {
    /// The last resort for an op's name: anything that is not a collective is unsupported.
    pub(super) fn collective(&self, name: &str, op: &Operation) -> Result<OpKind> {
        let has_channel = op.get("channel_id").map_or(Ok(0), Attr::integer)? > 0;
        let numbering = match (name, has_channel) {
            _ if op.flag("use_global_device_ids")? => Numbering::Flattened,
            (_, false) => Numbering::CrossReplica,
            ("all_reduce" | "all_gather" | "reduce_scatter", _) => {
                Numbering::CrossReplicaAndPartition
            }
            _ => Numbering::CrossPartition,
        };
        let groups = || self.groups(op.require("replica_groups")?, numbering);
        Ok(match name {
            "partition_id" => OpKind::PartitionId,
            "replica_id" => OpKind::ReplicaId,
            "all_reduce" => OpKind::AllReduce(groups()?),
            "all_gather" => {
                OpKind::AllGather { dimension: op.index("all_gather_dim")?, groups: groups()? }
            }
            "reduce_scatter" => OpKind::ReduceScatter {
                dimension: op.index("scatter_dimension")?,
                groups: groups()?,
            },
            "all_to_all" => OpKind::AllToAll {
                split_dimension: op.index("split_dimension")?,
                concat_dimension: op.index("concat_dimension")?,
                groups: groups()?,
            },
            "collective_broadcast" if !op.flag("has_dynamic_root")? => {
                OpKind::CollectiveBroadcast(groups()?)
            }
            "collective_permute" => {
                let pairs = self.flatten(rows(op.require("source_target_pairs")?)?, numbering);
                OpKind::CollectivePermute(pairs.into_iter().flatten().tuples().collect())
            }
            _ => return unsupported(format!("the op {name}")),
        })
    }

    fn groups(&self, attr: &Attr, numbering: Numbering) -> Result<Groups> {
        let Module { replica_count, partition_count, .. } = self.builder.module;
        let mut groups = match attr {
            Attr::List(_) => self.meshes.groups(attr)?,
            _ => rows(attr)?,
        };
        if groups.is_empty() {
            let everyone = match numbering {
                Numbering::CrossReplica | Numbering::CrossReplicaAndPartition => replica_count,
                Numbering::CrossPartition => partition_count,
                Numbering::Flattened => replica_count * partition_count,
            };
            groups.push((0..everyone as u32).collect());
        }
        Ok(self.flatten(groups, numbering).into())
    }

    fn flatten(&self, groups: Vec<Vec<u32>>, numbering: Numbering) -> Vec<Vec<u32>> {
        let replicas = 0..self.builder.module.replica_count as u32;
        let partitions = 0..self.builder.module.partition_count as u32;
        let id = |replica: u32, partition| {
            replica.saturating_mul(partitions.end).saturating_add(partition)
        };
        match numbering {
            Numbering::Flattened => groups,
            Numbering::CrossReplica => iproduct!(&groups, partitions.clone())
                .map(|(group, partition)| {
                    group.iter().map(|&replica| id(replica, partition)).collect()
                })
                .collect(),
            Numbering::CrossPartition => iproduct!(&groups, replicas)
                .map(|(group, replica)| {
                    group.iter().map(|&partition| id(replica, partition)).collect()
                })
                .collect(),
            Numbering::CrossReplicaAndPartition => groups
                .iter()
                .map(|group| iproduct!(partitions.clone(), group).map(|(p, &r)| id(r, p)).collect())
                .collect(),
        }
    }
}

/// The rows of a matrix of ids, less the -1 that pads a short row.
fn rows(attr: &Attr) -> Result<Vec<Vec<u32>>> {
    let width = match attr {
        Attr::Tensor(ty, _) => ty.dims.last().copied().unwrap_or(1).max(1),
        _ => 1,
    };
    let members = |row: &[i64]| row.iter().filter(|&&id| id != -1).map(|&id| natural(id)).collect();
    attr.integers()?.chunks(width).map(members).collect()
}
