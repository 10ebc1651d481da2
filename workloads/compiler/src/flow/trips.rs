//! How often a counted loop runs.

use tpusim_ir::{BinaryOp, Comparison, Module, Op, OpKind, Value, xla};

use super::{Flow, MAX_DEPTH};

impl Flow {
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
