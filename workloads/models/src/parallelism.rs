//! The mesh of a job, and which of its axes cut each axis of a tensor.

use std::sync::Arc;

use tpusim_ir::{AxisRef, DimensionSharding, Mesh, Sharding};

use crate::tape::Side;

/// The devices along each kind of parallelism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Parallelism {
    pub data: usize,
    pub pipeline: usize,
    pub fsdp: usize,
    pub context: usize,
    pub tensor: usize,
    pub expert: usize,
}

const DATA: usize = 0;
pub(crate) const PIPELINE: usize = 1;
const FSDP: usize = 2;
const CONTEXT: usize = 3;
const TENSOR: usize = 4;
const EXPERT: usize = 5;

impl Parallelism {
    /// In MaxText's order, which puts the axes that talk the most last.
    pub const NAMES: [&str; 6] = ["data", "pipeline", "fsdp", "context", "tensor", "expert"];

    pub fn from_sizes([data, pipeline, fsdp, context, tensor, expert]: [usize; 6]) -> Self {
        Self { data, pipeline, fsdp, context, tensor, expert }
    }

    pub fn sizes(self) -> [usize; 6] {
        [self.data, self.pipeline, self.fsdp, self.context, self.tensor, self.expert]
    }

    pub fn devices(self) -> usize {
        self.sizes().into_iter().fold(1, usize::saturating_mul)
    }

    /// Into how many parts a training batch is cut.
    pub fn batch_shards(self) -> usize {
        self.data * self.fsdp * self.expert
    }
}

impl Default for Parallelism {
    fn default() -> Self {
        Self::from_sizes([1; 6])
    }
}

/// `fsdp=16 tensor=4`, without the axes of size 1.
impl std::fmt::Display for Parallelism {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let axes = Self::NAMES.iter().zip(self.sizes()).filter(|(_, size)| *size > 1);
        let axes: Vec<_> = axes.map(|(name, size)| format!("{name}={size}")).collect();
        if axes.is_empty() { f.write_str("one device") } else { f.write_str(&axes.join(" ")) }
    }
}

/// Logical axis rules, as MaxText has them for training and as servers have them for inference.
pub(crate) struct Rules {
    pub mesh: Arc<Mesh>,
    is_training: bool,
}

impl Rules {
    pub fn new(parallelism: Parallelism, is_training: bool) -> Self {
        let axes: Vec<_> = Parallelism::NAMES.into_iter().zip(parallelism.sizes()).collect();
        Self { mesh: Arc::new(Mesh::new(&axes)), is_training }
    }

    /// A mesh axis goes to the first axis of the tensor that asks for it.
    pub fn sharding(&self, axes: &str, side: Side, is_stacked: bool) -> Sharding {
        let mut used = 0u8;
        let mut take = |wanted: &[usize]| -> smallvec::SmallVec<[AxisRef; 2]> {
            let is_free = |&&axis: &&usize| {
                let was_free = used >> axis & 1 == 0;
                used |= 1 << axis;
                was_free && self.mesh.axes[axis].size > 1
            };
            wanted.iter().filter(is_free).map(|&axis| self.mesh.axis(axis)).collect()
        };
        let dims = is_stacked.then_some(b'l').into_iter().chain(axes.bytes()).map(|letter| {
            let axes = take(self.wanted(letter, side, axes));
            DimensionSharding { axes, ..DimensionSharding::default() }
        });
        let mut sharding = Sharding::new(self.mesh.clone(), dims.collect());
        if side == Side::Partial {
            sharding.unreduced = take(&[DATA, FSDP, CONTEXT, EXPERT]).into_vec();
        }
        sharding
    }

    fn wanted(&self, letter: u8, side: Side, axes: &str) -> &'static [usize] {
        if !self.is_training {
            return match letter {
                b'h' | b'k' | b'm' | b'v' => &[TENSOR, EXPERT],
                b'f' => &[TENSOR],
                b'x' if axes.contains(['c', 'f']) => &[EXPERT],
                _ => &[],
            };
        }
        match (letter, side) {
            (b'h' | b'k' | b'm' | b'f', _) => &[TENSOR],
            // The stages of a pipeline share the work of the embedding and the logits.
            (b'v', _) => &[TENSOR, PIPELINE],
            (b'x', Side::Expert) => &[EXPERT],
            (b'x', Side::Weight) if axes.contains('f') => &[EXPERT],
            (b'e' | b'o' | b'q' | b'r', Side::Weight) => &[FSDP, CONTEXT, EXPERT],
            (b'e', Side::Token | Side::Expert) => &[TENSOR],
            (b'b', Side::Token) => &[DATA, FSDP, EXPERT],
            (b'b', Side::Expert) => &[DATA, FSDP],
            (b's' | b'c', _) => &[CONTEXT],
            _ => &[],
        }
    }
}
