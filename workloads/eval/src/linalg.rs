//! Dense factorizations, as LAPACK defines them, on ndarray views whose rows are contiguous.
//!
//! Each one recurses or works in panels, so that nearly all its arithmetic is in `matmul`.

mod eigh;
mod qr;
mod scalar;
mod triangular;

pub(crate) use self::eigh::eigh;
pub(crate) use self::qr::{householder_product, qr};
pub(crate) use self::scalar::Scalar;
pub(crate) use self::triangular::{cholesky, lu, solve_lower};
