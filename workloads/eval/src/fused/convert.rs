//! Emits conversions: between element types, and between a type's storage and its class.
#![allow(unsafe_code)]

use num_complex::{Complex32, Complex64};
use tpusim_ir::{BinaryOp, Comparison, DType};

use super::compile::{Compiler, Register};
use super::kernels::class;
use super::machine::{Kernel, Shortcut, kernel};
use super::narrow::{self, Format, round_to_bf16};
use crate::cpu::isa::Subnormals;
use crate::error::Result;

fn format(immediate: u64) -> Format {
    bytemuck::cast(immediate)
}

impl Compiler {
    pub(super) fn convert(&mut self, x: Register, from: DType, to: DType) -> Result<Register> {
        use DType::*;
        let (source, target) = (class(from), class(to));
        if from == to {
            return Ok(x);
        }
        if to == Pred {
            let zero = self.constant(source, 0);
            return Ok(self.compare(Comparison::Ne, source, x, zero));
        }
        match (from.is_complex(), to.is_complex()) {
            (true, false) => {
                let real = self.unary(tpusim_ir::UnaryOp::Real, from, x)?;
                return self.convert(real, from.real(), to);
            }
            (false, true) => {
                let (real, zero) = (self.convert(x, from, to.real())?, self.constant(to.real(), 0));
                return self.binary(BinaryOp::Complex, to.real(), real, zero);
            }
            _ => {}
        }
        if from.is_float() && to.is_integer() && to != target {
            let wide = self.convert(x, from, S32)?;
            let largest = (1i32 << (to.bits() - usize::from(to.is_signed()))) - 1;
            let smallest = if to.is_signed() { -largest - 1 } else { 0 };
            let [low, high] =
                [smallest, largest].map(|bound| self.constant(S32, (bound as u32).into()));
            let raised = self.binary(BinaryOp::Maximum, S32, wide, low)?;
            return self.binary(BinaryOp::Minimum, S32, raised, high);
        }
        let mut x = match (source, target) {
            (F64, F32) if to != F32 => {
                self.emit(kernel!(|x: f64| narrow::round_to_odd(x)), &[x], 4)
            }
            _ => self.change_class(x, source, target),
        };
        if to == Bf16 && Subnormals::are_flushed() {
            // Rounding works on bits, so it takes arithmetic to flush a subnormal.
            let one = self.constant(F32, 1f32.to_bits().into());
            x = self.binary(BinaryOp::Multiply, F32, x, one)?;
        }
        Ok(if from == Pred && to != F8E8M0Fnu { x } else { self.round(x, to) })
    }

    pub(super) fn change_class(&mut self, x: Register, from: DType, to: DType) -> Register {
        let Some(kernel) = cast(from, to) else { return x };
        let result = self.emit(kernel, &[x], to.host_bytes());
        self.note(
            result,
            ((from, to) == (DType::S32, DType::F32)).then_some(Shortcut::IntegerToFloat),
        )
    }

    /// The nearest value that `dtype` can hold, or for an integer its low bits.
    pub(super) fn round(&mut self, x: Register, dtype: DType) -> Register {
        let spare_bits =
            32u64.saturating_sub(if dtype == DType::Pred { 1 } else { dtype.bits() as u64 });
        match dtype {
            _ if dtype == class(dtype) => x,
            DType::Bf16 => self.emit(kernel!(|x: f32| round_to_bf16(x)), &[x], 4),
            DType::F16 => self.emit(kernel!(|x: f32| narrow::round_to_f16(x)), &[x], 4),
            _ if dtype.is_float() => {
                let stored = self.narrow(x, dtype);
                self.widen(stored, dtype)
            }
            _ if dtype.is_signed() => self.emit_with(
                kernel!(spare; |x: i32| x << spare as u32 >> spare as u32),
                &[x],
                4,
                spare_bits,
            ),
            _ => self.emit_with(
                kernel!(spare; |x: u32| x & (u32::MAX >> spare as u32)),
                &[x],
                4,
                spare_bits,
            ),
        }
    }

    /// From storage to the type's class.
    pub(super) fn widen(&mut self, x: Register, dtype: DType) -> Register {
        let kernel = match dtype {
            _ if dtype == class(dtype) => return x,
            DType::Bf16 => kernel!(|x: u16| u32::from(x) << 16),
            DType::F16 => kernel!(bits; |x: u16| format(bits).decode(x.into())),
            DType::F8E8M0Fnu => kernel!(scalar |x: u8| narrow::decode_exponent(x)),
            _ if dtype.is_float() => kernel!(bits; |x: u8| format(bits).decode(x.into())),
            DType::Pred => kernel!(|x: u8| u32::from(x != 0)),
            DType::S16 => kernel!(|x: i16| i32::from(x)),
            DType::U16 => kernel!(|x: u16| u32::from(x)),
            DType::S8 => kernel!(|x: i8| i32::from(x)),
            _ => kernel!(|x: u8| u32::from(x)),
        };
        let wide = self.emit_with(kernel, &[x], 4, Format::of(dtype).map_or(0, bytemuck::cast));
        if dtype.is_integer() && dtype.bits() < 8 { self.round(wide, dtype) } else { wide }
    }

    /// From the type's class to storage. A bf16 must already be rounded.
    pub(super) fn narrow(&mut self, x: Register, dtype: DType) -> Register {
        let kernel = match dtype {
            _ if dtype == class(dtype) => return x,
            DType::Bf16 => kernel!(|x: u32| (x >> 16) as u16),
            DType::F16 => kernel!(bits; |x: f32| format(bits).encode(x) as u16),
            DType::F8E8M0Fnu => kernel!(scalar |x: f32| narrow::encode_exponent(x)),
            _ if dtype.is_float() => kernel!(bits; |x: f32| format(bits).encode(x) as u8),
            DType::S16 | DType::U16 => kernel!(|x: u32| x as u16),
            _ => kernel!(mask; |x: u32| (x & mask as u32) as u8),
        };
        let immediate = Format::of(dtype).map_or((1 << dtype.bits()) - 1, bytemuck::cast);
        let stored = self.emit_with(kernel, &[x], dtype.host_bytes(), immediate);
        self.note(stored, (dtype == DType::Pred).then_some(Shortcut::Copy))
    }

    pub(super) fn reduce_precision(
        &mut self,
        x: Register,
        dtype: DType,
        bits: [u32; 2],
    ) -> Register {
        let kernel = match class(dtype) {
            DType::F32 => {
                kernel!(bits; |x: u32| narrow::reduce_precision::<8, 23>(x.into(), bytemuck::cast(bits)) as u32)
            }
            _ => {
                kernel!(scalar bits; |x: u64| narrow::reduce_precision::<11, 52>(x, bytemuck::cast(bits)))
            }
        };
        // An exponent as wide as the type's own leaves its subnormals alone.
        let own_exponent = Format::of(dtype).map_or(u32::MAX, Format::exponent_bits);
        let bits = [if bits[0] >= own_exponent { u32::MAX } else { bits[0] }, bits[1]];
        let reduced = self.emit_with(kernel, &[x], class(dtype).host_bytes(), bytemuck::cast(bits));
        self.round(reduced, dtype)
    }
}

/// `None` if the bits stay as they are. Floats saturate on their way to integers, and NaN gives 0.
fn cast(from: DType, to: DType) -> Option<Kernel> {
    use DType::*;
    Some(match (from, to) {
        (F32, F64) => kernel!(|x: f32| f64::from(x)),
        (F64, F32) => kernel!(|x: f64| x as f32),
        (F32, S32) => kernel!(|x: f32| {
            let inside = if x.abs() < 2_147_483_648.0 { x } else { 0.0 };
            // SAFETY: `inside` is finite and in range. A plain `as` would not vectorize.
            let whole = unsafe { inside.to_int_unchecked() };
            if x >= 2_147_483_648.0 {
                i32::MAX
            } else if x <= -2_147_483_648.0 {
                i32::MIN
            } else {
                whole
            }
        }),
        (F32, U32) => kernel!(scalar |x: f32| x as u32),
        (F32, S64) => kernel!(scalar |x: f32| x as i64),
        (F32, U64) => kernel!(scalar |x: f32| x as u64),
        (F64, S32) => kernel!(scalar |x: f64| x as i32),
        (F64, U32) => kernel!(scalar |x: f64| x as u32),
        (F64, S64) => kernel!(scalar |x: f64| x as i64),
        (F64, U64) => kernel!(scalar |x: f64| x as u64),
        (S32, F32) => kernel!(|x: i32| x as f32),
        (U32, F32) => kernel!(|x: u32| x as f32),
        (S64, F32) => kernel!(scalar |x: i64| x as f32),
        (U64, F32) => kernel!(scalar |x: u64| x as f32),
        (S32, F64) => kernel!(|x: i32| f64::from(x)),
        (U32, F64) => kernel!(|x: u32| f64::from(x)),
        (S64, F64) => kernel!(scalar |x: i64| x as f64),
        (U64, F64) => kernel!(scalar |x: u64| x as f64),
        (S32, S64 | U64) => kernel!(|x: i32| i64::from(x)),
        (U32, S64 | U64) => kernel!(|x: u32| u64::from(x)),
        (S64 | U64, S32 | U32) => kernel!(|x: u64| x as u32),
        (C64, C128) => kernel!(scalar |z: Complex32| Complex64::new(z.re.into(), z.im.into())),
        (C128, C64) => kernel!(scalar |z: Complex64| Complex32::new(z.re as f32, z.im as f32)),
        _ => return None,
    })
}
