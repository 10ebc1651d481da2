//! Shardings in HLO: XLA's tilings, its shardings over named meshes, or Shardy's, which JAX
//! carries in frontend attributes.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::{Mesh, Sharding, Value, XlaSharding};

use super::Lowering;
use super::collectives::{groups_text, numbering, parse_groups};
use super::meshes::Named;
use crate::error::{ImportError, Result};
use crate::groups::{MAX_DEVICES, Numbering};
use crate::hlo::fields::{field, inside, items, unquote};
use crate::hlo::{HloModule, Instruction};
use crate::mlir::{Attr, read_attribute};
use crate::stablehlo::Meshes;

pub(super) struct Shardings<'a> {
    /// Shardy's meshes. If there are any, XLA's shardings only repeat Shardy's.
    meshes: Meshes,
    declared: Vec<Arc<Mesh>>,
    /// By their text. `meshes` knows attributes by address, so they must stay alive.
    attributes: FxHashMap<String, Attr>,
    converted: FxHashMap<(XlaSharding, usize), Arc<Sharding>>,
    /// By their text, the shardings that name a mesh: one, or one for each array of a tuple.
    named: FxHashMap<&'a str, Vec<Stated>>,
    /// For each result, whether the compiler chooses its sharding. The last stands for the rest.
    free_results: Vec<bool>,
}

/// A tuple may mix XLA's two forms.
enum Stated {
    Named(Named),
    Plain(XlaSharding),
}

impl<'a> Shardings<'a> {
    pub fn new(hlo: &'a HloModule) -> Result<Self> {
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
        let mut named = FxHashMap::default();
        for it in hlo.computations.iter().flat_map(|it| &it.instructions) {
            if let Some(text) = it.attributes.get("sharding").filter(|it| !named.contains_key(it)) {
                named.insert(text, it.read("sharding", "", read_stated)?);
            }
        }
        let free = hlo.attributes.get("allow_spmd_sharding_propagation_to_output").unwrap_or("");
        let free_results = items(inside(free), b',').map(|flag| flag == "true").collect();
        let (attributes, converted) = Default::default();
        Ok(Self { meshes, declared, attributes, converted, named, free_results })
    }

    pub fn into_meshes(self) -> Vec<Arc<Mesh>> {
        let converted = self.converted.values().map(|sharding| &sharding.mesh);
        let used = converted.chain(self.named_meshes()).unique();
        self.declared.iter().chain(used.sorted_by_key(|mesh| mesh.to_string())).cloned().collect()
    }

    fn named_meshes(&self) -> impl Iterator<Item = &Arc<Mesh>> {
        self.named.values().flatten().filter_map(Stated::named).map(Named::mesh)
    }

    /// The sharding of an instruction's `leaf`th array, if it names a mesh.
    pub fn named(&self, it: &Instruction, leaf: usize) -> Option<&Named> {
        stated(&self.named, it, leaf)?.named()
    }

    /// Shardy's sharding of the `index`th of some values, from a frontend attribute.
    pub fn shardy(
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

impl Stated {
    fn named(&self) -> Option<&Named> {
        if let Self::Named(named) = self { Some(named) } else { None }
    }
}

fn read_stated(text: &str) -> Option<Vec<Stated>> {
    let one = |text: &str| {
        Named::parse(text).map(Stated::Named).or_else(|| text.parse().ok().map(Stated::Plain))
    };
    let is_tuple = inside(text).trim_start().starts_with('{');
    let leaves = items(if is_tuple { inside(text) } else { text }, b',');
    // A long tuple has a comment before every fifth element.
    leaves.map(|leaf| one(&leaf[leaf.find('{')?..])).collect()
}

fn stated<'s>(
    all: &'s FxHashMap<&str, Vec<Stated>>,
    it: &Instruction,
    leaf: usize,
) -> Option<&'s Stated> {
    match &all.get(it.attributes.get("sharding")?)?[..] {
        [only] => Some(only),
        leaves => leaves.get(leaf),
    }
}

pub(super) fn frontend(it: &Instruction, key: &str) -> Option<String> {
    field(it.attributes.get("frontend_attributes")?, key, b',').map(unquote)
}

impl Lowering<'_> {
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
        let named = |modes: [Numbering; 2]| {
            let texts = instructions()
                .filter(|it| modes.contains(&numbering(it, it.opcode)))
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
        let replicas = stated("replica_count")
            .unwrap_or_else(|| named([Numbering::Replicas, Numbering::WholeReplicas]));
        let partitions = stated("num_partitions").unwrap_or_else(|| {
            let sharded = instructions().filter_map(|it| it.sharding.as_ref()).map(reach);
            let meshes = self.shardings.declared.iter().chain(self.shardings.named_meshes());
            let meshes = meshes.map(|mesh| mesh.size());
            let grouped = named([Numbering::Partitions; 2])
                .max(named([Numbering::Devices; 2]).div_ceil(replicas));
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
        rank: usize,
    ) -> Result<Option<Arc<Sharding>>> {
        let (module, entry) = (&self.builder.module, &self.hlo.computations[self.hlo.entry]);
        let is_annotated = it.sharding.is_some()
            || it.attributes.get("sharding").or(it.attributes.get("frontend_attributes")).is_some();
        if module.is_optimized || entry.name.ends_with("_spmd") || !is_annotated {
            return Ok(None);
        }
        if !self.shardings.declared.is_empty() {
            return self.shardings.shardy(it, "xla.sdy.sharding", leaf, rank);
        }
        let sharding = match stated(&self.shardings.named, it, leaf) {
            // A `shard_map` takes the shardings of its tiles from those of its whole arrays.
            Some(Stated::Named(named)) => {
                return Ok(named.manual_axes.is_empty().then(|| named.of_rank(rank)));
            }
            Some(Stated::Plain(sharding)) => Some(sharding),
            None => it.sharding.as_ref().and_then(|sharding| sharding.leaf(leaf)),
        };
        // A tuple needs a sharding for each result, so one that is left open reads as replicated.
        let free = &self.shardings.free_results;
        let is_free = it.opcode == "tuple"
            && std::ptr::eq(it, &entry.instructions[entry.root])
            && free.get(leaf).or(free.last()) == Some(&true);
        let Some(sharding) = sharding.filter(|&it| !is_free || *it != XlaSharding::Replicated)
        else {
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
            let rank = self.builder.module[*value].rank();
            let Some(sharding) = self.sharding(it, leaf, rank)? else { continue };
            let module = &mut self.builder.module;
            if sharding.dims.len() != rank {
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
}
