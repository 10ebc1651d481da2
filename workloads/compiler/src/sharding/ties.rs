//! Turns a module into slots and the ties between them, and settles the shardings of its ports.

mod slots;

use std::sync::Arc;

use itertools::{Itertools, chain, izip};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{ManualComputation, Module, OpId, OpKind, Port, RegionId, Rule, Sharding, Value};

use super::Shardings;
use super::solver::{Dimension, Tie, TieKind};
use crate::Target;
use crate::flow::Flow;

pub(crate) fn propagate(module: &Module, flow: &Flow, target: &Target) -> Shardings {
    let stated =
        |ports: &[Port]| ports.iter().map(|port| port.sharding.as_ref().map(closed)).collect();
    let (parameters, results) = (stated(&module.parameters), stated(&module.results));
    let result_slots = vec![None; module.results.len()];
    let shardings = Shardings { parameters, results, result_slots, ..Shardings::default() };
    if module.partition_count == 1 || module.is_optimized {
        return shardings;
    }
    let mut builder = Ties {
        module,
        flow,
        shardings,
        ties: Vec::new(),
        groups: FxHashMap::default(),
        group_slots: FxHashMap::default(),
        requests: Vec::new(),
        postponed: Vec::new(),
        fixed: FxHashMap::default(),
    };
    builder.run(target);
    builder.shardings
}

fn closed(sharding: &Arc<Sharding>) -> Arc<Sharding> {
    if sharding.replicated.is_empty()
        && sharding.dims.iter().all(|dim| !dim.open && dim.priority.is_none())
    {
        return sharding.clone();
    }
    let mut closed = Sharding { replicated: Vec::new(), ..Sharding::clone(sharding) };
    closed.dims.iter_mut().for_each(|dim| (dim.open, dim.priority) = (false, None));
    closed.into()
}

struct Ties<'a> {
    module: &'a Module,
    flow: &'a Flow,
    shardings: Shardings,
    ties: Vec<Tie>,
    groups: FxHashMap<Value, i64>,
    group_slots: FxHashMap<i64, u32>,
    /// What constraints and manual computations ask of their operands.
    requests: Vec<(Value, &'a Sharding)>,
    /// Dimensions that wait for their priority's turn: the priority, the slot and the index.
    postponed: Vec<(u32, u32, usize, Dimension)>,
    /// The slot of each sharding that nothing can change.
    fixed: FxHashMap<*const Sharding, u32>,
}

impl<'a> Ties<'a> {
    fn run(&mut self, target: &Target) {
        let (module, main) = (self.module, &self.module[self.module.main]);
        for op in module.ops.values() {
            if let OpKind::ShardingGroup { id } = op.kind {
                self.groups.insert(self.flow.source(op.operands[0]), id);
            }
        }
        let mut parameters = Vec::with_capacity(main.parameters.len());
        for (index, (port, &value)) in izip!(&module.parameters, &main.parameters).enumerate() {
            let slot = self.fixed_slot(value, port.sharding.as_ref()).unwrap_or_else(|| {
                let slot = self.define_own(value);
                self.annotate_port(slot, port, is_free(target.free_parameters, index))
            });
            self.shardings.slots[value] = Some(slot);
            parameters.push(slot);
        }
        self.region(module.main);
        let mut results = Vec::with_capacity(main.results.len());
        for (index, (port, &value)) in izip!(&module.results, &main.results).enumerate() {
            let slot = self.fixed_slot(value, port.sharding.as_ref()).unwrap_or_else(|| {
                let slot = self.new_slot(value);
                self.annotate_port(slot, port, is_free(target.free_results, index))
            });
            self.edge(TieKind::Result, &[value], slot);
            results.push(slot);
        }
        self.grant_requests();
        self.solve();
        self.shardings.parameters = self.settle(&module.parameters, &main.parameters, &parameters);
        self.shardings.results = self.settle(&module.results, &main.results, &results);
        self.shardings.result_slots = results.into_iter().map(Some).collect();
    }

    fn solve(&mut self) {
        let solver = &mut self.shardings.solver;
        solver.solve(&self.ties);
        self.postponed.sort_by_key(|entry| entry.0);
        for turn in self.postponed.chunk_by(|a, b| a.0 == b.0) {
            for &(_, slot, index, dim) in turn {
                solver.dims[index] = dim;
                solver.slots[slot as usize].used |= dim.axes.set();
            }
            solver.solve(&self.ties);
        }
    }

    /// Fixes the shardings of ports. One that the user closed is reported back as it came.
    fn settle(
        &mut self,
        ports: &[Port],
        values: &[Value],
        slots: &[u32],
    ) -> Vec<Option<Arc<Sharding>>> {
        let settle = |(port, &value, &slot): (&Port, &Value, &u32)| match &port.sharding {
            Some(stated) if stated.dims.iter().all(|dim| !dim.open) => Some(closed(stated)),
            _ => {
                let dims = &self.module[value].dims;
                let sharding = self.shardings.atoms().export(&self.shardings.split(slot), dims);
                self.clear(slot);
                sharding.iter().for_each(|sharding| self.annotate(slot, sharding, 0));
                sharding.map(Arc::new)
            }
        };
        izip!(ports, values, slots).map(settle).collect()
    }

    fn region(&mut self, region: RegionId) {
        let module = self.module;
        for &id in &module[region].ops {
            let op = &module[id];
            match &op.kind {
                OpKind::Composite(_) if self.flow.is_inlined(id) => self.region(op.regions[0]),
                _ if op.results.first().is_none_or(|&result| self.flow.is_constant(result))
                    && op.regions.is_empty() => {}
                OpKind::While | OpKind::Case | OpKind::OptimizationBarrier => self.control_flow(id),
                OpKind::ManualComputation(manual) => self.manual(id, manual),
                _ => self.op(id),
            }
        }
    }

    fn op(&mut self, id: OpId) {
        let op = &self.module[id];
        for &result in &op.results {
            if let OpKind::ShardingConstraint(sharding) = &op.kind {
                let slot = self.define_own(result);
                self.annotate(slot, sharding, 0);
                self.requests.push((self.flow.source(op.operands[0]), sharding));
            } else {
                self.define(result);
            }
        }
        let is_array = |&value: &Value| self.module[value].rank() > 0;
        let slots = chain(&op.operands, &op.results).map(|&value| self.slot(value));
        if !op.operands.iter().any(is_array) || self.are_settled(slots) {
            return;
        }
        let Some(rule) = Rule::of(self.module, id) else { return };
        let count = |value: Value| self.module[value].element_count();
        let kind = match &op.kind {
            kind if kind.is_elementwise() => TieKind::Elementwise,
            OpKind::ShardingConstraint(_) => TieKind::Elementwise,
            OpKind::Reshape | OpKind::Transpose { .. } => TieKind::PassThrough,
            OpKind::CustomCall(call) if call.target.starts_with("MoveTo") => TieKind::PassThrough,
            OpKind::DynamicSlice | OpKind::DynamicUpdateSlice => TieKind::DynamicSlice,
            // By the time that Shardy sees it, XLA has made a reshape of one that repeats nothing.
            OpKind::BroadcastInDim { .. } if count(op.operands[0]) == count(op.results[0]) => {
                TieKind::PassThrough
            }
            OpKind::BroadcastInDim { .. } => TieKind::Broadcast,
            _ => TieKind::Other,
        };
        let is_contested =
            op.operands.iter().any(|value| is_array(value) && self.flow.is_shared(*value));
        let slots = chain(&op.operands, &op.results).map(|&value| self.slot(value));
        let slots = izip!(slots, chain(&op.operands, &op.results))
            .map(|(slot, value)| slot.filter(|_| is_array(value)));
        self.ties.push(Tie { rule, slots: slots.collect(), kind, is_contested });
    }

    /// A loop's parameters and results are one slot, fed by its operand and by its body.
    fn control_flow(&mut self, id: OpId) {
        let (module, op) = (self.module, &self.module[id]);
        let slots = op.results.iter().map(|&result| self.define(result)).collect_vec();
        for &region in &op.regions {
            for (&parameter, &slot) in izip!(&module[region].parameters, &slots) {
                self.shardings.slots[parameter] = Some(slot);
            }
            self.region(region);
        }
        for (index, &slot) in slots.iter().enumerate() {
            let from = |region: &RegionId| module[*region].results[index];
            let sources: SmallVec<[Value; 2]> = match op.kind {
                OpKind::While => smallvec![op.operands[index], from(&op.regions[1])],
                OpKind::Case => op.regions.iter().map(from).collect(),
                _ => smallvec![op.operands[index]],
            };
            self.edge(TieKind::PassThrough, &sources, slot);
        }
    }

    fn manual(&mut self, id: OpId, manual: &'a ManualComputation) {
        let (op, body) = (&self.module[id], &self.module[self.module[id].regions[0]]);
        for (index, sharding) in manual.in_shardings.iter().enumerate() {
            let (outer, inner) =
                (self.new_slot(op.operands[index]), self.define_own(body.parameters[index]));
            self.shardings.boundaries.insert((id, index), outer);
            self.requests.push((self.flow.source(op.operands[index]), sharding));
            self.edge(TieKind::PassThrough, &[op.operands[index]], outer);
            self.mirror(outer, inner, sharding, manual);
        }
        self.region(op.regions[0]);
        for (index, sharding) in manual.out_shardings.iter().enumerate() {
            let (outer, inner) =
                (self.define_own(op.results[index]), self.new_slot(body.results[index]));
            self.shardings.boundaries.insert((id, op.operands.len() + index), inner);
            self.edge(TieKind::PassThrough, &[body.results[index]], inner);
            self.mirror(outer, inner, sharding, manual);
        }
    }

    fn mirror(&mut self, outer: u32, inner: u32, sharding: &Sharding, manual: &ManualComputation) {
        let mesh = &sharding.mesh;
        let axes = manual.manual_axes.iter().filter(|&&axis| axis < mesh.axes.len());
        let axes = axes.map(|&axis| mesh.axis(axis)).collect_vec();
        let manual = self.shardings.solver.atoms.import(mesh, &axes).set();
        self.annotate(outer, sharding, 0);
        self.annotate(inner, sharding, manual);
        self.shardings.solver.slots[outer as usize].banned |= manual;
        let (rule, slots) = (Rule::identity(&[], 2), smallvec![Some(outer), Some(inner)]);
        self.ties.push(Tie { rule, slots, kind: TieKind::Manual(manual), is_contested: false });
    }

    fn edge(&mut self, kind: TieKind, sources: &[Value], target: u32) {
        let dims = &self.module[sources[0]].dims;
        let slots = sources.iter().map(|&source| self.slot(source)).chain([Some(target)]);
        if !dims.is_empty() && !self.are_settled(slots.clone()) {
            let (rule, slots) = (Rule::identity(dims, sources.len() + 1), slots.collect());
            self.ties.push(Tie { rule, slots, kind, is_contested: false });
        }
    }

    /// Whether every dimension is closed for good, so that a tie could change nothing.
    fn are_settled(&self, slots: impl Iterator<Item = Option<u32>>) -> bool {
        let solver = &self.shardings.solver;
        let dims = |slot: u32| &solver.dims[solver.slots[slot as usize].dims.clone()];
        self.postponed.is_empty()
            && self.groups.is_empty()
            && slots.flatten().flat_map(dims).all(|dim| dim.is_closed)
    }

    /// A value with no sharding of its own takes a closed one that all who ask agree on.
    fn grant_requests(&mut self) {
        let mut requests = std::mem::take(&mut self.requests);
        requests.sort_by_key(|request| request.0);
        for asked in requests.chunk_by(|a, b| a.0 == b.0) {
            let (value, sharding) = asked[0];
            let producer = self.flow.definition(value).map(|op| &self.module[op].kind);
            let is_edge = match producer {
                Some(kind) => {
                    matches!(kind, OpKind::While | OpKind::Case | OpKind::OptimizationBarrier)
                }
                None => !self.module[self.module.main].parameters.contains(&value),
            };
            if let Some(slot) = self.slot(value)
                && !self.shardings.solver.slots[slot as usize].is_annotated
                && (!is_edge || !sharding.unreduced.is_empty())
                && sharding.dims.iter().all(|dim| !dim.open)
                && asked[1..].iter().all(|other| other.1 == sharding)
            {
                self.annotate(slot, sharding, 0);
            }
        }
    }
}

fn is_free(flags: &[bool], index: usize) -> bool {
    *flags.get(index).or(flags.last()).unwrap_or(&true)
}
