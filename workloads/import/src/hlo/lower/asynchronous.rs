//! Pairs of instructions that start something and wait for it.

use tpusim_ir::{OpKind, Value, xla};

use super::{Lowering, call};
use crate::error::{Result, unsupported};
use crate::hlo::{Computation, Instruction, Shape};

impl<'a> Lowering<'a> {
    /// A start's tuple holds its operands, its result, and contexts that nothing reads.
    pub(super) fn start(
        &mut self,
        computation: &Computation,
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
            _ => self.op(computation, it, opcode, &operands.concat(), shape)?,
        };
        self.is_async = was_async;
        let Some(&filler) = results.first() else { return it.fail("it has no result") };
        let mut values = vec![filler; it.shape.leaf_count()];
        values.splice(leaves, results);
        Ok(values)
    }

    /// `started` is the shape of the start, whose arrays are `operands`.
    pub(super) fn done(
        &mut self,
        it: &Instruction,
        started: &Shape,
        operands: &[Value],
    ) -> Vec<Value> {
        let arrived = match (it.opcode, operands) {
            ("send-done", [.., token]) => return vec![*token],
            ("recv-done", [data @ .., _context, token]) => return [data, &[*token]].concat(),
            ("all-reduce-done", _) => None,
            _ => started.element(result_position(it.opcode)).and_then(|it| operands.get(it.1)),
        };
        self.emit(OpKind::OptimizationBarrier, arrived.unwrap_or(operands), &it.shape, &[])
    }

    /// A `send` or a `recv` returns its data, a context and a token.
    pub(super) fn host_transfer(
        &mut self,
        it: &Instruction,
        operands: &[Value],
    ) -> Result<Vec<Value>> {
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
}

/// Where the result is in the tuple of an asynchronous op's start.
fn result_position(opcode: &str) -> usize {
    usize::from(!opcode.starts_with("copy-"))
}
