//! The text of constant tensors.

use std::rc::Rc;

use tpusim_ir::{DType, Literal, TensorType};

use super::Parser;
use crate::error::{Result, malformed};
use crate::mlir::{Attr, Type, dense_tensor};

impl Parser<'_> {
    /// What follows `dense<`: nested lists of elements, one element for all, or raw bytes in hex.
    pub(super) fn dense(&mut self) -> Result<Attr> {
        if self.input.peek("\"") {
            let digits = self.input.string()?;
            self.input.expect(">")?;
            self.input.expect(":")?;
            let raw = digits.strip_prefix(b"0x").and_then(|digits| hex::decode(digits).ok());
            let Some(raw) = raw else { return self.input.fail("a constant in hexadecimal before") };
            return dense_tensor(&self.ty()?, &raw);
        }
        let mut scalars = Vec::new();
        while !self.input.eat(">") {
            if !["[", "]", "(", ")", ","].iter().any(|mark| self.input.eat(mark)) {
                scalars.push(self.input.scalar()?);
            }
        }
        self.typed_tensor(|ty| literal(ty, &scalars))
    }

    /// Reads `: type`. `contents` may change the element type to the one that it stores.
    pub(super) fn typed_tensor(
        &mut self,
        contents: impl FnOnce(&mut TensorType) -> Result<Literal>,
    ) -> Result<Attr> {
        self.input.expect(":")?;
        match self.ty()? {
            Type::Tensor(mut ty) => {
                let literal = contents(Rc::make_mut(&mut ty))?;
                Ok(Attr::Tensor(ty, literal))
            }
            Type::Other(what) => Ok(Attr::Other(what)),
            _ => self.input.fail("a tensor's type before"),
        }
    }
}

fn literal(ty: &mut TensorType, scalars: &[&str]) -> Result<Literal> {
    // Rounding to a float below 16 bits is the evaluator's job: such a constant is kept as f32.
    let is_narrow = ty.dtype.is_float() && ty.dtype.bits() < 16;
    if is_narrow && !scalars.iter().any(|scalar| scalar.starts_with("0x")) {
        ty.dtype = DType::F32;
    }
    let part = ty.dtype.real();
    let mut bytes = Vec::with_capacity(scalars.len() * part.host_bytes());
    for scalar in scalars {
        let Some(bits) = bits(part, scalar) else {
            return malformed(format!("{scalar} is not a constant of type {part}"));
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..part.host_bytes()]);
    }
    let is_splat = bytes.len() == ty.dtype.host_bytes();
    Ok(if is_splat { Literal::Splat(bytes.into()) } else { Literal::Dense(bytes.into()) })
}

fn bits(dtype: DType, scalar: &str) -> Option<u128> {
    let bits = if let Some(digits) = scalar.strip_prefix("0x") {
        u128::from_str_radix(digits, 16).ok()?
    } else if let Ok(flag) = scalar.parse::<bool>() {
        flag.into()
    } else if dtype.is_float() {
        let literal = Literal::splat(dtype, scalar.parse().ok()?)?;
        literal.bytes().iter().rev().fold(0, |bits, &byte| bits << 8 | u128::from(byte))
    } else {
        scalar.parse::<i128>().ok()? as u128
    };
    Some(bits & ((1 << dtype.bits()) - 1))
}
