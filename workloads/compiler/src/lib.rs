//! Turns a program into the plan that a TPU slice would run.
