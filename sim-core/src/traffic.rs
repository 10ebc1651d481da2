//! What transfers ask of the network, in terms that need no knowledge of routes.
//!
//! The interconnect answers each posted transfer with a [`Demand`]. Links and channels are only
//! numbers here; the interconnect turns a launch's [`Traffic`] back into named links.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::SimTime;

/// How many classes of links there are for transfers to contend on.
pub const CHANNELS: usize = 54;

/// How one transfer goes when it has the network to itself.
#[derive(Clone, Debug)]
pub struct Demand {
    /// The part that does not depend on bandwidth. It comes first.
    pub latency: SimTime,
    /// The part that stretches when links are shared.
    pub streaming: SimTime,
    /// The share of each channel that streaming at full speed takes, from 0 to 1.
    pub shares: [f32; CHANNELS],
    pub traffic: Traffic,
}

/// The links that a pattern of communication uses, for each byte of its size.
#[derive(Debug, PartialEq)]
pub struct Footprint {
    pub loads: Vec<LinkLoad>,
    /// The loads are those of one line of chips per axis, and every parallel line has the same.
    pub is_folded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkLoad {
    pub link: u32,
    pub bytes: f64,
    pub seconds: f64,
}

/// Everything that crossed the network: footprints, and the bytes that scale each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic(Vec<(Arc<Footprint>, f64)>);

impl Traffic {
    pub fn of(footprint: Arc<Footprint>, bytes: f64) -> Self {
        Self(vec![(footprint, bytes)])
    }

    /// Adds `times` copies of `other`. Repeats of a pattern take no more space.
    pub fn add(&mut self, other: &Self, times: u64) {
        for (footprint, bytes) in &other.0 {
            let same = self.0.iter().position(|(known, _)| Arc::ptr_eq(known, footprint));
            let equal = || self.0.iter().position(|(known, _)| known == footprint);
            match same.or_else(equal) {
                Some(index) => self.0[index].1 += bytes * times as f64,
                None => self.0.push((Arc::clone(footprint), bytes * times as f64)),
            }
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = (&Footprint, f64)> {
        self.0.iter().map(|(footprint, bytes)| (&**footprint, *bytes))
    }
}

/// How busy the links were. This is the `network` section of a run record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkUse {
    /// One entry for each of `x`, `y`, `z`, `die`, `pcie` and `dcn` that carried anything.
    pub axes: Vec<AxisUse>,
    /// The busiest links, busiest first.
    pub hottest_links: Vec<LinkUse>,
    /// The plane of chips, of one z, in which the busiest ICI link starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plane: Option<PlaneUse>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlaneUse {
    pub z: u32,
    /// By y, then x: for each axis, the utilisation of the busier direction of the cable that leads
    /// up it from that chip, if there is one.
    pub rows: Vec<Vec<[Option<f32>; 3]>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AxisUse {
    pub axis: String,
    /// Summed over the axis's links and both their directions.
    pub bytes: f64,
    /// The fraction of the time that its links were busy, on average.
    pub utilisation: f64,
    /// The same for its busiest link.
    pub peak_utilisation: f64,
}

/// One direction of one link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkUse {
    pub axis: String,
    pub from: String,
    pub to: String,
    pub bytes: f64,
    pub utilisation: f64,
}
