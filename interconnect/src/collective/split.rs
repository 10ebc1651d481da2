//! How a gather or a scatter divides its bytes among the dimensions of a grid.
//!
//! The data is cut into parts that take the dimensions in different orders, so that all work at
//! once. A dimension that comes last in a gather moves the most, one that comes first the least.
//! Any mix of orders can give a set of dimensions with `m` members in all no more than
//! `n (1 - 1/m)` shards, and every split within those bounds is some mix of orders.

use super::layout::{DIMENSIONS, SLICE};
use super::streams::Volumes;

/// The shards that each device receives along each dimension, such that the slowest dimension
/// finishes as early as it can. `rates` are in shards a second.
pub(super) fn split(extents: [u32; DIMENSIONS], rates: [f64; DIMENSIONS]) -> Volumes {
    let members = f64::from(extents.iter().product::<u32>());
    let dimensions = |set: u32| (0..DIMENSIONS).filter(move |dimension| set >> dimension & 1 == 1);
    let most = |set: u32| {
        members - members / f64::from(dimensions(set).map(|d| extents[d]).product::<u32>())
    };

    // The network between slices always comes first, and so moves the least it can.
    let mut volumes = [0.0; DIMENSIONS];
    volumes[SLICE] = f64::from(extents[SLICE] - 1);
    let mut open: u32 = (0..SLICE).filter(|&d| extents[d] > 1).map(|d| 1 << d).sum();
    let mut settled = 0;
    while open != 0 {
        // As the time allowed grows, this set is the first to reach its bound.
        let time = |set: u32| {
            (most(set | settled) - most(settled)) / dimensions(set).map(|d| rates[d]).sum::<f64>()
        };
        let subsets = (1..=open).rev().filter(|set| set & !open == 0);
        let (time, set) =
            subsets.map(|s| (time(s), s)).min_by(|a, b| a.0.total_cmp(&b.0)).expect("open");
        dimensions(set).for_each(|dimension| volumes[dimension] = time * rates[dimension]);
        (open, settled) = (open & !set, settled | set);
    }
    volumes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_axes_share_equally_within_their_bounds() {
        assert_eq!(split([1, 4, 4, 4, 1], [1.0; 5]), [0.0, 21.0, 21.0, 21.0, 0.0]);
        // A die link that is far faster still moves only the other die's half.
        assert_eq!(split([2, 2, 2, 1, 1], [100.0, 1.0, 1.0, 1.0, 1.0]), [4.0, 1.5, 1.5, 0.0, 0.0]);
        // One shard from each other slice, and the other 9 over ICI.
        assert_eq!(split([1, 4, 1, 1, 3], [1.0; 5]), [0.0, 9.0, 0.0, 0.0, 2.0]);
    }
}
