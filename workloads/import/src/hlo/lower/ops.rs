//! The instructions that are one op each.

use itertools::Itertools;
use tpusim_ir::{
    Attribute, BinaryOp, CustomCall, DType, Dot, DotAlgorithm, Gather, OpKind, Scatter,
    TriangularSolve, UnaryOp, Value, xla,
};

use super::ports::aliases;
use super::{Lowering, call};
use crate::error::{Result, unsupported};
use crate::hlo::fields::{inside, items, unquote};
use crate::hlo::{Computation, Instruction, Shape};

impl<'a> Lowering<'a> {
    pub(super) fn op(
        &mut self,
        computation: &Computation,
        it: &'a Instruction,
        opcode: &str,
        operands: &[Value],
        shape: &Shape,
    ) -> Result<Vec<Value>> {
        if let Some(kind) = self.collective(it, opcode, operands.len())? {
            return self.exchange(it, kind, operands, shape);
        }
        let kind = match opcode {
            "custom-call" => return self.custom_call(computation, it, operands, shape),
            "copy" if operands.len() != 1 => return Ok(operands.to_vec()),
            _ => kind(it, opcode, shape)?,
        };
        let keys: &[&str] = match kind {
            OpKind::SelectAndScatter(_) => &["select", "scatter"],
            OpKind::Reduce { .. }
            | OpKind::ReduceWindow(_)
            | OpKind::Scatter(_)
            | OpKind::Sort { .. }
            | OpKind::Map => &["to_apply"],
            _ => &[],
        };
        let regions: Vec<_> =
            keys.iter().map(|key| self.region(self.callee(it, key)?)).try_collect()?;
        Ok(self.emit(kind, operands, shape, &regions))
    }

    fn custom_call(
        &mut self,
        computation: &Computation,
        it: &'a Instruction,
        operands: &[Value],
        shape: &Shape,
    ) -> Result<Vec<Value>> {
        let target = unquote(it.text("custom_call_target")?);
        match target.as_str() {
            "SPMDFullToShardShape" | "SPMDShardToFullShape" => {
                return unsupported(format!(
                    "GSPMD's manual sharding ({target}, line {})",
                    it.line
                ));
            }
            "AsyncCollectiveStart" => return Ok(self.chain_end(true, operands, shape)),
            "AsyncCollectiveDone" => return Ok(self.chain_end(false, operands, shape)),
            // Their shardings are read with those of every other instruction.
            _ if target == "Sharding" || target.starts_with("xla.sdy.") => {
                return Ok(operands.iter().copied().take(shape.leaf_count()).collect());
            }
            _ => {}
        }
        let shapes =
            it.operands.iter().map(|&at| &computation.instructions[at].shape).collect_vec();
        let call = CustomCall {
            target,
            backend_config: it
                .attributes
                .get("backend_config")
                .map(|text| Attribute::string(&unquote(text))),
            has_side_effect: it.flag("custom_call_has_side_effect"),
            aliases: it.read("output_to_operand_aliasing", "{}", |text| {
                aliases(text, shape, &shapes).collect()
            })?,
            result_layouts: Vec::new(),
        };
        let called = items(inside(it.attributes.get("called_computations").unwrap_or("")), b',');
        let regions: Vec<_> =
            called.map(|name| self.region(self.named(it, name)?)).try_collect()?;
        self.set_frontend_attributes(self.builder.module.ops.next_key(), it);
        Ok(self.emit(OpKind::CustomCall(Box::new(call)), operands, shape, &regions))
    }
}

fn kind(it: &Instruction, opcode: &str, shape: &Shape) -> Result<OpKind> {
    let name = match opcode {
        "round-nearest-afz" | "round-nearest-even" | "count-leading-zeros" | "is-finite" => {
            opcode.replace('-', "_")
        }
        _ if opcode.starts_with("shift-") || opcode.ends_with("-one") => opcode.replace('-', "_"),
        _ => opcode.to_owned(),
    };
    if let Ok(op) =
        name.parse::<UnaryOp>().map(OpKind::Unary).or(name.parse::<BinaryOp>().map(OpKind::Binary))
    {
        return Ok(op);
    }
    Ok(match (opcode, shape) {
        ("constant", Shape::Array(ty, _)) => OpKind::Constant(it.constant(ty)),
        ("constant", _) => call("AllocateBuffer"),
        ("iota", _) => OpKind::Iota { dimension: it.number("iota_dimension")? },
        ("compare", _) => OpKind::Compare {
            direction: it.number("direction")?,
            total_order: it.attributes.get("type") == Some("TOTALORDER"),
        },
        ("select", _) => OpKind::Select,
        ("clamp", _) => OpKind::Clamp,
        ("convert", _) => OpKind::Convert,
        ("bitcast-convert", _) => OpKind::BitcastConvert,
        ("reduce-precision", _) => OpKind::ReducePrecision {
            exponent_bits: it.number("exponent_bits")?,
            mantissa_bits: it.number("mantissa_bits")?,
        },
        ("broadcast", _) => OpKind::BroadcastInDim { dimensions: it.dims("dimensions")? },
        ("reshape", _) => OpKind::Reshape,
        ("transpose", _) => OpKind::Transpose { permutation: it.dims("dimensions")? },
        ("reverse", _) => OpKind::Reverse { dimensions: it.dims("dimensions")? },
        ("slice", _) => OpKind::Slice(Box::new(it.slice()?)),
        ("dynamic-slice", _) => OpKind::DynamicSlice,
        ("dynamic-update-slice", _) => OpKind::DynamicUpdateSlice,
        ("concatenate", _) => OpKind::Concatenate { dimension: it.number("dimensions")? },
        ("pad", _) => OpKind::Pad(Box::new(it.padding()?)),
        ("gather", _) => OpKind::Gather(Box::new(gather(it)?)),
        ("scatter", _) => OpKind::Scatter(Box::new(scatter(it)?)),
        ("dot", _) => OpKind::DotGeneral(Box::new(dot(it)?)),
        ("convolution", _) => OpKind::Convolution(Box::new(it.convolution()?)),
        ("reduce", _) => OpKind::Reduce { dimensions: it.dims("dimensions")? },
        ("reduce-window", _) => OpKind::ReduceWindow(it.window()?),
        ("select-and-scatter", _) => OpKind::SelectAndScatter(it.window()?),
        ("sort", _) => {
            OpKind::Sort { dimension: it.number("dimensions")?, is_stable: it.flag("is_stable") }
        }
        ("map", _) => OpKind::Map,
        ("cholesky", _) => OpKind::Cholesky { lower: it.flag("lower") },
        ("triangular-solve", _) => OpKind::TriangularSolve(TriangularSolve {
            left_side: it.flag("left_side"),
            lower: it.flag("lower"),
            unit_diagonal: it.flag("unit_diagonal"),
            transpose_a: it.read("transpose_a", "NO_TRANSPOSE", |text| text.parse().ok())?,
        }),
        ("fft", _) => OpKind::Fft { kind: it.number("fft_type")?, length: it.dims("fft_length")? },
        ("rng", _) => OpKind::Rng(it.read("distribution", "", generator_word)?),
        ("rng-bit-generator", _) => {
            OpKind::RngBitGenerator(it.read("algorithm", "", generator_word)?)
        }
        ("opt-barrier", _) => OpKind::OptimizationBarrier,
        ("after-all", _) => OpKind::AfterAll,
        ("partition-id", _) => OpKind::PartitionId,
        ("replica-id", _) => OpKind::ReplicaId,
        ("copy", _) => call(xla::COPY),
        ("bitcast", _) => call(xla::BITCAST),
        ("topk", _) => call("chlo.top_k"),
        ("ragged-dot", _) => call("chlo.ragged_dot"),
        _ if xla::is_special_function(&format!("chlo.{opcode}")) => call(&format!("chlo.{opcode}")),
        // The compiler lists what it cannot time, which serves better than refusing the file.
        _ => OpKind::CustomCall(Box::new(CustomCall {
            target: opcode.to_owned(),
            has_side_effect: true,
            ..CustomCall::default()
        })),
    })
}

/// `rng_three_fry` is `THREE_FRY`.
fn generator_word<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.strip_prefix("rng_")?.to_uppercase().parse().ok()
}

fn dot(it: &Instruction) -> Result<Dot> {
    // As in `dot_bf16_bf16_f32_x3`.
    let algorithm = it.attributes.get("algorithm").and_then(|name| {
        let passes = name.rsplit_once("_x").and_then(|(_, count)| count.parse().ok());
        let operand = if name.contains("f8") {
            Some(DType::F8E4M3Fn)
        } else {
            name.split('_').nth(1)?.parse().ok()
        };
        Some(DotAlgorithm {
            lhs_type: operand,
            rhs_type: operand,
            accumulation_type: DType::F32,
            primitive_operation_count: passes.unwrap_or(1),
        })
    });
    Ok(Dot {
        lhs_batching: it.dims("lhs_batch_dims")?,
        rhs_batching: it.dims("rhs_batch_dims")?,
        lhs_contracting: it.dims("lhs_contracting_dims")?,
        rhs_contracting: it.dims("rhs_contracting_dims")?,
        precision: it.precision()?,
        algorithm,
    })
}

fn gather(it: &Instruction) -> Result<Gather> {
    Ok(Gather {
        offset_dims: it.dims("offset_dims")?,
        collapsed_slice_dims: it.dims("collapsed_slice_dims")?,
        operand_batching_dims: it.dims("operand_batching_dims")?,
        start_indices_batching_dims: it.dims("start_indices_batching_dims")?,
        start_index_map: it.dims("start_index_map")?,
        index_vector_dim: it.number("index_vector_dim")?,
        slice_sizes: it.dims("slice_sizes")?,
    })
}

fn scatter(it: &Instruction) -> Result<Scatter> {
    Ok(Scatter {
        update_window_dims: it.dims("update_window_dims")?,
        inserted_window_dims: it.dims("inserted_window_dims")?,
        input_batching_dims: it.dims("input_batching_dims")?,
        scatter_indices_batching_dims: it.dims("scatter_indices_batching_dims")?,
        scatter_dims_to_operand_dims: it.dims("scatter_dims_to_operand_dims")?,
        index_vector_dim: it.number("index_vector_dim")?,
        unique_indices: it.flag("unique_indices"),
    })
}
