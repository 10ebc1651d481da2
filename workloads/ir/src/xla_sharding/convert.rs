//! Between Shardy's axes and XLA's tile assignments.

use std::sync::Arc;

use itertools::{Itertools, chain};

use super::{DeviceOrder, Subgroup, Tiling, XlaSharding};
use crate::{AxisRef, DimensionSharding, Mesh, MeshAxis, Sharding};

impl From<&Sharding> for XlaSharding {
    /// Takes constant space unless the mesh lists its partitions.
    fn from(sharding: &Sharding) -> Self {
        let mesh = &*sharding.mesh;
        if let Some(partition) = mesh.maximal_partition() {
            return Self::Maximal(partition.into());
        }
        let count =
            |axes: &[AxisRef]| axes.iter().map(|axis| axis.size as usize).product::<usize>();
        let (tiles, terms) = (sharding.tile_count(), count(&sharding.unreduced));
        match (tiles, terms) {
            (1, 1) => return Self::Replicated,
            (1, _) if terms == mesh.size() => return Self::Unreduced,
            _ => {}
        }
        let mut dims = sharding.dims.iter().map(DimensionSharding::tile_count).collect_vec();
        let mut subgroups = Vec::new();
        for (size, kind) in
            [(terms, Subgroup::Unreduced), (mesh.size() / tiles / terms, Subgroup::Replicated)]
        {
            if size > 1 {
                dims.push(size);
                subgroups.push(kind);
            }
        }
        let used = chain(sharding.dims.iter().flat_map(|dim| &dim.axes), &sharding.unreduced);
        let spans = used.map(|&axis| (mesh.stride(axis), axis.size as usize));
        let mut devices = iota(spans.filter(|&(_, size)| size > 1).collect(), mesh.size());
        if !mesh.partitions.is_empty() {
            let positions = devices.to_vec().into_iter();
            devices =
                DeviceOrder::Listed(positions.map(|at| mesh.partitions[at as usize]).collect());
        }
        Self::Tiled(Tiling { dims, devices, subgroups })
    }
}

/// The order that runs through `spans` (a stride and a size each), then through what they leave of
/// `total` positions, with neighbouring spans merged as XLA merges them.
fn iota(mut spans: Vec<(usize, usize)>, total: usize) -> DeviceOrder {
    let mut end = total;
    for (stride, size) in spans.clone().into_iter().sorted().rev().chain([(1, 1)]) {
        if end > stride * size {
            spans.push((stride * size, end / (stride * size)));
        }
        end = stride;
    }
    let merge = |major: (usize, usize), minor: (usize, usize)| {
        if major.0 == minor.0 * minor.1 {
            Ok((minor.0, major.1 * minor.1))
        } else {
            Err((major, minor))
        }
    };
    let spans = spans.into_iter().coalesce(merge).collect_vec();
    let reshape = spans.iter().sorted().rev().map(|span| span.1).collect();
    let permutation = spans.iter().map(|span| spans.iter().filter(|it| it.0 > span.0).count());
    DeviceOrder::Iota { reshape, permutation: permutation.collect() }
}

impl XlaSharding {
    /// The same placement on a mesh of prime-sized axes, so that shardings that differ only in how
    /// they group and order such axes share a mesh. Manual devices count as replicas.
    pub fn to_sharding(&self, rank: usize, partitions: usize) -> Result<Sharding, String> {
        let plain =
            || Sharding::replicated(Arc::new(prime_mesh(&primes(partitions), Vec::new())), rank);
        match self {
            Self::Replicated | Self::Manual => Ok(plain()),
            Self::Unreduced => {
                let plain = plain();
                let unreduced = (0..plain.mesh.axes.len()).map(|i| plain.mesh.axis(i)).collect();
                Ok(Sharding { unreduced, ..plain })
            }
            Self::Unknown => {
                let open = DimensionSharding { open: true, ..DimensionSharding::default() };
                Ok(Sharding::new(plain().mesh, vec![open; rank]))
            }
            Self::Maximal(device) if *device < partitions as i64 => {
                let mesh = Mesh { axes: Vec::new(), partitions: vec![(*device).max(0) as u32] };
                Ok(Sharding::replicated(Arc::new(mesh), rank))
            }
            Self::Tiled(tiling) if tiling.dims.len() == rank + tiling.subgroups.len() => {
                let devices = tiling.devices.to_vec();
                if !devices.iter().copied().sorted().eq(0..partitions as u32) {
                    return Err(format!("{self} does not use each of {partitions} devices once"));
                }
                Ok(tiling.to_sharding(rank, devices))
            }
            _ => {
                Err(format!("{self} does not suit an array of rank {rank} on {partitions} devices"))
            }
        }
    }
}

impl Tiling {
    fn to_sharding(&self, rank: usize, devices: Vec<u32>) -> Sharding {
        let sizes = self.dims.iter().flat_map(|&dim| primes(dim)).collect_vec();
        // If the devices are a transposed iota, one step along each axis shows where it came from.
        let step = |axis: usize| devices[sizes[axis + 1..].iter().product::<usize>()];
        let order = (0..sizes.len()).sorted_by_key(|&axis| step(axis)).rev().collect_vec();
        let reshape = order.iter().map(|&axis| sizes[axis]).collect_vec();
        let permutation = (0..sizes.len()).sorted_by_key(|&place| order[place]).collect_vec();
        let guess =
            DeviceOrder::Iota { reshape: reshape.clone(), permutation: permutation.clone() };
        let (mesh, axes) = if guess.to_vec() == devices {
            (prime_mesh(&reshape, Vec::new()), permutation)
        } else {
            (prime_mesh(&sizes, devices), (0..sizes.len()).collect())
        };
        let mut axes = axes.into_iter().map(|axis| mesh.axis(axis));
        let mut groups =
            self.dims.iter().map(|&dim| axes.by_ref().take(primes(dim).len()).collect_vec());
        let dims =
            groups.by_ref().take(rank).map(|axes| DimensionSharding::closed(&axes)).collect();
        let terms = groups.zip(&self.subgroups).filter(|(_, kind)| **kind == Subgroup::Unreduced);
        let unreduced = terms.flat_map(|(axes, _)| axes).collect();
        Sharding { unreduced, ..Sharding::new(Arc::new(mesh), dims) }
    }
}

fn prime_mesh(sizes: &[usize], partitions: Vec<u32>) -> Mesh {
    let axis = |(index, &size)| MeshAxis { name: format!("_{index}"), size };
    Mesh { axes: sizes.iter().enumerate().map(axis).collect(), partitions }
}

/// The prime factors of `number`, smallest first.
pub fn primes(mut number: usize) -> Vec<usize> {
    let (mut factors, mut candidate) = (Vec::new(), 2);
    while number > 1 {
        if number.is_multiple_of(candidate) {
            factors.push(candidate);
            number /= candidate;
        } else {
            candidate = if candidate * candidate > number { number } else { candidate + 1 };
        }
    }
    factors
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(dims: &[&[&str]]) -> String {
        let mesh = Arc::new(Mesh::new(&[("a", 4), ("b", 2), ("c", 3)]));
        XlaSharding::from(&Sharding::named(&mesh, dims).unwrap()).to_string()
    }

    #[test]
    fn axes_become_the_iota_that_xla_prints() {
        assert_eq!(text(&[&[], &[]]), "{replicated}");
        assert_eq!(text(&[&["a", "b"], &["c"]]), "{devices=[8,3]<=[24]}");
        assert_eq!(text(&[&["c"], &[]]), "{devices=[3,1,8]<=[8,3]T(1,0) last_tile_dim_replicate}");
        assert_eq!(text(&[&["b"]]), "{devices=[2,12]<=[4,2,3]T(1,0,2) last_tile_dim_replicate}");
    }

    #[test]
    fn tilings_come_back_from_a_mesh_unchanged() {
        for (text, rank, partitions) in [
            ("{devices=[2,4]<=[4,2]T(1,0)}", 2, 8),
            ("{devices=[3,1,2]<=[6] last_tile_dim_replicate}", 2, 6),
            ("{devices=[2,2]0,1,3,2}", 2, 4),
            ("{devices=[2,2]<=[4] last_tile_dims={unreduced}}", 1, 4),
            ("{maximal device=3}", 1, 4),
        ] {
            let sharding = text.parse::<XlaSharding>().unwrap().to_sharding(rank, partitions);
            assert_eq!(XlaSharding::from(&sharding.unwrap()).to_string(), text);
        }
    }
}
