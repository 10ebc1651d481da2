//! The binary encodings of the `builtin`, `vhlo` and `sdy` dialects' attributes.

use half::{bf16, f16};
use tpusim_ir::DType;

use super::cursor::Cursor;
use super::table::{Dialect, Table};
use crate::error::Result;
use crate::mlir::{Attr, Type, dense_tensor, tensor_type};

/// One field of an attribute that is a plain record.
#[derive(Clone, Copy)]
enum Field {
    Attribute,
    Attributes,
    OptionalAttribute,
    Bool,
    Signed,
    SignedList,
    OptionalUnsigned,
    Text,
}

impl<'a> Table<'a> {
    pub(super) fn decode_attr(&mut self, dialect: Dialect, input: &mut Cursor<'a>) -> Result<Attr> {
        use Dialect::{Builtin, Shardy, Vhlo};
        use Field::*;

        match (dialect, input.varint()?) {
            (Builtin, 0) | (Vhlo, 1) | (Shardy, 0 | 7 | 16) => self.field(Attributes, input),
            (Builtin, 1) | (Vhlo, 6) => {
                let entry =
                    |input: &mut _| Ok((self.attr(input)?.text()?.into(), self.attr(input)?));
                Ok(Attr::Dictionary(input.list(entry)?.into()))
            }
            (Builtin, 2 | 3) | (Vhlo, 14) => self.field(Text, input),
            (Builtin, 4 | 5) => self.attr(input),
            (Builtin, 6) | (Vhlo, 17) => Ok(Attr::Type(self.ty(input)?)),
            (Builtin, 7) => Ok(Attr::Bool(true)),
            (Builtin, 8 | 9) | (Vhlo, 8 | 9) => number(&self.ty(input)?, input),
            (Builtin, 17) => {
                let (element, length) = (self.ty(input)?, input.varint()? as i64);
                dense_tensor(&tensor_type(&[length], &element), input.blob()?.rest())
            }
            (Builtin, 18) | (Vhlo, 15) => dense_tensor(&self.ty(input)?, input.blob()?.rest()),

            (Vhlo, 2) => Ok(Attr::Bool(input.varint()? != 0)),
            (Vhlo, 3) => case(input, &["EQ", "NE", "GE", "GT", "LE", "LT"]),
            (Vhlo, 4) => case(input, &["NOTYPE", "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"]),
            (Vhlo, 7) => case(input, &["FFT", "IFFT", "RFFT", "IRFFT"]),
            (Vhlo, 11) => case(input, &["DEFAULT", "HIGH", "HIGHEST"]),
            (Vhlo, 12) => case(input, &["DEFAULT", "THREE_FRY", "PHILOX"]),
            (Vhlo, 13) => case(input, &["INVALID", "UNIFORM", "NORMAL"]),
            (Vhlo, 16) => case(input, &["INVALID", "NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]),
            // An alias: result's tuple indices, operand, operand's tuple indices.
            (Vhlo, 10) => self.record(&[SignedList, Signed, SignedList], input),

            // A sub-axis: pre-size, size.
            (Shardy, 3) | (Vhlo, 21) => self.record(&[Signed, Signed], input),
            // A reference to an axis: name, sub-axis.
            (Shardy, 4) => self.record(&[Text, OptionalAttribute], input),
            (Vhlo, 22) => self.record(&[Attribute, OptionalAttribute], input),
            // Replica groups: mesh, axes.
            (Vhlo, 23) => self.record(&[Attribute, Attribute], input),
            // An axis: name, size.
            (Shardy, 1) => self.record(&[Text, Signed], input),
            (Vhlo, 24) => self.record(&[Attribute, Signed], input),
            // A mesh: axes, device ids.
            (Shardy, 2) => self.record(&[Attributes, SignedList], input),
            (Vhlo, 25) => self.record(&[Attribute, OptionalAttribute], input),
            // A dimension's sharding: axes, is closed, priority.
            (Shardy, 5) => self.record(&[Attributes, Bool, OptionalUnsigned], input),
            // A sharding: mesh, dimensions, replicated axes, then unreduced axes.
            (Shardy, 6) => self.record(&[Attribute, Attributes, Attributes], input),
            (Shardy, 15) => self.record(&[Attribute, Attributes, Attributes, Attributes], input),
            (Shardy, 17) => Ok(Attr::Other("a sharding unreduced by minimum or maximum".into())),

            _ => Ok(Attr::Other("an attribute of an unknown kind".into())),
        }
    }

    fn record(&mut self, fields: &[Field], input: &mut Cursor<'a>) -> Result<Attr> {
        let fields = fields.iter().map(|&field| self.field(field, input));
        Ok(Attr::List(fields.collect::<Result<_>>()?))
    }

    fn field(&mut self, field: Field, input: &mut Cursor<'a>) -> Result<Attr> {
        Ok(match field {
            Field::Attribute => self.attr(input)?,
            Field::Attributes => Attr::List(input.list(|input| self.attr(input))?.into()),
            Field::OptionalAttribute => self.optional_attr(input)?,
            Field::Bool => Attr::Bool(input.byte()? != 0),
            Field::Signed => Attr::Integer(input.signed()?),
            Field::SignedList => Attr::List(input.list(|it| self.field(Field::Signed, it))?.into()),
            Field::OptionalUnsigned => match input.flagged()? {
                (value, true) => Attr::Integer(value as i64),
                (_, false) => Attr::Absent,
            },
            Field::Text => Attr::String(self.string(input)?.into()),
        })
    }
}

fn case(input: &mut Cursor<'_>, names: &[&'static str]) -> Result<Attr> {
    input.one_of(names).map(|name| Attr::Case(name))
}

fn number(ty: &Type, input: &mut Cursor<'_>) -> Result<Attr> {
    let dtype = match ty {
        Type::Element(dtype) => *dtype,
        Type::Index => DType::S64,
        _ => return Ok(Attr::Other("a number of an unknown type".into())),
    };
    let bits = input.bits(dtype.bits())?;
    let spare_bits = if dtype.is_signed() { 64 - dtype.bits() } else { 0 };
    Ok(match dtype {
        DType::Pred => Attr::Bool(bits != 0),
        DType::Bf16 => Attr::Float(bf16::from_bits(bits as u16).into()),
        DType::F16 => Attr::Float(f16::from_bits(bits as u16).into()),
        DType::F32 => Attr::Float(f32::from_bits(bits as u32).into()),
        DType::F64 => Attr::Float(f64::from_bits(bits)),
        _ if dtype.is_integer() => Attr::Integer((bits as i64) << spare_bits >> spare_bits),
        _ => dense_tensor(&tensor_type(&[], ty), &[bits as u8])?,
    })
}
