//! Batched matrix products over any strides: the engine of dots, convolutions and linear algebra.
//!
//! It follows the usual plan of packing cache-sized blocks and multiplying them in register tiles.
//! It is our own because packing is where operands are rounded to bf16, as an MXU does, at no extra
//! pass over memory. Each sum is taken in one fixed order, whatever the number of threads.
#![allow(unsafe_code)]

mod blocks;
mod pack;
mod spare;
#[cfg(test)]
mod tests;
mod tile;
mod vector;

use tpusim_ir::DType;

use self::tile::Tiles;
use crate::cpu::isa::Subnormals;
use crate::cpu::threads::{for_each_task, thread_count};
use crate::cpu::walk::{Axes, Axis, coalesce, position_count};

/// Of the block of the right operand that stays in the second-level cache.
const DEPTH: usize = 384;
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
    /// That of [`Job::run`].
    pub(crate) unsafe fn run(self) {
        // SAFETY: the caller's promise.
        unsafe { self.prepare().run() }
    }

    pub(crate) fn prepare(self) -> Job {
        let bf16 = self
            .operands
            .iter()
            .all(|operand| matches!(operand.1, Encoding::Bf16 | Encoding::RoundedF32));
        let tiles = Tiles::best(self.dtype, bf16 && Subnormals::are_flushed());
        Job::new(self, tiles)
    }
}

/// A product turned so that the result's columns are its innermost dimension.
pub(crate) struct Job {
    dtype: DType,
    is_empty: bool,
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

impl Job {
    fn new(
        Product { dtype, mut operands, result, update, mut outer, mut depth }: Product,
        tiles: Tiles,
    ) -> Self {
        let is_empty = position_count(&outer) == 0;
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
            dtype,
            is_empty,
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

    /// # Safety
    /// Every position must be valid, and the result's elements must be distinct from each other and
    /// from the operands'.
    pub(crate) unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        if self.is_empty || (self.dtype == DType::F32 && unsafe { self.run_as_vector_products() }) {
            return;
        }
        let (batches, rows, columns) = (
            position_count(&self.batch),
            position_count(&self.rows[0]),
            position_count(&self.columns[0]),
        );
        let work = rows.next_multiple_of(4)
            * columns.next_multiple_of(self.tiles.width)
            * (position_count(&self.depth[0]) + 16);
        let batches_per_task = (TASK_WORK / work).max(1);
        let wanted =
            (work / TASK_WORK).min(if batches < 4 * thread_count() { thread_count() } else { 1 });
        let [height, width] = self.task_shape(rows, columns, wanted);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(width));
        for_each_task(batches.div_ceil(batches_per_task) * down * across, &|task| {
            let (batch, row, column) = (
                task / (down * across) * batches_per_task,
                task / across % down * height,
                task % across * width,
            );
            // SAFETY: the caller's promise, and tasks own disjoint parts of the result.
            unsafe {
                self.task(
                    batch..batches.min(batch + batches_per_task),
                    row..rows.min(row + height),
                    column..columns.min(column + width),
                )
            };
        });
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
}
