//! The collectives that take an array from one sharding to another, as XLA would choose them.

use itertools::{iproduct, izip};
use smallvec::SmallVec;
use tpusim_core::{CollectiveKind, Pairs};
use tpusim_ir::Dims;

use super::collectives::between;
use crate::sharding::{AtomSet, Atoms, Axes, Split};

/// One step of a journey, and how the array is cut after it.
pub(super) type Leg = (Means, Split);

pub(super) enum Means {
    Slice,
    Collective(CollectiveKind, AtomSet),
    /// An all-gather that leaves the array whole, though its goal cuts it by the same atoms.
    Replication(AtomSet),
    /// With the atoms that the pairs differ along.
    Permute(Pairs, AtomSet),
}

/// Cheap steps come first, since they shrink what the later ones send.
pub(super) fn legs(atoms: &Atoms, rank: usize, from: &Split, goal: &Split) -> Vec<Leg> {
    let mut journey = Journey { atoms, rank, now: from.clone(), goal, legs: Vec::new() };
    let partial = from.unreduced & !goal.unreduced;
    let scattered = journey.gain_from(partial);
    journey.now.unreduced = goal.unreduced;
    journey.collective(CollectiveKind::ReduceScatter, scattered);
    journey.collective(CollectiveKind::AllReduce, partial & !scattered);
    while journey.now != *goal {
        if !(journey.slice() || journey.permute() || journey.exchange()) {
            journey.gather();
        }
    }
    journey.legs
}

/// An array on its way from one split to another.
struct Journey<'a> {
    atoms: &'a Atoms,
    rank: usize,
    now: Split,
    goal: &'a Split,
    legs: Vec<Leg>,
}

impl Journey<'_> {
    /// What a dimension has yet to gain, if it has nothing to lose.
    fn missing(&self, dim: usize) -> Option<Axes> {
        let (now, goal) = (self.now.dim(dim), self.goal.dim(dim));
        now.is_prefix_of(goal).then(|| goal.skip(now.len()))
    }

    /// What a dimension has to lose.
    fn surplus(&self, dim: usize) -> Axes {
        let now = self.now.dim(dim);
        now.skip(now.common_prefix(self.goal.dim(dim)).len())
    }

    fn gain(&mut self, dim: usize, axes: Axes) {
        self.now.set_dim(dim, self.now.dim(dim).then(axes));
    }

    /// Drops and returns the `count` most minor atoms.
    fn lose(&mut self, dim: usize, count: u32) -> Axes {
        let now = self.now.dim(dim);
        self.now.set_dim(dim, now.take(now.len() - count));
        now.skip(now.len() - count)
    }

    /// Gives each dimension the atoms that it is waiting for among `available`, and returns them.
    fn gain_from(&mut self, available: AtomSet) -> AtomSet {
        (0..self.rank).fold(0, |gained, dim| {
            let axes = self.missing(dim).unwrap_or_default().prefix_within(available);
            self.gain(dim, axes);
            gained | axes.set()
        })
    }

    /// Notes how the array came to be where it now is.
    fn arrive(&mut self, means: Means) {
        self.legs.push((means, self.now.clone()));
    }

    fn collective(&mut self, kind: CollectiveKind, atoms: AtomSet) {
        if atoms != 0 {
            self.arrive(Means::Collective(kind, atoms));
        }
    }

    fn slice(&mut self) -> bool {
        let used = self.now.used();
        let available =
            if used == 0 { !0 } else { self.atoms.grid(used).map_or(0, |grid| grid.set & !used) };
        let is_sliced = self.gain_from(available) != 0;
        if is_sliced {
            self.arrive(Means::Slice);
        }
        is_sliced
    }

    /// Applies when only the owners of the tiles change, once any extra cuts are made locally.
    fn permute(&mut self) -> bool {
        let counts = |split: &Split| {
            (0..self.rank).map(|dim| self.atoms.count(split.dim(dim))).collect::<Dims>()
        };
        let (now, goal) = (counts(&self.now), counts(self.goal));
        if !izip!(&now, &goal).all(|(now, goal)| goal % now == 0) {
            return false;
        }
        let Some(pairs) = between(self.atoms, &self.now, self.goal, self.rank) else {
            return false;
        };
        let along = self.now.used() | self.goal.used();
        self.now = self.goal.clone();
        if now != goal {
            self.arrive(Means::Slice);
        }
        self.arrive(Means::Permute(pairs, along));
        true
    }

    /// An all-to-all moves the minor atoms of one dimension to another that is waiting for them.
    fn exchange(&mut self) -> bool {
        let found = iproduct!(0..self.rank, 0..self.rank).find_map(|(from, to)| {
            let (surplus, missing) = (self.surplus(from), self.missing(to)?);
            let mut tails = (0..surplus.len()).map(|kept| surplus.skip(kept));
            let moved = tails.find(|tail| missing.take(tail.len()).set() == tail.set())?;
            Some((from, to, missing.take(moved.len())))
        });
        let Some((from, to, axes)) = found else { return false };
        self.lose(from, axes.len());
        self.gain(to, axes);
        self.collective(CollectiveKind::AllToAll, axes.set());
        true
    }

    /// Gathers atoms that the goal has no use for, or failing that one dimension's whole surplus.
    fn gather(&mut self) {
        let (wanted, dims) = (self.goal.used(), 0..self.rank);
        let unwanted = |dim: usize| {
            let atoms = self.surplus(dim).atoms();
            atoms.fold(0, |minor, atom| if wanted >> atom & 1 == 0 { minor + 1 } else { 0 })
        };
        let mut losses: SmallVec<[(usize, u32); 4]> =
            dims.clone().map(|dim| (dim, unwanted(dim))).filter(|loss| loss.1 > 0).collect();
        if losses.is_empty() {
            losses.extend(dims.map(|dim| (dim, self.surplus(dim).len())).find(|loss| loss.1 > 0));
        }
        if losses.is_empty() {
            // What is left to gain belongs to another mesh.
            losses.extend((0..self.rank).map(|dim| (dim, self.now.dim(dim).len())));
        }
        let was_needed =
            losses.iter().any(|&(dim, count)| count > 0 && self.surplus(dim).set() & wanted != 0);
        let lost =
            losses.into_iter().fold(0, |lost, (dim, count)| lost | self.lose(dim, count).set());
        if was_needed && self.now.is_whole() {
            self.arrive(Means::Replication(lost));
        } else {
            self.collective(CollectiveKind::AllGather, lost);
        }
    }
}
