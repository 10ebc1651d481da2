//! Copies blocks of an operand into the order in which tiles read them, rounding on the way.
//!
//! Rows and depth are each any nest of strided axes, so transposed operands and the overlapping
//! windows of a convolution need no copy of their own.
#![allow(unsafe_code)]

use std::ops::Range;

use itertools::iproduct;
use smallvec::SmallVec;

use super::Encoding;
use super::tile::ROW_PITCH;
use crate::cpu::copy::{for_each_eight, prefetch};
use crate::cpu::isa::vectorized;
use crate::cpu::transpose::transpose_words;
use crate::cpu::walk::{Axis, Walk};
use crate::fused::round_to_bf16;

/// Positions of a loop nest, as runs with one stride.
pub(super) struct Runs {
    pub(super) stride: isize,
    pub(super) runs: SmallVec<[Run; 4]>,
}

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub(super) offset: isize,
    /// Counted from the first position.
    pub(super) start: usize,
    pub(super) len: usize,
}

impl Runs {
    pub(super) fn new(axes: &[Axis<1>], positions: Range<usize>) -> Self {
        let (inner, outer) = axes.split_last().unwrap_or((&Axis::UNIT, &[]));
        let (mut runs, mut position, [stride]) = (SmallVec::new(), positions.start, inner.strides);
        let mut rows = Walk::from(outer, position / inner.size);
        let mut column = position % inner.size;
        while position < positions.end {
            let len = (inner.size - column).min(positions.end - position);
            runs.push(Run {
                offset: rows.offsets[0] + column as isize * stride,
                start: position - positions.start,
                len,
            });
            (position, column) = (position + len, 0);
            rows.advance();
        }
        Self { stride, runs }
    }

    /// The same positions, with no run crossing a multiple of `boundary`, a power of two.
    #[inline(always)]
    pub(super) fn for_each_piece(&self, boundary: usize, mut visit: impl FnMut(Run)) {
        for &run in &self.runs {
            let mut done = 0;
            while done < run.len {
                let start = run.start + done;
                let len = (run.len - done).min(boundary - (start & (boundary - 1)));
                visit(Run { offset: run.offset + done as isize * self.stride, start, len });
                done += len;
            }
        }
    }
}

/// The cache lines of a block that is packed next, to be asked for while tiles are multiplied.
#[derive(Default)]
pub(super) struct Ahead(Vec<*const u8>);

impl Ahead {
    pub(super) fn expect(&mut self, from: *const u8, encoding: Encoding, block: [&Runs; 2]) {
        self.0.clear();
        let [outer, inner] = if block[1].stride == 1 { block } else { [block[1], block[0]] };
        let size = encoding.size();
        // Short runs would take as long to list as to pack.
        let is_worth_it = |(_, run): &(_, &Run)| inner.stride == 1 && run.len >= 16;
        for (line, run) in iproduct!(&outer.runs, &inner.runs).filter(is_worth_it) {
            for index in 0..line.len as isize {
                let first =
                    from.wrapping_offset((line.offset + index * outer.stride + run.offset) * size);
                let bytes = (0..run.len * size as usize).step_by(64);
                self.0.extend(bytes.map(|offset| first.wrapping_add(offset)));
            }
        }
    }

    /// In `parts` equal shares.
    pub(super) fn shares(&self, parts: usize) -> impl Iterator<Item = &[*const u8]> {
        self.0.chunks(self.0.len().div_ceil(parts).max(1))
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// Where a block goes: element (line, position) lies in panel `position / width`, `line * pitch`
/// into it.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub(super) first: *mut u8,
    pub(super) pitch: usize,
    pub(super) width: usize,
    /// Elements from one panel to the next.
    pub(super) spacing: usize,
}

impl Panels {
    /// The left operand is one panel, with a line for each row.
    pub(super) fn rows(first: *mut u8) -> Self {
        Self { first, pitch: ROW_PITCH, width: 1 << 30, spacing: 0 }
    }
}

/// # Safety
/// Every position must be readable from `from`, and `to` must have room for all of them.
pub(super) unsafe fn pack(
    encoding: Encoding,
    from: *const u8,
    lines: &Runs,
    positions: &Runs,
    to: Panels,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match encoding {
            Encoding::Bf16 => {
                pack_as(from.cast(), lines, positions, to, |x: u16| u32::from(x) << 16)
            }
            Encoding::RoundedF32 => pack_as(from.cast(), lines, positions, to, round_to_bf16),
            Encoding::Word => pack_as(from.cast(), lines, positions, to, |x: u32| x),
            Encoding::DoubleWord => pack_as(from.cast(), lines, positions, to, |x: u64| x),
        }
    }
}

/// # Safety
/// That of [`pack`].
unsafe fn pack_as<S: Copy, T: Copy>(
    from: *const S,
    lines: &Runs,
    positions: &Runs,
    to: Panels,
    convert: impl Fn(S) -> T + Copy,
) {
    let transposed = size_of::<T>() == 4 && lines.stride == 1 && positions.stride != 1;
    // Sixteen lines at a time are read from end to end, which is what prefetchers expect.
    let group = if transposed { TURNED } else { 16 };
    vectorized(
        #[inline(always)]
        || {
            lines.for_each_piece(
                group,
                #[inline(always)]
                |line| {
                    positions.for_each_piece(
                        to.width,
                        #[inline(always)]
                        |run| {
                            let place = (run.start >> to.width.trailing_zeros()) * to.spacing
                                + (run.start & (to.width - 1));
                            // SAFETY: the caller's promise covers this piece.
                            unsafe {
                                let (from, target) = (
                                    from.offset(line.offset + run.offset),
                                    to.first.cast::<T>().add(place + line.start * to.pitch),
                                );
                                if transposed {
                                    return turn(
                                        from,
                                        positions.stride,
                                        run.len,
                                        line.len,
                                        target,
                                        to.pitch,
                                        convert,
                                    );
                                }
                                if positions.stride == 1 && run.len == 16 {
                                    // A whole line of the narrowest panel, and the commonest piece by far.
                                    for index in 0..line.len {
                                        let from = from.offset(index as isize * lines.stride);
                                        prefetch(from.wrapping_offset(16 * lines.stride), 1);
                                        copy(from, 1, 16, target.add(index * to.pitch), convert);
                                    }
                                    return;
                                }
                                for index in 0..line.len {
                                    copy(
                                        from.offset(index as isize * lines.stride),
                                        positions.stride,
                                        run.len,
                                        target.add(index * to.pitch),
                                        convert,
                                    );
                                }
                            }
                        },
                    );
                },
            );
        },
    );
}

/// # Safety
/// `len` elements must be readable from `from`, and writable from `to` on.
#[inline(always)]
unsafe fn copy<S: Copy, T: Copy>(
    from: *const S,
    stride: isize,
    len: usize,
    to: *mut T,
    convert: impl Fn(S) -> T,
) {
    // SAFETY: the caller's promise. The last eight overlap those before them.
    unsafe {
        if stride != 1 || len < 8 {
            return (0..len).for_each(
                #[inline(always)]
                |index| to.add(index).write(convert(from.offset(index as isize * stride).read())),
            );
        }
        for_each_eight(
            len,
            #[inline(always)]
            |start| {
                let eight = from.add(start).cast::<[S; 8]>().read();
                to.add(start).cast::<[T; 8]>().write(std::array::from_fn(
                    #[inline(always)]
                    |index| convert(eight[index]),
                ));
            },
        );
    }
}

/// The longest contiguous run that is transposed at once.
const TURNED: usize = 512;

/// Packs `count` contiguous runs of `len` as columns.
///
/// # Safety
/// `T` must have four bytes, `len` must be at most [`TURNED`], and both blocks must be valid.
#[inline(always)]
unsafe fn turn<S: Copy, T: Copy>(
    from: *const S,
    stride: isize,
    count: usize,
    len: usize,
    to: *mut T,
    pitch: usize,
    convert: impl Fn(S) -> T + Copy,
) {
    const PITCH: usize = TURNED + 16;
    let mut staging = std::mem::MaybeUninit::<[u32; 8 * PITCH]>::uninit();
    let staging = staging.as_mut_ptr().cast::<T>();
    for first in (0..count).step_by(8) {
        let runs = 8.min(count - first);
        // SAFETY: the caller's promise, and `T` has four bytes. Only what was staged is read.
        unsafe {
            for run in 0..runs {
                copy(
                    from.offset((first + run) as isize * stride),
                    1,
                    len,
                    staging.add(run * PITCH),
                    convert,
                );
            }
            transpose_words(
                staging.cast(),
                PITCH as isize,
                to.add(first).cast(),
                pitch as isize,
                runs,
                len,
            );
        }
    }
}

/// Joins each two packed bf16 values that are neighbours in depth into one element, in place. A
/// step in depth is `step` elements, all of which are joined with those of the next step.
#[inline(always)]
pub(super) fn pair_up(block: &mut [u32], depth: usize, step: usize) {
    if depth % 2 == 1 {
        block[depth * step..][..step].fill(0);
    }
    let mut joined = [0; 32];
    // Along a row, 32 pairs are joined at once; in a panel, one step of up to 32 columns.
    let (pairs, batch) = (depth.div_ceil(2), if step == 1 { 32 } else { 1 });
    for first in (0..pairs).step_by(batch) {
        let len = batch.min(pairs - first) * step;
        let values = &block[2 * first * step..][..2 * len];
        if step == 1 {
            joined
                .iter_mut()
                .zip(values.as_chunks::<2>().0)
                .for_each(|(joined, [low, high])| *joined = high | low >> 16);
        } else {
            joined
                .iter_mut()
                .zip(values.iter().zip(&values[step..]))
                .for_each(|(joined, (low, high))| *joined = high | low >> 16);
        }
        block[first * step..][..len].copy_from_slice(&joined[..len]);
    }
}
