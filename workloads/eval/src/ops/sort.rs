//! `sort` and its partial forms. Every sort is stable.
//!
//! JAX's comparators compute keys from each side alike and compare them in turn. Those keys are
//! computed once for each element and sorted as integers; only other comparators are interpreted.

mod rows;

use tpusim_ir::{BinaryOp, Comparison, DType, Dims, Module, OpKind, RegionId, Value};

pub(super) use self::rows::Order;
use self::rows::{reorder, sort_by_comparing, sort_keys};
use super::Lowering;
use super::region::{definition, formula};
use crate::error::Result;
use crate::fused::class;
use crate::plan::{Block, Slot, Slots, inverse};
use crate::tensor::Tensor;

impl Lowering<'_> {
    /// Keeps the first `keep` elements along `dimension`. The inputs have one shape.
    pub(super) fn sort(
        &mut self,
        inputs: &[Slot],
        dimension: usize,
        region: RegionId,
        keep: usize,
    ) -> Result<Slots> {
        let module = self.module;
        let Some(keys) = keys(module, region, module[region].results[0]) else {
            let block = self.region_block(region)?;
            return Ok(self.sort_by(inputs, dimension, keep, block, None));
        };
        let block =
            self.scalar_block(&self.types(&module[region].parameters), |this, parameters| {
                this.inline(region, parameters)?;
                keys.iter()
                    .map(|&(key, _)| {
                        this.graph.convert(this.lookup(&[key])[0], class(module[key].dtype))
                    })
                    .collect()
            })?;
        Ok(self.sort_by(
            inputs,
            dimension,
            keep,
            block,
            Some(keys.iter().map(|key| key.1).collect()),
        ))
    }

    /// The block takes a comparator's parameters. It gives a key for each order, or else compares.
    pub(super) fn sort_by(
        &mut self,
        inputs: &[Slot],
        dimension: usize,
        keep: usize,
        block: Block,
        orders: Option<Vec<Order>>,
    ) -> Slots {
        let rank = self.graph[inputs[0]].rank();
        let order: Dims = (0..rank).filter(|&dim| dim != dimension).chain([dimension]).collect();
        let rows: Slots = inputs.iter().map(|&input| self.graph.transpose(input, &order)).collect();
        let mut dims = self.graph[rows[0]].dims.clone();
        let keep = keep.min(dims[rank - 1]);
        dims[rank - 1] = keep;
        let types: Vec<_> = rows.iter().map(|&row| self.graph[row].with_dims(&dims)).collect();
        let sorted = self.graph.batched(&rows, &types, vec![block], move |call, _| {
            let rows = std::mem::take(call.operands);
            let mut dims = rows[0].layout.dims.clone();
            *dims.last_mut().unwrap_or(&mut 0) = keep;
            let mut places = Tensor::new(DType::U32, &dims)?;
            match &orders {
                Some(orders) => {
                    let keys =
                        call.apply(0, rows.iter().flat_map(|row| [row.clone(), row.clone()]))?;
                    sort_keys(
                        &keys
                            .into_iter()
                            .map(Tensor::into_row_major)
                            .collect::<Result<Vec<_>>>()?,
                        orders,
                        places.elements_mut(),
                        keep,
                    );
                }
                None => sort_by_comparing(call, &rows, places.elements_mut(), keep)?,
            }
            rows.iter().map(|row| reorder(row, &places)).collect()
        });
        sorted.into_iter().map(|slot| self.graph.transpose(slot, &inverse(&order))).collect()
    }
}

/// The keys of `a < b`, or of `a < b || (a == b && ...)`, most significant first.
fn keys(module: &Module, region: RegionId, value: Value) -> Option<Vec<(Value, Order)>> {
    let op = definition(module, region, value)?;
    match op.kind {
        OpKind::Compare {
            direction: direction @ (Comparison::Lt | Comparison::Gt),
            total_order,
        } => {
            let side = |operand: usize, side: usize| {
                formula(module, region, op.operands[operand], &|parameter| {
                    (parameter % 2 == side).then_some(parameter / 2)
                })
            };
            let first = (0..2)
                .find(|&first| side(first, 0).is_some_and(|key| Some(key) == side(1 - first, 1)))?;
            let order = Order {
                descending: (direction == Comparison::Gt) == (first == 0),
                total: total_order,
            };
            (!module[op.operands[0]].dtype.is_complex()).then(|| vec![(op.operands[first], order)])
        }
        OpKind::Binary(BinaryOp::Or) => {
            let (less, tie) = (
                definition(module, region, op.operands[0])?,
                definition(module, region, op.operands[1])?,
            );
            let (OpKind::Compare { total_order, .. }, OpKind::Binary(BinaryOp::And)) =
                (&less.kind, &tie.kind)
            else {
                return None;
            };
            let equal = definition(module, region, tie.operands[0])?;
            let same = equal.operands == less.operands
                && equal.kind
                    == OpKind::Compare { direction: Comparison::Eq, total_order: *total_order };
            same.then_some(
                [keys(module, region, op.operands[0])?, keys(module, region, tie.operands[1])?]
                    .concat(),
            )
        }
        _ => None,
    }
}
