//! Open-ended attributes: what custom calls and composites carry, whose meaning is their own.

use std::sync::Arc;

use crate::{DType, Literal, TensorType};

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// Bytes, since a backend configuration need not be UTF-8.
    String(Arc<[u8]>),
    DType(DType),
    Tensor(TensorType, Literal),
    Array(Vec<Attribute>),
    Dictionary(Dictionary),
}

impl Attribute {
    pub fn string(text: &str) -> Self {
        Self::String(text.as_bytes().into())
    }

    pub fn as_bool(&self) -> Option<bool> {
        self.as_integer().map(|value| value != 0)
    }

    pub fn as_integer(&self) -> Option<i64> {
        match *self {
            Self::Bool(value) => Some(value.into()),
            Self::Integer(value) => Some(value),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// The elements of an integer tensor, row-major, or of an array of integers.
    pub fn as_integers(&self) -> Option<Vec<i64>> {
        match self {
            Self::Tensor(ty, literal) => {
                (0..ty.element_count()).map(|index| literal.integer(ty.dtype, index)).collect()
            }
            Self::Array(elements) => elements.iter().map(Self::as_integer).collect(),
            _ => None,
        }
    }

    pub fn as_dictionary(&self) -> Option<&Dictionary> {
        match self {
            Self::Dictionary(dictionary) => Some(dictionary),
            _ => None,
        }
    }
}

/// Named attributes, in their source's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dictionary(pub Vec<(String, Attribute)>);

impl Dictionary {
    pub fn get(&self, name: &str) -> Option<&Attribute> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
