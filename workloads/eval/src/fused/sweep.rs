//! Runs a fusion's instructions over all its elements, a block at a time, on several threads.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use smallvec::SmallVec;

use super::machine::{CHUNK, Port};
use super::{Code, Monoid};
use crate::cpu::copy::{copy_rows, fits};
use crate::cpu::isa::vectorized;
use crate::cpu::threads::for_each_task;
use crate::cpu::walk::{Axes, Axis, Walk};
use crate::error::Result;
use crate::tensor::Tensor;

/// What a block's registers may take of the first-level cache.
const CACHE_BYTES: usize = 24 << 10;
/// Elements times instructions that are worth a task.
const TASK_WORK: usize = 128 << 10;

/// One source's elements in visiting order.
pub(super) struct Stream {
    /// Null for an index, whose elements are their own offsets.
    first: *const u8,
    size: usize,
    outer: Axes<1>,
    row: Axis<1>,
}

impl Stream {
    pub(super) fn new(operand: Option<&Tensor>, mut axes: Axes<1>) -> Self {
        let (first, size) = operand.map_or((std::ptr::null(), 4), |operand| {
            let (storage, size, offset) =
                (operand.storage::<u8>(), operand.element_size(), operand.layout.offset as usize);
            assert!(fits(&axes, 0, offset, 1, storage.len() >> size.trailing_zeros()));
            (storage[offset * size..].as_ptr(), size)
        });
        Self { first, size, row: axes.pop().unwrap_or(Axis::UNIT), outer: axes }
    }

    pub(super) fn is_contiguous(&self, count: usize) -> bool {
        self.row.size == count && (self.row.strides == [1] || count == 1)
    }

    /// Makes `count` elements from `position` on readable, in `register` unless they already are.
    ///
    /// # Safety
    /// The positions must exist, and `register` must hold their whole chunks.
    #[inline(always)]
    unsafe fn load(&self, position: usize, count: usize, register: *mut u8) -> Port {
        let (row, column) = if self.outer.is_empty() {
            (0, position)
        } else {
            (position / self.row.size, position % self.row.size)
        };
        let mut rows = Walk::from(&self.outer, row);
        let [stride] = self.row.strides;
        let in_one_row = column + count <= self.row.size;
        if in_one_row
            && !self.first.is_null()
            && (count == 1 || (stride == 1 && count.is_multiple_of(CHUNK)))
        {
            let address = self
                .first
                .wrapping_offset((rows.offsets[0] + column as isize * stride) * self.size as isize);
            return Port { address: address.cast_mut(), step: CHUNK };
        }
        // SAFETY: the pieces are consecutive parts of the caller's range.
        unsafe {
            if in_one_row && stride == 0 {
                self.copy(&mut rows, 1, 0..CHUNK, register);
                return Port { address: register, step: 0 };
            }
            let head = if column == 0 { 0 } else { count.min(self.row.size - column) };
            let (whole, tail) = ((count - head) / self.row.size, (count - head) % self.row.size);
            self.copy(&mut rows, 1, column..column + head, register);
            self.copy(&mut rows, whole, 0..self.row.size, register.add(head * self.size));
            self.copy(&mut rows, 1, 0..tail, register.add((count - tail) * self.size));
        }
        Port { address: register, step: CHUNK }
    }

    /// Copies these columns of the next `count` rows.
    unsafe fn copy(&self, rows: &mut Walk<1>, count: usize, columns: Range<usize>, to: *mut u8) {
        if count == 0 || columns.is_empty() {
            return;
        }
        let ([stride], size, len) = (self.row.strides, self.size as isize, columns.len());
        let (skipped, mut written) = (columns.start as isize * stride, 0);
        let mut next = || {
            let offsets = [rows.offsets[0] + skipped, written];
            rows.advance();
            written += len as isize;
            offsets
        };
        if self.first.is_null() {
            return vectorized(
                #[inline(always)]
                || {
                    for [first, place] in (0..count).map(|_| next()) {
                        // SAFETY: the register holds `count` rows.
                        let row = unsafe {
                            std::slice::from_raw_parts_mut(to.cast::<u32>().offset(place), len)
                        };
                        for (index, element) in (0u32..).zip(row) {
                            *element =
                                (first as u32).wrapping_add(index.wrapping_mul(stride as u32));
                        }
                    }
                },
            );
        }
        let row = Axis { size: len, strides: [stride * size, size] };
        // SAFETY: `new` checked the rows, and the register holds `count` of them.
        unsafe {
            copy_rows(self.size, self.first, to, row, count, &mut || {
                next().map(|offset| offset * size)
            })
        };
    }
}

/// One call of a fusion. Each target has room for every position.
pub(super) struct Sweep<'a> {
    pub(super) code: &'a Code,
    pub(super) streams: &'a [Stream],
    pub(super) targets: &'a [*mut u8],
}

// SAFETY: tasks read the streams, and write the targets only at their own positions. A stream that
// is also a target is contiguous, so it too is read only at a task's own positions.
unsafe impl Sync for Sweep<'_> {}

thread_local! {
    static REGISTERS: RefCell<Vec<u128>> = const { RefCell::new(Vec::new()) };
}

impl Sweep<'_> {
    pub(super) fn map(&self, count: usize) {
        let task_len = self.task_len();
        if count < 2 * task_len {
            return self.visit(&mut std::iter::once(0..count), &mut |_, _| {});
        }
        for_each_task(count.div_ceil(task_len), &|task| {
            self.visit(
                &mut std::iter::once(task * task_len..count.min((task + 1) * task_len)),
                &mut |_, _| {},
            );
        });
    }

    /// Like `map` over `[outer, reduced, inner]`, and returns the totals along the middle.
    pub(super) fn reduce(
        &self,
        monoid: &Monoid,
        [outer, reduced, inner]: [usize; 3],
    ) -> Result<Tensor> {
        let (task_len, size) = (self.task_len(), monoid.class.host_bytes());
        // A task takes whole slabs, or some rows of one slab, or some columns of those.
        let slabs = (task_len / (reduced * inner)).max(1);
        let width = if inner >= 4096 { 2048 } else { inner };
        let depth = (task_len / width).max(64).min(reduced);
        let (pieces, strips) = (reduced.div_ceil(depth), inner.div_ceil(width));
        let slabs = if pieces * strips == 1 { slabs } else { 1 };
        let mut totals =
            Tensor::splat(monoid.class, &[outer * pieces * inner], monoid.identity)?.copy()?;
        let shared = crate::cpu::threads::Shared::new(totals.first_element_mut());
        for_each_task(outer.div_ceil(slabs) * pieces * strips, &|task| {
            let (slab, piece, column) =
                (task / (pieces * strips) * slabs, task / strips % pieces, task % strips * width);
            let (slabs, depth_here, width_here) = (
                slabs.min(outer - slab),
                depth.min(reduced - piece * depth),
                width.min(inner - column),
            );
            let start = (slab * reduced + piece * depth) * inner + column;
            // SAFETY: these totals exist and belong to this task alone.
            let totals = unsafe {
                std::slice::from_raw_parts_mut(
                    shared.get().add(((slab * pieces + piece) * inner + column) * size),
                    slabs * width_here * size,
                )
            };
            let (ranges, len) = if strips == 1 {
                (1, slabs * depth_here * inner)
            } else {
                (depth_here, width_here)
            };
            let mut ranges = (0..ranges).map(|row| start + row * inner..start + row * inner + len);
            let mut fold = Fold { monoid, totals, depth: depth_here, width: width_here, done: 0 };
            self.visit(&mut ranges, &mut |port, count| {
                let pieces = (0..count).step_by(if port.step == 0 { CHUNK } else { count });
                for len in pieces
                    .map(|start| if port.step == 0 { CHUNK.min(count - start) } else { count })
                {
                    // SAFETY: a port holds its block, or one chunk that stands for each of them.
                    fold.take(unsafe { std::slice::from_raw_parts(port.address, len * size) });
                }
            });
        });
        if pieces == 1 {
            return Ok(totals);
        }
        let mut combined =
            Tensor::splat(monoid.class, &[outer * inner], monoid.identity)?.copy()?;
        (monoid.reduce)(combined.elements_mut(), totals.elements(), pieces, inner);
        Ok(combined)
    }

    fn task_len(&self) -> usize {
        let steps = self.code.instructions.len() + self.streams.len() + 1;
        (TASK_WORK >> steps.ilog2()).max(2048)
    }

    /// Elements in a block: a power of two, and no more than a long row, so that rows are read
    /// where they lie.
    fn block_len(&self) -> usize {
        let blocks = self.code.temporaries
            + self.streams.iter().filter(|stream| stream.row.size > 1).count().min(8)
            + 1;
        let budget = CACHE_BYTES >> (blocks * self.code.widest).next_power_of_two().ilog2();
        let rows = self
            .streams
            .iter()
            .filter(|stream| !stream.outer.is_empty())
            .map(|stream| 1 << stream.row.size.trailing_zeros());
        rows.filter(|&row| row >= 256).fold(budget.next_power_of_two().clamp(256, 2048), usize::min)
    }

    /// Computes the positions in `ranges`, and hands each block of the reduced value to `fold`.
    fn visit(
        &self,
        ranges: &mut dyn Iterator<Item = Range<usize>>,
        fold: &mut dyn FnMut(Port, usize),
    ) {
        let (code, block_len) = (self.code, self.block_len());
        let (sources, stores) = (self.streams.len(), self.targets.len());
        // The odd cache line keeps registers from competing for the same cache sets.
        let register_bytes = block_len * code.widest + 64;
        REGISTERS.with_borrow_mut(|memory| {
            let needed = (sources + stores + code.temporaries) * register_bytes / 16 + 4;
            if memory.len() < needed {
                memory.resize(needed, 0);
            }
            let base = memory.as_mut_ptr().cast::<u8>();
            let base = base.wrapping_add(base.addr().wrapping_neg() % 64);
            let register = |index: usize| Port {
                address: base.wrapping_add(index * register_bytes),
                step: CHUNK,
            };
            let mut ports: SmallVec<[Port; 24]> = (0..sources + stores).map(register).collect();
            ports.extend(code.constants.iter().map(|&start| Port {
                address: code.constant_chunks[start..].as_ptr().cast_mut().cast(),
                step: 0,
            }));
            ports.extend((0..code.temporaries).map(|index| register(sources + stores + index)));
            for range in ranges {
                let mut position = range.start;
                while position < range.end {
                    let rest = range.end - position;
                    // Only a block that ends inside a chunk has to pass through registers.
                    let count =
                        if rest > 8 * CHUNK { block_len.min(rest - rest % CHUNK) } else { rest };
                    // SAFETY: the positions exist, and registers hold a block of the widest element.
                    unsafe { self.block(&mut ports, position, count, register) };
                    if let Some(reduced) = code.reduced {
                        fold(ports[reduced], count);
                    }
                    position += count;
                }
            }
        });
    }

    #[inline(always)]
    unsafe fn block(
        &self,
        ports: &mut [Port],
        position: usize,
        count: usize,
        register: impl Fn(usize) -> Port,
    ) {
        let direct = count == 1 || count.is_multiple_of(CHUNK);
        let stores = || self.targets.iter().zip(&self.code.stores).zip(self.streams.len()..);
        // SAFETY: the caller's promise. Each port holds whole chunks unless `count` is 1.
        unsafe {
            for (index, stream) in self.streams.iter().enumerate() {
                ports[index] = stream.load(position, count, register(index).address);
            }
            for ((target, dtype), port) in stores() {
                ports[port].address = if direct {
                    target.add(position * dtype.host_bytes())
                } else {
                    register(port).address
                };
            }
            for instruction in &self.code.instructions {
                (instruction.kernel)(instruction, ports.as_ptr(), count);
            }
            for ((target, dtype), port) in stores().filter(|_| !direct) {
                target
                    .add(position * dtype.host_bytes())
                    .copy_from_nonoverlapping(ports[port].address, count * dtype.host_bytes());
            }
        }
    }
}

/// Folds slabs of `depth` rows and `width` columns as their elements arrive, in any pieces.
struct Fold<'a> {
    monoid: &'a Monoid,
    totals: &'a mut [u8],
    depth: usize,
    width: usize,
    done: usize,
}

impl Fold<'_> {
    fn take(&mut self, mut bytes: &[u8]) {
        let (size, slab_len) = (self.monoid.class.host_bytes(), self.depth * self.width);
        while !bytes.is_empty() {
            let (count, slab, inside) =
                (bytes.len() >> size.trailing_zeros(), self.done / slab_len, self.done % slab_len);
            let column = inside % self.width;
            let [slabs, rows, columns] = if column != 0 || count < self.width {
                [1, 1, count.min(self.width - column)]
            } else if inside != 0 || count < slab_len {
                [1, count.min(slab_len - inside) / self.width, self.width]
            } else {
                [count / slab_len, self.depth, self.width]
            };
            let (now, later) = bytes.split_at(slabs * rows * columns * size);
            (self.monoid.reduce)(
                &mut self.totals[(slab * self.width + column) * size..][..slabs * columns * size],
                now,
                rows,
                columns,
            );
            (bytes, self.done) = (later, self.done + slabs * rows * columns);
        }
    }
}
