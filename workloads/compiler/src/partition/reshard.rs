//! The nodes that cut an array another way, and that fetch the edges of its neighbours' tiles.

use std::rc::Rc;

use itertools::izip;
use rustc_hash::FxHashMap;
use tpusim_core::{Bytes, CollectiveKind, Pairs, Transfer};
use tpusim_ir::{OpId, OpKind, TensorType, WindowDimension};

use super::choice::{Choice, Edge};
use super::journey::{Means, legs};
use super::{Partitioner, SplitId};
use crate::graph::{ArrayId, Arrays, Movement, Role};
use crate::sharding::AtomSet;

const PARTIAL: &str = "each device holds a partial result";
const GATHERED: &str = "the array is sharded where its user needs it whole";
const MOVED: &str = "a mesh axis moves to another dimension";
const REORDERED: &str = "the tiles belong on other devices";
const EDGES: &str = "each tile needs the edge of its neighbour";

/// The way from one split to another, for arrays of some rank.
pub(super) type Journeys = FxHashMap<([SplitId; 2], usize), Rc<[(Means, SplitId)]>>;

impl Partitioner<'_> {
    pub(super) fn reshard(
        &mut self,
        mut array: ArrayId,
        whole: &TensorType,
        [from, goal]: [SplitId; 2],
    ) -> ArrayId {
        if from == goal || whole.element_count() == 0 {
            return array;
        }
        let journey = self.journeys.entry(([from, goal], whole.rank())).or_insert_with(|| {
            let [from, goal] = [from, goal].map(|split| &self.splits[split]);
            let legs = legs(self.shardings.atoms(), whole.rank(), from, goal).into_iter();
            legs.map(|(means, split)| (means, self.splits.id(&split))).collect()
        });
        for (means, split) in Rc::clone(journey).iter() {
            let tile = self.splits.tile(whole, *split);
            array = match *means {
                Means::Slice => self.derive(Role::Slice, array, tile),
                Means::Collective(kind, atoms) => self.collective(array, tile, kind, atoms),
                Means::Permute(ref pairs, atoms) => {
                    self.send(array, tile, pairs.clone(), atoms, REORDERED)
                }
                Means::Replication(atoms) => {
                    let user = self.op.map_or("a result".into(), |op| self.module.describe(op));
                    self.warn(format!(
                        "{whole} is replicated on its way from one sharding to another, for {user}"
                    ));
                    self.collective(array, tile, CollectiveKind::AllGather, atoms)
                }
            };
        }
        array
    }

    fn collective(
        &mut self,
        array: ArrayId,
        tile: TensorType,
        kind: CollectiveKind,
        atoms: AtomSet,
    ) -> ArrayId {
        let reason = match kind {
            CollectiveKind::AllGather => GATHERED,
            CollectiveKind::AllToAll => MOVED,
            _ => PARTIAL,
        };
        let (groups, route) =
            self.routes.along(self.shardings.atoms(), atoms, self.module, self.hardware);
        let bytes = Bytes(self.graph.arrays[array].unpadded_bytes());
        let transfer = Transfer::Collective { kind, bytes, groups };
        self.derive(Role::Transfer(Movement::new(transfer, route, Some(reason))), array, tile)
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

    /// Has the edges of an op's first operand sent to the next device, and makes them its inputs.
    pub(super) fn exchange_edges(&mut self, id: OpId, choice: &Choice, inputs: &mut Arrays) {
        let (op, atoms) = (&self.module[id], self.shardings.atoms());
        for &Edge { dim, axes, size } in &choice.edges {
            let mut edge = self.graph.arrays[inputs[0]].ty.clone();
            let tiles = atoms.count(axes);
            let result_tile =
                self.module[op.results[0]].dims.get(dim).unwrap_or(&size).div_ceil(tiles);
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
