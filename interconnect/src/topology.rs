//! How the chips of a slice are wired: a mesh, a torus or a twisted torus.

use smallvec::SmallVec;
use tpusim_core::{ChipId, Coords, Hardware};

/// Hops along x, y and z, each with its direction.
pub(crate) type Offset = [i32; 3];

/// The side of a cube. Links between cubes are optical.
const CUBE: u32 = 4;
/// One for each axis and each position on a cube's face.
const SWITCHES_PER_SLICE: u32 = 3 * CUBE * CUBE;

/// The ICI links of some hardware, whatever their state.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) hardware: Hardware,
    pub(crate) extents: [u32; 3],
    wraps: [bool; 3],
    /// In a twisted torus, the length of the short axes: wrapping round one of them also moves
    /// this far along every long axis.
    twist: Option<u32>,
}

/// The lengths, in hops, of the shortest paths between the chips of a healthy slice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distances {
    pub diameter: u32,
    /// Over all pairs of different chips.
    pub mean: f64,
}

impl Topology {
    pub fn new(hardware: &Hardware) -> Self {
        let extents = hardware.shape().0;
        let twist = hardware.is_twisted().then_some(extents[0]);
        Self { hardware: hardware.clone(), extents, wraps: hardware.wraparound(), twist }
    }

    /// ICI cables along `axis` in one slice.
    pub fn cables_along(&self, axis: usize) -> u32 {
        let extent = self.extents[axis];
        self.hardware.chips_per_slice() / extent * (extent - u32::from(!self.wraps[axis]))
    }

    /// Optical switches over all slices. Only slices made of whole cubes have any.
    pub fn switches(&self) -> u32 {
        if self.wraps == [true; 3] { SWITCHES_PER_SLICE * self.hardware.slices() } else { 0 }
    }

    pub fn distances(&self) -> Distances {
        let chips = self.hardware.chips_per_slice();
        // Every chip of a torus sees the same; slices with edges are small.
        let sources = if self.wraps == [true; 3] { 1 } else { chips };
        let (shape, mut diameter, mut sum) = (self.hardware.shape(), 0, 0u64);
        for (from, to) in (0..sources).flat_map(|from| (0..chips).map(move |to| (from, to))) {
            let length = hops(self.offsets(shape.coords(from), shape.coords(to))[0]);
            diameter = diameter.max(length);
            sum += u64::from(length);
        }
        Distances { diameter, mean: sum as f64 / f64::from(sources * (chips - 1).max(1)) }
    }

    /// The switch that the cable from `coords` in `slice` up `axis` passes through, if any.
    pub(crate) fn switch_of(&self, slice: u32, coords: Coords, axis: usize) -> Option<u32> {
        let [u, v] = [1, 2].map(|turn| coords[(axis + turn) % 3] % CUBE);
        let leaves_its_cube = self.wraps == [true; 3] && coords[axis] % CUBE == CUBE - 1;
        leaves_its_cube.then(|| slice * SWITCHES_PER_SLICE + (axis as u32 * CUBE + v) * CUBE + u)
    }

    /// The position one hop along `axis`, if there is a link to it.
    pub(crate) fn step(&self, mut coords: Coords, axis: usize, is_up: bool) -> Option<Coords> {
        let last = self.extents[axis] - 1;
        if coords[axis] != if is_up { last } else { 0 } {
            coords[axis] = if is_up { coords[axis] + 1 } else { coords[axis] - 1 };
            return Some(coords);
        }
        coords[axis] = if is_up { 0 } else { last };
        if let Some(twist) = self.twist.filter(|_| self.is_twisted_along(axis)) {
            for long in (0..3).filter(|&other| self.extents[other] > twist) {
                coords[long] = (coords[long] + twist) % (2 * twist);
            }
        }
        self.wraps[axis].then_some(coords)
    }

    pub(crate) fn neighbour(&self, chip: ChipId, axis: usize, is_up: bool) -> Option<ChipId> {
        let coords = self.step(self.hardware.coords_of(chip), axis, is_up)?;
        Some(self.chip_at(self.hardware.slice_of(chip), coords))
    }

    pub(crate) fn chip_at(&self, slice: u32, coords: Coords) -> ChipId {
        ChipId(slice * self.hardware.chips_per_slice() + self.hardware.shape().index(coords))
    }

    pub(crate) fn wraps(&self, axis: usize) -> bool {
        self.wraps[axis]
    }

    pub(crate) fn is_twisted_along(&self, axis: usize) -> bool {
        self.twist == Some(self.extents[axis])
    }

    /// Every shortest way from one position to another. There is at least one.
    pub(crate) fn offsets(&self, from: Coords, to: Coords) -> SmallVec<[Offset; 8]> {
        let direct: Offset = std::array::from_fn(|axis| to[axis] as i32 - from[axis] as i32);
        let Some(twist) = self.twist else { return self.wrapped(direct, self.wraps) };
        let is_long = self.extents.map(|extent| extent > twist);
        let turns = |axis: usize| if is_long[axis] { 0..=0 } else { -1..=1 };
        let mut offsets = SmallVec::<[Offset; 8]>::new();
        for (x, y) in turns(0).flat_map(|x| turns(1).map(move |y| (x, y))) {
            let shifts =
                std::array::from_fn::<_, 3, _>(|a| if is_long[a] { x + y } else { [x, y][a] });
            let offset = std::array::from_fn(|axis| direct[axis] + shifts[axis] * twist as i32);
            offsets.extend(self.wrapped(offset, is_long));
        }
        let shortest = offsets.iter().copied().map(hops).min();
        offsets.retain(|offset| Some(hops(*offset)) == shortest);
        offsets
    }

    /// Takes the shorter way round each axis that `is_ring`, and both where they are equal.
    fn wrapped(&self, offset: Offset, is_ring: [bool; 3]) -> SmallVec<[Offset; 8]> {
        let mut offsets = SmallVec::<[Offset; 8]>::from_elem(offset, 1);
        for axis in (0..3).filter(|&axis| is_ring[axis]) {
            let extent = self.extents[axis] as i32;
            let up = offset[axis].rem_euclid(extent);
            let count = offsets.len();
            offsets
                .iter_mut()
                .for_each(|o| o[axis] = if 2 * up <= extent { up } else { up - extent });
            for index in (0..count).filter(|_| 2 * up == extent) {
                offsets.push(offsets[index]);
                offsets[count + index][axis] = -up;
            }
        }
        offsets
    }
}

pub(crate) fn hops(offset: Offset) -> u32 {
    offset.iter().map(|along| along.unsigned_abs()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topology(shape: &str, is_twisted: bool) -> Topology {
        let plain: Hardware = format!("v5p:{shape}").parse().unwrap();
        Topology::new(&if is_twisted { plain.with_twist().unwrap() } else { plain })
    }

    #[test]
    fn diameters_and_mean_hops_of_plain_and_twisted_tori() {
        for (shape, expected) in [
            ("4x4x8", ["8 4.031", "6 3.465"]),
            ("4x8x8", ["10 5.020", "6 4.329"]),
            ("8x8x16", ["16 8.008", "12 6.976"]),
        ] {
            let found = [false, true].map(|is_twisted| topology(shape, is_twisted).distances());
            assert_eq!(found.map(|d| format!("{} {:.3}", d.diameter, d.mean)), expected);
        }
        assert_eq!(topology("2x4x4", false).distances().diameter, 7);
    }

    #[test]
    fn a_twisted_wrap_link_moves_along_every_long_axis() {
        assert_eq!(topology("4x4x8", true).step([3, 1, 6], 0, true), Some([0, 1, 2]));
        assert_eq!(topology("4x8x8", true).step([3, 1, 6], 0, true), Some([0, 5, 2]));
        assert_eq!(topology("4x8x8", true).step([3, 7, 6], 1, true), Some([3, 0, 6]));
    }

    #[test]
    fn every_offset_leads_to_its_destination() {
        for (shape, is_twisted) in
            [("4x4x8", true), ("4x8x8", true), ("4x4x8", false), ("2x4x4", false)]
        {
            let topology = topology(shape, is_twisted);
            let shape = topology.hardware.shape();
            for (from, to) in
                (0..shape.len()).step_by(7).flat_map(|a| (0..shape.len()).map(move |b| (a, b)))
            {
                for offset in topology.offsets(shape.coords(from), shape.coords(to)) {
                    let mut here = shape.coords(from);
                    for axis in (0..3).flat_map(|a| vec![a; offset[a].unsigned_abs() as usize]) {
                        here = topology.step(here, axis, offset[axis] > 0).unwrap();
                    }
                    assert_eq!(here, shape.coords(to));
                }
            }
        }
    }
}
