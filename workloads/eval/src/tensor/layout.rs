//! Where an array's elements lie in a buffer. Most of StableHLO's data movement only changes this.

use smallvec::SmallVec;

use crate::cpu::walk::{Axes, Axis, coalesce};

pub(crate) type Sizes = SmallVec<[usize; 6]>;
pub(crate) type Strides = SmallVec<[isize; 6]>;

/// Strides and the offset count elements.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) dims: Sizes,
    pub(crate) strides: Strides,
    pub(crate) offset: isize,
}

impl Clone for Layout {
    /// `SmallVec::clone` copies element by element.
    #[inline]
    fn clone(&self) -> Self {
        Self {
            dims: Sizes::from_slice(&self.dims),
            strides: Strides::from_slice(&self.strides),
            offset: self.offset,
        }
    }
}

impl Layout {
    pub(crate) fn row_major(dims: &[usize]) -> Self {
        let mut strides = Strides::from_elem(1, dims.len());
        for dim in (1..dims.len()).rev() {
            strides[dim - 1] = strides[dim] * dims[dim] as isize;
        }
        Self { dims: Sizes::from_slice(dims), strides, offset: 0 }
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
