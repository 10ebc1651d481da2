//! MLIR's text: any op in its generic form, and the short forms of StableHLO, `func` and Shardy.

mod attributes;
mod dense;
mod dialects;
mod scanner;
mod short_forms;

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Attr, Block, Document, Operation, Source, Type, ValueId};
use crate::error::{Result, check_depth};
use scanner::Scanner;

pub(crate) fn read_text(text: &str) -> Result<Document> {
    let text = text.trim_start_matches('\u{feff}');
    let mut parser = parser(text);
    let mut operations = Vec::new();
    while !parser.input.is_at_end() {
        if parser.input.peek("#") {
            parser.input.skip_line();
        } else if parser.input.eat("{-#") {
            break;
        } else {
            operations.push(parser.operation()?);
        }
    }
    let root = match operations.as_slice() {
        [only] if &*only.name == "builtin.module" => operations.remove(0),
        _ => Operation {
            regions: vec![Block { operations, ..Block::default() }],
            ..Operation::default()
        },
    };
    Ok(Document { root, value_types: parser.value_types, locations: parser.locations })
}

/// Reads the attribute that `text` starts with, as HLO's frontend attributes quote them.
pub(crate) fn read_attribute(text: &str) -> Result<Attr> {
    parser(text).attribute()
}

fn parser(text: &str) -> Parser<'_> {
    Parser {
        input: Scanner::new(text),
        aliases: find_aliases(text),
        attribute_aliases: FxHashMap::default(),
        location_aliases: FxHashMap::default(),
        values: FxHashMap::default(),
        value_types: Vec::new(),
        locations: vec![Source::default()],
        depth: 0,
    }
}

/// Where each `#name = ...` line's value starts. Locations are used before they are defined.
fn find_aliases(text: &str) -> FxHashMap<&str, usize> {
    let definitions = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(" = "));
    definitions.map(|(name, value)| (name, value.as_ptr().addr() - text.as_ptr().addr())).collect()
}

struct Parser<'a> {
    input: Scanner<'a>,
    aliases: FxHashMap<&'a str, usize>,
    /// Each is read once, or aliases that repeat one another would take exponential time.
    attribute_aliases: FxHashMap<&'a str, Attr>,
    location_aliases: FxHashMap<&'a str, Source>,
    /// The latest definition of each name: the first of its consecutive values, and their count.
    values: FxHashMap<&'a str, (ValueId, u32)>,
    value_types: Vec<Type>,
    locations: Vec<Source>,
    depth: usize,
}

type Entries = Vec<(Rc<str>, Attr)>;

/// An op being read.
#[derive(Default)]
struct Draft {
    op: Operation,
    attributes: Entries,
    /// The types at the op's end, of which the results' are the last.
    types: Vec<Type>,
}

impl<'a> Parser<'a> {
    fn operation(&mut self) -> Result<Operation> {
        let mut names = Vec::new();
        while self.input.eat("%") {
            names.push((
                self.input.word()?,
                if self.input.eat(":") { self.input.number()? } else { 1 },
            ));
            if !self.input.eat(",") {
                self.input.expect("=")?;
                break;
            }
        }
        let mut draft = Draft::default();
        if self.input.peek("\"") {
            draft.op.name = String::from_utf8_lossy(&self.input.string()?).into();
            self.generic_form(&mut draft)?;
        } else {
            draft.op.name = match self.input.word()? {
                "module" => "builtin.module".into(),
                name if !name.contains('.') => format!("func.{name}").into(),
                name => name.into(),
            };
            self.short_form(&mut draft)?;
        }
        let Draft { mut op, attributes, types } = draft;
        op.location = self.trailing_location()?;
        op.attributes = Some(Attr::Dictionary(dialects::as_in_vhlo(&op.name, attributes).into()));

        let count = names.iter().map(|&(_, count): &(_, u32)| count as usize).sum();
        let Some(first) = types.len().checked_sub(count) else {
            return self.input.fail(&format!("a type for each result of {}", op.name));
        };
        let mut types = types.into_iter().skip(first);
        for (name, count) in names {
            op.results.extend(self.define(name, types.by_ref().take(count as usize)));
        }
        Ok(op)
    }

    fn generic_form(&mut self, draft: &mut Draft) -> Result<()> {
        draft.op.operands = self.list("(", ")", Self::value)?.into();
        if self.input.eat("<") {
            draft.attributes = self.entries("{", "}")?;
            self.input.expect(">")?;
        }
        if self.input.peek("(") {
            draft.op.regions = self.list("(", ")", |parser| parser.region(Vec::new()))?;
        }
        self.optional_attributes(draft)?;
        self.signature(draft)
    }

    fn optional_attributes(&mut self, draft: &mut Draft) -> Result<()> {
        if self.input.peek("{") {
            draft.attributes.extend(self.entries("{", "}")?);
        }
        Ok(())
    }

    /// `: (operands) -> results`, or `: type, ...`.
    fn signature(&mut self, draft: &mut Draft) -> Result<()> {
        if !self.input.eat(":") {
            return Ok(());
        }
        if self.input.peek("(") {
            return self.function_type().map(|results| draft.types = results);
        }
        draft.types.push(self.ty()?);
        while self.input.eat(",") {
            draft.types.push(self.ty()?);
        }
        if self.input.eat("->") {
            draft.types = self.result_types()?;
        }
        Ok(())
    }

    /// Returns the results' types.
    fn function_type(&mut self) -> Result<Vec<Type>> {
        self.list("(", ")", Self::ty)?;
        self.input.expect("->")?;
        self.result_types()
    }

    fn result_types(&mut self) -> Result<Vec<Type>> {
        if self.input.peek("(") { self.list("(", ")", Self::ty) } else { Ok(vec![self.ty()?]) }
    }

    /// `arguments` are those that a short form declared before the brace.
    fn region(&mut self, mut arguments: Vec<(ValueId, u32)>) -> Result<Block> {
        self.input.expect("{")?;
        if self.input.eat("^") {
            self.input.word()?;
            if self.input.peek("(") {
                arguments = self.list("(", ")", |parser| Ok(parser.argument()?.0))?;
            }
            self.input.expect(":")?;
        }
        let mut operations = Vec::new();
        while !self.input.eat("}") {
            operations.push(self.nested(Self::operation)?);
        }
        Ok(Block { arguments, operations })
    }

    /// `%name: type {attributes} loc(...)`
    fn argument(&mut self) -> Result<((ValueId, u32), Attr)> {
        self.input.expect("%")?;
        let name = self.input.word()?;
        self.input.expect(":")?;
        let (ty, attributes) = self.type_with_attributes()?;
        Ok(((self.define(name, [ty]).start, self.trailing_location()?), attributes))
    }

    fn type_with_attributes(&mut self) -> Result<(Type, Attr)> {
        let ty = self.ty()?;
        let entries = if self.input.peek("{") { self.entries("{", "}")? } else { Vec::new() };
        Ok((ty, Attr::Dictionary(entries.into())))
    }

    fn define(
        &mut self,
        name: &'a str,
        types: impl IntoIterator<Item = Type>,
    ) -> std::ops::Range<ValueId> {
        let first = self.value_types.len() as ValueId;
        self.value_types.extend(types);
        let end = self.value_types.len() as ValueId;
        self.values.insert(name, (first, end - first));
        first..end
    }

    fn value(&mut self) -> Result<ValueId> {
        self.input.expect("%")?;
        let name = self.input.word()?;
        let index: u32 = if self.input.eat_adjacent('#') { self.input.number()? } else { 0 };
        match self.values.get(name) {
            Some(&(first, count)) if index < count => Ok(first + index),
            _ => self.input.fail(&format!("%{name} to be defined before its use")),
        }
    }

    fn trailing_location(&mut self) -> Result<u32> {
        if !self.input.peek("loc(") {
            return Ok(0);
        }
        let source = self.location()?;
        self.locations.push(source);
        Ok(self.locations.len() as u32 - 1)
    }

    fn location(&mut self) -> Result<Source> {
        let inner = |parser: &mut Self| parser.nested(Self::location);
        if self.input.eat("loc(") || self.input.eat("callsite(") {
            let mut source = inner(self)?;
            if self.input.eat("at") {
                source = source.called_from(&inner(self)?);
            }
            return self.input.expect(")").map(|()| source);
        }
        if self.input.eat("#") {
            let name = self.input.word()?;
            if !self.location_aliases.contains_key(name) {
                let source = self.at_alias(name, inner)?;
                self.location_aliases.insert(name, source);
            }
            return Ok(self.location_aliases[name].clone());
        }
        if self.input.eat("fused") {
            self.input.skip_group()?;
            return Ok(self.list("[", "]", inner)?.into_iter().next().unwrap_or_default());
        }
        if self.input.eat("unknown") {
            return Ok(Source::default());
        }
        let text = String::from_utf8_lossy(&self.input.string()?).into_owned();
        if self.input.eat(":") {
            let source = Source::frame(&text, self.input.number()?);
            while self.input.eat(":")
                || self.input.eat("to")
                || self.input.digits::<u32>().is_some()
            {}
            return Ok(source);
        }
        let child = if self.input.peek("(") { self.list("(", ")", inner)?.pop() } else { None };
        Ok(child.unwrap_or_default().named(&text))
    }

    fn at_alias<T>(&mut self, name: &str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let Some(&offset) = self.aliases.get(name) else {
            return self.input.fail(&format!("a definition of #{name}"));
        };
        let resume = self.input;
        self.input.seek(offset);
        let value = read(self)?;
        self.input = resume;
        Ok(value)
    }

    /// Items between brackets, with commas between them.
    fn list<T>(
        &mut self,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.input.expect(open)?;
        let mut items = Vec::new();
        while !self.input.eat(close) {
            if !items.is_empty() {
                self.input.expect(",")?;
            }
            items.push(self.nested(&mut item)?);
        }
        Ok(items)
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        // A region in the generic form is two levels of the grammar.
        check_depth(self.depth / 2)?;
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value
    }
}
