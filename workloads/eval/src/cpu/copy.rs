//! Copies between strided arrays. It knows elements only by their size.
#![allow(unsafe_code)]

use super::isa::vectorized;
use super::threads::{Shared, for_each_task};
use super::transpose::transpose_words;
use super::walk::{Axis, Walk, coalesce, position_count};

/// Bytes that one task copies.
const TASK_BYTES: usize = 128 << 10;

/// Copies elements of `size` bytes. Each axis has its byte stride in `from`, then in `to`.
///
/// # Panics
/// If an element lies outside either array.
pub(crate) fn copy_strided(
    size: usize,
    axes: &[Axis<2>],
    from: &[u8],
    from_offset: usize,
    to: &mut [u8],
    to_offset: usize,
) {
    let count = position_count(axes);
    if count == 0 {
        return;
    }
    assert!(
        fits(axes, 0, from_offset, size, from.len()) && fits(axes, 1, to_offset, size, to.len())
    );
    let mut sorted: super::walk::Axes<2> = axes.into();
    sorted.sort_by_key(|axis| std::cmp::Reverse(axis.strides[1].unsigned_abs()));
    let mut outer = coalesce(sorted);
    let mut size = size;
    // A short contiguous row moves fastest as one wide element.
    if let [.., _, row] = outer[..]
        && row.strides == [size as isize; 2]
        && matches!(row.size * size, 2 | 4 | 8 | 16)
    {
        size *= row.size;
        outer.pop();
    }
    let row = outer.pop().unwrap_or(Axis::UNIT);
    let (from, to) =
        (Shared::new(from[from_offset..].as_ptr()), Shared::new(to[to_offset..].as_mut_ptr()));
    let scattered = row.strides[0].unsigned_abs() > 4 * size;
    let across = outer.iter().rposition(|axis| axis.strides[0] == size as isize && axis.size >= 4);
    if let Some(across) = across.filter(|_| scattered) {
        let across = outer.remove(across);
        // SAFETY: every element was checked to lie inside its array.
        return unsafe { copy_tiles(size, &outer, across, row, &from, &to) };
    }
    let (rows, per_task) = (outer.pop().unwrap_or(Axis::UNIT), TASK_BYTES / size);
    // A task takes part of a row, or some rows, or some slabs of rows.
    let (slabs, rows_per_task) = (position_count(&outer), (per_task / row.size).max(1));
    let (pieces, bands, slabs_per_task) = (
        row.size.div_ceil(per_task),
        rows.size.div_ceil(rows_per_task),
        (rows_per_task / rows.size).max(1),
    );
    for_each_task(slabs.div_ceil(slabs_per_task) * bands * pieces, &|task| {
        let (slab, first_row, first) = (
            task / (bands * pieces) * slabs_per_task,
            task / pieces % bands * rows_per_task,
            task % pieces * per_task,
        );
        let (band, piece) = (
            Axis { size: rows_per_task.min(rows.size - first_row), ..rows },
            Axis { size: per_task.min(row.size - first), ..row },
        );
        for offsets in Walk::from(&outer, slab).take(slabs_per_task.min(slabs - slab)) {
            let [source, target] = [0, 1].map(|end| {
                offsets[end]
                    + first_row as isize * rows.strides[end]
                    + first as isize * row.strides[end]
            });
            // SAFETY: every element was checked to lie inside its array, and tasks do not overlap.
            unsafe {
                copy_block(size, from.get().offset(source), to.get().offset(target), &band, &piece)
            };
        }
    });
}

/// Whether all elements of array number `which` lie within its `len` bytes.
pub(crate) fn fits<const N: usize>(
    axes: &[Axis<N>],
    which: usize,
    offset: usize,
    size: usize,
    len: usize,
) -> bool {
    let (mut low, mut high) = (offset as i128, offset as i128);
    for axis in axes {
        let span = (axis.size as i128 - 1) * axis.strides[which] as i128;
        (low, high) = (low.saturating_add(span.min(0)), high.saturating_add(span.max(0)));
    }
    low >= 0 && high <= len as i128 - size as i128
}

/// Copies an array whose source is contiguous along `across` and whose destination along `row`,
/// in tiles that use every cache line they touch.
///
/// # Safety
/// That of [`copy_block`].
unsafe fn copy_tiles(
    size: usize,
    outer: &[Axis<2>],
    across: Axis<2>,
    row: Axis<2>,
    from: &Shared<u8>,
    to: &Shared<u8>,
) {
    const TILE: usize = 32;
    let tiled = |axis: Axis<2>| Axis {
        size: axis.size.div_ceil(TILE),
        strides: axis.strides.map(|stride| stride * TILE as isize),
    };
    let tiles: super::walk::Axes<2> =
        outer.iter().copied().chain([tiled(across), tiled(row)]).collect();
    let (count, per_task) = (position_count(&tiles), TASK_BYTES / (TILE * TILE * size));
    let words =
        size == 4 && row.strides[1] == 4 && row.strides[0] % 4 == 0 && across.strides[1] % 4 == 0;
    for_each_task(count.div_ceil(per_task), &|task| {
        let numbers = task * per_task..count.min((task + 1) * per_task);
        for ([source, target], number) in Walk::from(&tiles, numbers.start).zip(numbers) {
            let length = TILE.min(row.size - number % tiled(row).size * TILE);
            let rows = TILE.min(across.size - number / tiled(row).size % tiled(across).size * TILE);
            // SAFETY: the tile is clipped to the arrays, and tiles do not overlap.
            unsafe {
                let (from, to) = (from.get().offset(source), to.get().offset(target));
                if words {
                    transpose_words(
                        from.cast(),
                        row.strides[0] / 4,
                        to.cast(),
                        across.strides[1] / 4,
                        length,
                        rows,
                    );
                } else {
                    // Rows a power of two apart share cache sets, so each is read only once.
                    let (mut staging, pitch) = (
                        std::mem::MaybeUninit::<[u128; TILE * TILE]>::uninit(),
                        (TILE * size) as isize,
                    );
                    let (staging, size_step) = (staging.as_mut_ptr().cast(), size as isize);
                    copy_block(
                        size,
                        from,
                        staging,
                        &Axis { size: length, strides: [row.strides[0], pitch] },
                        &Axis { size: rows, strides: [size_step; 2] },
                    );
                    copy_block(
                        size,
                        staging,
                        to,
                        &Axis { size: rows, strides: [size_step, across.strides[1]] },
                        &Axis { size: length, strides: [pitch, row.strides[1]] },
                    );
                }
            }
        }
    });
}

/// Copies a block with two axes, whose strides count bytes.
///
/// # Safety
/// Every element must be valid, and no source element may be a destination.
#[inline]
pub(crate) unsafe fn copy_block(
    size: usize,
    from: *const u8,
    to: *mut u8,
    rows: &Axis<2>,
    row: &Axis<2>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            1 => copy_block_of::<u8>(from.cast(), to.cast(), rows, row),
            2 => copy_block_of::<u16>(from.cast(), to.cast(), rows, row),
            4 => copy_block_of::<u32>(from.cast(), to.cast(), rows, row),
            8 => copy_block_of::<u64>(from.cast(), to.cast(), rows, row),
            16 => copy_block_of::<u128>(from.cast(), to.cast(), rows, row),
            _ => unreachable!("no element has {size} bytes"),
        }
    }
}

/// # Safety
/// That of [`copy_block`].
#[inline(never)]
unsafe fn copy_block_of<T: Copy>(from: *const T, to: *mut T, rows: &Axis<2>, row: &Axis<2>) {
    let size = size_of::<T>() as isize;
    let (rows, row) = if row.size < 4 && rows.size > 8 { (*row, *rows) } else { (*rows, *row) };
    vectorized(
        #[inline(always)]
        move || {
            for index in 0..rows.size as isize {
                // SAFETY: the caller's promise.
                unsafe {
                    let (from, to) = (
                        from.byte_offset(index * rows.strides[0]),
                        to.byte_offset(index * rows.strides[1]),
                    );
                    let store = |start: usize, eight: [T; 8]| {
                        to.add(start).cast::<[T; 8]>().write_unaligned(eight)
                    };
                    if row.strides == [size; 2] && row.size * size as usize > 512 {
                        to.cast::<u8>()
                            .copy_from_nonoverlapping(from.cast(), row.size * size as usize);
                    } else if row.strides == [size; 2] && row.size >= 8 {
                        for_each_eight(
                            row.size,
                            #[inline(always)]
                            |start| store(start, from.add(start).cast::<[T; 8]>().read_unaligned()),
                        );
                    } else if row.strides == [0, size] && row.size >= 8 {
                        let eight = [from.read_unaligned(); 8];
                        for_each_eight(
                            row.size,
                            #[inline(always)]
                            |start| store(start, eight),
                        );
                    } else if row.strides == [2 * size, size] && row.size >= 8 && size == 4 {
                        copy_every::<T, 2>(from, to, row.size);
                    } else if row.strides == [-size, size] && row.size >= 8 && size == 4 {
                        copy_every::<T, -1>(from, to, row.size);
                    } else {
                        for index in 0..row.size as isize {
                            let element = from.byte_offset(index * row.strides[0]).read_unaligned();
                            to.byte_offset(index * row.strides[1]).write_unaligned(element);
                        }
                    }
                }
            }
        },
    );
}

/// A step that is known when compiling lets the loads be vectors and shuffles.
///
/// # Safety
/// That of [`copy_block`], and `count` must be at least 8.
#[inline(always)]
unsafe fn copy_every<T: Copy, const STEP: isize>(from: *const T, to: *mut T, count: usize) {
    for_each_eight(
        count,
        #[inline(always)]
        // SAFETY: the caller's promise.
        |start| unsafe {
            to.add(start).cast::<[T; 8]>().write_unaligned(std::array::from_fn(
                #[inline(always)]
                |lane| from.offset(STEP * (start + lane) as isize).read_unaligned(),
            ))
        },
    );
}

/// Covers at least eight positions with groups of eight, the last of which overlaps the others.
#[inline(always)]
pub(crate) fn for_each_eight(count: usize, visit: impl Fn(usize)) {
    let mut start = 0;
    while start + 16 < count {
        visit(start);
        visit(start + 8);
        start += 16;
    }
    if start + 8 < count {
        visit(start);
    }
    visit(count - 8);
}

/// Asks for the first cache lines of bytes that are about to be used.
#[inline(always)]
pub(crate) fn prefetch<T>(first: *const T, bytes: usize) {
    prefetch_all(first, bytes.min(512));
}

/// Asks for all of their lines. Any address is harmless.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(crate) fn prefetch_all<T>(first: *const T, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..bytes).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(first.wrapping_byte_add(offset).cast()) };
    }
}
