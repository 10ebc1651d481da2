//! Units, the chip catalogue and the simulated TPU machine.
