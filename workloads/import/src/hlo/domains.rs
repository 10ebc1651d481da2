//! Domains: `domain` instructions fence off the parts of a computation that share a sharding, so
//! that passes may add instructions inside without knowing of shardings. Removing the fences gives
//! each such instruction the sharding of its part.

use std::fmt;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::XlaSharding;

use super::parse::{field, unquote};
use super::{Computation, HloModule, Instruction, Shape, append};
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

/// The device of a tuple's array that no user has placed.
const UNKNOWN: XlaSharding = XlaSharding::Maximal(-2);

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
            Self::OpName => {
                let name = instruction
                    .attributes
                    .get("metadata")
                    .and_then(|text| field(text, "op_name", b' '));
                Side::OpName(unquote(name.unwrap_or("")))
            }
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
                        *operand = *fences.entry((*operand, user.clone())).or_insert_with(|| {
                            let name = format!("{}.domain.{}", list[*operand].name, list.len());
                            let fence = Instruction::new(
                                name,
                                "domain",
                                list[*operand].shape.clone(),
                                vec![*operand],
                            );
                            append(
                                list,
                                Instruction {
                                    domain: Some(Domain {
                                        kind,
                                        user: user.clone(),
                                        operand: side,
                                    }),
                                    ..fence
                                },
                            )
                        });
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
                let Some(callee) = callee else { return append(list, call) };
                let mut copies = Vec::new();
                for instruction in &callee.instructions {
                    let number = instruction
                        .literal
                        .parse()
                        .ok()
                        .filter(|_| instruction.opcode == "parameter");
                    let copy = number
                        .and_then(|number: usize| call.operands.get(number).copied())
                        .unwrap_or_else(|| {
                            let name = format!("{}.{}", call.name, instruction.name).into();
                            let operands = instruction
                                .operands
                                .iter()
                                .map(|&operand| copies[operand])
                                .collect();
                            append(list, Instruction { name, operands, ..instruction.clone() })
                        });
                    copies.push(copy);
                }
                copies[callee.root]
            });
        }
        self.isolate_domains(DomainKind::Sharding);
        Ok(())
    }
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

    /// Gives instructions without a sharding their domain's. One that has a sharding keeps it.
    fn normalize_shardings(&mut self) -> Result<()> {
        let kind = DomainKind::Sharding;
        let mut domains = Domains::find(self, kind)?;
        let roots = (0..self.instructions.len()).map(|index| domains.root(index)).collect_vec();
        let mut common = FxHashMap::<usize, Side>::default();
        for (instruction, root) in self
            .instructions
            .iter()
            .zip(&roots)
            .filter(|(it, root)| it.sharding.is_some() && !domains.sides.contains_key(root))
        {
            let (side, name) = (kind.side(instruction), &instruction.name);
            let known = common.entry(*root).or_insert_with(|| side.clone());
            if *known != side {
                return instruction
                    .fail(format!("Sharding mismatch at instruction {name} : {known} vs {side}"));
            }
        }
        let sharding_of =
            |index: usize| match domains.sides.get(&roots[index]).or(common.get(&roots[index])) {
                Some(Side::Sharding(sharding)) => sharding.clone(),
                _ => None,
            };
        let mut users = vec![Vec::new(); roots.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.operands.iter().for_each(|&operand| users[operand].push(index));
        }
        let mut filled = Vec::new();
        for index in (0..roots.len()).rev() {
            let instruction = &self.instructions[index];
            let Some(sharding) = sharding_of(index)
                .filter(|_| instruction.sharding.is_none() && kind.of(instruction).is_none())
            else {
                continue;
            };
            let leaves = match sharding {
                XlaSharding::Tuple(leaves) => self.leaves_from_users(index, &users[index], leaves),
                single => Some(vec![single; instruction.shape.leaf_count()]),
            };
            let is_tuple = matches!(instruction.shape, Shape::Tuple(_));
            self.instructions[index].sharding = leaves.and_then(|mut leaves| {
                if is_tuple { Some(XlaSharding::Tuple(leaves)) } else { leaves.pop() }
            });
            filled.push(index);
        }
        for index in filled {
            let instruction = &mut self.instructions[index];
            if instruction.opcode != "parameter" {
                instruction.sharding.take_if(
                    |it| matches!(it, XlaSharding::Tuple(leaves) if leaves.contains(&UNKNOWN)),
                );
            }
        }
        self.keep_pass_through_shardings();
        Ok(())
    }

    /// In a domain of mixed shardings, each array goes where its users want it.
    fn leaves_from_users(
        &self,
        index: usize,
        users: &[usize],
        domain: Vec<XlaSharding>,
    ) -> Option<Vec<XlaSharding>> {
        let shape = &self.instructions[index].shape;
        if users.is_empty()
            || users.iter().any(|&user| DomainKind::Sharding.of(&self.instructions[user]).is_some())
        {
            return (domain.len() == shape.leaf_count()).then_some(domain);
        }
        let mut leaves = vec![UNKNOWN; shape.leaf_count()];
        for user in users.iter().map(|&user| &self.instructions[user]) {
            let Some(sharding) = &user.sharding else { continue };
            let (ours, theirs) = match user.tuple_index() {
                Some(element) => (shape.element(element)?.1, 0),
                None if user.opcode == "tuple" => (
                    0..leaves.len(),
                    user.shape.element(user.operands.iter().position(|&it| it == index)?)?.1.start,
                ),
                None => (0..leaves.len(), 0),
            };
            for (leaf, wanted) in
                leaves[ours].iter_mut().zip((theirs..).map_while(|at| sharding.leaf(at)))
            {
                if *leaf == UNKNOWN {
                    *leaf = wanted.clone();
                } else if *wanted != UNKNOWN && leaf != wanted {
                    return None;
                }
            }
        }
        leaves.iter().any(|leaf| *leaf != UNKNOWN).then_some(leaves)
    }

    /// A domain with no instructions would lose its sharding, so it gets two that change nothing.
    fn keep_pass_through_shardings(&mut self) {
        fn carry(list: &mut Vec<Instruction>, fence: usize) -> usize {
            let Some(Domain { user: Side::Sharding(Some(sharding)), .. }) =
                list[fence].domain.clone()
            else {
                return fence;
            };
            let (shape, name) =
                (list[fence].shape.clone(), format!("{}.{}", list[fence].name, list.len()));
            let tuple = append(
                list,
                Instruction::new(
                    format!("{name}.tuple"),
                    "tuple",
                    Shape::Tuple(vec![shape.clone()]),
                    vec![fence],
                ),
            );
            let mut element = Instruction::new(
                format!("{name}.element"),
                "get-tuple-element",
                shape,
                vec![tuple],
            );
            element.attributes.0.push(("index", "0".into()));
            append(list, Instruction { sharding: Some(sharding), ..element })
        }
        self.rewrite(|list, mut instruction| {
            if DomainKind::Sharding.of(&instruction).is_some() {
                instruction.operands[0] = carry(list, instruction.operands[0]);
            }
            append(list, instruction)
        });
        self.root = carry(&mut self.instructions, self.root);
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
