//! Visits the positions of strided arrays in row-major order.

use smallvec::SmallVec;

/// One dimension of a loop nest over `N` arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis<const N: usize> {
    pub(crate) size: usize,
    pub(crate) strides: [isize; N],
}

pub(crate) type Axes<const N: usize> = SmallVec<[Axis<N>; 6]>;

impl<const N: usize> Axis<N> {
    pub(crate) const UNIT: Self = Self { size: 1, strides: [0; N] };
}

/// The same positions in the same order, with as few axes as will do.
pub(crate) fn coalesce<const N: usize>(axes: impl IntoIterator<Item = Axis<N>>) -> Axes<N> {
    let mut merged = Axes::<N>::new();
    for axis in axes.into_iter().filter(|axis| axis.size != 1) {
        match merged.last_mut() {
            Some(outer)
                if outer.strides == axis.strides.map(|stride| stride * axis.size as isize) =>
            {
                *outer = Axis { size: outer.size * axis.size, strides: axis.strides };
            }
            _ => merged.push(axis),
        }
    }
    merged
}

pub(crate) fn position_count<const N: usize>(axes: &[Axis<N>]) -> usize {
    axes.iter().map(|axis| axis.size).product()
}

/// Every offset of one array, in order.
pub(crate) fn all_offsets(axes: &[Axis<1>]) -> Vec<isize> {
    let mut offsets = Vec::with_capacity(position_count(axes));
    if let Some((inner, outer)) = axes.split_last() {
        for [base] in Walk::from(outer, 0).take(position_count(outer)) {
            offsets.extend((0..inner.size as isize).map(|index| base + index * inner.strides[0]));
        }
    } else {
        offsets.push(0);
    }
    offsets
}

/// An odometer that yields each array's offset, and starts over after the last position.
pub(crate) struct Walk<'a, const N: usize> {
    axes: &'a [Axis<N>],
    index: SmallVec<[usize; 6]>,
    pub(crate) offsets: [isize; N],
}

impl<'a, const N: usize> Walk<'a, N> {
    #[inline]
    pub(crate) fn from(axes: &'a [Axis<N>], mut position: usize) -> Self {
        let mut walk = Self { axes, index: SmallVec::from_elem(0, axes.len()), offsets: [0; N] };
        for (axis, index) in axes.iter().zip(&mut walk.index).rev() {
            if position == 0 {
                break;
            }
            (*index, position) = (position % axis.size, position / axis.size);
            for (offset, stride) in walk.offsets.iter_mut().zip(axis.strides) {
                *offset += *index as isize * stride;
            }
        }
        walk
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self) {
        for (axis, index) in self.axes.iter().zip(&mut self.index).rev() {
            *index += 1;
            let carry = *index == axis.size;
            let steps = if carry { 1 - axis.size as isize } else { 1 };
            for (offset, stride) in self.offsets.iter_mut().zip(axis.strides) {
                *offset += steps * stride;
            }
            if !carry {
                return;
            }
            *index = 0;
        }
    }
}

impl<const N: usize> Iterator for Walk<'_, N> {
    type Item = [isize; N];

    #[inline(always)]
    fn next(&mut self) -> Option<[isize; N]> {
        let offsets = self.offsets;
        self.advance();
        Some(offsets)
    }
}
