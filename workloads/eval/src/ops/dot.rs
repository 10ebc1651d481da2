//! `dot_general`, with the rounding of a TPU's matrix unit.

mod dense;
mod remat;

use std::sync::Arc;

use tpusim_ir::{BinaryOp, DType, Dims, Dot, Precision, TensorType, UnaryOp};

pub(crate) use self::dense::Dense;
use self::dense::Places;
pub(super) use self::dense::multiply_into;
pub(super) use self::remat::Recomputed;
use super::Lowering;
use crate::error::Result;
use crate::fused::{Element, Monoid, class, squeezed};
use crate::matmul::Encoding;
use crate::plan::{Role, Slot};

/// How much of its `f32` operands a product sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Passes {
    /// The nearest bf16 of each.
    One,
    /// Two bf16 pieces of each, without the product of the two small pieces.
    Three,
    /// All 24 bits: six passes differ from `f32` by less than the order of summation does.
    Exact,
}

/// One product to lower. Its dimensions are the batches, then each operand's free ones.
#[derive(Clone)]
pub(super) struct Contraction {
    pub(super) numbers: Dot,
    pub(super) passes: Passes,
    /// The order in which the result's dimensions should lie in memory, if not their own.
    pub(super) order: Option<Dims>,
}

impl Lowering<'_> {
    pub(super) fn passes(&self, precision: Precision) -> Passes {
        match precision {
            Precision::Default if self.is_tpu() => Passes::One,
            Precision::High if self.is_tpu() => Passes::Three,
            _ => Passes::Exact,
        }
    }

    pub(super) fn dot_general(
        &mut self,
        lhs: Slot,
        rhs: Slot,
        numbers: &Dot,
        ty: TensorType,
        order: Option<&Dims>,
    ) -> Result<Slot> {
        let passes = self.dot_passes(lhs, rhs, numbers);
        self.contract(
            [lhs, rhs],
            &Contraction { numbers: numbers.clone(), passes, order: order.cloned() },
            ty.dtype,
        )
    }

    pub(super) fn dot_passes(&self, lhs: Slot, rhs: Slot, numbers: &Dot) -> Passes {
        match numbers.algorithm {
            Some(algorithm) => match (algorithm.lhs_type, algorithm.primitive_operation_count) {
                (Some(DType::Bf16), 1) => Passes::One,
                (Some(DType::Bf16), 3) => Passes::Three,
                _ => Passes::Exact,
            },
            // XLA gives these to the vector unit, which works in f32.
            None if self.is_vector_product(lhs, rhs, numbers) => Passes::Exact,
            None => self.passes(numbers.precision),
        }
    }

    /// Whether there is only one row, one column or one term.
    fn is_vector_product(&self, lhs: Slot, rhs: Slot, numbers: &Dot) -> bool {
        let (lhs, rhs) = (&self.graph[lhs], &self.graph[rhs]);
        let single =
            |ty: &TensorType, dimensions: &[usize]| dimensions.iter().all(|&dim| ty.dims[dim] == 1);
        single(lhs, &numbers.lhs_free(lhs.rank()))
            || single(rhs, &numbers.rhs_free(rhs.rank()))
            || single(lhs, &numbers.lhs_contracting)
    }

    pub(super) fn contract(
        &mut self,
        operands: [Slot; 2],
        contraction: &Contraction,
        dtype: DType,
    ) -> Result<Slot> {
        let types = [self.graph[operands[0]].dtype, self.graph[operands[1]].dtype, dtype];
        let result = if types.iter().any(|dtype| dtype.is_complex()) {
            self.contract_complex(
                operands,
                contraction,
                if types.contains(&DType::C128) { DType::C128 } else { DType::C64 },
            )?
        } else if contraction.passes == Passes::Three
            && types[..2].contains(&DType::F32)
            && !types.contains(&DType::F64)
        {
            self.three_passes(operands, contraction)?
        } else {
            let sums = types
                .map(class)
                .into_iter()
                .max_by_key(|class| (class.is_float(), class.bits()))
                .unwrap_or(dtype);
            self.contract_real(operands, contraction, sums)?
        };
        self.graph.convert(result, dtype)
    }

    fn contract_complex(
        &mut self,
        operands: [Slot; 2],
        contraction: &Contraction,
        dtype: DType,
    ) -> Result<Slot> {
        let ([a, b], [c, d]) = (self.graph.parts(operands[0])?, self.graph.parts(operands[1])?);
        let mut product = |x, y| self.contract([x, y], contraction, dtype.real());
        let (ac, bd, ad, bc) = (product(a, c)?, product(b, d)?, product(a, d)?, product(b, c)?);
        let real = self.graph.binary(BinaryOp::Subtract, ac, bd)?;
        let imaginary = self.graph.binary(BinaryOp::Add, ad, bc)?;
        self.graph.complex(real, imaginary)
    }

    /// The nearest bf16, as an `f32`, if `x` is an `f32`.
    pub(super) fn rounded(&mut self, x: Slot) -> Result<Slot> {
        if self.graph[x].dtype != DType::F32 {
            return Ok(x);
        }
        let narrow = self.graph.convert(x, DType::Bf16)?;
        self.graph.convert(narrow, DType::F32)
    }

    fn three_passes(&mut self, operands: [Slot; 2], contraction: &Contraction) -> Result<Slot> {
        let mut split = |x| -> Result<_> {
            let x = self.graph.convert(x, DType::F32)?;
            let high = self.rounded(x)?;
            Ok((high, self.graph.binary(BinaryOp::Subtract, x, high)?))
        };
        let ((a, a_rest), (b, b_rest)) = (split(operands[0])?, split(operands[1])?);
        let one_pass = Contraction { passes: Passes::One, ..contraction.clone() };
        let mut product = |x, y| self.contract_real([x, y], &one_pass, DType::F32);
        let (large, small, other) = (product(a, b)?, product(a, b_rest)?, product(a_rest, b)?);
        let correction = self.graph.binary(BinaryOp::Add, small, other)?;
        let sum = self.graph.binary(BinaryOp::Add, large, correction)?;
        // An infinity leaves a NaN as its small piece.
        let finite =
            self.graph.element(Element::Unary(UnaryOp::IsFinite), &[large], DType::Pred)?;
        self.graph.select(finite, sum, large)
    }

    fn contract_real(
        &mut self,
        mut operands: [Slot; 2],
        contraction: &Contraction,
        sums: DType,
    ) -> Result<Slot> {
        let places =
            Places::new(operands.map(|operand| &self.graph[operand]), &contraction.numbers);
        let ty = TensorType::new(sums, &places.dims[..places.rank]);
        if places.dims.contains(&0) {
            return Ok(self.graph.splat(ty, 0));
        }
        let rounds = contraction.passes == Passes::One && sums == DType::F32;
        let terms = &places.dims[places.rank..];
        let plain = sums == DType::F32
            && operands
                .iter()
                .all(|&operand| matches!(self.graph[operand].dtype, DType::F32 | DType::Bf16));
        let long = squeezed(terms).len() == 1 && terms.iter().any(|&terms| terms >= 32);
        let tiny = places
            .dims
            .iter()
            .try_fold(1usize, |count, &size| count.checked_mul(size))
            .is_some_and(|count| count <= 512);
        if tiny
            || (!(plain && long)
                && self.is_vector_product(operands[0], operands[1], &contraction.numbers))
        {
            return self.multiply_and_sum(operands, &places, rounds, sums);
        }
        let mut encodings =
            [if sums.bits() == 64 { Encoding::DoubleWord } else { Encoding::Word }; 2];
        for (operand, encoding) in operands.iter_mut().zip(&mut encodings) {
            match self.graph[*operand].dtype {
                DType::Bf16 if sums == DType::F32 => *encoding = Encoding::Bf16,
                DType::F32 if rounds => *encoding = Encoding::RoundedF32,
                _ => *operand = self.graph.convert(*operand, sums)?,
            }
        }
        let order = contraction.order.clone().unwrap_or_else(|| (0..places.rank).collect());
        let elements = [&self.graph[operands[0]], &self.graph[operands[1]], &ty];
        let pass = self.remat_pass(&places.dims, elements.map(TensorType::element_count));
        let dense = Arc::new(Dense { encodings, places, sums, order });
        Ok(self.graph.kernel_as(Role::Product(dense.clone()), &operands, ty, move |call| {
            remat::multiply(&dense, pass, call)
        }))
    }

    /// Runs a product as a fusion, where packing would cost as much as the product does.
    fn multiply_and_sum(
        &mut self,
        operands: [Slot; 2],
        places: &Places,
        rounds: bool,
        sums: DType,
    ) -> Result<Slot> {
        let mut factors = operands;
        for (factor, places_of) in factors.iter_mut().zip(&places.operands) {
            let spread = self.graph.broadcast(*factor, &places.dims, places_of);
            let spread = if rounds { self.rounded(spread)? } else { spread };
            *factor = self.graph.convert(spread, sums)?;
        }
        let terms = self.graph.binary(BinaryOp::Multiply, factors[0], factors[1])?;
        self.graph.reduce(
            Monoid::sum(sums),
            terms,
            &(places.rank..places.dims.len()).collect::<Dims>(),
        )
    }
}
