//! An op's inherent attributes. Bytecode stores them without names, sorted by name.

use super::cursor::Cursor;
use super::table::Table;
use crate::error::Result;
use crate::mlir::Attr;

pub(super) fn read<'a>(
    names: &[&'static str],
    input: &mut Cursor<'a>,
    table: &mut Table<'a>,
) -> Result<Vec<(&'static str, Attr)>> {
    let property = |&name: &&'static str| match name.strip_suffix('?') {
        Some(name) => Ok((name, table.optional_attr(input)?)),
        None => Ok((name, table.attr(input)?)),
    };
    names.iter().map(property).collect()
}

/// The properties of the ops whose properties matter, with `?` after an optional one.
pub(super) fn names(op: &str) -> &'static [&'static str] {
    match op {
        "builtin.module" => &["sym_name?"],
        "sdy.constant" => &["value"],
        "sdy.manual_computation" => &["in_shardings", "manual_axes", "out_shardings"],
        "sdy.mesh" => &["mesh", "sym_name"],
        "sdy.sharding_constraint" | "sdy.reshard" => &["sharding"],
        "sdy.sharding_group" => &["group_id"],
        "vhlo.all_gather_v1" | "vhlo.all_gather_v2" => {
            &["all_gather_dim", "channel_id", "replica_groups", "use_global_device_ids"]
        }
        "vhlo.all_reduce_v1" | "vhlo.all_reduce_v2" => {
            &["channel_id", "replica_groups", "use_global_device_ids"]
        }
        "vhlo.all_to_all_v1" | "vhlo.all_to_all_v2" => {
            &["channel_id", "concat_dimension", "replica_groups", "split_count", "split_dimension"]
        }
        "vhlo.broadcast_in_dim_v1" => &["broadcast_dimensions"],
        "vhlo.broadcast_v1" => &["broadcast_sizes"],
        "vhlo.call_v1" => &["callee"],
        "vhlo.cholesky_v1" => &["lower"],
        "vhlo.collective_broadcast_v1" => &["channel_id", "replica_groups"],
        "vhlo.collective_broadcast_v2" => &["channel_id", "has_dynamic_root", "replica_groups"],
        "vhlo.collective_permute_v1" => &["channel_id", "source_target_pairs"],
        "vhlo.compare_v1" => &["compare_type", "comparison_direction"],
        "vhlo.composite_v1" | "vhlo.composite_v2" => {
            &["composite_attributes", "decomposition", "name", "version"]
        }
        "vhlo.concatenate_v1" | "vhlo.get_dimension_size_v1" => &["dimension"],
        "vhlo.constant_v1" => &["value"],
        "vhlo.convolution_v1" => &[
            "batch_group_count",
            "feature_group_count",
            "input_batch_dimension",
            "input_feature_dimension",
            "input_spatial_dimensions",
            "kernel_input_feature_dimension",
            "kernel_output_feature_dimension",
            "kernel_spatial_dimensions",
            "lhs_dilation",
            "output_batch_dimension",
            "output_feature_dimension",
            "output_spatial_dimensions",
            "padding",
            "precision_config",
            "rhs_dilation",
            "window_reversal",
            "window_strides",
        ],
        "vhlo.custom_call_v1" => &[
            "api_version",
            "backend_config",
            "call_target_name",
            "called_computations",
            "has_side_effect",
            "operand_layouts",
            "output_operand_aliases",
            "result_layouts",
        ],
        "vhlo.custom_call_v2" => &[
            "api_version",
            "backend_config",
            "call_target_name",
            "called_computations",
            "has_side_effect",
            "operand_layouts",
            "output_operand_aliases",
            "result_layouts",
            "result_tilings",
        ],
        "vhlo.dot_general_v1" => &[
            "lhs_batching_dimensions",
            "lhs_contracting_dimensions",
            "precision_config",
            "rhs_batching_dimensions",
            "rhs_contracting_dimensions",
        ],
        "vhlo.dot_general_v2" => &[
            "accumulation_type",
            "allow_imprecise_accumulation",
            "lhs_batching_dimensions",
            "lhs_component_count",
            "lhs_contracting_dimensions",
            "lhs_precision_type",
            "num_primitive_operations",
            "precision_config",
            "rhs_batching_dimensions",
            "rhs_component_count",
            "rhs_contracting_dimensions",
            "rhs_precision_type",
        ],
        "vhlo.dot_v1" => &["precision_config"],
        "vhlo.fft_v1" => &["fft_length", "fft_type"],
        "vhlo.func_v1" => {
            &["arg_attrs", "function_type", "res_attrs", "sym_name", "sym_visibility"]
        }
        "vhlo.gather_v1" => &[
            "collapsed_slice_dims",
            "index_vector_dim",
            "indices_are_sorted",
            "offset_dims",
            "slice_sizes",
            "start_index_map",
        ],
        "vhlo.gather_v2" => &[
            "collapsed_slice_dims",
            "index_vector_dim",
            "indices_are_sorted",
            "offset_dims",
            "operand_batching_dims",
            "slice_sizes",
            "start_index_map",
            "start_indices_batching_dims",
        ],
        "vhlo.get_tuple_element_v1" => &["index"],
        "vhlo.iota_v1" => &["iota_dimension"],
        "vhlo.pad_v1" => &["edge_padding_high", "edge_padding_low", "interior_padding"],
        "vhlo.recv_v1" | "vhlo.send_v1" => &["channel_id", "channel_type", "is_host_transfer"],
        "vhlo.recv_v2" | "vhlo.send_v2" => {
            &["channel_id", "channel_type", "is_host_transfer", "source_target_pairs"]
        }
        "vhlo.reduce_v1" | "vhlo.reverse_v1" => &["dimensions"],
        "vhlo.reduce_precision_v1" => &["exponent_bits", "mantissa_bits"],
        "vhlo.reduce_scatter_v1" => {
            &["channel_id", "replica_groups", "scatter_dimension", "use_global_device_ids"]
        }
        "vhlo.reduce_window_v1" => &[
            "base_dilations",
            "padding",
            "window_dilations",
            "window_dimensions",
            "window_strides",
        ],
        "vhlo.rng_bit_generator_v1" => &["rng_algorithm"],
        "vhlo.rng_v1" => &["rng_distribution"],
        "vhlo.scatter_v1" => &[
            "index_vector_dim",
            "indices_are_sorted",
            "inserted_window_dims",
            "scatter_dims_to_operand_dims",
            "unique_indices",
            "update_window_dims",
        ],
        "vhlo.scatter_v2" => &[
            "index_vector_dim",
            "indices_are_sorted",
            "input_batching_dims",
            "inserted_window_dims",
            "scatter_dims_to_operand_dims",
            "scatter_indices_batching_dims",
            "unique_indices",
            "update_window_dims",
        ],
        "vhlo.select_and_scatter_v1" => &["padding", "window_dimensions", "window_strides"],
        "vhlo.slice_v1" => &["limit_indices", "start_indices", "strides"],
        "vhlo.sort_v1" => &["dimension", "is_stable"],
        "vhlo.transpose_v1" => &["permutation"],
        "vhlo.triangular_solve_v1" => &["left_side", "lower", "transpose_a", "unit_diagonal"],
        _ => &[],
    }
}
