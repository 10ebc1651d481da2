//! A box of chips and the positions in it.

use std::fmt;
use std::str::FromStr;

use super::{HardwareError, MAX_CHIPS};

/// A position along x, y and z.
pub type Coords = [u32; 3];

/// Chips along x, y and z; each is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape(pub [u32; 3]);

#[expect(clippy::len_without_is_empty, reason = "a shape is never empty")]
impl Shape {
    pub fn len(self) -> u32 {
        self.0.iter().product()
    }

    /// The number of the position `coords`, with x running fastest.
    pub fn index(self, [x, y, z]: Coords) -> u32 {
        x + self.0[0] * (y + self.0[1] * z)
    }

    /// The inverse of [`Self::index`].
    pub fn coords(self, index: u32) -> Coords {
        let [x, y, _] = self.0;
        [index % x, index / x % y, index / (x * y)]
    }

    /// How many copies of `block` fit along each axis.
    pub fn in_blocks_of(self, block: Self) -> Self {
        Self(std::array::from_fn(|axis| self.0[axis] / block.0[axis]))
    }

    /// Whether copies of this block fill `whole` exactly.
    pub fn tiles(self, whole: Self) -> bool {
        (0..3).all(|axis| whole.0[axis].is_multiple_of(self.0[axis]))
    }
}

impl FromStr for Shape {
    type Err = HardwareError;

    /// Reads `4`, `2x4` or `4x4x8`.
    fn from_str(text: &str) -> Result<Self, HardwareError> {
        let error = || HardwareError::BadShape(text.to_owned());
        let mut extents = [1; 3];
        let mut chips = 1u64;
        for (axis, part) in text.split(['x', 'X', '×']).enumerate() {
            let extent: u32 = part.trim().parse().map_err(|_| error())?;
            *extents.get_mut(axis).ok_or_else(error)? = extent;
            chips *= u64::from(extent);
            if chips == 0 {
                return Err(error());
            }
            if chips > u64::from(MAX_CHIPS) {
                let chips = u32::try_from(chips).unwrap_or(u32::MAX);
                return Err(HardwareError::ChipCount { slices: 1, chips });
            }
        }
        Ok(Self(extents))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.0;
        write!(f, "{x}x{y}x{z}")
    }
}
