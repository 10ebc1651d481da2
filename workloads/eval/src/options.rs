//! What a user chooses about how values are computed.

use tpusim_ir::TensorType;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Numerics {
    /// Matrix products take bf16 passes, subnormals are flushed, and what a TPU refuses is refused.
    #[default]
    Tpu,
    /// IEEE 754 arithmetic in every type.
    Ieee,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    pub numerics: Numerics,
    /// Large arrays are unknown, and so is whatever is computed from them.
    pub shapes_only: bool,
}

impl Options {
    /// With `shapes_only`, the most elements that a known array has.
    pub const SMALL_ELEMENTS: usize = 1 << 18;

    /// Whether an array of this type holds data.
    pub fn keeps(&self, ty: &TensorType) -> bool {
        !self.shapes_only || ty.element_count() <= Self::SMALL_ELEMENTS
    }
}
