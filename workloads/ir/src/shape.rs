//! The extents of an op's result, by the specification's numbered constraints. The builder uses
//! them to type new ops and the verifier to check given ones.

use itertools::{Itertools, izip};

use crate::{
    Convolution, Dims, Dot, Gather, OpKind, Padding, Scatter, Slice, TensorType, WindowDimension,
    other_dimensions,
};

type Result<T> = std::result::Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;

/// The extents of the first result, or `None` for an op that states them itself. The caller has
/// checked the number of operands.
pub(crate) fn result_dims(kind: &OpKind, operands: &[&TensorType]) -> Result<Option<Dims>> {
    let dims = |index: usize| operands[index].dims.as_slice();
    Ok(Some(match kind {
        OpKind::Select => elementwise(operands, &[0])?,
        OpKind::Clamp => elementwise(operands, &[0, 2])?,
        OpKind::Map | OpKind::Sort { .. } => elementwise(operands, &[])?,
        _ if kind.is_elementwise() => elementwise(operands, &[])?,
        OpKind::Transpose { permutation } => {
            require!(
                permutation.len() == dims(0).len(),
                "(C2) {permutation:?} has the wrong length"
            );
            pick(dims(0), permutation)?
        }
        OpKind::Reverse { dimensions } => pick(dims(0), dimensions).map(|_| dims(0).into())?,
        OpKind::Slice(bounds) => slice(dims(0), bounds)?,
        OpKind::DynamicUpdateSlice => {
            require!(fits(dims(1), dims(0)), "(C6) the update is larger than the operand");
            dims(0).into()
        }
        OpKind::Concatenate { dimension } => concatenate(operands, *dimension)?,
        OpKind::Pad(padding) => pad(dims(0), padding)?,
        OpKind::Gather(numbers) => gather(dims(0), dims(1), numbers)?,
        OpKind::Scatter(numbers) => {
            let inputs = operands.len() / 2;
            let input = elementwise(&operands[..inputs], &[])?;
            scatter(&input, dims(inputs), &elementwise(&operands[inputs + 1..], &[])?, numbers)?
        }
        OpKind::DotGeneral(numbers) => dot(dims(0), dims(1), numbers)?,
        OpKind::Convolution(numbers) => convolution(dims(0), dims(1), numbers)?,
        OpKind::Reduce { dimensions } => {
            pick(&elementwise(&operands[..operands.len() / 2], &[])?, dimensions)?;
            pick(dims(0), &other_dimensions(dims(0).len(), dimensions, &[]))?
        }
        OpKind::ReduceWindow(window) => {
            windows(&elementwise(&operands[..operands.len() / 2], &[])?, window)?
        }
        OpKind::SelectAndScatter(window) => {
            require!(*windows(dims(0), window)? == *dims(1), "(C2) the source has the wrong shape");
            dims(0).into()
        }
        OpKind::TriangularSolve(_) => dims(1).into(),
        OpKind::Cholesky { .. }
        | OpKind::AllReduce(_)
        | OpKind::CollectivePermute(_)
        | OpKind::CollectiveBroadcast(_)
        | OpKind::ShardingConstraint(_) => dims(0).into(),
        _ => return Ok(None),
    }))
}

/// The extents at `dimensions`, which must be distinct and in range.
pub(crate) fn pick(dims: &[usize], dimensions: &[usize]) -> Result<Dims> {
    let valid =
        |(index, dim): (usize, &usize)| *dim < dims.len() && !dimensions[..index].contains(dim);
    require!(
        dimensions.iter().enumerate().all(valid),
        "{dimensions:?} are not distinct dimensions of a rank-{} array",
        dims.len()
    );
    Ok(dimensions.iter().map(|&dim| dims[dim]).collect())
}

/// The dimensions that are in neither list. The lists must be in range and share none.
fn remaining(dims: &[usize], first: &[usize], second: &[usize]) -> Result<Dims> {
    pick(dims, &first.iter().chain(second).copied().collect::<Dims>())?;
    Ok(other_dimensions(dims.len(), first, second))
}

pub(crate) fn fits(inner: &[usize], outer: &[usize]) -> bool {
    inner.len() == outer.len() && inner.iter().zip(outer).all(|(inner, outer)| inner <= outer)
}

fn elementwise(operands: &[&TensorType], may_be_scalar: &[usize]) -> Result<Dims> {
    let full = operands.iter().enumerate();
    let mut full = full.filter(|(index, ty)| ty.rank() > 0 || !may_be_scalar.contains(index));
    let dims = full.next().map(|(_, ty)| ty.dims.clone()).unwrap_or_default();
    require!(
        full.all(|(_, ty)| ty.dims == dims),
        "the operands' shapes differ: {}",
        operands.iter().format(", ")
    );
    Ok(dims)
}

fn slice(dims: &[usize], Slice { start, limit, strides }: &Slice) -> Result<Dims> {
    require!(
        fits(start, limit) && fits(limit, dims),
        "(C3) {start:?}..{limit:?} is outside {dims:?}"
    );
    require!(strides.len() == dims.len() && !strides.contains(&0), "(C4) bad strides {strides:?}");
    Ok(izip!(start, limit, strides)
        .map(|(start, limit, &step)| (limit - start).div_ceil(step))
        .collect())
}

fn concatenate(operands: &[&TensorType], dimension: usize) -> Result<Dims> {
    let mut dims = operands[0].dims.clone();
    let others = other_dimensions(dims.len(), &[dimension], &[]);
    pick(&dims, &[dimension])?;
    for ty in &operands[1..] {
        require!(
            ty.rank() == dims.len() && others.iter().all(|&dim| ty.dims[dim] == dims[dim]),
            "(C2) {ty} does not line up with {}",
            operands[0]
        );
        dims[dimension] = dims[dimension].saturating_add(ty.dims[dimension]);
    }
    Ok(dims)
}

fn pad(dims: &[usize], Padding { low, high, interior }: &Padding) -> Result<Dims> {
    require!([low.len(), high.len(), interior.len()] == [dims.len(); 3], "(C2) wrong padding rank");
    let padded = |(&extent, &low, &high, &interior): (&usize, &i64, &i64, &usize)| {
        let dilated = extent as i128 + extent.saturating_sub(1) as i128 * interior as i128;
        usize::try_from(dilated + i128::from(low) + i128::from(high))
            .map_err(|_| "(C4) the padding leaves a negative extent".to_owned())
    };
    izip!(dims, low, high, interior).map(padded).collect()
}

/// The extents of an index array apart from its index vector, whose length must be `mapped`'s.
fn index_batch(indices: &[usize], index_vector_dim: usize, mapped: &[usize]) -> Result<Dims> {
    require!(
        index_vector_dim <= indices.len()
            && indices.get(index_vector_dim).copied().unwrap_or(1) == mapped.len(),
        "the index vector of {indices:?} does not have {} entries",
        mapped.len()
    );
    pick(indices, &other_dimensions(indices.len(), &[index_vector_dim], &[]))
}

fn gather(operand: &[usize], indices: &[usize], numbers: &Gather) -> Result<Dims> {
    let Gather { offset_dims, collapsed_slice_dims, operand_batching_dims, slice_sizes, .. } =
        numbers;
    require!(fits(slice_sizes, operand), "(C21) slices {slice_sizes:?} are outside {operand:?}");
    remaining(operand, &numbers.start_index_map, operand_batching_dims)?;
    require!(
        pick(operand, operand_batching_dims)?
            == pick(indices, &numbers.start_indices_batching_dims)?,
        "(C17) the batching dimensions differ in size"
    );
    let batch = index_batch(indices, numbers.index_vector_dim, &numbers.start_index_map)?;
    let kept = remaining(operand, collapsed_slice_dims, operand_batching_dims)?;
    require!(
        collapsed_slice_dims.iter().chain(operand_batching_dims).all(|&dim| slice_sizes[dim] <= 1),
        "(C9) slices {slice_sizes:?} are thicker than 1 in a dimension that the result lacks"
    );
    require!(kept.len() == offset_dims.len(), "(C1) the operand's dimensions are not all used");
    let mut dims = Dims::from_elem(0, batch.len() + kept.len());
    pick(&dims, offset_dims)?;
    izip!(offset_dims, kept).for_each(|(&dim, source)| dims[dim] = slice_sizes[source]);
    izip!(other_dimensions(dims.len(), offset_dims, &[]), batch).for_each(|(dim, n)| dims[dim] = n);
    Ok(dims)
}

fn scatter(
    input: &[usize],
    indices: &[usize],
    updates: &[usize],
    numbers: &Scatter,
) -> Result<Dims> {
    let Scatter { update_window_dims, inserted_window_dims, input_batching_dims, .. } = numbers;
    remaining(input, &numbers.scatter_dims_to_operand_dims, input_batching_dims)?;
    require!(
        pick(input, input_batching_dims)? == pick(indices, &numbers.scatter_indices_batching_dims)?,
        "(C18) the batching dimensions differ in size"
    );
    let batch =
        index_batch(indices, numbers.index_vector_dim, &numbers.scatter_dims_to_operand_dims)?;
    let windowed = remaining(input, inserted_window_dims, input_batching_dims)?;
    require!(
        fits(&pick(updates, update_window_dims)?, &pick(input, &windowed)?)
            && batch == pick(updates, &other_dimensions(updates.len(), update_window_dims, &[]))?,
        "(C4) updates {updates:?} do not match indices {indices:?} and input {input:?}"
    );
    Ok(input.into())
}

fn dot(lhs: &[usize], rhs: &[usize], numbers: &Dot) -> Result<Dims> {
    let mut dims = pick(lhs, &numbers.lhs_batching)?;
    require!(dims == pick(rhs, &numbers.rhs_batching)?, "(C9) the batch sizes differ");
    require!(
        pick(lhs, &numbers.lhs_contracting)? == pick(rhs, &numbers.rhs_contracting)?,
        "(C10) the contracted sizes of {lhs:?} and {rhs:?} differ"
    );
    dims.extend(pick(lhs, &remaining(lhs, &numbers.lhs_batching, &numbers.lhs_contracting)?)?);
    dims.extend(pick(rhs, &remaining(rhs, &numbers.rhs_batching, &numbers.rhs_contracting)?)?);
    Ok(dims)
}

fn convolution(lhs: &[usize], rhs: &[usize], numbers: &Convolution) -> Result<Dims> {
    let rank = numbers.window.len() + 2;
    let ordered = |dims: &[usize], first: usize, second: usize, spatial: &[usize]| {
        require!(dims.len() == rank && spatial.len() + 2 == rank, "(C1) the ranks differ");
        pick(dims, &[&[first, second], spatial].concat())
    };
    let input = ordered(lhs, numbers.input_batch, numbers.input_feature, &numbers.input_spatial)?;
    let (inner, outer) = (numbers.kernel_input_feature, numbers.kernel_output_feature);
    let kernel = ordered(rhs, inner, outer, &numbers.kernel_spatial)?;
    let (feature_groups, batch_groups) = (numbers.feature_group_count, numbers.batch_group_count);
    require!(
        feature_groups > 0
            && batch_groups > 0
            && kernel[0].checked_mul(feature_groups) == Some(input[1])
            && input[0].is_multiple_of(batch_groups)
            && kernel[1].is_multiple_of(feature_groups.max(batch_groups)),
        "(C14) the groups do not divide {lhs:?} and {rhs:?}"
    );
    require!(feature_groups.min(batch_groups) == 1, "(C23) it groups both batches and features");
    require!(
        numbers.window.iter().map(|window| window.size).eq(kernel[2..].iter().copied()),
        "the window is not of the kernel's size, {:?}",
        &kernel[2..]
    );
    let mut dims = Dims::from_elem(0, rank);
    ordered(&dims, numbers.output_batch, numbers.output_feature, &numbers.output_spatial)?;
    dims[numbers.output_batch] = input[0] / batch_groups;
    dims[numbers.output_feature] = kernel[1];
    let positions = windows(&input[2..], &numbers.window)?;
    izip!(&numbers.output_spatial, positions).for_each(|(&dim, count)| dims[dim] = count);
    Ok(dims)
}

fn windows(dims: &[usize], window: &[WindowDimension]) -> Result<Dims> {
    require!(window.len() == dims.len(), "the window's rank is not the operand's");
    require!(
        window.iter().all(|dim| dim.stride > 0 && dim.base_dilation > 0 && dim.window_dilation > 0),
        "strides and dilations must be positive"
    );
    Ok(izip!(window, dims).map(|(window, &extent)| window.positions(extent)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// HLO states a convolution's window apart from its kernel.
    #[test]
    fn a_window_has_its_kernels_size() {
        let numbers = Convolution {
            window: vec![WindowDimension::of_size(2)],
            input_batch: 0,
            input_feature: 1,
            input_spatial: [2][..].into(),
            kernel_input_feature: 0,
            kernel_output_feature: 1,
            kernel_spatial: [2][..].into(),
            output_batch: 0,
            output_feature: 1,
            output_spatial: [2][..].into(),
            feature_group_count: 1,
            batch_group_count: 1,
            precision: crate::Precision::Default,
        };
        assert_eq!(convolution(&[1, 3, 8], &[3, 5, 2], &numbers).unwrap()[..], [1, 5, 7]);
        assert!(convolution(&[1, 3, 8], &[3, 5, 4], &numbers).is_err());
    }
}
