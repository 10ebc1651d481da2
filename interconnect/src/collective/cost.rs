//! From a routed pattern and a size to a time: the choice of algorithm, and what it costs.
//!
//! Streams are pipelined, so a pass lasts as long as its busiest link is busy, plus the latency of
//! its longest chain of messages. docs/interconnect.md says how each constant was fitted.

use std::sync::Arc;

use tpusim_core::{ChipSpec, CollectiveKind, Demand, SimTime, Traffic};

use super::pattern::{Pattern, Rings};

/// On a mesh, a shard is cut into parts for different axes only when it is longer than this.
const SHORT_SHARD_BYTES: f64 = 32.0 * 1024.0;

/// A pattern at one size. Times are in seconds.
pub(super) struct Cost<'a> {
    pattern: &'a Pattern,
    /// Bytes of the pattern's unit, over all passes.
    bytes: f64,
    latency: f64,
    streaming: f64,
}

impl<'a> Cost<'a> {
    /// `passes` of `bytes` each, after a start that takes `overhead`. Data crosses between slices
    /// before or after it moves within them, not meanwhile.
    fn of(
        chip: &ChipSpec,
        pattern: &'a Pattern,
        overhead: SimTime,
        passes: f64,
        bytes: f64,
    ) -> Self {
        let overhead = if pattern.stays_on_chip { chip.permute_overhead } else { overhead };
        let chain = chip.hop_latency * pattern.chain.hops.into()
            + chip.collective_step_latency * pattern.chain.steps.into()
            + chip.dcn_latency * pattern.crosses_slices.into();
        let latency = overhead.seconds() + passes * chain.seconds();
        let streaming = passes * bytes * (pattern.local_seconds + pattern.host_seconds);
        Self { pattern, bytes: passes * bytes, latency, streaming }
    }

    /// Adds the HBM traffic of `passes` over the part of a buffer that does not fit in VMEM. Links
    /// and HBM work side by side but wait for each other, so the two times add in quadrature.
    fn staged(mut self, chip: &ChipSpec, buffer: f64, passes: f64) -> Self {
        let in_hbm = (buffer - chip.vmem_per_core.0 as f64 / 2.0).max(0.0);
        self.streaming = self.streaming.hypot(passes * in_hbm / chip.device_hbm_bandwidth().0);
        self
    }

    fn at_least(self, streaming: f64) -> Self {
        Self { streaming: self.streaming.max(streaming), ..self }
    }

    fn total(&self) -> f64 {
        self.latency + self.streaming
    }

    pub fn into_demand(self) -> Demand {
        let busy =
            |seconds: f64| (seconds * self.bytes / self.streaming.max(1e-15)).min(1.0) as f32;
        Demand {
            latency: SimTime::from_seconds(self.latency),
            streaming: SimTime::from_seconds(self.streaming),
            shares: self.pattern.channel_seconds.map(busy),
            traffic: Traffic::of(Arc::clone(&self.pattern.footprint), self.bytes),
        }
    }
}

/// Any collective but an all-to-all, among `size` devices that each put in `bytes`.
pub(super) fn over_rings<'a>(
    chip: &ChipSpec,
    rings: &'a Rings,
    kind: CollectiveKind,
    size: f64,
    bytes: f64,
) -> Cost<'a> {
    let (gather, reduce) = (chip.gather_hbm_passes, chip.reduce_hbm_passes);
    let (shard, hbm_passes) = match kind {
        CollectiveKind::AllGather => (bytes, gather),
        // Trees that share no link deliver a broadcast as fast as a gather of as many bytes.
        CollectiveKind::Broadcast => (bytes / (size - 1.0), gather),
        CollectiveKind::AllReduce => (bytes / size, gather + reduce),
        _ => (bytes / size, reduce),
    };
    let stage = |cost: Cost<'a>| cost.staged(chip, shard * size, hbm_passes * (1.0 - 1.0 / size));
    let pass =
        |pattern, passes, bytes| Cost::of(chip, pattern, chip.collective_overhead, passes, bytes);
    let bulk = |passes: f64| match &rings.short {
        Some(short) if shard <= SHORT_SHARD_BYTES => pass(short, passes, shard),
        Some(short) => {
            let floor = pass(short, passes, SHORT_SHARD_BYTES);
            Cost { latency: floor.latency, ..pass(&rings.bulk, passes, shard) }
                .at_least(floor.streaming)
        }
        None => pass(&rings.bulk, passes, shard),
    };
    if kind == CollectiveKind::AllReduce {
        let (scatter_and_gather, whole) = (stage(bulk(2.0)), stage(pass(&rings.whole, 1.0, bytes)));
        return if whole.total() < scatter_and_gather.total() { whole } else { scatter_and_gather };
    }
    stage(match &rings.short {
        Some(ring) if rings.is_square => pass(ring, 1.0, shard),
        _ => bulk(1.0),
    })
}

/// An all-to-all among `size` devices that each put in `operand` bytes: `units` of the pattern.
pub(super) fn all_to_all<'a>(
    chip: &ChipSpec,
    pattern: &'a Pattern,
    size: f64,
    operand: f64,
    units: f64,
) -> Cost<'a> {
    let cost = Cost::of(chip, pattern, chip.collective_overhead, 1.0, units);
    let streaming =
        units * (pattern.local_seconds / chip.all_to_all_efficiency).max(pattern.host_seconds);
    // Bytes that only pass through a chip stay out of its memory: one read and one write.
    let cost = Cost { streaming, ..cost }.staged(chip, operand, 2.0);
    cost.at_least((size - 1.0) * chip.all_to_all_peer_overhead.seconds())
}

pub(super) fn permute<'a>(chip: &ChipSpec, pattern: &'a Pattern, bytes: f64) -> Cost<'a> {
    let streaming = bytes * pattern.local_seconds.max(pattern.host_seconds);
    let cost = Cost::of(chip, pattern, chip.permute_overhead, 1.0, bytes);
    Cost { streaming, ..cost }.staged(chip, bytes, 2.0)
}

pub(super) fn host_transfer<'a>(chip: &ChipSpec, pattern: &'a Pattern, bytes: f64) -> Cost<'a> {
    Cost::of(chip, pattern, chip.pcie_latency, 1.0, bytes)
}
