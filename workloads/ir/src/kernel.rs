//! The work inside a custom call or a composite that runs as one hand-written kernel.
//!
//! The work is stated over the factors of the op's sharding rule, so it shrinks as the op is cut
//! across devices. It knows no hardware: the compiler prices it as it does any other op.

use crate::{DType, Dims, Module, OpId, Rule};

/// Put one in [`Module::kernels`] to have the op partitioned and timed by it. The op's operands
/// are read from HBM once and its results written once; nothing in between reaches HBM.
///
/// ```
/// # use tpusim_ir::*;
/// # let mut builder = Builder::new("attention");
/// let q = builder.parameter(TensorType::new(DType::Bf16, &[4, 2048, 32, 128]));
/// let kv = builder.parameter(TensorType::new(DType::Bf16, &[4, 2048, 8, 128]));
/// let call = CustomCall { target: "flash_attention".into(), ..CustomCall::default() };
/// let out = builder.module[q].clone();
/// let op = builder.op(OpKind::CustomCall(Box::new(call)), &[q, kv, kv], [out], &[]);
///
/// let kernel = Kernel::new(&builder.module, op, "bs(kg)d,btkd,btkd->bs(kg)d", "td")?
///     .matmul(["bkg", "s", "d", "t"], DType::Bf16)
///     .matmul(["bkg", "s", "t", "d"], DType::Bf16)
///     .vector("bkgst", 8.0, 1.0)
///     .masked(0.5);
/// builder.module.kernels.insert(op, kernel.into());
/// # Ok::<(), String>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub rule: Rule,
    pub matmuls: Vec<KernelMatmul>,
    pub loops: Vec<KernelLoop>,
    /// The axes along which it takes blocks in steps, as a Pallas kernel does, outermost first.
    pub grid: Vec<KernelAxis>,
    /// The share of its work that is done: below 1 where a mask lets blocks be skipped.
    pub share: f64,
    pub style: KernelStyle,
    letters: Vec<char>,
}

/// Which family of kernels one belongs to. Each has a limit to its share of a chip's ideal speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KernelStyle {
    /// As fast as its work allows.
    #[default]
    Alone,
    /// Elementwise work, which is fused with its neighbours.
    Fused,
    /// Works along rows, in several passes: a norm, a softmax, a rotary embedding.
    Rows,
    /// The same, to make a matmul's operand narrow.
    Quantize,
    /// Moves rows between the order of tokens and that of experts.
    Routing,
    GroupedMatmul,
    /// Flash attention over whole sequences.
    Attention,
    /// Attention over a paged cache, for a chunk of a prompt or for one token a sequence.
    PagedPrefill,
    PagedDecode,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelMatmul {
    /// The factors of the batch, the rows, the contraction and the columns.
    pub factors: [Dims; 4],
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelAxis {
    pub factors: Dims,
    /// The most points of the space that they span which one step takes.
    pub block: usize,
    /// They span one of many groups that lie end to end, whatever the blocks.
    pub is_ragged: bool,
}

/// Vector work on each point of the space that `factors` span.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelLoop {
    pub factors: Dims,
    pub vector_ops: f64,
    pub transcendentals: f64,
}

impl Kernel {
    /// A kernel for `op` that does no work yet. See [`Rule::einsum`] for `einsum` and `whole`.
    pub fn new(module: &Module, op: OpId, einsum: &str, whole: &str) -> Result<Self, String> {
        let tensors = module[op].operands.iter().chain(&module[op].results);
        let types: Vec<_> = tensors.map(|&value| &module[value]).collect();
        let (rule, letters) = Rule::einsum(einsum, whole, &types)?;
        let (matmuls, loops, grid, style) = Default::default();
        Ok(Self { rule, matmuls, loops, grid, share: 1.0, style, letters })
    }

    pub fn styled(self, style: KernelStyle) -> Self {
        Self { style, ..self }
    }

    pub fn masked(self, share: f64) -> Self {
        Self { share, ..self }
    }

    /// Adds an axis to the grid, inside those that it has.
    pub fn steps(mut self, letters: &str, block: usize, is_ragged: bool) -> Self {
        self.grid.push(KernelAxis { factors: self.factors(letters), block, is_ragged });
        self
    }

    /// Adds a product, given the letters of its batch, rows, contraction and columns.
    pub fn matmul(mut self, letters: [&str; 4], dtype: DType) -> Self {
        let factors = letters.map(|letters| self.factors(letters));
        self.matmuls.push(KernelMatmul { factors, dtype });
        self
    }

    /// Adds this many operations for each point of the space that `letters` span.
    pub fn vector(mut self, letters: &str, vector_ops: f64, transcendentals: f64) -> Self {
        self.loops.push(KernelLoop { factors: self.factors(letters), vector_ops, transcendentals });
        self
    }

    fn factors(&self, letters: &str) -> Dims {
        let factor = |letter| self.letters.iter().position(|&known| known == letter);
        let letters = letters.chars().filter(char::is_ascii_alphabetic);
        letters.map(|letter| factor(letter).expect("a letter of the rule")).collect()
    }
}
