//! A sharding as XLA's `OpSharding`.

use prost::Message;
use tpusim_compiler::Placed;
use tpusim_ir::{DeviceOrder, Subgroup, XlaSharding};

#[derive(Message)]
pub(super) struct OpSharding {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(int64, repeated, tag = "3")]
    tile_assignment_dimensions: Vec<i64>,
    #[prost(int64, repeated, tag = "4")]
    tile_assignment_devices: Vec<i64>,
    #[prost(bool, tag = "6")]
    replicate_on_last_tile_dim: bool,
    #[prost(int32, repeated, tag = "8")]
    last_tile_dims: Vec<i32>,
    #[prost(int64, repeated, tag = "9")]
    iota_reshape_dims: Vec<i64>,
    #[prost(int32, repeated, tag = "10")]
    iota_transpose_perm: Vec<i32>,
}

// The kinds of `OpSharding`.
const REPLICATED: i32 = 0;
const MAXIMAL: i32 = 1;
const TILED: i32 = 3;
const MANUAL: i32 = 4;
const UNREDUCED: i32 = 6;

/// The `OpSharding` of a parameter or result.
pub fn sharding(placed: &Placed) -> Vec<u8> {
    op_sharding(placed).encode_to_vec()
}

pub(super) fn op_sharding(placed: &Placed) -> OpSharding {
    let of_kind = |kind| OpSharding { kind, ..OpSharding::default() };
    let wide = |numbers: &[usize]| numbers.iter().map(|&number| number as i64).collect();
    let tiling = match placed.sharding.as_deref().map(XlaSharding::from) {
        Some(XlaSharding::Tiled(tiling)) => tiling,
        Some(XlaSharding::Unreduced) => return of_kind(UNREDUCED),
        Some(XlaSharding::Maximal(device)) => {
            let tile_assignment_devices = vec![device];
            return OpSharding {
                tile_assignment_dimensions: vec![1],
                tile_assignment_devices,
                ..of_kind(MAXIMAL)
            };
        }
        _ => return of_kind(REPLICATED),
    };
    let mut proto = OpSharding { tile_assignment_dimensions: wide(&tiling.dims), ..of_kind(TILED) };
    match &tiling.devices {
        DeviceOrder::Iota { reshape, permutation } => {
            proto.iota_reshape_dims = wide(reshape);
            proto.iota_transpose_perm = permutation.iter().map(|&dim| dim as i32).collect();
        }
        listed => {
            proto.tile_assignment_devices = listed.to_vec().into_iter().map(i64::from).collect()
        }
    }
    let kind = |subgroup: &Subgroup| match subgroup {
        Subgroup::Replicated => REPLICATED,
        Subgroup::Manual => MANUAL,
        Subgroup::Unreduced => UNREDUCED,
    };
    match tiling.subgroups[..] {
        [Subgroup::Replicated] => proto.replicate_on_last_tile_dim = true,
        _ => proto.last_tile_dims = tiling.subgroups.iter().map(kind).collect(),
    }
    proto
}
