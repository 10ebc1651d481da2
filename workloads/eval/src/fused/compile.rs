//! Turns a graph of elementwise ops into the block machine's instructions.

mod allocate;

use smallvec::SmallVec;
use tpusim_ir::{BinaryOp, Comparison, DType, UnaryOp};

use super::kernels::{self, class};
use super::machine::{Instruction, Kernel, Shortcut};
use super::{Element, Source};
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
}
