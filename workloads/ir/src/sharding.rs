//! Shardy's meshes and shardings, and which tile of an array each partition holds.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::Dims;

/// Partitions arranged along named axes, the first axis varying slowest.
///
/// A mesh without axes is *maximal* if it names one partition, and otherwise *empty*: a
/// placeholder that leaves the choice of mesh open.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mesh {
    pub axes: Vec<MeshAxis>,
    /// The partition at each position, row-major. Empty when they are in order.
    pub partitions: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MeshAxis {
    pub name: String,
    pub size: usize,
}

/// A mesh axis, or the part of one that is `size` long and follows parts `pre_size` long in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AxisRef {
    pub axis: u32,
    pub pre_size: u32,
    pub size: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DimensionSharding {
    /// From major to minor.
    pub axes: SmallVec<[AxisRef; 2]>,
    /// Propagation may add axes.
    pub open: bool,
    pub priority: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharding {
    pub mesh: Arc<Mesh>,
    /// One for each dimension of the array.
    pub dims: Vec<DimensionSharding>,
    /// Axes that propagation may not use.
    pub replicated: Vec<AxisRef>,
    /// Axes along which partitions hold terms of a sum that has yet to be taken.
    pub unreduced: Vec<AxisRef>,
}

impl Mesh {
    pub fn new(axes: &[(&str, usize)]) -> Self {
        let axis = |&(name, size): &(&str, usize)| MeshAxis { name: name.to_owned(), size };
        Self { axes: axes.iter().map(axis).collect(), partitions: Vec::new() }
    }

    pub fn size(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The one partition of a maximal mesh.
    pub fn maximal_partition(&self) -> Option<u32> {
        self.partitions.first().copied().filter(|_| self.axes.is_empty())
    }

    /// The whole of axis `index`.
    pub fn axis(&self, index: usize) -> AxisRef {
        AxisRef { axis: index as u32, pre_size: 1, size: self.axes[index].size as u32 }
    }

    pub fn axis_named(&self, name: &str) -> Option<AxisRef> {
        self.axes.iter().position(|axis| axis.name == name).map(|index| self.axis(index))
    }

    /// The partition at a row-major position.
    pub fn partition_at(&self, position: usize) -> usize {
        self.partitions.get(position).map_or(position, |&partition| partition as usize)
    }

    /// The row-major position of each partition.
    pub fn positions(&self) -> Vec<usize> {
        let mut positions: Vec<usize> = (0..self.size()).collect();
        if !self.axes.is_empty() {
            for (position, &partition) in self.partitions.iter().enumerate() {
                positions[partition as usize] = position;
            }
        }
        positions
    }

    /// How far apart, in row-major positions, neighbours along `axis` are.
    pub fn stride(&self, axis: AxisRef) -> usize {
        let rest: usize = self.axes[axis.axis as usize..].iter().map(|axis| axis.size).product();
        rest / (axis.pre_size * axis.size) as usize
    }

    /// A position's index along `axes` taken together, from major to minor.
    pub fn index_along(&self, axes: &[AxisRef], position: usize) -> usize {
        axes.iter().fold(0, |index, &axis| {
            index * axis.size as usize + position / self.stride(axis) % axis.size as usize
        })
    }

    fn display(&self, axes: &[AxisRef]) -> impl fmt::Display {
        axes.iter().format_with(", ", |axis, write| {
            let MeshAxis { name, size } = &self.axes[axis.axis as usize];
            write(&format_args!("{name:?}"))?;
            if axis.size as usize == *size {
                return Ok(());
            }
            write(&format_args!(":({}){}", axis.pre_size, axis.size))
        })
    }
}

impl DimensionSharding {
    pub fn closed(axes: &[AxisRef]) -> Self {
        Self { axes: axes.into(), ..Self::default() }
    }

    /// Into how many tiles the dimension is cut.
    pub fn tile_count(&self) -> usize {
        self.axes.iter().map(|axis| axis.size as usize).product()
    }
}

impl Sharding {
    pub fn new(mesh: Arc<Mesh>, dims: Vec<DimensionSharding>) -> Self {
        Self { mesh, dims, replicated: Vec::new(), unreduced: Vec::new() }
    }

    /// Every partition holds the whole array.
    pub fn replicated(mesh: Arc<Mesh>, rank: usize) -> Self {
        Self::new(mesh, vec![DimensionSharding::default(); rank])
    }

    /// A closed sharding from axis names, like JAX's `PartitionSpec`. `None` if a name is unknown.
    pub fn named(mesh: &Arc<Mesh>, dims: &[&[&str]]) -> Option<Self> {
        let dimension = |names: &&[&str]| {
            let axes = names.iter().map(|name| mesh.axis_named(name)).collect::<Option<_>>()?;
            Some(DimensionSharding { axes, ..DimensionSharding::default() })
        };
        Some(Self::new(mesh.clone(), dims.iter().map(dimension).collect::<Option<_>>()?))
    }

    /// The same sharding with only the axes that `keep` accepts.
    pub fn retain_axes(&self, keep: impl Fn(AxisRef) -> bool) -> Self {
        let mut kept = self.clone();
        kept.dims.iter_mut().for_each(|dim| dim.axes.retain(|axis| keep(*axis)));
        kept.replicated.retain(|axis| keep(*axis));
        kept.unreduced.retain(|axis| keep(*axis));
        kept
    }

    /// Into how many distinct tiles the array is cut.
    pub fn tile_count(&self) -> usize {
        self.dims.iter().map(DimensionSharding::tile_count).product()
    }

    /// The extents of one tile, rounded up where the array does not divide evenly.
    pub fn tile_dims(&self, global: &[usize]) -> Dims {
        global
            .iter()
            .zip(&self.dims)
            .map(|(extent, dim)| extent.div_ceil(dim.tile_count()))
            .collect()
    }

    /// For the partition at a mesh position, its tile's index in each dimension.
    pub fn tile_index(&self, position: usize) -> Dims {
        self.dims.iter().map(|dim| self.mesh.index_along(&dim.axes, position)).collect()
    }

    /// Every axis that the sharding mentions.
    pub fn axes(&self) -> impl Iterator<Item = AxisRef> {
        let sharded = self.dims.iter().flat_map(|dim| &dim.axes);
        sharded.chain(&self.replicated).chain(&self.unreduced).copied()
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = self.axes.iter().map(|axis| format!("{:?}={}", axis.name, axis.size));
        write!(f, "[{}]", axes.format(", "))?;
        if !self.partitions.is_empty() {
            write!(f, ", device_ids={:?}", self.partitions)?;
        }
        Ok(())
    }
}

/// Shardy's text without the mesh: `[{"x"}, {"y":(1)2, ?}p1], unreduced={"z"}`.
impl fmt::Display for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = self.dims.iter().format_with(", ", |dim, write| {
            let open = match (dim.open, dim.axes.is_empty()) {
                (false, _) => "",
                (true, true) => "?",
                (true, false) => ", ?",
            };
            write(&format_args!("{{{}{open}}}", self.mesh.display(&dim.axes)))?;
            dim.priority.map_or(Ok(()), |priority| write(&format_args!("p{priority}")))
        });
        write!(f, "[{dims}]")?;
        for (label, axes) in [("replicated", &self.replicated), ("unreduced", &self.unreduced)] {
            if !axes.is_empty() {
                write!(f, ", {label}={{{}}}", self.mesh.display(axes))?;
            }
        }
        Ok(())
    }
}
