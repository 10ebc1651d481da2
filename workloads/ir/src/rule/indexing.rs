//! The rules of gather and scatter, which relate an array, indices and slices in the same way.

use itertools::chain;

use super::FactorKind::{self, Blocked, PassThrough, Reduction};
use super::Rule;
use crate::{Gather, Scatter, TensorType, other_dimensions};

/// The dimension numbers that gather and scatter have in common.
struct Indexing<'a> {
    window_dims: &'a [usize],
    collapsed_dims: &'a [usize],
    array_batching: &'a [usize],
    indices_batching: &'a [usize],
    index_vector_dim: usize,
}

/// A factor's dimension in the array, in the indices and in the slices.
type Places = [Option<usize>; 3];

impl Rule {
    pub(super) fn gather(&mut self, numbers: &Gather, types: &[&TensorType]) {
        let indexing = Indexing {
            window_dims: &numbers.offset_dims,
            collapsed_dims: &numbers.collapsed_slice_dims,
            array_batching: &numbers.operand_batching_dims,
            indices_batching: &numbers.start_indices_batching_dims,
            index_vector_dim: numbers.index_vector_dim,
        };
        indexing.factors(&types[0].dims, &types[2].dims, |size, places| {
            // A device that holds some of the rows contributes zeros for the others.
            let kind = if places[2].is_none() { Reduction } else { PassThrough };
            let places = places.into_iter().enumerate().filter_map(|(i, dim)| Some((i, dim?)));
            self.add(size, kind, places);
        });
        let windows =
            other_dimensions(types[0].rank(), indexing.collapsed_dims, indexing.array_batching);
        for (&dim, &slice_dim) in windows.iter().zip(indexing.window_dims) {
            let (size, slice) = (types[0].dims[dim], types[2].dims[slice_dim]);
            if size != slice {
                self.add(size, if slice == 1 { Reduction } else { Blocked }, [(0, dim)]);
            }
        }
    }

    pub(super) fn scatter(&mut self, numbers: &Scatter, types: &[&TensorType]) {
        let count = self.operand_count / 2;
        let indexing = Indexing {
            window_dims: &numbers.update_window_dims,
            collapsed_dims: &numbers.inserted_window_dims,
            array_batching: &numbers.input_batching_dims,
            indices_batching: &numbers.scatter_indices_batching_dims,
            index_vector_dim: numbers.index_vector_dim,
        };
        indexing.factors(&types[0].dims, &types[count + 1].dims, |size, [array, index, update]| {
            let kind: FactorKind = if array.is_none() { Reduction } else { PassThrough };
            let each = |first: usize, dim: Option<usize>| {
                (first..first + count).filter_map(move |tensor| Some((tensor, dim?)))
            };
            let arrays = chain(each(0, array), each(2 * count + 1, array));
            self.add(
                size,
                kind,
                chain!(arrays, index.map(|dim| (count, dim)), each(count + 1, update)),
            );
        });
    }
}

impl Indexing<'_> {
    /// Reports every factor but those of windows that cover part of a dimension.
    fn factors(&self, array: &[usize], slices: &[usize], mut add: impl FnMut(usize, Places)) {
        let mut windows =
            other_dimensions(array.len(), self.collapsed_dims, self.array_batching).into_iter();
        let mut batch = (0..).filter(|&dim| dim != self.index_vector_dim);
        for (dim, &size) in slices.iter().enumerate() {
            if self.window_dims.contains(&dim) {
                if let Some(window) = windows.next().filter(|&window| array[window] == size) {
                    add(size, [Some(window), None, Some(dim)]);
                }
            } else {
                let index = batch.next();
                let paired = self.indices_batching.iter().position(|&dim| Some(dim) == index);
                add(size, [paired.map(|pair| self.array_batching[pair]), index, Some(dim)]);
            }
        }
        for &dim in self.collapsed_dims {
            add(array[dim], [Some(dim), None, None]);
        }
    }
}
