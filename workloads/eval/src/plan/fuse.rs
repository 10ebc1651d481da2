//! Gathers elementwise steps into fusions.
//!
//! An elementwise step joins the open groups of its operands. A group closes, and takes its place
//! in the block, when any other step needs one of its values; a reduction goes into the group that
//! it closes. Since nothing outside an open group depends on it, no cycle can form.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tpusim_ir::{DType, Dims, Module};

use super::{Block, Definition, Graph, Op, Slot, Slots, Step};
use crate::error::Result;
use crate::fused::{Compiler, Element, Fusion, Reduction, Register, Source, squeezed};

/// Bounds what is quadratic in a fusion's operands and results.
const MOST_MEMBERS: usize = 1024;

pub(super) fn fuse(graph: &Graph, module: &Module, main: &mut Block) -> Result<()> {
    let mut uses = vec![0; graph.slot_count()];
    count_uses(graph, main, &mut uses);
    Fuser::block(graph, module, &mut uses, main)
}

/// A use of an alias counts for the value behind it.
fn count_uses(graph: &Graph, block: &Block, uses: &mut [u32]) {
    let steps = block.steps.iter().filter(|step| !is_alias(graph, step));
    for used in steps.flat_map(|step| &step.inputs).chain(&block.results) {
        uses[root(graph, used.slot).index()] += 1;
    }
    block
        .steps
        .iter()
        .flat_map(|step| &step.blocks)
        .for_each(|inner| count_uses(graph, inner, uses));
}

fn root(graph: &Graph, slot: Slot) -> Slot {
    if let Definition::Alias(source) = *graph.definition(slot) { source } else { slot }
}

fn is_alias(graph: &Graph, step: &Step) -> bool {
    matches!(step.op, Op::Reshape) && root(graph, step.outputs[0]) != step.outputs[0]
}

struct Fuser<'a> {
    graph: &'a Graph,
    module: &'a Module,
    /// The uses of each value that no closed group has accounted for.
    uses: &'a mut [u32],
    /// Members in any order. A closed or merged group is empty.
    groups: Vec<Vec<Step>>,
    open: FxHashMap<Slot, usize>,
    /// The members, open or not, that read each value from outside their group.
    readers: FxHashMap<Slot, Slots>,
    done: Vec<Step>,
}

impl Fuser<'_> {
    fn block(graph: &Graph, module: &Module, uses: &mut [u32], block: &mut Block) -> Result<()> {
        let steps = std::mem::take(&mut block.steps);
        let mut fuser = Fuser {
            graph,
            module,
            uses,
            groups: Vec::new(),
            open: FxHashMap::default(),
            readers: FxHashMap::default(),
            done: Vec::with_capacity(steps.len()),
        };
        steps.into_iter().try_for_each(|step| fuser.add(step))?;
        fuser.close_all()?;
        block.steps = fuser.done;
        Ok(())
    }

    fn add(&mut self, mut step: Step) -> Result<()> {
        let joins = is_alias(self.graph, &step) && self.open.contains_key(&step.inputs[0].slot);
        match step.op {
            Op::Element(_) => {
                let group = self.join(step);
                if self.groups[group].len() >= MOST_MEMBERS {
                    self.close(group)?;
                }
            }
            Op::Reshape if joins => _ = self.join(step),
            Op::Reduce(_) => {
                let group = self.join(step);
                self.close(group)?;
            }
            _ => {
                step.reads().try_for_each(|slot| self.close_group_of(slot))?;
                // Readers of a value must be done before it can be updated in place.
                if step.op.updates_in_place() {
                    let readers = self.readers.remove(&root(self.graph, step.inputs[0].slot));
                    readers
                        .into_iter()
                        .flatten()
                        .try_for_each(|reader| self.close_group_of(reader))?;
                } else if matches!(step.op, Op::While | Op::Case) {
                    self.close_all()?;
                }
                step.blocks
                    .iter_mut()
                    .try_for_each(|inner| Self::block(self.graph, self.module, self.uses, inner))?;
                self.done.push(step);
            }
        }
        Ok(())
    }

    fn close_group_of(&mut self, slot: Slot) -> Result<()> {
        self.open.get(&slot).copied().map_or(Ok(()), |group| self.close(group))
    }

    fn close_all(&mut self) -> Result<()> {
        (0..self.groups.len()).try_for_each(|group| self.close(group))?;
        self.groups.clear();
        Ok(())
    }

    fn join(&mut self, step: Step) -> usize {
        for input in step.inputs.iter().filter(|input| !self.open.contains_key(&input.slot)) {
            let shown = match *self.graph.definition(root(self.graph, input.slot)) {
                Definition::Splat(_) => continue,
                Definition::Broadcast(source, _) => source,
                _ => input.slot,
            };
            self.readers.entry(root(self.graph, shown)).or_default().push(step.outputs[0]);
        }
        let mut groups: SmallVec<[usize; 3]> =
            step.inputs.iter().filter_map(|input| self.open.get(&input.slot).copied()).collect();
        groups.sort_by_key(|&group| self.groups[group].len());
        let largest = groups.pop().unwrap_or_else(|| {
            self.groups.push(Vec::new());
            self.groups.len() - 1
        });
        for group in groups.into_iter().filter(|&group| group != largest) {
            let members = std::mem::take(&mut self.groups[group]);
            self.open.extend(members.iter().map(|member| (member.outputs[0], largest)));
            self.groups[largest].extend(members);
        }
        self.open.insert(step.outputs[0], largest);
        self.groups[largest].push(step);
        largest
    }

    fn close(&mut self, group: usize) -> Result<()> {
        let mut members = std::mem::take(&mut self.groups[group]);
        if members.is_empty() {
            return Ok(());
        }
        members.sort_unstable_by_key(|member| member.outputs[0]);
        members.iter().for_each(|member| _ = self.open.remove(&member.outputs[0]));
        let (aliases, members): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|member| matches!(member.op, Op::Reshape));
        let fused = self.compile(&members)?;
        let stored = |alias: &Step| fused.outputs.contains(&alias.inputs[0].slot);
        let aliases: Vec<_> = aliases.into_iter().filter(stored).collect();
        self.done.push(fused);
        self.done.extend(aliases);
        Ok(())
    }

    /// The stored value that an operand shows, and where its dimensions go among the operand's.
    fn leaf(&self, operand: Slot) -> (Slot, Dims) {
        let graph = self.graph;
        let operand = root(graph, operand);
        match graph.definition(operand) {
            Definition::Broadcast(source, dimensions) => {
                let moving =
                    dimensions.iter().zip(&graph[*source].dims).filter(|(_, size)| **size != 1);
                (
                    root(graph, *source),
                    moving.map(|(&dim, _)| squeezed_index(&graph[operand].dims, dim)).collect(),
                )
            }
            _ => (operand, (0..squeezed(&graph[operand].dims).len()).collect()),
        }
    }

    fn compile(&mut self, members: &[Step]) -> Result<Step> {
        let graph = self.graph;
        let suits_bytes = |member: &Step| {
            let types = [member.inputs[member.inputs.len() - 1].slot, member.outputs[0]];
            let [from, to] = types.map(|slot| graph[slot].dtype);
            let is_index =
                |slot| matches!(graph.definition(root(graph, slot)), Definition::Iota(_));
            matches!(member.op, Op::Element(element) if element.suits_bytes(from, to))
                && !member.inputs.iter().any(|input| is_index(input.slot))
        };
        let mut compiler = if members.iter().all(suits_bytes) {
            Compiler::of_bytes()
        } else {
            Compiler::default()
        };
        let (mut registers, inputs) = self.leaves(members, &mut compiler)?;
        let mut reduction = None;
        for member in members {
            let operands: SmallVec<[_; 3]> =
                member.inputs.iter().map(|input| registers[&root(graph, input.slot)]).collect();
            let (last, output) =
                (&graph[member.inputs[member.inputs.len() - 1].slot], member.outputs[0]);
            match &member.op {
                Op::Element(element) => {
                    let result =
                        compiler.apply(*element, &operands, last.dtype, graph[output].dtype);
                    registers
                        .insert(output, result.map_err(|error| member.locate(error, self.module))?);
                }
                Op::Reduce(reduce) => {
                    let dimensions = reduce
                        .1
                        .iter()
                        .filter(|&&dim| last.dims[dim] != 1)
                        .map(|&dim| squeezed_index(&last.dims, dim))
                        .collect();
                    reduction = Some((operands[0], Reduction { monoid: reduce.0, dimensions }));
                }
                _ => unreachable!("only elementwise steps and reductions are members"),
            }
        }
        let outputs: Slots = members
            .iter()
            .map(|member| member.outputs[0])
            .filter(|output| self.uses[output.index()] > 0)
            .collect();
        let stores: Vec<_> = outputs
            .iter()
            .filter_map(|output| Some((*registers.get(output)?, graph[*output].dtype)))
            .collect();
        let shapes = outputs.iter().map(|&output| graph[output].dims.clone()).collect();
        let fusion = Fusion::new(
            compiler,
            squeezed(&graph[members[0].inputs[0].slot].dims),
            &stores,
            reduction,
            shapes,
        );
        Ok(Step::new(
            Op::Fused(Box::new(fusion)),
            &inputs,
            outputs,
            members[members.len() - 1].source,
        ))
    }

    /// Gives a register to each operand that no member computes, and lists the fusion's inputs.
    fn leaves(
        &mut self,
        members: &[Step],
        compiler: &mut Compiler,
    ) -> Result<(FxHashMap<Slot, Register>, Slots)> {
        let graph = self.graph;
        let (mut registers, mut inputs, mut iotas) =
            (FxHashMap::default(), Slots::new(), Slots::new());
        let mut constants = FxHashMap::default();
        for operand in
            members.iter().flat_map(|member| &member.inputs).map(|input| root(graph, input.slot))
        {
            if members.binary_search_by_key(&operand, |member| member.outputs[0]).is_ok() {
                self.uses[operand.index()] -= 1;
                continue;
            }
            let dtype = graph[operand].dtype;
            let register = match *graph.definition(operand) {
                _ if registers.contains_key(&operand) || iotas.contains(&operand) => continue,
                Definition::Splat(bits) => *constants
                    .entry((dtype, bits))
                    .or_insert_with(|| compiler.constant(dtype, bits)),
                Definition::Iota(_) => {
                    iotas.push(operand);
                    continue;
                }
                _ => {
                    let (input, places) = self.leaf(operand);
                    inputs.push(input);
                    compiler.source(Source::Operand(places), dtype)
                }
            };
            registers.insert(operand, register);
        }
        for iota in iotas {
            let (Definition::Iota(dim), ty) = (graph.definition(iota), &graph[iota]) else {
                continue;
            };
            let index = compiler.source(Source::Index(squeezed_index(&ty.dims, *dim)), DType::U32);
            registers
                .insert(iota, compiler.apply(Element::Convert, &[index], DType::U32, ty.dtype)?);
        }
        Ok((registers, inputs))
    }
}

/// A dimension's number when those of size 1 are left out.
fn squeezed_index(dims: &[usize], dim: usize) -> usize {
    dims[..dim].iter().filter(|&&size| size != 1).count()
}
