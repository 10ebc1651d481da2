//! Transformer families as programs, and their training steps.
