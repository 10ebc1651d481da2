//! A kernel's blocks: control flow, integer arithmetic, and the ops that only have an effect.

use itertools::Itertools;
use tpusim_ir::mosaic::{self, Instruction, Register, ScalarOp};

use super::{Reader, first, name, region, vector};
use crate::error::{ImportError, Result, malformed};
use crate::mlir::{Attr, Block, Operation, ValueId};

impl Reader<'_> {
    /// The code of a block, which ends by moving what it yields to `targets`.
    pub(super) fn block(
        &mut self,
        block: &Block,
        targets: &[Register],
    ) -> Result<Vec<Instruction>> {
        self.flush()?;
        let outer = std::mem::take(&mut self.code);
        let yielded = self.inline(block)?;
        self.assign(targets, yielded)?;
        self.flush()?;
        Ok(std::mem::replace(&mut self.code, outer))
    }

    /// Reads a block's ops in place, and returns what it yields.
    fn inline<'b>(&mut self, block: &'b Block) -> Result<&'b [ValueId]> {
        let Some((terminator, ops)) = block.operations.split_last() else { return Ok(&[]) };
        let stack = self.stack;
        ops.iter().try_for_each(|op| self.op(op))?;
        self.stack = stack;
        Ok(&terminator.operands)
    }

    fn assign(&mut self, targets: &[Register], values: &[ValueId]) -> Result<()> {
        if targets.len() != values.len() {
            return malformed("a block of a kernel yields the wrong number of values");
        }
        let sources: Vec<_> = values.iter().map(|&it| self.later(it)).try_collect()?;
        match targets {
            [] => Ok(()),
            _ => self.ordered(Instruction::Move(targets.iter().copied().zip(sources).collect())),
        }
    }

    fn op(&mut self, op: &Operation) -> Result<()> {
        let results = op.results.iter().map(|&id| id as Register).collect_vec();
        let effect = match name(op) {
            "constant" => return self.constant(op),
            "scf.for" => return self.counted_loop(op),
            "scf.while" => return self.conditional_loop(op),
            "scf.if" => {
                let condition = self.register(first::<1>(&op.operands)?.0[0])?;
                let [then, otherwise] = [region(op, 0)?, region(op, 1)?];
                let arms = [self.block(then, &results)?, self.block(otherwise, &results)?];
                return self.ordered(Instruction::If { condition, arms });
            }
            "tpu.region" => {
                let yielded = self.inline(region(op, 0)?)?;
                return self.assign(&results, yielded);
            }
            "tpu.iteration_bound" => {
                let axis = self.kernel.grid.get(op.require("dim")?.natural::<usize>()?);
                let Some(axis) = axis else { return malformed("the grid has no such axis") };
                self.aliases.insert(first::<1>(&op.results)?.0[0], axis.bound);
                return Ok(());
            }
            "tpu.assume_multiple" | "tpu.annotate" | "memref.memory_space_cast" => {
                let (([result], _), ([operand], _)) = (first(&op.results)?, first(&op.operands)?);
                let register = self.register(operand)?;
                self.aliases.insert(result, register);
                return Ok(());
            }
            // They matter only to a profiler and to power management.
            "tpu.trace_start" | "tpu.trace_stop" | "tpu.trace_value" | "tpu.request_p_state" => {
                return Ok(());
            }
            "tpu.delay" => {
                let nanoseconds = self.register(first::<1>(&op.operands)?.0[0])?;
                self.code.push(Instruction::Delay(nanoseconds));
                return Ok(());
            }
            "tpu.device_id" => {
                self.kernel.is_per_device = true;
                self.code.push(Instruction::DeviceId(first::<1>(&op.results)?.0[0] as Register));
                return Ok(());
            }
            "tpu.prng_set_seed_32" => Instruction::Seed(self.registers(&op.operands)?),
            "tpu.prng_random_bits" => {
                let ([result], _) = first(&op.results)?;
                Instruction::RandomBits { to: result as Register, ty: self.ty(result)? }
            }
            "tpu.log" | "tpu.log_buffer" => {
                Instruction::Print { pieces: pieces(op)?, values: self.registers(&op.operands)? }
            }
            "cf.assert" => Instruction::Assert {
                condition: self.register(first::<1>(&op.operands)?.0[0])?,
                message: op.require("msg")?.text()?.to_owned(),
            },
            _ if self.memory_op(op)? || self.scalar_op(op)? => return Ok(()),
            _ => return self.vector_op(op),
        };
        self.kernel.has_effects = true;
        self.ordered(effect)
    }

    fn counted_loop(&mut self, op: &Operation) -> Result<()> {
        let (([start, bound, step], initial), block) = (first(&op.operands)?, region(op, 0)?);
        let arguments = block.arguments.iter().map(|it| it.0 as Register).collect_vec();
        self.assign(&arguments, &[&[start], initial].concat())?;
        let (index, carried) = (arguments[0], &arguments[1..]);
        let [bound, step, goes_on] =
            [self.register(bound)?, self.register(step)?, self.temporary()];
        let scalar = |to, op, other| Instruction::Scalar {
            to,
            op,
            operands: [index, other, other],
            bits: [64; 2],
        };
        let is_less = ScalarOp::Compare { holds: [true, false, false], is_unsigned: false };
        let mut body = vec![scalar(goes_on, is_less, bound), Instruction::ExitUnless(goes_on)];
        body.extend(self.block(block, carried)?);
        body.push(scalar(index, ScalarOp::AddI, step));
        self.aliases.extend(op.results.iter().copied().zip(carried.iter().copied()));
        self.ordered(Instruction::Loop { body, counter: Some([index, bound, step]) })
    }

    fn conditional_loop(&mut self, op: &Operation) -> Result<()> {
        let [before, after] = [region(op, 0)?, region(op, 1)?];
        let [entering, passed] = [before, after]
            .map(|block| block.arguments.iter().map(|it| it.0 as Register).collect_vec());
        self.assign(&entering, &op.operands)?;
        let goes_on = self.temporary();
        let mut body = self.block(before, &[&[goes_on], &passed[..]].concat())?;
        body.push(Instruction::ExitUnless(goes_on));
        body.extend(self.block(after, &entering)?);
        self.aliases.extend(op.results.iter().copied().zip(passed));
        self.ordered(Instruction::Loop { body, counter: None })
    }

    /// Returns whether the op is arithmetic on single integers.
    fn scalar_op(&mut self, op: &Operation) -> Result<bool> {
        let kind = match name(op) {
            "cmpi" => {
                use tpusim_ir::Comparison::*;
                let (it, is_unsigned) = vector::integer_comparison(op)?;
                let holds = [[Lt, Le, Ne], [Le, Eq, Ge], [Gt, Ge, Ne]].map(|all| all.contains(&it));
                Some(ScalarOp::Compare { holds, is_unsigned })
            }
            other => other.parse().ok(),
        };
        let (Some(kind), [result], [operand, ..]) = (kind, &op.results[..], &op.operands[..])
        else {
            return Ok(false);
        };
        let types = [self.ty(*operand)?, self.ty(*result)?];
        // True is held as 1, so its sign and its truncation need the general ops.
        let has_pred = types.iter().any(|ty| ty.dtype == tpusim_ir::DType::Pred);
        if !types.iter().all(mosaic::is_integer) || (has_pred && kind == ScalarOp::Resize) {
            return Ok(false);
        }
        let is_arithmetic = op.operands.len() == 2 && !has_pred;
        if is_arithmetic && (2..32).contains(&types[0].dtype.bits()) {
            let why = format!("Not implemented: Only i32 arith.{} is supported", name(op));
            return Err(ImportError::Refused(why));
        }
        let registers = self.registers(&op.operands)?;
        self.code.push(Instruction::Scalar {
            to: *result as Register,
            op: kind,
            operands: [0, 1, 2].map(|index| registers[index % registers.len()]),
            bits: types.map(|ty| ty.dtype.bits().clamp(1, 64) as u32),
        });
        Ok(true)
    }
}

/// The text round a print's values. A formatted one marks each as `$`, a letter and its number.
fn pieces(op: &Operation) -> Result<Vec<String>> {
    let tag = op.require("tag")?.text()?;
    if op.get("formatted").map_or(Ok(false), Attr::boolean)? {
        let after_mark = |piece: &str| {
            let piece = piece.trim_start_matches(|letter: char| letter.is_ascii_lowercase());
            piece.trim_start_matches(|digit: char| digit.is_ascii_digit()).to_owned()
        };
        let mut pieces = tag.split('$');
        return Ok(pieces
            .next()
            .map(str::to_owned)
            .into_iter()
            .chain(pieces.map(after_mark))
            .collect());
    }
    let spaces = std::iter::repeat_n(" ".to_owned(), op.operands.len().saturating_sub(1));
    Ok([format!("{} ", tag.trim_end())].into_iter().chain(spaces).collect())
}
