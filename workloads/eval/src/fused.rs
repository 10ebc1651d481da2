//! Fused elementwise kernels, with at most one reduction at their end.
//!
//! There is no machine-code compiler. A [`Fusion`] is a short program for a register machine whose
//! registers are blocks that fit the first-level cache, and whose instructions are precompiled
//! vector loops. Operands are read through their strides, so a chain of ops passes over memory once.

mod bytes;
mod compile;
mod complex;
mod convert;
mod kernels;
mod machine;
mod math;
mod monoid;
mod narrow;
mod nest;
mod stream;
mod sweep;
mod tape;

use std::sync::OnceLock;

use smallvec::SmallVec;
use tpusim_ir::{BinaryOp, Comparison, DType, Dims, UnaryOp};

pub(crate) use self::compile::{Compiler, Register};
pub(crate) use self::complex::divide as divide_complex;
pub(crate) use self::kernels::class;
use self::machine::Instruction;
pub(crate) use self::monoid::Monoid;
pub(crate) use self::narrow::round_to_bf16;
use self::nest::Schedule;
pub(crate) use self::tape::{Array, Counter, Tape};
use crate::error::Result;
use crate::tensor::Tensor;

/// An op whose result depends, at each position, on its operands at that position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare {
        direction: Comparison,
        total_order: bool,
    },
    Select,
    Convert,
    /// Between types of one size that are their own classes.
    Bitcast,
    /// Exponent bits, then mantissa bits.
    ReducePrecision([u32; 2]),
    Erf,
    /// `a ^ b.rotate_left(distance)` on `u32`.
    XorRotated(u32),
    /// `if a < 0 { a + b } else { a }` on `s32`.
    AddIfNegative,
    /// The quotient or the remainder of an integer of up to 32 bits divided by 2 to this power.
    /// `ShiftRightArithmetic` and `And` stand for those that round down.
    ByPowerOfTwo(BinaryOp, u32),
}

/// Where a fusion's leaf comes from. Dimensions of size 1 are never counted.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// The next operand, with the fusion's dimension for each of its own.
    Operand(Dims),
    /// The index along a dimension, as a `u32`. These follow the operands.
    Index(usize),
}

pub(crate) struct Reduction {
    pub(crate) monoid: Monoid,
    /// Among the fusion's dimensions.
    pub(crate) dimensions: Dims,
}

pub(crate) struct Fusion {
    /// The extents that are not 1.
    dims: Dims,
    code: Code,
    reduction: Option<Reduction>,
    /// Of the stores, then of the reduction.
    result_shapes: Vec<Dims>,
    schedules: [OnceLock<Box<Schedule>>; 3],
}

#[derive(Default)]
struct Code {
    instructions: Vec<Instruction>,
    sources: Vec<(Source, DType)>,
    stores: Vec<DType>,
    /// Where each constant's chunk starts in `constant_chunks`.
    constants: Vec<usize>,
    constant_chunks: Vec<u128>,
    temporaries: usize,
    /// The port that the reduction reads.
    reduced: Option<usize>,
    /// For each source and each store, whether the store comes after the source's last use.
    free_for: Vec<SmallVec<[bool; 8]>>,
    /// The size of the largest element.
    widest: usize,
}

impl Fusion {
    pub(crate) fn new(
        compiler: Compiler,
        dims: Dims,
        stores: &[(Register, DType)],
        reduction: Option<(Register, Reduction)>,
        result_shapes: Vec<Dims>,
    ) -> Self {
        let (reduced, reduction) = reduction.unzip();
        Self {
            code: compiler.finish(stores, reduced, dims.is_empty()),
            dims,
            reduction,
            result_shapes,
            schedules: Default::default(),
        }
    }
}

/// The extents that are not 1.
pub(crate) fn squeezed(shape: &[usize]) -> Dims {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// Applies one op to tensors that have the last one's shape, or are scalars.
pub(crate) fn apply(element: Element, operands: &[&Tensor], dtype: DType) -> Result<Tensor> {
    let last = operands[operands.len() - 1];
    let mut compiler = Compiler::default();
    let source = |operand: &&Tensor| {
        compiler
            .source(Source::Operand((0..squeezed(operand.shape()).len()).collect()), operand.dtype)
    };
    let registers: SmallVec<[_; 3]> = operands.iter().map(source).collect();
    let result = compiler.apply(element, &registers, last.dtype, dtype)?;
    let fusion = Fusion::new(
        compiler,
        squeezed(last.shape()),
        &[(result, dtype)],
        None,
        vec![last.shape().into()],
    );
    let (mut operands, mut results): (Vec<_>, _) =
        (operands.iter().copied().cloned().collect(), Vec::new());
    fusion.run(&mut operands, &mut results)?;
    Ok(results.swap_remove(0))
}

/// The numbers below `count`, which is at least 2.
pub(crate) fn iota(dtype: DType, count: usize) -> Result<Tensor> {
    let mut compiler = Compiler::default();
    let index = compiler.source(Source::Index(0), DType::U32);
    let result = compiler.apply(Element::Convert, &[index], DType::U32, dtype)?;
    let (dims, mut results) = (Dims::from_slice(&[count]), Vec::new());
    Fusion::new(compiler, dims.clone(), &[(result, dtype)], None, vec![dims])
        .run(&mut [], &mut results)?;
    Ok(results.swap_remove(0))
}
