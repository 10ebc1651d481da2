//! The C structs of the PJRT plugin interface.
