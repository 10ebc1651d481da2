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
    let (rows, per_task) = (position_count(&outer), TASK_BYTES / size);
    let (pieces, rows_per_task) = (row.size.div_ceil(per_task), (per_task / row.size).max(1));
    for_each_task(rows.div_ceil(rows_per_task) * pieces, &|task| {
        let (first_row, first) = (task / pieces * rows_per_task, task % pieces * per_task);
        let piece = Axis { size: per_task.min(row.size - first), ..row };
        let [from_skip, to_skip] = row.strides.map(|stride| stride * first as isize);
        let mut walk = Walk::from(&outer, first_row);
        let rows = rows_per_task.min(rows - first_row);
        // SAFETY: every element was checked to lie inside its array, and tasks do not overlap.
        unsafe {
            copy_rows(
                size,
                from.get().offset(from_skip),
                to.get().offset(to_skip),
                piece,
                rows,
                &mut || walk.next().unwrap_or_default(),
            )
        };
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
                    let mut index = -1;
                    copy_rows(size, from, to, Axis { size: length, ..row }, rows, &mut || {
                        index += 1;
                        across.strides.map(|stride| stride * index)
                    });
                }
            }
        }
    });
}

/// Copies `rows` rows, each at the byte offsets that `next` gives.
///
/// # Safety
/// Every element must be valid, and no source element may be a destination.
#[inline(always)]
pub(crate) unsafe fn copy_rows(
    size: usize,
    from: *const u8,
    to: *mut u8,
    row: Axis<2>,
    rows: usize,
    next: &mut impl FnMut() -> [isize; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            1 => copy_rows_of::<u8>(from, to, row, rows, next),
            2 => copy_rows_of::<u16>(from, to, row, rows, next),
            4 => copy_rows_of::<u32>(from, to, row, rows, next),
            8 => copy_rows_of::<u64>(from, to, row, rows, next),
            16 => copy_rows_of::<u128>(from, to, row, rows, next),
            _ => unreachable!("no element has {size} bytes"),
        }
    }
}

unsafe fn copy_rows_of<T: Copy>(
    from: *const u8,
    to: *mut u8,
    row: Axis<2>,
    rows: usize,
    next: &mut impl FnMut() -> [isize; 2],
) {
    let size = size_of::<T>() as isize;
    let starts = (0..rows).map(|_| next()).map(|[source, target]| {
        (from.wrapping_offset(source).cast::<T>(), to.wrapping_offset(target).cast::<T>())
    });
    // SAFETY: the caller's promise.
    unsafe {
        if row.strides == [size; 2] && row.size >= 4 {
            starts.for_each(|(from, to)| {
                to.cast::<u8>().copy_from_nonoverlapping(from.cast(), row.size * size as usize)
            });
        } else if row.strides == [0, size] && row.size >= 8 {
            starts.for_each(|(from, to)| fill(to, from.read_unaligned(), row.size));
        } else {
            for (from, to) in starts {
                for index in 0..row.size as isize {
                    let element = from.byte_offset(index * row.strides[0]).read_unaligned();
                    to.byte_offset(index * row.strides[1]).write_unaligned(element);
                }
            }
        }
    }
}

/// Writes at least eight copies of `value`.
#[inline(never)]
unsafe fn fill<T: Copy>(to: *mut T, value: T, count: usize) {
    vectorized(
        #[inline(always)]
        move || {
            // SAFETY: the last eight overlap the ones before, so all lie within `count`.
            let eight = |start: usize| unsafe {
                to.add(start).cast::<[T; 8]>().write_unaligned([value; 8])
            };
            (0..count / 8).for_each(|group| eight(group * 8));
            eight(count - 8);
        },
    );
}
