//! Products of a matrix and a vector in `f32`. Each element of the matrix is used once, so it is
//! read where it lies and never packed.
#![allow(unsafe_code)]

use super::{Encoding, Job, Update};
use crate::cpu::isa::vectorized;
use crate::cpu::threads::for_each_task;
use crate::cpu::walk::{Axis, Walk, position_count};

/// Elements of the matrix that are worth a task.
const TASK_LEN: usize = 1 << 16;
/// Sums that are computed together.
const STRIP: usize = 1024;

/// `count` sums of `depth` terms.
struct Shape {
    count: usize,
    depth: usize,
    /// The matrix's strides from sum to sum, and from term to term. One of them is 1.
    matrix: [isize; 2],
    result_stride: isize,
}

impl Job {
    /// Runs the product if it is of this kind, and says whether it did.
    pub(super) unsafe fn run_as_vector_product(&self) -> bool {
        let (side, free) = match (&self.rows[0][..], &self.columns[0][..]) {
            ([], _) => (1, &self.columns),
            (_, []) => (0, &self.rows),
            _ => return false,
        };
        let single = |axes: &[Axis<1>]| {
            (axes.len() <= 1).then(|| axes.first().copied().unwrap_or(Axis::UNIT))
        };
        let [Some(sums), Some(results), Some(terms), Some(factors)] =
            [&free[0], &free[1], &self.depth[side], &self.depth[1 - side]].map(|axes| single(axes))
        else {
            return false;
        };
        let shape = Shape {
            count: sums.size,
            depth: terms.size,
            matrix: [sums.strides[0], terms.strides[0]],
            result_stride: results.strides[0],
        };
        if self.operands.iter().any(|operand| operand.1 != Encoding::Word)
            || !shape.matrix.contains(&1)
        {
            return false;
        }
        let width = (TASK_LEN / shape.depth)
            .clamp(if shape.matrix[1] == 1 { 4 } else { STRIP / 2 }, STRIP)
            .next_multiple_of(4);
        let (batches, strips, per_task) = (
            position_count(&self.batch),
            shape.count.div_ceil(width),
            (TASK_LEN / (shape.count * shape.depth)).max(1),
        );
        for_each_task(batches.div_ceil(per_task) * strips, &|task| {
            let (batch, first, mut gathered) =
                (task / strips * per_task, task % strips * width, Vec::new());
            for offsets in Walk::from(&self.batch, batch).take(per_task.min(batches - batch)) {
                // SAFETY: the caller's promise, and tasks own disjoint sums.
                unsafe {
                    let [matrix, vector] = [side, 1 - side]
                        .map(|side| self.operands[side].0.cast::<f32>().offset(offsets[side]));
                    if factors.strides != [1] {
                        gathered = (0..shape.depth as isize)
                            .map(|term| vector.offset(term * factors.strides[0]).read())
                            .collect();
                    }
                    let vector = if gathered.is_empty() {
                        std::slice::from_raw_parts(vector, shape.depth)
                    } else {
                        &gathered
                    };
                    let result = self
                        .result
                        .cast::<f32>()
                        .offset(offsets[2] + first as isize * shape.result_stride);
                    shape.strip(
                        matrix.offset(first as isize * shape.matrix[0]),
                        vector,
                        width.min(shape.count - first),
                        result,
                        self.update,
                    );
                }
            }
        });
        true
    }
}

impl Shape {
    unsafe fn strip(
        &self,
        matrix: *const f32,
        vector: &[f32],
        count: usize,
        result: *mut f32,
        update: Update,
    ) {
        let mut sums = [0.0; STRIP];
        let [sum_pitch, term_pitch] = self.matrix;
        vectorized(
            #[inline(always)]
            || {
                // SAFETY: the caller's promise.
                unsafe {
                    if term_pitch == 1 {
                        for (first, four) in (0..count).step_by(4).zip(sums.as_chunks_mut().0) {
                            // A row past the last one repeats it.
                            let row = |step: usize| {
                                matrix.offset((first + step).min(count - 1) as isize * sum_pitch)
                            };
                            *four = inner_products([row(0), row(1), row(2), row(3)], vector);
                        }
                        return;
                    }
                    let ((eights, rest), mut line) = (vector.as_chunks::<8>(), matrix);
                    for &factors in eights {
                        line = add_lines(&mut sums[..count], line, term_pitch, factors);
                    }
                    for &factor in rest {
                        line = add_lines(&mut sums[..count], line, term_pitch, [factor]);
                    }
                }
            },
        );
        for (index, &sum) in sums[..count].iter().enumerate() {
            // SAFETY: the caller's promise.
            let place = unsafe { &mut *result.offset(index as isize * self.result_stride) };
            *place = match update {
                Update::Set => sum,
                Update::Add => *place + sum,
                Update::Subtract => *place - sum,
            };
        }
    }
}

#[inline(always)]
unsafe fn multiply_add(from: *const f32, factors: [f32; 8], mut sums: [f32; 8]) -> [f32; 8] {
    // SAFETY: the caller's promise.
    let eight = unsafe { from.cast::<[f32; 8]>().read() };
    for lane in 0..8 {
        sums[lane] = eight[lane].mul_add(factors[lane], sums[lane]);
    }
    sums
}

/// Each row must be as long as the vector.
#[inline(always)]
unsafe fn inner_products(rows: [*const f32; 4], vector: &[f32]) -> [f32; 4] {
    let ((chunks, rest), mut partial) = (vector.as_chunks::<8>(), [[0.0; 8]; 4]);
    for (index, &chunk) in chunks.iter().enumerate() {
        for (sums, row) in partial.iter_mut().zip(&rows) {
            // SAFETY: the caller's promise.
            *sums = unsafe { multiply_add(row.add(8 * index), chunk, *sums) };
        }
    }
    // Left in sight, the last steps keep the compiler from vectorizing the loop well.
    let (partial, mut totals) = (std::hint::black_box(partial), [0.0; 4]);
    for (total, (&[a, b, c, d, e, f, g, h], row)) in
        totals.iter_mut().zip(partial.iter().zip(&rows))
    {
        *total = ((a + e) + (c + g)) + ((b + f) + (d + h));
        for (index, factor) in (8 * chunks.len()..).zip(rest) {
            // SAFETY: the caller's promise.
            *total = unsafe { row.add(index).read() }.mul_add(*factor, *total);
        }
    }
    totals
}

/// Adds multiples of `N` lines, each as long as `sums`, and returns the next line.
#[inline(always)]
unsafe fn add_lines<const N: usize>(
    sums: &mut [f32],
    first: *const f32,
    pitch: isize,
    factors: [f32; N],
) -> *const f32 {
    let ((chunks, rest), mut place) = (sums.as_chunks_mut::<8>(), first);
    // SAFETY: the caller's promise.
    unsafe {
        for chunk in chunks {
            let mut eight = *chunk;
            for (line, &factor) in factors.iter().enumerate() {
                eight = multiply_add(place.offset(line as isize * pitch), [factor; 8], eight);
            }
            (*chunk, place) = (eight, place.add(8));
        }
        for sum in rest {
            for (line, &factor) in factors.iter().enumerate() {
                *sum = place.offset(line as isize * pitch).read().mul_add(factor, *sum);
            }
            place = place.add(1);
        }
    }
    first.wrapping_offset(N as isize * pitch)
}
