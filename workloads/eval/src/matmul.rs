//! Batched matrix products over any strides: the engine of dots, convolutions and linear algebra.
//!
//! It follows the usual plan of packing cache-sized blocks and multiplying them in register tiles.
//! It is our own because packing is where operands are rounded to bf16, as an MXU does, at no extra
//! pass over memory. Each sum is taken in one fixed order, whatever the number of threads.
#![allow(unsafe_code)]

mod pack;
mod spare;
#[cfg(test)]
mod tests;
mod tile;
mod vector;

use std::cell::RefCell;
use std::ops::Range;

use tpusim_ir::DType;

use self::pack::{Panels, Runs, pack, pair_up};
use self::spare::Spare;
use self::tile::{ROW_PITCH, Tiles};
use crate::cpu::isa::{Subnormals, vectorized};
use crate::cpu::threads::{for_each_task, thread_count};
use crate::cpu::walk::{Axes, Axis, Walk, coalesce, position_count};

/// The depth and the width of the block of the right operand that stays in the second-level cache.
const DEPTH: usize = 384;
const BLOCK_BYTES: usize = 256 << 10;
/// The most rows that a task packs.
const HEIGHT: usize = 1032;
/// Multiplications that are worth a task.
const TASK_WORK: usize = 1 << 19;

/// How an operand's elements become a tile's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Bf16,
    /// An `f32` that is rounded to bf16.
    RoundedF32,
    Word,
    DoubleWord,
}

impl Encoding {
    fn size(self) -> isize {
        match self {
            Self::Bf16 => 2,
            Self::RoundedF32 | Self::Word => 4,
            Self::DoubleWord => 8,
        }
    }
}

/// What becomes of the result's earlier elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Update {
    Set,
    Add,
    Subtract,
}

/// One product. Strides count elements.
pub(crate) struct Product {
    /// Of the sums: `f32`, `f64`, or an integer of 32 or 64 bits.
    pub(crate) dtype: DType,
    pub(crate) operands: [(*const u8, Encoding); 2],
    pub(crate) result: *mut u8,
    pub(crate) update: Update,
    /// The dimensions of the result, with their strides in the left operand, the right operand and
    /// the result. One along which only one operand moves makes rows or columns; the rest are batches.
    pub(crate) outer: Axes<3>,
    /// The contracted dimensions, with their strides in the operands. None may be empty.
    pub(crate) depth: Axes<2>,
}

impl Product {
    /// # Safety
    /// Every position must be valid, and the result's elements must be distinct from each other and
    /// from the operands'.
    pub(crate) unsafe fn run(self) {
        let bf16 = self
            .operands
            .iter()
            .all(|operand| matches!(operand.1, Encoding::Bf16 | Encoding::RoundedF32));
        let tiles = Tiles::best(self.dtype, bf16 && Subnormals::are_flushed());
        // SAFETY: the caller's promise.
        unsafe { self.run_with(tiles) }
    }

    unsafe fn run_with(self, tiles: Tiles) {
        if position_count(&self.outer) == 0 {
            return;
        }
        let (dtype, job) = (self.dtype, Job::new(self, tiles));
        // SAFETY: the caller's promise.
        if dtype == DType::F32 && unsafe { job.run_as_vector_products() } {
            return;
        }
        let (batches, rows, columns) = (
            position_count(&job.batch),
            position_count(&job.rows[0]),
            position_count(&job.columns[0]),
        );
        let work = rows.next_multiple_of(4)
            * columns.next_multiple_of(tiles.width)
            * (position_count(&job.depth[0]) + 16);
        let batches_per_task = (TASK_WORK / work).max(1);
        let wanted =
            (work / TASK_WORK).min(if batches < 4 * thread_count() { thread_count() } else { 1 });
        let [height, width] = job.task_shape(rows, columns, wanted);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        for_each_task(batches.div_ceil(batches_per_task) * down * across, &|task| {
            let (batch, row, column) = (
                task / (down * across) * batches_per_task,
                task / across % down * height,
                task % across * width,
            );
            // SAFETY: the caller's promise, and tasks own disjoint parts of the result.
            unsafe {
                job.task(
                    batch..batches.min(batch + batches_per_task),
                    row..rows.min(row + height),
                    column..columns.min(column + width),
                )
            };
        });
    }
}

/// A product turned so that the result's columns are its innermost dimension.
struct Job {
    tiles: Tiles,
    operands: [(*const u8, Encoding); 2],
    result: *mut u8,
    update: Update,
    batch: Axes<3>,
    /// In the left operand, and in the result.
    rows: [Axes<1>; 2],
    /// In the right operand, and in the result.
    columns: [Axes<1>; 2],
    /// In each operand.
    depth: [Axes<1>; 2],
}

// SAFETY: tasks only read the operands, and write disjoint parts of the result.
unsafe impl Sync for Job {}

thread_local! {
    static PACKED: RefCell<Vec<u128>> = const { RefCell::new(Vec::new()) };
}

impl Job {
    fn new(
        Product { mut operands, result, update, mut outer, mut depth, .. }: Product,
        tiles: Tiles,
    ) -> Self {
        outer.retain(|axis| axis.size > 1);
        outer.sort_by_key(|axis| std::cmp::Reverse(axis.strides[2].unsigned_abs()));
        let count = |outer: &Axes<3>, still: usize| {
            outer
                .iter()
                .filter(|axis| axis.strides[still] == 0)
                .map(|axis| axis.size)
                .product::<usize>()
        };
        let innermost_is_row =
            outer.last().is_some_and(|axis| axis.strides[0] != 0 && axis.strides[1] == 0);
        let [across, down] =
            if innermost_is_row { [1, 0] } else { [0, 1] }.map(|still| count(&outer, still));
        // Too few columns would leave most of each vector idle, which costs more than scattered stores.
        let narrow =
            4 * across <= tiles.width && down >= tiles.width && position_count(&depth) >= 16;
        if innermost_is_row != narrow {
            operands.swap(0, 1);
            outer.iter_mut().for_each(|axis| axis.strides.swap(0, 1));
            depth.iter_mut().for_each(|axis| axis.strides.swap(0, 1));
        }
        let is_column = |axis: &Axis<3>| axis.strides[0] == 0;
        let is_row = |axis: &Axis<3>| axis.strides[1] == 0 && !is_column(axis);
        let part = |keep: &dyn Fn(&Axis<3>) -> bool, array: usize| {
            coalesce(
                outer
                    .iter()
                    .filter(|axis| keep(axis))
                    .map(|axis| Axis { size: axis.size, strides: [axis.strides[array]] }),
            )
        };
        Self {
            tiles,
            operands,
            result,
            update,
            batch: coalesce(outer.iter().copied().filter(|axis| !is_row(axis) && !is_column(axis))),
            rows: [0, 2].map(|array| part(&is_row, array)),
            columns: [1, 2].map(|array| part(&is_column, array)),
            depth: [0, 1].map(|array| {
                coalesce(
                    depth
                        .iter()
                        .map(|axis| Axis { size: axis.size, strides: [axis.strides[array]] }),
                )
            }),
        }
    }

    /// Cuts the result into a multiple of `wanted` blocks, as square as can be: each task packs the
    /// rows and the columns that it needs.
    fn task_shape(&self, rows: usize, columns: usize, wanted: usize) -> [usize; 2] {
        let (mut down, mut across) = (rows.div_ceil(HEIGHT), 1);
        while down * across < wanted
            || (down * across < 4 * wanted && (down * across) % wanted != 0)
        {
            if rows / down >= columns / across { down += 1 } else { across += 1 }
        }
        [
            rows.div_ceil(down).next_multiple_of(self.tiles.by_height[0].0),
            columns.div_ceil(across).next_multiple_of(self.tiles.width),
        ]
    }

    unsafe fn task(&self, batches: Range<usize>, rows: Range<usize>, columns: Range<usize>) {
        let Tiles { size, width, .. } = self.tiles;
        let total_depth = position_count(&self.depth[0]);
        let depth = total_depth.div_ceil(total_depth.div_ceil(DEPTH)).next_multiple_of(8);
        let block_width = (BLOCK_BYTES / (depth * size * width)).clamp(1, 32) * width;
        // The odd cache line keeps panels from competing for the same cache sets.
        let spacing = depth * width + 16;
        let (left_bytes, right_bytes) =
            (rows.len() * ROW_PITCH * size, block_width / width * spacing * size);
        let left_rows = Runs::new(&self.rows[0], rows.clone());
        let result_rows: Vec<isize> = Walk::from(&self.rows[1], rows.start)
            .take(rows.len())
            .map(|[offset]| offset * size as isize)
            .collect();
        PACKED.with_borrow_mut(|memory| {
            memory.resize(memory.len().max((left_bytes + right_bytes) / 16 + 4), 0);
            let base = memory.as_mut_ptr().cast::<u8>();
            let left = Panels::rows(base.wrapping_add(base.addr().wrapping_neg() % 64));
            let right =
                Panels { first: left.first.wrapping_add(left_bytes), pitch: width, width, spacing };
            for offsets in Walk::from(&self.batch, batches.start).take(batches.len()) {
                let [a, b] = [0, 1].map(|side| {
                    self.operands[side]
                        .0
                        .wrapping_offset(offsets[side] * self.operands[side].1.size())
                });
                let result = self.result.wrapping_offset(offsets[2] * size as isize);
                for first in (0..total_depth).step_by(depth) {
                    let steps = first..total_depth.min(first + depth);
                    let [left_steps, right_steps] =
                        [0, 1].map(|side| Runs::new(&self.depth[side], steps.clone()));
                    let update = if first > 0 && self.update == Update::Set {
                        Update::Add
                    } else {
                        self.update
                    };
                    // SAFETY: the task's positions are valid, and `memory` was sized for these blocks.
                    unsafe {
                        pack(self.operands[0].1, a, &left_rows, &left_steps, left);
                        self.pair_up(left.first, rows.len(), ROW_PITCH, steps.len(), 1);
                        for column in columns.clone().step_by(block_width) {
                            let block = column..columns.end.min(column + block_width);
                            pack(
                                self.operands[1].1,
                                b,
                                &right_steps,
                                &Runs::new(&self.columns[0], block.clone()),
                                right,
                            );
                            self.pair_up(
                                right.first,
                                block.len().div_ceil(width),
                                spacing,
                                steps.len(),
                                width,
                            );
                            self.multiply(
                                left,
                                right,
                                steps.len(),
                                result,
                                &result_rows,
                                block,
                                update,
                            );
                        }
                    }
                }
            }
        });
    }

    /// Prepares `count` packed rows or panels, `spacing` elements apart, for the bf16 dot instruction.
    unsafe fn pair_up(
        &self,
        first: *mut u8,
        count: usize,
        spacing: usize,
        depth: usize,
        step: usize,
    ) {
        if self.tiles.paired {
            // SAFETY: the caller packed this many.
            let blocks =
                unsafe { std::slice::from_raw_parts_mut(first.cast::<u32>(), count * spacing) };
            vectorized(
                #[inline(always)]
                || {
                    for block in blocks.chunks_exact_mut(spacing) {
                        pair_up(block, depth, step)
                    }
                },
            );
        }
    }

    /// Multiplies the packed blocks into these rows, given by byte offsets, and columns of the result.
    #[allow(clippy::too_many_arguments)]
    unsafe fn multiply(
        &self,
        left: Panels,
        right: Panels,
        depth: usize,
        result: *mut u8,
        rows: &[isize],
        columns: Range<usize>,
        update: Update,
    ) {
        let Tiles { size, width, by_height, paired } = self.tiles;
        let depth = if paired { depth.div_ceil(2) } else { depth };
        let targets = Runs::new(&self.columns[1], columns.clone());
        let mut pieces = smallvec::SmallVec::<[_; 32]>::new();
        targets.for_each_piece(width, |piece| pieces.push(piece));
        let mut row = 0;
        while let Some(&(height, kernels)) =
            by_height.iter().find(|(height, _)| row + height <= rows.len())
        {
            let (rows, left) =
                (&rows[row..row + height], left.first.wrapping_add(row * ROW_PITCH * size));
            let shift = width.trailing_zeros();
            for (panel, pieces) in
                pieces.chunk_by(|a, b| a.start >> shift == b.start >> shift).enumerate()
            {
                let filled = width.min(columns.len() - panel * width);
                let (kernel, covered) =
                    if 2 * filled <= width { (kernels[1], width / 2) } else { (kernels[0], width) };
                let right = right.first.wrapping_add(panel * right.spacing * size);
                // SAFETY: the blocks are packed, and the rows and pieces are the task's own.
                unsafe {
                    if pieces[0].len == covered && targets.stride == 1 {
                        kernel(
                            depth,
                            left,
                            right,
                            result.offset(pieces[0].offset * size as isize),
                            rows.as_ptr(),
                            update,
                        );
                        continue;
                    }
                    Spare::new(self.tiles, targets.stride).update(
                        result,
                        rows,
                        pieces,
                        update,
                        |tile, rows| kernel(depth, left, right, tile, rows, update),
                    );
                }
            }
            row += height;
        }
    }
}
