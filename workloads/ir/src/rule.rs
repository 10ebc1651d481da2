//! Sharding rules: an op described as an einsum, so that one algorithm can shard them all.
//!
//! Each dimension of each operand and result is a product of *factors*. Cutting a factor along a
//! mesh axis cuts every dimension that has it.

mod indexing;
mod ops;
mod reshape;

use std::fmt;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::TensorType;

/// An op's factors. Its *tensors* are its operands followed by its results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    pub factors: SmallVec<[Factor; 6]>,
    /// Ordered by tensor, then by dimension, then from a dimension's major factor to its minor.
    pub links: SmallVec<[Link; 12]>,
    pub operand_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor {
    pub size: usize,
    pub kind: FactorKind,
}

/// What it takes to run an op with a factor cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FactorKind {
    /// Nothing.
    PassThrough,
    /// The partial results must be combined.
    Reduction,
    /// Neighbours must exchange the edges of their tiles.
    Permutation,
    /// It cannot be done, though shardings still propagate along the factor.
    Whole,
    /// It cannot be done, and shardings do not propagate along the factor.
    Blocked,
}

/// Says that a factor is part of a tensor's dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    pub tensor: u32,
    pub dim: u32,
    pub factor: u32,
}

impl Rule {
    /// Ties the same dimension of each of `tensors` tensors, the last of which is the one result.
    pub fn identity(dims: &[usize], tensors: usize) -> Self {
        let mut rule = Self { operand_count: tensors - 1, ..Self::default() };
        let kind = FactorKind::PassThrough;
        rule.factors.extend(dims.iter().map(|&size| Factor { size, kind }));
        for tensor in 0..tensors as u32 {
            rule.links.extend((0..dims.len() as u32).map(|dim| Link { tensor, dim, factor: dim }));
        }
        rule
    }

    /// Reads `"bs(kg)d,btkd->bskgt"`: a letter for each factor, and brackets round a dimension of
    /// several. The factors in `whole` cannot be cut; any other that no result has is a reduction.
    /// Also returns each factor's letter.
    pub fn einsum(
        text: &str,
        whole: &str,
        types: &[&TensorType],
    ) -> Result<(Self, Vec<char>), String> {
        let problem = |what: &str| format!("the rule `{text}` {what}");
        let (operands, results) = text.split_once("->").ok_or_else(|| problem("has no `->`"))?;
        let terms = operands.split(',').chain(results.split(',')).collect_vec();
        let mut letters = Vec::with_capacity(8);
        for letter in text.chars().filter(char::is_ascii_alphabetic) {
            letters.extend((!letters.contains(&letter)).then_some(letter));
        }
        let mut rule = Self { operand_count: operands.split(',').count(), ..Self::default() };
        if terms.len() != types.len() {
            return Err(problem("does not have a term for each operand and result"));
        }
        for (tensor, term) in terms.iter().enumerate() {
            let (mut dim, mut bracketed) = (0, false);
            for letter in term.chars().filter(|letter| !letter.is_whitespace()) {
                bracketed = letter == '(' || (bracketed && letter != ')');
                if let Some(factor) = letters.iter().position(|&known| known == letter) {
                    rule.links.push(Link { tensor: tensor as u32, dim, factor: factor as u32 });
                }
                dim += u32::from(!bracketed);
            }
            if dim as usize != types[tensor].rank() {
                return Err(problem(&format!("does not suit {}", types[tensor])));
            }
        }
        let sizes = rule.solve_sizes(letters.len(), types);
        for (&letter, size) in letters.iter().zip(sizes) {
            let kind = match (whole.contains(letter), results.contains(letter)) {
                (true, _) => FactorKind::Whole,
                (false, true) => FactorKind::PassThrough,
                (false, false) => FactorKind::Reduction,
            };
            let size = size.ok_or_else(|| problem(&format!("leaves the size of {letter} open")))?;
            rule.factors.push(Factor { size, kind });
        }
        Ok((rule, letters))
    }

    /// The links of each dimension in turn.
    pub fn dimensions(&self) -> impl Iterator<Item = &[Link]> {
        self.links.chunk_by(|a, b| (a.tensor, a.dim) == (b.tensor, b.dim))
    }

    /// A dimension with one factor of unknown size gives that size.
    fn solve_sizes(&self, count: usize, types: &[&TensorType]) -> Vec<Option<usize>> {
        let mut sizes = vec![None; count];
        for links in (0..2).flat_map(|_| self.dimensions()) {
            let factors = links.iter().map(|link| link.factor as usize);
            let known: usize = factors.clone().filter_map(|factor| sizes[factor]).product();
            if let Ok(factor) = factors.filter(|&factor| sizes[factor].is_none()).exactly_one() {
                let extent = types[links[0].tensor as usize].dims[links[0].dim as usize];
                sizes[factor] = Some(extent / known.max(1));
            }
        }
        sizes
    }

    /// Adds a factor that is part of each of `places`: a tensor and its dimension.
    fn add(
        &mut self,
        size: usize,
        kind: FactorKind,
        places: impl IntoIterator<Item = (usize, usize)>,
    ) {
        let factor = self.factors.len() as u32;
        self.factors.push(Factor { size, kind });
        for (tensor, dim) in places {
            self.links.push(Link { tensor: tensor as u32, dim: dim as u32, factor });
        }
    }
}

/// `(a, c), (c, b) -> (a, b) a=8 b=4 c=2:Reduction`
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = |factor: u32| char::from(b'a' + (factor % 26) as u8);
        let dimension = |links: &[Link]| links.iter().map(|link| letter(link.factor)).join("");
        let tensor = |links: &[Link]| {
            format!("({})", links.chunk_by(|a, b| a.dim == b.dim).map(dimension).format(", "))
        };
        let side =
            |links: &[Link]| links.chunk_by(|a, b| a.tensor == b.tensor).map(tensor).join(", ");
        let split = self.links.partition_point(|link| (link.tensor as usize) < self.operand_count);
        write!(f, "{} -> {}", side(&self.links[..split]), side(&self.links[split..]))?;
        for (index, factor) in self.factors.iter().enumerate() {
            write!(f, " {}={}", letter(index as u32), factor.size)?;
            if factor.kind != FactorKind::PassThrough {
                write!(f, ":{:?}", factor.kind)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Builder, DType, Dot, Value};

    fn rule_of(shapes: &[&[usize]], op: impl FnOnce(&mut Builder, &[Value]) -> Value) -> String {
        let mut builder = Builder::new("test");
        let types = shapes.iter().map(|dims| TensorType::new(DType::F32, dims));
        let operands = types.map(|ty| builder.parameter(ty)).collect_vec();
        let result = op(&mut builder, &operands);
        let module = builder.finish(&[result]);
        Rule::of(&module, module.ops.keys().next_back().unwrap()).unwrap().to_string()
    }

    #[test]
    fn a_matmul_reduces_its_contraction() {
        let (lhs_contracting, rhs_contracting) = ([1][..].into(), [0][..].into());
        let dot = Dot { lhs_contracting, rhs_contracting, ..Dot::default() };
        let rule = rule_of(&[&[8, 2], &[2, 4]], |b, x| b.dot(x[0], x[1], dot, DType::F32));
        assert_eq!(rule, "(a, c), (c, b) -> (a, b) a=8 b=4 c=2:Reduction");
    }

    #[test]
    fn a_reshape_shares_common_factors() {
        let rule = rule_of(&[&[8, 4]], |b, x| b.reshape(x[0], &[2, 16]));
        assert_eq!(rule, "(ab, c) -> (a, bc) a=2 b=4 c=4");
        let rule = rule_of(&[&[3, 2, 4]], |b, x| b.reshape(x[0], &[2, 3, 4]));
        assert_eq!(rule, "(a, d, e) -> (b, c, e) a=3:Whole b=2:Whole c=3:Whole d=2:Whole e=4");
    }

    #[test]
    fn einsum_text_solves_for_bracketed_factors() {
        let [q, k] = [&[32, 8][..], &[16, 4, 8]].map(|dims| TensorType::new(DType::F32, dims));
        let (rule, _) = Rule::einsum("(kg)d,tkd->(kg)d", "d", &[&q, &k, &q]).unwrap();
        assert_eq!(
            rule.to_string(),
            "(ab, c), (d, a, c) -> (ab, c) a=4 b=8 c=8:Whole d=16:Reduction"
        );
        assert!(Rule::einsum("a->a", "", &[&q, &q]).is_err());
    }
}
