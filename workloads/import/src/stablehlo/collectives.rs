//! Collectives, with StableHLO's four ways of numbering group members resolved to one.

use itertools::Itertools;
use tpusim_ir::{Groups, Module, OpKind};

use super::Lowering;
use crate::error::{ImportError, Result, malformed, unsupported};
use crate::groups::{MAX_DEVICES, Numbering};
use crate::mlir::{Attr, Operation, natural};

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
            _ if op.flag("use_global_device_ids")? => Numbering::Devices,
            (_, false) => Numbering::Replicas,
            ("all_reduce" | "all_gather" | "reduce_scatter", _) => Numbering::InterleavedReplicas,
            _ => Numbering::Partitions,
        };
        let module = &self.builder.module;
        let groups = || -> Result<Groups> {
            let lists = match op.require("replica_groups")? {
                attr @ Attr::List(_) => self.meshes.groups(attr)?,
                attr => rows(attr)?,
            };
            Ok(numbering
                .groups(lists, module)
                .or_else(|it| malformed(format!("{name}: {it}")))?
                .into())
        };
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
                let pairs = numbering.devices(rows(op.require("source_target_pairs")?)?, module);
                let pairs = pairs.or_else(|it| malformed(format!("{name}: {it}")))?;
                OpKind::CollectivePermute(pairs.into_iter().flatten().tuples().collect())
            }
            _ => return unsupported(format!("the op {name}")),
        })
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
