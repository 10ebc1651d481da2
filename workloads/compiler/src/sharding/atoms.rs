//! Shardings as lists of *atoms*: the prime-sized parts of mesh axes.
//!
//! With atoms a sub-axis is no special case, a conflict is an intersection of bit sets, and meshes
//! that only group the same devices differently have the same atoms. Nothing here grows with the
//! number of devices.

use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;
use tpusim_core::strided;
use tpusim_ir::{AxisRef, DimensionSharding, Dims, Mesh, Sharding, primes};

/// Bit `i` stands for atom `i`.
pub(crate) type AtomSet = u64;

/// Atoms from major to minor, six bits each from the low end. Atoms count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Axes(u128);

const BITS: u32 = 6;
const MAX_ATOMS: usize = 1 << BITS;

impl Axes {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> u32 {
        (u128::BITS - self.0.leading_zeros()).div_ceil(BITS)
    }

    pub fn atoms(mut self) -> impl Iterator<Item = u8> + Clone {
        std::iter::from_fn(move || {
            let atom = self.0 as u8 % MAX_ATOMS as u8;
            self.0 >>= BITS;
            (atom != 0).then_some(atom)
        })
    }

    pub fn set(self) -> AtomSet {
        self.atoms().fold(0, |set, atom| set | 1 << atom)
    }

    pub fn then(self, minor: Self) -> Self {
        Self(self.0 | minor.0 << (self.len() * BITS))
    }

    pub fn take(self, count: u32) -> Self {
        Self(self.0 & !u128::MAX.checked_shl(count * BITS).unwrap_or(0))
    }

    pub fn skip(self, count: u32) -> Self {
        Self(self.0 >> (count * BITS))
    }

    pub fn common_prefix(self, other: Self) -> Self {
        self.take((self.0 ^ other.0).trailing_zeros() / BITS)
    }

    pub fn is_prefix_of(self, other: Self) -> bool {
        other.take(self.len()) == self
    }

    /// The longest prefix whose atoms are all in `allowed`.
    pub fn prefix_within(self, allowed: AtomSet) -> Self {
        self.take(self.atoms().take_while(|atom| allowed >> atom & 1 == 1).count() as u32)
    }

    pub fn only(self, kept: AtomSet) -> Self {
        self.atoms().filter(|atom| kept >> atom & 1 == 1).collect()
    }
}

impl FromIterator<u8> for Axes {
    fn from_iter<I: IntoIterator<Item = u8>>(atoms: I) -> Self {
        atoms.into_iter().fold(Self(0), |axes, atom| axes.then(Self(atom.into())))
    }
}

/// How one array is cut. Trailing dimensions that are whole are left out, so equal splits are equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Split {
    dims: SmallVec<[Axes; 4]>,
    /// Atoms along which devices hold terms of a sum.
    pub unreduced: AtomSet,
}

impl Split {
    pub fn new(dims: impl IntoIterator<Item = Axes>, unreduced: AtomSet) -> Self {
        let mut split = Self { dims: dims.into_iter().collect(), unreduced };
        split.trim();
        split
    }

    pub fn dim(&self, dim: usize) -> Axes {
        self.dims.get(dim).copied().unwrap_or_default()
    }

    pub fn set_dim(&mut self, dim: usize, axes: Axes) {
        if dim >= self.dims.len() {
            if axes.is_empty() {
                return;
            }
            self.dims.resize(dim + 1, Axes::default());
        }
        self.dims[dim] = axes;
        self.trim();
    }

    /// The atoms that cut some dimension.
    pub fn used(&self) -> AtomSet {
        self.dims.iter().fold(0, |set, axes| set | axes.set())
    }

    /// Whether each device holds the whole array, or a whole term of it.
    pub fn is_whole(&self) -> bool {
        self.dims.is_empty()
    }

    pub fn is_replicated(&self) -> bool {
        self.is_whole() && self.unreduced == 0
    }

    fn trim(&mut self) {
        while self.dims.last().is_some_and(|axes| axes.is_empty()) {
            self.dims.pop();
        }
    }
}

/// The atoms of a program's meshes.
#[derive(Default)]
pub(crate) struct Atoms {
    /// The size of atom `i + 1`.
    sizes: Vec<u32>,
    meshes: Vec<Grid>,
}

/// A mesh, and the atoms that it is made of.
pub(crate) struct Grid {
    pub mesh: Arc<Mesh>,
    pub set: AtomSet,
    /// Each atom with the part of an axis that it is, from major to minor.
    pub parts: Vec<(u8, AxisRef)>,
}

impl Atoms {
    pub fn size(&self, atom: u8) -> usize {
        self.sizes[usize::from(atom) - 1] as usize
    }

    /// Into how many tiles `axes` cut.
    pub fn count(&self, axes: Axes) -> usize {
        axes.atoms().map(|atom| self.size(atom)).product()
    }

    /// The longest prefix that cuts `extent` evenly.
    pub fn dividing(&self, axes: Axes, mut extent: usize) -> Axes {
        let divides = |&atom: &u8| {
            let fits = extent.is_multiple_of(self.size(atom));
            extent /= self.size(atom);
            fits
        };
        axes.take(axes.atoms().take_while(divides).count() as u32)
    }

    pub fn tile_dims(&self, global: &[usize], split: &Split) -> Dims {
        let mut dims = Dims::from_slice(global);
        for (extent, &axes) in dims.iter_mut().zip(&split.dims).filter(|dim| !dim.1.is_empty()) {
            *extent = extent.div_ceil(self.count(axes));
        }
        dims
    }

    /// The first mesh that has all of `set`. There is none if they come from unlike meshes.
    pub fn grid(&self, set: AtomSet) -> Option<&Grid> {
        self.meshes.iter().find(|grid| set & !grid.set == 0)
    }

    pub fn import(&mut self, mesh: &Arc<Mesh>, axes: &[AxisRef]) -> Axes {
        if axes.is_empty() {
            return Axes::default();
        }
        let grid = self.register(mesh);
        let within = |whole: &AxisRef| {
            let (axis, range) = (whole.axis, whole.pre_size..whole.pre_size * whole.size);
            let parts = grid.parts.iter();
            parts.filter(move |(_, part)| part.axis == axis && range.contains(&part.pre_size))
        };
        axes.iter().flat_map(within).map(|part| part.0).collect()
    }

    /// The closed sharding that an argument or result can have: it divides evenly and uses whole
    /// axes. `None` if that is replication.
    pub fn export(&self, split: &Split, dims: &[usize]) -> Option<Sharding> {
        let even = dims.iter().enumerate().map(|(dim, &size)| self.dividing(split.dim(dim), size));
        let split = Split::new(even, split.unreduced);
        let set = split.used() | split.unreduced;
        let candidates = self.meshes.iter().filter(|grid| set != 0 && set & !grid.set == 0);
        let candidates = candidates.map(|grid| {
            let mut sharding = grid.sharding(&split, dims.len());
            for dim in &mut sharding.dims {
                let is_whole = |axis: &&AxisRef| **axis == grid.mesh.axis(axis.axis as usize);
                dim.axes.truncate(dim.axes.iter().take_while(is_whole).count());
            }
            sharding
        });
        let best = candidates.min_by_key(|sharding| std::cmp::Reverse(sharding.tile_count()));
        best.filter(|sharding| sharding.axes().next().is_some())
    }

    fn register(&mut self, mesh: &Arc<Mesh>) -> &Grid {
        if let Some(known) = self.meshes.iter().position(|grid| grid.mesh == *mesh) {
            return &self.meshes[known];
        }
        let mut parts = Vec::new();
        for (axis, named) in (0..).zip(&mesh.axes) {
            let mut pre_size = 1;
            for size in primes(named.size).into_iter().map(|size| size as u32) {
                parts.push(AxisRef { axis, pre_size, size });
                pre_size *= size;
            }
        }
        let sizes = || parts.iter().map(|part| part.size);
        let alike = self.meshes.iter().find(|grid| {
            grid.mesh.partitions == mesh.partitions
                && grid.parts.iter().map(|it| it.1.size).eq(sizes())
        });
        let first = alike.map_or(self.sizes.len() + 1, |grid| grid.set.trailing_zeros() as usize);
        // A program with dozens of unlike meshes has the last of them timed as replication.
        if first + parts.len() > MAX_ATOMS {
            parts.clear();
        } else if alike.is_none() {
            self.sizes.extend(sizes());
        }
        let parts = (first as u8..).zip(parts).collect_vec();
        let set = parts.iter().fold(0, |set, part| set | 1 << part.0);
        self.meshes.push(Grid { mesh: mesh.clone(), set, parts });
        &self.meshes[self.meshes.len() - 1]
    }
}

impl Grid {
    /// The axes of this mesh, merged where atoms follow one another.
    pub fn axes(&self, atoms: impl IntoIterator<Item = u8>) -> SmallVec<[AxisRef; 2]> {
        let first = self.set.trailing_zeros() as usize;
        let merge = |major: AxisRef, minor: AxisRef| {
            if major.axis == minor.axis && major.pre_size * major.size == minor.pre_size {
                return Ok(AxisRef { size: major.size * minor.size, ..major });
            }
            Err((major, minor))
        };
        atoms
            .into_iter()
            .map(|atom| self.parts[usize::from(atom) - first].1)
            .coalesce(merge)
            .collect()
    }

    /// Each position's index along `axes` taken together.
    pub fn indices(&self, axes: Axes) -> Vec<u32> {
        let size = |atom: u8| self.parts[usize::from(atom - self.parts[0].0)].1.size;
        strided(self.parts.iter().rev().map(|&(atom, part)| {
            let mut minor = axes.atoms().skip_while(|&it| it != atom);
            (part.size, minor.next().map_or(0, |_| minor.map(size).product()))
        }))
    }

    /// The atoms of `set` in the mesh's order.
    pub fn ordered(&self, set: AtomSet) -> Axes {
        self.parts.iter().map(|part| part.0).filter(|atom| set >> atom & 1 == 1).collect()
    }

    pub fn sharding(&self, split: &Split, rank: usize) -> Sharding {
        let dims =
            (0..rank).map(|dim| DimensionSharding::closed(&self.axes(split.dim(dim).atoms())));
        let unreduced = self.axes(self.ordered(split.unreduced).atoms()).to_vec();
        Sharding { unreduced, ..Sharding::new(self.mesh.clone(), dims.collect()) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_grids_indices_are_its_meshs(
            sizes in prop::array::uniform3(1..7usize),
            order in prop::sample::subsequence(vec![0, 1, 2], 1..=3).prop_shuffle(),
        ) {
            let mesh = Arc::new(Mesh::new(&[("x", sizes[0]), ("y", sizes[1]), ("z", sizes[2])]));
            let along = order.into_iter().map(|axis| mesh.axis(axis)).collect_vec();
            let mut atoms = Atoms::default();
            let axes = atoms.import(&mesh, &along);
            let expected = (0..mesh.size()).map(|position| mesh.index_along(&along, position) as u32);
            prop_assert_eq!(atoms.grid(axes.set()).unwrap().indices(axes), expected.collect_vec());
        }
    }
}
