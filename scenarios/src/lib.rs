//! A simulator and emulator of Google TPU slices.
