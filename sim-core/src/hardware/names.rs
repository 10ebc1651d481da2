//! Slice names and the shapes that Cloud TPU gives them.

use super::{HardwareError, Shape};
use crate::{Generation, suggest};

const ALIASES: [(&str, Generation); 8] = [
    ("v5litepod", Generation::V5e),
    ("v5lite", Generation::V5e),
    ("v5", Generation::V5p),
    ("trillium", Generation::V6e),
    ("7x", Generation::Tpu7x),
    ("v7x", Generation::Tpu7x),
    ("tpu7", Generation::Tpu7x),
    ("ironwood", Generation::Tpu7x),
];

/// The 3D slices smaller than a 4x4x4 cube.
const PARTS_OF_A_CUBE: [[u32; 3]; 5] = [[1, 1, 1], [2, 2, 1], [2, 2, 2], [2, 2, 4], [2, 4, 4]];

/// The generation and shape that `name` stands for.
pub(super) fn parse(name: &str) -> Result<(Generation, Shape), HardwareError> {
    let unknown = |fix: String| HardwareError::UnknownSlice { name: name.to_owned(), fix };
    let lowercase = name.trim().to_lowercase();
    let Some((family, size)) = lowercase.split_once([':', '-']) else {
        return Err(unknown("write a Cloud name such as `v5e-8`, or `v5p:4x4x8`".into()));
    };
    let families = || Generation::ALL.iter().map(|&known| (known.name(), known));
    let Some((_, generation)) = families().chain(ALIASES).find(|known| known.0 == family) else {
        let fix = suggest(family, families().map(|known| known.0));
        return Err(unknown(format!("there is no generation `{family}`; {fix}")));
    };
    let shape = match size.parse::<u64>() {
        Ok(count) => shape_of_count(generation, count),
        Err(_) => check_shape(generation, size.parse()?),
    };
    Ok((generation, shape.map_err(unknown)?))
}

pub(super) fn name(generation: Generation, shape: Shape) -> String {
    if default_shape(generation, shape.len()) == Some(shape) {
        format!("{}-{}", generation.name(), shape.len() * counted_per_chip(generation))
    } else {
        format!("{}:{}", generation.name(), topology(generation, shape))
    }
}

pub(super) fn topology(generation: Generation, shape: Shape) -> String {
    let [x, y, _] = shape.0;
    if flat_pod_side(generation).is_some() { format!("{x}x{y}") } else { shape.to_string() }
}

/// The names of a generation's slices whose number of chips is a power of two, smallest first.
pub fn listed_slices(generation: Generation) -> Vec<String> {
    let shapes = (0..14).filter_map(|power| default_shape(generation, 1 << power));
    shapes.map(|shape| name(generation, shape)).collect()
}

/// The side of a whole pod, for the generations whose links span two dimensions.
pub(super) fn flat_pod_side(generation: Generation) -> Option<u32> {
    match generation {
        Generation::V2 | Generation::V5e | Generation::V6e => Some(16),
        Generation::V3 => Some(32),
        Generation::V4 | Generation::V5p | Generation::Tpu7x => None,
    }
}

fn pod_chips(generation: Generation) -> u32 {
    match generation {
        Generation::V2 | Generation::V5e | Generation::V6e => 256,
        Generation::V3 => 1024,
        Generation::V4 => 4096,
        Generation::V5p => 8960,
        Generation::Tpu7x => 9216,
    }
}

/// Names count TensorCores.
fn counted_per_chip(generation: Generation) -> u32 {
    generation.spec().cores_per_chip
}

fn shape_of_count(generation: Generation, count: u64) -> Result<Shape, String> {
    let (per_chip, pod) = (u64::from(counted_per_chip(generation)), pod_chips(generation));
    let shape_of = |chips: u32| default_shape(generation, chips);
    let chips = (count / per_chip).min(u64::from(pod) + 1) as u32;
    if let Some(shape) = shape_of(chips).filter(|_| count.is_multiple_of(per_chip)) {
        return Ok(shape);
    }
    let nearest = [(1..=chips).rev().find_map(shape_of), (chips + 1..=pod).find_map(shape_of)];
    let names: Vec<_> = nearest.into_iter().flatten().map(|s| name(generation, s)).collect();
    let fix = format!("did you mean `{}`?", names.join("` or `"));
    Err(if chips > pod { format!("a pod has {pod} chips; {fix} Add slices for more") } else { fix })
}

fn default_shape(generation: Generation, chips: u32) -> Option<Shape> {
    let has_single_chips =
        matches!(generation, Generation::V5e | Generation::V6e | Generation::Tpu7x);
    if chips > pod_chips(generation) || (chips < 4 && !(chips == 1 && has_single_chips)) {
        return None;
    }
    if flat_pod_side(generation).is_some() {
        let x = 1 << (chips.ilog2() / 2);
        return chips.is_power_of_two().then_some(Shape([x, chips / x, 1]));
    }
    if !chips.is_multiple_of(64) {
        return PARTS_OF_A_CUBE.map(Shape).into_iter().find(|shape| shape.len() == chips);
    }
    // Whole cubes, in the shape with the shortest longest axis.
    let cubes = chips / 64;
    let divisors = |n: u32| (1..=n).filter(move |d| n.is_multiple_of(*d));
    let shapes =
        divisors(cubes).flat_map(|x| divisors(cubes / x).map(move |y| [x, y, cubes / x / y]));
    let best = shapes.filter(|shape| shape.is_sorted()).min_by_key(|&[_, y, z]| (z, y))?;
    Some(Shape(best.map(|side| 4 * side)))
}

fn check_shape(generation: Generation, shape: Shape) -> Result<Shape, String> {
    let [x, y, z] = shape.0;
    let (name, pod) = (generation.name(), pod_chips(generation));
    if shape.len() > pod {
        return Err(format!("a {name} pod has {pod} chips; add slices for more"));
    }
    // A process may also open one or two of its host's chips.
    let is_part_of_a_host = shape.len() <= 2 && z == 1;
    let (exists, rule) = match flat_pod_side(generation) {
        Some(side) => (
            z == 1 && [x, y].iter().all(|n| n.is_power_of_two() && (2..=side).contains(n)),
            format!("two-dimensional, with sides that are powers of two from 2 to {side}"),
        ),
        None => (
            PARTS_OF_A_CUBE.contains(&shape.0) || shape.0.iter().all(|n| n % 4 == 0),
            "2x2x1, 2x2x2, 2x2x4, 2x4x4, or three multiples of 4".to_owned(),
        ),
    };
    if exists || is_part_of_a_host { Ok(shape) } else { Err(format!("{name} slices are {rule}")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_their_cloud_shapes() {
        let cases = "v2-8=2x2 v2-32=4x4 v2-256=8x16 v3-64=4x8 v3-1024=16x32 v3-2048=32x32 \
            v4-8=2x2x1 v4-16=2x2x2 v4-32=2x2x4 V4-64=2x4x4 v5p-128=4x4x4 v5p-256=4x4x8 \
            v5p-384=4x4x12 v5p-512=4x8x8 v5p-640=4x4x20 v5p-768=4x8x12 v5p-896=4x4x28 \
            v5p-1024=8x8x8 v5p-1152=4x12x12 v5p-1536=8x8x12 v5p-2048=8x8x16 v5p-4096=8x16x16 \
            v5p-8192=16x16x16 v5p-12288=16x16x24 v5p-17920=16x20x28 tpu7x-2=1x1x1 \
            v5litepod-1=1x1 v5e-8=2x4 v6e-32=4x8 v6e-256=16x16 v5:2x2x1=2x2x1 V5P:4X4X16=4x4x16";
        for (name, expected) in cases.split_whitespace().filter_map(|case| case.split_once('=')) {
            let (generation, shape) = parse(name).unwrap();
            assert_eq!(topology(generation, shape), expected, "{name}");
            assert_eq!(parse(&super::name(generation, shape)), Ok((generation, shape)));
        }
    }

    #[test]
    fn unknown_slices_come_with_a_fix() {
        for (name, fix) in [
            ("v5e-12", "`v5e-8` or `v5e-16`"),
            ("v5e-0", "`v5e-1`"),
            ("v4-9", "`v4-8` or `v4-16`"),
            ("v6e-512", "a pod has 256 chips"),
            ("v6x-8", "did you mean `v6e`?"),
            ("v5p:2x4x2", "three multiples of 4"),
            ("v5e:4x4x4", "two-dimensional"),
            ("v5p:4xx4", "is not a shape"),
            ("v5p:4000x4000x4000", "262144"),
            ("tpu", "such as `v5e-8`"),
        ] {
            let error = parse(name).unwrap_err().to_string();
            assert!(error.contains(fix), "{name}: {error}");
        }
    }
}
