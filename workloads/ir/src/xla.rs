//! XLA's spelling: the names under which its own instructions appear as composites and custom
//! calls, and its lists.

use std::str::FromStr;

/// A composite that the TPU compiler has already made one kernel.
pub const FUSION: &str = "xla.fusion";
/// A custom call that copies its operand into the layout of its result.
pub const COPY: &str = "xla.copy";
/// A copy between memories that runs beside later ops, until its result is used.
pub const COPY_START: &str = "xla.copy_start";
/// A custom call that reads its operand's buffer as another shape.
pub const BITCAST: &str = "xla.bitcast";

/// Custom calls that return their one operand and only tell the compiler something about it.
pub const ANNOTATIONS: &[&str] = &[
    "annotate_device_placement",
    "AssumeGatherIndicesInBound",
    "InspectSharding",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "Noop",
    "Pin",
    "Unpin",
];

/// Whether a custom call or composite is one of CHLO's elementwise functions, such as `chlo.erf`.
pub fn is_special_function(name: &str) -> bool {
    const FUNCTIONS: &str = "acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf \
        erf_inv erfc is_inf is_neg_inf is_pos_inf lgamma mulhi next_after polygamma sinh square tan zeta";
    let function = name.strip_prefix("chlo.").or(name.strip_prefix("mhlo."));
    function.is_some_and(|function| FUNCTIONS.split(' ').any(|known| known == function))
}

/// Reads a list such as `8,128`.
pub(crate) fn comma_separated<T: FromStr, C: FromIterator<T>>(list: &str) -> Option<C> {
    list.split_terminator(',').map(|item| item.trim().parse().ok()).collect()
}
