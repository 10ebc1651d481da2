//! Groups of devices, and the two moves that every collective is made of: joining the members'
//! arrays, and giving each member its piece of one. Where groups lie along the axes of the device
//! grid, as those of a mesh do, both only rearrange strides.

use std::sync::Arc;

use tpusim_ir::{Module, OpKind, Sharding};

use super::movement::concatenate;
use crate::cpu::walk::all_offsets;
use crate::error::{Error, ErrorKind, Result};
use crate::run::Call;
use crate::tensor::{Layout, Sizes, Tensor};

/// The finest split of a device's number into digits that the program's meshes agree on.
pub(crate) fn device_grid<'a>(
    module: &'a Module,
    ports: impl Iterator<Item = &'a Arc<Sharding>>,
) -> Sizes {
    let mut strides =
        vec![1, module.partition_count, module.partition_count * module.replica_count];
    if module.partition_count > 1 {
        let manual = module.ops.values().filter_map(|op| {
            if let OpKind::ManualComputation(manual) = &op.kind {
                manual.in_shardings.iter().chain(&manual.out_shardings).next()
            } else {
                None
            }
        });
        for mesh in manual.chain(ports).map(|sharding| &sharding.mesh).chain(&module.meshes) {
            for stride in (0..mesh.axes.len()).map(|axis| mesh.stride(mesh.axis(axis))) {
                if !strides.contains(&stride)
                    && strides.iter().all(|&other| other.max(stride) % other.min(stride) == 0)
                {
                    strides.push(stride);
                }
            }
        }
    }
    strides.sort_unstable();
    strides.dedup();
    strides.windows(2).rev().map(|pair| pair[1] / pair[0]).collect()
}

pub(super) struct Groups {
    pub(super) grid: Sizes,
    pub(super) members: tpusim_ir::Groups,
    /// Each device's group, and its place in it.
    places: Vec<(usize, usize)>,
    /// The grid's axes that a group spans, from major to minor, if groups lie along axes.
    axes: Option<Sizes>,
}

impl Groups {
    pub(super) fn new(members: tpusim_ir::Groups, grid: &[usize]) -> Result<Self> {
        let mut places = vec![(usize::MAX, 0); grid.iter().product()];
        for (group, devices) in members.iter().enumerate() {
            for (place, &device) in devices.iter().enumerate() {
                if let Some(known) = places.get_mut(device as usize) {
                    *known = (group, place);
                }
            }
        }
        let equal = members.iter().all(|group| group.len() * members.len() == places.len());
        if !equal || places.iter().any(|place| place.0 == usize::MAX) {
            return Err(Error::invalid(format!(
                "the groups must be of one size and hold each of the {} devices once",
                places.len()
            )));
        }
        Ok(Self { grid: grid.into(), axes: spanned_axes(&members, grid), members, places })
    }

    pub(super) fn size(&self) -> usize {
        self.members[0].len()
    }

    /// Refuses a collective that only some members of a group reach.
    pub(super) fn require_together(&self, call: &Call) -> Result<()> {
        let Some(active) = call.active_devices() else { return Ok(()) };
        let find = |group: &[u32], wanted: bool| {
            group.iter().copied().find(|&device| active[device as usize] == wanted)
        };
        match self.members.iter().find_map(|group| find(group, true).zip(find(group, false))) {
            Some((waiting, absent)) => Err(Error::new(
                ErrorKind::FailedPrecondition,
                format!(
                    "deadlock: device {waiting} waits in a collective for device {absent}, whose control flow does not reach it"
                ),
            )),
            None => Ok(()),
        }
    }

    /// Gives each device its group's arrays, concatenated along `dimension`.
    pub(super) fn join(&self, x: Tensor, dimension: usize) -> Result<Tensor> {
        let (lanes, mut shape) = (self.grid.len(), Sizes::from_slice(x.shape()));
        shape[dimension] *= self.size();
        let Some(axes) = &self.axes else {
            let group = |group: usize| {
                concatenate(
                    &self.members[group]
                        .iter()
                        .map(|&device| x.lane(&self.grid, device as usize))
                        .collect::<Vec<_>>(),
                    dimension,
                )
            };
            let joined = Tensor::stack(&[self.members.len()], group)?;
            let offsets: Vec<_> = self
                .places
                .iter()
                .map(|place| Some(joined.lane_offset(&[self.members.len()], place.0)))
                .collect();
            return joined.relocate(&self.grid, &offsets);
        };
        let mut x = x.spread(&self.grid);
        for &axis in axes.iter().rev() {
            x.layout.insert(lanes + dimension, self.grid[axis], x.layout.strides[axis]);
            x.layout.dims[axis] = 1;
        }
        x.with_lanes(lanes).reshape(&shape)
    }

    /// Gives each device the piece, along `dimension`, that belongs to its place in its group.
    pub(super) fn deal(&self, mut x: Tensor, dimension: usize) -> Result<Tensor> {
        let dim = x.lanes + dimension;
        x.layout.dims[dim] /= self.size();
        let mut step = x.layout.dims[dim] as isize * x.layout.strides[dim];
        let Some(axes) = &self.axes else {
            let offsets: Vec<_> = self
                .places
                .iter()
                .enumerate()
                .map(|(device, place)| {
                    Some(x.lane_offset(&self.grid, device) + place.1 as isize * step)
                })
                .collect();
            return x.relocate(&self.grid, &offsets);
        };
        let mut x = x.spread(&self.grid);
        for &axis in axes.iter().rev() {
            x.layout.strides[axis] += step;
            step *= self.grid[axis] as isize;
        }
        Ok(x.with_lanes(self.grid.len()))
    }
}

fn spanned_axes(members: &[Vec<u32>], grid: &[usize]) -> Option<Sizes> {
    let (first, devices) = (&members[0], Layout::row_major(grid));
    let (mut axes, mut spanned) = (Sizes::new(), 1);
    while spanned < first.len() {
        let axis = devices
            .strides
            .iter()
            .position(|&stride| stride == first[spanned] as isize - first[0] as isize)?;
        axes.insert(0, axis);
        spanned *= grid[axis];
    }
    let steps = all_offsets(&devices.axes(axes.iter().copied()));
    let follows = |group: &Vec<u32>| {
        group.iter().map(|&device| device as isize - group[0] as isize).eq(steps.iter().copied())
    };
    members.iter().all(follows).then_some(axes)
}
