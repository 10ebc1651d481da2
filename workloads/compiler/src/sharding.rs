//! Decides how every value is cut across devices, as Shardy does.

mod atoms;
mod factors;
mod solver;
mod ties;

pub(crate) use atoms::{AtomSet, Atoms, Axes, Split};
pub(crate) use factors::{Share, compose, project};
pub(crate) use ties::{Shardings, propagate};
