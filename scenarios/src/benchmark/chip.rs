//! A matmul or a copy on one device, as a one-op program that is compiled like any other.

use tpusim_compiler::{Target, compile};
use tpusim_core::{Bytes, Machine, Placement};
use tpusim_ir::{Builder, DType, Dot, Module, Precision, TensorType};
use tpusim_reports::Record;

use crate::program::time_program;
use crate::{Problems, Reader};

pub(crate) struct OneOp(Box<Module>);

/// XLA's names, and those that NumPy and JAX use.
pub(super) const DTYPES: &[(&str, DType)] = &[
    ("bf16", DType::Bf16),
    ("f16", DType::F16),
    ("f32", DType::F32),
    ("f64", DType::F64),
    ("fp8", DType::F8E4M3Fn),
    ("int4", DType::S4),
    ("int8", DType::S8),
    ("int16", DType::S16),
    ("int32", DType::S32),
    ("int64", DType::S64),
    ("s4", DType::S4),
    ("s8", DType::S8),
    ("s16", DType::S16),
    ("s32", DType::S32),
    ("s64", DType::S64),
    ("u8", DType::U8),
    ("u32", DType::U32),
    ("uint8", DType::U8),
    ("uint32", DType::U32),
    ("bool", DType::Pred),
    ("pred", DType::Pred),
    ("bfloat16", DType::Bf16),
    ("float16", DType::F16),
    ("float32", DType::F32),
    ("f8e4m3fn", DType::F8E4M3Fn),
    ("f8e5m2", DType::F8E5M2),
];

const PRECISIONS: &[(&str, Precision)] =
    &[("default", Precision::Default), ("high", Precision::High), ("highest", Precision::Highest)];

/// Keeps every array of a matmul addressable.
const MAX_EXTENT: usize = 1 << 26;

impl OneOp {
    pub(super) fn matmul(reader: &mut Reader) -> Option<Self> {
        let [m, k, n] = ["m", "k", "n"].map(|name| {
            let key = format!("benchmark.{name}");
            reader.require(&key, &format!("{name} = 4096"));
            reader.count(&key, MAX_EXTENT)
        });
        let dtype = reader.choice("benchmark.dtype", DTYPES).unwrap_or(DType::Bf16);
        let usual = if dtype.is_float() { dtype } else { DType::S32 };
        let result = reader.choice("benchmark.result_dtype", DTYPES).unwrap_or(usual);
        let precision = reader.choice("benchmark.precision", PRECISIONS).unwrap_or_default();
        let [m, k, n] = [m?, k?, n?];

        let mut builder = Builder::new("matmul");
        let [lhs, rhs] =
            [[m, k], [k, n]].map(|dims| builder.parameter(TensorType::new(dtype, &dims)));
        let (lhs_contracting, rhs_contracting) = ([1][..].into(), [0][..].into());
        let product = builder.dot(
            lhs,
            rhs,
            Dot { lhs_contracting, rhs_contracting, precision, ..Dot::default() },
            result,
        );
        Some(Self(builder.finish(&[product]).into()))
    }

    pub(super) fn copy(reader: &mut Reader) -> Option<Self> {
        reader.require("benchmark.bytes", "bytes = \"64 MiB\"");
        reader.choice("benchmark.dtype", DTYPES);
        let bytes: Bytes = reader.get("benchmark.bytes")?;
        let words = TensorType::new(DType::U32, &[bytes.0.div_ceil(4) as usize]);
        let words = reader.check(
            "benchmark.bytes",
            Some(words).filter(TensorType::is_addressable).ok_or("it is too large"),
        )?;
        // An argument that is returned has to be copied.
        let mut builder = Builder::new("copy");
        let array = builder.parameter(words);
        Some(Self(builder.finish(&[array]).into()))
    }

    pub(super) fn run(&self, machine: &mut Machine, record: &mut Record) -> Result<(), Problems> {
        let compiled = compile(&self.0, &Target::new(machine.hardware()));
        time_program(&self.0, &compiled, &Placement::first(1), machine, record)?;
        let seconds = record.metric("seconds").unwrap_or_default();
        if seconds > 0.0 {
            record.set_metric("flops_per_second", compiled.cost.flops / seconds);
            record.set_metric("hbm_bytes_per_second", compiled.cost.bytes_accessed / seconds);
        }
        Ok(())
    }
}
