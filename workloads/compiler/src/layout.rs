//! The layouts that a TPU gives arrays in HBM, and the padding that they cost.

use itertools::iproduct;
use smallvec::smallvec;
use tpusim_core::{Bytes, Generation};
use tpusim_ir::{DType, Dims, Layout, TensorType};

/// The shape of a vector register.
pub(crate) const LANES: usize = 128;
pub(crate) const SUBLANES: usize = 8;

/// The layout of an argument or result for which the program asks none.
pub fn default_layout(ty: &TensorType, generation: Generation) -> Layout {
    let mut minor_to_major = Dims::new();
    if ty.rank() >= 2 {
        minor_to_major.extend(least_padded(ty, generation).1);
    }
    let rest: Dims = (0..ty.rank()).rev().filter(|dim| !minor_to_major.contains(dim)).collect();
    minor_to_major.extend(rest);
    complete_layout(Layout { minor_to_major, ..Layout::default() }, ty, generation)
}

/// The bytes that an array takes in its default layout.
pub fn padded_bytes(ty: &TensorType, generation: Generation) -> Bytes {
    let elements = match ty.dims[..] {
        [] => scalar_tile(ty.dtype) as u64,
        [length] => length.next_multiple_of(vector_tile(ty.dtype, length, generation)) as u64,
        _ => least_padded(ty, generation).0,
    };
    Bytes(elements.saturating_mul(ty.dtype.bits() as u64) / 8)
}

/// Gives default tiles to a layout that only orders the dimensions, which it must do fully.
pub fn complete_layout(mut layout: Layout, ty: &TensorType, generation: Generation) -> Layout {
    if !layout.tiles.is_empty() || ty.dtype == DType::Token {
        return layout;
    }
    let packed = packing(ty.dtype) as u32;
    layout.tiles.push(match layout.minor_to_major[..] {
        [] => smallvec![scalar_tile(ty.dtype) as u32],
        [_] => smallvec![vector_tile(ty.dtype, ty.dims[0], generation) as u32],
        [_, second, ..] => {
            smallvec![tile_rows(ty.dtype, ty.dims[second], generation) as u32, LANES as u32]
        }
    });
    if packed > 1 && ty.rank() > 0 {
        if ty.rank() == 1 {
            layout.tiles.push(smallvec![LANES as u32]);
        }
        layout.tiles.push(smallvec![packed, 1]);
    }
    layout.element_bits = Some(ty.dtype.bits() as u32).filter(|&bits| bits < 8);
    layout
}

/// The fewest elements that an array of two or more dimensions pads to, and the minor and
/// second-minor dimensions that give them. Later dimensions win ties.
fn least_padded(ty: &TensorType, generation: Generation) -> (u64, [usize; 2]) {
    let (count, last) = (ty.element_count() as u64, ty.rank() - 1);
    let padded = |minor: usize, second: usize| {
        let planes = ty.dims.iter().enumerate().filter(|&(dim, _)| dim != minor && dim != second);
        let planes: usize = planes.map(|(_, extent)| extent).product();
        // Tiles' sides are powers of two.
        let spare = tile_rows(ty.dtype, ty.dims[second], generation) - 1;
        let rows = ((ty.dims[second] + spare) & !spare) as u64;
        (planes as u64 * rows).saturating_mul(ty.dims[minor].next_multiple_of(LANES) as u64)
    };
    // Most arrays are whole tiles as they stand.
    if ty.dims[last].is_multiple_of(LANES) && ty.dims[last - 1].is_multiple_of(SUBLANES * 16) {
        return (count, [last, last - 1]);
    }
    let mut best = (u64::MAX, [last, last - 1]);
    for (minor, second) in iproduct!((0..=last).rev(), (0..=last).rev()) {
        if minor != second {
            let elements = padded(minor, second);
            best = if elements < best.0 { (elements, [minor, second]) } else { best };
        }
        if best.0 == count {
            break;
        }
    }
    best
}

/// Elements in a 32-bit word.
fn packing(dtype: DType) -> usize {
    (32 >> dtype.bits().max(1).ilog2()).max(1)
}

fn scalar_tile(dtype: DType) -> usize {
    LANES * packing(dtype)
}

fn fewest_rows(dtype: DType, generation: Generation) -> usize {
    let is_early = matches!(generation, Generation::V2 | Generation::V3);
    packing(dtype) * if is_early { 2 } else { 1 }
}

fn vector_tile(dtype: DType, length: usize, generation: Generation) -> usize {
    length.min(SUBLANES * LANES).next_power_of_two().max(fewest_rows(dtype, generation) * LANES)
}

/// Narrow types take a register's worth of rows where that pads nothing.
pub(crate) fn tile_rows(dtype: DType, rows: usize, generation: Generation) -> usize {
    let register = SUBLANES * packing(dtype);
    let is_narrow = dtype.bits() < 16 || generation == Generation::Tpu7x;
    if is_narrow && dtype != DType::Pred && rows > 0 && rows & (register - 1) == 0 {
        return register;
    }
    rows.min(SUBLANES).next_power_of_two().max(fewest_rows(dtype, generation))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn layouts_are_those_of_real_compiler_dumps() {
        let cases: &[(DType, &[usize], &str)] = &[
            (DType::F32, &[], "{:T(128)}"),
            (DType::Pred, &[], "{:T(512)}"),
            (DType::F32, &[10_000], "{0:T(1024)}"),
            (DType::Bf16, &[512], "{0:T(512)(128)(2,1)}"),
            (DType::S8, &[20], "{0:T(512)(128)(4,1)}"),
            (DType::Bf16, &[1, 2048], "{1,0:T(2,128)(2,1)}"),
            (DType::F32, &[128, 4], "{0,1:T(4,128)}"),
            (DType::F32, &[128, 3, 1536], "{2,0,1:T(8,128)}"),
            (DType::F32, &[128, 3, 576], "{0,2,1:T(8,128)}"),
            (DType::F32, &[384, 3, 128, 192], "{2,3,1,0:T(8,128)}"),
        ];
        for &(dtype, dims, expected) in cases {
            let layout = default_layout(&TensorType::new(dtype, dims), Generation::V6e);
            assert_eq!(layout.to_string(), expected, "{dtype}{dims:?}");
        }
    }

    proptest! {
        #[test]
        fn the_quick_size_is_the_layouts(
            dims in prop::collection::vec(0..300usize, 0..5),
            dtype in prop::sample::select(DType::iter().collect::<Vec<_>>()),
            generation in prop::sample::select(Generation::ALL),
        ) {
            let ty = TensorType::new(dtype, &dims);
            let layout = default_layout(&ty, generation);
            prop_assert_eq!(padded_bytes(&ty, generation).0, layout.padded_bytes(&ty));
        }
    }
}
