//! Collectives, and the three ways that HLO writes their groups.

use itertools::Itertools;
use tpusim_ir::{DeviceOrder, Groups, OpKind, Value};

use super::attributes::nested_numbers;
use super::{Lowering, call, meshes};
use crate::error::Result;
use crate::groups::Numbering;
use crate::hlo::fields::{field, inside};
use crate::hlo::{Instruction, Shape};

impl<'a> Lowering<'a> {
    pub(super) fn collective(
        &mut self,
        it: &Instruction,
        opcode: &str,
        operands: usize,
    ) -> Result<Option<OpKind>> {
        let dimension = || it.read("dimensions", "{0}", |text| inside(text).parse().ok());
        Ok(Some(match opcode {
            // The TPU compiler writes a reduce-scatter as a fusion of an all-reduce and a slice.
            "all-reduce" if operands == 1 && self.scope.starts_with("all-reduce-scatter") => {
                OpKind::ReduceScatter { dimension: 0, groups: self.groups(it, opcode)? }
            }
            "all-reduce" => OpKind::AllReduce(self.groups(it, opcode)?),
            "all-gather" => {
                OpKind::AllGather { dimension: dimension()?, groups: self.groups(it, opcode)? }
            }
            "reduce-scatter" => {
                OpKind::ReduceScatter { dimension: dimension()?, groups: self.groups(it, opcode)? }
            }
            "all-to-all" => {
                let dimension = if operands == 1 { dimension()? } else { 0 };
                OpKind::AllToAll {
                    split_dimension: dimension,
                    concat_dimension: dimension,
                    groups: self.groups(it, opcode)?,
                }
            }
            "collective-broadcast" => OpKind::CollectiveBroadcast(self.groups(it, opcode)?),
            "collective-permute" => {
                let pairs = self.groups(it, opcode)?;
                OpKind::CollectivePermute(
                    pairs.iter().filter_map(|pair| pair.iter().copied().collect_tuple()).collect(),
                )
            }
            _ => return Ok(None),
        }))
    }

    /// In a scheduled program, a collective that is not started apart holds up all that follows.
    pub(super) fn exchange(
        &mut self,
        it: &'a Instruction,
        kind: OpKind,
        operands: &[Value],
        shape: &Shape,
    ) -> Result<Vec<Value>> {
        // A collective that runs beside several fusions is repeated in each, as a chain.
        let chain =
            it.attributes.get("frontend_attributes").and_then(|text| field(text, "chain_id", b','));
        if chain.is_some() && !self.chained.insert(it.attributes.get("channel_id")) {
            return Ok(self.emit(call("AllocateBuffer"), &[], shape, &[]));
        }
        let mut results = Vec::new();
        let takes_one = matches!(kind, OpKind::ReduceScatter { .. } | OpKind::CollectivePermute(_));
        let parts = match shape {
            Shape::Tuple(elements) if takes_one => operands.chunks(1).zip(elements).collect_vec(),
            _ => vec![(operands, shape)],
        };
        for (operands, shape) in parts {
            let combines = matches!(kind, OpKind::AllReduce(_) | OpKind::ReduceScatter { .. });
            let regions = if combines {
                vec![self.region(self.callee(it, "to_apply")?)?]
            } else {
                Vec::new()
            };
            results.extend(self.emit(kind.clone(), operands, shape, &regions));
        }
        if self.builder.module.is_optimized && !self.is_async && chain.is_none() {
            results = self.emit(OpKind::OptimizationBarrier, &results, shape, &[]);
        }
        Ok(results)
    }

    /// The two ends of a chain. The start passes the collective's result on among other buffers,
    /// and the end waits for it.
    pub(super) fn chain_end(
        &mut self,
        is_start: bool,
        operands: &[Value],
        shape: &Shape,
    ) -> Vec<Value> {
        let mut results = Vec::new();
        for (ty, layout) in shape.leaves() {
            let alike = operands
                .iter()
                .copied()
                .filter(|&operand| self.builder.module[operand] == *ty)
                .collect_vec();
            let leaf = Shape::Array(ty.clone(), layout.clone());
            results.push(match alike[..] {
                [] => self.emit(call("AllocateBuffer"), &[], &leaf, &[])[0],
                [result, ..] if is_start => result,
                _ => self.emit(
                    OpKind::OptimizationBarrier,
                    &alike,
                    &Shape::Tuple(vec![leaf; alike.len()]),
                    &[],
                )[0],
            });
        }
        results
    }

    fn groups(&mut self, it: &Instruction, opcode: &str) -> Result<Groups> {
        let (numbering, text) = (numbering(it, opcode), groups_text(it));
        if let Some(known) = self.groups.get(&(text.clone(), numbering)) {
            return Ok(known.clone());
        }
        let Some(lists) = parse_groups(&text) else {
            return it.fail(format!("cannot read the groups {text}"));
        };
        let groups = match opcode {
            "collective-permute" => numbering.devices(lists, &self.builder.module),
            _ => numbering.groups(lists, &self.builder.module),
        };
        let groups = Groups::from(groups.or_else(|problem| it.fail(problem))?);
        self.groups.insert((text, numbering), groups.clone());
        Ok(groups)
    }
}

pub(super) fn numbering(it: &Instruction, opcode: &str) -> Numbering {
    match it.attributes.get("channel_id") {
        None => Numbering::Replicas,
        _ if it.flag("use_global_device_ids") => Numbering::Devices,
        _ if opcode.starts_with("all-to-all") || opcode.starts_with("collective-") => {
            Numbering::Partitions
        }
        _ => Numbering::WholeReplicas,
    }
}

/// A mesh's device order reads as an attribute of its own, so it is joined back on.
pub(super) fn groups_text(it: &Instruction) -> String {
    ["replica_groups", "device_ids", "source_target_pairs"]
        .iter()
        .filter_map(|key| it.attributes.get(key))
        .join(" ")
}

/// `{{0,1},{2,3}}`, `[2,2]<=[4]` or `mesh['x'=2,'y'=2] ([2,2]T(1,0)) {'y'}`.
pub(super) fn parse_groups(text: &str) -> Option<Vec<Vec<u32>>> {
    if text.starts_with("mesh") {
        return meshes::groups(text);
    }
    if !text.starts_with('[') {
        return nested_numbers(text);
    }
    let (dims, order) = DeviceOrder::parse_shaped(text)?;
    Some(order.to_vec().chunks(*dims.last()?).map(<[u32]>::to_vec).collect())
}
