//! Copies windows out of a buffer, given their offsets. Gathers and sorts end with it.
#![allow(unsafe_code)]

use crate::cpu::copy::{copy_block, prefetch};
use crate::cpu::threads::for_each_chunk;
use crate::cpu::walk::{Axes, Axis, all_offsets, position_count};
use crate::error::Result;
use crate::tensor::Tensor;

/// A row-major tensor of windows of `x`'s buffer. `starts` gives the offsets of a run of them.
pub(super) fn take_windows(
    x: &Tensor,
    dims: &[usize],
    mut window: Axes<1>,
    starts: &(dyn Fn(usize, &mut [isize]) + Sync),
) -> Result<Tensor> {
    const BATCH: usize = 512;
    let (size, source) = (x.element_size(), x.storage::<u8>());
    let reach = |sign: isize| {
        window
            .iter()
            .map(|axis| ((axis.size as isize - 1) * axis.strides[0] * sign).max(0))
            .sum::<isize>()
    };
    let valid = reach(-1)..(source.len() / size) as isize - reach(1);
    let window_bytes = position_count(&window) * size;
    let short = (window_bytes < 8 * size).then(|| all_offsets(&window));
    let (row, rows) = (window.pop().unwrap_or(Axis::UNIT), window.pop().unwrap_or(Axis::UNIT));
    let (slabs, slab_bytes) = (all_offsets(&window), rows.size * row.size * size);
    let in_bytes = |axis: Axis<1>, step: usize| Axis {
        size: axis.size,
        strides: [axis.strides[0] * size as isize, (step * size) as isize],
    };
    let (rows, row) = (in_bytes(rows, row.size), in_bytes(row, 1));
    let per_task = (1usize << 17).div_ceil(window_bytes + 16);
    let mut result = Tensor::new(x.dtype, dims)?;
    for_each_chunk(result.elements_mut::<u8>(), per_task * window_bytes, &|task, bytes| {
        let mut offsets = [0; BATCH];
        for (batch, bytes) in bytes.chunks_mut(BATCH * window_bytes).enumerate() {
            let offsets = &mut offsets[..bytes.len() / window_bytes];
            starts(task * per_task + batch * BATCH, offsets);
            match (&short, size) {
                (Some(steps), 1) => take_elements::<u8>(x, offsets, steps, bytes),
                (Some(steps), 2) => take_elements::<u16>(x, offsets, steps, bytes),
                (Some(steps), 4) => take_elements::<u32>(x, offsets, steps, bytes),
                (Some(steps), 8) => take_elements::<u64>(x, offsets, steps, bytes),
                _ => {
                    for (index, (&offset, bytes)) in
                        offsets.iter().zip(bytes.chunks_exact_mut(window_bytes)).enumerate()
                    {
                        assert!(valid.contains(&offset));
                        prefetch(
                            source.as_ptr().wrapping_offset(
                                offsets.get(index + 4).unwrap_or(&0) * size as isize,
                            ),
                            row.size * size,
                        );
                        for (slab, bytes) in slabs.iter().zip(bytes.chunks_exact_mut(slab_bytes)) {
                            // SAFETY: the window lies in the source, and `bytes` holds its slab.
                            unsafe {
                                copy_block(
                                    size,
                                    source.as_ptr().offset((offset + slab) * size as isize),
                                    bytes.as_mut_ptr(),
                                    &rows,
                                    &row,
                                )
                            };
                        }
                    }
                }
            }
        }
    });
    Ok(result)
}

/// For windows of a few elements, which lie `steps` from their offsets.
fn take_elements<T: bytemuck::Pod>(
    x: &Tensor,
    offsets: &[isize],
    steps: &[isize],
    bytes: &mut [u8],
) {
    let (source, elements) = (x.storage::<T>(), bytemuck::cast_slice_mut::<u8, T>(bytes));
    if steps.len() == 1 {
        return elements
            .iter_mut()
            .zip(offsets)
            .for_each(|(element, &offset)| *element = source[offset as usize]);
    }
    for (index, step) in steps.iter().enumerate() {
        let windows = elements.chunks_exact_mut(steps.len()).zip(offsets);
        windows.for_each(|(window, offset)| window[index] = source[(offset + step) as usize]);
    }
}

/// The elements at these offsets of `x`'s buffer.
pub(super) fn take(x: &Tensor, offsets: &[isize]) -> Result<Tensor> {
    take_windows(x, &[offsets.len()], Axes::new(), &|first, batch| {
        batch.copy_from_slice(&offsets[first..][..batch.len()])
    })
}
