//! A kernel's memories: views, loads and stores, copies and semaphores.

use itertools::Itertools;
use tpusim_ir::mosaic::{Access, Instruction, Memory, Origin, Peer, Register, Space};
use tpusim_ir::{BinaryOp, Builder, DType, Dims, OpKind, TensorType};

use super::{Reader, first, groups, inside, name, sizes, vector};
use crate::error::{Result, malformed, unsupported};
use crate::mlir::{Attr, MemoryType, Operation, Type, ValueId, tensor_type};

impl<'a> Reader<'a> {
    /// Adds a memory; by default, scratch.
    pub(super) fn declare(&mut self, value: ValueId, origin: Option<Origin>) -> Result<()> {
        let space = match inside(&self.memory_type(value)?.space).unwrap_or("vmem") {
            "vmem" | "cmem" => Space::Vmem,
            "smem" => Space::Smem,
            "semaphore_mem" => Space::Semaphore,
            "any" | "hbm" | "host" => Space::Hbm,
            other => return unsupported(format!("the memory space {other}")),
        };
        let (register, index) = (value as Register, self.kernel.memories.len());
        let origin = origin.unwrap_or_else(|| {
            self.roots.insert(register, index);
            Origin::Scratch { below: self.stack.replace(index) }
        });
        let ty = self.view_type(value)?;
        self.kernel.memories.push(Memory { register, ty, space, origin, window: None });
        Ok(())
    }

    /// Returns whether the op is one of those on memory.
    pub(super) fn memory_op(&mut self, op: &Operation) -> Result<bool> {
        let result = || first(&op.results).map(|([result], _)| result);
        match name(op) {
            "memref.alloca" | "tpu.sem_alloc" => self.declare(result()?, None)?,
            "tpu.sem_barrier" => {
                match self.kernel.memories.iter().find(|it| it.origin == Origin::Barrier) {
                    Some(barrier) => _ = self.aliases.insert(result()?, barrier.register),
                    None => self.declare(result()?, Some(Origin::Barrier))?,
                }
            }
            "tpu.memref_slice" | "tpu.memref_squeeze" | "tpu.memref_reshape"
            | "tpu.memref_bitcast" => self.view(op, result()?)?,
            "memref.load" | "vector.load" | "tpu.vector_load" | "tpu.strided_load"
            | "tpu.sem_read" => {
                let at = self.access(op, &op.operands)?;
                self.load(result()? as Register, self.ty(result()?)?, at)?;
            }
            "memref.store" | "vector.store" | "tpu.vector_store" | "tpu.strided_store" => {
                self.store(op)?;
            }
            _ => {
                let Some(instruction) = self.synchronization(op)? else { return Ok(false) };
                self.kernel.has_effects = true;
                self.ordered(instruction)?;
            }
        }
        Ok(true)
    }

    fn view(&mut self, op: &Operation, result: ValueId) -> Result<()> {
        let ([operand], rest) = first(&op.operands)?;
        let (to, from) = (result as Register, self.place(operand));
        let [before, after] = [self.memory_type(operand)?, self.memory_type(result)?];
        let instruction = match name(op) {
            "tpu.memref_slice" => {
                let mut starts = self.registers(rest)?;
                let mut dynamic =
                    starts.split_off(before.extents.len().min(rest.len())).into_iter();
                let size = |&extent: &i64| match extent {
                    0.. => Some(self.integer(extent)),
                    _ => dynamic.next(),
                };
                match after.extents.iter().map(size).collect::<Option<Vec<_>>>() {
                    Some(sizes) => Instruction::Slice { to, from, starts, sizes },
                    None => return malformed("a slice of a memory lacks a size"),
                }
            }
            "tpu.memref_squeeze" => {
                // Matching from the end keeps the dimensions that are tiled.
                let mut wanted = after.extents.iter().rev().peekable();
                let is_kept = |&dim: &usize| wanted.next_if_eq(&&before.extents[dim]).is_some();
                let mut kept: Dims = (0..before.extents.len()).rev().filter(is_kept).collect();
                kept.reverse();
                Instruction::Squeeze { to, from, kept }
            }
            _ => {
                let (ty, source) = (self.view_type(result)?, self.view_type(operand)?);
                let mut repack = |from: &TensorType, to: &TensorType| {
                    let mut builder = Builder::new("a view's bitcast");
                    let parameter = builder.parameter(from.clone());
                    let packed = vector::repack(&mut builder, parameter, to)?;
                    self.computation(builder, &[packed])
                };
                let packing = match ty.dtype.bits() == source.dtype.bits() {
                    true => None,
                    false => Some([repack(&source, &ty)?, repack(&ty, &source)?]),
                };
                Instruction::Reinterpret { to, from, ty, packing }
            }
        };
        self.code.push(instruction);
        self.roots.extend(self.roots.get(&from).map(|&root| (to, root)));
        Ok(())
    }

    /// `operands` are a view and its indices.
    fn access(&mut self, op: &Operation, operands: &[ValueId]) -> Result<Access> {
        let ([view], indices) = first(operands)?;
        let Some(indices) = indices.get(..self.memory_type(view)?.extents.len()) else {
            return malformed("a load or a store has too few indices");
        };
        let strides = op.get("strides").map_or(Ok(Dims::new()), |_| sizes(op, "strides"))?;
        Ok(Access { view: self.place(view), starts: self.registers(indices)?, strides })
    }

    fn load(&mut self, to: Register, ty: TensorType, at: Access) -> Result<()> {
        let root = self.roots.get(&at.view).copied();
        let may_overlap = |other: Option<usize>| root.zip(other).is_none_or(|(a, b)| a == b);
        if self.segment.stores.iter().any(|store| may_overlap(store.0)) {
            self.flush()?;
        }
        self.code.push(Instruction::Load { to, ty, at });
        Ok(())
    }

    fn store(&mut self, op: &Operation) -> Result<()> {
        let ([stored], rest) = first(&op.operands)?;
        let (ty, at) = (self.ty(stored)?, self.access(op, rest)?);
        let (mask, adds) = (rest.get(1 + at.starts.len()), op.get("add"));
        let adds = adds.map_or(Ok(false), Attr::boolean)?;
        let value = if mask.is_some() || adds {
            let before = self.temporary();
            self.load(before, ty.clone(), at.clone())?;
            let (before, mut value) = (self.input(before, ty.clone()), self.value(stored)?);
            if adds {
                let add = OpKind::Binary(BinaryOp::Add);
                value = self.segment.builder.typed(add, &[before, value], ty.clone());
            }
            if let Some(&mask) = mask {
                let operands = [self.value(mask)?, value, before];
                value = self.segment.builder.typed(OpKind::Select, &operands, ty.clone());
            }
            self.output(value)
        } else {
            self.later(stored)?
        };
        let root = self.roots.get(&at.view).copied();
        self.segment.stores.push((root, Instruction::Store { value, ty, at }));
        Ok(())
    }

    fn synchronization(&mut self, op: &Operation) -> Result<Option<Instruction>> {
        let place = |this: &Self, group: &[ValueId]| first(group).map(|([it], _)| this.place(it));
        Ok(Some(match name(op) {
            "tpu.enqueue_dma" => {
                let [source, sent, target, arrived, device, core] = groups(op)?;
                Instruction::Copy {
                    source: place(self, source)?,
                    target: place(self, target)?,
                    sent: place(self, sent).ok(),
                    arrived: place(self, arrived)?,
                    peer: self.peer(device, core)?,
                }
            }
            "tpu.wait_dma2" => {
                let ([semaphore, _, target], _) = first(&op.operands)?;
                let [semaphore, target] = [semaphore, target].map(|it| self.place(it));
                Instruction::WaitForCopy { semaphore, target }
            }
            "tpu.wait_dma" => {
                let [source, sent, target, arrived] = groups(op)?;
                let [semaphore, target] = match op.require("wait_target")?.boolean()? {
                    true => [arrived, target],
                    false => [sent, source],
                };
                let [semaphore, target] = [place(self, semaphore)?, place(self, target)?];
                Instruction::WaitForCopy { semaphore, target }
            }
            "tpu.sem_signal" => {
                let [semaphore, amount, device, core] = groups(op)?;
                let amount = self.register(first::<1>(amount)?.0[0])?;
                let peer = self.peer(device, core)?;
                Instruction::Signal { semaphore: place(self, semaphore)?, amount, peer }
            }
            "tpu.sem_wait" => {
                let ([semaphore, amount], _) = first(&op.operands)?;
                Instruction::Wait {
                    semaphore: self.place(semaphore),
                    amount: self.register(amount)?,
                }
            }
            _ => return Ok(None),
        }))
    }

    fn peer(&mut self, device: &[ValueId], core: &[ValueId]) -> Result<Peer> {
        self.kernel.is_per_device |= !device.is_empty();
        Ok(Peer { device: self.registers(device)?.pop(), core: self.registers(core)?.pop() })
    }

    fn memory_type(&self, value: ValueId) -> Result<&'a MemoryType> {
        match &self.document.value_types[value as usize] {
            Type::Memory(ty) => Ok(ty),
            _ => malformed("a number stands where a memory belongs"),
        }
    }

    fn view_type(&self, value: ValueId) -> Result<TensorType> {
        let MemoryType { extents, element, .. } = self.memory_type(value)?;
        let element = match element {
            Type::Other(name) if name.contains("semaphore") => &Type::Element(DType::S32),
            other => other,
        };
        match tensor_type(extents, element) {
            Type::Tensor(ty) => Ok(TensorType::clone(&ty)),
            _ => unsupported(format!("a memory of {} of {element:?}", extents.iter().join("x"))),
        }
    }
}
