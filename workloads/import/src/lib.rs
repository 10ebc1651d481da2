//! Readers for the program formats that JAX and XLA write.
