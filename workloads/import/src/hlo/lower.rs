//! Lowers HLO to a module: tuples are flattened, calls inlined, and asynchronous pairs become the
//! op where it starts and a barrier where it is done.

mod asynchronous;
mod attributes;
mod collectives;
mod manual;
mod meshes;
mod ops;
mod ports;
mod shardings;

use std::sync::Arc;

use itertools::{Itertools, izip};
use rustc_hash::{FxHashMap, FxHashSet};
use tpusim_ir::{
    Attribute, Builder, Composite, CustomCall, Dictionary, LocationId, Module, OpId, OpKind,
    RegionId, TensorType, Value, xla,
};

use super::fields::{field, fields, inside, items, unquote};
use super::{Computation, DomainKind, HloModule, Instruction, Shape};
use crate::error::{ImportError, Result, check_depth, malformed};
use crate::groups::Numbering;
use crate::mlir::Source;

/// Calls are inlined, so a small file could otherwise ask for any time and memory.
const MAX_OPS: usize = 10_000_000;

impl HloModule<'_> {
    /// A verified module. Domains give their shardings to their instructions and are removed.
    pub fn lower(mut self) -> Result<Module> {
        let has = |module: &Self, opcode| {
            module.computations.iter().flat_map(|it| &it.instructions).any(|it| it.opcode == opcode)
        };
        if has(&self, "domain") {
            // A computation without fences has nothing to normalize, and may mix shardings.
            let is_fenced = |it: &Computation| it.instructions.iter().any(|it| it.domain.is_some());
            for computation in self.computations.iter_mut().filter(|it| is_fenced(it)) {
                DomainKind::ALL
                    .into_iter()
                    .try_for_each(|kind| computation.remove_domains(kind).map(drop))?;
            }
        }
        let mut builder = Builder::new(self.name);
        let is_scheduled = self.attributes.get("is_scheduled") == Some("true");
        builder.module.is_optimized = is_scheduled
            && self.attributes.get("entry_computation_layout").is_some()
            || has(&self, "fusion");
        let computations =
            self.computations.iter().map(|computation| (computation.name, computation)).collect();
        let mut lowering = Lowering {
            hlo: &self,
            computations,
            builder,
            shardings: shardings::Shardings::new(&self)?,
            locations: FxHashMap::default(),
            groups: FxHashMap::default(),
            chained: FxHashSet::default(),
            scope: "",
            depth: 0,
            visited: 0,
            is_async: false,
        };
        lowering.count_devices()?;
        let mut module = lowering.entry()?;
        module.verify()?;
        // A dump is only timed, and a kernel that cannot be read is listed as not timed.
        crate::mosaic::read_kernels(&mut module);
        Ok(module)
    }
}

struct Lowering<'a> {
    hlo: &'a HloModule<'a>,
    computations: FxHashMap<&'a str, &'a Computation<'a>>,
    builder: Builder,
    shardings: shardings::Shardings<'a>,
    /// By the text of the metadata.
    locations: FxHashMap<&'a str, LocationId>,
    groups: FxHashMap<(String, Numbering), tpusim_ir::Groups>,
    /// The channels of the chains that have begun.
    chained: FxHashSet<Option<&'a str>>,
    /// The name of the computation that is being lowered.
    scope: &'a str,
    depth: usize,
    /// The instructions so far, of which some make no op.
    visited: usize,
    /// Whether the instructions are inside an asynchronous start.
    is_async: bool,
}

impl<'a> Lowering<'a> {
    fn parameter(&mut self, instruction: &Instruction) -> Vec<Value> {
        let values = instruction
            .shape
            .leaves()
            .into_iter()
            .map(|(ty, _)| self.builder.parameter(ty.clone()))
            .collect_vec();
        self.set_layouts(&values, &instruction.shape);
        values
    }

    /// Adds a computation's ops to the open region, and returns its root's arrays.
    fn computation(
        &mut self,
        computation: &'a Computation,
        arguments: &[Vec<Value>],
    ) -> Result<Vec<Value>> {
        self.depth += 1;
        check_depth(self.depth)?;
        self.visited += computation.instructions.len();
        if self.visited.max(self.builder.module.ops.len()) > MAX_OPS {
            let problem = format!("it has more than {MAX_OPS} ops once calls are inlined");
            return Err(ImportError::Limit(problem));
        }
        let (caller, mut values) = (
            self.builder.location,
            Vec::<Vec<Value>>::with_capacity(computation.instructions.len()),
        );
        for instruction in &computation.instructions {
            (self.builder.location, self.scope) =
                (self.location(instruction).unwrap_or(caller), computation.name);
            let operand = |index: usize| {
                instruction
                    .operands
                    .get(index)
                    .map(|&operand| (&computation.instructions[operand], &values[operand]))
            };
            let made = match (instruction.opcode, operand(0)) {
                ("parameter", _) => {
                    instruction.parameter_number().and_then(|number| arguments.get(number).cloned())
                }
                ("get-tuple-element", None) => None,
                ("get-tuple-element", Some((tuple, values))) => {
                    let leaves =
                        instruction.tuple_index().and_then(|index| tuple.shape.element(index));
                    leaves.and_then(|(_, leaves)| values.get(leaves).map(<[_]>::to_vec))
                }
                _ => {
                    let operands = instruction
                        .operands
                        .iter()
                        .map(|&operand| values[operand].clone())
                        .collect_vec();
                    Some(self.instruction(computation, instruction, &operands)?)
                }
            };
            let Some(made) = made.filter(|made| made.len() == instruction.shape.leaf_count())
            else {
                return instruction
                    .fail(format!("its operands do not give a {}", instruction.shape));
            };
            values.push(self.annotate(instruction, made)?);
        }
        (self.depth, self.builder.location) = (self.depth - 1, caller);
        Ok(values.swap_remove(computation.root))
    }

    fn instruction(
        &mut self,
        computation: &'a Computation,
        it: &'a Instruction,
        operands: &[Vec<Value>],
    ) -> Result<Vec<Value>> {
        let flat = operands.concat();
        if let Some(opcode) = it.opcode.strip_suffix("-start") {
            return self.start(computation, it, opcode, operands);
        }
        Ok(match it.opcode {
            "tuple" | "async-update" => flat,
            "add-dependency" => operands.first().cloned().unwrap_or_default(),
            "send" | "recv" => return self.host_transfer(it, &flat),
            _ if it.opcode.ends_with("-done") && !it.operands.is_empty() => {
                self.done(it, &computation.instructions[it.operands[0]].shape, &flat)
            }
            "call" => match self.manual_computation(computation, it, &flat)? {
                Some(results) => results,
                None => self.computation(self.callee(it, "to_apply")?, operands)?,
            },
            "fusion" => {
                let body = self.region(self.callee(it, "calls")?)?;
                let fusion = Composite { name: xla::FUSION.to_owned(), ..Composite::default() };
                self.emit(OpKind::Composite(Box::new(fusion)), &flat, &it.shape, &[body])
            }
            "while" => {
                let regions = [
                    self.region(self.callee(it, "condition")?)?,
                    self.region(self.callee(it, "body")?)?,
                ];
                self.emit(OpKind::While, &flat, &it.shape, &regions)
            }
            "conditional" => return self.conditional(it, operands),
            _ => return self.op(computation, it, it.opcode, &flat, &it.shape),
        })
    }

    fn conditional(&mut self, it: &'a Instruction, operands: &[Vec<Value>]) -> Result<Vec<Value>> {
        let names = match it.attributes.get("branch_computations") {
            Some(list) => items(inside(list), b',').collect_vec(),
            None => vec![it.text("true_computation")?, it.text("false_computation")?],
        };
        if operands.len() != names.len() + 1 {
            return it.fail("it needs an operand for each branch");
        }
        let mut regions = Vec::new();
        for (name, operand) in izip!(names, &operands[1..]) {
            self.builder.open_region();
            let results = self.computation(self.named(it, name)?, std::slice::from_ref(operand))?;
            regions.push(self.builder.close_region(&results));
        }
        Ok(self.emit(OpKind::Case, &operands[0], &it.shape, &regions))
    }

    fn region(&mut self, computation: &'a Computation) -> Result<RegionId> {
        self.builder.open_region();
        let arguments =
            parameters(computation)?.into_iter().map(|it| self.parameter(it)).collect_vec();
        let results = self.computation(computation, &arguments)?;
        Ok(self.builder.close_region(&results))
    }

    fn callee(&self, it: &Instruction, key: &str) -> Result<&'a Computation<'a>> {
        self.named(it, it.text(key)?)
    }

    fn named(&self, it: &Instruction, name: &str) -> Result<&'a Computation<'a>> {
        let found = self.computations.get(name.trim_start_matches('%')).copied();
        found.map_or_else(|| it.fail(format!("there is no computation {name}")), Ok)
    }

    fn emit(
        &mut self,
        kind: OpKind,
        operands: &[Value],
        shape: &Shape,
        regions: &[RegionId],
    ) -> Vec<Value> {
        let types = shape.leaves().into_iter().map(|(ty, _)| TensorType::clone(ty));
        let op = self.builder.op(kind, operands, types, regions);
        let results = self.builder.module[op].results.to_vec();
        self.set_layouts(&results, shape);
        results
    }

    fn set_layouts(&mut self, values: &[Value], shape: &Shape) {
        if self.builder.module.is_optimized {
            izip!(values, shape.leaves()).for_each(|(&value, (_, layout))| {
                self.builder.module.layouts[value] = layout.clone()
            });
        }
    }

    fn set_frontend_attributes(&mut self, op: OpId, it: &Instruction) {
        if let Some(text) = it.attributes.get("frontend_attributes") {
            let entries = fields(text, b',')
                .map(|(key, value)| (key.to_owned(), Attribute::string(&unquote(value))));
            self.builder
                .module
                .frontend_attributes
                .insert(op, Arc::new(Dictionary(entries.collect())));
        }
    }

    /// An instruction without metadata is named after itself, unless it is part of another.
    fn location(&mut self, it: &'a Instruction) -> Option<LocationId> {
        let Some(metadata) = it.attributes.get("metadata") else {
            let is_named = self.builder.location == LocationId::default()
                || self.depth == 1
                || it.opcode == "fusion";
            return is_named.then(|| {
                self.builder.module.locations.push(Source::default().named(&it.name).location)
            });
        };
        Some(*self.locations.entry(metadata).or_insert_with(|| {
            let get = |key| field(metadata, key, b' ');
            let frame = get("stack_frame_id")
                .and_then(|id| self.hlo.frames.get(id.parse::<usize>().ok()?.checked_sub(1)?));
            let line = get("source_line").and_then(|line| line.parse().ok()).unwrap_or(0);
            let source = frame
                .cloned()
                .unwrap_or_else(|| Source::frame(&unquote(get("source_file").unwrap_or("")), line));
            self.builder
                .module
                .locations
                .push(source.named(&unquote(get("op_name").unwrap_or(&it.name))).location)
        }))
    }
}

fn call(target: &str) -> OpKind {
    OpKind::CustomCall(Box::new(CustomCall { target: target.to_owned(), ..CustomCall::default() }))
}

fn parameters<'a>(computation: &'a Computation) -> Result<Vec<&'a Instruction<'a>>> {
    let found = computation.instructions.iter().filter(|it| it.opcode == "parameter");
    let numbered =
        found.map(|it| (it.parameter_number(), it)).sorted_by_key(|it| it.0).collect_vec();
    if !numbered.iter().enumerate().all(|(index, it)| it.0 == Some(index)) {
        return malformed(format!(
            "the parameters of {} are not numbered from 0",
            computation.name
        ));
    }
    Ok(numbered.into_iter().map(|it| it.1).collect())
}
