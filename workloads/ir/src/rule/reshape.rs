//! The rule of a reshape, whose two shapes share what factors they can.

use super::FactorKind::{PassThrough, Whole};
use super::Rule;

impl Rule {
    /// Walks both shapes from the major end. While the two have covered equally many elements
    /// they share factors; after they part, factors are one-sided until they meet again.
    pub(super) fn reshape(&mut self, input: &[usize], output: &[usize]) {
        let mut sides = [input, output].map(|dims| Side { dims, next: 0, left: 1, covered: 1 });
        while sides.each_mut().map(Side::has_more) != [false, false] {
            let [from, to] = &mut sides;
            let common = gcd(from.left, to.left);
            if from.covered == to.covered && common > 1 {
                self.add(common, PassThrough, [(0, from.take(common)), (1, to.take(common))]);
            } else if from.covered == to.covered {
                self.add(from.left, Whole, [(0, from.take(from.left))]);
                self.add(to.left, Whole, [(1, to.take(to.left))]);
            } else {
                let tensor = usize::from(to.covered < from.covered);
                let (behind, ahead) = if tensor == 0 { (from, to) } else { (to, from) };
                let gap = ahead.covered / behind.covered;
                let size = if ahead.covered % behind.covered == 0 && behind.left % gap == 0 {
                    gap
                } else if behind.left > common {
                    behind.left / common
                } else {
                    behind.left
                };
                self.add(size, Whole, [(tensor, behind.take(size))]);
            }
        }
    }
}

/// How far the factors so far reach into one shape of a reshape.
struct Side<'a> {
    dims: &'a [usize],
    next: usize,
    /// What remains of the dimension before `next`.
    left: usize,
    covered: usize,
}

impl Side<'_> {
    fn has_more(&mut self) -> bool {
        while self.left == 1 && self.next < self.dims.len() {
            self.left = self.dims[self.next];
            self.next += 1;
        }
        self.left > 1
    }

    /// Returns the dimension that the factor comes from.
    fn take(&mut self, size: usize) -> usize {
        self.left /= size;
        self.covered *= size;
        self.next - 1
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
