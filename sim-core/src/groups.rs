//! Which devices take part in a launch, and which of them talk to each other.
//!
//! These lists can have thousands of entries and they key the machine's caches, so they are shared
//! and carry their hash: cloning, hashing and comparing one with its clone take constant time.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::DeviceId;

/// The device at each position of a launch: JAX's device assignment, flattened.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    devices: Shared<Vec<DeviceId>>,
    highest: Option<DeviceId>,
}

/// Disjoint groups of positions, all of one size: XLA's replica groups.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Groups(Shared<GroupsForm>);

/// The (source, destination) positions of a permute.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pairs(Shared<Vec<(u32, u32)>>);

#[derive(Debug, PartialEq, Eq, Hash)]
enum GroupsForm {
    Mesh { shape: Vec<u32>, axes: Vec<usize> },
    Listed { size: u32, members: Vec<u32> },
}

impl Placement {
    pub fn new(devices: impl IntoIterator<Item = DeviceId>) -> Self {
        let devices: Vec<_> = devices.into_iter().collect();
        Self { highest: devices.iter().copied().max(), devices: Shared::new(devices) }
    }

    /// Devices 0 to `count - 1`, in order.
    pub fn first(count: u32) -> Self {
        Self::new((0..count).map(DeviceId))
    }

    /// A grid of devices from device 0, with the size and the stride of each axis, the fastest first.
    pub fn strided(axes: impl IntoIterator<Item = (u32, u32)>) -> Self {
        Self::new(strided(axes).into_iter().map(DeviceId))
    }

    pub fn devices(&self) -> &[DeviceId] {
        &self.devices.value
    }

    pub(crate) fn highest(&self) -> Option<DeviceId> {
        self.highest
    }
}

impl Groups {
    /// The groups along `axes` (major first) of a row-major mesh of positions. This takes constant
    /// space. For a part of an axis, split that axis in `shape`.
    ///
    /// # Panics
    /// If an axis is repeated or not in the mesh, or the mesh is empty.
    pub fn along(shape: &[u32], axes: &[usize]) -> Self {
        let is_new = |i: usize| axes[i] < shape.len() && !axes[..i].contains(&axes[i]);
        assert!((0..axes.len()).all(is_new) && !shape.contains(&0), "axes {axes:?} of {shape:?}");
        Self(Shared::new(GroupsForm::Mesh { shape: shape.to_vec(), axes: axes.to_vec() }))
    }

    /// Groups of `size` from their members, one group after another. `None` unless they divide so.
    pub fn listed(size: u32, members: Vec<u32>) -> Option<Self> {
        let divides = !members.is_empty() && members.len().is_multiple_of(size as usize);
        divides.then(|| Self(Shared::new(GroupsForm::Listed { size, members })))
    }

    /// The members of one group.
    pub fn size(&self) -> u32 {
        match &*self.0.value {
            GroupsForm::Mesh { shape, axes } => axes.iter().map(|&axis| shape[axis]).product(),
            GroupsForm::Listed { size, .. } => *size,
        }
    }

    /// Every member, one group after another.
    pub fn members(&self) -> Cow<'_, [u32]> {
        let (shape, axes) = match &*self.0.value {
            GroupsForm::Listed { members, .. } => return Cow::Borrowed(members),
            GroupsForm::Mesh { shape, axes } => (shape, axes),
        };
        let across = (0..shape.len()).filter(|axis| !axes.contains(axis));
        let step = |axis: usize| (shape[axis], shape[axis + 1..].iter().product());
        Cow::Owned(strided(across.chain(axes.iter().copied()).rev().map(step)))
    }
}

/// The numbers at the points of a grid whose axes have these sizes and strides, the fastest first.
pub fn strided(axes: impl IntoIterator<Item = (u32, u32)>) -> Vec<u32> {
    let mut numbers = vec![0];
    for (size, stride) in axes {
        let inner = numbers.len();
        for step in 1..size {
            numbers.extend_from_within(..inner);
            numbers[step as usize * inner..].iter_mut().for_each(|it| *it += step * stride);
        }
    }
    numbers
}

impl Pairs {
    pub fn new(pairs: impl IntoIterator<Item = (u32, u32)>) -> Self {
        Self(Shared::new(pairs.into_iter().collect()))
    }

    pub fn as_slice(&self) -> &[(u32, u32)] {
        &self.0.value
    }
}

/// `Arc` compares by address first, so equal clones never compare their contents.
#[derive(Debug, PartialEq, Eq)]
struct Shared<T: Eq> {
    hash: u64,
    value: Arc<T>,
}

impl<T: Eq + Hash> Shared<T> {
    fn new(value: T) -> Self {
        Self { hash: FxBuildHasher.hash_one(&value), value: Arc::new(value) }
    }
}

impl<T: Eq> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self { hash: self.hash, value: Arc::clone(&self.value) }
    }
}

impl<T: Eq> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mesh_axes_expand_to_replica_groups() {
        assert_eq!(*Groups::along(&[2, 4], &[1]).members(), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(*Groups::along(&[2, 4], &[0]).members(), [0, 4, 1, 5, 2, 6, 3, 7]);
        let outer = Groups::along(&[2, 2, 2], &[2, 0]);
        assert_eq!((outer.size(), &*outer.members()), (4, &[0, 4, 1, 5, 2, 6, 3, 7][..]));
    }

    #[test]
    fn listed_groups_must_divide() {
        assert!(Groups::listed(2, vec![0, 1, 2]).is_none());
        assert!(Groups::listed(0, vec![0]).is_none());
    }
}
