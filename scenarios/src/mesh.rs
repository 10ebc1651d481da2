//! A workload's mesh: reading it, and laying it on the torus as JAX's `create_device_mesh` does.

use std::cmp::Reverse;

use itertools::Itertools;
use tpusim_core::{DeviceId, Generation, Hardware, Placement};
use tpusim_models::Parallelism;

use crate::Reader;

/// The size of each of `names` under `table`, where one is given.
pub(crate) fn read_axes(reader: &mut Reader, table: &str, names: &[&str]) -> [Option<usize>; 6] {
    Parallelism::NAMES.map(|name| {
        names.contains(&name).then(|| reader.count(&[table, ".", name].concat(), 1 << 20))?
    })
}

/// What is wrong with a mesh of `size` devices where there are `devices`, and how to put it right.
pub(crate) fn mismatch(mesh: Parallelism, devices: usize, what: &str) -> Option<String> {
    let size = mesh.devices();
    if size == devices {
        return None;
    }
    let axes = Parallelism::NAMES.into_iter().zip(mesh.sizes());
    let fixes = axes.filter(|&(_, own)| own > 1 && devices.is_multiple_of(size / own));
    let fix = fixes.max_by_key(|&(_, own)| own).map_or_else(
        || "make its axes multiply to that".to_owned(),
        |(name, own)| format!("try {name} = {}", devices / (size / own)),
    );
    Some(format!("{mesh} multiplies to {size}, and {what} has {devices} devices; {fix}"))
}

pub(crate) fn divisors(number: usize) -> impl Iterator<Item = usize> + Clone {
    let small = (1..=number.isqrt()).filter(move |&it| number.is_multiple_of(it));
    let large = small.clone().rev().map(move |it| number / it).filter(move |it| it * it != number);
    small.chain(large)
}

/// The device at each position of `mesh`, which covers one slice. Further slices extend the axis
/// `across`, as its most significant part.
pub(crate) fn place(hardware: &Hardware, mesh: Parallelism, across: usize) -> Placement {
    let (physical, strides) = physical_axes(hardware, mesh);
    let sizes = mesh.sizes();
    let shares = whole_axes(&physical, sizes).unwrap_or_else(|| split_axes(&physical, sizes));
    // Each logical axis takes its share of every physical one; later axes take nearer devices.
    let (mut ids, mut taken) = (vec![0], vec![1; physical.len()]);
    let mut extend = |size: usize, stride: usize| {
        let inner = ids.len();
        for step in 1..size {
            ids.extend_from_within(..inner);
            ids[step * inner..].iter_mut().for_each(|id| *id += step * stride);
        }
    };
    for (axis, share) in shares.iter().enumerate().rev() {
        for (index, &size) in share.iter().enumerate().rev() {
            extend(size, strides[index] * taken[index]);
            taken[index] *= size;
        }
        if axis == across {
            extend(hardware.slices() as usize, hardware.devices_per_slice() as usize);
        }
    }
    Placement::new(ids.into_iter().map(|id| DeviceId(id as u32)))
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
