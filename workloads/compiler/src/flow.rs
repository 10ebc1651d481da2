//! What the passes need to know of a module's data flow: where values come from, which are
//! constants, which live in host memory, and how often counted loops run.

mod host;
mod trips;

use itertools::izip;
use rustc_hash::FxHashSet;
use tpusim_ir::{Module, Op, OpId, OpKind, RegionId, Rule, SecondaryMap, Value};

pub(crate) use self::host::moves_to_host;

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
}
