//! MLIR's bytecode container, versions 0 to 6: its sections and its tree of operations.

mod attributes;
mod cursor;
mod properties;
mod table;
mod types;

use std::rc::Rc;

use cursor::Cursor;
use table::Table;

use super::{Block, Document, Operation, Type, ValueId};
use crate::error::{Result, check_depth, malformed, unsupported};

pub(crate) const MAGIC: &[u8] = b"ML\xefR";

// The bytecode version that brought each feature.
const DIALECT_VERSIONS: u64 = 1;
const REGIONS_IN_SECTIONS: u64 = 2;
const USE_LIST_ORDERS: u64 = 3;
const OPTIONAL_ARGUMENT_LOCATIONS: u64 = 4;
const PROPERTIES: u64 = 5;
const NEWEST: u64 = 6;

// Section ids.
const STRINGS: usize = 0;
const DIALECTS: usize = 1;
const ENTRIES: usize = 2;
const ENTRY_SIZES: usize = 3;
const OPERATIONS: usize = 4;
const OP_PROPERTIES: usize = 8;

// Bits of an operation's mask.
const HAS_ATTRIBUTES: u8 = 0x01;
const HAS_RESULTS: u8 = 0x02;
const HAS_OPERANDS: u8 = 0x04;
const HAS_SUCCESSORS: u8 = 0x08;
const HAS_REGIONS: u8 = 0x10;
const HAS_USE_LIST_ORDERS: u8 = 0x20;
const HAS_PROPERTIES: u8 = 0x40;

pub(crate) fn read_bytecode(bytes: &[u8]) -> Result<Document> {
    let mut file = Cursor::new(bytes);
    if file.bytes(MAGIC.len())? != MAGIC {
        return malformed("it does not start as MLIR bytecode does");
    }
    let version = file.varint()?;
    if version > NEWEST {
        return unsupported(format!(
            "MLIR bytecode version {version} (the newest known is {NEWEST})"
        ));
    }
    while file.byte()? != 0 {}

    let mut sections = [None; OP_PROPERTIES + 1];
    while !file.is_empty() {
        let (id, content) = file.section()?;
        match sections.get_mut(id) {
            Some(slot) => *slot = Some(content),
            None => return malformed(format!("there is no section {id} in MLIR bytecode")),
        }
    }
    let section = |id: usize, name: &str| {
        sections[id].map_or_else(|| malformed(format!("its {name} section is missing")), Ok)
    };

    let strings = read_strings(section(STRINGS, "string")?)?;
    let (dialects, op_names) = read_dialects(section(DIALECTS, "dialect")?, &strings, version)?;
    if op_names.iter().any(|op| op.name.starts_with("stablehlo.")) {
        return unsupported("bytecode that is not a portable artifact (write the text instead)");
    }
    let entries = [section(ENTRY_SIZES, "attribute size")?, section(ENTRIES, "attribute")?];
    let properties = match version {
        PROPERTIES.. => section(OP_PROPERTIES, "properties")?.list(Cursor::blob)?,
        _ => Vec::new(),
    };
    let mut reader = Reader {
        version,
        op_names,
        properties,
        table: Table::new(strings, &dialects, entries)?,
        value_types: Vec::new(),
        scope: Vec::new(),
    };
    let mut top = reader.block(&mut section(OPERATIONS, "operation")?, &mut (0..0), 0)?;
    let Some(root) = top.operations.pop() else { return malformed("it holds no module") };
    Ok(Document { root, value_types: reader.value_types, locations: reader.table.sources })
}

fn read_strings(mut section: Cursor<'_>) -> Result<Vec<&[u8]>> {
    let reversed_lengths = section.list(Cursor::length)?;
    let terminated = |&length: &usize| Ok(&section.bytes(length)?[..length.saturating_sub(1)]);
    reversed_lengths.iter().rev().map(terminated).collect()
}

struct OpName {
    name: Rc<str>,
    properties: &'static [&'static str],
}

fn read_dialects(
    mut section: Cursor<'_>,
    strings: &[&[u8]],
    version: u64,
) -> Result<(Vec<String>, Vec<OpName>)> {
    let flagged_name = |section: &mut Cursor<'_>, has_flag: bool| -> Result<_> {
        let (index, flag) = if has_flag { section.flagged()? } else { (section.varint()?, false) };
        Ok((String::from_utf8_lossy(section.pick(strings, index)?).into_owned(), flag))
    };
    let dialects = section.list(|section| {
        let (name, has_version) = flagged_name(section, version >= DIALECT_VERSIONS)?;
        if has_version {
            section.section()?;
        }
        Ok(name)
    })?;
    if version >= OPTIONAL_ARGUMENT_LOCATIONS {
        section.varint()?;
    }
    let mut op_names = Vec::new();
    while !section.is_empty() {
        let dialect = section.one_of(&dialects)?;
        for _ in 0..section.count()? {
            let name =
                format!("{dialect}.{}", flagged_name(&mut section, version >= PROPERTIES)?.0);
            op_names.push(OpName { properties: properties::names(&name), name: name.into() });
        }
    }
    Ok((dialects, op_names))
}

struct Reader<'a> {
    version: u64,
    op_names: Vec<OpName>,
    properties: Vec<Cursor<'a>>,
    table: Table<'a>,
    value_types: Vec<Type>,
    /// The values that an operand's index can name: those of each open region, back to the nearest
    /// one that is isolated from above.
    scope: Vec<ValueId>,
}

/// The ids that a region has reserved and not yet defined.
type Reserved = std::ops::Range<ValueId>;

impl<'a> Reader<'a> {
    fn region(&mut self, input: &mut Cursor<'a>, depth: usize) -> Result<Block> {
        check_depth(depth)?;
        match input.varint()? {
            0 => return Ok(Block::default()),
            1 => {}
            _ => return unsupported("a region with several blocks"),
        }
        let (first, outer_scope) = (self.value_types.len(), self.scope.len());
        let end = first + input.count()?;
        if end > input.file_length() {
            return input.corrupt("more values than the file has bytes");
        }
        self.value_types.resize(end, Type::None);
        let mut reserved = first as ValueId..end as ValueId;
        self.scope.extend(reserved.clone());
        let block = self.block(input, &mut reserved, depth)?;
        self.scope.truncate(outer_scope);
        Ok(block)
    }

    fn block(
        &mut self,
        input: &mut Cursor<'a>,
        reserved: &mut Reserved,
        depth: usize,
    ) -> Result<Block> {
        let (operation_count, has_arguments) = input.flagged()?;
        let mut block = Block::default();
        if has_arguments {
            block.arguments = input.list(|input| self.argument(input, reserved))?;
            if self.version >= USE_LIST_ORDERS && input.byte()? != 0 {
                skip_use_list_orders(input, block.arguments.len())?;
            }
        }
        for _ in 0..operation_count {
            block.operations.push(self.operation(input, reserved, depth)?);
        }
        Ok(block)
    }

    fn argument(
        &mut self,
        input: &mut Cursor<'a>,
        reserved: &mut Reserved,
    ) -> Result<(ValueId, u32)> {
        let (ty, has_location) = match self.version {
            OPTIONAL_ARGUMENT_LOCATIONS.. => input.flagged()?,
            _ => (input.varint()?, true),
        };
        let location = if has_location { self.table.location(input)? } else { 0 };
        Ok((self.define(ty, reserved)?, location))
    }

    fn define(&mut self, ty: u64, reserved: &mut Reserved) -> Result<ValueId> {
        let Some(id) = reserved.next() else { return malformed("a region has too many values") };
        self.value_types[id as usize] = self.table.type_at(ty)?;
        Ok(id)
    }

    fn operation(
        &mut self,
        input: &mut Cursor<'a>,
        reserved: &mut Reserved,
        depth: usize,
    ) -> Result<Operation> {
        let &OpName { ref name, properties } = input.one_of(&self.op_names)?;
        let mut op = Operation { name: name.clone(), ..Operation::default() };
        let mask = input.byte()?;
        op.location = self.table.location(input)?;
        if mask & HAS_ATTRIBUTES != 0 {
            op.attributes = Some(self.table.attr(input)?);
        }
        if mask & HAS_PROPERTIES != 0 {
            let mut encoded = *input.one_of(&self.properties)?;
            op.properties = properties::read(properties, &mut encoded, &mut self.table)?;
        }
        if mask & HAS_RESULTS != 0 {
            for _ in 0..input.count()? {
                op.results.push(self.define(input.varint()?, reserved)?);
            }
        }
        if mask & HAS_OPERANDS != 0 {
            for _ in 0..input.count()? {
                op.operands.push(*input.one_of(&self.scope)?);
            }
        }
        if mask & HAS_SUCCESSORS != 0 {
            return unsupported(format!("{}, a branch between blocks,", op.name));
        }
        if mask & HAS_USE_LIST_ORDERS != 0 {
            skip_use_list_orders(input, op.results.len())?;
        }
        if mask & HAS_REGIONS != 0 {
            op.regions = self.regions(input, depth + 1)?;
        }
        Ok(op)
    }

    fn regions(&mut self, input: &mut Cursor<'a>, depth: usize) -> Result<Vec<Block>> {
        let (count, is_isolated) = input.flagged()?;
        let outer_scope = is_isolated.then(|| std::mem::take(&mut self.scope));
        let mut own_section;
        let input = if is_isolated && self.version >= REGIONS_IN_SECTIONS {
            own_section = input.section()?.1;
            &mut own_section
        } else {
            input
        };
        let regions = (0..count).map(|_| self.region(input, depth)).collect();
        if let Some(scope) = outer_scope {
            self.scope = scope;
        }
        regions
    }
}

/// The order of a value's uses does not change what a program computes.
fn skip_use_list_orders(input: &mut Cursor<'_>, value_count: usize) -> Result<()> {
    let several = value_count > 1;
    for _ in 0..if several { input.count()? } else { 1 } {
        if several {
            input.varint()?;
        }
        for _ in 0..input.flagged()?.0 {
            input.varint()?;
        }
    }
    Ok(())
}
