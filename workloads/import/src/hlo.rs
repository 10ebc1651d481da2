//! XLA's HLO text, before or after optimization.
//!
//! Tuples, domains and device shardings exist only here, so HLO keeps an instruction graph of its
//! own for the passes that need them. Lowering it to a [`Module`](tpusim_ir::Module) flattens them.

pub mod cores;
mod domains;
mod fields;
mod lower;
mod parse;

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use domains::{Domain, DomainKind, Side};
use itertools::Itertools;
use tpusim_ir::{Layout, TensorType, XlaSharding};

use crate::error::{Result, malformed};
use crate::mlir::Source;

/// A module as its text has it. Attributes stay text until they are needed.
#[derive(Clone)]
pub struct HloModule<'a> {
    pub name: &'a str,
    pub computations: Vec<Computation<'a>>,
    /// An index into `computations`.
    pub entry: usize,
    attributes: Attributes<'a>,
    /// The stack frames that instructions' metadata point to, from 1.
    frames: Vec<Source>,
}

#[derive(Clone, Debug)]
pub struct Computation<'a> {
    pub name: &'a str,
    /// Operands are indices into this list, and come before their users.
    pub instructions: Vec<Instruction<'a>>,
    pub root: usize,
}

#[derive(Clone, Debug)]
pub struct Instruction<'a> {
    pub name: Cow<'a, str>,
    pub shape: Shape,
    pub opcode: &'a str,
    pub operands: Vec<usize>,
    /// Unless it is over a named mesh.
    pub sharding: Option<XlaSharding>,
    /// For a `domain`.
    pub domain: Option<Domain>,
    /// What a constant or a parameter has in place of operands.
    literal: &'a str,
    attributes: Attributes<'a>,
    line: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Array(TensorType, Option<Arc<Layout>>),
    Tuple(Vec<Shape>),
}

#[derive(Clone, Debug, Default)]
struct Attributes<'a>(Vec<(&'a str, Cow<'a, str>)>);

impl Attributes<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| *key == name).map(|(_, value)| &**value)
    }
}

impl Shape {
    /// Its arrays, depth first.
    fn leaves(&self) -> Vec<(&TensorType, &Option<Arc<Layout>>)> {
        match self {
            Self::Array(ty, layout) => vec![(ty, layout)],
            Self::Tuple(elements) => elements.iter().flat_map(Self::leaves).collect(),
        }
    }

    fn leaf_count(&self) -> usize {
        match self {
            Self::Array(..) => 1,
            Self::Tuple(elements) => elements.iter().map(Self::leaf_count).sum(),
        }
    }

    /// A tuple's element, and which of the tuple's arrays it holds.
    fn element(&self, index: usize) -> Option<(&Self, Range<usize>)> {
        let Self::Tuple(elements) = self else { return None };
        let element = elements.get(index)?;
        let start = elements[..index].iter().map(Self::leaf_count).sum();
        Some((element, start..start + element.leaf_count()))
    }
}

impl<'a> Instruction<'a> {
    fn new(
        name: impl Into<Cow<'a, str>>,
        opcode: &'a str,
        shape: Shape,
        operands: Vec<usize>,
    ) -> Self {
        let (name, attributes) = (name.into(), Attributes::default());
        Self {
            name,
            shape,
            opcode,
            operands,
            sharding: None,
            domain: None,
            literal: "",
            attributes,
            line: 0,
        }
    }

    fn tuple_element(
        name: impl Into<Cow<'a, str>>,
        shape: Shape,
        tuple: usize,
        index: &'a str,
    ) -> Self {
        let attributes = Attributes(vec![("index", index.into())]);
        Self { attributes, ..Self::new(name, "get-tuple-element", shape, vec![tuple]) }
    }

    /// The name stack in its metadata, quoted.
    fn op_name(&self) -> Option<&str> {
        fields::field(self.attributes.get("metadata")?, "op_name", b' ')
    }

    fn parameter_number(&self) -> Option<usize> {
        self.literal.trim().parse().ok().filter(|_| self.opcode == "parameter")
    }

    /// The element that a `get-tuple-element` takes.
    fn tuple_index(&self) -> Option<usize> {
        self.attributes.get("index").filter(|_| self.opcode == "get-tuple-element")?.parse().ok()
    }

    fn fail<T>(&self, problem: impl fmt::Display) -> Result<T> {
        malformed(format!("line {}, {}: {problem}", self.line, self.name))
    }
}

impl<'a> Computation<'a> {
    pub fn find(&self, name: &str) -> Option<&Instruction<'a>> {
        self.instructions.iter().find(|instruction| instruction.name == name)
    }

    /// Rebuilds the list. `visit` gets each instruction with its operands renumbered, appends what
    /// is to replace it, and returns the index that its users are to use.
    fn rewrite(
        &mut self,
        mut visit: impl FnMut(&mut Vec<Instruction<'a>>, Instruction<'a>) -> usize,
    ) {
        let mut renumbered = Vec::with_capacity(self.instructions.len());
        for mut instruction in std::mem::take(&mut self.instructions) {
            instruction.operands.iter_mut().for_each(|operand| *operand = renumbered[*operand]);
            renumbered.push(visit(&mut self.instructions, instruction));
        }
        self.root = renumbered[self.root];
    }
}

/// Appends an instruction and returns its index.
fn append<'a>(list: &mut Vec<Instruction<'a>>, instruction: Instruction<'a>) -> usize {
    list.push(instruction);
    list.len() - 1
}

/// Text that [`HloModule::parse`] reads back, less the tables of stack frames.
impl fmt::Display for HloModule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "HloModule {}{}", self.name, self.attributes)?;
        for (index, computation) in self.computations.iter().enumerate() {
            writeln!(
                f,
                "\n{}{} {{",
                if index == self.entry { "ENTRY " } else { "" },
                computation.name
            )?;
            for (index, it) in computation.instructions.iter().enumerate() {
                let operands =
                    it.operands.iter().map(|&at| &computation.instructions[at].name).format(", ");
                let root = if index == computation.root { "ROOT " } else { "" };
                write!(
                    f,
                    "  {root}{} = {} {}({}{operands}){}",
                    it.name, it.shape, it.opcode, it.literal, it.attributes
                )?;
                it.sharding.iter().try_for_each(|sharding| write!(f, ", sharding={sharding}"))?;
                it.domain.iter().try_for_each(|domain| write!(f, ", domain={domain}"))?;
                writeln!(f)?;
            }
            writeln!(f, "}}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Attributes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(key, value)| write!(f, ", {key}={value}"))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(ty, None) => write!(f, "{ty}"),
            Self::Array(ty, Some(layout)) => write!(f, "{ty}{layout}"),
            Self::Tuple(elements) => write!(f, "({})", elements.iter().format(", ")),
        }
    }
}
