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
/// let causal = 0.5;
/// let kernel = Kernel::new(&builder.module, op, "bs(kg)d,btkd,btkd->bs(kg)d", "td")?
///     .matmul(["bkg", "s", "d", "t"], DType::Bf16, causal)
///     .matmul(["bkg", "s", "t", "d"], DType::Bf16, causal)
///     .vector("bkgst", 8.0 * causal, causal);
/// builder.module.kernels.insert(op, kernel.into());
/// # Ok::<(), String>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub rule: Rule,
    pub matmuls: Vec<KernelMatmul>,
    pub loops: Vec<KernelLoop>,
    pub style: KernelStyle,
    letters: Vec<char>,
}

/// Which family of kernels one belongs to. Each reaches its own share of a chip's ideal speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KernelStyle {
    /// As fast as its work allows.
    #[default]
    Alone,
    /// Elementwise work, which is fused with its neighbours.
    Fused,
    /// Works along rows, in several passes: a norm, a softmax, a rotary embedding.
    Rows,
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
    /// How many such products there are: below 1 where a mask lets blocks be skipped.
    pub count: f64,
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
        let style = KernelStyle::default();
        Ok(Self { rule, matmuls: Vec::new(), loops: Vec::new(), style, letters })
    }

    pub fn styled(self, style: KernelStyle) -> Self {
        Self { style, ..self }
    }

    /// Adds `count` products, given the letters of their batch, rows, contraction and columns.
    pub fn matmul(mut self, letters: [&str; 4], dtype: DType, count: f64) -> Self {
        let factors = letters.map(|letters| self.factors(letters));
        self.matmuls.push(KernelMatmul { factors, dtype, count });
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
