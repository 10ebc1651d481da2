//! The program representation that every workload becomes.
