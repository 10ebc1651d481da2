//! The closed set of ops, with the attributes that the StableHLO specification gives them.
//!
//! Operands, results and regions are in the specification's order. An attribute that the result's
//! type already states (a dynamic slice's sizes) is not repeated.

use std::sync::Arc;

use crate::{Attribute, DType, Dictionary, Dims, Literal, Sharding};

#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum OpKind {
    Constant(Literal),
    Iota {
        dimension: usize,
    },
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare {
        direction: Comparison,
        total_order: bool,
    },
    /// The predicate may be a scalar.
    Select,
    /// Operands are minimum, operand and maximum; the bounds may be scalars.
    Clamp,
    Convert,
    BitcastConvert,
    ReducePrecision {
        exponent_bits: u32,
        mantissa_bits: u32,
    },

    BroadcastInDim {
        dimensions: Dims,
    },
    Reshape,
    Transpose {
        permutation: Dims,
    },
    Reverse {
        dimensions: Dims,
    },
    Slice(Box<Slice>),
    DynamicSlice,
    DynamicUpdateSlice,
    Concatenate {
        dimension: usize,
    },
    Pad(Box<Padding>),
    Gather(Box<Gather>),
    Scatter(Box<Scatter>),

    DotGeneral(Box<Dot>),
    Convolution(Box<Convolution>),
    Reduce {
        dimensions: Dims,
    },
    ReduceWindow(Vec<WindowDimension>),
    SelectAndScatter(Vec<WindowDimension>),
    Sort {
        dimension: usize,
        is_stable: bool,
    },
    Map,

    Cholesky {
        lower: bool,
    },
    TriangularSolve(TriangularSolve),
    Fft {
        kind: FftKind,
        length: Dims,
    },
    /// Operands are the two parameters of the distribution.
    Rng(RngDistribution),
    RngBitGenerator(RngAlgorithm),

    /// Regions are the condition and the body.
    While,
    /// An `s32` operand picks a region, the last if it is out of range. A `pred` operand makes it
    /// StableHLO's `if`: true picks the first of two. The regions take no parameters.
    Case,
    OptimizationBarrier,
    AfterAll,
    /// To the host. Operands are the data, then a token.
    Send {
        channel: i64,
    },
    /// From the host. Results are the data, then a token.
    Recv {
        channel: i64,
    },

    AllReduce(Groups),
    AllGather {
        dimension: usize,
        groups: Groups,
    },
    ReduceScatter {
        dimension: usize,
        groups: Groups,
    },
    AllToAll {
        split_dimension: usize,
        concat_dimension: usize,
        groups: Groups,
    },
    /// Pairs of source and target, numbered as in [`Groups`].
    CollectivePermute(Arc<[(u32, u32)]>),
    CollectiveBroadcast(Groups),
    PartitionId,
    ReplicaId,

    /// Regions are the called computations.
    CustomCall(Box<CustomCall>),
    /// Its one region is the decomposition, whose parameters are the operands.
    Composite(Box<Composite>),

    /// The identity on values; asks for a sharding of its result.
    ShardingConstraint(Arc<Sharding>),
    /// No results. Operands of ops with the same id are to be sharded alike.
    ShardingGroup {
        id: i64,
    },
    /// The body of a `shard_map`: its one region is per-device code over the manual axes.
    ManualComputation(Box<ManualComputation>),
}

impl OpKind {
    /// StableHLO's name, or the target of a custom call or composite.
    pub fn name(&self) -> &str {
        match self {
            Self::Unary(op) => op.into(),
            Self::Binary(op) => op.into(),
            Self::CustomCall(call) => &call.target,
            Self::Composite(composite) => &composite.name,
            other => <&'static str>::from(other),
        }
    }

    /// Whether each element of the result depends on the same position of the operands alone.
    #[inline]
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_)
                | Self::Binary(_)
                | Self::Compare { .. }
                | Self::Select
                | Self::Clamp
                | Self::Convert
                | Self::ReducePrecision { .. }
        )
    }

    /// Whether the op itself, its regions aside, must run even when its results are unused.
    #[inline]
    pub fn has_side_effect(&self) -> bool {
        match self {
            Self::Send { .. } | Self::Recv { .. } => true,
            Self::CustomCall(call) => call.has_side_effect,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum UnaryOp {
    Abs,
    Cbrt,
    Ceil,
    Cosine,
    CountLeadingZeros,
    Exponential,
    ExponentialMinusOne,
    Floor,
    Imag,
    IsFinite,
    Log,
    LogPlusOne,
    Logistic,
    Negate,
    Not,
    Popcnt,
    Real,
    RoundNearestAfz,
    RoundNearestEven,
    Rsqrt,
    Sign,
    Sine,
    Sqrt,
    Tan,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum BinaryOp {
    Add,
    And,
    Atan2,
    Complex,
    Divide,
    Maximum,
    Minimum,
    Multiply,
    Or,
    Power,
    Remainder,
    ShiftLeft,
    ShiftRightArithmetic,
    ShiftRightLogical,
    Subtract,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Comparison {
    Eq,
    Ne,
    Ge,
    Gt,
    Le,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub start: Dims,
    pub limit: Dims,
    pub strides: Dims,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Padding {
    pub low: Vec<i64>,
    pub high: Vec<i64>,
    pub interior: Dims,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gather {
    pub offset_dims: Dims,
    pub collapsed_slice_dims: Dims,
    pub operand_batching_dims: Dims,
    pub start_indices_batching_dims: Dims,
    pub start_index_map: Dims,
    pub index_vector_dim: usize,
    pub slice_sizes: Dims,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub update_window_dims: Dims,
    pub inserted_window_dims: Dims,
    pub input_batching_dims: Dims,
    pub scatter_indices_batching_dims: Dims,
    pub scatter_dims_to_operand_dims: Dims,
    pub index_vector_dim: usize,
    pub unique_indices: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Dot {
    pub lhs_batching: Dims,
    pub rhs_batching: Dims,
    pub lhs_contracting: Dims,
    pub rhs_contracting: Dims,
    /// The higher of the two operands' precisions.
    pub precision: Precision,
    pub algorithm: Option<DotAlgorithm>,
}

impl Dot {
    /// The left operand's dimensions that are neither batched nor contracted, in order.
    pub fn lhs_free(&self, rank: usize) -> Dims {
        other_dimensions(rank, &self.lhs_batching, &self.lhs_contracting)
    }

    pub fn rhs_free(&self, rank: usize) -> Dims {
        other_dimensions(rank, &self.rhs_batching, &self.rhs_contracting)
    }
}

/// The dimensions below `rank` that are in neither list, in order.
pub fn other_dimensions(rank: usize, first: &[usize], second: &[usize]) -> Dims {
    (0..rank).filter(|dim| !first.contains(dim) && !second.contains(dim)).collect()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Precision {
    #[default]
    Default,
    High,
    Highest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DotAlgorithm {
    /// `None` is TensorFloat-32, which no array can hold.
    pub lhs_type: Option<DType>,
    pub rhs_type: Option<DType>,
    pub accumulation_type: DType,
    pub primitive_operation_count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// One for each spatial dimension; sizes are the kernel's.
    pub window: Vec<WindowDimension>,
    pub input_batch: usize,
    pub input_feature: usize,
    pub input_spatial: Dims,
    pub kernel_input_feature: usize,
    pub kernel_output_feature: usize,
    pub kernel_spatial: Dims,
    pub output_batch: usize,
    pub output_feature: usize,
    pub output_spatial: Dims,
    pub feature_group_count: usize,
    pub batch_group_count: usize,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowDimension {
    pub size: usize,
    pub stride: usize,
    pub padding_low: i64,
    pub padding_high: i64,
    pub base_dilation: usize,
    pub window_dilation: usize,
    pub reversed: bool,
}

impl WindowDimension {
    /// A dense, unpadded window that moves one element at a time.
    pub fn of_size(size: usize) -> Self {
        let (padding_low, padding_high, reversed) = (0, 0, false);
        Self {
            size,
            stride: 1,
            padding_low,
            padding_high,
            base_dilation: 1,
            window_dilation: 1,
            reversed,
        }
    }

    /// How many positions the window takes along an input of `extent` elements.
    pub fn positions(&self, extent: usize) -> usize {
        let dilated = |size: usize, dilation: usize| match size {
            0 => 0,
            _ => (size as i128 - 1) * dilation as i128 + 1,
        };
        let padded = dilated(extent, self.base_dilation)
            + i128::from(self.padding_low)
            + i128::from(self.padding_high);
        let window = dilated(self.size, self.window_dilation);
        if padded <= 0 || window > padded {
            0
        } else {
            (padded - window) as usize / self.stride + 1
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TriangularSolve {
    pub left_side: bool,
    pub lower: bool,
    pub unit_diagonal: bool,
    pub transpose_a: Transposition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Transposition {
    NoTranspose,
    Transpose,
    Adjoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum FftKind {
    Fft,
    Ifft,
    Rfft,
    Irfft,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "UPPERCASE")]
pub enum RngDistribution {
    Uniform,
    Normal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum RngAlgorithm {
    Default,
    ThreeFry,
    Philox,
}

/// The groups of a collective. Readers resolve StableHLO's grouping modes, so a member is always
/// `replica * partition_count + partition`: with JAX's single replica, the partition's number.
pub type Groups = Arc<[Vec<u32>]>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CustomCall {
    pub target: String,
    /// A string or a dictionary.
    pub backend_config: Option<Attribute>,
    pub has_side_effect: bool,
    /// Pairs of a result and the operand whose buffer it takes.
    pub aliases: Vec<(usize, usize)>,
    /// Each result's dimensions from minor to major, if the call fixes them.
    pub result_layouts: Vec<Dims>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Composite {
    pub name: String,
    pub attributes: Dictionary,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ManualComputation {
    pub in_shardings: Vec<Arc<Sharding>>,
    pub out_shardings: Vec<Arc<Sharding>>,
    /// Indices of axes of the shardings' mesh. In each dimension they precede the free axes.
    pub manual_axes: Dims,
}
