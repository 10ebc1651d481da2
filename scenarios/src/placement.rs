//! Lays a mesh on the torus, as JAX's `create_device_mesh` does.

use std::cmp::Reverse;

use itertools::Itertools;
use tpusim_core::{Generation, Hardware, Placement};
use tpusim_models::Parallelism;

use crate::mesh::divisors;

/// The device at each position of `mesh`, which covers one slice. Further slices extend the axis
/// `across`, as its most significant part.
pub(crate) fn place(hardware: &Hardware, mesh: Parallelism, across: usize) -> Placement {
    let (physical, strides) = physical_axes(hardware, mesh);
    let sizes = mesh.sizes();
    let shares = whole_axes(&physical, sizes).unwrap_or_else(|| split_axes(&physical, sizes));
    // Each logical axis takes its share of every physical one; later axes take nearer devices.
    let (mut steps, mut taken) = (Vec::new(), vec![1; physical.len()]);
    for (axis, share) in shares.iter().enumerate().rev() {
        for (index, &size) in share.iter().enumerate().rev() {
            steps.push((size as u32, (strides[index] * taken[index]) as u32));
            taken[index] *= size;
        }
        if axis == across {
            steps.push((hardware.slices(), hardware.devices_per_slice()));
        }
    }
    Placement::strided(steps)
}

/// Each axis's size, and the distance between the ids of neighbours along it.
fn physical_axes(hardware: &Hardware, mesh: Parallelism) -> (Vec<usize>, Vec<usize>) {
    let [x, y, z] = hardware.shape().0.map(|size| size as usize);
    let cores = hardware.chip().devices_per_chip as usize;
    // JAX takes the devices of a small slice in a ring, which groups them as their ids do.
    let is_tray = match hardware.generation() {
        Generation::V2 | Generation::V3 => true,
        Generation::V4 => false,
        Generation::V5e | Generation::V6e | Generation::V5p => x * y * z == 8 || x * y * z == 4,
        Generation::Tpu7x => mesh.devices() <= 32,
    };
    if is_tray {
        return (vec![mesh.devices()], vec![1]);
    }
    let count = if cores > 1 { 4 } else { 3 };
    ([x, y, z, cores][..count].to_vec(), [cores, cores * x, cores * x * y, 1][..count].to_vec())
}

type Shares = [Vec<usize>; 6];

/// From the last logical axis to the first, each takes as many whole physical axes as it can.
fn whole_axes(physical: &[usize], sizes: [usize; 6]) -> Option<Shares> {
    let (mut shares, mut left) = (sizes.map(|_| vec![1; physical.len()]), physical.to_vec());
    for (share, size) in shares.iter_mut().zip(sizes).rev().filter(|(_, size)| *size > 1) {
        let mut choices =
            (1..=left.len()).rev().flat_map(|count| (0..left.len()).combinations(count));
        let chosen =
            choices.find(|axes| axes.iter().map(|&it| left[it]).product::<usize>() == size)?;
        chosen.into_iter().for_each(|axis| share[axis] = std::mem::take(&mut left[axis]));
    }
    Some(shares)
}

/// Each takes the most devices, and then the most axes, that it can have whole; then it prefers the
/// axes that are split already, and then the earlier ones.
fn split_axes(physical: &[usize], sizes: [usize; 6]) -> Shares {
    let (mut shares, mut left) = (sizes.map(|_| vec![1; physical.len()]), physical.to_vec());
    for (share, size) in shares.iter_mut().zip(sizes).rev().filter(|(_, size)| *size > 1) {
        let choices = left.iter().map(|&room| divisors(room)).multi_cartesian_product();
        let fitting = choices.filter(|parts| parts.iter().product::<usize>() == size);
        let best = fitting.min_by_key(|parts| {
            let axes = || (0..parts.len()).filter(|&axis| parts[axis] > 1);
            let whole = axes().filter(|&axis| parts[axis] == physical[axis]).map(|it| parts[it]);
            let shared = axes().filter(|&axis| left[axis] < physical[axis]).map(|it| parts[it]);
            let (devices, count) = (whole.clone().product::<usize>(), whole.count());
            Reverse((devices, count, shared.product::<usize>(), parts.clone()))
        });
        *share = best.expect("the mesh multiplies to the slice");
        left.iter_mut().zip(&*share).for_each(|(room, part)| *room /= part);
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(slice: &str, slices: u64, mesh: Parallelism, across: usize) -> Vec<u32> {
        let hardware = slice.parse::<Hardware>().unwrap().with_slices(slices).unwrap();
        place(&hardware, mesh, across).devices().iter().map(|device| device.0).collect()
    }

    #[test]
    fn the_last_axis_takes_the_first_physical_one_that_suits() {
        let mesh = Parallelism { fsdp: 16, tensor: 4, ..Parallelism::default() };
        assert_eq!(ids("v5p:4x4x4", 1, mesh, 0)[..9], [0, 1, 2, 3, 16, 17, 18, 19, 32]);
    }

    #[test]
    fn a_physical_axis_is_split_where_none_suits() {
        let mesh = Parallelism { fsdp: 64, expert: 4, ..Parallelism::default() };
        assert_eq!(ids("v6e-256", 1, mesh, 0)[..6], [0, 1, 2, 3, 16, 17]);
    }

    #[test]
    fn every_mesh_uses_every_device_once() {
        for (tensor, fsdp) in divisors(96).flat_map(|a| divisors(96 / a).map(move |b| (a, b))) {
            let mesh = Parallelism { data: 96 / tensor / fsdp, fsdp, tensor, ..Default::default() };
            let sorted =
                ids("v5p:4x4x12", 2, Parallelism { context: 2, ..mesh }, 2).into_iter().sorted();
            assert!(sorted.eq(0..384), "{mesh}");
        }
    }
}
