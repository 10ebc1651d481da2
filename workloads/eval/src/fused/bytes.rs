//! Fusions in which every value is a byte: they stay bytes, four times as many to a vector.
#![allow(unsafe_code)]

use tpusim_ir::{BinaryOp, Comparison, DType, UnaryOp};

use super::Element;
use super::compile::{Compiler, Register};
use super::machine::{Kernel, kernel};

impl Element {
    /// Whether [`Compiler::of_bytes`] can do it. `from` is the type of its last operand.
    pub(crate) fn suits_bytes(self, from: DType, to: DType) -> bool {
        use BinaryOp::{Divide, Power, Remainder};
        let is_byte = |dtype| matches!(dtype, DType::Pred | DType::S8 | DType::U8);
        let has_loop = match self {
            Self::Unary(op) => matches!(op, UnaryOp::Not | UnaryOp::Negate),
            Self::Binary(op) => !matches!(op, Divide | Power | Remainder),
            Self::Compare { .. } | Self::Select | Self::Convert => true,
            _ => false,
        };
        has_loop && is_byte(from) && is_byte(to)
    }
}

impl Compiler {
    /// A stored `pred` may be any byte; a computed one is 0 or 1.
    pub(super) fn byte(&mut self, x: Register, dtype: DType) -> Register {
        if dtype == DType::Pred { self.emit(kernel!(|x: u8| x.min(1)), &[x], 1) } else { x }
    }

    pub(super) fn apply_to_bytes(
        &mut self,
        element: Element,
        operands: &[Register],
        from: DType,
        to: DType,
    ) -> Register {
        if let Element::Binary(op) = element
            && let Some(distance @ 0..8) = self.constant_bits(operands[1])
            && let Some(kernel) = shift_all(op)
        {
            return self.emit_with(kernel, &operands[..1], 1, distance as u64);
        }
        let kernel = match element {
            Element::Convert => return self.byte(operands[0], to),
            Element::Unary(UnaryOp::Not) if to == DType::Pred => kernel!(|x: u8| x ^ 1),
            Element::Unary(UnaryOp::Not) => kernel!(|x: u8| !x),
            Element::Unary(_) => kernel!(|x: u8| x.wrapping_neg()),
            Element::Binary(op) => binary(op, from),
            Element::Compare { direction, .. } => compare(direction, from == DType::S8),
            _ => kernel!(|test: u8, a: u8, b: u8| a ^ ((a ^ b) & test.wrapping_sub(1))),
        };
        let is_reversed =
            matches!(element, Element::Compare { direction: Comparison::Gt | Comparison::Ge, .. });
        if is_reversed {
            self.emit(kernel, &[operands[1], operands[0]], 1)
        } else {
            self.emit(kernel, operands, 1)
        }
    }
}

fn binary(op: BinaryOp, dtype: DType) -> Kernel {
    use BinaryOp::*;
    match (op, dtype) {
        (Or, _) | (Add, DType::Pred) => kernel!(|a: u8, b: u8| a | b),
        (Add, _) => kernel!(|a: u8, b: u8| a.wrapping_add(b)),
        (Subtract, _) => kernel!(|a: u8, b: u8| a.wrapping_sub(b)),
        (Multiply, _) => kernel!(|a: u8, b: u8| a.wrapping_mul(b)),
        (And, _) => kernel!(|a: u8, b: u8| a & b),
        (Xor, _) => kernel!(|a: u8, b: u8| a ^ b),
        (Maximum, DType::S8) => kernel!(|a: i8, b: i8| a.max(b)),
        (Maximum, _) => kernel!(|a: u8, b: u8| a.max(b)),
        (Minimum, DType::S8) => kernel!(|a: i8, b: i8| a.min(b)),
        (Minimum, _) => kernel!(|a: u8, b: u8| a.min(b)),
        // Processors shift each element by its own amount only if it is a word.
        (ShiftLeft, _) => kernel!(|a: u8, b: u8| (u32::from(a) << b.min(8)) as u8),
        (ShiftRightLogical, _) => kernel!(|a: u8, b: u8| (u32::from(a) >> b.min(8)) as u8),
        _ => kernel!(|a: i8, b: u8| (i32::from(a) >> b.min(8)) as i8),
    }
}

/// The immediate is the distance, which is less than 8.
fn shift_all(op: BinaryOp) -> Option<Kernel> {
    Some(match op {
        BinaryOp::ShiftLeft => kernel!(distance; |a: u8| a << (distance & 7)),
        BinaryOp::ShiftRightLogical => kernel!(distance; |a: u8| a >> (distance & 7)),
        BinaryOp::ShiftRightArithmetic => kernel!(distance; |a: i8| a >> (distance & 7)),
        _ => return None,
    })
}

/// `Gt` and `Ge` expect their operands turned round.
fn compare(direction: Comparison, is_signed: bool) -> Kernel {
    use Comparison::*;
    match (direction, is_signed) {
        (Eq, _) => kernel!(|a: u8, b: u8| u8::from(a == b)),
        (Ne, _) => kernel!(|a: u8, b: u8| u8::from(a != b)),
        (Lt | Gt, true) => kernel!(|a: i8, b: i8| u8::from(a < b)),
        (Lt | Gt, false) => kernel!(|a: u8, b: u8| u8::from(a < b)),
        (Le | Ge, true) => kernel!(|a: i8, b: i8| u8::from(a <= b)),
        (Le | Ge, false) => kernel!(|a: u8, b: u8| u8::from(a <= b)),
    }
}
