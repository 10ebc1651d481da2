//! The steps whose meaning the plan knows, simplified as they are added: constants fold, and chains
//! of broadcasts, transposes and reshapes become one.

use tpusim_ir::{BinaryOp, Comparison, DType, Dims, TensorType, UnaryOp};

use super::{Definition, Graph};
use crate::error::{Error, Result};
use crate::fused::{self, Element, Monoid, squeezed};
use crate::plan::{Op, Slot, Slots};
use crate::tensor::Tensor;

impl Graph {
    pub(crate) fn splat(&mut self, ty: TensorType, bits: u128) -> Slot {
        let key = (ty, bits);
        if let Some(&slot) = self.splats.get(&key) {
            return slot;
        }
        let slot = self.leaf(Op::Splat(bits), key.0.clone(), Definition::Splat(bits));
        *self.splats.entry(key).or_insert(slot)
    }

    pub(crate) fn iota(&mut self, ty: TensorType, dimension: usize) -> Result<Slot> {
        if ty.dims[dimension] == 1 || ty.element_count() == 0 {
            let zero = self.splat(ty.with_dtype(DType::U32), 0);
            return self.convert(zero, ty.dtype);
        }
        // Fusions count in 32 bits, which only integers that narrow cannot tell.
        let wraps = ty.dtype.is_integer() && ty.dtype.bits() <= 32;
        if ty.dims[dimension] > 1 << 32 && !wraps && self.options.keeps(&ty) {
            return Err(Error::unimplemented(format!(
                "an iota of {ty} counts more than {} elements. Pass --shapes-only to run without its values",
                1u64 << 32
            )));
        }
        Ok(self.leaf(Op::Iota(dimension), ty, Definition::Iota(dimension)))
    }

    pub(crate) fn constant(&mut self, tensor: Tensor) -> Slot {
        let ty = TensorType::new(tensor.dtype, tensor.shape());
        let definition = match (tensor.lanes, ty.element_count()) {
            (0, 1) => return self.splat(ty, tensor.bits_at(tensor.layout.offset)),
            (_, 1) => Definition::PerDevice(Box::new(tensor.clone())),
            _ => Definition::Other,
        };
        self.leaf(Op::Constant(Box::new(tensor)), ty, definition)
    }

    /// `dimensions` says where each of the operand's dimensions goes among `dims`.
    pub(crate) fn broadcast(&mut self, x: Slot, dims: &[usize], dimensions: &[usize]) -> Slot {
        let ty = self[x].with_dims(dims);
        match self.definition(x).clone() {
            Definition::Splat(bits) => self.splat(ty, bits),
            _ if ty.element_count() == self[x].element_count() && dimensions.is_sorted() => {
                self.reshape(x, dims)
            }
            Definition::Broadcast(source, inner) => self.broadcast(
                source,
                dims,
                &inner.iter().map(|&dim| dimensions[dim]).collect::<Dims>(),
            ),
            _ => self.single(
                Op::Broadcast(dimensions.into()),
                &[x],
                ty,
                Definition::Broadcast(x, dimensions.into()),
            ),
        }
    }

    pub(crate) fn transpose(&mut self, x: Slot, permutation: &[usize]) -> Slot {
        let dims: Dims = permutation.iter().map(|&dim| self[x].dims[dim]).collect();
        self.broadcast(x, &dims, &inverse(permutation))
    }

    pub(crate) fn reshape(&mut self, x: Slot, dims: &[usize]) -> Slot {
        let ty = self[x].with_dims(dims);
        match *self.definition(x) {
            _ if self[x] == ty => x,
            Definition::Splat(bits) => self.splat(ty, bits),
            Definition::Alias(source) => self.reshape(source, dims),
            _ if squeezed(&self[x].dims) == squeezed(dims) => {
                self.single(Op::Reshape, &[x], ty, Definition::Alias(x))
            }
            _ => self.single(Op::Reshape, &[x], ty, Definition::Other),
        }
    }

    /// The operands have one shape, or are scalars.
    pub(crate) fn element(
        &mut self,
        element: Element,
        operands: &[Slot],
        dtype: DType,
    ) -> Result<Slot> {
        let shaped = operands.iter().map(|&operand| &self[operand]).max_by_key(|ty| ty.rank());
        let ty = TensorType::new(dtype, shaped.map_or(&[], |ty| &ty.dims));
        let operands: Slots = operands
            .iter()
            .map(|&x| if self[x].rank() < ty.rank() { self.broadcast(x, &ty.dims, &[]) } else { x })
            .collect();
        if let Some(folded) = self.fold(element, &operands, dtype)? {
            let scalar = self.constant(folded);
            return Ok(self.broadcast(scalar, &ty.dims, &[]));
        }
        if let Some(operand) = self.unchanged(element, &operands) {
            return Ok(operand);
        }
        let (element, operands) =
            self.shorter(element, &operands, dtype).unwrap_or((element, operands));
        let definition = match operands[..] {
            [x] => Definition::Single(element, x),
            [a, b] => Definition::Pair(element, [a, b]),
            _ => Definition::Other,
        };
        Ok(self.single(Op::Element(element), &operands, ty, definition))
    }

    /// The op's value, if its operands are constant. This is how an axis index, which JAX computes
    /// from the partition's number, comes to vary along its own axis only.
    fn fold(&self, element: Element, operands: &[Slot], dtype: DType) -> Result<Option<Tensor>> {
        let constant = |slot: &Slot| {
            matches!(self.definition(*slot), Definition::Splat(_) | Definition::PerDevice(_))
        };
        if !operands.iter().all(constant) {
            return Ok(None);
        }
        let scalar = |&slot: &Slot| match self.definition(slot) {
            Definition::PerDevice(tensor) => tensor.as_ref().clone().reshape(&[]),
            Definition::Splat(bits) => Tensor::splat(self[slot].dtype, &[], *bits),
            _ => unreachable!("the operands are constant"),
        };
        let scalars = operands.iter().map(scalar).collect::<Result<Vec<_>>>()?;
        fused::apply(element, &scalars.iter().collect::<Vec<_>>(), dtype)?
            .merge_equal_lanes()
            .map(Some)
    }

    /// For an op that keeps the element type.
    pub(crate) fn unary(&mut self, op: UnaryOp, x: Slot) -> Result<Slot> {
        self.element(Element::Unary(op), &[x], self[x].dtype)
    }

    /// The real and the imaginary part.
    pub(crate) fn parts(&mut self, x: Slot) -> Result<[Slot; 2]> {
        let mut part = |op| self.element(Element::Unary(op), &[x], self[x].dtype.real());
        Ok([part(UnaryOp::Real)?, part(UnaryOp::Imag)?])
    }

    pub(crate) fn complex(&mut self, real: Slot, imaginary: Slot) -> Result<Slot> {
        let dtype = if self[real].dtype == DType::F64 { DType::C128 } else { DType::C64 };
        self.element(Element::Binary(BinaryOp::Complex), &[real, imaginary], dtype)
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Slot, b: Slot) -> Result<Slot> {
        self.element(Element::Binary(op), &[a, b], self[a].dtype)
    }

    pub(crate) fn compare(&mut self, direction: Comparison, a: Slot, b: Slot) -> Result<Slot> {
        self.element(Element::Compare { direction, total_order: false }, &[a, b], DType::Pred)
    }

    pub(crate) fn select(&mut self, test: Slot, a: Slot, b: Slot) -> Result<Slot> {
        self.element(Element::Select, &[test, a, b], self[a].dtype)
    }

    pub(crate) fn convert(&mut self, x: Slot, dtype: DType) -> Result<Slot> {
        if self[x].dtype == dtype { Ok(x) } else { self.element(Element::Convert, &[x], dtype) }
    }

    /// The totals, in the monoid's class.
    pub(crate) fn reduce(&mut self, monoid: Monoid, x: Slot, dimensions: &[usize]) -> Result<Slot> {
        let dims: Dims = (0..self[x].rank())
            .filter(|dim| !dimensions.contains(dim))
            .map(|dim| self[x].dims[dim])
            .collect();
        let (ty, x) = (TensorType::new(monoid.class, &dims), self.convert(x, monoid.class)?);
        Ok(match dimensions.iter().map(|&dim| self[x].dims[dim]).product() {
            0usize => self.splat(ty, monoid.identity),
            1 => self.reshape(x, &dims),
            _ => self.single(
                Op::Reduce(Box::new((monoid, dimensions.into()))),
                &[x],
                ty,
                Definition::Other,
            ),
        })
    }
}

pub(crate) fn inverse(permutation: &[usize]) -> Dims {
    let mut inverse = Dims::from_elem(0, permutation.len());
    permutation.iter().enumerate().for_each(|(place, &dim)| inverse[dim] = place);
    inverse
}
