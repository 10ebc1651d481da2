//! Spreads axes along factors until nothing changes.
//!
//! Where shardings conflict the first to arrive wins, so the order is Shardy's: users' priorities
//! first; within each, ops that pass data through before those that change its shape; and within an
//! op, the axes of the largest tensor.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;
use tpusim_ir::{FactorKind, Rule};

use super::{AtomSet, Atoms, Axes, Share, compose, project};

/// One sharding to decide. Values that must be sharded alike have the same slot.
pub(super) struct Slot {
    pub dims: Range<usize>,
    pub used: AtomSet,
    pub banned: AtomSet,
    pub unreduced: AtomSet,
    pub is_annotated: bool,
    /// For a maximal sharding, which is otherwise timed as replication.
    pub device: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Dimension {
    pub axes: Axes,
    pub is_closed: bool,
}

/// A rule over slots. A tensor without a slot is a constant, which takes any sharding for free.
pub(super) struct Tie {
    pub rule: Rule,
    pub slots: SmallVec<[Option<u32>; 4]>,
    pub kind: TieKind,
    /// Whether an operand has other users, with whom it might conflict.
    pub is_contested: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TieKind {
    Elementwise,
    /// Reshapes, transposes and the edges of control flow.
    PassThrough,
    DynamicSlice,
    Broadcast,
    Other,
    /// A value and the program's result that it is.
    Result,
    /// A value outside a manual computation and its tile inside, which lacks these atoms.
    Manual(AtomSet),
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    None,
    Forward,
    Backward,
    Both,
}

const PHASES: u8 = 5;

impl Tie {
    fn direction(&self, phase: u8, factor: FactorKind) -> Direction {
        let is_due = phase >= u8::from(self.is_contested);
        match self.kind {
            _ if factor == FactorKind::Blocked => Direction::None,
            _ if phase >= self.last_phase() => Direction::Both,
            TieKind::Broadcast if phase >= 2 => Direction::Backward,
            _ if phase == 2 && factor == FactorKind::PassThrough => Direction::Both,
            TieKind::DynamicSlice if is_due => Direction::Forward,
            _ => Direction::None,
        }
    }

    fn first_phase(&self) -> u8 {
        match self.kind {
            TieKind::Broadcast | TieKind::Other => 2,
            _ => self.is_contested.into(),
        }
    }

    /// The phase from which every factor propagates both ways.
    fn last_phase(&self) -> u8 {
        match self.kind {
            TieKind::Broadcast => 4,
            TieKind::DynamicSlice | TieKind::Other => 3,
            _ => self.is_contested.into(),
        }
    }
}

#[derive(Default)]
pub(super) struct Solver {
    pub atoms: Atoms,
    pub slots: Vec<Slot>,
    pub dims: Vec<Dimension>,
    shares: Vec<Share>,
    changed: Vec<u32>,
}

impl Solver {
    pub fn solve(&mut self, ties: &[Tie]) {
        let (starts, neighbours) = neighbours(ties, self.slots.len());
        let results: Vec<&Tie> = ties.iter().filter(|tie| tie.kind == TieKind::Result).collect();
        let mut is_stale = vec![true; ties.len()];
        let mut is_queued = vec![false; ties.len()];
        let mut stack: Vec<u32> = Vec::with_capacity(ties.len());
        for phase in 0..PHASES {
            results.iter().for_each(|tie| self.apply(tie, phase));
            for (index, tie) in ties.iter().enumerate().rev() {
                is_queued[index] = true;
                if tie.kind != TieKind::Result && phase >= tie.first_phase() {
                    stack.push(index as u32);
                }
            }
            let mut current = u32::MAX;
            loop {
                for slot in self.changed.drain(..).map(|slot| slot as usize) {
                    for &other in &neighbours[starts[slot]..starts[slot + 1]] {
                        is_stale[other as usize] = true;
                        if other != current
                            && !std::mem::replace(&mut is_queued[other as usize], true)
                        {
                            stack.push(other);
                        }
                    }
                }
                let Some(next) = stack.pop() else { break };
                let (tie, index) = (&ties[next as usize], next as usize);
                (current, is_queued[index]) = (next, false);
                if is_stale[index] {
                    is_stale[index] = phase < tie.last_phase();
                    self.apply(tie, phase);
                }
            }
            results.iter().for_each(|tie| self.apply(tie, phase));
        }
    }

    fn apply(&mut self, tie: &Tie, phase: u8) {
        let slots = || tie.slots.iter().flatten().map(|&slot| &self.slots[slot as usize]);
        let used = slots().fold(0, |set, slot| set | slot.used);
        if used == 0 || self.atoms.grid(used).is_none() {
            return;
        }
        if let (TieKind::Manual(manual), [Some(outer), Some(inner)]) = (tie.kind, &tie.slots[..]) {
            return self.mirror(*outer, *inner, manual);
        }
        // A slot can only gain atoms that it lacks.
        if slots().all(|slot| slot.used == used) {
            return;
        }
        self.shares.clear();
        for links in tie.rule.dimensions() {
            let slot = tie.slots[links[0].tensor as usize].map(|slot| &self.slots[slot as usize]);
            let dim = slot.map(|slot| self.dims[slot.dims.start + links[0].dim as usize]);
            let Dimension { axes, is_closed } =
                dim.unwrap_or(Dimension { is_closed: true, ..Dimension::default() });
            project(&self.atoms, &tie.rule, links, axes, is_closed, &mut self.shares);
        }
        let offers = self.offers(tie, phase);
        if offers.is_empty() {
            return;
        }
        let first_result =
            tie.rule.links.partition_point(|link| (link.tensor as usize) < tie.rule.operand_count);
        for part in [first_result..tie.rule.links.len(), 0..first_result] {
            let mut start = part.start;
            for links in tie.rule.links[part].chunk_by(|a, b| a.tensor == b.tensor) {
                if let Some(slot) = tie.slots[links[0].tensor as usize] {
                    self.extend(tie, slot, start..start + links.len(), &offers);
                }
                start += links.len();
            }
        }
    }

    /// Each factor that some tensor could take more axes for, with the longest axes that all agree
    /// with, in the order in which they get their way.
    fn offers(&self, tie: &Tie, phase: u8) -> SmallVec<[(u32, Axes); 4]> {
        let rule = &tie.rule;
        let mut offers = SmallVec::<[(u32, Axes); 4]>::new();
        for (factor, about) in (0..).zip(&rule.factors) {
            let direction = tie.direction(phase, about.kind);
            let shares =
                || rule.links.iter().zip(&self.shares).filter(|(link, _)| link.factor == factor);
            let (mut axes, mut can_grow) = (Axes::default(), direction != Direction::None);
            for results in [direction == Direction::Backward, direction != Direction::Backward] {
                for (_, share) in shares()
                    .filter(|(link, _)| (link.tensor as usize >= rule.operand_count) == results)
                {
                    let common = axes.common_prefix(share.axes);
                    if common == axes && can_grow {
                        axes = share.axes;
                    } else if common != axes && common != share.axes {
                        (axes, can_grow) = (common, false);
                    }
                }
                can_grow &= direction == Direction::Both;
            }
            if shares().any(|(_, share)| !share.is_closed && share.axes.len() < axes.len()) {
                offers.push((factor, axes));
            }
        }
        if offers.len() > 1 {
            offers.sort_by_key(|&(factor, axes)| self.precedence(tie, factor, axes));
        }
        offers
    }

    /// The largest tensor that has the axes; then, if elementwise, the most tiles; then the first.
    fn precedence(&self, tie: &Tie, factor: u32, axes: Axes) -> impl Ord + use<> {
        let links = &tie.rule.links;
        let size = |tensor: u32| -> usize {
            let own = links.iter().filter(|link| link.tensor == tensor);
            own.fold(1, |size, link| {
                size.saturating_mul(tie.rule.factors[link.factor as usize].size)
            })
        };
        let sources = links.iter().zip(&self.shares);
        let sources =
            sources.filter(|(link, share)| link.factor == factor && axes.is_prefix_of(share.axes));
        let (size, tensor) =
            sources.map(|(link, _)| (Reverse(size(link.tensor)), link.tensor)).min().unzip();
        let tiles = if tie.kind == TieKind::Elementwise { self.atoms.count(axes) } else { 0 };
        (size, Reverse(tiles), tensor)
    }

    /// Gives one tensor, whose links are `range`, as much of each offer as it can take.
    fn extend(&mut self, tie: &Tie, slot: u32, range: Range<usize>, offers: &[(u32, Axes)]) {
        let rule = &tie.rule;
        let Slot { mut used, banned, .. } = self.slots[slot as usize];
        let is_operand = (rule.links[range.start].tensor as usize) < rule.operand_count;
        let mut has_grown = false;
        for &(factor, offer) in offers {
            let Some(index) = range.clone().find(|&index| rule.links[index].factor == factor)
            else {
                continue;
            };
            let share = self.shares[index];
            if share.is_closed {
                continue;
            }
            let mut axes = offer.prefix_within(!(banned | used) | share.axes.set());
            if !share.is_minor_most {
                axes = self.atoms.dividing(axes, rule.factors[factor as usize].size);
            }
            // An operand gains nothing from an axis that the result cannot have.
            if is_operand && tie.kind == TieKind::Elementwise {
                let result = rule.links.iter().rposition(|link| link.factor == factor);
                let result = self.shares[result.unwrap_or(index)].axes;
                axes = if result.is_prefix_of(axes) { result } else { axes };
            }
            if share.axes != axes && share.axes.is_prefix_of(axes) {
                self.shares[index].axes = axes;
                used |= axes.set();
                has_grown = true;
            }
        }
        let mut start = range.start;
        for links in rule.links[range].chunk_by(|a, b| a.dim == b.dim).filter(|_| has_grown) {
            let (axes, _) =
                compose(&self.atoms, rule, links, |index| self.shares[start + index].axes);
            self.grow(slot, links[0].dim as usize, axes);
            start += links.len();
        }
    }

    fn mirror(&mut self, outer: u32, inner: u32, manual: AtomSet) {
        for dim in 0..self.slots[outer as usize].dims.len() {
            let [whole, tile] = [outer, inner]
                .map(|slot| self.dims[self.slots[slot as usize].dims.start + dim].axes);
            self.grow(inner, dim, whole.only(!manual));
            self.grow(outer, dim, whole.only(manual).then(tile.only(!manual)));
        }
    }

    /// Shardings only ever gain atoms, which is why propagation ends.
    fn grow(&mut self, id: u32, dim: usize, axes: Axes) {
        let slot = &mut self.slots[id as usize];
        let dim = &mut self.dims[slot.dims.start + dim];
        let added = axes.skip(dim.axes.len()).set();
        if !dim.is_closed
            && added != 0
            && added & (slot.used | slot.banned) == 0
            && dim.axes.is_prefix_of(axes)
        {
            dim.axes = axes;
            slot.used |= added;
            self.changed.push(id);
        }
    }
}

/// The ties of each slot, in the order to stack them: its producer, then its users from the last.
fn neighbours(ties: &[Tie], slots: usize) -> (Vec<usize>, Vec<u32>) {
    let mut ends = vec![0; slots + 1];
    ties.iter()
        .flat_map(|tie| tie.slots.iter().flatten())
        .for_each(|&slot| ends[slot as usize] += 1);
    (1..=slots).for_each(|slot| ends[slot] += ends[slot - 1]);
    let mut list = vec![0; ends[slots]];
    for producers in [false, true] {
        for (index, tie) in (0..).zip(ties) {
            let (operands, results) = tie.slots.split_at(tie.rule.operand_count);
            for &slot in if producers { results } else { operands }.iter().flatten() {
                ends[slot as usize] -= 1;
                list[ends[slot as usize]] = index;
            }
        }
    }
    (ends, list)
}
