//! Constant arrays.

use std::fmt;
use std::sync::Arc;

use half::{bf16, f16};

use crate::DType;

/// The elements of a constant, little-endian, [`DType::host_bytes`] each. Sub-byte elements are in
/// the low bits of their byte, with the high bits clear.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Literal {
    /// One element that fills the array.
    Splat(Arc<[u8]>),
    /// Every element, row-major.
    Dense(Arc<[u8]>),
    /// A dump left the elements out.
    Elided,
}

impl Literal {
    /// Fills an array with `value`. Returns `None` for a token and for floats below 16 bits, whose
    /// rounding is the evaluator's business.
    pub fn splat(dtype: DType, value: f64) -> Option<Self> {
        let mut bytes = match dtype {
            DType::Pred => vec![u8::from(value != 0.0)],
            DType::Bf16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            DType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            DType::F32 | DType::C64 => (value as f32).to_le_bytes().to_vec(),
            DType::F64 | DType::C128 => value.to_le_bytes().to_vec(),
            _ if dtype.is_integer() => {
                (value as i128 & ((1 << dtype.bits()) - 1)).to_le_bytes().to_vec()
            }
            _ => return None,
        };
        bytes.resize(dtype.host_bytes(), 0);
        Some(Self::Splat(bytes.into()))
    }

    /// The stored bytes: one element of a splat, all of a dense literal, none of an elided one.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Splat(bytes) | Self::Dense(bytes) => bytes,
            Self::Elided => &[],
        }
    }

    /// Element `index` of an integer or `pred` literal.
    pub fn integer(&self, dtype: DType, index: usize) -> Option<i64> {
        if !dtype.is_integer() && dtype != DType::Pred {
            return None;
        }
        let width = dtype.host_bytes();
        let start = if matches!(self, Self::Splat(_)) { 0 } else { index * width };
        let mut word = [0; 8];
        word[..width].copy_from_slice(self.bytes().get(start..start + width)?);
        let spare_bits = if dtype.is_signed() { 64 - dtype.bits() } else { 0 };
        Some(i64::from_le_bytes(word) << spare_bits >> spare_bits)
    }
}

impl fmt::Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Splat(bytes) => {
                write!(f, "0x")?;
                bytes.iter().rev().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
            Self::Dense(bytes) => write!(f, "{} bytes", bytes.len()),
            Self::Elided => write!(f, "elided"),
        }
    }
}
