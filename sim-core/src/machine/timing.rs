//! What a launch took, and where the time went.

use crate::{SimTime, Tag, Traffic};

/// The result of a launch. `total` is `compute + exposed`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    pub total: SimTime,
    pub compute: SimTime,
    /// Time spent waiting for transfers.
    pub exposed: SimTime,
    /// The part of `compute` during which a transfer was in flight.
    pub overlapped: SimTime,
    /// Indexed by [`Tag`], up to the highest that ran.
    pub tags: Vec<TagTime>,
    /// `tpusim_interconnect::network_use` turns this into figures per axis and the hottest links.
    pub traffic: Traffic,
    /// The first [`Self::MAX_SPANS`] spans, in the order in which they ended.
    pub spans: Vec<Span>,
}

impl Timing {
    pub const MAX_SPANS: usize = 4096;

    pub fn tag(&self, tag: Tag) -> TagTime {
        self.tags.get(tag.0 as usize).copied().unwrap_or_default()
    }
}

/// The sums for one tag. A wait counts for the tag of the step that started its transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TagTime {
    /// Compute steps run and transfers started.
    pub count: u64,
    /// How long the device computed or waited. Over all tags this sums to the total.
    pub time: SimTime,
    /// How long its transfers were in flight, hidden or not.
    pub in_flight: SimTime,
}

/// One interval of a launch's timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub tag: Tag,
    pub kind: SpanKind,
    /// From the start of the launch.
    pub start: SimTime,
    pub duration: SimTime,
    /// How many times it stands for: the trips of a loop that follow it have no spans of their own.
    pub repeats: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanKind {
    Compute,
    Wait,
    Transfer,
}
