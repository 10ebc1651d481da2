//! An op without control flow: how it is cut while it runs, and the node that it becomes.

use itertools::izip;
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{OpId, OpKind, Rule, Value, xla};

use super::{Choice, Partitioner};
use crate::flow::moves_to_host;
use crate::graph::{Arrays, Role, Space};
use crate::price::Pricer;
use crate::sharding::Split;
use crate::{Unknown, UnknownKind};

impl Partitioner<'_> {
    /// Adds the nodes of an op without control flow, and returns its results cut as `wanted`.
    pub(super) fn lower(&mut self, id: OpId, wanted: &[Split]) -> Arrays {
        let op = &self.module[id];
        let is_annotation = matches!(&op.kind, OpKind::CustomCall(call) if xla::ANNOTATIONS.contains(&&*call.target));
        if (is_annotation || matches!(op.kind, OpKind::ShardingConstraint(_)))
            && let ([operand], [split]) = (&op.operands[..], wanted)
        {
            let array = self.get(*operand, split);
            let array = self.hand_over(array, *operand, id);
            let to_host = moves_to_host(self.module, id);
            return smallvec![to_host.map_or(array, |to_host| self.place(array, to_host))];
        }
        if let Some(split) = self.restacked(id, wanted) {
            let inputs = smallvec![self.get(op.operands[0], &split)];
            let outputs: Arrays = smallvec![self.array_for(op.results[0], &wanted[0])];
            self.compute(id, inputs, outputs.clone(), None);
            return outputs;
        }
        let choice = self.choose(id, wanted);
        let split_of = |index: usize| choice.as_ref().map(|choice| &choice.splits[index]);
        let inputs = self.inputs(id, choice.as_ref(), wanted);
        let made = |index: usize| split_of(op.operands.len() + index).unwrap_or(&wanted[index]);
        let mut outputs: Arrays = op
            .results
            .iter()
            .enumerate()
            .map(|(index, &value)| self.array_for(value, made(index)))
            .collect();
        self.compute(id, inputs, outputs.clone(), choice.as_ref());
        for (index, output) in outputs.iter_mut().enumerate().filter(|_| choice.is_some()) {
            *output =
                self.reshard(*output, &self.module[op.results[index]], made(index), &wanted[index]);
        }
        outputs
    }

    /// The arrays that an op reads: its operands, cut as it runs, and any edges that it needs.
    fn inputs(&mut self, id: OpId, choice: Option<&Choice>, wanted: &[Split]) -> Arrays {
        let (op, whole, mut inputs) = (&self.module[id], Split::default(), Arrays::new());
        for (index, &operand) in op.operands.iter().enumerate() {
            let split = match choice {
                Some(choice) => &choice.splits[index],
                None if self.module[operand].rank() > 0 => wanted.first().unwrap_or(&whole),
                None => &whole,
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
    fn restacked(&self, id: OpId, wanted: &[Split]) -> Option<Split> {
        let op = &self.module[id];
        let (OpKind::Reshape, [operand], [goal]) = (&op.kind, &op.operands[..], wanted) else {
            return None;
        };
        let mut sides = [(*operand, self.held(*operand)?), (op.results[0], goal)];
        let is_local =
            sides.iter().all(|side| self.shardings.device_of(self.flow.source(side.0)).is_none());
        let held = sides[0].1;
        sides.sort_by_key(|side| self.module[side.0].rank());
        let [(flat, plain), (stack, stacked)] =
            sides.map(|(it, split)| (&self.module[it].dims, split));
        let is_alike = stack.split_first() == Some((&1, &flat[..]))
            && stacked.dim(0).is_empty()
            && plain.unreduced == stacked.unreduced
            && (0..flat.len()).all(|dim| plain.dim(dim) == stacked.dim(dim + 1));
        (is_local && is_alike).then(|| held.clone())
    }

    /// `None` when the op can run as it is: all its arrays are cut like its result, or none is cut.
    fn choose(&mut self, id: OpId, wanted: &[Split]) -> Option<Choice> {
        let (module, op) = (self.module, &self.module[id]);
        let held: SmallVec<[_; 8]> =
            op.operands.iter().map(|&operand| self.held(operand)).collect();
        let arrays = || izip!(&op.operands, &held).filter(|(value, _)| module[**value].rank() > 0);
        let is_uncut = held.iter().flatten().copied().chain(wanted).all(Split::is_replicated);
        // A dynamic slice or update is as good as elementwise along the dimensions that it spans.
        let spans_cuts = |part: Value| {
            let extents = izip!(&module[op.operands[0]].dims, &module[part].dims).enumerate();
            extents
                .into_iter()
                .all(|(dim, (whole, part))| whole == part || wanted[0].dim(dim).is_empty())
        };
        let is_pointwise = match op.kind {
            OpKind::DynamicSlice => spans_cuts(op.results[0]),
            OpKind::DynamicUpdateSlice => spans_cuts(op.operands[1]),
            _ => op.kind.is_elementwise(),
        };
        let is_aligned =
            is_pointwise && arrays().all(|(_, held)| held.is_none_or(|held| *held == wanted[0]));
        let is_unreduced = held.iter().flatten().any(|split| split.unreduced != 0);
        if is_uncut || !is_unreduced && (is_aligned || arrays().next().is_none()) {
            return None;
        }
        let rule = Rule::of(module, id)
            .unwrap_or_else(|| Rule { operand_count: op.operands.len(), ..Rule::default() });
        let choice = Choice::new(module, op, rule, self.shardings.atoms(), &held, wanted);
        let replicated = izip!(&op.operands, held, &choice.splits)
            .find(|(_, held, split)| split.is_whole() && held.is_some_and(|held| !held.is_whole()))
            .map(|(&value, ..)| value);
        if let Some(value) = replicated.filter(|_| choice.is_forced && !op.kind.has_side_effect()) {
            self.warn(format!(
                "{} cannot run on a sharded {}, so every device gathers all of it",
                module.describe(id),
                module[value]
            ));
        }
        Some(choice)
    }

    fn compute(&mut self, id: OpId, inputs: Arrays, outputs: Arrays, choice: Option<&Choice>) {
        if self.communicate(id, &inputs, &outputs) {
            return;
        }
        let kernel = self.module.kernels.get(&id).map_or(&[][..], |kernel| &kernel.rule.factors);
        let tiles = |factor: usize| {
            choice.map_or(1, |choice| self.shardings.atoms().count(choice.factors[factor]))
        };
        let factors: SmallVec<[_; 8]> = kernel
            .iter()
            .enumerate()
            .map(|(index, factor)| factor.size.div_ceil(tiles(index)))
            .collect();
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
            factors: &factors,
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
