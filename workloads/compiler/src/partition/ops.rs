//! An op without control flow: how it is cut while it runs, and the node that it becomes.

use std::rc::Rc;

use itertools::{chain, izip};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{Dot, FactorKind, Kernel, OpId, OpKind, Rule, TensorType, Value, xla};

use super::choice::Choice;
use super::{Partitioner, REPLICATED, SplitId};
use crate::flow::moves_to_host;
use crate::graph::{Arrays, Role, Space};
use crate::price::Pricer;
use crate::{Unknown, UnknownKind};

/// A model has the same few matmuls and kernels again and again.
pub(super) type Choices<'a> = FxHashMap<Signature<'a>, Rc<Choice>>;

/// All that the choice for a matmul or a kernel depends on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Signature<'a> {
    dot: Option<&'a Dot>,
    kernel: Option<*const Kernel>,
    types: SmallVec<[&'a TensorType; 8]>,
    given: SmallVec<[Option<SplitId>; 8]>,
}

impl Partitioner<'_> {
    /// Adds the nodes of an op without control flow, and returns its results cut as `wanted`.
    pub(super) fn lower(&mut self, id: OpId, wanted: &[SplitId]) -> Arrays {
        let op = &self.module[id];
        let is_annotation = matches!(&op.kind, OpKind::CustomCall(call) if xla::ANNOTATIONS.contains(&&*call.target));
        if (is_annotation || matches!(op.kind, OpKind::ShardingConstraint(_)))
            && let ([operand], &[split]) = (&op.operands[..], wanted)
        {
            let array = self.get(*operand, split);
            let array = self.hand_over(array, *operand, id);
            let to_host = moves_to_host(self.module, id);
            return smallvec![to_host.map_or(array, |to_host| self.place(array, to_host))];
        }
        if let Some(split) = self.restacked(id, wanted) {
            let inputs = smallvec![self.get(op.operands[0], split)];
            let outputs: Arrays = smallvec![self.array_for(op.results[0], wanted[0])];
            self.compute(id, inputs, outputs.clone(), None);
            return outputs;
        }
        let choice = self.choose(id, wanted);
        let inputs = self.inputs(id, choice.as_deref(), wanted);
        let made = choice.as_ref().map_or(wanted, |choice| &choice.splits[op.operands.len()..]);
        let mut outputs: Arrays =
            izip!(&op.results, made).map(|(&value, &split)| self.array_for(value, split)).collect();
        self.compute(id, inputs, outputs.clone(), choice.as_deref());
        for (output, &value, &from, &goal) in izip!(&mut outputs, &op.results, made, wanted) {
            *output = self.reshard(*output, &self.module[value], [from, goal]);
        }
        outputs
    }

    /// The arrays that an op reads: its operands, cut as it runs, and any edges that it needs.
    fn inputs(&mut self, id: OpId, choice: Option<&Choice>, wanted: &[SplitId]) -> Arrays {
        let (op, mut inputs) = (&self.module[id], Arrays::new());
        for (index, &operand) in op.operands.iter().enumerate() {
            let split = match choice {
                Some(choice) => choice.splits[index],
                None if self.module[operand].rank() > 0 => *wanted.first().unwrap_or(&REPLICATED),
                None => REPLICATED,
            };
            inputs.push(match (index, &op.kind) {
                (0, OpKind::DynamicUpdateSlice) => self.get_for(operand, op.results[0], split),
                _ => self.get(operand, split),
            });
        }
        for (input, &operand) in izip!(&mut inputs, &op.operands) {
            *input = self.hand_over(*input, operand, id);
        }
        if let Some(choice) = choice {
            self.exchange_edges(id, choice, &mut inputs);
        }
        inputs
    }

    /// For a reshape that only adds or drops a first dimension of one element, as every scan has
    /// for each of its arrays: the operand's split, if it is the result's already.
    fn restacked(&self, id: OpId, wanted: &[SplitId]) -> Option<SplitId> {
        let op = &self.module[id];
        let (OpKind::Reshape, [operand], &[goal]) = (&op.kind, &op.operands[..], wanted) else {
            return None;
        };
        let mut sides = [(*operand, self.held(*operand)?), (op.results[0], goal)];
        let is_local =
            sides.iter().all(|side| self.shardings.device_of(self.flow.source(side.0)).is_none());
        let held = sides[0].1;
        sides.sort_by_key(|side| self.module[side.0].rank());
        let [(flat, plain), (stack, stacked)] =
            sides.map(|(it, split)| (&self.module[it].dims, &self.splits[split]));
        let is_alike = stack.split_first() == Some((&1, &flat[..]))
            && stacked.dim(0).is_empty()
            && plain.unreduced == stacked.unreduced
            && (0..flat.len()).all(|dim| plain.dim(dim) == stacked.dim(dim + 1));
        (is_local && is_alike).then_some(held)
    }

    /// `None` when the op can run as it is: all its arrays are cut like its result, or none is cut.
    fn choose(&mut self, id: OpId, wanted: &[SplitId]) -> Option<Rc<Choice>> {
        let (module, op) = (self.module, &self.module[id]);
        let held = op.operands.iter().map(|&operand| self.held(operand));
        let given: SmallVec<[_; 8]> = held.chain(wanted.iter().copied().map(Some)).collect();
        let kernel = module.kernels.get(&id).map(|kernel| &**kernel);
        if self.runs_as_given(id, kernel, &given) {
            return None;
        }
        let dot = if let OpKind::DotGeneral(dot) = &op.kind { Some(&**dot) } else { None };
        let atoms = self.shardings.atoms();
        let mut make = || {
            let rule = Rule::of(module, id)
                .unwrap_or_else(|| Rule { operand_count: op.operands.len(), ..Rule::default() });
            Rc::new(Choice::new(module, op, &rule, atoms, &given, &mut self.splits))
        };
        let choice = if dot.is_some() || kernel.is_some() {
            let types = chain(&op.operands, &op.results).map(|&value| &module[value]).collect();
            let kernel = kernel.map(std::ptr::from_ref);
            let signature = Signature { dot, kernel, types, given: given.clone() };
            self.choices.entry(signature).or_insert_with(make).clone()
        } else {
            make()
        };
        if choice.is_forced && !op.kind.has_side_effect() {
            let is_whole = |split: SplitId| self.splits[split].is_whole();
            let replicated = izip!(&op.operands, given, &choice.splits)
                .find(|(_, held, split)| is_whole(**split) && held.is_some_and(|it| !is_whole(it)));
            if let Some((&value, ..)) = replicated {
                self.warn(format!(
                    "{} cannot run on a sharded {}, so every device gathers all of it",
                    module.describe(id),
                    module[value]
                ));
            }
        }
        Some(choice)
    }

    fn runs_as_given(&self, id: OpId, kernel: Option<&Kernel>, given: &[Option<SplitId>]) -> bool {
        let (module, op) = (self.module, &self.module[id]);
        if given.iter().flatten().all(|&split| split == REPLICATED) {
            return true;
        }
        let (held, wanted) = given.split_at(op.operands.len());
        if held.iter().flatten().any(|&split| self.splits[split].unreduced != 0) {
            return false;
        }
        let goal = wanted.first().copied().flatten().unwrap_or(REPLICATED);
        // A dynamic slice or update is as good as elementwise along the dimensions that it spans.
        let spans_cuts = |part: Value| {
            let mut extents = izip!(0.., &module[op.operands[0]].dims, &module[part].dims);
            extents.all(|(dim, whole, part)| whole == part || self.splits[goal].dim(dim).is_empty())
        };
        let is_aligned = match (&op.kind, kernel) {
            (OpKind::DynamicSlice, _) => spans_cuts(op.results[0]),
            (OpKind::DynamicUpdateSlice, _) => spans_cuts(op.operands[1]),
            (_, Some(kernel)) => {
                return is_pointwise(&kernel.rule, given.len())
                    && self.splits[goal].unreduced == 0
                    && given.iter().all(|split| split.is_none_or(|split| split == goal));
            }
            (kind, None) => kind.is_elementwise(),
        };
        let mut arrays = izip!(&op.operands, held).filter(|(value, _)| module[**value].rank() > 0);
        arrays.all(|(_, held)| is_aligned && held.is_none_or(|held| held == goal))
    }

    fn compute(&mut self, id: OpId, inputs: Arrays, outputs: Arrays, choice: Option<&Choice>) {
        if self.communicate(id, &inputs, &outputs) {
            return;
        }
        let extents: SmallVec<[_; 8]> = match (self.module.kernels.get(&id), choice) {
            (None, _) => SmallVec::new(),
            (Some(_), Some(choice)) => choice.extents.clone(),
            (Some(kernel), None) if is_pointwise(&kernel.rule, inputs.len() + outputs.len()) => {
                self.graph.arrays[outputs[0]].ty.dims[..].into()
            }
            (Some(kernel), None) => kernel.rule.factors.iter().map(|it| it.size).collect(),
        };
        let arrays = |ids: &Arrays| {
            ids.iter().map(|&id| &self.graph.arrays[id]).collect::<SmallVec<[_; 4]>>()
        };
        let (module, hardware) = (self.module, self.hardware);
        let pallas = self.kernels.price(module, id, hardware.chip());
        if pallas.is_some_and(|pallas| pallas.is_guessed) {
            self.unknowns.push(Unknown { op: id, kind: UnknownKind::Steps, assumed: 0 });
        }
        let mut price = Pricer {
            module,
            hardware,
            op: id,
            inputs: &arrays(&inputs),
            outputs: &arrays(&outputs),
            factors: &extents,
            pallas,
        }
        .price();
        let is_on_host = |arrays: &Arrays| {
            arrays.first().is_some_and(|&array| self.graph.arrays[array].space == Space::Host)
        };
        if is_on_host(&outputs) && !matches!(price.role, Role::Update) {
            price.role = if is_on_host(&inputs) { Role::View } else { Role::Allocate };
        }
        let node = self.push(price.role, inputs, outputs);
        (node.work, node.flops) = (price.work, price.flops);
        node.has_side_effect = module[id].kind.has_side_effect();
    }
}

/// Whether each of a rule's tensors has all its factors as dimensions, and any can be cut.
fn is_pointwise(rule: &Rule, tensors: usize) -> bool {
    rule.links.len() == tensors * rule.factors.len()
        && tensors > rule.operand_count
        && rule.links.iter().all(|link| link.dim == link.factor)
        && rule.factors.iter().all(|factor| factor.kind == FactorKind::PassThrough)
}
