//! XLA's layouts: the order of an array's dimensions in memory, its tiles, and its memory space.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::xla::comma_separated;
use crate::{Dims, TensorType};

/// Prints and parses as XLA writes it: `{1,0:T(8,128)(2,1)S(1)}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    pub minor_to_major: Dims,
    /// Applied in turn to the most minor dimensions. The first decides the padding.
    pub tiles: SmallVec<[Tile; 3]>,
    /// Set for packed elements of less than a byte.
    pub element_bits: Option<u32>,
    pub memory_space: u32,
}

/// Extents from major to minor.
pub type Tile = SmallVec<[u32; 2]>;

impl Layout {
    pub const HBM: u32 = 0;
    pub const HOST: u32 = 5;

    /// Whether it orders exactly the dimensions of an array of this rank.
    pub fn suits(&self, rank: usize) -> bool {
        self.minor_to_major.len() == rank && (0..rank).all(|dim| self.minor_to_major.contains(&dim))
    }

    /// The bytes that an array takes, which the layout must suit. Saturates.
    pub fn padded_bytes(&self, ty: &TensorType) -> u64 {
        let tile = self.tiles.first().map_or(&[][..], |tile| tile);
        let extent = |i: usize| self.minor_to_major.get(i).map_or(1, |&dim| ty.dims[dim] as u64);
        let step = |i: usize| tile.iter().rev().nth(i).map_or(1, |&step| u64::from(step));
        let elements = (0..ty.rank().max(tile.len()))
            .fold(1u64, |count, i| count.saturating_mul(extent(i).next_multiple_of(step(i))));
        let bits = self.element_bits.map_or(8 * ty.dtype.host_bytes() as u64, u64::from);
        elements.saturating_mul(bits).div_ceil(8)
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text.trim()).ok_or_else(|| format!("`{text}` is not a layout like {{1,0:T(8,128)}}"))
    }
}

fn parse(text: &str) -> Option<Layout> {
    let inner = text.strip_prefix('{')?.strip_suffix('}')?;
    let (order, properties) = inner.split_once(':').unwrap_or((inner, ""));
    let mut layout = Layout { minor_to_major: comma_separated(order)?, ..Layout::default() };
    let mut key = "";
    for property in properties.split_terminator(')') {
        let (name, arguments) = property.split_once('(').unwrap_or((property, ""));
        // A tile after the first repeats no key.
        key = if name.is_empty() { key } else { name };
        match key {
            "T" => {
                let tile: Tile = comma_separated(&arguments.replace('*', "1"))?;
                layout.tiles.push(Some(tile).filter(|tile| !tile.contains(&0))?);
            }
            "E" => layout.element_bits = Some(arguments.parse().ok()?),
            "S" => layout.memory_space = arguments.parse().ok()?,
            _ => {}
        }
    }
    Some(layout)
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}", self.minor_to_major.iter().format(","))?;
        if !self.tiles.is_empty() || self.element_bits.is_some() || self.memory_space != Self::HBM {
            write!(f, ":{}", if self.tiles.is_empty() { "" } else { "T" })?;
        }
        self.tiles.iter().try_for_each(|tile| write!(f, "({})", tile.iter().format(",")))?;
        self.element_bits.iter().try_for_each(|bits| write!(f, "E({bits})"))?;
        if self.memory_space != Self::HBM {
            write!(f, "S({})", self.memory_space)?;
        }
        write!(f, "}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn text_survives_a_round_trip() {
        for text in ["{}", "{0,1}", "{:T(128)S(6)}", "{0:T(1024)(128)(2,1)}", "{1,0:T(8,128)E(4)}"]
        {
            assert_eq!(text.parse::<Layout>().unwrap().to_string(), text);
        }
        assert!("{1,0:T(0,128)}".parse::<Layout>().is_err());
    }

    #[test]
    fn tiles_pad_the_most_minor_dimensions() {
        let layout: Layout = "{1,2,0:T(8,128)}".parse().unwrap();
        assert_eq!(layout.padded_bytes(&TensorType::new(DType::F32, &[1024, 245, 64])), 64 << 20);
        let scalar: Layout = "{:T(256)}".parse().unwrap();
        assert_eq!(scalar.padded_bytes(&TensorType::scalar(DType::Bf16)), 512);
    }
}
