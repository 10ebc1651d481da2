//! What the passes need to know of a module's data flow: where values come from, which are
//! constants, which live in host memory, and how often counted loops run.

use itertools::izip;
use rustc_hash::FxHashSet;
use tpusim_ir::{
    BinaryOp, Comparison, EntityRef, MemoryKind, Module, Op, OpId, OpKind, RegionId, Rule,
    SecondaryMap, Value, xla,
};

/// The longest chain of ops that is made again for each use, or searched for a constant.
const MAX_DEPTH: u8 = 24;

pub(crate) struct Flow {
    values: SecondaryMap<Value, About>,
    inlined: FxHashSet<OpId>,
    on_host: FxHashSet<Value>,
}

#[derive(Clone, Copy, Default)]
struct About {
    definition: Option<OpId>,
    /// The value that this one is, across the edge of an inlined composite.
    source: Option<Value>,
    /// For a loop's parameter that never changes, the loop's operand.
    invariant: Option<Value>,
    uses: u8,
    is_grouped: bool,
    /// For a constant expression, how many ops deep it is.
    constant_depth: u8,
}

impl Flow {
    pub fn new(module: &Module) -> Self {
        let values = SecondaryMap::with_capacity(module.values.len());
        let mut flow =
            Self { values, inlined: FxHashSet::default(), on_host: FxHashSet::default() };
        for op in module.ops.values().filter(|op| matches!(op.kind, OpKind::ShardingGroup { .. })) {
            flow.values[op.operands[0]].is_grouped = true;
        }
        flow.visit(module, module.main);
        flow.count_uses(&module[module.main].results);
        flow.find_host_values(module);
        flow
    }

    pub fn source(&self, value: Value) -> Value {
        self.values[value].source.unwrap_or(value)
    }

    pub fn definition(&self, value: Value) -> Option<OpId> {
        self.values[value].definition
    }

    /// Whether a composite stands for its decomposition.
    pub fn is_inlined(&self, op: OpId) -> bool {
        self.inlined.contains(&op)
    }

    /// Whether the value is made anew for each use, cut as that use wants.
    pub fn is_constant(&self, value: Value) -> bool {
        self.values[self.source(value)].constant_depth > 0
    }

    pub fn is_shared(&self, value: Value) -> bool {
        self.values[self.source(value)].uses > 1 && !self.is_constant(value)
    }

    pub fn is_invariant(&self, parameter: Value) -> bool {
        self.values[parameter].invariant.is_some()
    }

    pub fn is_on_host(&self, value: Value) -> bool {
        self.on_host.contains(&self.source(value))
    }

    fn visit(&mut self, module: &Module, region: RegionId) {
        for &id in &module[region].ops {
            let op = &module[id];
            op.results.iter().for_each(|&result| self.values[result].definition = Some(id));
            if matches!(op.kind, OpKind::Composite(_)) && Rule::of(module, id).is_none() {
                let body = &module[op.regions[0]];
                self.inlined.insert(id);
                self.forward(&body.parameters, &op.operands);
                self.visit(module, op.regions[0]);
                self.forward(&op.results, &body.results);
                continue;
            }
            self.count_uses(&op.operands);
            if matches!(op.kind, OpKind::While | OpKind::Case | OpKind::ManualComputation(_)) {
                for &inner in &op.regions {
                    self.visit(module, inner);
                    self.count_uses(&module[inner].results);
                }
            }
            if matches!(op.kind, OpKind::While) {
                let [condition, body] = [0, 1].map(|index| &module[op.regions[index]]);
                for (index, &parameter) in body.parameters.iter().enumerate() {
                    if self.source(body.results[index]) == parameter {
                        self.values[parameter].invariant = Some(op.operands[index]);
                        self.values[condition.parameters[index]].invariant =
                            Some(op.operands[index]);
                    }
                }
            } else if let Some(depth) = self.constant_depth(module, op) {
                self.values[op.results[0]].constant_depth = depth;
            }
        }
    }

    fn forward(&mut self, values: &[Value], sources: &[Value]) {
        for (&value, &source) in izip!(values, sources) {
            self.values[value].source = Some(self.source(source));
        }
    }

    fn count_uses(&mut self, values: &[Value]) {
        for &value in values {
            let source = self.source(value);
            self.values[source].uses = self.values[source].uses.saturating_add(1);
        }
    }

    fn constant_depth(&self, module: &Module, op: &Op) -> Option<u8> {
        let preserves = matches!(
            op.kind,
            OpKind::Constant(_)
                | OpKind::Iota { .. }
                | OpKind::BroadcastInDim { .. }
                | OpKind::Reshape
                | OpKind::Slice(_)
        );
        if module.is_optimized
            || !(preserves || op.kind.is_elementwise())
            || module.shardings[op.results[0]].is_some()
            || self.values[op.results[0]].is_grouped
        {
            return None;
        }
        let deepest = op.operands.iter().try_fold(0, |deepest, &operand| {
            let depth = self.values[self.source(operand)].constant_depth;
            (1..MAX_DEPTH).contains(&depth).then(|| depth.max(deepest))
        });
        // Any scalar's broadcast is as cheap to repeat, but what is computed from it is not.
        let is_fill =
            matches!(op.kind, OpKind::BroadcastInDim { .. }) && module[op.operands[0]].rank() == 0;
        deepest.map(|depth| depth + 1).or(is_fill.then_some(MAX_DEPTH))
    }

    /// An array that is moved to the host stays there through the ops that only index or pass it
    /// on, and so does the array that it is written into.
    fn find_host_values(&mut self, module: &Module) {
        let ports = izip!(&module.parameters, &module[module.main].parameters);
        let given =
            ports.filter(|(port, _)| port.memory != MemoryKind::Device).map(|(_, &value)| value);
        let moved = module.ops.iter().filter(|&(id, _)| moves_to_host(module, id) == Some(true));
        let mut pending: Vec<Value> =
            given.chain(moved.flat_map(|(_, op)| op.results.first().copied())).collect();
        if pending.is_empty() {
            return;
        }
        let mut pairs = Vec::new();
        let mut tie = |these: &[Value], those: &[Value]| {
            for (a, b) in izip!(these, those).map(|(&a, &b)| (self.source(a), self.source(b))) {
                if !self.is_constant(a) && !self.is_constant(b) {
                    pairs.extend([(a.index(), b), (b.index(), a)]);
                }
            }
        };
        for op in module.ops.values() {
            let region = |index: usize| &module[op.regions[index]];
            match op.kind {
                OpKind::While => {
                    let sides = [
                        &op.operands[..],
                        &region(0).parameters,
                        &region(1).parameters,
                        &region(1).results,
                    ];
                    sides.iter().for_each(|side| tie(side, &op.results));
                }
                OpKind::ManualComputation(_) => {
                    tie(&op.operands, &region(0).parameters);
                    tie(&op.results, &region(0).results);
                }
                OpKind::DynamicUpdateSlice => {
                    [0, 1].iter().for_each(|&i| tie(&op.operands[i..], &op.results))
                }
                OpKind::OptimizationBarrier
                | OpKind::ShardingConstraint(_)
                | OpKind::Reshape
                | OpKind::BroadcastInDim { .. }
                | OpKind::Slice(_)
                | OpKind::DynamicSlice => tie(&op.operands, &op.results),
                _ => {}
            }
        }
        pairs.sort_unstable();
        while let Some(value) = pending.pop() {
            if self.on_host.insert(value) {
                let tied = &pairs[pairs.partition_point(|pair| pair.0 < value.index())..];
                pending.extend(
                    tied.iter().take_while(|pair| pair.0 == value.index()).map(|pair| pair.1),
                );
            }
        }
    }

    /// The trips of a loop that compares a counter with a constant and steps it by another.
    pub fn trips(&self, module: &Module, op: &Op) -> Option<u64> {
        let [condition, body] = [0, 1].map(|index| &module[op.regions[index]]);
        let test = self.producer(module, condition.results[0])?;
        let OpKind::Compare { direction, .. } = test.kind else { return None };
        let carried = |side: usize| {
            let counter = self.origin(module, test.operands[side]);
            let index = condition.parameters.iter().position(|&parameter| parameter == counter)?;
            Some((index, side))
        };
        let (index, side) = carried(0).or_else(|| carried(1))?;
        let (start, limit) = (
            self.integer(module, op.operands[index])?,
            self.integer(module, test.operands[1 - side])?,
        );
        let next = self.producer(module, body.results[index])?;
        let is_counter =
            |side: usize| self.origin(module, next.operands[side]) == body.parameters[index];
        let step = match next.kind {
            OpKind::Binary(BinaryOp::Add) if is_counter(0) => {
                self.integer(module, next.operands[1])?
            }
            OpKind::Binary(BinaryOp::Add) if is_counter(1) => {
                self.integer(module, next.operands[0])?
            }
            OpKind::Binary(BinaryOp::Subtract) if is_counter(0) => {
                -self.integer(module, next.operands[1])?
            }
            _ => return None,
        };
        let (upward, inclusive) = match direction {
            Comparison::Lt | Comparison::Le => (side == 0, direction == Comparison::Le),
            Comparison::Gt | Comparison::Ge => (side == 1, direction == Comparison::Ge),
            Comparison::Ne if step != 0 && (limit - start) % step == 0 => {
                return ((limit - start) / step).try_into().ok();
            }
            Comparison::Eq | Comparison::Ne => return None,
        };
        let sign = if upward { 1 } else { -1 };
        let (distance, step) = ((limit - start) * sign + i128::from(inclusive), step * sign);
        (step > 0).then(|| ((distance.max(0) + step - 1) / step).try_into().ok())?
    }

    fn integer(&self, module: &Module, value: Value) -> Option<i128> {
        let op = self.producer(module, value)?;
        let OpKind::Constant(literal) = &op.kind else { return None };
        literal.integer(module[op.results[0]].dtype, 0).map(i128::from)
    }

    fn producer<'a>(&self, module: &'a Module, value: Value) -> Option<&'a Op> {
        self.definition(self.origin(module, value)).map(|op| &module[op])
    }

    /// Looks through the ops that keep a scalar's value.
    fn origin(&self, module: &Module, mut value: Value) -> Value {
        for _ in 0..MAX_DEPTH {
            value = self.source(value);
            let passed = self.definition(value).map(|op| &module[op]).and_then(|op| {
                let keeps =
                    matches!(
                        op.kind,
                        OpKind::Convert
                            | OpKind::Reshape
                            | OpKind::ShardingConstraint(_)
                            | OpKind::OptimizationBarrier
                    ) || matches!(op.kind.name(), xla::COPY | xla::COPY_START | xla::BITCAST);
                let index =
                    op.results.iter().position(|&result| result == value).filter(|_| keeps)?;
                op.operands.get(index).copied()
            });
            match passed.or(self.values[value].invariant) {
                Some(earlier) => value = earlier,
                None => break,
            }
        }
        value
    }
}

/// For an op that places its operand in a memory, whether that is the host's.
pub(crate) fn moves_to_host(module: &Module, op: OpId) -> Option<bool> {
    let OpKind::CustomCall(call) = &module[op].kind else { return None };
    match call.target.as_str() {
        "MoveToHost" => Some(true),
        "MoveToDevice" => Some(false),
        "annotate_device_placement" => {
            let placement = module.frontend_attributes.get(&op)?.get("_xla_buffer_placement")?;
            Some(placement.as_str()?.ends_with("host"))
        }
        _ => None,
    }
}
