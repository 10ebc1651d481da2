//! Moves between one global array and the shards that devices hold, copying only if it must.

use std::sync::Arc;

use tpusim_ir::{DType, Dims, Sharding, TensorType};

use crate::error::{Error, Result};
use crate::shard::{Place, Shard, Whole};
use crate::tensor::{Layout, Sizes, Tensor};

/// Which tile of an array each partition holds.
#[derive(PartialEq, Eq)]
pub(crate) struct Tiling {
    /// What the lanes of an array with this tiling mean.
    pub(crate) grid: Sizes,
    /// Tiles along each dimension; empty if there is only one.
    counts: Dims,
    /// Each partition's tile, numbered row-major.
    tiles: Vec<u32>,
    /// How many partitions before each one, in the mesh's order, hold the same tile.
    replicas: Vec<u32>,
}

impl Tiling {
    pub(crate) fn new(sharding: Option<&Sharding>, grid: &[usize]) -> Self {
        let partitions = grid.iter().product();
        let mut tiling = Self {
            grid: grid.into(),
            counts: Dims::new(),
            tiles: vec![0; partitions],
            replicas: (0..partitions as u32).collect(),
        };
        if let Some(sharding) = sharding.filter(|sharding| sharding.tile_count() > 1) {
            tiling.counts = sharding.dims.iter().map(|dim| dim.tile_count()).collect();
            let (mesh, mut holders) = (&sharding.mesh, vec![0; sharding.tile_count()]);
            let axes: Vec<_> =
                sharding.dims.iter().flat_map(|dim| dim.axes.iter().copied()).collect();
            for device in 0..partitions {
                let position = device % mesh.size();
                let (partition, tile) = (
                    device - position + mesh.partition_at(position),
                    mesh.index_along(&axes, position),
                );
                (tiling.tiles[partition], tiling.replicas[partition]) =
                    (tile as u32, holders[tile]);
                holders[tile] += 1;
            }
        }
        tiling
    }

    pub(crate) fn tile_type(&self, ty: &TensorType) -> TensorType {
        let mut tile = ty.clone();
        tile.dims
            .iter_mut()
            .zip(&self.counts)
            .for_each(|(size, &count)| *size = size.div_ceil(count));
        tile
    }

    /// The extents of all tiles together.
    pub(crate) fn padded(&self, ty: &TensorType) -> Dims {
        let mut dims = ty.dims.clone();
        dims.iter_mut()
            .zip(&self.counts)
            .for_each(|(size, &count)| *size = size.next_multiple_of(count));
        dims
    }

    /// Narrows the layout of a whole array to a partition's tile.
    pub(crate) fn cut(&self, layout: &mut Layout, partition: usize, tile_dims: &[usize]) {
        let mut tile = self.tiles[partition] as usize;
        for (dim, &count) in self.counts.iter().enumerate().rev() {
            layout.slice(dim, tile % count * tile_dims[dim], tile_dims[dim], 1);
            tile /= count;
        }
    }

    /// Each partition's view of `tensor`, which is padded.
    pub(crate) fn split(self: &Arc<Self>, tile: &TensorType, tensor: Option<Tensor>) -> Vec<Shard> {
        let whole = self.whole(tile, tensor);
        (0..self.tiles.len())
            .map(|partition| Shard::at(Place { whole: whole.clone(), partition }))
            .collect()
    }

    fn whole(self: &Arc<Self>, tile: &TensorType, tensor: Option<Tensor>) -> Arc<Whole> {
        Arc::new(Whole {
            tensor,
            tile: tile.clone(),
            tiling: (self.tiles.len() > 1).then(|| self.clone()),
        })
    }

    /// The padded array whose tiles are `shards`, or `None` if any is unknown or it is not `wanted`.
    pub(crate) fn join(
        self: &Arc<Self>,
        ty: &TensorType,
        shards: Vec<Shard>,
        wanted: bool,
    ) -> Result<Option<Tensor>> {
        if ty.dtype == DType::Token {
            return Ok(None);
        }
        let (tile, places): (_, Vec<_>) =
            (self.tile_type(ty), shards.iter().map(Shard::place).collect());
        if places.len() != self.tiles.len() {
            return Err(Error::invalid(format!(
                "it has {} shards for {} devices",
                places.len(),
                self.tiles.len()
            )));
        }
        if let Some(place) = places.iter().find(|place| place.whole.tile != tile) {
            return Err(Error::invalid(format!(
                "it has a shard of type {} where {tile} is expected",
                place.whole.tile
            )));
        }
        if !wanted || places.iter().any(|place| place.whole.tensor.is_none()) {
            return Ok(None);
        }
        if self.is_whole_of(&places) {
            return Ok(places[0].whole.tensor.clone());
        }
        let tiles: Vec<_> = places.iter().filter_map(Place::tensor).collect();
        let tensor = self.assemble(&tiles, &self.padded(ty))?;
        let whole = self.whole(&tile, Some(tensor.clone()));
        // A lone tile of a larger array stays with it, or that array would have to be assembled anew.
        if places.len() > 1 {
            shards.iter().enumerate().for_each(|(partition, shard)| {
                shard.move_to(Place { whole: whole.clone(), partition })
            });
        }
        Ok(Some(tensor))
    }

    /// Whether these are, in this tiling, the tiles of one tensor.
    fn is_whole_of(&self, places: &[Place]) -> bool {
        let whole = &places[0].whole;
        let uniform = whole.tensor.as_ref().is_some_and(|tensor| tensor.lanes == 0);
        let same_tile = |(partition, place): (usize, &Place)| match &whole.tiling {
            Some(own) if uniform => {
                own.counts == self.counts && own.tiles[place.partition] == self.tiles[partition]
            }
            Some(own) => {
                own.counts == self.counts
                    && own.grid == self.grid
                    && place.partition == partition
                    && own.tiles[partition] == self.tiles[partition]
            }
            None => self.counts.is_empty(),
        };
        places.iter().all(|place| Arc::ptr_eq(&place.whole, whole))
            && places.iter().enumerate().all(same_tile)
    }

    /// Replicas that differ become lanes, so that each device goes on with its own.
    fn assemble(&self, tiles: &[Tensor], dims: &[usize]) -> Result<Tensor> {
        let tile_count: usize = self.counts.iter().product();
        let mut holders = vec![0; tiles.len()];
        for (partition, (&replica, &tile)) in self.replicas.iter().zip(&self.tiles).enumerate() {
            holders[replica as usize * tile_count + tile as usize] = partition;
        }
        let mut agree = true;
        for (partition, &tile) in self.tiles.iter().enumerate() {
            agree = agree && tiles[partition].same_bits(&tiles[holders[tile as usize]])?;
        }
        if agree && tile_count == 1 {
            return Ok(tiles[0].clone());
        }
        let copies = if agree { 1 } else { tiles.len() / tile_count };
        let mut tensor = Tensor::new(tiles[0].dtype, &[&[copies], dims].concat())?;
        let spacing = tensor.layout.strides[0];
        tensor.layout = Layout::row_major(dims);
        for &partition in &holders[..copies * tile_count] {
            let mut window = Layout {
                offset: self.replicas[partition] as isize * spacing,
                ..tensor.layout.clone()
            };
            self.cut(&mut window, partition, tiles[0].dims());
            tensor.assign(&window, &tiles[partition]);
        }
        if agree {
            return Ok(tensor);
        }
        let offsets: Vec<_> =
            self.replicas.iter().map(|&replica| Some(replica as isize * spacing)).collect();
        tensor.relocate(&self.grid, &offsets)?.merge_equal_lanes()
    }
}
