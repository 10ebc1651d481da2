//! Domains: `domain` instructions fence off the parts of a computation that share a sharding, so
//! that passes may add instructions inside without knowing of shardings. Removing the fences gives
//! each such instruction the sharding of its part.

mod normalize;

use std::fmt;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::XlaSharding;

use super::fields::{field, unquote};
use super::{Computation, HloModule, Instruction, append};
use crate::error::Result;

/// What a `domain` instruction says of its two sides.
#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    pub kind: DomainKind,
    /// `entry=` in text.
    pub user: Side,
    /// `exit=` in text.
    pub operand: Side,
}

/// What instructions must share to be in one domain. Each kind ignores the fences of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DomainKind {
    Sharding,
    OpName,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// A tuple of equal shardings is stored as one of them.
    Sharding(Option<XlaSharding>),
    OpName(String),
}

impl DomainKind {
    pub const ALL: [Self; 2] = [Self::Sharding, Self::OpName];

    fn name(self) -> &'static str {
        match self {
            Self::Sharding => "sharding",
            Self::OpName => "opname",
        }
    }

    fn side(self, instruction: &Instruction) -> Side {
        match self {
            Self::Sharding => {
                Side::Sharding(instruction.sharding.as_ref().map(|it| it.collapsed().clone()))
            }
            Self::OpName => Side::OpName(unquote(instruction.op_name().unwrap_or(""))),
        }
    }

    fn of<'a>(self, instruction: &'a Instruction) -> Option<&'a Domain> {
        instruction.domain.as_ref().filter(|domain| domain.kind == self)
    }
}

impl Domain {
    pub(super) fn parse(text: &str) -> std::result::Result<Self, String> {
        let get = |key| field(text, key, b',').ok_or_else(|| format!("the domain has no `{key}`"));
        let name = unquote(get("kind")?);
        let kind = DomainKind::ALL.into_iter().find(|kind| kind.name() == name);
        let kind = kind.ok_or_else(|| format!("`{name}` is not a kind of domain"))?;
        let side = |text: &str| match (kind, text) {
            (DomainKind::OpName, _) => Ok(Side::OpName(unquote(text))),
            (DomainKind::Sharding, "{}") => Ok(Side::Sharding(None)),
            (DomainKind::Sharding, _) => {
                text.parse().map(|it: XlaSharding| Side::Sharding(Some(it.collapsed().clone())))
            }
        };
        Ok(Self { kind, user: side(get("entry")?)?, operand: side(get("exit")?)? })
    }
}

impl HloModule<'_> {
    /// Puts a fence on each edge whose ends differ and that has none. Returns whether it added any.
    pub fn isolate_domains(&mut self, kind: DomainKind) -> bool {
        let mut is_changed = false;
        for computation in &mut self.computations {
            let mut fences = FxHashMap::default();
            computation.rewrite(|list, mut instruction| {
                let (user, is_fence) = (kind.side(&instruction), instruction.domain.is_some());
                for operand in instruction.operands.iter_mut().filter(|_| !is_fence) {
                    let mut producer = &list[*operand];
                    while producer.domain.is_some() && kind.of(producer).is_none() {
                        producer = &list[producer.operands[0]];
                    }
                    let side = kind.side(producer);
                    if producer.domain.is_none() && side != user {
                        is_changed = true;
                        let domain = Domain { kind, user: user.clone(), operand: side };
                        let fence = fences.entry((*operand, user.clone()));
                        *operand = *fence.or_insert_with(|| append_fence(list, *operand, domain));
                    }
                }
                append(list, instruction)
            });
        }
        is_changed
    }

    /// Checks that all fences of a domain agree on it, for the given kinds or, if none, for all.
    pub fn verify_domains(&self, kinds: &[DomainKind]) -> Result<()> {
        let kinds = if kinds.is_empty() { &DomainKind::ALL } else { kinds };
        let mut pairs = self.computations.iter().cartesian_product(kinds);
        pairs.try_for_each(|(computation, &kind)| Domains::find(computation, kind).map(drop))
    }

    /// Verifies and normalizes each domain of a kind, then takes out its fences. Returns whether
    /// there were any: shardings may be filled in even if not.
    pub fn remove_domains(&mut self, kind: DomainKind) -> Result<bool> {
        self.computations
            .iter_mut()
            .try_fold(false, |is_changed, it| Ok(it.remove_domains(kind)? || is_changed))
    }

    /// Replaces each `call` with its computation's instructions, then redraws the sharding domains:
    /// fences between equal shardings go, and those that the new edges need come.
    pub fn inline_calls(&mut self) -> Result<()> {
        self.remove_domains(DomainKind::Sharding)?;
        for index in 0..self.computations.len() {
            let (callees, rest) = self.computations.split_at_mut(index);
            rest[0].rewrite(|list, call| {
                let name = call.attributes.get("to_apply").filter(|_| call.opcode == "call");
                let callee = callees
                    .iter()
                    .find(|it| Some(it.name) == name.map(|name| name.trim_start_matches('%')));
                match callee {
                    Some(callee) => append_body(list, &call, callee),
                    None => append(list, call),
                }
            });
        }
        self.isolate_domains(DomainKind::Sharding);
        Ok(())
    }
}

fn append_fence(list: &mut Vec<Instruction>, operand: usize, domain: Domain) -> usize {
    let name = format!("{}.domain.{}", list[operand].name, list.len());
    let fence = Instruction::new(name, "domain", list[operand].shape.clone(), vec![operand]);
    append(list, Instruction { domain: Some(domain), ..fence })
}

/// Appends a copy of `callee` that works on the call's operands, and returns its root.
fn append_body<'a>(
    list: &mut Vec<Instruction<'a>>,
    call: &Instruction,
    callee: &Computation<'a>,
) -> usize {
    let mut copies = Vec::with_capacity(callee.instructions.len());
    for instruction in &callee.instructions {
        let argument = instruction.parameter_number().and_then(|number| call.operands.get(number));
        let copy = argument.copied().unwrap_or_else(|| {
            let name = format!("{}.{}", call.name, instruction.name).into();
            let operands = instruction.operands.iter().map(|&operand| copies[operand]).collect();
            append(list, Instruction { name, operands, ..instruction.clone() })
        });
        copies.push(copy);
    }
    copies[callee.root]
}

/// One computation's domains of one kind. A fence is in its users' domain, and has a second node,
/// after those of the instructions, in its operand's.
struct Domains {
    parents: Vec<usize>,
    /// By the domain's root node. A domain without fences is absent.
    sides: FxHashMap<usize, Side>,
}

impl Domains {
    fn find(computation: &Computation, kind: DomainKind) -> Result<Self> {
        let count = computation.instructions.len();
        let mut domains = Self { parents: (0..2 * count).collect(), sides: FxHashMap::default() };
        for (index, instruction) in computation.instructions.iter().enumerate() {
            for &operand in &instruction.operands {
                let user = domains.root(if kind.of(instruction).is_some() {
                    count + index
                } else {
                    index
                });
                let operand = domains.root(operand);
                domains.parents[user] = operand;
            }
        }
        for (index, instruction) in computation.instructions.iter().enumerate() {
            let Some(fence) = kind.of(instruction) else { continue };
            for (node, side) in [(index, &fence.user), (count + index, &fence.operand)] {
                let root = domains.root(node);
                let known = domains.sides.entry(root).or_insert_with(|| side.clone());
                if known != side {
                    return instruction.fail(format!(
                        "Metadata mismatch at instruction {} : {known} vs {side}",
                        instruction.name
                    ));
                }
            }
        }
        Ok(domains)
    }

    fn root(&mut self, mut node: usize) -> usize {
        while self.parents[node] != node {
            self.parents[node] = self.parents[self.parents[node]];
            node = self.parents[node];
        }
        node
    }
}

impl Computation<'_> {
    pub(super) fn remove_domains(&mut self, kind: DomainKind) -> Result<bool> {
        match kind {
            DomainKind::Sharding => self.normalize_shardings()?,
            DomainKind::OpName => drop(Domains::find(self, kind)?),
        }
        let count = self.instructions.len();
        self.rewrite(
            |list, it| if kind.of(&it).is_some() { it.operands[0] } else { append(list, it) },
        );
        Ok(self.instructions.len() < count)
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{kind={:?}, entry={}, exit={}}}", self.kind.name(), self.user, self.operand)
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sharding(Some(sharding)) => write!(f, "{sharding}"),
            Self::Sharding(None) => write!(f, "{{}}"),
            Self::OpName(name) => write!(f, "{name:?}"),
        }
    }
}
