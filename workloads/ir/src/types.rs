//! Element types and array types.

use std::fmt;

use itertools::Itertools;
use smallvec::SmallVec;

/// Extents, or dimension numbers, of an array.
pub type Dims = SmallVec<[usize; 4]>;

/// An element type. It prints and parses as XLA writes it (`bf16`, `s32`, `pred`).
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumIter,
    strum::EnumString,
)]
#[strum(serialize_all = "lowercase")]
pub enum DType {
    Pred,
    S2,
    S4,
    S8,
    S16,
    S32,
    S64,
    U2,
    U4,
    U8,
    U16,
    U32,
    U64,
    F4E2M1Fn,
    F8E3M4,
    F8E4M3,
    F8E4M3Fn,
    F8E4M3Fnuz,
    F8E4M3B11Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0Fnu,
    Bf16,
    F16,
    F32,
    F64,
    C64,
    C128,
    /// Orders side effects and holds no data.
    Token,
}

impl DType {
    /// Bits of information in one element. A `pred` counts as the byte that it occupies.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::Token => 0,
            Self::S2 | Self::U2 => 2,
            Self::S4 | Self::U4 | Self::F4E2M1Fn => 4,
            Self::S16 | Self::U16 | Self::Bf16 | Self::F16 => 16,
            Self::S32 | Self::U32 | Self::F32 => 32,
            Self::S64 | Self::U64 | Self::F64 | Self::C64 => 64,
            Self::C128 => 128,
            _ => 8,
        }
    }

    /// Bytes of one element in host memory, where a sub-byte element sits in a byte's low bits.
    pub const fn host_bytes(self) -> usize {
        self.bits().div_ceil(8)
    }

    pub fn is_signed(self) -> bool {
        (Self::S2..=Self::S64).contains(&self)
    }

    pub fn is_unsigned(self) -> bool {
        (Self::U2..=Self::U64).contains(&self)
    }

    pub fn is_integer(self) -> bool {
        self.is_signed() || self.is_unsigned()
    }

    pub fn is_float(self) -> bool {
        (Self::F4E2M1Fn..=Self::F64).contains(&self)
    }

    pub fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// The type of a complex number's parts; any other type is its own.
    pub fn real(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            other => other,
        }
    }
}

/// The type of every value: an element type and static extents.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: DType,
    pub dims: Dims,
}

/// A derived clone would copy the extents one by one.
impl Clone for TensorType {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.dtype, &self.dims)
    }
}

impl TensorType {
    #[inline]
    pub fn new(dtype: DType, dims: &[usize]) -> Self {
        Self { dtype, dims: Dims::from_slice(dims) }
    }

    pub fn scalar(dtype: DType) -> Self {
        Self::new(dtype, &[])
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    #[inline]
    pub fn element_count(&self) -> usize {
        self.dims.iter().product()
    }

    /// Size in host memory, dense and unpadded.
    pub fn host_bytes(&self) -> usize {
        self.element_count() * self.dtype.host_bytes()
    }

    /// Whether sizes derived from this type, padding included, are safe from overflow.
    pub fn is_addressable(&self) -> bool {
        const MAX_ELEMENTS: usize = 1 << 52;
        let count = self.dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1)));
        count.is_some_and(|count| count <= MAX_ELEMENTS)
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, dims: self.dims.clone() }
    }

    pub fn with_dims(&self, dims: &[usize]) -> Self {
        Self::new(self.dtype, dims)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.dims.iter().format(","))
    }
}
