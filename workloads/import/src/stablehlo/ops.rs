//! Reads each op's attributes, under the names that VHLO gives them.

use std::str::FromStr;

use itertools::izip;
use tpusim_ir::{
    Attribute, Convolution, CustomCall, DType, Dictionary, Dims, Dot, DotAlgorithm, Gather,
    Literal, OpKind, Padding, Precision, Scatter, Slice, TensorType, TriangularSolve, Value,
    WindowDimension,
};

use super::Lowering;
use crate::error::{ImportError, Result, malformed, unsupported};
use crate::mlir::{Attr, Operation, Type, natural};

impl Lowering<'_> {
    pub(super) fn kind(&self, name: &str, op: &Operation, operands: &[Value]) -> Result<OpKind> {
        if let Ok(unary) = name.parse() {
            return Ok(OpKind::Unary(unary));
        }
        if let Ok(binary) = name.parse() {
            return Ok(OpKind::Binary(binary));
        }
        let operand = |index: usize| match operands.get(index) {
            Some(&value) => Ok(&self.builder.module[value]),
            None => malformed(format!("{name} lacks an operand")),
        };
        Ok(match name {
            "get_dimension_size" => dimension_size(operand(0)?, op.index("dimension")?)?,
            "iota" => OpKind::Iota { dimension: op.index("iota_dimension")? },
            "compare" => OpKind::Compare {
                direction: op.case("comparison_direction")?,
                total_order: op.get("compare_type").map(Attr::text).transpose()?
                    == Some("TOTALORDER"),
            },
            "select" => OpKind::Select,
            "clamp" => OpKind::Clamp,
            "convert" => OpKind::Convert,
            "bitcast_convert" => OpKind::BitcastConvert,
            "reduce_precision" => OpKind::ReducePrecision {
                exponent_bits: op.require("exponent_bits")?.natural()?,
                mantissa_bits: op.require("mantissa_bits")?.natural()?,
            },

            "broadcast_in_dim" => {
                OpKind::BroadcastInDim { dimensions: op.dims("broadcast_dimensions")? }
            }
            "broadcast" => {
                let added = op.dims("broadcast_sizes")?.len();
                OpKind::BroadcastInDim { dimensions: (added..added + operand(0)?.rank()).collect() }
            }
            "reshape" => OpKind::Reshape,
            "transpose" => OpKind::Transpose { permutation: op.dims("permutation")? },
            "reverse" => OpKind::Reverse { dimensions: op.dims("dimensions")? },
            "slice" => OpKind::Slice(Box::new(Slice {
                start: op.dims("start_indices")?,
                limit: op.dims("limit_indices")?,
                strides: op.dims("strides")?,
            })),
            "dynamic_slice" => OpKind::DynamicSlice,
            "dynamic_update_slice" => OpKind::DynamicUpdateSlice,
            "concatenate" => OpKind::Concatenate { dimension: op.index("dimension")? },
            "pad" => OpKind::Pad(Box::new(Padding {
                low: op.integers("edge_padding_low")?,
                high: op.integers("edge_padding_high")?,
                interior: op.dims("interior_padding")?,
            })),
            "gather" => OpKind::Gather(Box::new(gather(op)?)),
            "scatter" => OpKind::Scatter(Box::new(scatter(op)?)),

            "dot_general" => OpKind::DotGeneral(Box::new(dot_general(op)?)),
            "dot" => OpKind::DotGeneral(Box::new(Dot {
                lhs_contracting: Dims::from_elem(operand(0)?.rank().saturating_sub(1), 1),
                rhs_contracting: Dims::from_elem(0, 1),
                precision: precision(op)?,
                ..Dot::default()
            })),
            "convolution" => OpKind::Convolution(Box::new(convolution(op, operand(1)?)?)),
            "reduce" => OpKind::Reduce { dimensions: op.dims("dimensions")? },
            "reduce_window" | "select_and_scatter" => {
                let sizes = op.dims("window_dimensions")?;
                let window = window(op, &sizes, ["base_dilations", "window_dilations"])?;
                match name {
                    "reduce_window" => OpKind::ReduceWindow(window),
                    _ => OpKind::SelectAndScatter(window),
                }
            }
            "sort" => {
                let dimension = op.get("dimension").map_or(Ok(-1), Attr::integer)?;
                let from_end = if dimension < 0 { operand(0)?.rank() as i64 } else { 0 };
                OpKind::Sort {
                    dimension: natural(dimension + from_end)?,
                    is_stable: op.flag("is_stable")?,
                }
            }
            "map" => OpKind::Map,

            "cholesky" => OpKind::Cholesky { lower: op.flag("lower")? },
            "triangular_solve" => OpKind::TriangularSolve(TriangularSolve {
                left_side: op.flag("left_side")?,
                lower: op.flag("lower")?,
                unit_diagonal: op.flag("unit_diagonal")?,
                transpose_a: op.case("transpose_a")?,
            }),
            "fft" => OpKind::Fft { kind: op.case("fft_type")?, length: op.dims("fft_length")? },
            "rng" => OpKind::Rng(op.case("rng_distribution")?),
            "rng_bit_generator" => OpKind::RngBitGenerator(op.case("rng_algorithm")?),

            "while" => OpKind::While,
            "case" | "if" => OpKind::Case,
            "optimization_barrier" => OpKind::OptimizationBarrier,
            "after_all" | "create_token" => OpKind::AfterAll,
            "send" | "recv" if !op.flag("is_host_transfer")? => {
                return unsupported(format!("{name} between devices"));
            }
            "send" => OpKind::Send { channel: op.require("channel_id")?.integer()? },
            "recv" => OpKind::Recv { channel: op.require("channel_id")?.integer()? },
            "custom_call" => OpKind::CustomCall(Box::new(custom_call(op)?)),

            "sdy.sharding_constraint" | "sdy.reshard" => OpKind::ShardingConstraint(
                self.meshes.sharding(op.require("sharding")?, operand(0)?.rank())?,
            ),
            "sdy.sharding_group" => {
                OpKind::ShardingGroup { id: op.require("group_id")?.integer()? }
            }
            "sdy.manual_computation" => OpKind::ManualComputation(Box::new(self.manual(op)?)),
            // Only text has these. JAX gives a plugin their decompositions instead.
            _ if name.starts_with("chlo.") => OpKind::CustomCall(Box::new(CustomCall {
                target: name.to_owned(),
                backend_config: op.attributes.as_ref().map(attribute).transpose()?,
                ..CustomCall::default()
            })),
            _ => return self.collective(name, op),
        })
    }
}

/// Typed access to attributes. StableHLO's text leaves out empty lists and false flags.
impl Operation {
    pub(super) fn index(&self, name: &str) -> Result<usize> {
        self.require(name)?.natural()
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool> {
        self.get(name).map_or(Ok(false), Attr::boolean)
    }

    pub(super) fn integers(&self, name: &str) -> Result<Vec<i64>> {
        self.get(name).map_or(Ok(Vec::new()), Attr::integers)
    }

    fn dims(&self, name: &str) -> Result<Dims> {
        self.integers(name)?.into_iter().map(natural).collect()
    }

    fn case<T: FromStr>(&self, name: &str) -> Result<T> {
        parse_case(self.require(name)?)
    }
}

fn parse_case<T: FromStr>(attr: &Attr) -> Result<T> {
    let text = attr.text()?;
    text.parse().or_else(|_| malformed(format!("{text} is not a value that the op accepts")))
}

fn dimension_size(ty: &TensorType, dimension: usize) -> Result<OpKind> {
    let size = ty.dims.get(dimension).and_then(|&size| Literal::splat(DType::S32, size as f64));
    size.map_or_else(
        || malformed(format!("{ty} has no dimension {dimension}")),
        |it| Ok(OpKind::Constant(it)),
    )
}

fn gather(op: &Operation) -> Result<Gather> {
    Ok(Gather {
        offset_dims: op.dims("offset_dims")?,
        collapsed_slice_dims: op.dims("collapsed_slice_dims")?,
        operand_batching_dims: op.dims("operand_batching_dims")?,
        start_indices_batching_dims: op.dims("start_indices_batching_dims")?,
        start_index_map: op.dims("start_index_map")?,
        index_vector_dim: op.get("index_vector_dim").map_or(Ok(0), Attr::natural)?,
        slice_sizes: op.dims("slice_sizes")?,
    })
}

fn scatter(op: &Operation) -> Result<Scatter> {
    Ok(Scatter {
        update_window_dims: op.dims("update_window_dims")?,
        inserted_window_dims: op.dims("inserted_window_dims")?,
        input_batching_dims: op.dims("input_batching_dims")?,
        scatter_indices_batching_dims: op.dims("scatter_indices_batching_dims")?,
        scatter_dims_to_operand_dims: op.dims("scatter_dims_to_operand_dims")?,
        index_vector_dim: op.get("index_vector_dim").map_or(Ok(0), Attr::natural)?,
        unique_indices: op.flag("unique_indices")?,
    })
}

fn precision(op: &Operation) -> Result<Precision> {
    let each = op.get("precision_config").map_or(Ok(&[][..]), Attr::list)?;
    each.iter().try_fold(Precision::Default, |highest, one| Ok(highest.max(parse_case(one)?)))
}

fn dot_general(op: &Operation) -> Result<Dot> {
    let dtype = |name: &str| match op.get(name) {
        Some(&Attr::Type(Type::Element(dtype))) => Some(dtype),
        _ => None,
    };
    let algorithm = dtype("accumulation_type").map(|accumulation_type| -> Result<_> {
        Ok(DotAlgorithm {
            lhs_type: dtype("lhs_precision_type"),
            rhs_type: dtype("rhs_precision_type"),
            accumulation_type,
            primitive_operation_count: op.require("num_primitive_operations")?.natural()?,
        })
    });
    Ok(Dot {
        lhs_batching: op.dims("lhs_batching_dimensions")?,
        rhs_batching: op.dims("rhs_batching_dimensions")?,
        lhs_contracting: op.dims("lhs_contracting_dimensions")?,
        rhs_contracting: op.dims("rhs_contracting_dimensions")?,
        precision: precision(op)?,
        algorithm: algorithm.transpose()?,
    })
}

fn convolution(op: &Operation, kernel: &TensorType) -> Result<Convolution> {
    let kernel_spatial = op.dims("kernel_spatial_dimensions")?;
    let sizes: Option<Dims> =
        kernel_spatial.iter().map(|&dim| kernel.dims.get(dim).copied()).collect();
    let Some(sizes) = sizes else {
        return malformed(format!("{kernel} has no dimensions {kernel_spatial:?}"));
    };
    Ok(Convolution {
        window: window(op, &sizes, ["lhs_dilation", "rhs_dilation"])?,
        input_batch: op.index("input_batch_dimension")?,
        input_feature: op.index("input_feature_dimension")?,
        input_spatial: op.dims("input_spatial_dimensions")?,
        kernel_input_feature: op.index("kernel_input_feature_dimension")?,
        kernel_output_feature: op.index("kernel_output_feature_dimension")?,
        kernel_spatial,
        output_batch: op.index("output_batch_dimension")?,
        output_feature: op.index("output_feature_dimension")?,
        output_spatial: op.dims("output_spatial_dimensions")?,
        feature_group_count: op.index("feature_group_count")?,
        batch_group_count: op.index("batch_group_count")?,
        precision: precision(op)?,
    })
}

fn window(op: &Operation, sizes: &[usize], dilations: [&str; 2]) -> Result<Vec<WindowDimension>> {
    let mut window: Vec<_> = sizes.iter().map(|&size| WindowDimension::of_size(size)).collect();
    izip!(&mut window, op.dims("window_strides")?).for_each(|(dim, by)| dim.stride = by);
    izip!(&mut window, op.dims(dilations[0])?).for_each(|(dim, by)| dim.base_dilation = by);
    izip!(&mut window, op.dims(dilations[1])?).for_each(|(dim, by)| dim.window_dilation = by);
    izip!(&mut window, op.dims("window_reversal")?).for_each(|(dim, on)| dim.reversed = on != 0);
    for (dim, &[low, high]) in izip!(&mut window, op.integers("padding")?.as_chunks().0) {
        (dim.padding_low, dim.padding_high) = (low, high);
    }
    Ok(window)
}

fn custom_call(op: &Operation) -> Result<CustomCall> {
    let target = op.require("call_target_name")?.text()?;
    if matches!(target, "Sharding" | "SPMDFullToShardShape" | "SPMDShardToFullShape") {
        return unsupported(super::shardy::GSPMD);
    }
    let each = |name: &str| op.get(name).map_or(Ok(&[][..]), Attr::list);
    let alias = |alias: &Attr| {
        let [result, operand] = alias.fields()?;
        Ok((result.list()?.first().map_or(Ok(0), Attr::natural)?, operand.natural()?))
    };
    let layout = |layout: &Attr| layout.integers()?.into_iter().map(natural).collect();
    let config = op.get("mhlo.backend_config").or_else(|| op.get("backend_config"));
    Ok(CustomCall {
        target: target.to_owned(),
        backend_config: config.map(attribute).transpose()?,
        has_side_effect: op.flag("has_side_effect")?,
        aliases: each("output_operand_aliases")?.iter().map(alias).collect::<Result<_>>()?,
        result_layouts: each("result_layouts")?.iter().map(layout).collect::<Result<_>>()?,
    })
}

pub(super) fn dictionary(attr: Option<&Attr>) -> Result<Dictionary> {
    match attr.map(attribute).transpose()? {
        Some(Attribute::Dictionary(dictionary)) => Ok(dictionary),
        None => Ok(Dictionary::default()),
        Some(_) => malformed("attributes are not a dictionary"),
    }
}

fn attribute(attr: &Attr) -> Result<Attribute> {
    /// A document's attributes share their parts, so a short file can describe a huge tree.
    const MAX_PARTS: usize = 1 << 20;
    unshare(attr, &mut { MAX_PARTS })
}

fn unshare(attr: &Attr, parts_left: &mut usize) -> Result<Attribute> {
    let too_large = || ImportError::Limit("an attribute has over a million parts".to_owned());
    *parts_left = parts_left.checked_sub(1).ok_or_else(too_large)?;
    Ok(match attr {
        &Attr::Bool(value) => Attribute::Bool(value),
        &Attr::Integer(value) => Attribute::Integer(value),
        &Attr::Float(value) => Attribute::Float(value),
        &Attr::Type(Type::Element(dtype)) => Attribute::DType(dtype),
        Attr::String(bytes) => Attribute::String(bytes.clone()),
        Attr::Case(text) => Attribute::string(text),
        Attr::Other(text) => Attribute::string(text),
        Attr::Type(_) | Attr::Absent => Attribute::string(""),
        Attr::Tensor(ty, literal) => Attribute::Tensor(TensorType::clone(ty), literal.clone()),
        Attr::List(items) => Attribute::Array(
            items.iter().map(|item| unshare(item, parts_left)).collect::<Result<_>>()?,
        ),
        Attr::Dictionary(entries) => {
            let entries =
                entries.iter().map(|(key, item)| Ok((key.to_string(), unshare(item, parts_left)?)));
            Attribute::Dictionary(Dictionary(entries.collect::<Result<_>>()?))
        }
    })
}
