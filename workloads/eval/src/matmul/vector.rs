//! Products of a matrix and a few vectors, as in decoding. Each element of the matrix is used so
//! little that packing it would cost more than the product, so it is read where it lies.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::{Encoding, Job, Update};
use crate::cpu::isa::vectorized;
use crate::cpu::threads::for_each_task;
use crate::cpu::walk::{Axis, Walk, all_offsets, position_count};
use crate::fused::round_to_bf16;

/// Multiplications that are worth a task.
const TASK_WORK: usize = 1 << 16;
const MOST_VECTORS: usize = 8;
/// Sums that are computed together, over all vectors.
const STRIP: usize = 2048;

/// A matrix that gives `count` sums of `depth` terms for each vector.
#[derive(Clone, Copy)]
struct Matrix {
    first: *const u8,
    count: usize,
    depth: usize,
    /// From sum to sum, and from term to term. One of them is 1.
    strides: [isize; 2],
}

impl Job {
    /// Runs a product in `f32` if it is of this kind, and says whether it did.
    ///
    /// # Safety
    /// That of [`Job::run`].
    pub(super) unsafe fn run_as_vector_products(&self) -> bool {
        let side = usize::from(position_count(&self.rows[0]) <= position_count(&self.columns[0]));
        let (many, few) =
            if side == 1 { (&self.columns, &self.rows) } else { (&self.rows, &self.columns) };
        let single = |axes: &[Axis<1>]| {
            (axes.len() <= 1).then(|| axes.first().copied().unwrap_or(Axis::UNIT))
        };
        let [Some(sums), Some(results), Some(terms), Some(factors)] =
            [&many[0], &many[1], &self.depth[side], &self.depth[1 - side]].map(|axes| single(axes))
        else {
            return false;
        };
        let (vectors, depth, by_rows) = (position_count(&few[0]), terms.size, terms.strides == [1]);
        if !if by_rows {
            vectors == 1
        } else {
            vectors <= MOST_VECTORS && sums.strides == [1] && (vectors == 1 || sums.size >= 32)
        } {
            return false;
        }
        let [vector_starts, result_starts] = few.each_ref().map(|axes| all_offsets(axes));
        let widest = STRIP / vectors.next_power_of_two();
        let width = if by_rows {
            (TASK_WORK / depth).clamp(16, widest)
        } else {
            (TASK_WORK / depth).max(sums.size.div_ceil(2)).clamp(128, widest)
        }
        .next_multiple_of(16);
        let (batches, strips, per_task) = (
            position_count(&self.batch),
            sums.size.div_ceil(width),
            (TASK_WORK / (sums.size * depth)).max(1),
        );

        for_each_task(batches.div_ceil(per_task) * strips, &|task| {
            // Naming the whole job makes the closure borrow it, and not its pointers.
            let job: &Self = self;
            let (own, other) = (job.operands[side], job.operands[1 - side]);
            let (batch, first) = (task / strips * per_task, task % strips * width);
            let count = width.min(sums.size - first);
            let (mut gathered, mut totals) = (
                Vec::new(),
                SmallVec::<[_; 128]>::from_elem(0.0, vectors * count.next_multiple_of(8)),
            );
            for offsets in Walk::from(&job.batch, batch).take(per_task.min(batches - batch)) {
                let start = own.0.wrapping_offset(
                    (offsets[side] + first as isize * sums.strides[0]) * own.1.size(),
                );
                let matrix = Matrix {
                    first: start,
                    count,
                    depth,
                    strides: [sums.strides[0], terms.strides[0]],
                };
                // SAFETY: the caller's promise, and tasks own disjoint sums.
                unsafe {
                    let factors =
                        if vectors == 1 && other.1 == Encoding::Word && factors.strides == [1] {
                            std::slice::from_raw_parts(
                                other.0.cast::<f32>().offset(offsets[1 - side]),
                                depth,
                            )
                        } else {
                            gathered.clear();
                            for term in (0..depth as isize)
                                .map(|term| offsets[1 - side] + term * factors.strides[0])
                            {
                                gathered.extend(
                                    vector_starts.iter().map(|start| read(other, term + start)),
                                );
                            }
                            &gathered
                        };
                    matrix.multiply(own.1, factors, &mut totals);
                    for (totals, start) in
                        totals.chunks_exact(count.next_multiple_of(8)).zip(&result_starts)
                    {
                        let result = job
                            .result
                            .cast::<f32>()
                            .offset(offsets[2] + start + first as isize * results.strides[0]);
                        store(&totals[..count], result, results.strides[0], job.update);
                    }
                }
            }
        });
        true
    }
}

/// # Safety
/// The element must exist.
unsafe fn read((first, encoding): (*const u8, Encoding), offset: isize) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        match encoding {
            Encoding::Bf16 => widen(first.cast::<u16>().offset(offset).read()),
            Encoding::RoundedF32 => round_to_bf16(first.cast::<f32>().offset(offset).read()),
            _ => first.cast::<f32>().offset(offset).read(),
        }
    }
}

#[inline(always)]
fn widen(bf16: u16) -> f32 {
    f32::from_bits(u32::from(bf16) << 16)
}

/// # Safety
/// The places of all totals must be the task's own.
unsafe fn store(totals: &[f32], result: *mut f32, stride: isize, update: Update) {
    for (index, &total) in totals.iter().enumerate() {
        // SAFETY: the caller's promise.
        let place = unsafe { &mut *result.offset(index as isize * stride) };
        *place = match update {
            Update::Set => total,
            Update::Add => *place + total,
            Update::Subtract => *place - total,
        };
    }
}

impl Matrix {
    /// `factors` is `[depth, vectors]`, and `totals` is `[vectors, count]` with rows of whole eights.
    ///
    /// # Safety
    /// The matrix must be valid, in this encoding.
    unsafe fn multiply(self, encoding: Encoding, factors: &[f32], totals: &mut [f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match encoding {
                Encoding::Bf16 => self.multiply_as(factors, totals, widen),
                Encoding::RoundedF32 => self.multiply_as(factors, totals, round_to_bf16),
                _ => self.multiply_as(factors, totals, |x: f32| x),
            }
        }
    }

    /// # Safety
    /// That of [`Self::multiply`].
    unsafe fn multiply_as<S: Copy>(
        self,
        factors: &[f32],
        totals: &mut [f32],
        convert: impl Fn(S) -> f32 + Copy,
    ) {
        let (first, [sum_pitch, term_pitch]) = (self.first.cast::<S>(), self.strides);
        let vectors = factors.len() / self.depth;
        vectorized(
            #[inline(always)]
            || {
                // SAFETY: the caller's promise.
                unsafe {
                    if term_pitch == 1 {
                        for (start, four) in
                            (0..self.count).step_by(4).zip(totals.as_chunks_mut().0)
                        {
                            // A row past the last one repeats it.
                            let row = |step: usize| {
                                first
                                    .offset((start + step).min(self.count - 1) as isize * sum_pitch)
                            };
                            *four =
                                inner_products([row(0), row(1), row(2), row(3)], factors, convert);
                        }
                        return;
                    }
                    totals.fill(0.0);
                    let whole = self.depth / 4 * 4;
                    for term in (0..whole).step_by(4) {
                        self.add_lines::<S, 4>(
                            term,
                            &factors[term * vectors..][..4 * vectors],
                            totals,
                            convert,
                        );
                    }
                    for term in whole..self.depth {
                        self.add_lines::<S, 1>(
                            term,
                            &factors[term * vectors..][..vectors],
                            totals,
                            convert,
                        );
                    }
                }
            },
        );
    }

    /// Adds the terms from number `term` on, `N` of them, to every total.
    ///
    /// # Safety
    /// That of [`Self::multiply`], and the terms must exist.
    #[inline(always)]
    unsafe fn add_lines<S: Copy, const N: usize>(
        self,
        term: usize,
        factors: &[f32],
        totals: &mut [f32],
        convert: impl Fn(S) -> f32 + Copy,
    ) {
        let (vectors, pitch, row_len) =
            (factors.len() / N, self.strides[1], self.count.next_multiple_of(8));
        let (totals, factors) = (totals.as_mut_ptr(), factors.as_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            let first = self.first.cast::<S>().offset(term as isize * pitch);
            for column in (0..self.count / 8).map(|chunk| 8 * chunk) {
                let mut lines = [[0.0; 8]; N];
                for (index, line) in lines.iter_mut().enumerate() {
                    *line = load(first.offset(index as isize * pitch).add(column), convert);
                }
                for vector in 0..vectors {
                    let place = totals.add(vector * row_len + column).cast::<[f32; 8]>();
                    let mut sums = place.read();
                    for (index, &line) in lines.iter().enumerate() {
                        sums = multiply_add(
                            line,
                            [factors.add(index * vectors + vector).read(); 8],
                            sums,
                        );
                    }
                    place.write(sums);
                }
            }
            for column in self.count / 8 * 8..self.count {
                for index in 0..N * vectors {
                    let (x, total) = (
                        first.offset((index / vectors) as isize * pitch).add(column).read(),
                        totals.add(index % vectors * row_len + column),
                    );
                    *total = convert(x).mul_add(factors.add(index).read(), *total);
                }
            }
        }
    }
}

/// # Safety
/// Eight elements must be readable.
#[inline(always)]
unsafe fn load<S: Copy>(from: *const S, convert: impl Fn(S) -> f32) -> [f32; 8] {
    // SAFETY: the caller's promise.
    let stored = unsafe { from.cast::<[S; 8]>().read() };
    std::array::from_fn(
        #[inline(always)]
        |lane| convert(stored[lane]),
    )
}

#[inline(always)]
fn multiply_add(a: [f32; 8], b: [f32; 8], mut sums: [f32; 8]) -> [f32; 8] {
    for lane in 0..8 {
        sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
    }
    sums
}

/// # Safety
/// Each row must be as long as the vector.
#[inline(always)]
unsafe fn inner_products<S: Copy>(
    rows: [*const S; 4],
    vector: &[f32],
    convert: impl Fn(S) -> f32 + Copy,
) -> [f32; 4] {
    let ((chunks, rest), mut partial) = (vector.as_chunks::<8>(), [[0.0; 8]; 4]);
    for (index, &chunk) in chunks.iter().enumerate() {
        for (sums, row) in partial.iter_mut().zip(&rows) {
            // SAFETY: the caller's promise.
            *sums = multiply_add(unsafe { load(row.add(8 * index), convert) }, chunk, *sums);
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
            *total = convert(unsafe { row.add(index).read() }).mul_add(*factor, *total);
        }
    }
    totals
}
