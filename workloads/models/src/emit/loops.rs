//! Counted loops, and the stacks of which each trip reads or writes one element.

use smallvec::SmallVec;
use tpusim_ir::{BinaryOp, Comparison, DType, OpKind, TensorType, Value};

use super::{Array, Emitter, Shape};

impl Emitter {
    /// Runs `body` on what it carries `trips` times; it is also given the trip's number.
    pub fn repeat(
        &mut self,
        trips: usize,
        carried: &[Array],
        body: impl FnOnce(&mut Self, Value, Vec<Array>) -> Vec<Array>,
    ) -> Vec<Array> {
        let (counter, zero) = (TensorType::scalar(DType::S32), self.zero);
        let operands: Vec<_> =
            std::iter::once(zero).chain(carried.iter().map(|it| it.value)).collect();
        let types: Vec<_> =
            operands.iter().map(|&value| self.builder.module[value].clone()).collect();
        let location = self.builder.location;
        let condition = self.builder.region(&types, |builder, values| {
            let limit = builder.splat(counter.clone(), trips as f64);
            vec![builder.compare(Comparison::Lt, values[0], limit)]
        });
        self.builder.open_region();
        let values: Vec<_> = types.iter().map(|ty| self.builder.parameter(ty.clone())).collect();
        let inside =
            carried.iter().zip(&values[1..]).map(|(&array, &value)| Array { value, ..array });
        let results = body(self, values[0], inside.collect());
        self.builder.location = location;
        let one = self.builder.splat(counter, 1.0);
        let next = self.builder.binary(BinaryOp::Add, values[0], one);
        let results: Vec<_> =
            std::iter::once(next).chain(results.iter().map(|it| it.value)).collect();
        let body = self.builder.close_region(&results);
        let op = self.builder.op(OpKind::While, &operands, types, &[condition, body]);
        let results = self.builder.module[op].results.clone();
        carried
            .iter()
            .zip(&results[1..])
            .map(|(&array, &it)| self.label(it, &self.shape(array)))
            .collect()
    }

    /// Element `index` of a stack.
    pub fn take(&mut self, stack: Array, index: Value) -> Array {
        let mut shape = self.shape(stack);
        shape.ty.dims[0] = 1;
        let operands: SmallVec<[_; 6]> =
            std::iter::once(stack.value).chain(self.starts(index, stack.axes.len())).collect();
        let slice = self.op(OpKind::DynamicSlice, &operands, &shape);
        shape.ty.dims.remove(0);
        self.op(OpKind::Reshape, &[slice.value], &Shape { is_stacked: false, ..shape })
    }

    /// The stack with `array` as its element `index`.
    pub fn put(&mut self, stack: Array, index: Value, array: Array) -> Array {
        let slice = self.op(OpKind::Reshape, &[array.value], &self.shape(array).stacked(1));
        let operands: SmallVec<[_; 7]> = [stack.value, slice.value]
            .into_iter()
            .chain(self.starts(index, stack.axes.len()))
            .collect();
        self.op(OpKind::DynamicUpdateSlice, &operands, &self.shape(stack))
    }

    fn starts(&self, index: Value, rank: usize) -> impl Iterator<Item = Value> + use<> {
        std::iter::once(index).chain(std::iter::repeat_n(self.zero, rank))
    }
}
