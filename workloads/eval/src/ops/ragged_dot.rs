//! `ragged_dot`, whose work depends on the sizes of groups, as in a mixture of experts.

use tpusim_ir::{Attribute, DType, Dictionary, Precision, TensorType};

use super::Lowering;
use super::dot::{Passes, multiply_into};
use crate::error::Result;
use crate::matmul::Encoding;
use crate::plan::Slot;
use crate::tensor::{Layout, Tensor, common_lanes};

impl Lowering<'_> {
    /// One product for each group, where the decomposition has every group multiply all rows. It
    /// takes matrices whose rows or whose depth are ragged: a layer and its gradients.
    pub(super) fn ragged_dot(
        &mut self,
        operands: [Slot; 3],
        attributes: &Dictionary,
        ty: &TensorType,
    ) -> Result<Option<Slot>> {
        let list = |name: &str| {
            if let Some(Attribute::Array(items)) = attributes.get(name) { &items[..] } else { &[] }
        };
        let numbers: Vec<_> = list("ragged_dot_dimension_numbers")
            .iter()
            .filter_map(Attribute::as_integers)
            .collect();
        let numbers: Vec<&[i64]> = numbers.iter().map(Vec::as_slice).collect();
        let precision = list("precision_config")
            .iter()
            .filter_map(|item| item.as_str()?.parse::<Precision>().ok())
            .max();
        let (passes, [lhs, rhs, sizes]) = (
            self.passes(precision.unwrap_or_default()),
            operands.map(|operand| &self.graph[operand]),
        );
        let encoding = |ty: &TensorType| match (ty.dtype, passes) {
            (DType::Bf16, _) => Some(Encoding::Bf16),
            (DType::F32, Passes::One) => Some(Encoding::RoundedF32),
            (DType::F32, Passes::Exact) => Some(Encoding::Word),
            _ => None,
        };
        let (Some(left), Some(right), 2, 1, 1..) =
            (encoding(lhs), encoding(rhs), lhs.rank(), sizes.rank(), lhs.element_count())
        else {
            return Ok(None);
        };
        // Each operand is viewed as [depth, free], after the groups if it has them.
        let (lhs_order, rhs_order) = match numbers[..] {
            [[], [], &[own @ 0..2], &[depth @ 1..3], &[ragged], [0]]
                if rhs.rank() == 3 && ragged == 1 - own =>
            {
                (own, vec![0, depth as usize, 3 - depth as usize])
            }
            [[], [], &[own @ 0..2], &[depth @ 0..2], &[ragged], []]
                if rhs.rank() == 2 && ragged == own =>
            {
                (own, vec![depth as usize, 1 - depth as usize])
            }
            _ => return Ok(None),
        };
        let inputs = [
            self.graph.transpose(operands[0], &[lhs_order as usize, 1 - lhs_order as usize]),
            self.graph.transpose(operands[1], &rhs_order),
            operands[2],
        ];
        let [lhs, rhs, sizes] = inputs.map(|input| &self.graph[input]);
        let (depth, rows, groups) = (lhs.dims[0], lhs.dims[1], sizes.dims[0]);
        let fits = match rhs.dims[..] {
            [own_groups, own_depth, columns] => {
                [own_groups, own_depth] == [groups, depth] && ty.dims[..] == [rows, columns]
            }
            [own_depth, columns] => own_depth == depth && ty.dims[..] == [groups, rows, columns],
            _ => false,
        };
        if !fits || !sizes.dtype.is_integer() {
            return Ok(None);
        }
        let dims = ty.dims.clone();
        let sums = self.graph.kernel(&inputs, ty.with_dtype(DType::F32), move |call| {
            let lanes = common_lanes(call.operands.iter());
            Tensor::stack(&lanes, |lane| {
                grouped_product(
                    std::array::from_fn(|index| call.operands[index].lane(&lanes, lane)),
                    [left, right],
                    &dims,
                )
            })
        });
        self.graph.convert(sums, ty.dtype).map(Some)
    }
}

/// Rows past the last group, and groups without depth, are zero.
fn grouped_product(
    [lhs, rhs, sizes]: [Tensor; 3],
    encodings: [Encoding; 2],
    dims: &[usize],
) -> Result<Tensor> {
    let mut result = Tensor::zeros(DType::F32, dims)?.copy()?;
    let (ragged_rows, mut start) = (rhs.layout.rank() == 3, 0);
    let ragged = usize::from(ragged_rows);
    let select = |layout: &mut Layout, group: usize| {
        layout.slice(0, group, 1, 1);
        layout.pick(1..3);
    };
    for (group, size) in sizes.integers().into_iter().enumerate() {
        let size = size.clamp(0, (lhs.dims()[ragged] - start) as i64) as usize;
        let (lhs, mut rhs, mut window) = (
            lhs.clone().view(|layout| layout.slice(ragged, start, size, 1)),
            rhs.clone(),
            result.layout.clone(),
        );
        if ragged_rows {
            select(&mut rhs.layout, group);
            window.slice(0, start, size, 1);
        } else {
            rhs.layout.slice(0, start, size, 1);
            select(&mut window, group);
        }
        if size > 0 {
            multiply_into(&mut result, &window, [&lhs, &rhs], encodings);
        }
        start += size;
    }
    Ok(result)
}
