//! Values that differ from device to device.
//!
//! Such a value is one tensor whose leading dimensions, its *lanes*, are the axes of the device
//! grid. A lane dimension of size 1 means that devices agree along that axis. A `shard_map` body
//! therefore runs once for all devices, and an all-gathered array exists once for its whole group.
//!
//! A region that combines scalars runs the same way, with an array's elements as its lanes.

use super::{Layout, Sizes, Tensor};
use crate::cpu::walk::{Axis, Walk};
use crate::error::Result;

/// The lane dimensions that hold all of `tensors`.
pub(crate) fn common_lanes<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Sizes {
    let mut common = Sizes::new();
    for tensor in tensors {
        for (dim, &size) in tensor.lane_dims().iter().enumerate() {
            match common.get_mut(dim) {
                Some(known) => *known = size.max(*known),
                None => common.push(size),
            }
        }
    }
    common
}

impl Tensor {
    pub(crate) fn lane_dims(&self) -> &[usize] {
        &self.layout.dims[..self.lanes]
    }

    /// The extents that the program sees.
    pub(crate) fn shape(&self) -> &[usize] {
        &self.layout.dims[self.lanes..]
    }

    /// A plain tensor whose first dimensions are `lanes`.
    pub(crate) fn spread(mut self, lanes: &[usize]) -> Self {
        for (dim, &size) in lanes.iter().enumerate() {
            if dim < self.lanes {
                self.layout.stretch(dim, size)
            } else {
                self.layout.insert(dim, size, 0)
            }
        }
        self.lanes = 0;
        self
    }

    /// Makes the first `count` dimensions lanes, less those along which nothing changes.
    pub(crate) fn with_lanes(mut self, count: usize) -> Self {
        self.lanes = self.layout.trim_lanes(count);
        self
    }

    /// Where the lane with this row-major number in `grid` starts.
    pub(crate) fn lane_offset(&self, grid: &[usize], mut number: usize) -> isize {
        let mut offset = self.layout.offset;
        for (dim, &size) in grid.iter().enumerate().rev() {
            if dim < self.lanes && self.layout.dims[dim] > 1 {
                offset += (number % size) as isize * self.layout.strides[dim];
            }
            number /= size;
        }
        offset
    }

    /// What one lane holds.
    pub(crate) fn lane(&self, grid: &[usize], number: usize) -> Self {
        let mut lane = self.clone();
        lane.layout.offset = self.lane_offset(grid, number);
        lane.layout.pick(self.lanes..self.layout.rank());
        lane.lanes = 0;
        lane
    }

    /// One tensor from the plain value of each lane of `grid`.
    pub(crate) fn stack(
        grid: &[usize],
        mut lane: impl FnMut(usize) -> Result<Self>,
    ) -> Result<Self> {
        let first = lane(0)?;
        let mut stacked = Self::new(first.dtype, &[grid, first.shape()].concat())?;
        let mut window = Layout::row_major(first.shape());
        stacked.assign(&window, &first);
        for number in 1..grid.iter().product() {
            window.offset += first.layout.element_count() as isize;
            stacked.assign(&window, &lane(number)?);
        }
        Ok(stacked.with_lanes(grid.len()))
    }

    /// Gives each lane of `grid` the window of this tensor's shape that starts at its offset in the
    /// buffer, or zeros. It is a view wherever the offsets are evenly spaced.
    pub(crate) fn relocate(mut self, grid: &[usize], offsets: &[Option<isize>]) -> Result<Self> {
        self.layout.pick(self.lanes..self.layout.rank());
        self.lanes = 0;
        let mut table = Layout::row_major(grid);
        for (dim, size) in grid.iter().enumerate() {
            let step = table.strides[dim] as usize;
            let blocks = || offsets.chunks(step * size);
            if blocks().all(|block| block[step..] == block[..block.len() - step]) {
                table.dims[dim] = 1;
            }
        }
        let axes = table.axes(0..grid.len());
        let offsets: Vec<_> = Walk::from(&axes, 0)
            .take(table.element_count())
            .map(|[at]| offsets[at as usize])
            .collect();
        if let Some((origin, strides)) = evenly_spaced(&table.dims, &offsets) {
            self.layout.offset = origin;
            strides.iter().rev().for_each(|axis| self.layout.insert(0, axis.size, axis.strides[0]));
            return Ok(self.with_lanes(grid.len()));
        }
        let zeros = Self::zeros(self.dtype, self.shape())?;
        Self::stack(&table.dims, |lane| {
            Ok(offsets[lane].map_or_else(
                || zeros.clone(),
                |offset| self.clone().view(|layout| layout.offset = offset),
            ))
        })
    }

    /// Drops the lane dimensions along which all lanes turn out to hold the same bits.
    pub(crate) fn merge_equal_lanes(mut self) -> Result<Self> {
        for dim in 0..self.lanes {
            let size = self.layout.dims[dim];
            let at = |index| self.clone().view(|layout| layout.slice(dim, index, 1, 1));
            let first = at(0);
            let mut equal = true;
            for index in 1..size {
                equal = equal && first.same_bits(&at(index))?;
            }
            if equal {
                self.layout.dims[dim] = 1;
            }
        }
        let lanes = self.lanes;
        Ok(self.with_lanes(lanes))
    }
}

/// The origin and the axes that generate `offsets`, if any do.
fn evenly_spaced(dims: &[usize], offsets: &[Option<isize>]) -> Option<(isize, Vec<Axis<1>>)> {
    let origin = offsets[0]?;
    let table = Layout::row_major(dims);
    let axis = |dim: usize| {
        let neighbour = if dims[dim] > 1 { offsets[table.strides[dim] as usize]? } else { origin };
        Some(Axis { size: dims[dim], strides: [neighbour - origin] })
    };
    let axes: Vec<_> = (0..dims.len()).map(axis).collect::<Option<_>>()?;
    let fits = offsets
        .iter()
        .zip(Walk::from(&axes, 0))
        .all(|(&offset, [step])| offset == Some(origin + step));
    fits.then_some((origin, axes))
}
