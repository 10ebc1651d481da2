//! The PJRT plugin that shows JAX an emulated TPU slice.
