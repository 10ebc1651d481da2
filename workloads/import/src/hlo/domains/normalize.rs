//! Gives each instruction the sharding of its domain, so that the fences can go.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::XlaSharding;

use super::{Domain, DomainKind, Domains, Side};
use crate::error::Result;
use crate::hlo::{Computation, Instruction, Shape, append};

/// The device of a tuple's array that no user has placed.
const UNKNOWN: XlaSharding = XlaSharding::Maximal(-2);

impl Computation<'_> {
    /// Gives instructions without a sharding their domain's. One that has a sharding keeps it.
    pub(super) fn normalize_shardings(&mut self) -> Result<()> {
        let kind = DomainKind::Sharding;
        let mut shardings = self.domain_shardings()?;
        let mut users = vec![Vec::new(); shardings.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction.operands.iter().for_each(|&operand| users[operand].push(index));
        }
        let mut filled = Vec::new();
        for index in (0..shardings.len()).rev() {
            let instruction = &self.instructions[index];
            let Some(sharding) = shardings[index]
                .take()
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

    /// For each instruction, what its domain's fences say, or else its other instructions.
    fn domain_shardings(&self) -> Result<Vec<Option<XlaSharding>>> {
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
        let sharding = |root| match domains.sides.get(root).or(common.get(root)) {
            Some(Side::Sharding(sharding)) => sharding.clone(),
            _ => None,
        };
        Ok(roots.iter().map(sharding).collect())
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
            let wrapped = Shape::Tuple(vec![shape.clone()]);
            let tuple = Instruction::new(format!("{name}.tuple"), "tuple", wrapped, vec![fence]);
            let tuple = append(list, tuple);
            let element = Instruction::tuple_element(format!("{name}.element"), shape, tuple, "0");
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
