//! The text of builtin types and attributes.

use std::rc::Rc;

use tpusim_ir::{DType, Literal, TensorType};

use super::{Entries, Parser};
use crate::error::Result;
use crate::mlir::{Attr, Type, complex_type, element_type, tensor_type};

impl Parser<'_> {
    pub(super) fn ty(&mut self) -> Result<Type> {
        self.input.eat("!");
        Ok(match self.input.word()? {
            "tensor" => {
                self.input.expect("<")?;
                let mut extents = Vec::new();
                while let Some(extent) =
                    self.input.digits().or_else(|| self.input.eat("?").then_some(-1))
                {
                    self.input.expect("x")?;
                    extents.push(extent);
                }
                let ty = tensor_type(&extents, &self.nested(Self::ty)?);
                if self.input.eat(",") {
                    self.attribute()?;
                }
                self.input.expect(">")?;
                ty
            }
            "complex" => complex_type(&self.list("<", ">", Self::ty)?.pop().unwrap_or_default()),
            "tuple" => Type::Tuple(self.list("<", ">", Self::ty)?.into()),
            "stablehlo.token" => Type::Tensor(Rc::new(TensorType::scalar(DType::Token))),
            name => self.input.skip_group().map(|()| element_type(name))?,
        })
    }

    /// `name = value` pairs. A name alone is a flag.
    pub(super) fn entries(&mut self, open: &str, close: &str) -> Result<Entries> {
        self.list(open, close, |parser| {
            let name = parser.name()?;
            Ok((name, if parser.input.eat("=") { parser.attribute()? } else { Attr::Bool(true) }))
        })
    }

    /// A bare or quoted name.
    pub(super) fn name(&mut self) -> Result<Rc<str>> {
        if self.input.peek("\"") {
            return Ok(String::from_utf8_lossy(&self.input.string()?).into());
        }
        Ok(self.input.word()?.into())
    }

    /// An attribute, and the type that may follow a number.
    pub(super) fn attribute(&mut self) -> Result<Attr> {
        let attr = self.untyped_attribute()?;
        if matches!(attr, Attr::Integer(_) | Attr::Float(_)) && self.input.eat(":") {
            self.ty()?;
        }
        Ok(attr)
    }

    pub(super) fn untyped_attribute(&mut self) -> Result<Attr> {
        let input = &mut self.input;
        Ok(if input.peek("\"") {
            Attr::String(input.string()?.into())
        } else if input.eat("@") {
            Attr::string(&self.name()?)
        } else if input.peek("[") {
            Attr::List(self.list("[", "]", Self::attribute)?.into())
        } else if input.peek("{") {
            Attr::Dictionary(self.entries("{", "}")?.into())
        } else if input.peek("<") {
            Attr::Dictionary(self.entries("<", ">")?.into())
        } else if input.eat("#") {
            self.nested(Self::dialect_attribute)?
        } else if input.eat("dense<") {
            self.dense()?
        } else if input.eat("dense_resource") {
            input.skip_group()?;
            self.typed_tensor(|_| Ok(Literal::Elided))?
        } else if input.eat("array<") {
            self.ty()?;
            match self.input.eat(">") {
                true => Attr::List(Rc::new([])),
                false => Attr::List(self.list(":", ">", Self::attribute)?.into()),
            }
        } else if input.peek("(") {
            self.function_type()?;
            Attr::Other("a function's type".into())
        } else if input.peek("tensor<") || input.peek("!") {
            Attr::Type(self.ty()?)
        } else {
            scalar(input.scalar()?)
        })
    }
}

fn scalar(text: &str) -> Attr {
    if let Ok(flag) = text.parse() {
        Attr::Bool(flag)
    } else if let Ok(integer) = text.parse() {
        Attr::Integer(integer)
    } else if let Ok(float) = text.parse() {
        Attr::Float(float)
    } else {
        match element_type(text) {
            ty @ (Type::Element(_) | Type::TensorFloat32) => Attr::Type(ty),
            _ => Attr::string(text),
        }
    }
}
