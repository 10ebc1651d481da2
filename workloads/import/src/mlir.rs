//! An MLIR file as a tree of operations, whatever their dialect.
//!
//! The `builtin` and `vhlo` dialects spell the same types and attributes differently; both arrive
//! here in one form, so that the code which gives operations their meaning is written once.

mod bytecode;
mod text;

use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;
use tpusim_ir::{DType, Literal, Location, TensorType};

pub(crate) use bytecode::{MAGIC, read_bytecode};
pub(crate) use text::{read_attribute, read_text};

use crate::error::{Result, malformed};

pub(crate) struct Document {
    pub root: Operation,
    /// The type of each value, by [`ValueId`].
    pub value_types: Vec<Type>,
    /// By [`Operation::location`].
    pub locations: Vec<Source>,
}

pub(crate) type ValueId = u32;

#[derive(Default)]
pub(crate) struct Operation {
    /// With its dialect: `vhlo.add_v1`.
    pub name: Rc<str>,
    pub properties: Vec<(&'static str, Attr)>,
    pub attributes: Option<Attr>,
    pub operands: SmallVec<[ValueId; 4]>,
    pub results: SmallVec<[ValueId; 4]>,
    pub regions: Vec<Block>,
    pub location: u32,
}

/// A region's only block. Its terminator is its last operation.
#[derive(Default)]
pub(crate) struct Block {
    /// Each with its location.
    pub arguments: Vec<(ValueId, u32)>,
    pub operations: Vec<Operation>,
}

/// What a location says, reduced to a name and one frame.
#[derive(Clone, Default)]
pub(crate) struct Source {
    pub location: Location,
    /// The frame is the user's own, not an installed library's.
    pub is_users: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Type {
    #[default]
    None,
    Element(DType),
    Index,
    TensorFloat32,
    Tensor(Rc<TensorType>),
    Tuple(Rc<[Type]>),
    Memory(Rc<MemoryType>),
    /// A type that no op here computes with, described for an error message.
    Other(Rc<str>),
}

/// A `memref`. An extent that is known only at run time is negative.
#[derive(Debug)]
pub(crate) struct MemoryType {
    pub space: Attr,
    pub extents: Vec<i64>,
    pub element: Type,
}

#[derive(Clone, Debug)]
pub(crate) enum Attr {
    Bool(bool),
    Integer(i64),
    Float(f64),
    /// A string, or a reference to a symbol.
    String(Arc<[u8]>),
    /// A case of one of StableHLO's enumerations, by its name there.
    Case(&'static str),
    Type(Type),
    Tensor(Rc<TensorType>, Literal),
    /// An array, or the fields of a dialect's own attribute in their declared order.
    List(Rc<[Attr]>),
    Dictionary(Rc<[(Rc<str>, Attr)]>),
    /// An optional field that is left out.
    Absent,
    /// An attribute that nothing here interprets, in the dialect's own text if it has one.
    Other(Rc<str>),
}

impl Source {
    pub fn frame(file: &str, line: u32) -> Self {
        let is_library = ["/site-packages/", "/dist-packages/", "<frozen "];
        Self {
            location: Location { file: file.into(), line, ..Location::default() },
            is_users: !file.is_empty() && !is_library.iter().any(|mark| file.contains(mark)),
        }
    }

    /// Takes the caller's frame when it tells the user more than this one does.
    pub fn called_from(mut self, caller: &Self) -> Self {
        if !self.is_users && (caller.is_users || self.location.file.is_empty()) {
            self.location = Location { name: self.location.name, ..caller.location.clone() };
            self.is_users = caller.is_users;
        } else if caller.is_users && self.location.caller.is_none() {
            self.location.caller = Some((caller.location.file.clone(), caller.location.line));
        }
        self
    }

    /// JAX may wrap a name in the op's type, as `type:`; that is not part of the name stack.
    pub fn named(mut self, name: &str) -> Self {
        if !name.ends_with(':') {
            self.location.name = name.into();
        }
        self
    }
}

impl Operation {
    pub fn get(&self, name: &str) -> Option<&Attr> {
        let property = self.properties.iter().find(|(key, _)| *key == name).map(|(_, attr)| attr);
        property.or_else(|| self.attributes.as_ref()?.get(name)).filter(|attr| attr.is_present())
    }

    pub fn require(&self, name: &str) -> Result<&Attr> {
        self.get(name).map_or_else(|| malformed(format!("{} has no `{name}`", self.name)), Ok)
    }
}

impl Attr {
    pub fn string(text: &str) -> Self {
        Self::String(text.as_bytes().into())
    }

    /// VHLO writes an unset attribute as the type `none`.
    pub fn is_present(&self) -> bool {
        !matches!(self, Self::Absent | Self::Type(Type::None))
    }

    /// An entry of a dictionary.
    pub fn get(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Dictionary(entries) => {
                entries.iter().find(|(key, _)| **key == *name).map(|(_, attr)| attr)
            }
            _ => None,
        }
    }

    pub fn integer(&self) -> Result<i64> {
        match *self {
            Self::Integer(value) => Ok(value),
            Self::Bool(value) => Ok(value.into()),
            _ => self.mismatch("an integer"),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        Ok(self.integer()? != 0)
    }

    pub fn natural<T: TryFrom<i64>>(&self) -> Result<T> {
        natural(self.integer()?)
    }

    pub fn text(&self) -> Result<&str> {
        match self {
            Self::String(bytes) => str::from_utf8(bytes).or_else(|_| self.mismatch("UTF-8")),
            Self::Case(name) => Ok(name),
            _ => self.mismatch("a string"),
        }
    }

    pub fn list(&self) -> Result<&[Self]> {
        match self {
            Self::List(items) => Ok(items),
            _ => self.mismatch("an array"),
        }
    }

    /// The first fields of a dialect's attribute. Later versions may add more.
    pub fn fields<const N: usize>(&self) -> Result<&[Self; N]> {
        self.list()?.first_chunk().map_or_else(|| self.mismatch("a longer record"), Ok)
    }

    /// The elements of an array or tensor of integers, row-major.
    pub fn integers(&self) -> Result<Vec<i64>> {
        /// A splat's size costs nothing to state, so it is bounded apart from the file's.
        const MAX_LENGTH: usize = 1 << 24;
        match self {
            Self::Tensor(ty, literal) if ty.element_count() <= MAX_LENGTH => (0..ty
                .element_count())
                .map(|index| literal.integer(ty.dtype, index))
                .collect::<Option<_>>()
                .map_or_else(|| self.mismatch("integers"), Ok),
            _ => {
                let each = |item: &Self| match item {
                    Self::List(row) => row.iter().map(Self::integer).collect(),
                    _ => item.integer().map(|integer| vec![integer]),
                };
                self.list()?.iter().map(each).flatten_ok().collect()
            }
        }
    }

    fn mismatch<T>(&self, expected: &str) -> Result<T> {
        let found = match self {
            Self::Bool(_) | Self::Integer(_) | Self::Float(_) => "a number",
            Self::String(_) | Self::Case(_) => "a string",
            Self::Type(_) => "a type",
            Self::Tensor(..) => "a tensor",
            Self::List(_) => "an array",
            Self::Dictionary(_) => "a dictionary",
            Self::Absent => "nothing",
            Self::Other(text) => text,
        };
        malformed(format!("found {found} where {expected} belongs"))
    }
}

pub(crate) fn natural<T: TryFrom<i64>>(value: i64) -> Result<T> {
    match T::try_from(value) {
        Ok(natural) if value >= 0 => Ok(natural),
        _ => malformed(format!("{value} is out of range for a size or a dimension")),
    }
}

/// The type of a tensor with these extents and elements.
pub(crate) fn tensor_type(extents: &[i64], element: &Type) -> Type {
    let dims = extents.iter().map(|&extent| usize::try_from(extent).ok()).collect();
    match (dims, element) {
        (None, _) => Type::Other("a tensor of dynamic shape".into()),
        (Some(dims), &Type::Element(dtype)) => match (TensorType { dtype, dims }) {
            ty if ty.is_addressable() => Type::Tensor(Rc::new(ty)),
            ty => Type::Other(format!("a tensor as large as {ty}").into()),
        },
        (_, Type::Index) => tensor_type(extents, &Type::Element(DType::S64)),
        (_, Type::Other(name)) => Type::Other(format!("a tensor of {name}").into()),
        _ => Type::Other("a tensor whose elements are not numbers".into()),
    }
}

/// The element type that MLIR writes as `name`.
pub(crate) fn element_type(name: &str) -> Type {
    let in_xla = match name {
        "index" => return Type::Index,
        "tf32" => return Type::TensorFloat32,
        "none" => return Type::None,
        "i1" => "pred".to_owned(),
        _ => match name.split_once('i') {
            Some(("" | "s", bits)) => format!("s{bits}"),
            Some(("u", bits)) => format!("u{bits}"),
            _ => name.to_lowercase(),
        },
    };
    in_xla.parse().map_or_else(|_| Type::Other(name.into()), Type::Element)
}

pub(crate) fn complex_type(part: &Type) -> Type {
    match part {
        Type::Element(DType::F32) => Type::Element(DType::C64),
        Type::Element(DType::F64) => Type::Element(DType::C128),
        _ => Type::Other("complex numbers of neither f32 nor f64".into()),
    }
}

/// A dense attribute from MLIR's raw buffer, which holds one element of a splat and may pack
/// booleans into bits.
pub(crate) fn dense_tensor(ty: &Type, raw: &[u8]) -> Result<Attr> {
    let ty = match ty {
        Type::Tensor(ty) => ty,
        Type::Other(name) => return Ok(Attr::Other(name.clone())),
        _ => return malformed("a dense attribute's type is not a tensor"),
    };
    let (count, width) = (ty.element_count(), ty.dtype.host_bytes());
    let is_pred = ty.dtype == DType::Pred;
    let elements = || match ty.dtype.bits() {
        bits @ 1..8 => raw.iter().map(|byte| byte & ((1 << bits) - 1)).collect(),
        _ if is_pred => raw.iter().map(|byte| byte & 1).collect(),
        _ => Arc::from(raw),
    };
    let literal = if is_pred && count > 1 && raw.len() == count.div_ceil(8) {
        Literal::Dense((0..count).map(|index| raw[index / 8] >> (index % 8) & 1).collect())
    } else if raw.len() == width {
        Literal::Splat(elements())
    } else if raw.len() == count * width {
        Literal::Dense(elements())
    } else {
        return malformed(format!("{} bytes are not a {ty}", raw.len()));
    };
    Ok(Attr::Tensor(ty.clone(), literal))
}
