//! The innermost loop of a matrix product: a tile of sums that stays in vector registers.
#![allow(unsafe_code)]

use tpusim_ir::DType;

use super::Update;

/// Elements from one packed row of the left operand to the next.
pub(super) const ROW_PITCH: usize = super::DEPTH + 16;

/// Multiplies packed rows by a packed panel `depth` deep, and updates the rows of the result that
/// start at these byte offsets from it.
pub(super) type Tile = unsafe fn(
    depth: usize,
    left: *const u8,
    right: *const u8,
    result: *mut u8,
    rows: *const isize,
    Update,
);

/// The tiles of one element type on one processor.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    /// Bytes of a packed element and of a sum.
    pub(super) size: usize,
    /// Columns of a panel.
    pub(super) width: usize,
    /// Numbers of rows, descending to 1, each with its tile of full and of half width.
    pub(super) by_height: &'static [(usize, [Tile; 2])],
    /// Each packed element holds two bf16 values that are neighbours in depth.
    pub(super) paired: bool,
}

/// A register of sums.
trait Vector: Copy {
    type Element: Copy;
    const LANES: usize;
    unsafe fn zero() -> Self;
    unsafe fn splat(element: Self::Element) -> Self;
    /// `self + a * b`.
    unsafe fn accumulate(self, a: Self, b: Self) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn subtract(self, other: Self) -> Self;
}

/// # Safety
/// The processor must have `V`'s instructions, and the blocks must be as [`Tile`] describes.
#[inline(always)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    depth: usize,
    left: *const u8,
    right: *const u8,
    result: *mut u8,
    rows: *const isize,
    update: Update,
) {
    let (left, right) = (left.cast::<V::Element>(), right.cast::<V>());
    // SAFETY: the caller packed `ROWS` rows and a panel two vectors wide, and owns the result's rows.
    unsafe {
        let mut sums = [[V::zero(); VECTORS]; ROWS];
        let mut step = |k: usize| {
            let columns: [V; VECTORS] = std::array::from_fn(
                #[inline(always)]
                |vector| right.add(2 * k + vector).read_unaligned(),
            );
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = V::splat(left.add(row * ROW_PITCH + k).read());
                for vector in 0..VECTORS {
                    sums[vector] = sums[vector].accumulate(factor, columns[vector]);
                }
            }
        };
        for k in 0..depth {
            step(k);
        }
        for (row, sums) in sums.into_iter().enumerate() {
            for (vector, sum) in sums.into_iter().enumerate() {
                let place = result.offset(*rows.add(row)).cast::<V>().add(vector);
                place.write_unaligned(match update {
                    Update::Set => sum,
                    Update::Add => place.read_unaligned().add(sum),
                    Update::Subtract => place.read_unaligned().subtract(sum),
                });
            }
        }
    }
}

macro_rules! tiles {
    ($(#[$features:meta])? $V:ty, $heights:tt) => {{
        $(#[$features])?
        unsafe fn entry<const ROWS: usize, const VECTORS: usize>(depth: usize, left: *const u8, right: *const u8, result: *mut u8, rows: *const isize, update: Update) {
            // SAFETY: the caller's promise.
            unsafe { tile::<$V, ROWS, VECTORS>(depth, left, right, result, rows, update) }
        }
        Tiles { size: size_of::<<$V as Vector>::Element>(), width: 2 * <$V>::LANES, by_height: tiles!(@heights $heights), paired: false }
    }};
    (@heights [$($rows:literal),+]) => { &[$(($rows, [entry::<$rows, 2>, entry::<$rows, 1>])),+] };
}

macro_rules! vector {
    ($V:ty, $Element:ty, $splat:expr, $accumulate:expr, $add:expr, $subtract:expr) => {
        #[allow(unused_unsafe, clippy::redundant_closure_call)]
        impl Vector for $V {
            type Element = $Element;
            const LANES: usize = size_of::<$V>() / size_of::<$Element>();
            #[inline(always)]
            unsafe fn zero() -> Self {
                // SAFETY: these vectors are plain numbers.
                unsafe { std::mem::zeroed() }
            }
            #[inline(always)]
            unsafe fn splat(element: $Element) -> Self {
                // SAFETY: a tile is chosen only where the processor has its instructions.
                unsafe { $splat(element) }
            }
            #[inline(always)]
            unsafe fn accumulate(self, a: Self, b: Self) -> Self {
                // SAFETY: as above.
                unsafe { $accumulate(a, b, self) }
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: as above.
                unsafe { $add(self, other) }
            }
            #[inline(always)]
            unsafe fn subtract(self, other: Self) -> Self {
                // SAFETY: as above.
                unsafe { $subtract(self, other) }
            }
        }
    };
}

/// Arrays stand in for vectors where the compiler finds the instructions itself.
macro_rules! array_vector {
    ($T:ty, $lanes:literal, $accumulate:expr, $add:expr, $subtract:expr) => {
        vector!(
            [$T; $lanes],
            $T,
            |element| [element; $lanes],
            |a: Self, b: Self, sum: Self| std::array::from_fn(|lane| $accumulate(
                a[lane], b[lane], sum[lane]
            )),
            |a: Self, b: Self| std::array::from_fn(|lane| $add(a[lane], b[lane])),
            |a: Self, b: Self| std::array::from_fn(|lane| $subtract(a[lane], b[lane]))
        );
    };
}

array_vector!(f32, 8, f32::mul_add, |a, b| a + b, |a, b| a - b);
array_vector!(f64, 4, f64::mul_add, |a, b| a + b, |a, b| a - b);
array_vector!(
    u32,
    8,
    |a: u32, b, sum| a.wrapping_mul(b).wrapping_add(sum),
    u32::wrapping_add,
    u32::wrapping_sub
);
array_vector!(
    u64,
    2,
    |a: u64, b, sum| a.wrapping_mul(b).wrapping_add(sum),
    u64::wrapping_add,
    u64::wrapping_sub
);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Vector;

    vector!(__m256, f32, _mm256_set1_ps, _mm256_fmadd_ps, _mm256_add_ps, _mm256_sub_ps);
    vector!(__m256d, f64, _mm256_set1_pd, _mm256_fmadd_pd, _mm256_add_pd, _mm256_sub_pd);
    vector!(__m256i, i32, _mm256_set1_epi32, multiply_add, _mm256_add_epi32, _mm256_sub_epi32);
    vector!(__m512, f32, _mm512_set1_ps, _mm512_fmadd_ps, _mm512_add_ps, _mm512_sub_ps);
    vector!(__m512d, f64, _mm512_set1_pd, _mm512_fmadd_pd, _mm512_add_pd, _mm512_sub_pd);
    vector!(Pairs, f32, Pairs::splat_pair, Pairs::dot, Pairs::plus, Pairs::minus);

    #[inline]
    #[target_feature(enable = "avx2")]
    fn multiply_add(a: __m256i, b: __m256i, sum: __m256i) -> __m256i {
        _mm256_add_epi32(_mm256_mullo_epi32(a, b), sum)
    }

    /// Sixteen pairs of bf16 as an operand, and sixteen `f32` as a sum.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub(super) struct Pairs(__m512);

    impl Pairs {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn splat_pair(pair: f32) -> Self {
            Self(_mm512_set1_ps(pair))
        }

        #[inline]
        #[target_feature(enable = "avx512f,avx512bf16")]
        fn dot(a: Self, b: Self, sum: Self) -> Self {
            // SAFETY: both types are 64 plain bytes.
            let (a, b) = unsafe {
                std::mem::transmute::<(__m512, __m512), (__m512bh, __m512bh)>((a.0, b.0))
            };
            Self(_mm512_dpbf16_ps(sum.0, a, b))
        }

        #[inline]
        #[target_feature(enable = "avx512f")]
        fn plus(self, other: Self) -> Self {
            Self(_mm512_add_ps(self.0, other.0))
        }

        #[inline]
        #[target_feature(enable = "avx512f")]
        fn minus(self, other: Self) -> Self {
            Self(_mm512_sub_ps(self.0, other.0))
        }
    }
}

impl Tiles {
    /// The fastest tiles for sums of `dtype`. With `bf16`, the operands hold only bf16 values, and
    /// subnormals may be flushed.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(super) fn best(dtype: DType, bf16: bool) -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::*;

            use DType::*;

            use crate::cpu::isa::{Isa, isa};
            match (dtype, isa()) {
                (F32, Isa::Avx512Bf16) if bf16 => {
                    return Self {
                        paired: true,
                        ..tiles!(
                            #[target_feature(enable = "avx512f,avx512bf16")]
                            x86::Pairs,
                            [12, 8, 4, 2, 1]
                        )
                    };
                }
                (F32, Isa::Avx512 | Isa::Avx512Bf16) => {
                    return tiles!(
                        #[target_feature(enable = "avx512f")]
                        __m512,
                        [12, 8, 4, 2, 1]
                    );
                }
                (F64, Isa::Avx512 | Isa::Avx512Bf16) => {
                    return tiles!(
                        #[target_feature(enable = "avx512f")]
                        __m512d,
                        [12, 4, 1]
                    );
                }
                (F32, Isa::Avx2) => {
                    return tiles!(
                        #[target_feature(enable = "avx2,fma")]
                        __m256,
                        [6, 4, 2, 1]
                    );
                }
                (F64, Isa::Avx2) => {
                    return tiles!(
                        #[target_feature(enable = "avx2,fma")]
                        __m256d,
                        [6, 2, 1]
                    );
                }
                (S32 | U32, Isa::Avx2 | Isa::Avx512 | Isa::Avx512Bf16) => {
                    return tiles!(
                        #[target_feature(enable = "avx2")]
                        __m256i,
                        [4, 1]
                    );
                }
                _ => {}
            }
        }
        Self::portable(dtype)
    }

    pub(super) fn portable(dtype: DType) -> Self {
        match dtype {
            DType::F32 => tiles!([f32; 8], [6, 2, 1]),
            DType::F64 => tiles!([f64; 4], [6, 1]),
            DType::S32 | DType::U32 => tiles!([u32; 8], [4, 1]),
            _ => tiles!([u64; 2], [2, 1]),
        }
    }
}

/// `vdpbf16ps` in plain Rust, with the real tiles' sizes, so that any processor can test the packing.
#[cfg(test)]
pub(super) mod twin {
    use super::*;

    fn dot(a: f32, b: f32, sum: f32) -> f32 {
        let low = |x: f32| f32::from_bits(x.to_bits() << 16);
        let high = |x: f32| f32::from_bits(x.to_bits() & 0xffff_0000);
        low(a).mul_add(low(b), high(a).mul_add(high(b), sum))
    }
    array_vector!(f32, 16, dot, |a, b| a + b, |a, b| a - b);

    pub(in crate::matmul) fn paired() -> Tiles {
        Tiles { paired: true, ..tiles!([f32; 16], [12, 8, 4, 2, 1]) }
    }
}
