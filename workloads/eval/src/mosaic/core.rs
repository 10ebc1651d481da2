//! One core of a kernel's launch: its registers, and where it is in the body.

mod halts;

use std::io::Write;
use std::ops::Range;

use itertools::Itertools;
use rand::rngs::Xoshiro128PlusPlus;
use rand::{Rng, SeedableRng};
use tpusim_ir::mosaic::{
    Access, Instruction, Mosaic, Peer, Register, Space, Window, is_integer, sign_extended,
};
use tpusim_ir::{DType, TensorType};

use super::inheritance::Inheritance;
use super::memory::{Cell, View};
use super::windows::BlockIndex;
use super::{Device, Launch};
use crate::error::{Error, Result};
use crate::fused::{Element, apply};
use crate::run::check_interrupt;
use crate::tensor::Tensor;

pub(super) struct Core<'a> {
    launch: &'a Launch<'a>,
    pub kernel: &'a Mosaic,
    pub device: &'a Device,
    pub memories: &'a [Cell],
    /// Among its device's cores.
    index: usize,
    /// Those of the grid that it has yet to begin.
    steps: Range<usize>,
    registers: Vec<Held>,
    frames: Vec<Frame<'a>>,
    /// The block that each window holds.
    pub blocks: Vec<Option<BlockIndex>>,
    random: Xoshiro128PlusPlus,
    inheritance: Inheritance,
}

#[derive(Clone)]
enum Held {
    Integer(i64),
    Array(Tensor),
    View(View),
    /// Loaded from inherited scratch, or computed from that. Pallas loads before every store and
    /// drops the value, so it is an error only to store it or to steer by it.
    Inherited,
}

struct Frame<'a> {
    code: &'a [Instruction],
    next: usize,
    repeats: bool,
}

#[derive(PartialEq, Eq)]
pub(super) enum Pause {
    /// It has done something that another core may be waiting for.
    Yielded,
    Blocked,
    Ended,
}

impl<'a> Core<'a> {
    pub(super) fn new(
        launch: &'a Launch,
        device: &'a Device,
        index: usize,
        steps: Range<usize>,
    ) -> Self {
        let kernel = &*launch.prepared.kernel;
        let mut registers = vec![Held::Integer(0); kernel.register_count];
        let bounds =
            kernel.grid.iter().zip(&device.grid).map(|(axis, &it)| (axis.bound, it as i64));
        for (register, value) in kernel.constants.iter().copied().chain(bounds) {
            registers[register] = Held::Integer(value);
        }
        for (index, memory) in kernel.memories.iter().enumerate() {
            registers[memory.register] =
                Held::View(View::whole(index, &memory.ty, kernel.checks_bounds));
        }
        let (memories, blocks) = (&device.memories[index], vec![None; kernel.memories.len()]);
        let (frames, random) = (Vec::new(), Xoshiro128PlusPlus::seed_from_u64(0));
        let inheritance = Inheritance::new(kernel, !kernel.has_effects && steps.start > 0);
        Self {
            launch,
            kernel,
            device,
            memories,
            index,
            steps,
            registers,
            frames,
            blocks,
            random,
            inheritance,
        }
    }

    /// Runs a core that waits for nothing to its end.
    pub(super) fn finish(mut self) -> Result<()> {
        while self.resume()? != Pause::Ended {}
        Ok(())
    }

    /// It also yields before each step, so that every core has its blocks before any can be sent to.
    pub(super) fn resume(&mut self) -> Result<Pause> {
        match self.run_frames()? {
            Pause::Ended => check_interrupt(self.launch.interrupt)?,
            pause => return Ok(pause),
        }
        let Some(step) = self.steps.next() else {
            (0..self.blocks.len()).try_for_each(|memory| self.put_back(memory))?;
            return Ok(Pause::Ended);
        };
        self.go_to(step);
        self.move_windows()?;
        self.enter(&self.kernel.body, false);
        Ok(Pause::Yielded)
    }

    pub(super) fn go_to(&mut self, mut step: usize) {
        for (axis, &extent) in self.kernel.grid.iter().zip(&self.device.grid).rev() {
            self.registers[axis.index] = Held::Integer((step % extent) as i64);
            step /= extent;
        }
    }

    pub(super) fn block_index(&mut self, window: &'a Window) -> Result<BlockIndex> {
        self.enter(&window.index_map, false);
        self.run_frames()?;
        window.indices.iter().map(|&register| self.integer(register)).collect()
    }

    fn enter(&mut self, code: &'a [Instruction], repeats: bool) {
        self.frames.push(Frame { code, next: 0, repeats });
    }

    fn run_frames(&mut self) -> Result<Pause> {
        let mut has_moved = false;
        while let Some(frame) = self.frames.last_mut() {
            let Some(instruction) = frame.code.get(frame.next) else {
                frame.next = 0;
                if !frame.repeats {
                    self.frames.pop();
                } else if self.kernel.is_per_device || self.device.memories.len() > 1 {
                    // It may be polling a semaphore.
                    return check_interrupt(self.launch.interrupt).map(|()| Pause::Yielded);
                }
                check_interrupt(self.launch.interrupt)?;
                continue;
            };
            if let Some((semaphore, amount)) = self.awaited(instruction)?
                && self.count(&semaphore)? < amount
            {
                return Ok(if has_moved { Pause::Yielded } else { Pause::Blocked });
            }
            self.frames.last_mut().into_iter().for_each(|frame| frame.next += 1);
            self.execute(instruction)?;
            has_moved = true;
            if let Instruction::Copy { peer, .. } | Instruction::Signal { peer, .. } = instruction
                && peer.device.or(peer.core).is_some()
            {
                return Ok(Pause::Yielded);
            }
        }
        Ok(Pause::Ended)
    }

    fn execute(&mut self, instruction: &'a Instruction) -> Result<()> {
        let (to, value) = match instruction {
            &Instruction::Scalar { to, op, operands: [a, b, c], bits } => {
                let operands = [self.integer(a)?, self.integer(b)?, self.integer(c)?];
                (to, Held::Integer(op.apply(operands, bits)))
            }
            Instruction::Slice { to, from, starts, sizes } => {
                let mut view = self.view(*from)?.clone();
                for (dim, (&start, &size)) in starts.iter().zip(sizes).enumerate() {
                    view.slice(dim, self.integer(start)?, self.integer(size)?, 1);
                }
                (*to, Held::View(view))
            }
            Instruction::Squeeze { to, from, kept } => {
                let mut view = self.view(*from)?.clone();
                view.squeeze(kept);
                (*to, Held::View(view))
            }
            Instruction::Reinterpret { to, from, ty, packing } => {
                (*to, Held::View(self.view(*from)?.clone().reinterpret(ty, *packing)))
            }
            Instruction::Load { to, ty, at } => {
                let view = self.accessed(at, ty)?;
                if self.inheritance.reaches(&view) {
                    self.registers[*to] = Held::Inherited;
                    return Ok(());
                }
                // A TPU does not check reads of SMEM, and kernels look past the end of their tables.
                let value = match view.is_outside() && self.space(&view) == Space::Smem {
                    true => super::memory::uninitialized(ty)?,
                    false => self.read(&view, "a load")?.reshape(&ty.dims)?,
                };
                (*to, held(value))
            }
            Instruction::DeviceId(to) => (*to, Held::Integer(self.device.number as i64)),
            Instruction::RandomBits { to, ty } => {
                let mut bits = Tensor::new(ty.dtype, &ty.dims)?;
                self.random.fill_bytes(bits.elements_mut());
                (*to, held(bits))
            }
            _ => return self.act(instruction),
        };
        self.registers[to] = value;
        Ok(())
    }

    /// The instructions that have no result of their own.
    fn act(&mut self, instruction: &'a Instruction) -> Result<()> {
        match instruction {
            Instruction::Compute { computation, inputs, outputs } => {
                self.compute(*computation, inputs, outputs)?;
            }
            Instruction::Move(pairs) => {
                let values = pairs.iter().map(|pair| self.registers[pair.1].clone()).collect_vec();
                pairs.iter().zip(values).for_each(|(pair, value)| self.registers[pair.0] = value);
            }
            Instruction::If { condition, arms } => {
                self.enter(&arms[usize::from(self.integer(*condition)? == 0)], false);
            }
            Instruction::Loop { body, .. } => self.enter(body, true),
            Instruction::ExitUnless(condition) if self.integer(*condition)? == 0 => {
                _ = self.frames.pop()
            }
            Instruction::Store { value, ty, at } => {
                let (view, value) = (self.accessed(at, ty)?, self.array(*value, ty)?);
                self.check(&view, "a store")?;
                self.inheritance.overwrite(&view);
                self.launch.write(self.memories, &view, value.reshape(&view.layout.dims)?)?;
            }
            &Instruction::Copy { source, target, sent, arrived, peer } => {
                let (data, target) = (self.read(self.view(source)?, "a DMA")?, self.view(target)?);
                self.check(target, "a DMA")?;
                let (there, bytes) = (self.memories_of(peer)?, size(target));
                self.launch.write(there, target, data)?;
                self.signal(there, self.view(arrived)?, bytes)?;
                sent.map(|sent| self.signal(self.memories, self.view(sent)?, bytes)).transpose()?;
            }
            &Instruction::Signal { semaphore, amount, peer } => {
                self.signal(self.memories_of(peer)?, self.view(semaphore)?, self.integer(amount)?)?;
            }
            Instruction::Seed(seeds) => {
                let mut mixed = 0;
                for &seed in seeds {
                    let seed = mixed ^ self.integer(seed)? as u64;
                    mixed = Xoshiro128PlusPlus::seed_from_u64(seed).next_u64();
                }
                self.random = Xoshiro128PlusPlus::seed_from_u64(mixed);
            }
            Instruction::Print { pieces, values } => {
                let values: Vec<_> = values.iter().map(|&it| self.text(it)).try_collect()?;
                // Nothing is lost if nobody reads it.
                _ = writeln!(std::io::stderr(), "{}", pieces.iter().interleave(&values).join(""));
            }
            Instruction::Assert { condition, message } if self.integer(*condition)? == 0 => {
                return Err(self.halted(format!("Assertion failed: {message}")));
            }
            _ => {
                if let Some((semaphore, amount)) = self.awaited(instruction)? {
                    self.signal(self.memories, &semaphore, -amount)?;
                }
            }
        }
        Ok(())
    }

    fn compute(
        &mut self,
        computation: usize,
        inputs: &[Register],
        outputs: &[Register],
    ) -> Result<()> {
        let types = self.kernel.computations[computation].parameter_types();
        let input = |(&register, ty): (&Register, _)| match self.registers[register] {
            Held::Inherited => Ok(None),
            _ => self.array(register, ty).map(Some),
        };
        let inputs = inputs.iter().zip(types).map(input).try_collect()?;
        let Launch { prepared, interrupt, .. } = self.launch;
        let results = prepared.computations[computation].apply(inputs, interrupt)?;
        for (&to, value) in outputs.iter().zip(results) {
            self.registers[to] = value.map_or(Held::Inherited, held);
        }
        Ok(())
    }

    /// The semaphore that an instruction waits on, and for how much.
    fn awaited(&self, instruction: &Instruction) -> Result<Option<(View, i64)>> {
        let (semaphore, amount) = match *instruction {
            Instruction::Wait { semaphore, amount } => (semaphore, self.integer(amount)?),
            Instruction::WaitForCopy { semaphore, target } => (semaphore, size(self.view(target)?)),
            _ => return Ok(None),
        };
        Ok(Some((self.view(semaphore)?.clone(), amount)))
    }

    fn count(&self, semaphore: &View) -> Result<i64> {
        Ok(self.read(semaphore, "a semaphore")?.integers().first().copied().unwrap_or(0))
    }

    fn signal(&self, memories: &[Cell], semaphore: &View, amount: i64) -> Result<()> {
        self.check(semaphore, "a semaphore")?;
        let mut count = self.launch.read(memories, semaphore)?;
        count.elements_mut::<i32>().iter_mut().for_each(|it| *it = it.wrapping_add(amount as i32));
        self.launch.write(memories, semaphore, count)
    }

    fn memories_of(&self, peer: Peer) -> Result<&'a [Cell]> {
        let or = |register: Option<Register>, own: usize| {
            register.map_or(Ok(own), |it| self.integer(it).map(|it| it as usize))
        };
        let (device, core) = (or(peer.device, self.device.number)?, or(peer.core, self.index)?);
        let memories = self.launch.device(device).and_then(|device| device.memories.get(core));
        memories.map(Vec::as_slice).ok_or_else(|| {
            self.halted(format!("core {core} of device {} does not run this kernel", device as i64))
        })
    }

    fn accessed(&self, at: &Access, ty: &TensorType) -> Result<View> {
        let mut view = self.view(at.view)?.clone();
        let skipped = at.starts.len().saturating_sub(ty.rank());
        for (dim, &start) in at.starts.iter().enumerate() {
            let count = dim.checked_sub(skipped).map_or(1, |dim| ty.dims[dim]);
            let step = at.strides.get(dim).copied().unwrap_or(1);
            view.slice(dim, self.integer(start)?, count as i64, step);
        }
        Ok(view)
    }

    fn read(&self, view: &View, access: &str) -> Result<Tensor> {
        self.check(view, access)?;
        self.launch.read(self.memories, view)
    }

    fn space(&self, view: &View) -> Space {
        self.kernel.memories[view.memory].space
    }

    fn integer(&self, register: Register) -> Result<i64> {
        match self.registers[register] {
            Held::Integer(value) => Ok(value),
            _ => Err(Error::invalid("a kernel takes an array for an integer")),
        }
    }

    fn array(&self, register: Register, ty: &TensorType) -> Result<Tensor> {
        match &self.registers[register] {
            Held::Array(array) if array.dtype == ty.dtype && array.dims() == &ty.dims[..] => {
                Ok(array.clone())
            }
            Held::Integer(value) if is_integer(ty) => {
                let bits = *value as u64 & u64::MAX >> (64 - ty.dtype.bits().clamp(1, 64));
                Tensor::splat(ty.dtype, &[], bits.into())
            }
            _ => Err(Error::invalid(format!("a kernel takes something else for a {ty}"))),
        }
    }

    fn view(&self, register: Register) -> Result<&View> {
        match &self.registers[register] {
            Held::View(view) => Ok(view),
            _ => Err(Error::invalid("a kernel takes a number for a memory")),
        }
    }

    fn text(&self, register: Register) -> Result<String> {
        let array = match &self.registers[register] {
            Held::Integer(value) => return Ok(value.to_string()),
            Held::Array(array) => array.clone(),
            _ => self.read(self.view(register)?, "a print")?,
        };
        let numbers = apply(Element::Convert, &[&array], DType::F64)?.into_row_major()?;
        let numbers = ndarray::ArrayView::from_shape(array.dims(), numbers.elements::<f64>());
        let numbers = numbers.expect("a row-major array fills its shape");
        Ok(match array.dtype.is_float() {
            true => format!("{:#}", numbers.mapv(|it| it as f32)),
            false => format!("{numbers:#}"),
        })
    }
}

fn held(value: Tensor) -> Held {
    if !value.dims().is_empty() || value.dtype.is_float() {
        return Held::Array(value);
    }
    let bits = value.bits_at(value.layout.offset) as i64;
    Held::Integer(sign_extended(bits, value.dtype.bits().clamp(1, 64) as u32))
}

/// What a copy of the view counts on a semaphore: its bytes, up to what a semaphore holds.
fn size(view: &View) -> i64 {
    (view.layout.element_count() * view.dtype.bits()).div_ceil(8).min(i32::MAX as usize) as i64
}
