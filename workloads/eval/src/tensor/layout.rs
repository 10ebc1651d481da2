//! Where an array's elements lie in a buffer. Most of StableHLO's data movement only changes this.

use smallvec::SmallVec;

use crate::cpu::walk::{Axes, Axis, coalesce};

pub(crate) type Sizes = SmallVec<[usize; 5]>;
pub(crate) type Strides = SmallVec<[isize; 5]>;

/// Strides and the offset count elements.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) dims: Sizes,
    pub(crate) strides: Strides,
    pub(crate) offset: isize,
}

impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            dims: short_copy(&self.dims),
            strides: short_copy(&self.strides),
            offset: self.offset,
        }
    }
}

/// `SmallVec`'s own ways to copy cost a call or a loop, which shows in loops over small arrays.
#[inline]
fn short_copy<T: Copy + Default>(items: &[T]) -> SmallVec<[T; 5]> {
    if items.len() > 5 {
        return SmallVec::from_slice(items);
    }
    SmallVec::from_buf_and_len(
        std::array::from_fn(|index| items.get(index).copied().unwrap_or_default()),
        items.len(),
    )
}

impl Layout {
    pub(crate) fn row_major(dims: &[usize]) -> Self {
        let mut strides: Strides = short_copy(&[1; 5][..dims.len().min(5)]);
        strides.resize(dims.len(), 1);
        for dim in (1..dims.len()).rev() {
            strides[dim - 1] = strides[dim] * dims[dim] as isize;
        }
        Self { dims: short_copy(dims), strides, offset: 0 }
    }

    pub(crate) fn rank(&self) -> usize {
        self.dims.len()
    }

    pub(crate) fn element_count(&self) -> usize {
        self.dims.iter().product()
    }

    pub(crate) fn is_row_major(&self) -> bool {
        let mut expected = 1;
        let dense = self.dims.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
            size == 1
                || stride == std::mem::replace(&mut expected, stride.wrapping_mul(size as isize))
        });
        dense || self.dims.contains(&0)
    }

    pub(crate) fn axis(&self, dim: usize) -> Axis<1> {
        Axis { size: self.dims[dim], strides: [self.strides[dim]] }
    }

    /// These dimensions as a loop nest.
    pub(crate) fn axes(&self, dims: impl IntoIterator<Item = usize>) -> Axes<1> {
        coalesce(dims.into_iter().map(|dim| self.axis(dim)))
    }

    /// Keeps only the dimensions in `order`, in that order, at index 0 of the others.
    pub(crate) fn pick(&mut self, order: impl IntoIterator<Item = usize>) {
        (self.dims, self.strides) =
            order.into_iter().map(|dim| (self.dims[dim], self.strides[dim])).unzip();
    }

    pub(crate) fn insert(&mut self, dim: usize, size: usize, stride: isize) {
        self.dims.insert(dim, size);
        self.strides.insert(dim, stride);
    }

    /// Keeps `count` indices of `dim`, `step` apart from `start` on.
    pub(crate) fn slice(&mut self, dim: usize, start: usize, count: usize, step: usize) {
        self.offset += start as isize * self.strides[dim];
        self.dims[dim] = count;
        self.strides[dim] = self.strides[dim].wrapping_mul(step as isize);
    }

    pub(crate) fn reverse(&mut self, dim: usize) {
        self.offset += (self.dims[dim] as isize - 1) * self.strides[dim];
        self.strides[dim] = -self.strides[dim];
    }

    /// Shrinks to 1 those of the first `count` dimensions along which nothing changes, drops the last
    /// of them while they are 1, and returns how many are left.
    pub(crate) fn trim_lanes(&mut self, count: usize) -> usize {
        (0..count).filter(|&dim| self.strides[dim] == 0).for_each(|dim| self.dims[dim] = 1);
        let lanes = self.dims[..count].iter().rposition(|&size| size > 1).map_or(0, |dim| dim + 1);
        if lanes < count {
            self.dims.drain(lanes..count);
            self.strides.drain(lanes..count);
        }
        lanes
    }

    /// Stretches a dimension of size 1.
    pub(crate) fn stretch(&mut self, dim: usize, size: usize) {
        if self.dims[dim] != size {
            (self.dims[dim], self.strides[dim]) = (size, 0);
        }
    }

    /// Gives the dimensions from `first` on the extents `dims`, if strides can express that.
    pub(crate) fn reshape(&mut self, first: usize, dims: &[usize]) -> bool {
        let mut strides = Strides::from_elem(0, dims.len());
        if !dims.contains(&0) {
            let mut runs = self.axes(first..self.rank());
            let mut run = Axis::UNIT;
            for (&size, stride) in
                dims.iter().zip(&mut strides).rev().filter(|(size, _)| **size != 1)
            {
                if run.size == 1 {
                    run = runs.pop().unwrap_or(Axis::UNIT);
                }
                if run.size % size != 0 {
                    return false;
                }
                *stride = run.strides[0];
                run = Axis { size: run.size / size, strides: [run.strides[0] * size as isize] };
            }
        }
        self.dims.truncate(first);
        self.dims.extend_from_slice(dims);
        self.strides.truncate(first);
        self.strides.extend_from_slice(&strides);
        true
    }
}
