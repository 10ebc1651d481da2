//! Lowers HLO to a module: tuples are flattened, calls inlined, and asynchronous pairs become the
//! op where it starts and a barrier where it is done.

mod attributes;
mod collectives;
mod ops;
mod shardings;

use std::sync::Arc;

use itertools::{Itertools, izip};
use rustc_hash::{FxHashMap, FxHashSet};
use tpusim_ir::{
    Attribute, Builder, Composite, CustomCall, Dictionary, Layout, LocationId, MemoryKind, Module,
    OpId, OpKind, RegionId, TensorType, Value, xla,
};

use super::parse::{field, fields, inside, items, unquote};
use super::{Computation, DomainKind, HloModule, Instruction, Shape};
use crate::error::{ImportError, Result, check_depth, malformed, unsupported};
use crate::mlir::Source;

/// Calls are inlined, so a small file could otherwise ask for more ops than memory holds.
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
    shardings: shardings::Shardings,
    /// By the text of the metadata.
    locations: FxHashMap<&'a str, LocationId>,
    groups: FxHashMap<(String, collectives::Mode), tpusim_ir::Groups>,
    /// The channels of the chains that have begun.
    chained: FxHashSet<Option<&'a str>>,
    /// The name of the computation that is being lowered.
    scope: &'a str,
    depth: usize,
    /// Whether the instructions are inside an asynchronous start.
    is_async: bool,
}

impl<'a> Lowering<'a> {
    fn entry(mut self) -> Result<Module> {
        let entry = &self.hlo.computations[self.hlo.entry];
        let mut arguments = Vec::new();
        for parameter in parameters(entry)? {
            let values = self.parameter(parameter);
            let name =
                parameter.attributes.get("metadata").and_then(|text| field(text, "op_name", b' '));
            let first = self.builder.module.parameters.len() - values.len();
            for (leaf, (_, layout)) in parameter.shape.leaves().into_iter().enumerate() {
                let sharding = self.sharding(parameter, leaf)?;
                let port = &mut self.builder.module.parameters[first + leaf];
                (port.name, port.sharding, port.memory) =
                    (unquote(name.unwrap_or(&parameter.name)), sharding, memory_kind(layout));
            }
            arguments.push(values);
        }
        let results = self.computation(entry, &arguments)?;
        let root = &entry.instructions[entry.root];
        let shardings: Vec<_> =
            (0..root.shape.leaf_count()).map(|leaf| self.sharding(root, leaf)).try_collect()?;
        let mut module = self.builder.finish(&results);
        for (port, sharding, (_, layout)) in
            izip!(&mut module.results, shardings, root.shape.leaves())
        {
            (port.sharding, port.memory) = (sharding, memory_kind(layout));
        }
        module.meshes = self.shardings.into_meshes();
        donate(&mut module, self.hlo).ok_or_else(|| {
            ImportError::Malformed("an alias names no parameter or result".into())
        })?;
        Ok(module)
    }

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
        let (caller, mut values) = (
            self.builder.location,
            Vec::<Vec<Value>>::with_capacity(computation.instructions.len()),
        );
        for instruction in &computation.instructions {
            if self.builder.module.ops.len() > MAX_OPS {
                return Err(ImportError::Limit(format!(
                    "it has more than {MAX_OPS} ops once calls are inlined"
                )));
            }
            (self.builder.location, self.scope) =
                (self.location(instruction).unwrap_or(caller), computation.name);
            let operand = |index: usize| {
                instruction
                    .operands
                    .get(index)
                    .map(|&operand| (&computation.instructions[operand], &values[operand]))
            };
            let made = match (instruction.opcode, operand(0)) {
                ("parameter", _) => instruction
                    .literal
                    .trim()
                    .parse()
                    .ok()
                    .and_then(|number: usize| arguments.get(number).cloned()),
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
            return self.start(it, opcode, operands);
        }
        Ok(match it.opcode {
            "tuple" | "async-update" => flat,
            "add-dependency" => operands.first().cloned().unwrap_or_default(),
            "send" | "recv" => return self.host_transfer(it, &flat),
            "send-done" => flat.last().copied().into_iter().collect(),
            "recv-done" => flat
                .iter()
                .enumerate()
                .filter(|(index, _)| index + 2 != flat.len())
                .map(|it| *it.1)
                .collect(),
            _ if it.opcode.ends_with("-done") && !it.operands.is_empty() => {
                let started = computation.instructions[it.operands[0]]
                    .shape
                    .element(result_position(it.opcode));
                let arrived = started
                    .filter(|_| it.opcode != "all-reduce-done")
                    .and_then(|(_, leaves)| flat.get(leaves));
                self.emit(OpKind::OptimizationBarrier, arrived.unwrap_or(&flat), &it.shape, &[])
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
            _ => return self.op(it, it.opcode, &flat, &it.shape),
        })
    }

    /// A start's tuple holds its operands, its result, and contexts that nothing reads.
    fn start(
        &mut self,
        it: &'a Instruction,
        opcode: &str,
        operands: &[Vec<Value>],
    ) -> Result<Vec<Value>> {
        let whole = (&it.shape, 0..it.shape.leaf_count());
        let result = if opcode == "all-reduce" {
            Some(whole)
        } else {
            it.shape.element(result_position(it.opcode))
        };
        let Some((shape, leaves)) = result else { return it.fail("its shape is not a tuple") };
        let was_async = std::mem::replace(&mut self.is_async, true);
        let results = match opcode {
            "async" => self.computation(self.callee(it, "calls")?, operands)?,
            "call" => self.computation(self.callee(it, "to_apply")?, operands)?,
            "copy" | "slice" | "dynamic-slice" | "dynamic-update-slice" => {
                self.emit(call(xla::COPY_START), &operands.concat(), shape, &[])
            }
            _ => self.op(it, opcode, &operands.concat(), shape)?,
        };
        self.is_async = was_async;
        let Some(&filler) = results.first() else { return it.fail("it has no result") };
        let mut values = vec![filler; it.shape.leaf_count()];
        values.splice(leaves, results);
        Ok(values)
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

    /// Both return their data, a context and a token.
    fn host_transfer(&mut self, it: &Instruction, operands: &[Value]) -> Result<Vec<Value>> {
        if it.attributes.get("is_host_transfer") != Some("true") {
            return unsupported(format!(
                "{} between devices ({}, line {})",
                it.opcode, it.name, it.line
            ));
        }
        let (channel, Some((data, _)), Some((token, _))) =
            (it.number("channel_id")?, it.shape.element(0), it.shape.element(2))
        else {
            return it.fail("its shape is not data, a context and a token");
        };
        let mut values = match it.opcode {
            "send" => [
                &operands[..operands.len().max(1) - 1],
                &self.emit(OpKind::Send { channel }, operands, token, &[]),
            ]
            .concat(),
            _ => self.emit(
                OpKind::Recv { channel },
                operands,
                &Shape::Tuple(vec![data.clone(), token.clone()]),
                &[],
            ),
        };
        values.extend(values.last().copied());
        Ok(values)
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

/// Where the result is in the tuple of an asynchronous op's start.
fn result_position(opcode: &str) -> usize {
    usize::from(!opcode.starts_with("copy-"))
}

fn call(target: &str) -> OpKind {
    OpKind::CustomCall(Box::new(CustomCall { target: target.to_owned(), ..CustomCall::default() }))
}

fn memory_kind(layout: &Option<Arc<Layout>>) -> MemoryKind {
    let is_on_host = layout.as_ref().is_some_and(|layout| layout.memory_space == Layout::HOST);
    if is_on_host { MemoryKind::PinnedHost } else { MemoryKind::Device }
}

fn parameters<'a>(computation: &'a Computation) -> Result<Vec<&'a Instruction<'a>>> {
    let found = computation.instructions.iter().filter(|it| it.opcode == "parameter");
    let numbered = found
        .map(|it| (it.literal.trim().parse::<usize>().ok(), it))
        .sorted_by_key(|it| it.0)
        .collect_vec();
    if !numbered.iter().enumerate().all(|(index, it)| it.0 == Some(index)) {
        return malformed(format!(
            "the parameters of {} are not numbered from 0",
            computation.name
        ));
    }
    Ok(numbered.into_iter().map(|it| it.1).collect())
}

/// Which of a shape's arrays a path such as `{1,0}` leads to.
fn leaf_at(mut shape: &Shape, path: &str) -> Option<usize> {
    items(inside(path.trim()), b',').try_fold(0, |first, index| {
        let leaves;
        (shape, leaves) = shape.element(index.parse().ok()?)?;
        Some(first + leaves.start)
    })
}

/// Reads `{ {0}: (3, {}, may-alias) }`, giving each result's array, operand, and array of that.
fn aliases<'a>(
    text: &'a str,
    result: &'a Shape,
) -> impl Iterator<Item = Option<(usize, usize, &'a str)>> {
    items(inside(text), b',').map(|entry| {
        let (output, input) = entry.split_once(':').unwrap_or(("{}", entry));
        let (number, path) = items(inside(input.trim()), b',').next_tuple()?;
        Some((leaf_at(result, output)?, number.parse().ok()?, path))
    })
}

fn donate(module: &mut Module, hlo: &HloModule) -> Option<()> {
    let entry = &hlo.computations[hlo.entry];
    let parameters = parameters(entry).ok()?;
    let firsts = parameters
        .iter()
        .scan(0, |next, it| Some(std::mem::replace(next, *next + it.shape.leaf_count())))
        .collect_vec();
    for key in ["input_output_alias", "buffer_donor"] {
        for alias in
            aliases(hlo.attributes.get(key).unwrap_or(""), &entry.instructions[entry.root].shape)
        {
            let (result, number, path) = alias?;
            let port = module
                .parameters
                .get_mut(firsts.get(number)? + leaf_at(&parameters[number].shape, path)?)?;
            (port.donated, port.aliased_result) =
                (true, Some(result).filter(|_| key != "buffer_donor"));
        }
    }
    Some(())
}
