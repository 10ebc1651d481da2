//! A compiled program as the machine sees it: the steps that every device of a launch takes.
//!
//! A plan names no chip and no route. Its devices are *positions* 0, 1, 2, ... in the
//! [`Placement`](crate::Placement) that it is launched on, so one plan runs anywhere.

use std::sync::Arc;

use crate::{Bytes, ChipSpec, Groups, Pairs, SimTime, Work};

/// The steps of one launch, in the order that each device issues them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub steps: Vec<Step>,
}

/// One step, and the tag that its time is reported under.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub tag: Tag,
    pub action: Action,
}

/// Means something only to the plan's author. Tags index a table, so keep them dense.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u32);

/// Pairs a [`Action::Start`] with its [`Action::Wait`]. It is free again after the wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub u32);

/// An index into the values that a launch binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Parameter(pub u32);

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Keeps the device busy.
    Compute(Work),
    /// Posts a transfer and goes on. It runs beside later steps, delays their compute by its
    /// [`Transfer::interference`], and shares links with other transfers. If the slot is still in
    /// use, the device first waits for it.
    Start(Slot, Transfer),
    /// Like [`Self::Start`], for a collective that is done as a ring of permutes beside its matmul.
    /// Like any permute, it delays no compute.
    StartWindowed(Slot, Transfer),
    /// Blocks until the slot's transfer is done; at once if there is none. So a loop's body may
    /// wait for what the previous trip started. A launch ends by waiting for every slot.
    Wait(Slot),
    /// Repeats `body`. The cost of timing it does not grow with the trips.
    Loop { trips: Count, body: Vec<Step> },
    /// Runs the arm that the parameter selects, or the last if it is past the end.
    Branch { selector: Parameter, arms: Vec<Vec<Step>> },
}

/// A number that is known when the plan is made, or only when it is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Fixed(u64),
    Bound(Parameter),
}

/// Data that leaves or reaches every device of a launch at once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Transfer {
    /// A collective within each of `groups`. `bytes` is what each device puts in: its shard for an
    /// all-gather, and its whole operand otherwise.
    Collective { kind: CollectiveKind, bytes: Bytes, groups: Groups },
    /// An all-to-all of uneven parts. `sends[i * size + j]` goes from the `i`th to the `j`th member
    /// of every group, where `size` is the size of a group.
    RaggedAllToAll { sends: Arc<[Bytes]>, groups: Groups },
    /// Each source sends `bytes` to its destination.
    Permute { bytes: Bytes, pairs: Pairs },
    /// Each device sends this much to its host over PCIe.
    ToHost(Bytes),
    /// Each device receives this much from its host over PCIe.
    FromHost(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CollectiveKind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// From the first member of each group to the others.
    Broadcast,
}

impl Step {
    pub fn compute(tag: Tag, work: Work) -> Self {
        Self { tag, action: Action::Compute(work) }
    }

    /// A transfer that nothing overlaps: its start, and its wait straight after.
    pub fn blocking(tag: Tag, transfer: Transfer) -> [Self; 2] {
        const SLOT: Slot = Slot(u32::MAX);
        [
            Self { tag, action: Action::Start(SLOT, transfer) },
            Self { tag, action: Action::Wait(SLOT) },
        ]
    }
}

impl Transfer {
    /// The bytes that one device sends to others, if it goes round a ring.
    pub fn sent_bytes(&self) -> f64 {
        let share = match self {
            Self::Collective { kind, groups, .. } => {
                let size = f64::from(groups.size());
                match kind {
                    CollectiveKind::AllGather => size - 1.0,
                    CollectiveKind::AllReduce => 2.0 * (size - 1.0) / size,
                    _ => (size - 1.0) / size,
                }
            }
            Self::ToHost(_) | Self::FromHost(_) => 0.0,
            _ => 1.0,
        };
        self.bytes().0 as f64 * share
    }

    /// The time that it takes from the compute beside it, by its use of HBM and of the core. A
    /// permute is one copy, which the core only has to start.
    pub fn interference(&self, chip: &ChipSpec) -> SimTime {
        SimTime::from_seconds(match self {
            Self::ToHost(bytes) | Self::FromHost(bytes) => {
                bytes.0 as f64 * chip.offload_interference / chip.pcie_bandwidth.0
            }
            Self::Permute { .. } => 0.0,
            _ => self.sent_bytes() * chip.collective_interference / chip.device_hbm_bandwidth().0,
        })
    }

    /// The bytes that one device puts in; for a ragged all-to-all, the mean.
    pub fn bytes(&self) -> Bytes {
        match self {
            Self::Collective { bytes, .. }
            | Self::Permute { bytes, .. }
            | Self::ToHost(bytes)
            | Self::FromHost(bytes) => *bytes,
            Self::RaggedAllToAll { sends, groups } => {
                Bytes(sends.iter().copied().sum::<Bytes>().0 / u64::from(groups.size()))
            }
        }
    }
}
