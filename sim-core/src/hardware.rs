//! What a run simulates: a generation's figures, the shape of a slice and how many slices there are.
//!
//! Chips, devices and hosts are numbered from 0 over all slices, with x running fastest.

mod devices;
mod names;
mod shape;

pub use devices::{Device, Processes};
pub use names::listed_slices;
pub use shape::{Coords, Shape};

use std::fmt;
use std::str::FromStr;

use crate::{ChipSpec, Generation};

/// The most chips in a scenario, over all its slices.
pub const MAX_CHIPS: u32 = 262_144;
/// The most JAX devices that one process may see.
pub const MAX_DEVICES_PER_PROCESS: u32 = 16_384;

macro_rules! id {
    ($(#[doc = $doc:literal])+ $name:ident) => {
        $(#[doc = $doc])+
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A chip: `x + X * (y + Y * (z + Z * slice))`.
    ChipId
}
id! {
    /// A JAX device: `core_on_chip + devices_per_chip * chip`.
    DeviceId
}
id! {
    /// A host (a TPU VM), numbered as JAX numbers processes when each host runs one.
    HostId
}

/// Hardware that does not exist, or that is past a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HardwareError {
    #[error("unknown slice `{name}`: {fix}")]
    UnknownSlice { name: String, fix: String },
    #[error("`{0}` is not a shape, such as `2x4` or `4x4x8`")]
    BadShape(String),
    #[error("{slices} slices of {chips} chips: a scenario has from 1 to {MAX_CHIPS} chips")]
    ChipCount { slices: u64, chips: u32 },
    #[error("{0} devices are more than the limit of {MAX_DEVICES_PER_PROCESS} in a JAX process")]
    TooManyDevices(u32),
    #[error(
        "{0} cannot be twisted: only 3D tori of k x k x 2k or k x 2k x 2k chips can, \
         with k a multiple of 4, such as 4x4x8 and 4x8x8"
    )]
    NotTwistable(String),
    #[error("a process cannot have {chips} chips on a host with {host}: use 1, 2, 4 or all")]
    ChipsPerProcess { chips: u32, host: u32 },
    #[error(
        "{cores} TensorCores as {devices} devices: a chip has up to 8, shared evenly by 1 or 2"
    )]
    DevicesPerChip { cores: u32, devices: u32 },
}

/// One or more identical slices, joined by the data-centre network.
///
/// ```
/// let hardware: tpusim_core::Hardware = "v5p-256".parse()?;
/// assert_eq!(hardware.shape().to_string(), "4x4x8");
/// assert_eq!((hardware.chip_count(), hardware.host_count()), (128, 32));
/// # Ok::<(), tpusim_core::HardwareError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    generation: Generation,
    chip: ChipSpec,
    shape: Shape,
    twisted: bool,
    slices: u32,
}

impl FromStr for Hardware {
    type Err = HardwareError;

    /// Reads a Cloud name (`v4-8`, `v5litepod-16`, `tpu7x-512`) or `v5p:4x4x8`, in any letter case.
    fn from_str(name: &str) -> Result<Self, HardwareError> {
        let (generation, shape) = names::parse(name)?;
        Ok(Self { generation, chip: generation.spec().clone(), shape, twisted: false, slices: 1 })
    }
}

impl Hardware {
    /// The same slice `slices` times.
    pub fn with_slices(self, slices: u64) -> Result<Self, HardwareError> {
        let chips = self.chips_per_slice();
        if !(1..=u64::from(MAX_CHIPS / chips)).contains(&slices) {
            return Err(HardwareError::ChipCount { slices, chips });
        }
        Ok(Self { slices: slices as u32, ..self })
    }

    /// The same slice as a twisted torus.
    pub fn with_twist(self) -> Result<Self, HardwareError> {
        let [x, y, z] = self.shape.0;
        let twistable = self.wraparound() == [true; 3] && z == 2 * x && (y == x || y == z);
        if !twistable {
            return Err(HardwareError::NotTwistable(self.slice_name()));
        }
        Ok(Self { twisted: true, ..self })
    }

    /// The same slice with other figures for its chips.
    pub fn with_chip(self, chip: ChipSpec) -> Result<Self, HardwareError> {
        let (cores, devices) = (chip.cores_per_chip, chip.devices_per_chip);
        if cores > 8 || devices > 2 || cores % devices != 0 {
            return Err(HardwareError::DevicesPerChip { cores, devices });
        }
        Ok(Self { chip, ..self })
    }

    pub fn generation(&self) -> Generation {
        self.generation
    }

    pub fn chip(&self) -> &ChipSpec {
        &self.chip
    }

    /// Chips along x, y and z in one slice.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The shape as Cloud writes it for this generation: `2x4`, `2x2x1`.
    pub fn topology(&self) -> String {
        names::topology(self.generation, self.shape)
    }

    pub fn is_twisted(&self) -> bool {
        self.twisted
    }

    pub fn slices(&self) -> u32 {
        self.slices
    }

    /// The Cloud name of one slice (`v5e-8`), or `v5p:4x4x16` for a shape that has none.
    pub fn slice_name(&self) -> String {
        names::name(self.generation, self.shape)
    }

    /// Which axes have a link from their last chip back to their first.
    pub fn wraparound(&self) -> [bool; 3] {
        match names::flat_pod_side(self.generation) {
            Some(side) => self.shape.0.map(|extent| extent == side),
            None => [self.shape.0.iter().all(|extent| extent % 4 == 0); 3],
        }
    }

    /// The block of chips that one host drives.
    pub fn host_block(&self) -> Shape {
        let has_eight_chip_hosts = matches!(self.generation, Generation::V5e | Generation::V6e);
        if has_eight_chip_hosts && self.shape.len() == 8 {
            return self.shape;
        }
        let [x, y, _] = self.shape.0;
        Shape([x.min(2), y.min(2), 1])
    }

    pub fn chips_per_slice(&self) -> u32 {
        self.shape.len()
    }

    pub fn devices_per_slice(&self) -> u32 {
        self.chips_per_slice() * self.chip.devices_per_chip
    }

    pub fn chip_count(&self) -> u32 {
        self.chips_per_slice() * self.slices
    }

    pub fn device_count(&self) -> u32 {
        self.devices_per_slice() * self.slices
    }

    pub fn host_count(&self) -> u32 {
        self.chip_count() / self.host_block().len()
    }

    pub fn chip_of(&self, device: DeviceId) -> ChipId {
        ChipId(device.0 / self.chip.devices_per_chip)
    }

    pub fn slice_of(&self, chip: ChipId) -> u32 {
        chip.0 / self.chips_per_slice()
    }

    /// A chip's position in its own slice.
    pub fn coords_of(&self, chip: ChipId) -> Coords {
        self.shape.coords(chip.0 % self.chips_per_slice())
    }

    pub fn host_of(&self, chip: ChipId) -> HostId {
        HostId(self.block_of(chip, self.host_block()))
    }

    /// The chips that `host` drives, lowest first.
    pub fn chips_of(&self, host: HostId) -> impl Iterator<Item = ChipId> + use<> {
        let (shape, block) = (self.shape, self.host_block());
        let grid = shape.in_blocks_of(block);
        let corner = grid.coords(host.0 % grid.len());
        let first = host.0 / grid.len() * shape.len()
            + shape.index(std::array::from_fn(|axis| corner[axis] * block.0[axis]));
        (0..block.len()).map(move |index| ChipId(first + shape.index(block.coords(index))))
    }

    /// Which block holds `chip`, when blocks tile the slices and are numbered with x fastest.
    pub fn block_of(&self, chip: ChipId, block: Shape) -> u32 {
        let coords = self.coords_of(chip);
        let grid = self.shape.in_blocks_of(block);
        let position = std::array::from_fn(|axis| coords[axis] / block.0[axis]);
        self.slice_of(chip) * grid.len() + grid.index(position)
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.slices > 1 {
            write!(f, "{} x ", self.slices)?;
        }
        write!(f, "{}{}", self.slice_name(), if self.twisted { " (twisted)" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slice(name: &str) -> Hardware {
        name.parse().unwrap()
    }

    #[test]
    fn wraparound_follows_the_real_rules() {
        assert_eq!(slice("v4-64").wraparound(), [false; 3]);
        assert_eq!(slice("v5p-128").wraparound(), [true; 3]);
        assert_eq!(slice("v5e-64").wraparound(), [false; 3]);
        assert_eq!(slice("v6e-128").wraparound(), [false, true, false]);
        assert_eq!(slice("v5e-256").wraparound(), [true, true, false]);
    }

    #[test]
    fn only_some_shapes_twist() {
        assert!(slice("v4:4x4x8").with_twist().is_ok());
        assert!(slice("v5p:8x16x16").with_twist().is_ok());
        for name in ["v4:4x4x4", "v4:2x2x4", "v5p:4x4x12", "v5e-128"] {
            assert!(slice(name).with_twist().is_err(), "{name}");
        }
    }

    #[test]
    fn the_chip_limit_is_named() {
        assert_eq!(slice("v6e-256").with_slices(1024).unwrap().chip_count(), MAX_CHIPS);
        let error = slice("v6e-256").with_slices(1025).unwrap_err();
        assert!(error.to_string().contains("262144"));
        assert!(slice("v6e-256").with_slices(0).is_err());
        let huge = ChipSpec { cores_per_chip: 4096, ..Generation::V6e.spec().clone() };
        assert!(slice("v6e-256").with_chip(huge).unwrap_err().to_string().contains("up to 8"));
    }
}
