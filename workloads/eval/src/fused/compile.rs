//! Turns a graph of elementwise ops into the block machine's instructions.

use smallvec::SmallVec;
use tpusim_ir::{BinaryOp, Comparison, DType, UnaryOp};

use super::kernels::{self, class};
use super::machine::{CHUNK, Instruction, Kernel, Shortcut};
use super::{Code, Element, Source};
use crate::error::{Error, Result};

/// A block of one value. It has a place of its own until [`Compiler::finish`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Register(u32);

#[derive(Clone, Copy)]
enum Definition {
    Source(usize),
    Constant(u128),
    /// Its ports are registers.
    Computed(Instruction),
}

#[derive(Default)]
pub(crate) struct Compiler {
    /// Each register's definition and element size.
    registers: Vec<(Definition, usize)>,
    sources: Vec<(Source, DType)>,
    has_only_bytes: bool,
}

impl Compiler {
    /// For ops that all [`Element::suits_bytes`], and no index or reduction.
    pub(crate) fn of_bytes() -> Self {
        Self { has_only_bytes: true, ..Self::default() }
    }

    /// An element of the next operand, or an index.
    pub(crate) fn source(&mut self, source: Source, dtype: DType) -> Register {
        let stored = self.define(Definition::Source(self.sources.len()), dtype.host_bytes());
        self.sources.push((source, dtype));
        if self.has_only_bytes { self.byte(stored, dtype) } else { self.widen(stored, dtype) }
    }

    /// A constant, given as it is stored.
    pub(crate) fn constant(&mut self, dtype: DType, bits: u128) -> Register {
        let size = if self.has_only_bytes { 1 } else { 4 };
        match dtype {
            DType::Bf16 => self.define(Definition::Constant(bits << 16), size),
            DType::Pred => self.define(Definition::Constant((bits != 0).into()), size),
            _ if self.has_only_bytes => self.define(Definition::Constant(bits), size),
            _ => {
                let stored = self.define(Definition::Constant(bits), dtype.host_bytes());
                self.widen(stored, dtype)
            }
        }
    }

    /// `from` is the type of the last operand.
    pub(crate) fn apply(
        &mut self,
        element: Element,
        operands: &[Register],
        from: DType,
        to: DType,
    ) -> Result<Register> {
        let x = operands[0];
        Ok(match element {
            _ if self.has_only_bytes => self.apply_to_bytes(element, operands, from, to),
            Element::Unary(op) => self.unary(op, from, x)?,
            Element::Binary(op) => self.binary(op, from, x, operands[1])?,
            Element::Compare { direction, total_order: true } if from.is_float() => {
                let (wide, signed) =
                    (class(from), if from == DType::F64 { DType::S64 } else { DType::S32 });
                let [a, b] = [x, operands[1]]
                    .map(|x| self.emit(kernels::total_order(wide), &[x], wide.host_bytes()));
                self.compare(direction, signed, a, b)
            }
            Element::Compare { direction, .. } => {
                self.compare(direction, class(from), x, operands[1])
            }
            Element::Select => {
                self.emit(kernels::select(class(to).host_bytes()), operands, class(to).host_bytes())
            }
            Element::Convert => self.convert(x, from, to)?,
            Element::Bitcast => x,
            Element::ReducePrecision(bits) => self.reduce_precision(x, from, bits),
            Element::Erf => {
                let erf = self.emit(kernels::erf(class(from)), operands, class(from).host_bytes());
                self.round(erf, to)
            }
            Element::AddIfNegative => self.emit(kernels::add_if_negative(), operands, 4),
            Element::ByPowerOfTwo(op, power) => {
                self.emit_with(kernels::by_power_of_two(op, class(from)), operands, 4, power.into())
            }
            Element::XorRotated(distance) => {
                self.emit_with(kernels::xor_rotated(), operands, 4, distance.into())
            }
        })
    }

    pub(super) fn unary(&mut self, op: UnaryOp, dtype: DType, x: Register) -> Result<Register> {
        use UnaryOp::*;
        let wide = class(dtype);
        let integer = wide.is_integer();
        let all_ones = if dtype.is_signed() { u128::MAX } else { (1 << dtype.bits().min(64)) - 1 };
        let with = |compiler: &mut Self, op, bits, x| {
            let constant = compiler.constant(wide, bits);
            compiler.binary(op, dtype, constant, x)
        };
        match op {
            Real if !dtype.is_complex() => return Ok(x),
            Imag if !dtype.is_complex() => return Ok(self.constant(wide, 0)),
            Abs if wide.is_unsigned() => return Ok(x),
            Not if integer => {
                return with(
                    self,
                    BinaryOp::Xor,
                    if dtype == DType::Pred { 1 } else { all_ones },
                    x,
                );
            }
            Negate if integer => return with(self, BinaryOp::Subtract, 0, x),
            Sign if integer => {
                let capped = with(self, BinaryOp::Minimum, 1, x)?;
                return if dtype.is_signed() {
                    with(self, BinaryOp::Maximum, all_ones, capped)
                } else {
                    Ok(capped)
                };
            }
            _ => {}
        }
        let to = match op {
            IsFinite => DType::U32,
            Abs | Real | Imag => wide.real(),
            _ => wide,
        };
        let Some(kernel) = kernels::unary(op, wide) else {
            return self.in_complex128(op.into(), dtype, &[x], |compiler, x| {
                compiler.unary(op, DType::C128, x[0])
            });
        };
        let x =
            if matches!(op, Popcnt | CountLeadingZeros) { self.extend(x, dtype, false) } else { x };
        let result = self.emit(kernel, &[x], to.host_bytes());
        match op {
            CountLeadingZeros if dtype != wide => {
                let spare = self.constant(wide, 32 - dtype.bits() as u128);
                self.binary(BinaryOp::Subtract, dtype, result, spare)
            }
            IsFinite => Ok(result),
            Abs | Negate | Sign | Floor | Ceil if !integer && dtype.bits() >= 16 => Ok(result),
            _ => Ok(self.round(result, dtype)),
        }
    }

    pub(super) fn binary(
        &mut self,
        op: BinaryOp,
        dtype: DType,
        a: Register,
        b: Register,
    ) -> Result<Register> {
        use BinaryOp::*;
        let (op, wide) = (if dtype == DType::Pred && op == Add { Or } else { op }, class(dtype));
        let Some(kernel) = kernels::binary(op, wide) else {
            return self.in_complex128(op.into(), dtype, &[a, b], |compiler, x| {
                compiler.binary(op, DType::C128, x[0], x[1])
            });
        };
        let a = match op {
            ShiftRightLogical => self.extend(a, dtype, false),
            ShiftRightArithmetic => self.extend(a, dtype, true),
            _ => a,
        };
        let result =
            self.emit(kernel, &[a, b], wide.host_bytes() * if op == Complex { 2 } else { 1 });
        let shortcut = match (wide, op) {
            (DType::F32, Add) => Some(Shortcut::Add),
            (DType::F32, Subtract) => Some(Shortcut::Subtract),
            (DType::F32, Multiply) => Some(Shortcut::Multiply),
            (DType::F32, Divide) => Some(Shortcut::Divide),
            (DType::S32 | DType::U32, Add) => Some(Shortcut::AddIntegers),
            _ => None,
        };
        self.note(result, shortcut);
        Ok(if matches!(op, And | Or | Xor | Maximum | Minimum | Complex) {
            result
        } else {
            self.round(result, dtype)
        })
    }

    pub(super) fn compare(
        &mut self,
        direction: Comparison,
        class: DType,
        a: Register,
        b: Register,
    ) -> Register {
        match direction {
            Comparison::Gt => self.compare(Comparison::Lt, class, b, a),
            Comparison::Ge => self.compare(Comparison::Le, class, b, a),
            _ => {
                let wide = if class.is_complex() { DType::C128 } else { class };
                let operands = [a, b].map(|x| self.change_class(x, class, wide));
                let result = self.emit(kernels::compare(direction, wide), &operands, 4);
                self.note(
                    result,
                    ((class, direction) == (DType::S32, Comparison::Lt))
                        .then_some(Shortcut::LessIntegers),
                )
            }
        }
    }

    /// Computes a single-precision complex op in double precision. Any other op without a loop of
    /// its own does not exist.
    fn in_complex128(
        &mut self,
        name: &str,
        dtype: DType,
        operands: &[Register],
        op: impl FnOnce(&mut Self, &[Register]) -> Result<Register>,
    ) -> Result<Register> {
        if dtype != DType::C64 {
            return Err(Error::invalid(format!("{name} is not defined for {dtype}")));
        }
        let wide: SmallVec<[_; 2]> =
            operands.iter().map(|&x| self.change_class(x, dtype, DType::C128)).collect();
        let result = op(self, &wide)?;
        Ok(self.change_class(result, DType::C128, dtype))
    }

    /// A narrow integer's bits, extended as if it were signed or unsigned.
    fn extend(&mut self, x: Register, dtype: DType, signed: bool) -> Register {
        use DType::*;
        let twin = [(S2, U2), (S4, U4), (S8, U8), (S16, U16)]
            .into_iter()
            .find(|pair| dtype == if signed { pair.1 } else { pair.0 });
        twin.map_or(x, |twin| self.round(x, if signed { twin.0 } else { twin.1 }))
    }

    pub(super) fn emit(&mut self, kernel: Kernel, operands: &[Register], size: usize) -> Register {
        self.emit_with(kernel, operands, size, 0)
    }

    pub(super) fn emit_with(
        &mut self,
        kernel: Kernel,
        operands: &[Register],
        size: usize,
        immediate: u64,
    ) -> Register {
        let operands = std::array::from_fn(|index| operands.get(index).unwrap_or(&operands[0]).0);
        self.define(
            Definition::Computed(Instruction {
                kernel,
                result: 0,
                operands,
                immediate,
                shortcut: None,
            }),
            size,
        )
    }

    pub(super) fn constant_bits(&self, register: Register) -> Option<u128> {
        match self.registers[register.0 as usize].0 {
            Definition::Constant(bits) => Some(bits),
            _ => None,
        }
    }

    /// Says which op computes `register`.
    pub(super) fn note(&mut self, register: Register, shortcut: Option<Shortcut>) -> Register {
        if let Definition::Computed(instruction) = &mut self.registers[register.0 as usize].0 {
            instruction.shortcut = shortcut;
        }
        register
    }

    fn define(&mut self, definition: Definition, size: usize) -> Register {
        self.registers.push((definition, size));
        Register(self.registers.len() as u32 - 1)
    }

    /// Places the registers that `stores` and `reduced` need. Ports are numbered sources first,
    /// then stores, constants and temporaries.
    pub(super) fn finish(
        mut self,
        stores: &[(Register, DType)],
        reduced: Option<Register>,
        scalar: bool,
    ) -> Code {
        let stored = self.distinct_results(stores);
        if !scalar {
            self.pair_up(stored.iter().copied().chain(reduced));
        }
        let last_use = self.last_uses(stored.iter().copied().chain(reduced));
        let mut ports = vec![u32::MAX; self.registers.len()];
        stored.iter().enumerate().for_each(|(index, register)| {
            ports[register.0 as usize] = (self.sources.len() + index) as u32
        });
        let mut code =
            Code { stores: stores.iter().map(|store| store.1).collect(), ..Code::default() };
        let first_constant = self.sources.len() + stores.len();
        for (index, &(definition, size)) in self.registers.iter().enumerate() {
            code.widest = code.widest.max(size);
            match definition {
                Definition::Source(source) => ports[index] = source as u32,
                Definition::Constant(bits) if last_use[index] > 0 => {
                    ports[index] = (first_constant + code.constants.len()) as u32;
                    code.constants.push(code.constant_chunks.len());
                    let word = (0..16).step_by(size).fold(0, |word, byte| {
                        word | (bits << (128 - 8 * size) >> (128 - 8 * size)) << (8 * byte)
                    });
                    code.constant_chunks.extend(std::iter::repeat_n(word, CHUNK * size / 16));
                }
                _ => {}
            }
        }
        let first_temporary = (first_constant + code.constants.len()) as u32;
        let mut free = SmallVec::<[u32; 8]>::new();
        for (index, &(definition, size)) in
            self.registers.iter().enumerate().filter(|(index, _)| last_use[*index] > 0)
        {
            let Definition::Computed(instruction @ Instruction { operands, .. }) = definition
            else {
                continue;
            };
            // A result may take the place of an operand only if their elements are equally wide.
            let release = |free: &mut SmallVec<_>, ports: &[u32], in_place: bool| {
                for operand in operands.map(|operand| operand as usize) {
                    let dies = last_use[operand] == index && ports[operand] >= first_temporary;
                    if dies
                        && (self.registers[operand].1 == size) == in_place
                        && !free.contains(&ports[operand])
                    {
                        free.push(ports[operand]);
                    }
                }
            };
            release(&mut free, &ports, true);
            if ports[index] == u32::MAX {
                ports[index] = free.pop().unwrap_or(first_temporary + code.temporaries as u32);
                code.temporaries =
                    code.temporaries.max((ports[index] - first_temporary) as usize + 1);
            }
            release(&mut free, &ports, false);
            code.instructions.push(Instruction {
                result: ports[index],
                operands: operands.map(|operand| ports[operand as usize]),
                ..instruction
            });
        }
        code.reduced = reduced.map(|register| ports[register.0 as usize] as usize);
        for (index, &(definition, _)) in self.registers.iter().enumerate() {
            if matches!(definition, Definition::Source(_)) {
                code.free_for
                    .push(stored.iter().map(|store| last_use[index] <= store.0 as usize).collect());
            }
        }
        code.sources = self.sources;
        code
    }

    /// A register for each store that an instruction writes and no other store shares.
    fn distinct_results(&mut self, stores: &[(Register, DType)]) -> Vec<Register> {
        let mut results = Vec::with_capacity(stores.len());
        for &(register, dtype) in stores {
            let stored = if self.has_only_bytes { register } else { self.narrow(register, dtype) };
            let own = matches!(self.registers[stored.0 as usize].0, Definition::Computed(_))
                && !results.contains(&stored);
            results.push(if own {
                stored
            } else {
                self.emit(kernels::copy(dtype.host_bytes()), &[stored], dtype.host_bytes())
            });
        }
        results
    }

    /// Merges arithmetic into its only user, which saves a store and a load for each element.
    fn pair_up(&mut self, results: impl Iterator<Item = Register>) {
        let computed = |registers: &[(Definition, usize)], index: usize| {
            if let Definition::Computed(instruction) = registers[index].0 {
                Some(instruction)
            } else {
                None
            }
        };
        let mut uses = vec![0u32; self.registers.len()];
        results.for_each(|register| uses[register.0 as usize] += 1);
        for [a, b, c] in
            (0..uses.len()).filter_map(|index| Some(computed(&self.registers, index)?.operands))
        {
            // A kernel with fewer than three operands repeats its first.
            [a, b]
                .into_iter()
                .chain((c != a).then_some(c))
                .for_each(|operand| uses[operand as usize] += 1);
        }
        for index in 0..uses.len() {
            let Some(outer) = computed(&self.registers, index) else { continue };
            let merged = |side: usize| {
                let inner = computed(&self.registers, outer.operands[side] as usize)
                    .filter(|_| uses[outer.operands[side] as usize] == 1)?;
                let kernel = kernels::pair(inner.shortcut?, outer.shortcut?, side == 1)?;
                Some(Instruction {
                    kernel,
                    operands: [inner.operands[0], inner.operands[1], outer.operands[1 - side]],
                    shortcut: None,
                    ..outer
                })
            };
            if let Some(merged) = merged(0).or_else(|| merged(1)) {
                self.registers[index].0 = Definition::Computed(merged);
            }
        }
    }

    /// The last register computed from each one: 0 if it is not needed, the maximum for a result.
    fn last_uses(&self, results: impl Iterator<Item = Register>) -> Vec<usize> {
        let mut last_use = vec![0; self.registers.len()];
        results.for_each(|register| last_use[register.0 as usize] = usize::MAX);
        for (index, (definition, _)) in self.registers.iter().enumerate().rev() {
            if let (Definition::Computed(Instruction { operands, .. }), 1..) =
                (definition, last_use[index])
            {
                operands.iter().for_each(|&operand| {
                    last_use[operand as usize] = last_use[operand as usize].max(index)
                });
            }
        }
        last_use
    }
}
