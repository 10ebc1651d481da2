//! The file's attributes, types and locations. Each is decoded when first used, once.

use std::rc::Rc;

use super::cursor::Cursor;
use crate::error::{Result, check_depth, malformed};
use crate::mlir::{Attr, Source, Type, element_type};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Builtin,
    Vhlo,
    Shardy,
    /// Only its token occurs, as the type of an operand of a Shardy op.
    StableHlo,
    Other,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    dialect: Dialect,
    /// Otherwise the entry is the dialect's text.
    is_binary: bool,
    content: Cursor<'a>,
}

pub(super) struct Table<'a> {
    strings: Vec<&'a [u8]>,
    attr_entries: Vec<Entry<'a>>,
    type_entries: Vec<Entry<'a>>,
    attrs: Vec<Option<Attr>>,
    types: Vec<Option<Type>>,
    /// For each attribute that was read as a location, its index in `sources`.
    source_indices: Vec<Option<u32>>,
    /// The first is the unknown location.
    pub sources: Vec<Source>,
    /// Entries being decoded. Bounding it also ends a cycle.
    depth: usize,
}

// Codes of the builtin locations.
const CALL_SITE: u64 = 10;
const FILE_LINE_COLUMN: u64 = 11;
const FUSED: u64 = 12;
const FUSED_WITH_METADATA: u64 = 13;
const NAME: u64 = 14;
const FILE_RANGE: u64 = 22;

impl<'a> Table<'a> {
    pub fn new(
        strings: Vec<&'a [u8]>,
        dialects: &[String],
        [mut sizes, mut contents]: [Cursor<'a>; 2],
    ) -> Result<Self> {
        let (attr_count, type_count) = (sizes.count()?, sizes.count()?);
        let mut attr_entries = Vec::with_capacity(attr_count + type_count);
        while attr_entries.len() < attr_count + type_count {
            let dialect = match sizes.one_of(dialects)?.as_str() {
                "builtin" => Dialect::Builtin,
                "vhlo" => Dialect::Vhlo,
                "stablehlo" => Dialect::StableHlo,
                "sdy" => Dialect::Shardy,
                _ => Dialect::Other,
            };
            for _ in 0..sizes.count()? {
                let (size, is_binary) = sizes.flagged()?;
                attr_entries.push(Entry {
                    dialect,
                    is_binary,
                    content: contents.take(size as usize)?,
                });
            }
        }
        let type_entries = attr_entries.split_off(attr_count);
        Ok(Self {
            strings,
            attrs: vec![None; attr_entries.len()],
            types: vec![None; type_entries.len()],
            source_indices: vec![None; attr_entries.len()],
            sources: vec![Source::default()],
            attr_entries,
            type_entries,
            depth: 0,
        })
    }

    pub fn string(&self, input: &mut Cursor<'a>) -> Result<&'a [u8]> {
        input.one_of(&self.strings).copied()
    }

    pub fn attr(&mut self, input: &mut Cursor<'a>) -> Result<Attr> {
        self.attr_at(input.varint()?)
    }

    pub fn optional_attr(&mut self, input: &mut Cursor<'a>) -> Result<Attr> {
        let (index, is_present) = input.flagged()?;
        if is_present { self.attr_at(index) } else { Ok(Attr::Absent) }
    }

    pub fn ty(&mut self, input: &mut Cursor<'a>) -> Result<Type> {
        self.type_at(input.varint()?)
    }

    fn attr_at(&mut self, index: u64) -> Result<Attr> {
        let mut entry = find(&self.attr_entries, index)?;
        if let Some(attr) = &self.attrs[index as usize] {
            return Ok(attr.clone());
        }
        let attr = match entry.is_binary {
            true => self.nested(|table| table.decode_attr(entry.dialect, &mut entry.content))?,
            false => Attr::Other(text(entry)),
        };
        Ok(self.attrs[index as usize].insert(attr).clone())
    }

    pub fn type_at(&mut self, index: u64) -> Result<Type> {
        let mut entry = find(&self.type_entries, index)?;
        if let Some(ty) = &self.types[index as usize] {
            return Ok(ty.clone());
        }
        let ty = match entry.is_binary {
            true => self.nested(|table| table.decode_type(entry.dialect, &mut entry.content))?,
            false => element_type(&text(entry)),
        };
        Ok(self.types[index as usize].insert(ty).clone())
    }

    /// Reads a reference to a location, and returns its index in `sources`.
    pub fn location(&mut self, input: &mut Cursor<'a>) -> Result<u32> {
        let index = input.varint()?;
        let mut entry = find(&self.attr_entries, index)?;
        if let Some(known) = self.source_indices[index as usize] {
            return Ok(known);
        }
        // A traceback can be far longer than the nesting limit; its outer frames say little.
        const MAX_FRAMES: usize = 64;
        if !entry.is_binary || entry.dialect != Dialect::Builtin || self.depth > MAX_FRAMES {
            return Ok(0);
        }
        let source = self.nested(|table| table.decode_location(&mut entry.content))?;
        self.sources.push(source);
        Ok(*self.source_indices[index as usize].insert(self.sources.len() as u32 - 1))
    }

    fn source(&mut self, input: &mut Cursor<'a>) -> Result<Source> {
        let index = self.location(input)?;
        Ok(self.sources[index as usize].clone())
    }

    fn decode_location(&mut self, input: &mut Cursor<'a>) -> Result<Source> {
        Ok(match input.varint()? {
            CALL_SITE => self.source(input)?.called_from(&self.source(input)?),
            code @ (FILE_LINE_COLUMN | FILE_RANGE) => {
                let file = self.attr(input)?;
                let has_line = code == FILE_LINE_COLUMN || input.varint()? > 0;
                Source::frame(file.text()?, if has_line { input.varint()? as u32 } else { 0 })
            }
            FUSED | FUSED_WITH_METADATA if input.varint()? > 0 => self.source(input)?,
            NAME => {
                let name = self.attr(input)?;
                self.source(input)?.named(name.text()?)
            }
            _ => Source::default(),
        })
    }

    fn nested<T>(&mut self, decode: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        check_depth(self.depth)?;
        self.depth += 1;
        let decoded = decode(self);
        self.depth -= 1;
        decoded
    }
}

fn find<'a>(entries: &[Entry<'a>], index: u64) -> Result<Entry<'a>> {
    let entry = usize::try_from(index).ok().and_then(|index| entries.get(index));
    entry.map_or_else(|| malformed(format!("there is no attribute or type {index}")), |it| Ok(*it))
}

fn text(entry: Entry<'_>) -> Rc<str> {
    String::from_utf8_lossy(entry.content.rest()).trim_end_matches('\0').into()
}
