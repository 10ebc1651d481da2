//! Arrays in the caller's memory, on their way to or from a device.

use itertools::Itertools;
use tpusim_eval::Shard;
use tpusim_ir::{DType, TensorType};

use crate::Result;

/// A view of any strides. Elements of less than a byte take a byte each.
pub struct HostArray<'a> {
    pub ty: TensorType,
    pub bytes: &'a [u8],
    /// Where in `bytes` the first element is.
    pub offset: usize,
    /// In bytes, for each dimension.
    pub strides: Vec<isize>,
}

impl<'a> HostArray<'a> {
    pub fn row_major(ty: TensorType, bytes: &'a [u8]) -> Self {
        Self { strides: row_major_strides(&ty), ty, bytes, offset: 0 }
    }
}

fn row_major_strides(ty: &TensorType) -> Vec<isize> {
    let stride = |dim: usize| ty.dims[dim + 1..].iter().product::<usize>() * ty.dtype.host_bytes();
    (0..ty.rank()).map(|dim| stride(dim) as isize).collect()
}

/// Copies a shard out, densely, with its dimensions in the order `minor_to_major`; by default
/// row-major.
pub fn copy_to_host(
    shard: &Shard,
    minor_to_major: Option<&[usize]>,
    destination: &mut [u8],
) -> Result<()> {
    let Some(order) = minor_to_major.filter(|order| !order.iter().rev().is_sorted()) else {
        return Ok(shard.copy_to_host(destination)?);
    };
    let ty = shard.ty();
    let strides = row_major_strides(&ty);
    let strides = order.iter().rev().map(|&dim| strides[dim]).collect_vec();
    let transposed = ty.with_dims(&order.iter().rev().map(|&dim| ty.dims[dim]).collect_vec());
    Ok(Shard::from_host(&transposed, &shard.to_bytes()?, 0, &strides)?.copy_to_host(destination)?)
}

/// A Rust type that an array's elements can have.
pub trait Element: bytemuck::Pod {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(i8 => S8, i16 => S16, i32 => S32, i64 => S64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(half::bf16 => Bf16, half::f16 => F16, f32 => F32, f64 => F64);
