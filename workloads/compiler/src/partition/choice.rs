//! Which axes cut each factor of an op while it runs, when its tensors do not agree.

use itertools::{chain, izip};
use smallvec::{SmallVec, smallvec};
use tpusim_ir::{FactorKind, Module, Op, OpKind, Rule, TensorType};

use super::{SplitId, Splits};
use crate::sharding::{AtomSet, Atoms, Axes, Share, Split, compose, project};

pub(super) struct Choice {
    /// How each operand must be cut, then how each result comes out.
    pub splits: SmallVec<[SplitId; 8]>,
    /// Each factor's size on one device.
    pub extents: SmallVec<[usize; 8]>,
    pub edges: Vec<Edge>,
    /// Whether an operand is cut where the op cannot be.
    pub is_forced: bool,
}

/// A dimension of the first operand that is cut, though the op shifts or slides along it.
pub(super) struct Edge {
    pub dim: usize,
    pub axes: Axes,
    /// Of its factor.
    pub size: usize,
}

/// Who asks for a factor to be cut.
#[derive(Clone, Copy)]
enum Claim {
    /// Every operand that has the factor, which is a reduction.
    AgreedReductions,
    Results,
    Operands,
    /// Operands that would cost more to gather than the results do.
    LargeOperands,
}

struct Chooser<'a> {
    op: &'a Op,
    rule: &'a Rule,
    atoms: &'a Atoms,
    types: SmallVec<[&'a TensorType; 8]>,
    /// How each tensor is cut or is wanted; `None` for a constant.
    given: SmallVec<[Option<&'a Split>; 8]>,
    /// The same, for each link.
    shares: SmallVec<[Share; 12]>,
}

impl Choice {
    /// `given` is how each operand is cut, unless it is a constant, and how each result is wanted.
    pub fn new(
        module: &Module,
        op: &Op,
        rule: &Rule,
        atoms: &Atoms,
        given: &[Option<SplitId>],
        known: &mut Splits,
    ) -> Self {
        use Claim::*;
        let types = chain(&op.operands, &op.results).map(|&value| &module[value]).collect();
        let given: SmallVec<[_; 8]> = given.iter().map(|it| it.map(|id| &known[id])).collect();
        let mut shares = SmallVec::new();
        for links in rule.dimensions() {
            let axes =
                given[links[0].tensor as usize].map(|split| split.dim(links[0].dim as usize));
            project(atoms, rule, links, axes.unwrap_or_default(), true, &mut shares);
        }
        let chooser = Chooser { op, rule, atoms, types, given, shares };
        let orders: &[&[Claim]] = match op.kind {
            OpKind::Reduce { .. } => &[&[Operands, Results]],
            OpKind::Gather(_) | OpKind::Scatter(_) => &[
                &[Results, LargeOperands],
                &[AgreedReductions, Results, LargeOperands],
                &[Operands, Results],
            ],
            _ => &[&[AgreedReductions, Results, LargeOperands]],
        };
        let mut candidates = orders.iter().map(|order| chooser.candidate(order));
        let best = match orders.len() {
            1 => candidates.next(),
            _ => candidates.min_by_key(|(_, splits)| chooser.bytes_moved(splits)),
        };
        let (factors, splits) = best.unwrap_or_default();
        let is_forced = chooser.is_forced();
        drop(chooser);
        let extents =
            izip!(&rule.factors, &factors).map(|(it, &axes)| it.size.div_ceil(atoms.count(axes)));
        let edges = rule.links.iter().take_while(|link| link.tensor == 0).filter_map(|link| {
            let (factor, axes) =
                (rule.factors[link.factor as usize], factors[link.factor as usize]);
            let edge = Edge { dim: link.dim as usize, axes, size: factor.size };
            (factor.kind == FactorKind::Permutation && !axes.is_empty()).then_some(edge)
        });
        let splits = splits.iter().map(|split| known.id(split)).collect();
        Self { splits, extents: extents.collect(), edges: edges.collect(), is_forced }
    }
}

impl Chooser<'_> {
    fn candidate(&self, order: &[Claim]) -> (SmallVec<[Axes; 6]>, SmallVec<[Split; 3]>) {
        let mut factors: SmallVec<[Axes; 6]> = smallvec![Axes::default(); self.rule.factors.len()];
        let results = &self.given[self.rule.operand_count..];
        let unreduced = |splits: &[Option<&Split>]| {
            splits.iter().flatten().fold(0, |set, split| set | split.unreduced)
        };
        let kept = unreduced(results) & unreduced(&self.given[..self.rule.operand_count]);
        let mut used: AtomSet = kept;
        for &claim in order {
            for (link, share) in
                izip!(&self.rule.links, &self.shares).filter(|(_, share)| !share.axes.is_empty())
            {
                let chosen = factors[link.factor as usize];
                if chosen == share.axes || !chosen.is_prefix_of(share.axes) {
                    continue;
                }
                let axes = self.claimed(claim, link.tensor as usize, link.factor, share.axes);
                let axes = self.feasible(link.factor, axes.prefix_within(!used | chosen.set()));
                if axes.len() > chosen.len() && self.atoms.grid(used | axes.set()).is_some() {
                    factors[link.factor as usize] = axes;
                    used |= axes.set();
                }
            }
        }
        let splits = self.splits(&mut factors, kept);
        (factors, splits)
    }

    /// As much of a tensor's `axes` for a factor as the claim covers.
    fn claimed(&self, claim: Claim, tensor: usize, factor: u32, axes: Axes) -> Axes {
        let is_operand = tensor < self.rule.operand_count;
        let is_reduction = self.rule.factors[factor as usize].kind == FactorKind::Reduction;
        let operands = || {
            let shares = izip!(&self.rule.links, &self.shares);
            shares.filter(|(link, _)| {
                let tensor = link.tensor as usize;
                link.factor == factor
                    && tensor < self.rule.operand_count
                    && self.given[tensor].is_some()
            })
        };
        let holds = match claim {
            Claim::AgreedReductions if is_operand && is_reduction => {
                return operands()
                    .fold(axes, |agreed, (_, share)| agreed.common_prefix(share.axes));
            }
            Claim::AgreedReductions => false,
            Claim::Results => !is_operand,
            Claim::Operands => is_operand,
            Claim::LargeOperands => {
                let gathered = operands().filter(|(_, share)| share.axes == axes);
                let gathered: u128 = gathered
                    .map(|(link, _)| {
                        self.tile_bytes(link.tensor as usize) * self.atoms.count(axes) as u128
                    })
                    .sum();
                let results: u128 = (self.rule.operand_count..self.types.len())
                    .map(|tensor| self.tile_bytes(tensor))
                    .sum();
                is_operand && gathered > results
            }
        };
        if holds { axes } else { Axes::default() }
    }

    /// As much of `axes` as the op can run with on a factor.
    fn feasible(&self, factor: u32, axes: Axes) -> Axes {
        let about = self.rule.factors[factor as usize];
        match (about.kind, &self.op.kind) {
            (FactorKind::Whole | FactorKind::Blocked, _) => Axes::default(),
            // A window may reach no further than the next device.
            (
                FactorKind::Permutation,
                OpKind::ReduceWindow(window) | OpKind::SelectAndScatter(window),
            ) if window[factor as usize].size > about.size / self.atoms.count(axes) + 1 => {
                Axes::default()
            }
            (_, OpKind::Reshape) => self.atoms.dividing(axes, about.size),
            _ => axes,
        }
    }

    /// Drops the axes of factors that some dimension cannot express, then cuts every tensor.
    fn splits(&self, factors: &mut [Axes], kept: AtomSet) -> SmallVec<[Split; 3]> {
        'again: loop {
            let mut splits: SmallVec<[Split; 3]> = smallvec![Split::default(); self.types.len()];
            for links in self.rule.dimensions() {
                let (axes, reached) = compose(self.atoms, self.rule, links, |index| {
                    factors[links[index].factor as usize]
                });
                if let Some(lost) =
                    links[reached..].iter().find(|link| !factors[link.factor as usize].is_empty())
                {
                    factors[lost.factor as usize] = Axes::default();
                    continue 'again;
                }
                if !axes.is_empty() {
                    splits[links[0].tensor as usize].set_dim(links[0].dim as usize, axes);
                }
            }
            let reductions = izip!(&self.rule.factors, &*factors)
                .filter(|(about, _)| about.kind == FactorKind::Reduction);
            let partial = reductions.fold(kept, |set, (_, axes)| set | axes.set());
            for (tensor, split) in splits.iter_mut().enumerate() {
                split.unreduced = match tensor < self.rule.operand_count {
                    true => self.given[tensor].map_or(0, |given| given.unreduced & kept),
                    false => partial & !split.used(),
                };
            }
            return splits;
        }
    }

    /// Roughly what each device would receive.
    fn bytes_moved(&self, splits: &[Split]) -> u128 {
        let moved = |(tensor, given): (usize, &Option<&Split>)| {
            let (given, chosen, ty) = ((*given)?, &splits[tensor], self.types[tensor]);
            let (from, to) =
                if tensor < self.rule.operand_count { (given, chosen) } else { (chosen, given) };
            let is_local = (0..ty.rank()).all(|dim| from.dim(dim).is_prefix_of(to.dim(dim)));
            let sums =
                if from.unreduced & !to.unreduced == 0 { 0 } else { 2 * self.bytes(ty, from) };
            Some(sums + if is_local { 0 } else { self.bytes(ty, to) })
        };
        self.given.iter().enumerate().filter_map(moved).sum()
    }

    fn tile_bytes(&self, tensor: usize) -> u128 {
        self.given[tensor].map_or(0, |split| self.bytes(self.types[tensor], split))
    }

    fn bytes(&self, ty: &TensorType, split: &Split) -> u128 {
        self.atoms.tile_dims(&ty.dims, split).iter().product::<usize>() as u128
            * ty.dtype.host_bytes() as u128
    }

    fn is_forced(&self) -> bool {
        let mut shares = izip!(&self.rule.links, &self.shares);
        self.rule.links.is_empty()
            || shares.any(|(link, share)| {
                (link.tensor as usize) < self.rule.operand_count
                    && (!share.overflow.is_empty()
                        || self.feasible(link.factor, share.axes) != share.axes)
            })
    }
}
