//! Named values, lists of strings and array types, to and from their C forms.

use std::ffi::c_int;

use tpusim_pjrt_abi::{BUFFER_TYPES, Header, NamedValue, Slice, Strings};
use tpusim_runtime::{Code, Error, Result, TensorType};

use crate::boundary::{array, items, text};

#[derive(Clone, Debug)]
pub enum Value {
    String(String),
    Integer(i64),
    Integers(Vec<i64>),
    Float(f32),
    Bool(bool),
}

/// Named values, with the storage that their C form points into.
pub struct NamedValues {
    raw: Vec<NamedValue>,
    _storage: Vec<(String, Value)>,
}

impl NamedValues {
    pub fn new<Name: Into<String>>(values: impl IntoIterator<Item = (Name, Value)>) -> Self {
        let storage: Vec<_> =
            values.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let raw = storage.iter().map(|(name, value): &(String, Value)| {
            let (kind, value, value_size) = match value {
                Value::String(text) => (NamedValue::STRING, text.as_ptr() as u64, text.len()),
                Value::Integer(number) => (NamedValue::INT64, *number as u64, 1),
                Value::Integers(list) => (NamedValue::INT64_LIST, list.as_ptr() as u64, list.len()),
                Value::Bool(flag) => (NamedValue::BOOL, (*flag).into(), 1),
                Value::Float(number) => (NamedValue::FLOAT, number.to_bits().into(), 1),
            };
            let header = Header::of_size(size_of::<NamedValue>());
            NamedValue { header, name: name.as_str().into(), kind, value, value_size }
        });
        Self { raw: raw.collect(), _storage: storage }
    }

    pub fn as_slice(&self) -> Slice<NamedValue> {
        self.raw.as_slice().into()
    }
}

/// Reads a caller's options.
pub fn read_options(options: &Slice<NamedValue>) -> Vec<(String, Value)> {
    let read = |option: &NamedValue| match option.kind {
        NamedValue::STRING => Value::String(text(&Slice {
            data: option.value as *const u8,
            length: option.value_size,
        })),
        NamedValue::INT64_LIST => {
            Value::Integers(array(option.value as *const i64, option.value_size).to_vec())
        }
        NamedValue::FLOAT => Value::Float(f32::from_bits(option.value as u32)),
        NamedValue::BOOL => Value::Bool(option.value as u8 != 0),
        _ => Value::Integer(option.value as i64),
    };
    items(options).iter().map(|option| (text(&option.name), read(option))).collect()
}

/// Byte strings, with the arrays of pointers and sizes that C reads them through.
pub struct StringList {
    data: Vec<*const u8>,
    sizes: Vec<usize>,
    _storage: Vec<Vec<u8>>,
}

impl<Bytes: Into<Vec<u8>>> FromIterator<Bytes> for StringList {
    fn from_iter<I: IntoIterator<Item = Bytes>>(strings: I) -> Self {
        let storage: Vec<Vec<u8>> = strings.into_iter().map(Into::into).collect();
        let (data, sizes) = storage.iter().map(|bytes| (bytes.as_ptr(), bytes.len())).unzip();
        Self { data, sizes, _storage: storage }
    }
}

impl StringList {
    pub fn as_strings(&self) -> Strings {
        Strings { count: self.data.len(), data: self.data.as_ptr(), sizes: self.sizes.as_ptr() }
    }
}

pub fn tensor_type(code: c_int, dims: &Slice<i64>) -> Result<TensorType> {
    let name =
        usize::try_from(code).ok().and_then(|code| BUFFER_TYPES.get(code)).unwrap_or(&"invalid");
    let unknown =
        |_| Error::new(Code::Unimplemented, format!("the element type {name} is not supported"));
    let dtype = name.parse().map_err(unknown)?;
    let extents =
        items(dims).iter().map(|&extent| usize::try_from(extent).ok()).collect::<Option<_>>();
    let ty = extents.map(|dims| TensorType { dtype, dims }).filter(TensorType::is_addressable);
    ty.ok_or_else(|| {
        Error::new(Code::InvalidArgument, format!("{:?} is not a possible shape", items(dims)))
    })
}
