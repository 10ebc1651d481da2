//! The rule of each op. They agree with Shardy's, since users see what propagation makes of them.

use itertools::{chain, izip};
use smallvec::SmallVec;

use super::FactorKind::{self, Blocked, PassThrough, Permutation, Reduction, Whole};
use super::Rule;
use crate::{Convolution, Dot, Module, Op, OpId, OpKind, TensorType, WindowDimension, xla};

impl Rule {
    /// `None` for an op that ties none of its tensors together, and for control flow.
    pub fn of(module: &Module, id: OpId) -> Option<Self> {
        let op = &module[id];
        if matches!(op.kind, OpKind::CustomCall(_) | OpKind::Composite(_))
            && let Some(kernel) = module.kernels.get(&id)
        {
            return Some(kernel.rule.clone());
        }
        let types: SmallVec<[_; 4]> =
            chain(&op.operands, &op.results).map(|&v| &module[v]).collect();
        let mut rule = Self { operand_count: op.operands.len(), ..Self::default() };
        rule.describe(op, &types)?;
        if !rule.links.is_sorted_by_key(|link| (link.tensor, link.dim)) {
            rule.links.sort_unstable_by_key(|link| (link.tensor, link.dim, link.factor));
        }
        Some(rule)
    }

    fn describe(&mut self, op: &Op, types: &[&TensorType]) -> Option<()> {
        let out = self.operand_count;
        let (input, output) = (&types.first()?.dims, &types.get(out)?.dims);
        let unless = |special: bool, kind: FactorKind| if special { kind } else { PassThrough };
        let resized = |dim: usize| input[dim] != output[dim];
        match &op.kind {
            kind if kind.is_elementwise() => self.aligned(types, output, |_| PassThrough),
            OpKind::ShardingConstraint(_)
            | OpKind::Map
            | OpKind::BitcastConvert
            | OpKind::AllReduce(_)
            | OpKind::CollectivePermute(_)
            | OpKind::CollectiveBroadcast(_) => {
                let shared = if input.len() < output.len() { input } else { output };
                self.aligned(types, shared, |_| PassThrough);
            }
            OpKind::AllGather { .. }
            | OpKind::ReduceScatter { .. }
            | OpKind::AllToAll { .. }
            | OpKind::DynamicSlice
                if input.len() == output.len() =>
            {
                self.aligned(types, input, |dim| unless(resized(dim), Blocked));
            }
            OpKind::Slice(_) | OpKind::Pad(_) => {
                self.aligned(types, input, |dim| unless(resized(dim), Permutation));
            }
            OpKind::Reverse { dimensions } => {
                self.aligned(types, input, |dim| unless(dimensions.contains(&dim), Permutation));
            }
            OpKind::Concatenate { dimension } => {
                self.aligned(types, output, |dim| unless(dim == *dimension, Whole));
            }
            OpKind::Sort { dimension, .. } => {
                let is_one_row = types[0].element_count() == input[*dimension];
                let kind = if is_one_row { Blocked } else { Whole };
                self.aligned(types, input, |dim| unless(dim == *dimension, kind));
            }
            OpKind::ReduceWindow(window) | OpKind::SelectAndScatter(window) => {
                let slides = |dim: usize| window[dim] != WindowDimension::of_size(1);
                self.aligned(types, output, |dim| unless(slides(dim), Permutation));
            }
            OpKind::Fft { length, .. } => {
                let kind = |dim| if resized(dim) { Blocked } else { Whole };
                let transformed = |dim: usize| dim + length.len() >= input.len();
                (input.len() == output.len()).then_some(())?;
                self.aligned(types, input, |dim| unless(transformed(dim), kind(dim)));
            }
            OpKind::Cholesky { .. } => {
                self.aligned(types, input, |dim| unless(dim + 2 >= input.len(), Whole));
            }
            OpKind::TriangularSolve(_) => self.batched(types, 2),
            OpKind::BroadcastInDim { dimensions } => {
                for (dim, &size) in output.iter().enumerate() {
                    let source = dimensions.iter().position(|&target| target == dim);
                    let source = source.filter(|&source| input[source] == size);
                    self.add(size, PassThrough, chain(source.map(|dim| (0, dim)), [(1, dim)]));
                }
            }
            OpKind::Transpose { permutation } => {
                for (to, &from) in permutation.iter().enumerate() {
                    self.add(input[from], PassThrough, [(0, from), (1, to)]);
                }
            }
            OpKind::Reshape if types[0].element_count() > 0 => self.reshape(input, output),
            OpKind::DynamicUpdateSlice => {
                for (dim, (&size, &update)) in izip!(input, &types[1].dims).enumerate() {
                    let update = (size == update).then_some((1, dim));
                    self.add(size, PassThrough, chain([(0, dim), (out, dim)], update));
                }
            }
            OpKind::Reduce { dimensions } => self.reduce(input, dimensions),
            OpKind::DotGeneral(dot) => self.dot(dot, input, &types[1].dims),
            OpKind::Convolution(numbers) => self.convolution(numbers, &types[1].dims, output),
            OpKind::Gather(numbers) => self.gather(numbers, types),
            OpKind::Scatter(numbers) => self.scatter(numbers, types),
            OpKind::RngBitGenerator(_) => {
                for (dim, &size) in types[2].dims.iter().enumerate() {
                    self.add(size, PassThrough, [(2, dim)]);
                }
            }
            OpKind::CustomCall(_) | OpKind::Composite(_) => self.named(op.kind.name(), types)?,
            _ => return None,
        }
        Some(())
    }

    fn named(&mut self, name: &str, types: &[&TensorType]) -> Option<()> {
        let (input, output) = (&types[0].dims, &types[self.operand_count].dims);
        match name {
            "Qr" | "Eigh" | "LuDecomposition" | "ProductOfElementaryHouseholderReflectors" => {
                self.batched(types, 2);
            }
            "chlo.top_k" | "mhlo.topk" | "TopK" | "ApproxTopK" if input.len() == output.len() => {
                let kind =
                    |dim: usize| if input[dim] == output[dim] { PassThrough } else { Blocked };
                self.aligned(types, input, kind);
            }
            "chlo.ragged_dot" if types.len() == 4 && input.len() == 2 => {
                let einsum = match (&types[1].dims[..], &output[..]) {
                    (&[_, k, n], &[_, columns]) if [k, n] == [input[1], columns] => "mk,gkn,g->mn",
                    ([_, _, _], [_, _]) => "mk,gnk,g->mn",
                    _ => "mk,mn,g->gkn",
                };
                *self = Self::einsum(einsum, "g", types).ok()?.0;
            }
            _ if name == xla::COPY
                || xla::is_special_function(name)
                || xla::ANNOTATIONS.contains(&name) =>
            {
                self.aligned(types, input, |_| PassThrough)
            }
            _ => return None,
        }
        Some(())
    }

    /// One factor for each of `sizes`, in that dimension of every tensor that has it.
    fn aligned(
        &mut self,
        types: &[&TensorType],
        sizes: &[usize],
        kind: impl Fn(usize) -> FactorKind,
    ) {
        for (dim, &size) in sizes.iter().enumerate() {
            self.factors.push(super::Factor { size, kind: kind(dim) });
        }
        for (tensor, ty) in (0..).zip(types) {
            let dims = 0..ty.rank().min(sizes.len()) as u32;
            self.links.extend(dims.map(|dim| super::Link { tensor, dim, factor: dim }));
        }
    }

    /// Only the dimensions before the first operand's last `rank` can be cut.
    fn batched(&mut self, types: &[&TensorType], rank: usize) {
        self.aligned(types, &types[0].dims[..types[0].rank().saturating_sub(rank)], |_| {
            PassThrough
        });
    }

    fn reduce(&mut self, input: &[usize], dimensions: &[usize]) {
        let (count, mut kept) = (self.operand_count / 2, 0);
        for (dim, &size) in input.iter().enumerate() {
            let inputs = (0..count).map(|tensor| (tensor, dim));
            if dimensions.contains(&dim) {
                self.add(size, Reduction, inputs);
            } else {
                let results = (2 * count..3 * count).map(|tensor| (tensor, kept));
                self.add(size, PassThrough, inputs.chain(results));
                kept += 1;
            }
        }
    }

    fn dot(&mut self, dot: &Dot, lhs: &[usize], rhs: &[usize]) {
        for (&left, &right) in izip!(&dot.lhs_batching, &dot.rhs_batching) {
            self.add(lhs[left], PassThrough, [(0, left), (1, right), (2, self.factors.len())]);
        }
        for dim in dot.lhs_free(lhs.len()) {
            self.add(lhs[dim], PassThrough, [(0, dim), (2, self.factors.len())]);
        }
        for dim in dot.rhs_free(rhs.len()) {
            self.add(rhs[dim], PassThrough, [(1, dim), (2, self.factors.len())]);
        }
        for (&left, &right) in izip!(&dot.lhs_contracting, &dot.rhs_contracting) {
            self.add(lhs[left], Reduction, [(0, left), (1, right)]);
        }
    }

    fn convolution(&mut self, numbers: &Convolution, kernel: &[usize], output: &[usize]) {
        let (batch, feature) = ((0, numbers.input_batch), (0, numbers.input_feature));
        let filters = [(1, numbers.kernel_output_feature), (2, numbers.output_feature)];
        if numbers.batch_group_count > 1 {
            self.add(numbers.batch_group_count, PassThrough, chain([batch], filters));
        }
        self.add(output[numbers.output_batch], PassThrough, [batch, (2, numbers.output_batch)]);
        let spatial =
            izip!(&numbers.input_spatial, &numbers.kernel_spatial, &numbers.output_spatial);
        for (&from, &taps, &to) in spatial {
            // A weight gradient is a convolution whose window is larger than its result.
            if output[to] >= kernel[taps] {
                self.add(output[to], Permutation, [(0, from), (2, to)]);
            } else {
                self.add(kernel[taps], Reduction, [(0, from), (1, taps)]);
            }
        }
        if numbers.feature_group_count > 1 {
            self.add(numbers.feature_group_count, PassThrough, chain([feature], filters));
        }
        let depth = numbers.kernel_input_feature;
        self.add(kernel[depth], Reduction, [feature, (1, depth)]);
        let groups = numbers.batch_group_count * numbers.feature_group_count;
        self.add(output[numbers.output_feature] / groups.max(1), PassThrough, filters);
    }
}
