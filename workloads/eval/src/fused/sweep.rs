//! Runs a fusion's instructions over all its elements, a block at a time, on several threads.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use smallvec::SmallVec;

use super::machine::{CHUNK, Port};
use super::nest::Schedule;
use super::stream::{Origin, Stream};
use super::{Code, Monoid};
use crate::cpu::copy::prefetch_all;
use crate::cpu::threads::{Shared, for_each_task};
use crate::error::Result;
use crate::tensor::Tensor;

/// What a block's registers may take of the first-level cache.
const CACHE_BYTES: usize = 24 << 10;
/// Elements times instructions that are worth a task.
const TASK_WORK: usize = 128 << 10;

/// Rows at least this long are blocks of their own, so that they are read where they lie.
const LONG_ROW: usize = 256;

/// Arrays of fewer elements are likely to be in a near cache.
const FAR: usize = 32 << 10;

/// One call of a fusion.
pub(super) struct Sweep<'a> {
    code: &'a Code,
    schedule: &'a Schedule,
    origins: SmallVec<[Origin; 6]>,
    /// Each has room for every position.
    targets: SmallVec<[*mut u8; 4]>,
    /// Whether a target is also a source.
    in_place: bool,
    /// The start and the element size of each large array that is visited in order.
    far: SmallVec<[(*const u8, usize); 8]>,
}

// SAFETY: tasks read the streams, and write the targets only at their own positions. A stream that
// is also a target is contiguous, so it too is read only at a task's own positions.
unsafe impl Sync for Sweep<'_> {}

thread_local! {
    static REGISTERS: RefCell<Vec<u128>> = const { RefCell::new(Vec::new()) };
}

/// The most elements in a block: a power of two.
pub(super) fn block_len(code: &Code, streams: &[Stream]) -> usize {
    let blocks =
        code.temporaries + streams.iter().filter(|stream| stream.row.size > 1).count().min(8) + 1;
    (CACHE_BYTES / (blocks * 4)).next_power_of_two().clamp(1024, 4096) / 2
        * (4 / code.widest.min(4))
}

impl<'a> Sweep<'a> {
    #[inline]
    pub(super) fn new(code: &'a Code, schedule: &'a Schedule, operands: &[Tensor]) -> Self {
        let mut sweep = Self {
            code,
            schedule,
            origins: SmallVec::new(),
            targets: SmallVec::new(),
            in_place: false,
            far: SmallVec::new(),
        };
        for (source, stream) in schedule.streams.iter().enumerate() {
            sweep
                .origins
                .push(operands.get(source).map_or(Origin::INDEX, |operand| stream.origin(operand)));
        }
        if sweep.looks_ahead() {
            let spans = schedule.streams.iter().zip(&sweep.origins);
            sweep.far = spans.filter_map(|(it, &origin)| it.span(origin, schedule.count)).collect();
        }
        sweep
    }

    /// A lone instruction streams, and the processor looks ahead by itself.
    fn looks_ahead(&self) -> bool {
        self.schedule.count >= FAR && self.code.instructions.len() > 1
    }

    pub(super) fn add_target(&mut self, first: *mut u8, is_source: bool) {
        if self.looks_ahead() && !is_source {
            self.far.push((first, self.code.stores[self.targets.len()].host_bytes()));
        }
        self.targets.push(first);
        self.in_place |= is_source;
    }

    pub(super) fn map(&self) {
        let (count, task_len) = (self.schedule.count, self.task_len());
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

    /// Like `map`, and returns the totals along the reduced dimensions.
    pub(super) fn reduce(&self, monoid: &Monoid) -> Result<Tensor> {
        let ([outer, reduced, inner], task_len, size) =
            (self.schedule.groups, self.task_len(), monoid.class.host_bytes());
        // A task takes whole slabs, or some rows of one slab, or some columns of those.
        let slabs = (task_len / (reduced * inner)).max(1);
        let width = if inner >= 4096 { 2048 } else { inner };
        let depth = (task_len / width).max(64).min(reduced);
        let (pieces, strips) = (reduced.div_ceil(depth), inner.div_ceil(width));
        let slabs = if pieces * strips == 1 { slabs } else { 1 };
        let mut totals = Tensor::filled(monoid.class, outer * pieces * inner, monoid.identity)?;
        let shared = Shared::new(totals.first_element_mut());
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
        let mut combined = Tensor::filled(monoid.class, outer * inner, monoid.identity)?;
        (monoid.reduce)(combined.elements_mut(), totals.elements(), pieces, inner);
        Ok(combined)
    }

    fn task_len(&self) -> usize {
        let steps = self.code.instructions.len() + self.origins.len() + 1;
        (TASK_WORK >> steps.ilog2()).max(2048) * (4 / self.code.widest.min(4))
    }

    /// Computes the positions in `ranges`, and hands each block of the reduced value to `fold`.
    fn visit(
        &self,
        ranges: &mut dyn Iterator<Item = Range<usize>>,
        fold: &mut dyn FnMut(Port, usize),
    ) {
        let (code, block_len) = (self.code, self.schedule.block_len);
        let (sources, stores) = (self.origins.len(), self.targets.len());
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
            let mut ports = SmallVec::<[Port; 32]>::new();
            (0..sources + stores).for_each(|index| ports.push(register(index)));
            for &start in &code.constants {
                ports.push(Port {
                    address: code.constant_chunks[start..].as_ptr().cast_mut().cast(),
                    step: 0,
                });
            }
            (0..code.temporaries).for_each(|index| ports.push(register(sources + stores + index)));
            for (index, stream) in
                self.schedule.streams.iter().enumerate().filter(|it| it.1.is_uniform)
            {
                // SAFETY: the first position exists, and a register holds a chunk.
                ports[index] =
                    unsafe { stream.load(self.origins[index], 0, 2, register(index).address) };
            }
            let rows = self
                .schedule
                .streams
                .iter()
                .filter(|stream| stream.rows.size > 1)
                .map(|stream| stream.row.size);
            let row = rows.filter(|&row| row >= LONG_ROW).min();
            for range in ranges {
                let mut position = range.start;
                while position < range.end {
                    let rest = range.end - position;
                    // Only a block that ends inside a chunk has to pass through registers.
                    let count =
                        if rest > 8 * CHUNK { block_len.min(rest - rest % CHUNK) } else { rest };
                    let count = row.map_or(count, |row| count.min(row - position % row));
                    // What spills over a block's end is harmless if this task writes it later.
                    let direct = count == 1
                        || count.is_multiple_of(CHUNK)
                        || (!self.in_place && count.next_multiple_of(CHUNK) <= rest);
                    // SAFETY: the positions exist, and registers hold a block of the widest element.
                    unsafe { self.block(&mut ports, position..position + count, direct, register) };
                    if let Some(reduced) = code.reduced {
                        fold(ports[reduced], count);
                    }
                    position += count;
                }
            }
        });
    }

    /// # Safety
    /// The positions must be this task's own, and each register must hold their whole chunks.
    #[inline(always)]
    unsafe fn block(
        &self,
        ports: &mut [Port],
        positions: Range<usize>,
        direct: bool,
        register: impl Fn(usize) -> Port,
    ) {
        let (position, count) = (positions.start, positions.len());
        let stores = || self.targets.iter().zip(&self.code.stores).zip(self.origins.len()..);
        // SAFETY: the caller's promise. Each port holds whole chunks unless `count` is 1.
        unsafe {
            for (index, (stream, &origin)) in
                self.schedule.streams.iter().zip(&self.origins).enumerate()
            {
                if !stream.is_uniform {
                    ports[index] = stream.load(origin, position, count, register(index).address);
                }
            }
            for ((target, dtype), port) in stores() {
                ports[port].address = if direct {
                    target.add(position * dtype.host_bytes())
                } else {
                    register(port).address
                };
            }
            // The next block comes from memory a piece at a time, while this one is worked on.
            let piece = match self.far.is_empty() {
                true => 0,
                false => count.div_ceil(self.code.instructions.len()).next_multiple_of(16),
            };
            for (index, instruction) in self.code.instructions.iter().enumerate() {
                for &(first, size) in self.far.iter().take_while(|_| index * piece < count) {
                    let next = first.wrapping_add((positions.end + index * piece) * size);
                    prefetch_all(next, piece * size);
                }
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
