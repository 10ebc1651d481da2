//! One task of a product: packs a block of the right operand at a time, and takes strips of the
//! left one past it.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use itertools::iproduct;
use smallvec::SmallVec;

use super::pack::{Ahead, Panels, Run, Runs, pack, pair_up};
use super::spare::Spare;
use super::tile::{ROW_PITCH, Tiles};
use super::{DEPTH, Job, Update};
use crate::cpu::copy::prefetch;
use crate::cpu::isa::vectorized;
use crate::cpu::walk::{Walk, position_count};

const BLOCK_BYTES: usize = 256 << 10;
/// The rows that are packed at a time, just before they are first multiplied.
const STRIP: usize = 48;

thread_local! {
    static SCRATCH: RefCell<(Vec<u128>, Ahead)> = RefCell::default();
}

/// Some steps in depth and some columns, of one product of a batch.
struct Block {
    operands: [*const u8; 2],
    result: *mut u8,
    update: Update,
    depth: usize,
    /// In each operand.
    steps: [Runs; 2],
    columns: Range<usize>,
    /// In the right operand.
    sources: Runs,
}

/// A block's columns in the result, in pieces that each lie within one panel.
struct Targets {
    stride: isize,
    pieces: SmallVec<[Run; 32]>,
}

impl Job {
    /// # Safety
    /// The positions must be valid, and this part of the result must be the caller's alone.
    pub(super) unsafe fn task(
        &self,
        batches: Range<usize>,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let Tiles { size, width, .. } = self.tiles;
        let total_depth = position_count(&self.depth[0]);
        let depth = total_depth.div_ceil(total_depth.div_ceil(DEPTH)).next_multiple_of(8);
        let block_width = (BLOCK_BYTES / (depth * size * width)).clamp(1, 32) * width;
        // The odd cache line keeps panels from competing for the same cache sets.
        let spacing = depth * width + 16;
        // Packed rows are kept only for a further block of columns.
        let kept = if columns.len() > block_width { rows.len() } else { STRIP };
        let (left_bytes, right_bytes) =
            (kept * ROW_PITCH * size, block_width / width * spacing * size);
        let strip = |start| Runs::new(&self.rows[0], start..rows.end.min(start + STRIP));
        let strips: SmallVec<[_; 2]> = rows.clone().step_by(STRIP).map(strip).collect();
        let result_rows = Walk::from(&self.rows[1], rows.start).take(rows.len());
        let result_rows: Vec<isize> = result_rows.map(|[offset]| offset * size as isize).collect();
        let blocks =
            Walk::from(&self.batch, batches.start).take(batches.len()).flat_map(|offsets| {
                let end = columns.end;
                let starts = iproduct!(
                    (0..total_depth).step_by(depth),
                    columns.clone().step_by(block_width)
                );
                starts.map(move |(step, column)| {
                    let steps = step..total_depth.min(step + depth);
                    self.block(offsets, steps, column..end.min(column + block_width))
                })
            });
        let (mut blocks, encodings) = (blocks.peekable(), self.operands.map(|it| it.1));
        SCRATCH.with_borrow_mut(|(memory, ahead)| {
            memory.resize(memory.len().max((left_bytes + right_bytes) / 16 + 4), 0);
            let base = memory.as_mut_ptr().cast::<u8>();
            let base = base.wrapping_add(base.addr().wrapping_neg() % 64);
            let right =
                Panels { first: base.wrapping_add(left_bytes), pitch: width, width, spacing };
            while let Some(block) = blocks.next() {
                let Block { operands: [a, b], steps, depth, .. } = &block;
                let (targets, panels) = (self.targets(&block), block.columns.len().div_ceil(width));
                // SAFETY: the task's positions are valid, and `memory` was sized for these blocks.
                unsafe {
                    pack(encodings[1], *b, &steps[1], &block.sources, right);
                    self.pair_up(right.first, panels, spacing, *depth, width);
                    for (index, rows) in result_rows.chunks(STRIP).enumerate() {
                        let left = base.add(index * STRIP % kept * ROW_PITCH * size);
                        let is_new = block.columns.start == columns.start;
                        if is_new {
                            pack(encodings[0], *a, &strips[index], &steps[0], Panels::rows(left));
                            self.pair_up(left, rows.len(), ROW_PITCH, *depth, 1);
                        }
                        match (strips.get(index + 1), blocks.peek()) {
                            (Some(next), _) if is_new => {
                                ahead.expect(*a, encodings[0], [next, &steps[0]])
                            }
                            (None, Some(next)) => {
                                ahead.expect(
                                    next.operands[1],
                                    encodings[1],
                                    [&next.steps[1], &next.sources],
                                );
                            }
                            _ => ahead.clear(),
                        }
                        self.multiply(left, right, &block, rows, &targets, ahead);
                    }
                }
            }
        });
    }

    fn block(&self, offsets: [isize; 3], steps: Range<usize>, columns: Range<usize>) -> Block {
        let operand = |side: usize| {
            let (first, encoding) = self.operands[side];
            first.wrapping_offset(offsets[side] * encoding.size())
        };
        Block {
            operands: [operand(0), operand(1)],
            result: self.result.wrapping_offset(offsets[2] * self.tiles.size as isize),
            update: if steps.start > 0 && self.update == Update::Set {
                Update::Add
            } else {
                self.update
            },
            depth: steps.len(),
            steps: [0, 1].map(|side| Runs::new(&self.depth[side], steps.clone())),
            sources: Runs::new(&self.columns[0], columns.clone()),
            columns,
        }
    }

    fn targets(&self, block: &Block) -> Targets {
        let (runs, mut pieces) =
            (Runs::new(&self.columns[1], block.columns.clone()), SmallVec::new());
        runs.for_each_piece(self.tiles.width, |piece| pieces.push(piece));
        Targets { stride: runs.stride, pieces }
    }

    /// Prepares `count` packed rows or panels, `spacing` elements apart, for the bf16 dot instruction.
    ///
    /// # Safety
    /// That many must be packed from `first` on.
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

    /// Multiplies a packed strip and block into these rows of the result, given by byte offsets.
    ///
    /// # Safety
    /// Both must be packed, and the rows must be the task's own.
    unsafe fn multiply(
        &self,
        left: *const u8,
        right: Panels,
        block: &Block,
        rows: &[isize],
        targets: &Targets,
        ahead: &Ahead,
    ) {
        let Tiles { size, width, by_height, paired } = self.tiles;
        let (&Block { result, update, .. }, columns) = (block, block.columns.len());
        let depth = if paired { block.depth.div_ceil(2) } else { block.depth };
        let mut shares =
            ahead.shares(rows.len().div_ceil(by_height[0].0) * columns.div_ceil(width));
        let (mut row, shift) = (0, width.trailing_zeros());
        while let Some(&(height, kernels)) =
            by_height.iter().find(|(height, _)| row + height <= rows.len())
        {
            let (rows, left) =
                (&rows[row..row + height], left.wrapping_add(row * ROW_PITCH * size));
            let panels = targets.pieces.chunk_by(|a, b| a.start >> shift == b.start >> shift);
            for (panel, pieces) in panels.enumerate() {
                shares.next().into_iter().flatten().for_each(|&line| prefetch(line, 1));
                let filled = width.min(columns - panel * width);
                let (kernel, covered) =
                    if 2 * filled <= width { (kernels[1], width / 2) } else { (kernels[0], width) };
                let right = right.first.wrapping_add(panel * right.spacing * size);
                // SAFETY: the blocks are packed, and the rows and pieces are the task's own.
                unsafe {
                    if pieces[0].len == covered && targets.stride == 1 {
                        let corner = result.offset(pieces[0].offset * size as isize);
                        kernel(depth, left, right, corner, rows.as_ptr(), update);
                        continue;
                    }
                    let tile = |tile, rows| kernel(depth, left, right, tile, rows, update);
                    Spare::new(self.tiles, targets.stride)
                        .update(result, rows, pieces, update, tile);
                }
            }
            row += height;
        }
    }
}
