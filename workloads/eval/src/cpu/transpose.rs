//! Transposes blocks of four-byte elements, for copies and for packing matrices.
#![allow(unsafe_code)]

/// Sets `to[column * to_stride + row]` to `from[row * from_stride + column]`.
///
/// # Safety
/// Both blocks must be valid, though not necessarily aligned, and must not overlap.
pub(crate) unsafe fn transpose_words(
    from: *const u32,
    from_stride: isize,
    to: *mut u32,
    to_stride: isize,
    rows: usize,
    columns: usize,
) {
    let (rows, columns) = (rows as isize, columns as isize);
    #[allow(unused_mut)]
    let (mut whole_rows, mut whole_columns) = (0, 0);
    #[cfg(target_arch = "x86_64")]
    if super::isa::isa() >= super::isa::Isa::Avx2 {
        (whole_rows, whole_columns) = (rows & !7, columns & !7);
        // SAFETY: the processor has AVX2, and the tiles lie inside the caller's blocks.
        unsafe { tiles_avx2(from, from_stride, to, to_stride, whole_rows, whole_columns) };
    }
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..columns {
            // SAFETY: the position lies inside the caller's blocks.
            unsafe {
                let word = from.offset(row * from_stride + column).read_unaligned();
                to.offset(column * to_stride + row).write_unaligned(word);
            }
        }
    }
}

/// # Safety
/// That of [`transpose_words`], with rows and columns in whole eights.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn tiles_avx2(
    from: *const u32,
    from_stride: isize,
    to: *mut u32,
    to_stride: isize,
    rows: isize,
    columns: isize,
) {
    use std::arch::x86_64::*;
    for row in (0..rows).step_by(8) {
        for column in (0..columns).step_by(4) {
            // SAFETY: eight rows of four columns, inside the caller's blocks.
            unsafe {
                let from = from.offset(row * from_stride + column).cast::<f32>();
                let to = to.offset(column * to_stride + row).cast::<f32>();
                // Rows i and i + 4 share a register, so no shuffle has to cross its halves.
                let pair = |i: isize| {
                    _mm256_loadu2_m128(
                        from.offset((i + 4) * from_stride),
                        from.offset(i * from_stride),
                    )
                };
                let (r0, r1, r2, r3) = (pair(0), pair(1), pair(2), pair(3));
                let (low01, low23) = (_mm256_unpacklo_ps(r0, r1), _mm256_unpacklo_ps(r2, r3));
                let (high01, high23) = (_mm256_unpackhi_ps(r0, r1), _mm256_unpackhi_ps(r2, r3));
                _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(low01, low23));
                _mm256_storeu_ps(to.offset(to_stride), _mm256_shuffle_ps::<0xee>(low01, low23));
                _mm256_storeu_ps(
                    to.offset(2 * to_stride),
                    _mm256_shuffle_ps::<0x44>(high01, high23),
                );
                _mm256_storeu_ps(
                    to.offset(3 * to_stride),
                    _mm256_shuffle_ps::<0xee>(high01, high23),
                );
            }
        }
    }
}
