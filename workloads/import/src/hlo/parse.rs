//! Splits HLO text into computations, instructions and attributes.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tpusim_ir::{DType, Layout, TensorType};

use super::fields::{balanced, field, inside, items, unquote};
use super::{Attributes, Computation, Domain, HloModule, Instruction, Shape};
use crate::error::{ImportError, Result, check_depth, check_size, malformed, unsupported};
use crate::mlir::Source;

impl<'a> HloModule<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        check_size(text.as_bytes())?;
        let rest = text.trim_start_matches('\u{feff}');
        let mut parser = Parser { rest, line: 1, layouts: FxHashMap::default() };
        if parser.word() != "HloModule" {
            return parser.fail("`HloModule`");
        }
        let (name, attributes) = (parser.word(), parser.attributes()?);
        let frames = parser.stack_frames()?;
        let (mut computations, mut entry) = (Vec::new(), None);
        while !parser.skip_space().is_empty() {
            let mut name = parser.word();
            if name == "ENTRY" {
                (entry, name) = (Some(computations.len()), parser.word());
            }
            computations.push(parser.computation(name)?);
        }
        // A dump always marks its entry, so one without the mark has lost its end.
        let is_dump = attributes.get("entry_computation_layout").is_some();
        match entry.or(computations.len().checked_sub(1).filter(|_| !is_dump)) {
            Some(entry) => Ok(Self { name, computations, entry, attributes, frames }),
            None => parser.fail("an ENTRY computation"),
        }
    }

    /// Whether `text` begins as HLO does.
    pub fn recognizes(text: &str) -> bool {
        let rest = text.trim_start_matches('\u{feff}');
        Parser { rest, line: 1, layouts: FxHashMap::default() }.word() == "HloModule"
    }
}

struct Parser<'a> {
    rest: &'a str,
    line: usize,
    layouts: FxHashMap<&'a str, Arc<Layout>>,
}

/// A computation's instructions so far.
#[derive(Default)]
struct Body<'a> {
    instructions: Vec<Instruction<'a>>,
    names: FxHashMap<&'a str, usize>,
}

impl<'a> Body<'a> {
    fn add(&mut self, name: &'a str, instruction: Instruction<'a>) -> usize {
        self.names.insert(name, self.instructions.len());
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }

    /// Newer XLA writes `pair#1` in place of a `get-tuple-element`, which is put back here.
    fn find(&mut self, operand: &'a str, line: usize) -> Option<usize> {
        let mut parts = operand.split('#');
        let mut name = parts.next()?;
        let mut found = *self.names.get(name)?;
        for index in parts {
            name = &operand[..name.len() + 1 + index.len()];
            if let Some(&known) = self.names.get(name) {
                found = known;
                continue;
            }
            let Shape::Tuple(elements) = &self.instructions[found].shape else { return None };
            let shape = elements.get(index.parse::<usize>().ok()?)?.clone();
            let element =
                Instruction { line, ..Instruction::tuple_element(name, shape, found, index) };
            found = self.add(name, element);
        }
        Some(found)
    }
}

impl<'a> Parser<'a> {
    fn computation(&mut self, name: &'a str) -> Result<Computation<'a>> {
        if self.skip_space().starts_with('(') {
            self.group()?;
            self.expect("->")?;
            self.shape(0)?;
        }
        self.expect("{")?;
        let (mut body, mut root) = (Body::default(), None);
        while !self.eat("}") {
            let mut name = self.word();
            let is_root = name == "ROOT";
            if is_root {
                name = self.word();
            }
            let instruction = self.instruction(name, &mut body)?;
            let index = body.add(name, instruction);
            root = is_root.then_some(index).or(root);
        }
        self.attributes()?;
        let instructions = body.instructions;
        match root.or(instructions.len().checked_sub(1)) {
            Some(root) => Ok(Computation { name, instructions, root }),
            None => self.fail("an instruction"),
        }
    }

    fn instruction(&mut self, name: &'a str, body: &mut Body<'a>) -> Result<Instruction<'a>> {
        self.expect("=")?;
        let (line, shape, opcode) = (self.line, self.shape(0)?, self.word());
        if !self.rest.starts_with('(') {
            return self.fail("`(`");
        }
        let (arguments, mut attributes) = (inside(self.group()?), self.attributes()?);
        let is_leaf = matches!(opcode, "constant" | "parameter");
        let operand = |text: &'a str| {
            // An operand may follow its shape, or a comment with its index.
            let operand = text.rsplit([' ', '\n', '%', '/']).next().unwrap_or(text);
            let missing = || {
                ImportError::Malformed(format!(
                    "line {line}, {name}: its operand {operand} is not defined before it"
                ))
            };
            body.find(operand, line).ok_or_else(missing)
        };
        let operands = items(if is_leaf { "" } else { arguments }, b',')
            .map(operand)
            .collect::<Result<_>>()?;
        let is_named = attributes.get("sharding").is_some_and(names_a_mesh);
        let mut take = |key: &str| {
            attributes.0.iter().position(|it| it.0 == key).map(|at| attributes.0.remove(at).1)
        };
        let located =
            |problem: String| ImportError::Malformed(format!("line {line}, {name}: {problem}"));
        let sharding = if is_named { None } else { take("sharding") };
        let sharding = sharding.map(|text| text.parse()).transpose().map_err(located)?;
        let domain =
            take("domain").map(|text| Domain::parse(&text)).transpose().map_err(located)?;
        let literal = if is_leaf { arguments } else { "" };
        let instruction = Instruction {
            name: name.into(),
            shape,
            opcode,
            operands,
            sharding,
            domain,
            literal,
            attributes,
            line,
        };
        if instruction.domain.is_some() != (opcode == "domain")
            || opcode == "domain" && instruction.operands.len() != 1
        {
            return instruction.fail("a domain has one operand and a `domain` attribute");
        }
        Ok(instruction)
    }

    fn shape(&mut self, depth: usize) -> Result<Shape> {
        check_depth(depth)?;
        if self.eat("(") {
            let mut elements = Vec::new();
            while !self.eat(")") {
                elements.push(self.shape(depth + 1)?);
                self.eat(",");
            }
            return Ok(Shape::Tuple(elements));
        }
        let name = self.word();
        let (Ok(dtype), true) = (name.parse::<DType>(), self.rest.starts_with('[')) else {
            return if self.rest.starts_with('[') {
                unsupported(format!("the element type {name}"))
            } else {
                self.fail("a shape")
            };
        };
        // A dynamic extent takes as much time and memory as its bound.
        let extents = items(inside(self.group()?), b',')
            .map(|extent| extent.trim_start_matches("<=").parse());
        let Ok(dims) = extents.collect() else { return self.fail("a shape with static extents") };
        let ty = TensorType { dtype, dims };
        if !ty.is_addressable() {
            return malformed(format!("line {}: {ty} has too many elements", self.line));
        }
        if !self.rest.starts_with('{') {
            return Ok(Shape::Array(ty, None));
        }
        let text = self.group()?;
        if !self.layouts.contains_key(text) {
            let Ok(layout) = text.parse() else { return self.fail("a layout before it") };
            self.layouts.insert(text, Arc::new(layout));
        }
        Ok(Shape::Array(ty, Some(self.layouts[text].clone())))
    }

    fn attributes(&mut self) -> Result<Attributes<'a>> {
        let mut attributes = Vec::new();
        while self.eat(",") {
            let key = self.word();
            self.expect("=")?;
            let Some(length) = balanced(self.rest, |byte| b",\n}".contains(&byte)) else {
                return self.fail("a closing bracket or quote");
            };
            attributes.push((key, self.advance(length).trim().into()));
        }
        Ok(Attributes(attributes))
    }

    /// Four numbered tables: files, functions, places in files, and frames that name their callers.
    fn stack_frames(&mut self) -> Result<Vec<Source>> {
        let mut table = |title: &str| {
            let mut rows = Vec::new();
            let is_present = self.eat(title);
            while is_present && self.skip_space().starts_with(|first: char| first.is_ascii_digit())
            {
                self.word();
                rows.push(self.advance(self.rest.find('\n').unwrap_or(self.rest.len())).trim());
            }
            rows
        };
        let [files, _, places, rows] =
            ["FileNames", "FunctionNames", "FileLocations", "StackFrames"].map(&mut table);
        let number = |row: &str, key: &str| field(row, key, b' ')?.parse::<usize>().ok();
        let mut frames: Vec<Source> = Vec::with_capacity(rows.len());
        for row in rows {
            let place =
                number(row, "file_location_id").and_then(|id| places.get(id.checked_sub(1)?));
            let file =
                place.and_then(|place| files.get(number(place, "file_name_id")?.checked_sub(1)?));
            let line = place.and_then(|place| number(place, "line")).unwrap_or(0);
            let frame = Source::frame(&unquote(file.unwrap_or(&"")), line as u32);
            let caller =
                number(row, "parent_frame_id").and_then(|id| frames.get(id.checked_sub(1)?));
            frames.push(match caller {
                Some(caller) => frame.called_from(caller),
                None => frame,
            });
        }
        Ok(frames)
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        self.line += taken.bytes().filter(|&byte| byte == b'\n').count();
        taken
    }

    fn skip_space(&mut self) -> &'a str {
        loop {
            self.advance(self.rest.len() - self.rest.trim_ascii_start().len());
            let end = match self.rest.as_bytes() {
                [b'/', b'/', ..] => "\n",
                [b'/', b'*', ..] => "*/",
                _ => return self.rest,
            };
            self.advance(self.rest.find(end).map_or(self.rest.len(), |at| at + end.len()));
        }
    }

    fn word(&mut self) -> &'a str {
        self.eat("%");
        let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.-".contains(byte);
        self.advance(self.rest.bytes().take_while(is_part).count())
    }

    fn eat(&mut self, token: &str) -> bool {
        self.skip_space().starts_with(token) && !self.advance(token.len()).is_empty()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { self.fail(&format!("`{token}`")) }
    }

    /// The bracket that comes next, up to its partner.
    fn group(&mut self) -> Result<&'a str> {
        match balanced(&self.rest[1..], |byte| b")]}".contains(&byte))
            .filter(|length| length + 1 < self.rest.len())
        {
            Some(length) => Ok(self.advance(length + 2)),
            None => self.fail("a closing bracket or quote"),
        }
    }

    fn fail<T>(&self, expected: &str) -> Result<T> {
        let found: String =
            self.rest.trim_start().lines().next().unwrap_or("").chars().take(30).collect();
        let found =
            if found.is_empty() { "the end of the file".to_owned() } else { format!("`{found}`") };
        malformed(format!("line {}: expected {expected}, not {found}", self.line))
    }
}

/// Such a sharding stays an attribute, since an [`XlaSharding`](tpusim_ir::XlaSharding) has no axes.
fn names_a_mesh(sharding: &str) -> bool {
    sharding.contains("{mesh[") || sharding.contains("{single_device[")
}
