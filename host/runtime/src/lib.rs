//! A safe client for emulated TPU devices.
