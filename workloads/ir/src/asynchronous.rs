//! JAX's explicit start and done pairs, which arrive as custom calls. The start becomes the plain op
//! and the done a barrier, so that no consumer has to know them.

use serde_json::Value as Json;

use crate::{Attribute, Composite, Groups, Module, OpId, OpKind};

impl Module {
    /// The ordinary op that each start or done stands for. One whose settings cannot be read is left
    /// out, and so stays a custom call. The module must be verified again once they are put in.
    pub fn synchronous_ops(&self) -> Vec<(OpId, OpKind)> {
        self.ops.keys().filter_map(|op| Some((op, self.synchronous(op)?))).collect()
    }

    fn synchronous(&self, op: OpId) -> Option<OpKind> {
        let OpKind::CustomCall(call) = &self[op].kind else { return None };
        let setting = |name: &str| {
            let text = self
                .frontend_attributes
                .get(&op)?
                .get("async_collective_config")
                .and_then(Attribute::as_str)?;
            Some(serde_json::from_str::<Json>(text).ok()?.get_mut(name)?.take())
        };
        let dimension = |name: &str| serde_json::from_value(setting(name)?).ok();
        let groups = || {
            serde_json::from_value::<Vec<Vec<u32>>>(setting("replica_groups")?)
                .ok()
                .map(Groups::from)
        };
        Some(match call.target.as_str() {
            "all-gather-start" => OpKind::AllGather {
                dimension: dimension("all_gather_dimension")?,
                groups: groups()?,
            },
            "all-reduce-start" => OpKind::AllReduce(groups()?),
            "all-to-all-start" => OpKind::AllToAll {
                split_dimension: dimension("split_dimension")?,
                concat_dimension: dimension("concat_dimension")?,
                groups: groups()?,
            },
            "collective-permute-start" => OpKind::CollectivePermute(
                serde_json::from_value::<Vec<(u32, u32)>>(setting("permutation")?).ok()?.into(),
            ),
            "reduce-scatter-start" => OpKind::ReduceScatter {
                dimension: dimension("scatter_dimension")?,
                groups: groups()?,
            },
            "compute-on-start" => OpKind::Composite(Box::new(Composite {
                name: "compute_on".into(),
                ..Composite::default()
            })),
            "xla.async_dynamic_update_slice_start" => OpKind::DynamicUpdateSlice,
            "all-gather-done"
            | "all-reduce-done"
            | "all-to-all-done"
            | "collective-permute-done"
            | "reduce-scatter-done"
            | "compute-on-done"
            | "xla.async_dynamic_update_slice_done" => OpKind::OptimizationBarrier,
            _ => return None,
        })
    }
}
