//! Einsums, and the ops that state their work as a [`Kernel`].

use smallvec::SmallVec;
use tpusim_ir::{DType, Dims, Dot, Kernel, KernelStyle, OpId};

use super::{Array, Emitter, Shape, custom_call, join};
use crate::coarse::{Blocks, Work};
use crate::tape::Axes;

/// The sides of a grouped matmul's blocks, as MaxText sets them.
const TOKEN_TILE: usize = 512;
const WEIGHT_TILE: usize = 1024;

impl Emitter {
    pub fn einsum(&mut self, [left, right]: [Array; 2], result: &Shape) -> Array {
        let places = |letters: &[u8], axes: &[u8]| -> Dims {
            letters.iter().filter_map(|letter| axes.iter().position(|it| it == letter)).collect()
        };
        let parts = |pair: [Array; 2]| Product::new(pair[0].axes, pair[1].axes, result.axes);
        let swapped = parts([right, left]);
        let (left, right, product) = match swapped.order()[..] == *result.axes.as_bytes() {
            true => (right, left, swapped),
            false => (left, right, parts([left, right])),
        };
        let [lhs, rhs] = [left, right].map(|array| array.axes.as_bytes());
        let dot = Dot {
            lhs_batching: places(&product.batch, lhs),
            rhs_batching: places(&product.batch, rhs),
            lhs_contracting: places(&product.summed, lhs),
            rhs_contracting: places(&product.summed, rhs),
            ..Dot::default()
        };
        let mut value = self.builder.dot(left.value, right.value, dot, result.ty.dtype);
        let permutation = places(result.axes.as_bytes(), &product.order());
        if !permutation.is_sorted() {
            value = self.builder.transpose(value, &permutation);
        }
        self.label(value, result)
    }

    /// An einsum as a kernel that takes each expert's tokens in turn.
    pub fn grouped_einsum(&mut self, [left, right]: [Array; 2], result: &Shape) -> Array {
        let product = Product::new(left.axes, right.axes, result.axes);
        let letters = [&product.batch, &product.rows, &product.summed, &product.columns];
        let letters = letters.map(|letters| str::from_utf8(letters).expect("axes are ASCII"));
        let dtype = self.builder.module[left.value].dtype;
        let terms = [left.axes, right.axes, result.axes];
        let (op, kernel, made) =
            self.kernel("grouped_matmul", &terms, "", &[left, right], std::slice::from_ref(result));
        let [groups, rows, summed, columns] = letters;
        let mut kernel = kernel.matmul(letters, dtype).steps(groups, 1, false);
        for letters in [columns, rows, summed] {
            let is_tokens = letters.contains('c');
            kernel =
                kernel.steps(letters, if is_tokens { TOKEN_TILE } else { WEIGHT_TILE }, is_tokens);
        }
        // Each step adds its product to the sums so far.
        let kernel = kernel.vector(result.axes, 2.0, 0.0).styled(KernelStyle::GroupedMatmul);
        self.builder.module.kernels.insert(op, kernel.into());
        made[0]
    }

    /// `terms` are the factors of the operands and then of the results.
    pub fn coarse(
        &mut self,
        (name, whole, work, blocks): (&str, &str, &Work, Option<Blocks>),
        terms: &[&str],
        operands: &[Array],
        results: &[Shape],
    ) -> SmallVec<[Array; 3]> {
        let (op, mut kernel, made) = self.kernel(name, terms, whole, operands, results);
        for &letters in work.matmuls {
            kernel = kernel.matmul(letters, DType::Bf16);
        }
        let space = if work.space.is_empty() { terms[operands.len()] } else { work.space };
        kernel = kernel.vector(space, work.vector_ops, work.transcendentals);
        if let Some(Blocks { side, share }) = blocks {
            let grid = [("bk", 1), ("g", 1), ("s", side), ("t", side)];
            kernel = grid.into_iter().fold(kernel.masked(share), |kernel, (letters, block)| {
                kernel.steps(letters, block, false)
            });
        }
        self.builder.module.kernels.insert(op, kernel.styled(work.style).into());
        made
    }

    fn kernel(
        &mut self,
        name: &str,
        terms: &[&str],
        whole: &str,
        operands: &[Array],
        results: &[Shape],
    ) -> (OpId, Kernel, SmallVec<[Array; 3]>) {
        let values: SmallVec<[_; 6]> = operands.iter().map(|array| array.value).collect();
        let types = results.iter().map(|shape| shape.ty.clone());
        let op = self.builder.op(custom_call(name), &values, types, &[]);
        let (inputs, outputs) = terms.split_at(operands.len());
        self.text.clear();
        join(&mut self.text, inputs, ',');
        self.text += "->";
        join(&mut self.text, outputs, ',');
        let kernel =
            Kernel::new(&self.builder.module, op, &self.text, whole).expect("a rule that suits");
        let values = self.builder.module[op].results.clone();
        (
            op,
            kernel,
            values.into_iter().zip(results).map(|(it, shape)| self.label(it, shape)).collect(),
        )
    }
}

type Letters = SmallVec<[u8; 8]>;

/// The part that each letter plays in an einsum.
struct Product {
    batch: Letters,
    rows: Letters,
    summed: Letters,
    columns: Letters,
}

impl Product {
    fn new(left: Axes, right: Axes, result: Axes) -> Self {
        let pick = |from: Axes, other: Axes, is_shared: bool, is_kept: bool| {
            let has = |axes: Axes, letter: &u8| axes.as_bytes().contains(letter);
            from.bytes()
                .filter(|it| has(other, it) == is_shared && has(result, it) == is_kept)
                .collect()
        };
        Self {
            batch: pick(left, right, true, true),
            rows: pick(left, right, false, true),
            summed: pick(left, right, true, false),
            columns: pick(right, left, false, true),
        }
    }

    /// The axes of a `dot_general`'s result.
    fn order(&self) -> Letters {
        self.batch.iter().chain(&self.rows).chain(&self.columns).copied().collect()
    }
}
