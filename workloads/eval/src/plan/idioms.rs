//! Runs of integer ops that JAX emits all the time, and the single ops that replace them.

use smallvec::smallvec;
use tpusim_ir::{BinaryOp, Comparison, DType};

use super::{Definition, Graph, Slot, Slots};
use crate::fused::Element;

impl Graph {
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
            // Every index passes through this, so that negative ones count from the end.
            (Element::Select, &[test, wrapped, x]) if dtype == DType::S32 => {
                let [tested, zero] = self.operands_of(
                    test,
                    Element::Compare { direction: Comparison::Lt, total_order: false },
                )?;
                let [added, size] = self.operands_of(wrapped, Element::Binary(BinaryOp::Add))?;
                (tested == x && added == x && self.splat_bits(zero)? == 0)
                    .then(|| (Element::AddIfNegative, smallvec![x, size]))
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
