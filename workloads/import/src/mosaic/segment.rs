//! Gathers a kernel's vector ops into computations that are as long as they can be.
//!
//! Ops and stores are put off until something needs their effect, so that the evaluator can fuse.

use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::mosaic::{self, Instruction, Register};
use tpusim_ir::{Builder, Literal, OpKind, Value};

use super::{Reader, first};
use crate::error::{Result, unsupported};
use crate::mlir::{Attr, Operation, ValueId};

/// What has been put off.
pub(super) struct Segment {
    pub builder: Builder,
    values: FxHashMap<ValueId, Value>,
    inputs: Vec<Register>,
    defined: Vec<ValueId>,
    /// Each with the root of the view that it writes.
    pub stores: Vec<(Option<usize>, Instruction)>,
}

impl Default for Segment {
    fn default() -> Self {
        let (values, inputs, defined, stores) = Default::default();
        Self { builder: Builder::new("a kernel's body"), values, inputs, defined, stores }
    }
}

impl Reader<'_> {
    /// An integer gets a register. Any constant is also written anew in each computation.
    pub(super) fn constant(&mut self, op: &Operation) -> Result<()> {
        let ([result], _) = first(&op.results)?;
        let (ty, value) = (self.ty(result)?, op.require("value")?);
        let literal = match value {
            Attr::Tensor(_, literal) => Some(literal.clone()),
            Attr::Float(value) => Literal::splat(ty.dtype, *value),
            _ => {
                let (integer, bits) = (value.integer()?, ty.dtype.bits().clamp(1, 64) as u32);
                self.kernel
                    .constants
                    .push((result as Register, mosaic::sign_extended(integer, bits)));
                let bytes = (integer as u64 & u64::MAX >> (64 - bits)).to_le_bytes();
                bytes.get(..ty.dtype.host_bytes()).map(|bytes| Literal::Splat(bytes.into()))
            }
        };
        let Some(literal) = literal else { return unsupported(format!("a constant {ty}")) };
        self.literals.insert(result, literal);
        Ok(())
    }

    /// A value as an operand in the open computation.
    pub(super) fn value(&mut self, id: ValueId) -> Result<Value> {
        self.uses[id as usize] = self.uses[id as usize].saturating_sub(1);
        if let Some(&value) = self.segment.values.get(&id) {
            return Ok(value);
        }
        let ty = self.ty(id)?;
        let value = match self.literals.get(&id) {
            Some(literal) => self.segment.builder.typed(OpKind::Constant(literal.clone()), &[], ty),
            None => self.input(self.place(id), ty),
        };
        self.segment.values.insert(id, value);
        Ok(value)
    }

    pub(super) fn input(&mut self, register: Register, ty: tpusim_ir::TensorType) -> Value {
        self.segment.inputs.push(register);
        self.segment.builder.parameter(ty)
    }

    pub(super) fn define(&mut self, id: ValueId, value: Value) {
        self.segment.values.insert(id, value);
        self.segment.defined.push(id);
    }

    /// The register that will hold a value once the open computation has run.
    pub(super) fn later(&mut self, id: ValueId) -> Result<Register> {
        if self.literals.contains_key(&id) && !mosaic::is_integer(&self.ty(id)?) {
            let value = self.value(id)?;
            return Ok(self.output(value));
        }
        Ok(self.place(id))
    }

    /// A new register for a value of the open computation.
    pub(super) fn output(&mut self, value: Value) -> Register {
        let register = self.temporary();
        self.uses.resize(register + 1, 1);
        self.define(register as ValueId, value);
        register
    }

    /// The register that holds a value now.
    pub(super) fn register(&mut self, id: ValueId) -> Result<Register> {
        let register = self.later(id)?;
        if self.segment.defined.contains(&(register as ValueId)) {
            self.flush()?;
        }
        Ok(register)
    }

    pub(super) fn registers(&mut self, ids: &[ValueId]) -> Result<Vec<Register>> {
        ids.iter().map(|&id| self.register(id)).collect()
    }

    /// Appends an instruction after all that was put off.
    pub(super) fn ordered(&mut self, instruction: Instruction) -> Result<()> {
        self.flush()?;
        self.code.push(instruction);
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let Segment { builder, values, inputs, mut defined, stores } =
            std::mem::take(&mut self.segment);
        defined.retain(|&id| self.uses[id as usize] > 0);
        if !defined.is_empty() {
            let results = defined.iter().map(|id| values[id]).collect_vec();
            let computation = self.computation(builder, &results)?;
            let outputs = defined.into_iter().map(|id| id as Register).collect();
            self.code.push(Instruction::Compute { computation, inputs, outputs });
        }
        self.code.extend(stores.into_iter().map(|store| store.1));
        Ok(())
    }

    pub(super) fn computation(&mut self, builder: Builder, results: &[Value]) -> Result<usize> {
        let module = builder.finish(results);
        module.verify()?;
        self.kernel.computations.push(Arc::new(module));
        Ok(self.kernel.computations.len() - 1)
    }
}
