//! Moves between the axes of a dimension and the axes of the factors that make it up.

use tpusim_ir::{Link, Rule};

use super::{Atoms, Axes};

/// One factor's part of a dimension's axes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    pub axes: Axes,
    /// Axes that follow but do not divide the factor, and so can go no further.
    pub overflow: Axes,
    pub is_minor_most: bool,
    pub is_closed: bool,
}

/// Deals `axes` out to the factors of one dimension, major first.
pub(crate) fn project(
    atoms: &Atoms,
    rule: &Rule,
    links: &[Link],
    mut axes: Axes,
    mut is_closed: bool,
    shares: &mut impl Extend<Share>,
) {
    for link in &links[..links.len() - 1] {
        let size = rule.factors[link.factor as usize].size;
        let taken = atoms.dividing(axes, size);
        axes = axes.skip(taken.len());
        let overflow =
            if atoms.count(taken) < size { std::mem::take(&mut axes) } else { Axes::default() };
        is_closed |= !overflow.is_empty();
        shares.extend([Share { axes: taken, overflow, is_minor_most: false, is_closed }]);
    }
    shares.extend([Share { axes, overflow: Axes::default(), is_minor_most: true, is_closed }]);
}

/// The axes of a dimension, and how many of its factors they reach: a factor's axes count only if
/// those before it are cut down to single elements.
pub(crate) fn compose(
    atoms: &Atoms,
    rule: &Rule,
    links: &[Link],
    axes_of: impl Fn(usize) -> Axes,
) -> (Axes, usize) {
    let mut axes = axes_of(0);
    for index in 1..links.len() {
        if atoms.count(axes_of(index - 1)) != rule.factors[links[index - 1].factor as usize].size {
            return (axes, index);
        }
        axes = axes.then(axes_of(index));
    }
    (axes, links.len())
}
