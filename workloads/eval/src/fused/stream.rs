//! Brings a block of a strided operand, in visiting order, to where instructions can read it.
#![allow(unsafe_code)]

use std::ops::Range;

use super::machine::{CHUNK, Port};
use crate::cpu::copy::copy_block;
use crate::cpu::isa::vectorized;
use crate::cpu::walk::{Axes, Axis};
use crate::tensor::Tensor;

/// How one source's elements are found. Strides count elements.
pub(super) struct Stream {
    size: usize,
    /// The innermost axis, the one around it, and the others from the inside out.
    pub(super) row: Axis<1>,
    pub(super) rows: Axis<1>,
    slabs: Axes<1>,
    /// The lowest and the highest offset.
    reach: [isize; 2],
    /// It has one element for all of several positions, so one chunk serves every block.
    pub(super) is_uniform: bool,
}

/// Where a stream's elements are in one call.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    /// Null for an index, whose elements are their own offsets.
    first: *const u8,
    /// Elements from the first to the buffer's end.
    room: isize,
}

impl Origin {
    pub(super) const INDEX: Self = Self { first: std::ptr::null(), room: 0 };
}

impl Stream {
    pub(super) fn new(size: usize, mut axes: Axes<1>) -> Self {
        let spans = || axes.iter().map(|axis| (axis.size as isize - 1) * axis.strides[0]);
        let reach = [spans().map(|span| span.min(0)).sum(), spans().map(|span| span.max(0)).sum()];
        let (row, rows) = (axes.pop().unwrap_or(Axis::UNIT), axes.pop().unwrap_or(Axis::UNIT));
        axes.reverse();
        Self { size, is_uniform: reach == [0; 2] && row.size > 1, row, rows, slabs: axes, reach }
    }

    #[inline]
    pub(super) fn origin(&self, operand: &Tensor) -> Origin {
        let (len, offset) =
            (operand.storage::<u8>().len() >> self.size.trailing_zeros(), operand.layout.offset);
        let room = len as isize - offset;
        assert!(offset + self.reach[0] >= 0 && self.reach[1] < room);
        Origin { first: operand.first_element(), room }
    }

    pub(super) fn is_contiguous(&self, count: usize) -> bool {
        self.row.size == count && (self.row.strides == [1] || count == 1)
    }

    /// Where the elements start and the size of each, if they lie one after another.
    pub(super) fn span(&self, origin: Origin, count: usize) -> Option<(*const u8, usize)> {
        (self.is_contiguous(count) && !origin.first.is_null()).then_some((origin.first, self.size))
    }

    /// The offset of a row, and its number within its slab.
    #[inline(always)]
    fn locate(&self, row: usize) -> (isize, usize) {
        if self.slabs.is_empty() {
            return (row as isize * self.rows.strides[0], row);
        }
        let (mut slab, inside) = (row / self.rows.size, row % self.rows.size);
        let mut offset = inside as isize * self.rows.strides[0];
        for axis in &self.slabs {
            offset += (slab % axis.size) as isize * axis.strides[0];
            slab /= axis.size;
        }
        (offset, inside)
    }

    /// Makes `count` elements from `position` on readable, in `register` unless they already are.
    ///
    /// # Safety
    /// The positions must exist, and `register` must hold their whole chunks.
    #[inline(always)]
    pub(super) unsafe fn load(
        &self,
        origin: Origin,
        position: usize,
        count: usize,
        register: *mut u8,
    ) -> Port {
        let (mut row, column) = if position < self.row.size {
            (0, position)
        } else {
            (position / self.row.size, position % self.row.size)
        };
        let [stride] = self.row.strides;
        if column + count <= self.row.size {
            let offset = self.locate(row).0 + column as isize * stride;
            // The rest of the last chunk is read and ignored. Only a task that has the whole of a
            // contiguous stream may do that, since another may be writing over it.
            let alone = self.rows.size > 1 || count == self.row.size;
            let readable = count.is_multiple_of(CHUNK)
                || (alone && offset + count.next_multiple_of(CHUNK) as isize <= origin.room);
            if !origin.first.is_null() && (count == 1 || (stride == 1 && readable)) {
                return Port {
                    address: origin.first.wrapping_offset(offset * self.size as isize).cast_mut(),
                    step: CHUNK,
                };
            }
            // SAFETY: the caller's promise.
            unsafe {
                self.copy(origin, offset, 1, 0..if stride == 0 { CHUNK } else { count }, register)
            };
            return Port { address: register, step: if stride == 0 { 0 } else { CHUNK } };
        }
        let mut done = 0;
        while done < count {
            let ((offset, inside), first) = (self.locate(row), if done == 0 { column } else { 0 });
            let columns = first..self.row.size.min(first + count - done);
            let rows = if columns.len() == self.row.size {
                ((count - done) / self.row.size).min(self.rows.size - inside)
            } else {
                1
            };
            // SAFETY: the pieces are consecutive parts of the caller's range.
            unsafe {
                self.copy(origin, offset, rows, columns.clone(), register.add(done * self.size))
            };
            (row, done) = (row + rows, done + rows * columns.len());
        }
        Port { address: register, step: CHUNK }
    }

    /// Copies these columns of `rows` rows of one slab, the first of which is at `offset`.
    ///
    /// # Safety
    /// The elements must exist, and `to` must have room for them.
    #[inline(always)]
    unsafe fn copy(
        &self,
        origin: Origin,
        offset: isize,
        rows: usize,
        columns: Range<usize>,
        to: *mut u8,
    ) {
        let ([stride], [pitch], size) = (self.row.strides, self.rows.strides, self.size as isize);
        let (offset, len) = (offset + columns.start as isize * stride, columns.len());
        // SAFETY: `origin` checked the rows, and the register holds them.
        unsafe {
            if origin.first.is_null() {
                return count_up(
                    std::slice::from_raw_parts_mut(to.cast(), rows * len),
                    len,
                    [offset, pitch, stride].map(|x| x as u32),
                );
            }
            let (rows, row) = (
                Axis { size: rows, strides: [pitch * size, len as isize * size] },
                Axis { size: len, strides: [stride * size, size] },
            );
            copy_block(self.size, origin.first.offset(offset * size), to, &rows, &row);
        }
    }
}

#[inline(never)]
fn count_up(indices: &mut [u32], len: usize, [mut first, pitch, stride]: [u32; 3]) {
    vectorized(
        #[inline(always)]
        || {
            for row in indices.chunks_exact_mut(len) {
                for (index, element) in row.iter_mut().enumerate() {
                    *element = first.wrapping_add((index as u32).wrapping_mul(stride));
                }
                first = first.wrapping_add(pitch);
            }
        },
    );
}
