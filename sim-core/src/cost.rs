//! How long one device takes over a piece of work.

use crate::{Bytes, ChipSpec, SimTime};

/// What one compute step asks of one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    /// The matrix units' load, in FLOPs at the bf16 rate, padding included.
    pub mxu_flops: f64,
    /// The vector unit's load, in operations on one 32-bit element.
    pub vpu_ops: f64,
    /// Bytes read from and written to HBM.
    pub hbm_bytes: Bytes,
}

impl Work {
    /// The units run side by side, so the busiest one sets the time.
    pub fn time(&self, chip: &ChipSpec) -> SimTime {
        const LANES: f64 = 8.0 * 128.0;
        let mxu = self.mxu_flops / chip.device_flops();
        let vpu = self.vpu_ops / (LANES * chip.clock_hz * f64::from(chip.cores_per_device()));
        let hbm = self.hbm_bytes.0 as f64 / chip.device_hbm_bandwidth().0;
        SimTime::from_seconds(mxu.max(vpu).max(hbm))
    }
}
