//! Pairs the programs and ops of two runs, although their names and lines may have moved.
//!
//! What an op does counts before what it is called: ops are paired first by their shapes and work,
//! those pairs show how lines have moved, and only then are the rest paired by line and by name.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::{Change, ProgramChange};
use crate::{Op, Program, Record, Source};

/// What one jitted function was compiled to in the base and in the head. A side may be empty.
pub(super) struct Family<'a> {
    pub sides: [Vec<&'a Program>; 2],
}

/// An op, with its share of the calls of its family.
#[derive(Clone, Copy)]
pub(super) struct Weighted<'a> {
    pub op: &'a Op,
    pub weight: f64,
}

pub(super) struct Pairing<'a> {
    /// Base and head; an op that was added or removed has only one.
    pub pairs: Vec<[Option<Weighted<'a>>; 2]>,
    /// The head's line for each of the base's that is known to have moved or stayed.
    lines: FxHashMap<&'a Source, &'a Source>,
}

impl<'a> Pairing<'a> {
    /// Where a line of the base is in the head.
    pub fn in_head(&self, line: &'a Source) -> &'a Source {
        self.lines.get(line).copied().unwrap_or(line)
    }
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// Moves the items of `sides` that have equal keys into `pairs`, in order.
fn pair_by<T: Copy>(
    sides: &mut [Vec<T>; 2],
    pairs: &mut Vec<[Option<T>; 2]>,
    key: impl Fn(usize, &T) -> Option<u64>,
) {
    let [base, head] = sides;
    let mut waiting = FxHashMap::<u64, VecDeque<usize>>::default();
    for (index, key) in
        base.iter().enumerate().filter_map(|(index, item)| Some((index, key(0, item)?)))
    {
        waiting.entry(key).or_default().push_back(index);
    }
    let mut is_paired = vec![false; base.len()];
    head.retain(|item| {
        let Some(index) = key(1, item).and_then(|key| waiting.get_mut(&key)?.pop_front()) else {
            return true;
        };
        is_paired[index] = true;
        pairs.push([Some(base[index]), Some(*item)]);
        false
    });
    let mut is_paired = is_paired.into_iter();
    base.retain(|_| is_paired.next() == Some(false));
}

/// The families that changed, and the names of the programs that did not.
pub(super) fn families<'a>(base: &'a Record, head: &'a Record) -> (Vec<Family<'a>>, Vec<&'a str>) {
    let mut sides = [base, head].map(|record| record.programs.iter().collect_vec());
    let mut same = Vec::new();
    pair_by(&mut sides, &mut same, |_, program| {
        let ops = program.ops.iter().fold(0u64, |sum, op| sum.wrapping_add(work(op)));
        Some(hash((
            ops,
            program.calls,
            program.compiles,
            program.seconds.to_bits(),
            program.peak_hbm_bytes,
            program.memory.aliased_bytes,
        )))
    });
    let unchanged =
        same.iter().flatten().flatten().map(|program| program.name.as_str()).collect_vec();

    let mut by_name = IndexMap::<&str, Family>::new();
    for (side, program) in sides
        .iter()
        .enumerate()
        .flat_map(|(side, programs)| programs.iter().map(move |&it| (side, it)))
    {
        by_name.entry(&program.name).or_insert_with(|| Family { sides: Default::default() }).sides
            [side]
            .push(program);
    }
    let (mut families, alone): (Vec<_>, Vec<_>) =
        by_name.into_values().partition(|it| it.sides.iter().all(|side| !side.is_empty()));
    families.extend(pair_renamed(alone));
    (families, unchanged)
}

/// Joins a family that only the base has to the most alike that only the head has.
fn pair_renamed(alone: Vec<Family<'_>>) -> Vec<Family<'_>> {
    /// Comparing all with all is kept to the longest of each side.
    const MOST_COMPARED: usize = 200;
    const LEAST_SHARED: f64 = 0.5;
    let longest_first =
        alone.into_iter().sorted_by(|a, b| b.total_seconds().total_cmp(&a.total_seconds()));
    let (mut removed, mut added): (Vec<_>, Vec<_>) =
        longest_first.partition(|it| it.sides[1].is_empty());
    let features = |family: &Family| -> FxHashSet<u64> {
        let ops = family.sides.iter().flatten().flat_map(|program| &program.ops);
        let counts = ops.map(|op| hash((&op.kind, primitive(op), phase(op)))).counts();
        counts
            .into_iter()
            .flat_map(|(kind, count)| (0..count).map(move |nth| hash((kind, nth))))
            .collect()
    };
    let mut candidates = removed.iter().take(MOST_COMPARED).map(features).collect_vec();
    for family in added.iter_mut().take(MOST_COMPARED) {
        let own = features(family);
        let shared = |other: &FxHashSet<u64>| {
            own.intersection(other).count() as f64 / own.len().max(other.len()).max(1) as f64
        };
        let best =
            candidates.iter().map(shared).enumerate().rev().max_by(|a, b| a.1.total_cmp(&b.1));
        if let Some((index, _)) = best.filter(|&(_, share)| share >= LEAST_SHARED) {
            candidates.remove(index);
            family.sides[0] = std::mem::take(&mut removed.remove(index).sides[0]);
        }
    }
    added.extend(removed);
    added
}

/// Everything about an op but its names and its time, which also depends on its neighbours.
fn work(op: &Op) -> u64 {
    hash((
        &op.kind,
        &op.tile,
        &op.shape,
        &op.precision,
        op.calls,
        op.flops.to_bits(),
        op.hbm_bytes,
        op.collective_bytes,
    ))
}

fn primitive(op: &Op) -> &str {
    op.name.rsplit('/').next().unwrap_or_default()
}

/// Whether JAX made the op for the backward pass, and whether to compute something again there.
fn phase(op: &Op) -> (bool, bool) {
    (op.name.contains("transpose("), is_recomputation(op))
}

pub(super) fn is_recomputation(op: &Op) -> bool {
    op.name.contains("rematted_computation")
}

/// `[8,128]` of `f32[8,128]`.
pub(super) fn dims(ty: &str) -> &str {
    ty.find('[').map_or("", |start| &ty[start..])
}

impl<'a> Family<'a> {
    pub fn name(&self) -> &'a str {
        self.sides.iter().flatten().next_back().map_or("", |program| &program.name)
    }

    pub fn calls(&self) -> Change {
        self.each_side(|programs| programs.iter().map(|program| program.calls as f64).sum())
    }

    /// The program of each side that needs the most memory.
    pub fn fullest(&self) -> [Option<&'a Program>; 2] {
        self.sides
            .each_ref()
            .map(|programs| programs.iter().copied().max_by_key(|it| it.peak_hbm_bytes))
    }

    fn total_seconds(&self) -> f64 {
        self.sides.iter().flatten().map(|program| program.total_seconds()).sum()
    }

    fn each_side(&self, measure: impl Fn(&[&Program]) -> f64) -> Change {
        // An empty sum of floats is minus zero.
        Change { base: measure(&self.sides[0]) + 0.0, head: measure(&self.sides[1]) + 0.0 }
    }

    pub fn change(&self) -> ProgramChange {
        let mean = |of_call: fn(&Program) -> f64| {
            self.each_side(|programs| {
                let calls: f64 = programs.iter().map(|it| it.calls as f64).sum();
                programs.iter().map(|it| of_call(it) * (it.calls as f64 / calls.max(1.0))).sum()
            })
        };
        let [base, head] =
            self.fullest().map(|program| program.map_or(0.0, |it| it.peak_hbm_bytes as f64));
        ProgramChange {
            name: self.name().to_owned(),
            base_name: self.sides[0].first().map_or(self.name(), |it| &it.name).to_owned(),
            calls: self.calls(),
            compiles: self.each_side(|programs| programs.iter().map(|it| it.compiles as f64).sum()),
            seconds: mean(|program| program.seconds),
            peak_hbm_bytes: Change { base, head },
            sent_bytes: mean(|program| {
                program.ops.iter().map(|op| op.collective_bytes as f64).sum()
            }),
        }
    }

    /// One side's ops, where those that its programs have in common are one.
    fn ops(&self, side: usize, calls: f64) -> Vec<Weighted<'a>> {
        let (mut ops, mut known) = (Vec::<Weighted>::new(), FxHashMap::default());
        for program in &self.sides[side] {
            let (weight, mut seen) =
                (program.calls as f64 / calls.max(1.0), FxHashMap::<u64, u32>::default());
            for op in &program.ops {
                let key = hash((work(op), &op.name, &op.source, op.seconds.to_bits()));
                let nth = *seen.entry(key).and_modify(|count| *count += 1).or_default();
                let index = *known.entry((key, nth)).or_insert(ops.len());
                ops.extend((index == ops.len()).then_some(Weighted { op, weight: 0.0 }));
                ops[index].weight += weight;
            }
        }
        ops
    }

    pub fn pair_ops(&self) -> Pairing<'a> {
        let calls = self.calls();
        let (mut sides, mut pairs) =
            ([self.ops(0, calls.base), self.ops(1, calls.head)], Vec::new());
        let within_jit = |op: &'a Op| op.name.split_once('/').map_or("", |parts| parts.1);
        pair_by(&mut sides, &mut pairs, |_, it| {
            Some(hash((work(it.op), within_jit(it.op), &it.op.source)))
        });
        pair_by(&mut sides, &mut pairs, |_, it| Some(hash((work(it.op), within_jit(it.op)))));
        pair_by(&mut sides, &mut pairs, |_, it| {
            Some(hash((work(it.op), primitive(it.op), phase(it.op))))
        });

        let lines = moved_lines(&pairs);
        let role = |op: &Op| hash((&op.kind, primitive(op), phase(op), &op.axes));
        let line = |side: usize, op: &'a Op| {
            op.source
                .as_ref()
                .map(|it| lines.get(it).filter(|_| side == 0).map_or(it, |moved| *moved))
        };
        pair_by(&mut sides, &mut pairs, |side, it| {
            Some(hash((role(it.op), line(side, it.op), dims(&it.op.shape))))
        });
        pair_by(&mut sides, &mut pairs, |_, it| {
            Some(hash((role(it.op), within_jit(it.op), dims(&it.op.shape))))
        });
        pair_by(&mut sides, &mut pairs, |side, it| Some(hash((role(it.op), line(side, it.op)))));
        // Pairing collectives any more loosely would hide a new one behind one that went.
        pair_by(&mut sides, &mut pairs, |_, it| {
            (it.op.in_flight_seconds == 0.0).then(|| role(it.op))
        });

        let [removed, added] = sides;
        pairs.extend(
            removed
                .into_iter()
                .map(|it| [Some(it), None])
                .chain(added.into_iter().map(|it| [None, Some(it)])),
        );
        Pairing { pairs, lines }
    }
}

/// Each of the base's lines goes to the head's line with which most of its ops are paired.
fn moved_lines<'a>(pairs: &[[Option<Weighted<'a>>; 2]]) -> FxHashMap<&'a Source, &'a Source> {
    let moves = pairs.iter().filter_map(|[base, head]| {
        Some((base.as_ref()?.op.source.as_ref()?, head.as_ref()?.op.source.as_ref()?))
    });
    let votes = moves.counts().into_iter();
    let winners_last = votes.sorted_by_key(|&((_, head), votes)| (votes, &head.file, head.line));
    winners_last.map(|(sources, _)| sources).collect()
}
