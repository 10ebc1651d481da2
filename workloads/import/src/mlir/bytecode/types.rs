//! The binary encodings of the `builtin` and `vhlo` dialects' types.

use std::rc::Rc;

use tpusim_ir::{DType, TensorType};

use super::cursor::Cursor;
use super::table::{Dialect, Table};
use crate::error::Result;
use crate::mlir::{Attr, MemoryType, Type, complex_type, element_type, tensor_type};

/// The name of the type with each code. Those in capitals have fields.
#[rustfmt::skip]
const BUILTIN: &[&str] = &[
    "INTEGER", "index", "a function", "bf16", "f16", "f32", "f64", "f80", "f128", "COMPLEX",
    "MEMORY", "MEMORY IN A SPACE", "none", "TENSOR", "a tensor with an encoding", "TUPLE", "memref", "memref",
    "an unranked tensor", "TENSOR", "a scalable vector", "tf32", "f8E5M2", "f8E4M3", "f8E4M3FN", "f8E5M2FNUZ",
    "f8E4M3FNUZ", "f8E4M3B11FNUZ", "f8E3M4", "f4E2M1FN", "f6E2M3FN", "f6E3M2FN", "f8E8M0FNU",
    "TOKEN",
];

#[rustfmt::skip]
const VHLO: &[&str] = &[
    "i1", "COMPLEX", "bf16", "f16", "f32", "f64", "f8E4M3FN", "f8E5M2", "a function", "index",
    "i4", "i8", "i16", "i32", "i64", "ui4", "ui8", "ui16", "ui32", "ui64", "TENSOR",
    "a tensor of bounded dynamic shape", "TOKEN", "TUPLE", "quantized numbers",
    "an unranked tensor", "a witness", "f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ",
    "quantized numbers", "i2", "ui2", "none", "tf32", "f8E4M3", "f8E3M4", "f4E2M1FN", "f6E2M3FN",
    "f6E3M2FN", "f8E8M0FNU", "TENSOR", "a future",
];

impl<'a> Table<'a> {
    pub(super) fn decode_type(&mut self, dialect: Dialect, input: &mut Cursor<'a>) -> Result<Type> {
        let names = match dialect {
            Dialect::Builtin => BUILTIN,
            Dialect::Vhlo => VHLO,
            Dialect::StableHlo => &["TOKEN"],
            Dialect::Shardy | Dialect::Other => &[],
        };
        Ok(match names.get(input.length()?).copied().unwrap_or("a type of an unknown dialect") {
            "INTEGER" => {
                const UNSIGNED: u64 = 2;
                let code = input.varint()?;
                element_type(&format!(
                    "{}{}",
                    if code & 3 == UNSIGNED { "ui" } else { "i" },
                    code >> 2
                ))
            }
            "COMPLEX" => complex_type(&self.ty(input)?),
            "TENSOR" => tensor_type(&input.list(Cursor::signed)?, &self.ty(input)?),
            name @ ("MEMORY" | "MEMORY IN A SPACE") => Type::Memory(Rc::new(MemoryType {
                space: if name == "MEMORY" { Attr::Absent } else { self.attr(input)? },
                extents: input.list(Cursor::signed)?,
                element: self.ty(input)?,
            })),
            "TOKEN" => Type::Tensor(Rc::new(TensorType::scalar(DType::Token))),
            "TUPLE" => Type::Tuple(input.list(|input| self.ty(input))?.into()),
            name => element_type(name),
        })
    }
}
