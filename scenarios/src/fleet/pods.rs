//! Which chips of the pods are free, and where a slice fits.
//!
//! A pod is a grid of blocks: 4x4x4 cubes, or 4x4 squares on a flat pod. A large slice takes whole
//! blocks, and a small one an aligned run of one block's chips.

use itertools::{Itertools, iproduct};
use tpusim_core::{Hardware, Shape};

/// A block, and the chips of it that something holds.
pub(super) type Claim = (usize, u64);

/// The slice that a job asks for.
pub(super) struct Size {
    pub chips: u32,
    /// For a slice of whole blocks, each box of one pod's blocks that has its shape.
    boxes: Vec<Vec<usize>>,
}

fn block(pod: &Hardware) -> Shape {
    Shape(pod.shape().0.map(|side| side.min(4)))
}

impl Size {
    pub fn of(name: &str, pod: &Hardware) -> Result<Self, String> {
        let slice = name.parse::<Hardware>().map_err(|error| error.to_string())?;
        let (block, chips) = (block(pod), slice.chips_per_slice());
        if slice.generation() != pod.generation() || chips > pod.chips_per_slice() {
            return Err(format!("{name} is no part of a {} pod", pod.slice_name()));
        }
        let (grid, mut boxes) = (pod.shape().in_blocks_of(block), Vec::new());
        let turns = slice
            .shape()
            .0
            .into_iter()
            .permutations(3)
            .unique()
            .map(|it| Shape([it[0], it[1], it[2]]));
        for turn in turns.filter(|turn| block.tiles(*turn)).map(|turn| turn.in_blocks_of(block)) {
            let starts = |axis: usize| 0..(grid.0[axis] + 1).saturating_sub(turn.0[axis]);
            boxes.extend(iproduct!(starts(2), starts(1), starts(0)).map(|(z, y, x)| {
                let inside = (0..turn.len()).map(|index| turn.coords(index));
                inside.map(|[i, j, k]| grid.index([x + i, y + j, z + k]) as usize).collect_vec()
            }));
        }
        Ok(Self { chips, boxes })
    }
}

pub(super) struct Pods {
    /// A bit for each chip of each block: held by a job, and on a host that is down.
    held: Vec<u64>,
    down: Vec<u64>,
    blocks_a_pod: usize,
    block_chips: u32,
    host_chips: u32,
    is_optical: bool,
}

/// The lowest `count` bits.
fn run(count: u32) -> u64 {
    u64::MAX >> (64 - count)
}

impl Pods {
    pub fn new(hardware: &Hardware, is_optical: bool) -> Self {
        let block_chips = block(hardware).len();
        let blocks = (hardware.chip_count() / block_chips) as usize;
        Self {
            held: vec![0; blocks],
            down: vec![0; blocks],
            blocks_a_pod: blocks / hardware.slices() as usize,
            block_chips,
            host_chips: hardware.host_block().len(),
            is_optical,
        }
    }

    pub fn idle_chips(&self) -> u32 {
        (0..self.held.len()).map(|block| self.block_chips - self.taken(block).count_ones()).sum()
    }

    /// Whether the slice could be placed if all were free.
    pub fn could_hold(&self, size: &Size) -> bool {
        self.is_optical || size.chips <= self.block_chips || !size.boxes.is_empty()
    }

    pub fn find(&self, size: &Size) -> Option<Vec<Claim>> {
        if size.chips <= self.block_chips {
            // The fullest block that has room, which keeps the others whole.
            let places = (0..self.held.len()).filter_map(|block| {
                let mut runs = (0..self.block_chips / size.chips)
                    .map(|it| run(size.chips) << (it * size.chips));
                Some((block, runs.find(|chips| chips & self.taken(block) == 0)?))
            });
            return places
                .min_by_key(|place| self.taken(place.0).count_zeros())
                .map(|place| vec![place]);
        }
        let needed = (size.chips / self.block_chips) as usize;
        (0..self.held.len()).step_by(self.blocks_a_pod).find_map(|first| {
            let is_free = |block: &usize| self.taken(first + block) == 0;
            let free = (0..self.blocks_a_pod).filter(is_free).take(needed).collect_vec();
            let blocks = match self.is_optical {
                _ if free.len() < needed => return None,
                true => &free,
                false => size.boxes.iter().find(|blocks| blocks.iter().all(is_free))?,
            };
            Some(blocks.iter().map(|block| (first + block, run(self.block_chips))).collect())
        })
    }

    /// Takes the chips if they are free, and frees them if they are taken.
    pub fn toggle(&mut self, claims: &[Claim]) {
        claims.iter().for_each(|&(block, chips)| self.held[block] ^= chips);
    }

    /// The chips of a host.
    pub fn host(&self, host: usize) -> Claim {
        let each = (self.block_chips / self.host_chips) as usize;
        (host / each, run(self.host_chips) << ((host % each) as u32 * self.host_chips))
    }

    /// Says whether that is a change.
    pub fn set_down(&mut self, (block, chips): Claim, is_down: bool) -> bool {
        let changes = (self.down[block] & chips != 0) != is_down;
        self.down[block] ^= if changes { chips } else { 0 };
        changes
    }

    fn taken(&self, block: usize) -> u64 {
        self.held[block] | self.down[block]
    }
}

pub(super) fn overlap(these: &[Claim], those: &[Claim]) -> bool {
    iproduct!(these, those).any(|(this, that)| this.0 == that.0 && this.1 & that.1 != 0)
}
