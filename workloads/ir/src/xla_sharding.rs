//! XLA's shardings, their text, and their conversion to and from Shardy's.

mod convert;

pub use convert::primes;

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use crate::xla::comma_separated;

/// Prints and parses as XLA writes it: `{devices=[2,1,4]<=[8] last_tile_dim_replicate}`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum XlaSharding {
    Replicated,
    /// Each device has a value of its own.
    Manual,
    /// Each device has one term of a sum.
    Unreduced,
    /// Left to the compiler.
    Unknown,
    /// The whole array on one device. -1 is the host.
    Maximal(i64),
    Tiled(Tiling),
    /// One for each array of a tuple, however the tuple nests.
    Tuple(Vec<XlaSharding>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The tiles along each of the array's dimensions, then the size of each subgroup.
    pub dims: Vec<usize>,
    /// The device of each tile, row-major over `dims`.
    pub devices: DeviceOrder,
    /// What the trailing entries of `dims` stand for.
    pub subgroups: Vec<Subgroup>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Subgroup {
    Replicated,
    Manual,
    Unreduced,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum DeviceOrder {
    /// 0, 1, 2, ... reshaped and then transposed: `<=[2,4]T(1,0)`.
    Iota {
        reshape: Vec<usize>,
        permutation: Vec<usize>,
    },
    Listed(Vec<u32>),
}

/// The most devices that a text may name, which bounds the memory that reading it takes.
const MAX_DEVICES: usize = 1 << 19;

impl DeviceOrder {
    pub fn to_vec(&self) -> Vec<u32> {
        match self {
            Self::Listed(devices) => devices.clone(),
            Self::Iota { reshape, permutation } => {
                permutation.iter().fold(vec![0], |outer, &dim| {
                    let stride: usize = reshape[dim + 1..].iter().product();
                    let steps = (0..reshape[dim]).map(|step| (step * stride) as u32);
                    outer
                        .into_iter()
                        .cartesian_product(steps)
                        .map(|(base, step)| base + step)
                        .collect()
                })
            }
        }
    }

    /// Reads `[2,2]<=[4]` or `[2,2]0,1,2,3`, which is also how replica groups are written. Returns
    /// the extents and the order.
    pub fn parse_shaped(text: &str) -> Option<(Vec<usize>, Self)> {
        let (dims, rest) = text.strip_prefix('[')?.split_once(']')?;
        let count = |dims: &[usize]| {
            let count = dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim));
            count.filter(|count| (1..=MAX_DEVICES).contains(count))
        };
        let dims: Vec<usize> = comma_separated(dims)?;
        let total = count(&dims)?;
        let Some(iota) = rest.strip_prefix("<=[") else {
            let devices: Vec<u32> = comma_separated(rest)?;
            return (devices.len() == total).then_some((dims, Self::Listed(devices)));
        };
        let (reshape, transpose) = iota.split_once(']')?;
        let reshape: Vec<usize> = comma_separated(reshape)?;
        let permutation: Vec<usize> = match transpose {
            "" => (0..reshape.len()).collect(),
            _ => comma_separated(transpose.strip_prefix("T(")?.strip_suffix(')')?)?,
        };
        let valid =
            count(&reshape)? == total && permutation.iter().copied().sorted().eq(0..reshape.len());
        valid.then_some((dims, Self::Iota { reshape, permutation }))
    }
}

impl XlaSharding {
    /// A tuple whose elements are all alike is that element; anything else is itself.
    pub fn collapsed(&self) -> &Self {
        match self {
            Self::Tuple(elements) => elements.iter().all_equal_value().unwrap_or(self),
            _ => self,
        }
    }

    /// The sharding of a value's `index`th array.
    pub fn leaf(&self, index: usize) -> Option<&Self> {
        match self {
            Self::Tuple(elements) => elements.get(index),
            single => Some(single),
        }
    }
}

impl FromStr for XlaSharding {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let inner = text.trim().strip_prefix('{')?.strip_suffix('}')?.trim();
            if !inner.is_empty() && !inner.starts_with('{') {
                return single(inner);
            }
            braced(inner).into_iter().map(single).collect::<Option<_>>().map(Self::Tuple)
        };
        parse().ok_or_else(|| format!("`{text}` is not an XLA sharding"))
    }
}

/// What is inside each outermost pair of braces.
fn braced(text: &str) -> Vec<&str> {
    let (mut parts, mut depth, mut start) = (Vec::new(), 0i64, 0);
    for (index, brace) in text.match_indices(['{', '}']) {
        depth += if brace == "{" { 1 } else { -1 };
        match (brace, depth) {
            ("{", 1) => start = index + 1,
            ("}", 0) => parts.push(&text[start..index]),
            _ => {}
        }
    }
    parts
}

fn single(text: &str) -> Option<XlaSharding> {
    let text = text.split(" metadata=").next()?.trim();
    let (first, rest) = text.split_once(' ').unwrap_or((text, ""));
    Some(match first {
        "replicated" => XlaSharding::Replicated,
        "manual" => XlaSharding::Manual,
        "unreduced" => XlaSharding::Unreduced,
        "unknown" => XlaSharding::Unknown,
        "maximal" => XlaSharding::Maximal(rest.trim().strip_prefix("device=")?.parse().ok()?),
        _ => {
            let (dims, devices) = DeviceOrder::parse_shaped(first.strip_prefix("devices=")?)?;
            let subgroups: Vec<Subgroup> = match rest.split_once("last_tile_dims={") {
                Some((_, kinds)) => comma_separated(kinds.split('}').next()?)?,
                None if rest.contains("last_tile_dim_replicate") => vec![Subgroup::Replicated],
                None => Vec::new(),
            };
            (subgroups.len() <= dims.len()).then_some(XlaSharding::Tiled(Tiling {
                dims,
                devices,
                subgroups,
            }))?
        }
    })
}

impl fmt::Display for XlaSharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tiling { dims, devices, subgroups } = match self {
            Self::Replicated => return write!(f, "{{replicated}}"),
            Self::Manual => return write!(f, "{{manual}}"),
            Self::Unreduced => return write!(f, "{{unreduced}}"),
            Self::Unknown => return write!(f, "{{unknown}}"),
            Self::Maximal(device) => return write!(f, "{{maximal device={device}}}"),
            Self::Tuple(elements) => return write!(f, "{{{}}}", elements.iter().format(", ")),
            Self::Tiled(tiling) => tiling,
        };
        write!(f, "{{devices=[{}]", dims.iter().format(","))?;
        match devices {
            DeviceOrder::Listed(devices) => write!(f, "{}", devices.iter().format(","))?,
            DeviceOrder::Iota { reshape, permutation } => {
                write!(f, "<=[{}]", reshape.iter().format(","))?;
                if !permutation.is_sorted() {
                    write!(f, "T({})", permutation.iter().format(","))?;
                }
            }
        }
        match subgroups[..] {
            [] => write!(f, "}}"),
            [Subgroup::Replicated] => write!(f, " last_tile_dim_replicate}}"),
            _ => write!(f, " last_tile_dims={{{}}}}}", subgroups.iter().format(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_survives_a_round_trip() {
        for text in [
            "{replicated}",
            "{manual}",
            "{maximal device=-1}",
            "{devices=[2,2]0,2,1,3}",
            "{devices=[4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}",
            "{devices=[2,2,2]<=[8] last_tile_dims={manual, replicated}}",
            "{{maximal device=1}, {devices=[2,2]<=[4] last_tile_dims={unreduced}}}",
            "{}",
        ] {
            assert_eq!(text.parse::<XlaSharding>().unwrap().to_string(), text);
        }
        for text in ["{devices=[2,2]0,1}", "{devices=[4]<=[2,2]T(0,0)}", "{devices=[0]<=[0]}"] {
            assert!(text.parse::<XlaSharding>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_iota_expands_to_its_devices() {
        let (_, order) = DeviceOrder::parse_shaped("[4,2]<=[2,4]T(1,0)").unwrap();
        assert_eq!(order.to_vec(), [0, 4, 1, 5, 2, 6, 3, 7]);
    }
}
