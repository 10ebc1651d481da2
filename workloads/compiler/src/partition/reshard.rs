//! The collectives that take an array from one sharding to another, as XLA would choose them.

use itertools::{iproduct, izip};
use smallvec::SmallVec;
use tpusim_core::{Bytes, CollectiveKind, Pairs, Transfer};
use tpusim_ir::{Dims, FactorKind, OpId, OpKind, TensorType, WindowDimension};

use super::{Choice, Partitioner};
use crate::graph::{ArrayId, Arrays, Movement, Role};
use crate::sharding::{AtomSet, Axes, Split};

const PARTIAL: &str = "each device holds a partial result";
const GATHERED: &str = "the array is sharded where its user needs it whole";
const MOVED: &str = "a mesh axis moves to another dimension";
const REORDERED: &str = "the tiles belong on other devices";
const EDGES: &str = "each tile needs the edge of its neighbour";

/// An array on its way from one split to another.
struct Journey<'a> {
    array: ArrayId,
    whole: &'a TensorType,
    now: Split,
    goal: &'a Split,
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
        (0..self.whole.rank()).fold(0, |gained, dim| {
            let axes = self.missing(dim).unwrap_or_default().prefix_within(available);
            self.gain(dim, axes);
            gained | axes.set()
        })
    }
}

impl Partitioner<'_> {
    /// Cheap steps come first, since they shrink what the later ones send.
    pub(super) fn reshard(
        &mut self,
        array: ArrayId,
        whole: &TensorType,
        from: &Split,
        goal: &Split,
    ) -> ArrayId {
        if from == goal || whole.element_count() == 0 {
            return array;
        }
        let mut journey = Journey { array, whole, now: from.clone(), goal };
        let partial = from.unreduced & !goal.unreduced;
        let scattered = journey.gain_from(partial);
        self.step(&mut journey, CollectiveKind::ReduceScatter, scattered, PARTIAL);
        self.step(&mut journey, CollectiveKind::AllReduce, partial & !scattered, PARTIAL);
        journey.now.unreduced = goal.unreduced;
        while journey.now != *goal {
            if !(self.slice(&mut journey)
                || self.permute(&mut journey)
                || self.exchange(&mut journey))
            {
                self.gather(&mut journey);
            }
        }
        journey.array
    }

    fn slice(&mut self, journey: &mut Journey) -> bool {
        let used = journey.now.used();
        let available = if used == 0 {
            !0
        } else {
            self.shardings.atoms().grid(used).map_or(0, |grid| grid.set & !used)
        };
        let is_sliced = journey.gain_from(available) != 0;
        if is_sliced {
            journey.array = self.derive(Role::Slice, journey.array, self.tile(journey));
        }
        is_sliced
    }

    /// Applies when only the owners of the tiles change, once any extra cuts are made locally.
    fn permute(&mut self, journey: &mut Journey) -> bool {
        let atoms = self.shardings.atoms();
        let counts = |split: &Split| {
            (0..journey.whole.rank()).map(|dim| atoms.count(split.dim(dim))).collect::<Dims>()
        };
        let (now, goal) = (counts(&journey.now), counts(journey.goal));
        if !izip!(&now, &goal).all(|(now, goal)| goal % now == 0) {
            return false;
        }
        let Some(pairs) =
            self.routes.between(atoms, &journey.now, journey.goal, journey.whole.rank())
        else {
            return false;
        };
        let channel = journey.now.used() | journey.goal.used();
        journey.now = journey.goal.clone();
        if now != goal {
            journey.array = self.derive(Role::Slice, journey.array, self.tile(journey));
        }
        journey.array = self.send(journey.array, self.tile(journey), pairs, channel, REORDERED);
        true
    }

    /// An all-to-all moves the minor atoms of one dimension to another that is waiting for them.
    fn exchange(&mut self, journey: &mut Journey) -> bool {
        let dims = 0..journey.whole.rank();
        let found = iproduct!(dims.clone(), dims).find_map(|(from, to)| {
            let (surplus, missing) = (journey.surplus(from), journey.missing(to)?);
            let mut tails = (0..surplus.len()).map(|kept| surplus.skip(kept));
            let moved = tails.find(|tail| missing.take(tail.len()).set() == tail.set())?;
            Some((from, to, missing.take(moved.len())))
        });
        let Some((from, to, axes)) = found else { return false };
        journey.lose(from, axes.len());
        journey.gain(to, axes);
        self.step(journey, CollectiveKind::AllToAll, axes.set(), MOVED);
        true
    }

    /// Gathers atoms that the goal has no use for, or failing that one dimension's whole surplus.
    fn gather(&mut self, journey: &mut Journey) {
        let (wanted, dims) = (journey.goal.used(), 0..journey.whole.rank());
        let unwanted = |dim: usize| {
            let atoms = journey.surplus(dim).atoms();
            atoms.fold(0, |minor, atom| if wanted >> atom & 1 == 0 { minor + 1 } else { 0 })
        };
        let mut losses: SmallVec<[(usize, u32); 4]> =
            dims.clone().map(|dim| (dim, unwanted(dim))).filter(|loss| loss.1 > 0).collect();
        if losses.is_empty() {
            losses
                .extend(dims.map(|dim| (dim, journey.surplus(dim).len())).find(|loss| loss.1 > 0));
        }
        if losses.is_empty() {
            // What is left to gain belongs to another mesh.
            losses.extend((0..journey.whole.rank()).map(|dim| (dim, journey.now.dim(dim).len())));
        }
        let was_needed = losses
            .iter()
            .any(|&(dim, count)| count > 0 && journey.surplus(dim).set() & wanted != 0);
        let lost =
            losses.into_iter().fold(0, |lost, (dim, count)| lost | journey.lose(dim, count).set());
        self.step(journey, CollectiveKind::AllGather, lost, GATHERED);
        if was_needed && journey.now.is_whole() {
            let user = self.op.map_or_else(|| "a result".to_owned(), |op| self.module.describe(op));
            self.warn(format!(
                "{} is replicated on its way from one sharding to another, for {user}",
                journey.whole
            ));
        }
    }

    fn tile(&self, journey: &Journey) -> TensorType {
        journey
            .whole
            .with_dims(&self.shardings.atoms().tile_dims(&journey.whole.dims, &journey.now))
    }

    /// Adds the collective that has brought the journey to where it now is.
    fn step(
        &mut self,
        journey: &mut Journey,
        kind: CollectiveKind,
        atoms: AtomSet,
        reason: &'static str,
    ) {
        if atoms != 0 {
            let (groups, route) =
                self.routes.along(self.shardings.atoms(), atoms, self.module, self.hardware);
            let bytes = Bytes(self.graph.arrays[journey.array].unpadded_bytes());
            let movement =
                Movement::new(Transfer::Collective { kind, bytes, groups }, route, Some(reason));
            journey.array =
                self.derive(Role::Transfer(movement), journey.array, self.tile(journey));
        }
    }

    fn send(
        &mut self,
        array: ArrayId,
        ty: TensorType,
        pairs: Pairs,
        atoms: AtomSet,
        reason: &'static str,
    ) -> ArrayId {
        let atoms = self.shardings.atoms().grid(atoms).map_or(0, |_| atoms);
        let route = (atoms != 0).then(|| {
            self.routes.along(self.shardings.atoms(), atoms, self.module, self.hardware).1
        });
        let bytes = Bytes(self.graph.arrays[array].unpadded_bytes());
        let movement = Movement::new(
            Transfer::Permute { bytes, pairs },
            route.unwrap_or_default(),
            Some(reason),
        );
        self.derive(Role::Transfer(movement), array, ty)
    }

    /// Where an op shifts or slides along a dimension that is cut, has its first operand's edges
    /// sent to the next device, and makes them an input of the op.
    pub(super) fn exchange_edges(&mut self, id: OpId, choice: &Choice, inputs: &mut Arrays) {
        let (op, atoms) = (&self.module[id], self.shardings.atoms());
        for link in choice.rule.links.iter().take_while(|link| link.tensor == 0) {
            let (axes, dim) = (choice.factors[link.factor as usize], link.dim as usize);
            if axes.is_empty()
                || choice.rule.factors[link.factor as usize].kind != FactorKind::Permutation
            {
                continue;
            }
            let mut edge = self.graph.arrays[inputs[0]].ty.clone();
            let tiles = atoms.count(axes);
            let result_tile = choice.rule.factors[link.factor as usize].size.div_ceil(tiles);
            let result_tile = self.module[op.results[0]]
                .dims
                .get(dim)
                .map_or(result_tile, |extent| extent.div_ceil(tiles));
            edge.dims[dim] =
                edge_width(&op.kind, dim, edge.dims[dim], result_tile, tiles).min(edge.dims[dim]);
            if edge.element_count() > 0 {
                let pairs = self.routes.shift(atoms, axes);
                let sent = self.derive(Role::Slice, inputs[0], edge.clone());
                inputs.push(self.send(sent, edge, pairs, axes.set(), EDGES));
            }
        }
    }
}

/// The most elements along `dim` that a device needs from others.
fn edge_width(kind: &OpKind, dim: usize, tile: usize, result_tile: usize, tiles: usize) -> usize {
    // Tiles of the operand and of the result drift apart from the first device to the last.
    let drift = |offset: i128, step: i128| {
        offset.abs().max((offset + (tiles as i128 - 1) * step).abs()) as usize
    };
    let overlap = |window: &WindowDimension| {
        (window.size.saturating_sub(1) * window.window_dilation + 1).saturating_sub(window.stride)
    };
    match kind {
        OpKind::Slice(slice) => {
            let span = result_tile.saturating_mul(slice.strides[dim]);
            drift(slice.start[dim] as i128, span as i128 - tile as i128).min(span)
        }
        OpKind::Pad(padding) => {
            let span = tile as i128 * (padding.interior[dim] as i128 + 1);
            drift(padding.low[dim].into(), span - result_tile as i128)
        }
        OpKind::ReduceWindow(window) | OpKind::SelectAndScatter(window) => overlap(&window[dim]),
        OpKind::Convolution(numbers) => izip!(&numbers.input_spatial, &numbers.window)
            .find(|(at, _)| **at == dim)
            .map_or(0, |(_, window)| overlap(window)),
        _ => tile,
    }
}
