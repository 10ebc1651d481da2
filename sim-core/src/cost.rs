//! How long one device takes over a piece of work. docs/accuracy.md has the method and the fits.

use std::ops::AddAssign;

use crate::{Bytes, ChipSpec, SimTime};

/// Elements of 32 bits in a vector register.
const REGISTER: f64 = 8.0 * 128.0;
/// Cycles that the cross-lane unit takes over a register.
const SHUFFLE_CYCLES: f64 = 4.0;
/// The share of their bf16 rate that the matrix units reach on f16, which no TPU has in hardware.
const F16_RATE: f64 = 0.61;

/// What one compute step asks of one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    /// The matrix units' load, in FLOPs at the bf16 rate, padding included.
    pub mxu_flops: f64,
    /// The vector unit's load, in operations on one 32-bit element.
    pub vpu_ops: f64,
    /// Exponentials, logarithms, reciprocals and the like, which have a unit of their own.
    pub transcendentals: f64,
    /// 32-bit elements that move between lanes.
    pub shuffles: f64,
    /// Bytes read from and written to HBM.
    pub hbm_bytes: Bytes,
    /// The part of `hbm_bytes` that is written.
    pub hbm_written: Bytes,
    /// Rows written into part of a tile, each of which waits for the one before.
    pub row_updates: f64,
    /// How many kernels this is, each paying to start and to drain.
    pub kernels: f64,
    /// What a hand-written kernel loses beyond all that, waiting on its own steps.
    pub stall_seconds: f64,
}

impl Work {
    /// The units run side by side, so the busiest sets the time. A matmul also waits for its first
    /// operands and its last results, and those waits shrink with its size in windows.
    pub fn time(&self, chip: &ChipSpec) -> SimTime {
        SimTime::from_seconds(self.seconds(chip))
    }

    /// [`Self::time`] before it is rounded.
    pub fn seconds(&self, chip: &ChipSpec) -> f64 {
        let mxu = self.mxu_flops / (chip.device_flops() * chip.mxu_efficiency);
        let vector_cycles = (self.vpu_ops / f64::from(chip.vector_alus))
            .max(self.transcendentals)
            .max(self.shuffles * SHUFFLE_CYCLES);
        let vector =
            vector_cycles / (REGISTER * chip.clock_hz * f64::from(chip.cores_per_device()));
        let (bytes, written) = (self.hbm_bytes.0 as f64, self.hbm_written.0 as f64);
        let hbm = ((bytes - written) / chip.hbm_read_efficiency
            + written / chip.hbm_write_efficiency)
            / chip.device_hbm_bandwidth().0;
        let busy = if self.mxu_flops > 0.0 {
            let (longest, window) = (mxu.max(vector).max(hbm), chip.matmul_window.0 as f64);
            longest + (mxu + vector + hbm - longest) * window / (window + bytes).max(1.0)
        } else {
            vector.max(hbm / chip.loop_hbm_efficiency)
        };
        busy + self.row_updates * chip.row_update_time.seconds()
            + self.kernels * chip.kernel_overhead.seconds()
            + self.stall_seconds
    }

    /// This much of the work.
    pub fn scaled(&self, share: f64) -> Self {
        Self {
            mxu_flops: self.mxu_flops * share,
            vpu_ops: self.vpu_ops * share,
            transcendentals: self.transcendentals * share,
            shuffles: self.shuffles * share,
            hbm_bytes: Bytes((self.hbm_bytes.0 as f64 * share) as u64),
            hbm_written: Bytes((self.hbm_written.0 as f64 * share) as u64),
            row_updates: self.row_updates * share,
            kernels: self.kernels * share,
            stall_seconds: self.stall_seconds * share,
        }
    }
}

impl AddAssign<&Work> for Work {
    fn add_assign(&mut self, other: &Work) {
        self.mxu_flops += other.mxu_flops;
        self.vpu_ops += other.vpu_ops;
        self.transcendentals += other.transcendentals;
        self.shuffles += other.shuffles;
        self.hbm_bytes.0 = self.hbm_bytes.0.saturating_add(other.hbm_bytes.0);
        self.hbm_written.0 = self.hbm_written.0.saturating_add(other.hbm_written.0);
        self.row_updates += other.row_updates;
        self.kernels += other.kernels;
        self.stall_seconds += other.stall_seconds;
    }
}

/// `batch` products of a `rows` by `depth` matrix and a `depth` by `columns` one.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    pub batch: f64,
    pub rows: f64,
    pub depth: f64,
    pub columns: f64,
    pub format: MxuFormat,
    /// Products of bf16 pieces that make up one product: 1, 3 or 6 for f32.
    pub passes: u32,
}

/// What the matrix units multiply. A chip without a narrow format widens it to bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MxuFormat {
    Bf16,
    F16,
    Fp8,
    Int8,
    Int4,
}

impl Matmul {
    pub fn flops(&self) -> f64 {
        2.0 * self.batch * self.rows * self.depth * self.columns
    }

    /// The load in the terms of [`Work::mxu_flops`]. One operand is held in the array a square tile
    /// at a time while the other's rows stream past; the compiler picks which.
    pub fn mxu_flops(&self, chip: &ChipSpec) -> f64 {
        let side = f64::from(chip.mxu_side);
        let round_up = |extent: f64, step: f64| (extent / step).ceil() * step;
        // Loading the next tile takes as long as streaming half a side of rows.
        let held = |streamed: f64, held: f64| {
            round_up(streamed, 8.0).max(side / 2.0) * round_up(held, side)
        };
        let area = held(self.rows, self.columns).min(held(self.columns, self.rows));
        let narrow = |peak: f64| (peak / chip.bf16_flops * chip.narrow_mxu_efficiency).max(1.0);
        let rate = match self.format {
            MxuFormat::Bf16 => 1.0,
            MxuFormat::F16 => F16_RATE,
            MxuFormat::Fp8 => narrow(chip.fp8_flops),
            MxuFormat::Int8 => narrow(chip.int8_ops),
            MxuFormat::Int4 => narrow(chip.int4_ops.max(chip.int8_ops)),
        };
        2.0 * self.batch * area * round_up(self.depth, side) * f64::from(self.passes) / rate
    }

    /// Bytes fetched beyond the first time. Unless one operand fits in VMEM, both are read again
    /// for each square window of results, whose f32 sums fill half of VMEM.
    pub fn bytes_read_again(&self, chip: &ChipSpec) -> f64 {
        let element = match self.format {
            MxuFormat::Bf16 | MxuFormat::F16 => 2.0,
            MxuFormat::Fp8 | MxuFormat::Int8 => 1.0,
            MxuFormat::Int4 => 0.5,
        };
        let (left, right) = (self.rows * self.depth * element, self.depth * self.columns * element);
        let room = chip.vmem_per_core.0 as f64 / 2.0;
        if left.min(right) <= room / 4.0 {
            return 0.0;
        }
        let again = |extent: f64| (extent / (room / 4.0).sqrt().max(128.0) - 1.0).max(0.0);
        self.batch * (left * again(self.columns) + right * again(self.rows))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Generation;

    fn matmul(rows: f64, depth: f64, columns: f64, format: MxuFormat) -> Matmul {
        Matmul { batch: 1.0, rows, depth, columns, format, passes: 1 }
    }

    #[test]
    fn the_matrix_units_work_in_whole_tiles() {
        let load = |generation: Generation, depth| {
            matmul(1024.0, depth, 1024.0, MxuFormat::Bf16).mxu_flops(generation.spec())
        };
        assert_eq!(load(Generation::V5e, 129.0), load(Generation::V5e, 256.0));
        assert_eq!(load(Generation::V6e, 128.0), 2.0 * load(Generation::V5e, 128.0));
    }

    #[test]
    fn a_missing_format_runs_at_the_bf16_rate() {
        let load = |format| matmul(512.0, 512.0, 512.0, format).mxu_flops(Generation::Tpu7x.spec());
        assert_eq!(load(MxuFormat::Int8), load(MxuFormat::Bf16));
        assert!(load(MxuFormat::Fp8) < 0.6 * load(MxuFormat::Bf16));
    }

    #[test]
    fn no_work_beats_the_roofline() {
        for chip in Generation::ALL.iter().map(|generation| generation.spec()) {
            let work = Work { mxu_flops: 1e12, hbm_bytes: Bytes(1 << 30), ..Work::default() };
            let roofline = (1e12 / chip.device_flops()).max(1e9 / chip.device_hbm_bandwidth().0);
            assert!(work.seconds(chip) > roofline);
        }
    }
}
