//! Computes a program's values with TPU numerics.
