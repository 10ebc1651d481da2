//! Collectives, and the three ways that HLO writes their groups.

use std::sync::Arc;

use itertools::{Itertools, iproduct};
use tpusim_ir::{AxisRef, DeviceOrder, Groups, Mesh, MeshAxis, OpKind, Value};

use super::attributes::nested_numbers;
use super::{Lowering, call};
use crate::error::Result;
use crate::hlo::parse::{field, inside, items};
use crate::hlo::{Instruction, Shape};

/// What the numbers in a group count.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Mode {
    Replicas,
    Partitions,
    /// Replicas, each with all its partitions.
    WholeReplicas,
    Devices,
}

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
        let (mode, text) = (mode(it, opcode), groups_text(it));
        if let Some(known) = self.groups.get(&(text.clone(), mode)) {
            return Ok(known.clone());
        }
        let Some(mut lists) = parse_groups(&text) else {
            return it.fail(format!("cannot read the groups {text}"));
        };
        let (replicas, partitions) =
            (self.builder.module.replica_count as u32, self.builder.module.partition_count as u32);
        let count = match mode {
            Mode::Replicas | Mode::WholeReplicas => replicas,
            Mode::Partitions => partitions,
            Mode::Devices => replicas * partitions,
        };
        if let Some(member) = lists.iter().flatten().find(|&&member| member >= count) {
            return it.fail(format!("it names device {member} of {count}"));
        }
        if lists.is_empty() && opcode != "collective-permute" {
            lists.push((0..count).collect());
        }
        let map = |list: &Vec<u32>, id: &dyn Fn(u32) -> u32| {
            list.iter().map(|&member| id(member)).collect_vec()
        };
        let groups: Groups = match mode {
            Mode::Devices => lists.into(),
            Mode::Replicas => iproduct!(&lists, 0..partitions)
                .map(|(list, at)| map(list, &|it| it * partitions + at))
                .collect(),
            Mode::Partitions => iproduct!(0..replicas, &lists)
                .map(|(at, list)| map(list, &|it| at * partitions + it))
                .collect(),
            Mode::WholeReplicas => lists
                .iter()
                .map(|list| {
                    iproduct!(list, 0..partitions).map(|(it, at)| it * partitions + at).collect()
                })
                .collect(),
        };
        self.groups.insert((text, mode), groups.clone());
        Ok(groups)
    }
}

pub(super) fn mode(it: &Instruction, opcode: &str) -> Mode {
    match it.attributes.get("channel_id") {
        None => Mode::Replicas,
        _ if it.flag("use_global_device_ids") => Mode::Devices,
        _ if opcode.starts_with("all-to-all") || opcode.starts_with("collective-") => {
            Mode::Partitions
        }
        _ => Mode::WholeReplicas,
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
    let (members, size) = if let Some(rest) = text.strip_prefix("mesh") {
        mesh_groups(rest)?
    } else if text.starts_with('[') {
        let (dims, order) = DeviceOrder::parse_shaped(text)?;
        (order.to_vec(), *dims.last()?)
    } else {
        return nested_numbers(text);
    };
    Some(members.chunks(size).map(<[u32]>::to_vec).collect())
}

fn mesh_groups(text: &str) -> Option<(Vec<u32>, usize)> {
    let parts = items(text, b' ').collect_vec();
    let axis = |text: &str| {
        let (name, size) = text.split_once('=')?;
        Some(MeshAxis { name: name.to_owned(), size: size.parse().ok()? })
    };
    let axes: Vec<_> = items(inside(parts.first()?), b',').map(axis).collect::<Option<_>>()?;
    let sizes = axes.iter().map(|axis| axis.size).join(",");
    let order = match parts[1..] {
        [order, _] if inside(order).starts_with('[') => format!("<={}", inside(order)),
        [order, _] => inside(order).to_owned(),
        _ => format!("<=[{sizes}]"),
    };
    let partitions = DeviceOrder::parse_shaped(&format!("[{sizes}]{order}"))?.1.to_vec();
    let mesh = Arc::new(Mesh { axes, partitions });
    let reference = |text: &str| {
        let Some((name, part)) = text.split_once(":(") else { return mesh.axis_named(text) };
        let (whole, (pre_size, size)) = (mesh.axis_named(name)?, part.split_once(')')?);
        let part = AxisRef { pre_size: pre_size.parse().ok()?, size: size.parse().ok()?, ..whole };
        whole.size.is_multiple_of(part.pre_size.checked_mul(part.size)?).then_some(part)
    };
    let along: Vec<_> = items(inside(parts.last()?), b',').map(reference).collect::<Option<_>>()?;
    let size = along
        .iter()
        .try_fold(1usize, |size, axis| size.checked_mul(axis.size as usize))
        .filter(|&size| size <= mesh.size())?;
    let offset = |at: usize| {
        along.iter().map(|&axis| mesh.index_along(&[axis], at) * mesh.stride(axis)).sum::<usize>()
    };
    let positions = (0..mesh.size())
        .sorted_by_cached_key(|&at| (at.wrapping_sub(offset(at)), mesh.index_along(&along, at)));
    Some((positions.map(|at| mesh.partitions[at]).collect(), size))
}
