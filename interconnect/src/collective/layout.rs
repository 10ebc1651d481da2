//! Where the members of some groups lie in the machine.
//!
//! A device has five coordinates: its place on its chip, x, y, z, and its slice. A group that is
//! every combination of some values of each is a *grid*, and can run a collective one dimension at
//! a time. Any mesh axis that JAX lays on a torus gives grids, split and strided ones included.

use tpusim_core::{ChipId, DeviceId, Groups, Hardware, Placement, RunError};

use crate::Topology;

pub(super) const DIMENSIONS: usize = 5;
pub(super) const CORE: usize = 0;
pub(super) const ICI: [usize; 3] = [1, 2, 3];
pub(super) const SLICE: usize = 4;

pub(super) type Position = [u32; DIMENSIONS];

/// The values, ascending, that a group has in each dimension.
pub(super) type Grid<'a> = [&'a [u32]; DIMENSIONS];

/// Groups that are all grids of the same extents.
pub(super) struct Grids {
    pub extents: [u32; DIMENSIONS],
    /// The values of each dimension of each group, one after another.
    values: Vec<u32>,
    /// The groups fill the machine, and divide every line of it as they do the lines beside it.
    pub is_symmetric: bool,
}

/// The device at `position` of a launch.
#[inline]
pub(super) fn device_at(placement: &Placement, position: u32) -> Result<DeviceId, RunError> {
    let devices = placement.devices();
    devices.get(position as usize).copied().ok_or_else(|| {
        let count = devices.len();
        RunError::Invalid(format!("a collective names device {position} of a launch on {count}"))
    })
}

/// The members of each group, one group after another.
pub(super) fn members(
    hardware: &Hardware,
    groups: &Groups,
    placement: &Placement,
) -> Result<Vec<DeviceId>, RunError> {
    let mut is_taken = vec![false; hardware.device_count() as usize];
    let positions = groups.members();
    let mut members = Vec::with_capacity(positions.len());
    for &position in positions.iter() {
        let device = device_at(placement, position)?;
        if std::mem::replace(&mut is_taken[device.0 as usize], true) {
            return Err(RunError::Invalid(format!("device {device} is in a collective twice")));
        }
        members.push(device);
    }
    Ok(members)
}

/// For each device, the lowest id in its group. That is the same however the groups were listed.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Leaders(Vec<u32>);

impl Leaders {
    const NONE: u32 = u32::MAX;

    pub fn new(
        hardware: &Hardware,
        groups: &Groups,
        placement: &Placement,
    ) -> Result<Self, RunError> {
        let mut leaders = vec![Self::NONE; hardware.device_count() as usize];
        for group in members(hardware, groups, placement)?.chunks(groups.size() as usize) {
            let lowest = group.iter().fold(Self::NONE, |lowest, device| lowest.min(device.0));
            group.iter().for_each(|device| leaders[device.0 as usize] = lowest);
        }
        Ok(Self(leaders))
    }

    /// One group after another.
    pub fn members(&self) -> Vec<DeviceId> {
        let led = (0..).zip(&self.0).filter(|(_, leader)| **leader != Self::NONE);
        let mut members: Vec<_> = led.map(|(device, _)| DeviceId(device)).collect();
        members.sort_by_key(|device| self.0[device.0 as usize]);
        members
    }
}

/// The position of every device, by id.
pub(super) fn positions(hardware: &Hardware) -> Vec<Position> {
    let mut positions = vec![[0; DIMENSIONS]];
    for (dimension, extent) in machine_extents(hardware).into_iter().enumerate() {
        let inner = positions.len();
        for value in 1..extent {
            positions.extend_from_within(..inner);
            positions[value as usize * inner..].iter_mut().for_each(|p| p[dimension] = value);
        }
    }
    positions
}

fn machine_extents(hardware: &Hardware) -> [u32; DIMENSIONS] {
    let [x, y, z] = hardware.shape().0;
    [hardware.chip().devices_per_chip, x, y, z, hardware.slices()]
}

pub(super) fn chip_at(topology: &Topology, [_, x, y, z, slice]: Position) -> ChipId {
    topology.chip_at(slice, [x, y, z])
}

impl Grids {
    /// `None` unless every group of `size` is a grid, and all have the same extents.
    pub fn find(
        hardware: &Hardware,
        positions: &[Position],
        members: &[DeviceId],
        size: u32,
    ) -> Option<Self> {
        let whole = machine_extents(hardware);
        let mut last_seen_in = whole.map(|extent| vec![usize::MAX; extent as usize]);
        let mut lowest_beside = whole.map(|extent| vec![None; extent as usize]);
        let mut grids = Self {
            extents: [0; DIMENSIONS],
            values: Vec::new(),
            is_symmetric: members.len() == positions.len(),
        };
        for (index, group) in members.chunks(size as usize).enumerate() {
            for dimension in 0..DIMENSIONS {
                let start = grids.values.len();
                for value in group.iter().map(|device| positions[device.0 as usize][dimension]) {
                    if std::mem::replace(&mut last_seen_in[dimension][value as usize], index)
                        != index
                    {
                        grids.values.push(value);
                    }
                }
                let values = &mut grids.values[start..];
                values.sort_unstable();
                if index > 0 && grids.extents[dimension] != values.len() as u32 {
                    return None;
                }
                grids.extents[dimension] = values.len() as u32;
                for &value in values.iter() {
                    let lowest = lowest_beside[dimension][value as usize].get_or_insert(values[0]);
                    grids.is_symmetric &= *lowest == values[0];
                }
            }
        }
        (grids.extents.iter().product::<u32>() == size).then_some(grids)
    }

    pub fn iter(&self) -> impl Iterator<Item = Grid<'_>> {
        self.values.chunks(self.extents.iter().sum::<u32>() as usize).map(|mut rest| {
            self.extents.map(|extent| rest.split_off(..extent as usize).expect("a whole grid"))
        })
    }

    /// The chips of one group in one slice.
    pub fn chips(&self) -> u32 {
        ICI.iter().map(|&dimension| self.extents[dimension]).product()
    }
}

/// Visits every position of `grid`, with the first dimension running fastest.
pub(super) fn for_each_position(grid: Grid, mut visit: impl FnMut(Position)) {
    let [cores, xs, ys, zs, slices] = grid;
    for &slice in slices {
        for (&z, &y) in zs.iter().flat_map(|z| ys.iter().map(move |y| (z, y))) {
            for &x in xs {
                cores.iter().for_each(|&core| visit([core, x, y, z, slice]));
            }
        }
    }
}

/// The chips of `grid` as a cycle in which each is next to the one before, if the grid has one.
pub(super) fn cycle(grid: Grid) -> Vec<[u32; 3]> {
    let first = (0..3).find(|&axis| grid[ICI[axis]].len() > 1).unwrap_or(0);
    let [second, third] = [(first + 1) % 3, (first + 2) % 3];
    let mut columns = Vec::new();
    for (turn, &outer) in grid[ICI[third]].iter().enumerate() {
        columns.extend(boustrophedon(grid[ICI[second]], turn).map(|inner| (inner, outer)));
    }
    let at = |row: u32, &(inner, outer): &(u32, u32)| {
        let mut coords = [0; 3];
        (coords[first], coords[second], coords[third]) = (row, inner, outer);
        coords
    };
    // Out along the first row, and back up and down the columns.
    let rows = grid[ICI[first]];
    let mut cycle: Vec<_> = columns.iter().map(|column| at(rows[0], column)).collect();
    for (turn, column) in columns.iter().rev().enumerate() {
        cycle.extend(boustrophedon(&rows[1..], turn).map(|row| at(row, column)));
    }
    cycle
}

/// `values` forwards on even turns and backwards on odd ones.
fn boustrophedon(values: &[u32], turn: usize) -> impl Iterator<Item = u32> {
    let count = values.len();
    (0..count).map(move |i| values[if turn.is_multiple_of(2) { i } else { count - 1 - i }])
}

/// Sorts devices so that each is near the one before.
pub(super) fn snake_key([core, x, y, z, slice]: Position) -> [u32; DIMENSIONS] {
    let turned = |value: u32, turn: u32| if turn.is_multiple_of(2) { value } else { !value };
    [slice, z, turned(y, z), turned(x, y + z), core]
}
