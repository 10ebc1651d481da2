//! The devices of a slice as JAX lists them on real TPUs.

use super::{Coords, DeviceId, Hardware, HardwareError, HostId, MAX_DEVICES_PER_PROCESS, Shape};

/// How the chips are divided among processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processes {
    /// One process sees every device, as on no real multi-host slice. Devices are listed by id.
    One,
    /// Each process drives one such block of chips: see [`Hardware::process_block`].
    PerBlock(Shape),
}

/// One JAX device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    pub id: DeviceId,
    pub process: u32,
    pub host: HostId,
    pub coords: Coords,
    pub core_on_chip: u32,
    /// JAX's `slice_index`, which devices have only when there are several slices.
    pub slice_index: Option<u32>,
}

impl Hardware {
    /// Every device in the order of `jax.devices()`: by process, then by id.
    pub fn devices(&self, processes: Processes) -> Result<Vec<Device>, HardwareError> {
        if self.device_count() > MAX_DEVICES_PER_PROCESS {
            return Err(HardwareError::TooManyDevices(self.device_count()));
        }
        let device = |id| self.device(DeviceId(id), processes);
        let mut devices: Vec<_> = (0..self.device_count()).map(device).collect();
        devices.sort_by_key(|device| device.process);
        Ok(devices)
    }

    pub fn device(&self, id: DeviceId, processes: Processes) -> Device {
        let chip = self.chip_of(id);
        Device {
            id,
            process: match processes {
                Processes::One => 0,
                Processes::PerBlock(block) => self.block_of(chip, block),
            },
            host: self.host_of(chip),
            coords: self.coords_of(chip),
            core_on_chip: id.0 % self.chip.devices_per_chip,
            slice_index: (self.slices > 1).then(|| self.slice_of(chip)),
        }
    }

    /// The block that a process drives when it has `chips` of its host's chips.
    pub fn process_block(&self, chips: u32) -> Result<Shape, HardwareError> {
        let host = self.host_block();
        let blocks = [host, Shape([2, 2, 1]), Shape([1, 2, 1]), Shape([1, 1, 1])];
        let block = blocks.into_iter().find(|block| block.len() == chips && block.tiles(host));
        block.ok_or(HardwareError::ChipsPerProcess { chips, host: host.len() })
    }
}

impl Device {
    /// Python's `repr(device)`.
    pub fn python_repr(&self) -> String {
        let Self { id, process, coords: [x, y, z], core_on_chip, .. } = self;
        self.wrapped(format!(
            "TpuDevice(id={id}, process_index={process}, coords=({x},{y},{z}), \
             core_on_chip={core_on_chip})"
        ))
    }

    /// Python's `str(device)`.
    pub fn python_str(&self) -> String {
        let Self { id, process, coords: [x, y, z], core_on_chip, .. } = self;
        self.wrapped(format!("TPU_{id}(process={process},({x},{y},{z},{core_on_chip}))"))
    }

    fn wrapped(&self, text: String) -> String {
        match self.slice_index {
            Some(slice) => format!("MegaScalePjRtDevice(wrapped={text}, slice_id={slice})"),
            None => text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `id(xyz)` for each device, with `|` between processes.
    fn listing(name: &str) -> String {
        let hardware: Hardware = name.parse().unwrap();
        let devices = hardware.devices(Processes::PerBlock(hardware.host_block())).unwrap();
        let entry = |d: &Device| format!("{}({}{}{})", d.id, d.coords[0], d.coords[1], d.coords[2]);
        let process = |devices: &[Device]| devices.iter().map(entry).collect::<Vec<_>>().join(" ");
        devices.chunk_by(|a, b| a.process == b.process).map(process).collect::<Vec<_>>().join(" | ")
    }

    #[test]
    fn listings_match_real_slices() {
        for name in ["v2-8", "v3-8", "tpu7x-8"] {
            assert_eq!(listing(name), "0(000) 1(000) 2(100) 3(100) 4(010) 5(010) 6(110) 7(110)");
        }
        assert!(listing("v3-32").starts_with(
            "0(000) 1(000) 2(100) 3(100) 8(010) 9(010) 10(110) 11(110) | \
             4(200) 5(200) 6(300) 7(300) 12(210) 13(210) 14(310) 15(310) | \
             16(020) 17(020) 18(120) 19(120) 24(030) 25(030) 26(130) 27(130) | "
        ));
        for name in ["v4-8", "v5p-8"] {
            assert_eq!(listing(name), "0(000) 1(100) 2(010) 3(110)");
        }
        assert_eq!(
            listing("v4-32"),
            "0(000) 1(100) 2(010) 3(110) | 4(001) 5(101) 6(011) 7(111) | \
             8(002) 9(102) 10(012) 11(112) | 12(003) 13(103) 14(013) 15(113)"
        );
        for name in ["v5e-8", "v6e-8"] {
            assert_eq!(listing(name), "0(000) 1(100) 2(010) 3(110) 4(020) 5(120) 6(030) 7(130)");
        }
        for name in ["v5litepod-16", "v6e-16"] {
            assert_eq!(
                listing(name),
                "0(000) 1(100) 4(010) 5(110) | 2(200) 3(300) 6(210) 7(310) | \
                 8(020) 9(120) 12(030) 13(130) | 10(220) 11(320) 14(230) 15(330)"
            );
        }
        let two_hosts = listing("tpu7x-16");
        assert!(two_hosts.contains("7(110) | 8(001)") && two_hosts.ends_with("15(111)"));
        assert_eq!(listing("v5e:1x2"), "0(000) 1(010)");
    }

    #[test]
    fn devices_print_as_on_real_slices() {
        let hardware: Hardware = "v3-8".parse().unwrap();
        let device = hardware.device(DeviceId(3), Processes::One);
        assert_eq!(device.python_str(), "TPU_3(process=0,(1,0,0,1))");
        assert_eq!(
            device.python_repr(),
            "TpuDevice(id=3, process_index=0, coords=(1,0,0), core_on_chip=1)"
        );
        let hardware = hardware.with_slices(2).unwrap();
        let per_chip = Processes::PerBlock(hardware.process_block(1).unwrap());
        assert_eq!(
            hardware.device(DeviceId(10), per_chip).python_str(),
            "MegaScalePjRtDevice(wrapped=TPU_10(process=5,(1,0,0,0)), slice_id=1)"
        );
    }
}
