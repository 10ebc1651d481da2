//! One device's part of an array.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tpusim_ir::{DType, TensorType};

use crate::cpu::copy::{copy_strided, fits};
use crate::cpu::walk::{Axes, Axis};
use crate::error::{Error, Result};
use crate::tensor::{Layout, Tensor};
use crate::tiling::Tiling;

/// A counted view of the tile that one device holds. Its elements never change, and a clone copies
/// none of them.
#[derive(Clone)]
pub struct Shard(Arc<Mutex<Place>>);

/// Where a shard's elements are. Once separate shards have been assembled, each moves to the whole.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) whole: Arc<Whole>,
    pub(crate) partition: usize,
}

/// What the shards of one array share.
pub(crate) struct Whole {
    /// `None` if it is unknown. It is padded to whole tiles.
    pub(crate) tensor: Option<Tensor>,
    pub(crate) tile: TensorType,
    /// `None` for an array that is one tile.
    pub(crate) tiling: Option<Arc<Tiling>>,
}

impl Shard {
    /// Copies the array whose first element is at `offset` in `bytes`. Strides may be negative.
    pub fn from_host(
        ty: &TensorType,
        bytes: &[u8],
        offset: usize,
        byte_strides: &[isize],
    ) -> Result<Self> {
        if ty.dtype == DType::Token {
            return Ok(Self::unknown(ty));
        }
        let mut tensor = Tensor::new(ty.dtype, &ty.dims)?;
        let size = ty.dtype.host_bytes();
        let targets = tensor.layout.strides.iter().map(|stride| stride * size as isize);
        let axes: Axes<2> = ty
            .dims
            .iter()
            .zip(byte_strides)
            .zip(targets)
            .map(|((&size, &from), to)| Axis {
                size,
                strides: [if size == 1 { 0 } else { from }, to],
            })
            .collect();
        if byte_strides.len() != ty.rank()
            || (ty.element_count() > 0 && !fits(&axes, 0, offset, size, bytes.len()))
        {
            return Err(Error::invalid(format!(
                "{} bytes do not hold a {ty} with strides {byte_strides:?} from byte {offset} on",
                bytes.len()
            )));
        }
        copy_strided(size, &axes, bytes, offset, tensor.storage_mut(), 0);
        Ok(Self::of(ty.clone(), Some(tensor)))
    }

    /// Copies a row-major array.
    pub fn from_bytes(ty: &TensorType, bytes: &[u8]) -> Result<Self> {
        require_length(ty, bytes.len())?;
        let mut strides = Layout::row_major(&ty.dims).strides;
        strides.iter_mut().for_each(|stride| *stride *= ty.dtype.host_bytes() as isize);
        Self::from_host(ty, bytes, 0, &strides)
    }

    /// A shard without data. It also stands for a token.
    pub fn unknown(ty: &TensorType) -> Self {
        Self::of(ty.clone(), None)
    }

    pub fn ty(&self) -> TensorType {
        self.0.lock().whole.tile.clone()
    }

    pub fn is_known(&self) -> bool {
        let whole = &self.0.lock().whole;
        whole.tensor.is_some() || whole.tile.host_bytes() == 0
    }

    /// Writes the elements in row-major order: zeros if they are unknown.
    pub fn copy_to_host(&self, bytes: &mut [u8]) -> Result<()> {
        let place = self.place();
        require_length(&place.whole.tile, bytes.len())?;
        match place.tensor() {
            Some(tensor) => tensor.write_to(bytes, &Layout::row_major(tensor.dims())),
            None => bytes.fill(0),
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let len = self.ty().host_bytes();
        crate::cpu::memory::require_memory(len as u128)?;
        let mut bytes = vec![0; len];
        self.copy_to_host(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn of(tile: TensorType, tensor: Option<Tensor>) -> Self {
        Self::at(Place { whole: Arc::new(Whole { tensor, tile, tiling: None }), partition: 0 })
    }

    pub(crate) fn at(place: Place) -> Self {
        Self(Arc::new(Mutex::new(place)))
    }

    pub(crate) fn place(&self) -> Place {
        self.0.lock().clone()
    }

    /// `place` must hold the same elements.
    pub(crate) fn move_to(&self, place: Place) {
        *self.0.lock() = place;
    }
}

impl Place {
    pub(crate) fn tensor(&self) -> Option<Tensor> {
        let Whole { tensor, tile, tiling } = &*self.whole;
        let tensor = tensor.as_ref()?;
        Some(match tiling {
            Some(tiling) => tensor
                .lane(&tiling.grid, self.partition)
                .view(|layout| tiling.cut(layout, self.partition, &tile.dims)),
            None => tensor.clone(),
        })
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shard({}{})", self.ty(), if self.is_known() { "" } else { ", unknown" })
    }
}

fn require_length(ty: &TensorType, len: usize) -> Result<()> {
    if len == ty.host_bytes() {
        Ok(())
    } else {
        Err(Error::invalid(format!("a {ty} has {} bytes, not {len}", ty.host_bytes())))
    }
}
