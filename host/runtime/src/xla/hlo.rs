//! One device's scheduled program as an `HloModuleProto`, which is how `as_text()` wants it.
//!
//! Collectives and host copies are HLO's own. Every other kernel is a custom call that is named
//! after its kind, since no code is generated for it; the blocks of a loop or conditional are its
//! computations.

use itertools::{Itertools, izip};
use prost::Message;
use rustc_hash::FxHashMap;
use tpusim_compiler::{Line, Listing, Placed};
use tpusim_core::Transfer;
use tpusim_ir::{DType, Layout, MemoryKind, Module, TensorType};

use super::hlo_messages::*;
use super::sharding::op_sharding;
use crate::Program;

/// A serialized `HloModuleProtoWithConfig`.
pub fn optimized_module(program: &Program) -> Vec<u8> {
    let (module, compiled) = (&*program.module, &program.compiled);
    let mut writer =
        Writer { module, computations: Vec::new(), shapes: FxHashMap::default(), last_id: 0 };
    let (entry_computation_id, _) = writer.block(&compiled.listing(module), "main");
    let entry = writer.computations.last_mut().expect("the entry was just written");
    if module.partition_count > 1 {
        izip!(&mut entry.instructions, &compiled.parameters)
            .for_each(|(it, port)| it.sharding = Some(op_sharding(port)));
    }
    let is_tuple = compiled.results.len() != 1;
    let alias = |(parameter, result): (usize, &Option<usize>)| {
        let output_shape_index = Vec::from_iter(is_tuple.then_some((*result)? as i64));
        Some(Alias { output_shape_index, parameter_number: parameter as i64, kind: MAY_ALIAS })
    };
    let shapes = |ports: &[Placed]| ports.iter().map(port_shape).collect_vec();
    let layout =
        program_shape(shapes(&compiled.parameters), one_or_tuple(shapes(&compiled.results)));
    let hlo = HloModule {
        name: module.name.clone(),
        entry_computation_name: entry.name.clone(),
        host_program_shape: Some(layout.clone()),
        entry_computation_id,
        input_output_alias: Some(Aliases {
            entries: compiled.aliases.iter().enumerate().filter_map(alias).collect(),
        }),
        computations: writer.computations,
    };
    let config = Config {
        entry_computation_layout: Some(layout),
        replica_count: module.replica_count as i64,
        num_partitions: module.partition_count as i64,
    };
    ModuleWithConfig { module: Some(hlo), config: Some(config) }.encode_to_vec()
}

struct Writer<'a> {
    module: &'a Module,
    /// Each before those that call it.
    computations: Vec<Computation>,
    /// Of every array that has been listed.
    shapes: FxHashMap<usize, Shape>,
    last_id: i64,
}

/// A computation being written.
#[derive(Default)]
struct Body {
    parameters: Vec<Instruction>,
    instructions: Vec<Instruction>,
    /// The instruction that gives each array.
    ids: FxHashMap<usize, i64>,
    /// The arrays of other blocks that became parameters.
    captured: Vec<usize>,
}

impl Writer<'_> {
    /// Returns the computation's id, and the arrays that its caller must pass it besides.
    fn block(&mut self, listing: &Listing, name: &str) -> (i64, Vec<usize>) {
        let arrays =
            listing.parameters.iter().chain(listing.lines.iter().flat_map(|line| &line.results));
        self.shapes.extend(arrays.map(|array| (array.id, shape(&array.ty, &array.layout))));
        let mut body = Body::default();
        listing.parameters.iter().for_each(|parameter| self.parameter(&mut body, parameter.id));
        body.captured.clear();
        listing
            .lines
            .iter()
            .filter(|line| line.kind != "wait")
            .for_each(|line| self.line(&mut body, line));

        let operand_ids = self.operands(&mut body, &listing.results);
        let result =
            one_or_tuple(listing.results.iter().map(|id| self.shapes[id].clone()).collect());
        let root_id = match operand_ids[..] {
            [only] => only,
            _ => {
                body.push(Instruction { operand_ids, ..self.instruction("tuple", result.clone()) })
            }
        };
        (self.computation(name, body.parameters, body.instructions, root_id, result), body.captured)
    }

    fn computation(
        &mut self,
        name: &str,
        parameters: Vec<Instruction>,
        rest: Vec<Instruction>,
        root_id: i64,
        result: Shape,
    ) -> i64 {
        self.last_id += 1;
        let shapes = parameters.iter().filter_map(|parameter| parameter.shape.clone()).collect();
        self.computations.push(Computation {
            name: format!("{name}.{}", self.last_id),
            instructions: parameters.into_iter().chain(rest).collect(),
            program_shape: Some(program_shape(shapes, result)),
            id: self.last_id,
            root_id,
        });
        self.last_id
    }

    fn line(&mut self, body: &mut Body, line: &Line) {
        let (called_computation_ids, captured): (Vec<_>, Vec<_>) =
            line.blocks.iter().map(|it| self.block(it, "region")).unzip();
        let passed = captured
            .into_iter()
            .flatten()
            .filter(|id| body.ids.contains_key(id) && !line.operands.contains(id));
        let operands = line.operands.iter().copied().chain(passed.unique()).collect_vec();
        let operand_ids = self.operands(body, &operands);
        let shapes =
            line.results.iter().map(|result| self.shapes[&result.id].clone()).collect_vec();
        let kernel = self.instruction(&line.kind.replace(' ', "-"), one_or_tuple(shapes.clone()));
        let metadata =
            line.op.map(|op| &self.module[self.module[op].location]).map(|location| Metadata {
                op_name: location.name.to_string(),
                source_file: location.file.to_string(),
                source_line: location.line as i32,
            });
        let kernel = Instruction { operand_ids, called_computation_ids, metadata, ..kernel };
        let id = match (&line.transfer, &operands[..], &shapes[..]) {
            (Some(Transfer::ToHost(_) | Transfer::FromHost(_)), [source], [copy]) => {
                self.host_copy(body, kernel, self.shapes[source].clone(), copy.clone())
            }
            _ => body.push(self.with_opcode(kernel, line)),
        };
        if let [only] = &line.results[..] {
            body.ids.insert(only.id, id);
            return;
        }
        for (tuple_index, result, shape) in izip!(0.., &line.results, shapes) {
            let element = Instruction {
                operand_ids: vec![id],
                tuple_index,
                ..self.instruction("get-tuple-element", shape)
            };
            let id = body.push(element);
            body.ids.insert(result.id, id);
        }
    }

    /// Returns the id of its end.
    fn host_copy(
        &mut self,
        body: &mut Body,
        kernel: Instruction,
        source: Shape,
        copy: Shape,
    ) -> i64 {
        let context = shape(&TensorType::scalar(DType::U32), &Layout::default());
        let start =
            self.instruction("copy-start", one_or_tuple(vec![copy.clone(), source, context]));
        let start = body.push(Instruction {
            operand_ids: kernel.operand_ids,
            metadata: kernel.metadata,
            ..start
        });
        body.push(Instruction { operand_ids: vec![start], ..self.instruction("copy-done", copy) })
    }

    fn with_opcode(&mut self, mut instruction: Instruction, line: &Line) -> Instruction {
        let ids = |members: &[u32]| ReplicaGroup {
            replica_ids: members.iter().map(|&id| id.into()).collect(),
        };
        match (&line.transfer, &line.operands[..], &line.results[..]) {
            (Some(Transfer::Collective { groups, .. }), [operand, rest @ ..], [result, ..])
                if rest.is_empty() || line.kind == "all-reduce" =>
            {
                instruction.replica_groups =
                    groups.members().chunks(groups.size() as usize).map(ids).collect();
                let before = &self.shapes[operand].dimensions;
                let changed = izip!(before, &result.ty.dims)
                    .position(|(&before, &after)| before != after as i64);
                if line.kind != "all-reduce" {
                    instruction.dimensions = vec![changed.unwrap_or(0) as i64];
                }
                if line.kind.contains("reduce") {
                    instruction.called_computation_ids = vec![self.reduction(result.ty.dtype)];
                }
            }
            (Some(Transfer::Permute { pairs, .. }), [_], [_]) => {
                let pair = |&(source, target): &(u32, u32)| Pair {
                    source: source.into(),
                    target: target.into(),
                };
                instruction.source_target_pairs = pairs.as_slice().iter().map(pair).collect();
            }
            _ if let Some(op) = line.op.filter(|op| self.module.mosaics.contains_key(op)) => {
                let stated =
                    self.module.frontend_attributes.get(&op).into_iter().flat_map(|it| &it.0);
                let map =
                    stated.filter_map(|(name, it)| Some((name.clone(), it.as_str()?.to_owned())));
                instruction.frontend_attributes = Some(FrontendAttributes { map: map.collect() });
                (instruction.opcode, instruction.custom_call_target) =
                    ("custom-call".to_owned(), "tpu_custom_call".to_owned());
            }
            _ => {
                instruction.custom_call_target =
                    std::mem::replace(&mut instruction.opcode, "custom-call".to_owned())
            }
        }
        instruction
    }

    fn reduction(&mut self, dtype: DType) -> i64 {
        let scalar = shape(&TensorType::scalar(dtype), &Layout::default());
        let mut parameter = |parameter_number| Instruction {
            parameter_number,
            ..self.instruction("parameter", scalar.clone())
        };
        let parameters = vec![parameter(0), parameter(1)];
        let root = Instruction {
            custom_call_target: "combine".to_owned(),
            operand_ids: parameters.iter().map(|parameter| parameter.id).collect(),
            ..self.instruction("custom-call", scalar.clone())
        };
        let root_id = root.id;
        self.computation("reduction", parameters, vec![root], root_id, scalar)
    }

    fn operands(&mut self, body: &mut Body, arrays: &[usize]) -> Vec<i64> {
        let id = |&array: &usize| {
            if !body.ids.contains_key(&array) {
                self.parameter(body, array);
            }
            body.ids[&array]
        };
        arrays.iter().map(id).collect()
    }

    fn parameter(&mut self, body: &mut Body, array: usize) {
        let shape = self.shapes.entry(array).or_insert_with(|| one_or_tuple(Vec::new())).clone();
        let parameter_number = body.parameters.len() as i64;
        body.parameters
            .push(Instruction { parameter_number, ..self.instruction("parameter", shape) });
        body.ids.insert(array, self.last_id);
        body.captured.push(array);
    }

    fn instruction(&mut self, opcode: &str, shape: Shape) -> Instruction {
        self.last_id += 1;
        let name = format!("{opcode}.{}", self.last_id);
        Instruction {
            name,
            opcode: opcode.to_owned(),
            shape: Some(shape),
            id: self.last_id,
            ..Instruction::default()
        }
    }
}

impl Body {
    fn push(&mut self, instruction: Instruction) -> i64 {
        self.instructions.push_mut(instruction).id
    }
}

fn program_shape(parameters: Vec<Shape>, result: Shape) -> ProgramShape {
    let parameter_names = (0..parameters.len()).map(|index| format!("p{index}")).collect();
    ProgramShape { parameters, result: Some(result), parameter_names }
}

fn one_or_tuple(shapes: Vec<Shape>) -> Shape {
    match <[Shape; 1]>::try_from(shapes) {
        Ok([only]) => only,
        Err(tuple_shapes) => {
            Shape { element_type: primitive_type("tuple"), tuple_shapes, ..Shape::default() }
        }
    }
}

fn port_shape(port: &Placed) -> Shape {
    let memory_space = if port.memory == MemoryKind::Device { Layout::HBM } else { Layout::HOST };
    shape(&port.tile, &Layout { memory_space, ..port.layout.clone() })
}

fn shape(ty: &TensorType, layout: &Layout) -> Shape {
    let wide = |dims: &[usize]| dims.iter().map(|&dim| dim as i64).collect();
    let tile = |tile: &tpusim_ir::Tile| Tile {
        dimensions: tile.iter().map(|&extent| extent.into()).collect(),
    };
    let layout = ShapeLayout {
        minor_to_major: wide(&layout.minor_to_major),
        tiles: layout.tiles.iter().map(tile).collect(),
        element_size_in_bits: layout.element_bits.unwrap_or(0).into(),
        memory_space: layout.memory_space.into(),
    };
    Shape {
        element_type: primitive_type(&ty.dtype.to_string()),
        dimensions: wide(&ty.dims),
        tuple_shapes: Vec::new(),
        layout: (ty.dtype != DType::Token).then_some(layout),
    }
}
