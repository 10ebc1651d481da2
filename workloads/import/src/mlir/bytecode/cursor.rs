//! The primitive encodings of MLIR bytecode. Every read is bounds-checked and names its offset.

use crate::error::{Result, malformed};

/// A position within a part of the file. It keeps the whole file, since alignment and error
/// messages count from the file's start.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    file: &'a [u8],
    position: usize,
    end: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { file, position: 0, end: file.len() }
    }

    pub fn is_empty(&self) -> bool {
        self.position == self.end
    }

    pub fn file_length(&self) -> usize {
        self.file.len()
    }

    pub fn rest(&self) -> &'a [u8] {
        &self.file[self.position..self.end]
    }

    pub fn corrupt<T>(&self, problem: &str) -> Result<T> {
        malformed(format!("{problem} at byte {} of {}", self.position, self.file.len()))
    }

    /// Splits off the next `length` bytes.
    pub fn take(&mut self, length: usize) -> Result<Self> {
        if length > self.end - self.position {
            return self.corrupt(&format!("the data ends short of the {length} bytes expected"));
        }
        let start = self.position;
        self.position += length;
        Ok(Self { file: self.file, position: start, end: self.position })
    }

    pub fn bytes(&mut self, length: usize) -> Result<&'a [u8]> {
        Ok(self.take(length)?.rest())
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    /// A prefix varint: the first byte's trailing zeros count the bytes that follow.
    pub fn varint(&mut self) -> Result<u64> {
        let first = self.byte()?;
        if first & 1 == 1 {
            return Ok((first >> 1).into());
        }
        let extra = first.trailing_zeros() as usize;
        let mut word = [0; 8];
        word[..extra].copy_from_slice(self.bytes(extra)?);
        let rest = u64::from_le_bytes(word);
        Ok(if extra == 8 { rest } else { (rest << 8 | u64::from(first)) >> (extra + 1) })
    }

    pub fn signed(&mut self) -> Result<i64> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// A varint whose lowest bit is a flag.
    pub fn flagged(&mut self) -> Result<(u64, bool)> {
        let value = self.varint()?;
        Ok((value >> 1, value & 1 == 1))
    }

    /// The low `width` bits of an integer, or of a float's representation.
    pub fn bits(&mut self, width: usize) -> Result<u64> {
        match width {
            0..=8 => Ok(self.byte()?.into()),
            9..=64 => Ok(self.signed()? as u64),
            _ => self.corrupt("a number wider than 64 bits"),
        }
    }

    pub fn length(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.varint()?).unwrap_or(usize::MAX))
    }

    /// A number of items that follow, each at least a byte, so that it is safe to allocate for.
    pub fn count(&mut self) -> Result<usize> {
        match self.length()? {
            count if count <= self.end - self.position => Ok(count),
            count => self.corrupt(&format!("the data ends short of the {count} items expected")),
        }
    }

    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.count()?).map(|_| item(self)).collect()
    }

    pub fn blob(&mut self) -> Result<Self> {
        let length = self.length()?;
        self.take(length)
    }

    /// The item of `items` whose index comes next.
    pub fn one_of<'t, T>(&mut self, items: &'t [T]) -> Result<&'t T> {
        let index = self.varint()?;
        self.pick(items, index)
    }

    pub fn pick<'t, T>(&self, items: &'t [T], index: u64) -> Result<&'t T> {
        let item = usize::try_from(index).ok().and_then(|index| items.get(index));
        item.map_or_else(|| self.corrupt(&format!("index {index} of {} items", items.len())), Ok)
    }

    /// A section's id and content.
    pub fn section(&mut self) -> Result<(usize, Self)> {
        const IS_ALIGNED: u8 = 0x80;
        let (header, length) = (self.byte()?, self.length()?);
        if header & IS_ALIGNED != 0 {
            let alignment = self.length()?;
            let Some(aligned) = self.position.checked_next_multiple_of(alignment) else {
                return self.corrupt("an impossible alignment");
            };
            self.take(aligned - self.position)?;
        }
        Ok(((header & !IS_ALIGNED).into(), self.take(length)?))
    }
}
