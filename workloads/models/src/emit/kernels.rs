//! Einsums, and the ops that state their work as a [`Kernel`].

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tpusim_ir::{DType, Dims, Dot, Kernel, KernelStyle, OpKind};

use super::{Array, Emitter, Shape, custom_call, join};
use crate::coarse::{Blocks, Work};
use crate::tape::Axes;

/// The kernels so far, by the numbers and the addresses of the constants that they are made from.
/// Most come again in the backward pass or in another kind of layer, and are then cut only once.
pub(super) type Kernels = FxHashMap<SmallVec<[usize; 48]>, Arc<Kernel>>;

/// The sides of a grouped matmul's blocks, as MaxText sets them.
const TOKEN_TILE: usize = 512;
const WEIGHT_TILE: usize = 1024;

impl Emitter {
    pub fn einsum(&mut self, [left, right]: [Array; 2], result: &Shape) -> Array {
        let swapped = Product::new(right.axes, left.axes, result.axes);
        let (left, right, product) = match swapped.order().eq(result.axes.bytes()) {
            true => (right, left, swapped),
            false => (left, right, Product::new(left.axes, right.axes, result.axes)),
        };
        let places = |letters: &[u8], axes: &[u8]| -> Dims {
            letters.iter().filter_map(|letter| axes.iter().position(|it| it == letter)).collect()
        };
        let [lhs, rhs] = [left, right].map(|array| array.axes.as_bytes());
        let dot = Dot {
            lhs_batching: places(&product.batch, lhs),
            rhs_batching: places(&product.batch, rhs),
            lhs_contracting: places(&product.summed, lhs),
            rhs_contracting: places(&product.summed, rhs),
            ..Dot::default()
        };
        if product.order().eq(result.axes.bytes()) {
            return self.op(OpKind::DotGeneral(dot.into()), &[left.value, right.value], result);
        }
        let value = self.builder.dot(left.value, right.value, dot, result.ty.dtype);
        let permutation = places(result.axes.as_bytes(), &product.order().collect::<Letters>());
        self.op(OpKind::Transpose { permutation }, &[value], result)
    }

    /// An einsum as a kernel that takes each expert's tokens in turn.
    pub fn grouped_einsum(&mut self, [left, right]: [Array; 2], result: &Shape) -> Array {
        let dtype = self.builder.module[left.value].dtype;
        let describe = |kernel: Kernel| {
            let product = Product::new(left.axes, right.axes, result.axes);
            let letters = [&product.batch, &product.rows, &product.summed, &product.columns];
            let letters = letters.map(|letters| str::from_utf8(letters).expect("axes are ASCII"));
            let [groups, rows, summed, columns] = letters;
            let mut kernel = kernel.matmul(letters, dtype).steps(groups, 1, false);
            for letters in [columns, rows, summed] {
                let is_tokens = letters.contains('c');
                let tile = if is_tokens { TOKEN_TILE } else { WEIGHT_TILE };
                kernel = kernel.steps(letters, tile, is_tokens);
            }
            // Each step adds its product to the sums so far.
            kernel.vector(result.axes, 2.0, 0.0).styled(KernelStyle::GroupedMatmul)
        };
        let (terms, results) = ([left.axes, right.axes, result.axes], std::slice::from_ref(result));
        let kind = ("grouped_matmul", "", [0, dtype as usize, 0]);
        self.kernel(kind, &terms, &[left, right], results, describe)[0]
    }

    /// `terms` are the factors of the operands and then of the results.
    pub fn coarse(
        &mut self,
        (name, whole, work, blocks): (&str, &str, &'static Work, Option<Blocks>),
        terms: &[Axes],
        operands: &[Array],
        results: &[Shape],
    ) -> SmallVec<[Array; 3]> {
        let describe = |mut kernel: Kernel| {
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
            kernel.styled(work.style)
        };
        let (side, share) = blocks.map_or((0, 0), |it| (it.side, it.share.to_bits() as usize));
        let kind = (name, whole, [std::ptr::from_ref(work).addr(), side, share]);
        self.kernel(kind, terms, operands, results, describe)
    }

    /// `description` stands for all that `describe` adds to a kernel with no work.
    fn kernel(
        &mut self,
        (name, whole, description): (&str, &str, [usize; 3]),
        terms: &[Axes],
        operands: &[Array],
        results: &[Shape],
        describe: impl FnOnce(Kernel) -> Kernel,
    ) -> SmallVec<[Array; 3]> {
        let values: SmallVec<[_; 6]> = operands.iter().map(|array| array.value).collect();
        let types = results.iter().map(|shape| shape.ty.clone());
        let op = self.builder.op(custom_call(name), &values, types, &[]);
        let module = &self.builder.module;
        let mut key = SmallVec::from_slice(&description);
        for (term, &value) in terms.iter().zip(values.iter().chain(&module[op].results)) {
            key.extend_from_slice(&[term.as_ptr().addr(), term.len()]);
            key.extend_from_slice(&module[value].dims);
        }
        let kernel = self.kernels.entry(key).or_insert_with(|| {
            let (inputs, outputs) = terms.split_at(operands.len());
            self.text.clear();
            join(&mut self.text, inputs, ',');
            self.text += "->";
            join(&mut self.text, outputs, ',');
            describe(Kernel::new(module, op, &self.text, whole).expect("a rule that suits")).into()
        });
        self.builder.module.kernels.insert(op, kernel.clone());
        let values = self.builder.module[op].results.clone();
        values.into_iter().zip(results).map(|(it, shape)| self.label(it, shape)).collect()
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
        let set = |axes: Axes| axes.bytes().fold(0u32, |set, letter| set | 1 << (letter % 32));
        let (in_left, in_right, kept) = (set(left), set(right), set(result));
        let pick =
            |from: Axes, set: u32| from.bytes().filter(|it| set >> (it % 32) & 1 == 1).collect();
        Self {
            batch: pick(left, in_right & kept),
            rows: pick(left, !in_right & kept),
            summed: pick(left, in_right & !kept),
            columns: pick(right, !in_left & kept),
        }
    }

    /// The axes of a `dot_general`'s result.
    fn order(&self) -> impl Iterator<Item = u8> {
        self.batch.iter().chain(&self.rows).chain(&self.columns).copied()
    }
}
