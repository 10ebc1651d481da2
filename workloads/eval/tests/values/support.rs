//! Generates docs/support.md by running every op on every element type that it is defined for.
//! `UPDATE_DOCS=1 cargo test --release -p tpusim-eval support` rewrites the page.

use std::fmt::Write;

use tpusim_eval::{Options, Shard};
use tpusim_ir::DType::{self, *};
use tpusim_ir::*;

use crate::{IEEE, launch, prepare};

const COLUMNS: [(&str, &[DType]); 7] = [
    ("pred", &[Pred]),
    ("Integers of 2 to 32 bits", &[S2, S4, S8, S16, S32, U2, U4, U8, U16, U32]),
    ("s64, u64", &[S64, U64]),
    (
        "fp4, fp8, bf16, f16, f32",
        &[
            F4E2M1Fn,
            F8E3M4,
            F8E4M3,
            F8E4M3Fn,
            F8E4M3Fnuz,
            F8E4M3B11Fnuz,
            F8E5M2,
            F8E5M2Fnuz,
            F8E8M0Fnu,
            Bf16,
            F16,
            F32,
        ],
    ),
    ("f64", &[F64]),
    ("c64", &[C64]),
    ("c128", &[C128]),
];

/// Ops, and the columns that StableHLO defines them for.
const ROWS: &[(&str, &str)] = &[
    ("add multiply maximum minimum clamp compare select convert constant", "0123456"),
    ("subtract divide power negate abs sign iota", "123456"),
    ("remainder rng", "1234"),
    ("and or xor not", "012"),
    ("shift_left shift_right_arithmetic shift_right_logical popcnt count_leading_zeros", "12"),
    ("ceil floor round_nearest_afz round_nearest_even is_finite reduce_precision", "34"),
    (
        "sqrt rsqrt cbrt exponential exponential_minus_one log log_plus_one logistic real imag",
        "3456",
    ),
    ("sine cosine tan tanh atan2", "3456"),
    ("bitcast_convert rng_bit_generator", "1234"),
    ("broadcast_in_dim reshape transpose reverse slice concatenate pad", "0123456"),
    ("dynamic_slice dynamic_update_slice gather scatter", "0123456"),
    ("reduce reduce_window select_and_scatter sort map", "0123456"),
    ("dot_general convolution", "0123456"),
    ("cholesky triangular_solve", "3456"),
    ("fft", "56"),
    ("while case optimization_barrier", "0123456"),
    (
        "all_gather all_reduce all_to_all reduce_scatter collective_broadcast collective_permute",
        "0123456",
    ),
    ("AllocateBuffer LayoutConstraint annotate_device_placement", "0123456"),
    ("Eigh LuDecomposition ProductOfElementaryHouseholderReflectors Qr", "3456"),
];

/// Applies the op to a 2x2 array on each of two devices.
fn program(name: &str, dtype: DType) -> Module {
    let mut builder = Builder::new(name);
    builder.module.partition_count = 2;
    let x = builder.parameter(TensorType::new(dtype, &[2, 2]));
    let result = match (name.parse(), name.parse()) {
        (Ok(op), _) => builder.unary(op, x),
        (_, Ok(op)) => builder.binary(op, x, x),
        _ => other_op(&mut builder, name, x),
    };
    builder.finish(&[result])
}

fn other_op(b: &mut Builder, name: &str, x: Value) -> Value {
    let (ty, dtype) = (b.module[x].clone(), b.module[x].dtype);
    let (scalar, one, dim) =
        (ty.with_dims(&[]), ty.with_dims(&[2]), |dim: usize| Dims::from_slice(&[dim]));
    let (element, index) = (b.splat(scalar.clone(), 1.0), b.splat(TensorType::scalar(S32), 1.0));
    let add = b.combiner(BinaryOp::Add, dtype);
    let less = b.region(&[scalar.clone(), scalar], |b, pair| {
        vec![b.compare(Comparison::Lt, pair[0], pair[1])]
    });
    let (groups, window): (Groups, _) =
        ([vec![0, 1]].into(), vec![WindowDimension::of_size(1), WindowDimension::of_size(2)]);
    let call = OpKind::CustomCall(Box::new(CustomCall {
        target: name.to_owned(),
        ..CustomCall::default()
    }));
    let unsigned =
        [U2, U4, U8, U16, U32, U64].into_iter().find(|other| other.bits() == dtype.bits());
    let same = || vec![ty.clone()];
    let shaped = |dims: &[usize]| vec![ty.with_dims(dims)];
    let (kind, operands, results, regions) = match name {
        "constant" => return element,
        "compare" => return b.compare(Comparison::Lt, x, x),
        "convert" => return b.convert(x, Bf16),
        "clamp" => (OpKind::Clamp, vec![element, x, x], same(), vec![]),
        "select" => (OpKind::Select, vec![b.compare(Comparison::Eq, x, x), x, x], same(), vec![]),
        "iota" => (OpKind::Iota { dimension: 1 }, vec![], same(), vec![]),
        "rng" => (OpKind::Rng(RngDistribution::Uniform), vec![element, element], same(), vec![]),
        "reduce_precision" => (
            OpKind::ReducePrecision { exponent_bits: 2, mantissa_bits: 1 },
            vec![x],
            same(),
            vec![],
        ),
        "bitcast_convert" => {
            (OpKind::BitcastConvert, vec![x], vec![ty.with_dtype(unsigned.unwrap())], vec![])
        }
        "rng_bit_generator" => {
            let state = TensorType::new(U64, &[2]);
            (
                OpKind::RngBitGenerator(RngAlgorithm::Default),
                vec![b.splat(state.clone(), 1.0)],
                vec![state, ty.clone()],
                vec![],
            )
        }
        "broadcast_in_dim" => return b.broadcast(x, &[2, 3, 2], &[0, 2]),
        "reshape" => return b.reshape(x, &[4]),
        "transpose" => return b.transpose(x, &[1, 0]),
        "reverse" => (OpKind::Reverse { dimensions: dim(0) }, vec![x], same(), vec![]),
        "slice" => {
            let slice = Slice {
                start: [0, 1][..].into(),
                limit: ty.dims.clone(),
                strides: [1, 1][..].into(),
            };
            (OpKind::Slice(Box::new(slice)), vec![x], shaped(&[2, 1]), vec![])
        }
        "concatenate" => {
            (OpKind::Concatenate { dimension: 0 }, vec![x, x], shaped(&[4, 2]), vec![])
        }
        "pad" => {
            let padding =
                Padding { low: vec![1, 0], high: vec![0, 0], interior: [0, 1][..].into() };
            (OpKind::Pad(Box::new(padding)), vec![x, element], shaped(&[3, 3]), vec![])
        }
        "dynamic_slice" => (OpKind::DynamicSlice, vec![x, index, index], shaped(&[1, 2]), vec![]),
        "dynamic_update_slice" => (
            OpKind::DynamicUpdateSlice,
            vec![x, b.reshape(element, &[1, 1]), index, index],
            same(),
            vec![],
        ),
        "gather" => {
            let numbers = Gather {
                offset_dims: dim(0),
                collapsed_slice_dims: dim(0),
                start_index_map: dim(0),
                slice_sizes: [1, 2][..].into(),
                ..Gather::default()
            };
            (OpKind::Gather(Box::new(numbers)), vec![x, index], shaped(&[2]), vec![])
        }
        "scatter" => {
            let numbers = Scatter {
                inserted_window_dims: [0, 1][..].into(),
                scatter_dims_to_operand_dims: dim(0),
                ..Scatter::default()
            };
            (OpKind::Scatter(Box::new(numbers)), vec![x, index, element], same(), vec![add])
        }
        "reduce" => {
            (OpKind::Reduce { dimensions: dim(0) }, vec![x, element], shaped(&[2]), vec![add])
        }
        "reduce_window" => {
            (OpKind::ReduceWindow(window), vec![x, element], shaped(&[2, 1]), vec![add])
        }
        "select_and_scatter" => (
            OpKind::SelectAndScatter(window),
            vec![x, b.broadcast(element, &[2, 1], &[]), element],
            same(),
            vec![less, add],
        ),
        "sort" => (OpKind::Sort { dimension: 0, is_stable: true }, vec![x], same(), vec![less]),
        "map" => (OpKind::Map, vec![x, x], same(), vec![add]),
        "dot_general" => {
            return b.dot(
                x,
                x,
                Dot { lhs_contracting: dim(1), rhs_contracting: dim(0), ..Dot::default() },
                dtype,
            );
        }
        "convolution" => {
            let numbers = Convolution {
                window: Vec::new(),
                input_batch: 0,
                input_feature: 1,
                input_spatial: Dims::new(),
                kernel_input_feature: 0,
                kernel_output_feature: 1,
                kernel_spatial: Dims::new(),
                output_batch: 0,
                output_feature: 1,
                output_spatial: Dims::new(),
                feature_group_count: 1,
                batch_group_count: 1,
                precision: Precision::High,
            };
            (OpKind::Convolution(Box::new(numbers)), vec![x, x], same(), vec![])
        }
        "cholesky" => (OpKind::Cholesky { lower: true }, vec![x], same(), vec![]),
        "triangular_solve" => {
            let options = TriangularSolve {
                left_side: true,
                lower: true,
                unit_diagonal: false,
                transpose_a: Transposition::Adjoint,
            };
            (OpKind::TriangularSolve(options), vec![x, x], same(), vec![])
        }
        "fft" => (OpKind::Fft { kind: FftKind::Ifft, length: dim(2) }, vec![x], same(), vec![]),
        "while" => {
            let never = b.region(&same(), |b, _| vec![b.compare(Comparison::Ne, index, index)]);
            (OpKind::While, vec![x], same(), vec![never, b.region(&same(), |_, _| vec![x])])
        }
        "case" => (OpKind::Case, vec![index], same(), vec![b.region(&[], |_, _| vec![x])]),
        "optimization_barrier" => (OpKind::OptimizationBarrier, vec![x], same(), vec![]),
        "all_gather" => {
            (OpKind::AllGather { dimension: 0, groups }, vec![x], shaped(&[4, 2]), vec![])
        }
        "all_reduce" => (OpKind::AllReduce(groups), vec![x], same(), vec![add]),
        "all_to_all" => (
            OpKind::AllToAll { split_dimension: 0, concat_dimension: 1, groups },
            vec![x],
            shaped(&[1, 4]),
            vec![],
        ),
        "reduce_scatter" => {
            (OpKind::ReduceScatter { dimension: 0, groups }, vec![x], shaped(&[1, 2]), vec![add])
        }
        "collective_broadcast" => (OpKind::CollectiveBroadcast(groups), vec![x], same(), vec![]),
        "collective_permute" => {
            (OpKind::CollectivePermute([(0, 1)].into()), vec![x], same(), vec![])
        }
        "AllocateBuffer" => (call, vec![], same(), vec![]),
        "Eigh" => (call, vec![x], vec![ty.clone(), one.with_dtype(dtype.real())], vec![]),
        "LuDecomposition" => {
            (call, vec![x], vec![ty.clone(), one.with_dtype(S32), one.with_dtype(S32)], vec![])
        }
        "ProductOfElementaryHouseholderReflectors" => {
            (call, vec![x, b.splat(one, 1.0)], same(), vec![])
        }
        "Qr" => (call, vec![x], vec![ty.clone(), one], vec![]),
        _ => (call, vec![x], same(), vec![]),
    };
    let op = b.op(kind, &operands, results, &regions);
    *b.module[op].results.last().unwrap()
}

fn cell(name: &str, dtype: DType) -> &'static str {
    let runs = |options: Options| {
        let ty = TensorType::new(dtype, &[2, 2]);
        let shards =
            [0, 1].map(|byte| Shard::from_bytes(&ty, &vec![byte; ty.host_bytes()]).unwrap());
        prepare(program(name, dtype), options)
            .and_then(|executable| launch(&executable, vec![shards.into()]))
    };
    runs(IEEE).unwrap_or_else(|error| panic!("{name} on {dtype}: {error}"));
    if runs(Options::default()).is_ok() { "yes" } else { "ieee" }
}

#[test]
fn the_support_table_is_current() {
    let mut table = format!(
        "| Ops | {} |\n|---{}|\n",
        COLUMNS.map(|column| column.0).join(" | "),
        "|---".repeat(COLUMNS.len())
    );
    for (names, defined) in ROWS {
        let cells = |name: &str| {
            std::array::from_fn::<_, 7, _>(|column| {
                let types =
                    COLUMNS[column].1.iter().filter(|_| defined.contains(&column.to_string()));
                types.map(|&dtype| cell(name, dtype)).min().unwrap_or("")
            })
        };
        let rows: Vec<_> =
            names.split(' ').map(|name| (format!("`{name}`"), cells(name))).collect();
        for alike in rows.chunk_by(|a, b| a.1 == b.1) {
            let names: Vec<_> = alike.iter().map(|row| row.0.as_str()).collect();
            writeln!(table, "| {} | {} |", names.join(", "), alike[0].1.join(" | ")).unwrap();
        }
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/support.md");
    let page = std::fs::read_to_string(path).unwrap();
    let start = page.find("| Ops |").unwrap();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, [&page[..start], &table, &page[end..]].concat()).unwrap();
    }
    assert_eq!(page[start..end], table, "run this test with UPDATE_DOCS=1");
}
