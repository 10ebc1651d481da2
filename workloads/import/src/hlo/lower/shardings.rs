//! Shardings in HLO: XLA's own, or Shardy's, which JAX carries in frontend attributes.

use std::sync::Arc;

use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;
use tpusim_ir::{ManualComputation, Mesh, OpKind, Sharding, Value, XlaSharding};

use super::Lowering;
use super::collectives::{Mode, groups_text, mode, parse_groups};
use crate::error::{ImportError, Result};
use crate::hlo::parse::{field, fields, unquote};
use crate::hlo::{Computation, HloModule, Instruction};
use crate::mlir::{Attr, read_attribute};
use crate::stablehlo::{MAX_DEVICES, Meshes};

pub(super) struct Shardings {
    /// Shardy's meshes. If there are any, XLA's shardings only repeat Shardy's.
    meshes: Meshes,
    declared: Vec<Arc<Mesh>>,
    /// By their text. `meshes` knows attributes by address, so they must stay alive.
    attributes: FxHashMap<String, Attr>,
    converted: FxHashMap<(XlaSharding, usize), Arc<Sharding>>,
}

impl Shardings {
    pub fn new(hlo: &HloModule) -> Result<Self> {
        let (mut meshes, mut declared) = (Meshes::default(), Vec::new());
        let text = hlo
            .attributes
            .get("frontend_attributes")
            .and_then(|text| field(text, "xla.sdy.meshes", b','));
        let text = unquote(text.unwrap_or(""));
        // A mesh's own `device_ids` follow a comma too, so only the next name ends it.
        for (start, end) in
            text.match_indices("= #sdy.mesh<").map(|it| it.0).chain([text.len()]).tuple_windows()
        {
            let name = text[..start].trim_end().rsplit(['{', ' ', ',']).next().unwrap_or("");
            declared.push(meshes.declare_as(name, &read_attribute(&text[start + 1..end])?)?);
        }
        Ok(Self {
            meshes,
            declared,
            attributes: FxHashMap::default(),
            converted: FxHashMap::default(),
        })
    }

    pub fn into_meshes(self) -> Vec<Arc<Mesh>> {
        let converted = self.converted.into_values().map(|sharding| sharding.mesh.clone());
        self.declared
            .into_iter()
            .chain(converted.unique().sorted_by_key(|mesh| mesh.to_string()))
            .collect()
    }

    /// Shardy's sharding of the `index`th of some values, from a frontend attribute.
    fn shardy(
        &mut self,
        it: &Instruction,
        key: &str,
        index: usize,
        rank: usize,
    ) -> Result<Option<Arc<Sharding>>> {
        let Some(text) = frontend(it, key) else { return Ok(None) };
        if !self.attributes.contains_key(&text) {
            self.attributes.insert(text.clone(), read_attribute(&text)?);
        }
        let attribute = &self.attributes[&text];
        let own = if text.starts_with("#sdy.sharding_per_value") {
            attribute.list()?.get(index)
        } else {
            Some(attribute)
        };
        own.map(|own| self.meshes.sharding(own, rank)).transpose()
    }
}

fn frontend(it: &Instruction, key: &str) -> Option<String> {
    fields(it.attributes.get("frontend_attributes")?, b',')
        .find(|it| it.0 == key)
        .map(|it| unquote(it.1))
}

impl<'a> Lowering<'a> {
    /// The header may leave the counts out, and then the shardings and the groups tell them.
    pub(super) fn count_devices(&mut self) -> Result<()> {
        fn reach(sharding: &XlaSharding) -> usize {
            match sharding {
                XlaSharding::Maximal(device) => (*device).max(0) as usize + 1,
                XlaSharding::Tiled(tiling) => tiling.dims.iter().product(),
                XlaSharding::Tuple(elements) => elements.iter().map(reach).max().unwrap_or(1),
                _ => 1,
            }
        }
        let instructions = || self.hlo.computations.iter().flat_map(|it| &it.instructions);
        let named = |modes: [Mode; 2]| {
            let texts = instructions()
                .filter(|it| modes.contains(&mode(it, it.opcode)))
                .map(groups_text)
                .unique();
            texts
                .filter_map(|text| parse_groups(&text)?.into_iter().flatten().max())
                .max()
                .map_or(1, |last| last as usize + 1)
        };
        let stated = |key| {
            self.hlo
                .attributes
                .get(key)
                .and_then(|text| text.parse::<usize>().ok())
                .filter(|&count| count > 0)
        };
        let replicas =
            stated("replica_count").unwrap_or_else(|| named([Mode::Replicas, Mode::WholeReplicas]));
        let partitions = stated("num_partitions").unwrap_or_else(|| {
            let sharded = instructions().filter_map(|it| it.sharding.as_ref()).map(reach);
            let meshes = self.shardings.declared.iter().map(|mesh| mesh.size());
            let grouped =
                named([Mode::Partitions; 2]).max(named([Mode::Devices; 2]).div_ceil(replicas));
            sharded.chain(meshes).fold(grouped, usize::max)
        });
        if replicas.saturating_mul(partitions) > MAX_DEVICES {
            return Err(ImportError::Limit(format!("it runs on more than {MAX_DEVICES} devices")));
        }
        (self.builder.module.replica_count, self.builder.module.partition_count) =
            (replicas, partitions);
        Ok(())
    }

    /// The sharding of an instruction's `leaf`th array. A partitioned program's say nothing new.
    pub(super) fn sharding(
        &mut self,
        it: &Instruction,
        leaf: usize,
    ) -> Result<Option<Arc<Sharding>>> {
        let module = &self.builder.module;
        let is_partitioned =
            module.is_optimized || self.hlo.computations[self.hlo.entry].name.ends_with("_spmd");
        if is_partitioned
            || it.sharding.is_none() && it.attributes.get("frontend_attributes").is_none()
        {
            return Ok(None);
        }
        let rank = it.shape.leaves()[leaf].0.rank();
        if !self.shardings.declared.is_empty() {
            return self.shardings.shardy(it, "xla.sdy.sharding", leaf, rank);
        }
        let Some(sharding) = it.sharding.as_ref().and_then(|sharding| sharding.leaf(leaf)) else {
            return Ok(None);
        };
        let key = (sharding.clone(), rank);
        if !self.shardings.converted.contains_key(&key) {
            let converted = sharding
                .to_sharding(rank, module.partition_count)
                .or_else(|problem| it.fail(problem))?;
            self.shardings.converted.insert(key.clone(), Arc::new(converted));
        }
        Ok(Some(self.shardings.converted[&key].clone()))
    }

    /// A value that an instruction only passes on takes its sharding as a constraint.
    pub(super) fn annotate(
        &mut self,
        it: &Instruction,
        mut values: Vec<Value>,
    ) -> Result<Vec<Value>> {
        for (leaf, value) in values.iter_mut().enumerate().filter(|_| it.opcode != "parameter") {
            let Some(sharding) = self.sharding(it, leaf)? else { continue };
            let module = &mut self.builder.module;
            if sharding.dims.len() != module[*value].rank() {
                return it
                    .fail(format!("the sharding {sharding} does not suit {}", module[*value]));
            }
            let is_new =
                module.ops.values().next_back().is_some_and(|op| op.results.contains(value));
            if is_new
                && module.shardings[*value].is_none()
                && !matches!(it.opcode, "custom-call" | "tuple")
            {
                module.shardings[*value] = Some(sharding);
            } else {
                *value = self.builder.constrain(*value, sharding);
            }
        }
        Ok(values)
    }

    /// JAX writes a `shard_map` as a call between two custom calls that state its shardings.
    pub(super) fn manual_computation(
        &mut self,
        computation: &'a Computation,
        call: &'a Instruction,
        operands: &[Value],
    ) -> Result<Option<Vec<Value>>> {
        if !call.text("to_apply")?.contains("xla.sdy.manual_computation_body")
            || self.builder.module.is_optimized
        {
            return Ok(None);
        }
        let source = |it: &Instruction| {
            let operand = &computation.instructions[*it.operands.first()?];
            Some(
                operand
                    .tuple_index()
                    .map_or(operand, |_| &computation.instructions[operand.operands[0]]),
            )
        };
        let before = source(call)
            .filter(|it| frontend(it, "xla.sdy.in_shardings").is_some())
            .unwrap_or(call);
        let mut after = computation.instructions.iter().filter(|it| it.opcode == "custom-call");
        let after = after
            .find(|it| source(it).is_some_and(|source| std::ptr::eq(source, call)))
            .unwrap_or(call);
        let mut read = |it: &Instruction, key: &str, ranks: Vec<usize>| -> Result<Vec<_>> {
            let each = ranks
                .into_iter()
                .enumerate()
                .map(|(index, rank)| self.shardings.shardy(it, key, index, rank));
            each.map(|sharding| sharding?.map_or_else(|| it.fail(format!("it lacks {key}")), Ok))
                .collect()
        };
        let in_shardings = read(
            before,
            "xla.sdy.in_shardings",
            operands.iter().map(|&value| self.builder.module[value].rank()).collect(),
        )?;
        let out_shardings = read(
            after,
            "xla.sdy.out_shardings",
            after.shape.leaves().iter().map(|leaf| leaf.0.rank()).collect(),
        )?;
        let names = [before, after]
            .into_iter()
            .find_map(|it| frontend(it, "xla.sdy.manual_axes"))
            .unwrap_or_default();
        let axes = in_shardings
            .iter()
            .chain(&out_shardings)
            .take(1)
            .flat_map(|sharding| izip!(0.., &sharding.mesh.axes));
        let manual_axes = axes
            .filter(|(_, axis)| names.contains(&format!("\"{}\"", axis.name)))
            .map(|it| it.0)
            .collect();
        let body = self.region(self.callee(call, "to_apply")?)?;
        let kind = OpKind::ManualComputation(Box::new(ManualComputation {
            in_shardings,
            out_shardings,
            manual_axes,
        }));
        Ok(Some(self.emit(kind, operands, &after.shape, &[body])))
    }
}
