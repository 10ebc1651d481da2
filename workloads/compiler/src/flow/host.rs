//! Which values live in host memory.

use itertools::izip;
use tpusim_ir::{EntityRef, MemoryKind, Module, OpId, OpKind, Value};

use super::Flow;

impl Flow {
    pub fn is_on_host(&self, value: Value) -> bool {
        self.on_host.contains(&self.source(value))
    }

    /// An array that is moved to the host stays there through the ops that only index or pass it
    /// on, and so does the array that it is written into.
    pub(super) fn find_host_values(&mut self, module: &Module) {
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
