//! Runs of integer ops that JAX emits all the time, and the single ops that replace them.

use smallvec::smallvec;
use tpusim_ir::{BinaryOp, Comparison, DType, UnaryOp};

use super::{Definition, Graph, Slot, Slots};
use crate::fused::Element;

const IS_LESS: Element = Element::Compare { direction: Comparison::Lt, total_order: false };
const DIFFERS: Element = Element::Compare { direction: Comparison::Ne, total_order: false };

impl Graph {
    /// An operand that the op would only give back. These two are in every signed `%`.
    pub(super) fn unchanged(&self, element: Element, operands: &[Slot]) -> Option<Slot> {
        let is_implied = match (element, operands) {
            (DIFFERS, &[a, b]) => self[a].dtype == DType::Pred && self.splat_bits(b)? == 0,
            (Element::Binary(BinaryOp::And), &[a, b]) => {
                self.operands_of(a, IS_LESS)? == self.operands_of(b, DIFFERS)?
            }
            _ => false,
        };
        is_implied.then(|| operands[0])
    }

    /// A cheaper op with the same result, and its operands.
    pub(super) fn shorter(
        &self,
        element: Element,
        operands: &[Slot],
        dtype: DType,
    ) -> Option<(Element, Slots)> {
        match (element, operands) {
            (Element::Binary(BinaryOp::Xor), &[a, b]) if dtype == DType::U32 => {
                let (x, distance) = self.rotation(b)?;
                Some((Element::XorRotated(distance), smallvec![a, x]))
            }
            (Element::Binary(op @ (BinaryOp::Divide | BinaryOp::Remainder)), &[a, b])
                if dtype.is_integer() && dtype.bits() <= 32 =>
            {
                let divisor = self
                    .splat_bits(b)
                    .filter(|&bits| bits.is_power_of_two() && bits < 1 << (dtype.bits() - 1))?;
                Some((Element::ByPowerOfTwo(op, divisor.ilog2()), smallvec![a]))
            }
            (Element::Select, &[test, moved, x]) if dtype == DType::S32 => {
                self.wrapped(test, moved, x).or_else(|| self.floored(test, moved, x))
            }
            _ => None,
        }
    }

    /// Every index passes through `x < 0 ? x + size : x`, so that negative ones count from the end,
    /// and so does every remainder.
    fn wrapped(&self, test: Slot, moved: Slot, x: Slot) -> Option<(Element, Slots)> {
        let [tested, zero] = self.operands_of(test, IS_LESS)?;
        let [added, size] = self.operands_of(moved, Element::Binary(BinaryOp::Add))?;
        if tested != x || added != x || self.splat_bits(zero)? != 0 {
            return None;
        }
        Some(match self.divided(x, BinaryOp::Remainder) {
            Some((whole, power)) if self.splat_bits(size) == Some(1 << power) => {
                (Element::ByPowerOfTwo(BinaryOp::And, power), smallvec![whole])
            }
            _ => (Element::AddIfNegative, smallvec![x, size]),
        })
    }

    /// `//` takes one from a quotient that is inexact, and whose operands' signs differ.
    fn floored(&self, test: Slot, moved: Slot, quotient: Slot) -> Option<(Element, Slots)> {
        let (x, power) = self.divided(quotient, BinaryOp::Divide)?;
        let before = |slot: Slot, element: Element, bits: u128| {
            let [first, second] = self.operands_of(slot, element)?;
            (self.splat_bits(second)? == bits).then_some(first)
        };
        let [is_opposite, is_inexact] = self.operands_of(test, Element::Binary(BinaryOp::And))?;
        let sign = self.definition(before(is_opposite, DIFFERS, 1)?);
        (matches!(*sign, Definition::Single(Element::Unary(UnaryOp::Sign), of) if of == x)
            && self.divided(before(is_inexact, DIFFERS, 0)?, BinaryOp::Remainder)? == (x, power)
            && before(moved, Element::Binary(BinaryOp::Subtract), 1)? == quotient)
            .then(|| (Element::ByPowerOfTwo(BinaryOp::ShiftRightArithmetic, power), smallvec![x]))
    }

    /// What was divided, and by which power of two.
    fn divided(&self, slot: Slot, wanted: BinaryOp) -> Option<(Slot, u32)> {
        match *self.definition(slot) {
            Definition::Single(Element::ByPowerOfTwo(op, power), x) if op == wanted => {
                Some((x, power))
            }
            _ => None,
        }
    }

    /// Recognizes `(x << n) | (x >> (32 - n))`, of which Threefry is made.
    fn rotation(&self, slot: Slot) -> Option<(Slot, u32)> {
        let [left, right] = self.operands_of(slot, Element::Binary(BinaryOp::Or))?;
        let [x, up] = self.operands_of(left, Element::Binary(BinaryOp::ShiftLeft))?;
        let [same, down] = self.operands_of(right, Element::Binary(BinaryOp::ShiftRightLogical))?;
        let (up, down) = (self.splat_bits(up)?, self.splat_bits(down)?);
        (x == same && up + down == 32).then_some((x, up as u32))
    }

    fn operands_of(&self, slot: Slot, wanted: Element) -> Option<[Slot; 2]> {
        match *self.definition(slot) {
            Definition::Pair(element, operands) if element == wanted => Some(operands),
            _ => None,
        }
    }

    fn splat_bits(&self, slot: Slot) -> Option<u128> {
        if let Definition::Splat(bits) = *self.definition(slot) { Some(bits) } else { None }
    }
}
