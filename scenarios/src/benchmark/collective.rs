//! A benchmark of one collective, run at once in every block of chips that tiles the slice.

use tpusim_core::{
    Bytes, CollectiveKind, Generation, Groups, Hardware, Machine, Pairs, Placement, Plan, Shape,
    Step, Tag, Transfer,
};
use tpusim_interconnect::{network_use, ring_order};
use tpusim_reports::Record;

use crate::{Problems, Reader};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exchange {
    Even(CollectiveKind),
    Ragged,
    Permute,
}

pub(crate) struct Collective {
    transfer: Transfer,
    /// Devices in a group.
    size: u32,
}

/// Which devices form a group.
struct Block {
    group: Shape,
    stride: Shape,
    across_cores: bool,
    across_slices: bool,
}

impl Collective {
    pub(super) fn read(
        reader: &mut Reader,
        hardware: Option<&Hardware>,
        exchange: Exchange,
    ) -> Option<Self> {
        // Links move bytes whatever they mean, so the type is only checked.
        reader.choice("benchmark.dtype", super::chip::DTYPES);
        let sizes = if exchange == Exchange::Ragged {
            reader.require("benchmark.sends", "sends = [0, \"1 MiB\", \"3 MiB\", 0]");
            reader.list("benchmark.sends", str::parse::<Bytes>)
        } else {
            reader.require("benchmark.bytes", "bytes = \"64 MiB\"");
            reader.get("benchmark.bytes").map(|bytes| vec![bytes])
        };
        let (block, hardware) = (Block::read(reader, hardware)?, hardware?);
        let (groups, sizes) = (block.groups(hardware), sizes?);
        let size = groups.size();
        let transfer = match exchange {
            Exchange::Even(kind) => Transfer::Collective { kind, bytes: sizes[0], groups },
            Exchange::Permute => Transfer::Permute { bytes: sizes[0], pairs: block.ring(hardware) },
            Exchange::Ragged if sizes.len() == (size as usize).pow(2) => {
                Transfer::RaggedAllToAll { sends: sizes.into(), groups }
            }
            Exchange::Ragged => {
                let problem =
                    format!("groups of {size} need {size} x {size} sizes, not {}", sizes.len());
                return reader.check("benchmark.sends", Err(problem));
            }
        };
        Some(Self { transfer, size })
    }

    pub(super) fn run(&self, machine: &mut Machine, record: &mut Record) -> Result<(), Problems> {
        let plan = Plan { steps: Step::blocking(Tag(0), self.transfer.clone()).into() };
        let placement = Placement::first(machine.hardware().device_count());
        let timing = machine.run(&plan, &placement, &[]).map_err(Problems::new)?;
        let (hardware, seconds) = (machine.hardware(), timing.total.seconds());
        record.set_metric("seconds", seconds);
        if seconds > 0.0 {
            record.set_metric("bus_bytes_per_second", self.least_bytes_received() / seconds);
        }
        record.network = network_use(hardware, &timing.traffic, timing.total);
        record.assumptions.push(match hardware.generation() {
            Generation::V2 | Generation::V3 => "No collective has been measured on this generation.",
            _ => "Collectives are fitted to a few measurements on real slices: see docs/interconnect.md.",
        }.to_owned());
        if record.network.axes.iter().any(|axis| axis.axis == "dcn") {
            let unmeasured =
                "The network between slices runs at its nominal rate; none was measured.";
            record.assumptions.push(unmeasured.to_owned());
        }
        Ok(())
    }

    /// What a device has to receive, whatever the algorithm.
    fn least_bytes_received(&self) -> f64 {
        let others = f64::from(self.size - 1);
        let operands = match self.transfer {
            Transfer::Collective { kind: CollectiveKind::AllGather, .. } => others,
            Transfer::Collective { kind: CollectiveKind::AllReduce, .. } => {
                2.0 * others / (others + 1.0)
            }
            Transfer::Collective {
                kind: CollectiveKind::ReduceScatter | CollectiveKind::AllToAll,
                ..
            } => others / (others + 1.0),
            _ => 1.0,
        };
        operands * self.transfer.bytes().0 as f64
    }
}

impl Block {
    fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        let group = reader.get("benchmark.group");
        let stride = reader.get("benchmark.stride").unwrap_or(Shape([1; 3]));
        let across_cores = reader.flag("benchmark.across_cores").unwrap_or(false);
        let across_slices = reader.flag("benchmark.across_slices").unwrap_or(false);
        let (hardware, slice) = (hardware?, hardware?.shape());
        let topology = hardware.topology();
        if !stride.tiles(slice) {
            let problem = format!("a stride of {stride} does not divide the {topology} slice");
            return reader.check("benchmark.stride", Err(problem));
        }
        let group: Shape = group.unwrap_or(slice.in_blocks_of(stride));
        if !group.tiles(slice.in_blocks_of(stride)) {
            let strided =
                if stride.len() > 1 { format!(" with a stride of {stride}") } else { "".into() };
            let problem =
                format!("a group of {group} chips{strided} does not tile the {topology} slice");
            return reader.check("benchmark.group", Err(problem));
        }
        Some(Self { group, stride, across_cores, across_slices })
    }

    /// Device ids are a mesh of slices, z, y, x and cores, with each axis of chips split in three:
    /// which block, which member of a group, and which of the groups that a stride interleaves.
    fn groups(&self, hardware: &Hardware) -> Groups {
        let mut mesh = vec![hardware.slices()];
        let mut axes = Vec::from_iter(self.across_slices.then_some(0));
        for axis in (0..3).rev() {
            let (group, stride) = (self.group.0[axis], self.stride.0[axis]);
            axes.push(mesh.len() + 1);
            mesh.extend([hardware.shape().0[axis] / (group * stride), group, stride]);
        }
        axes.extend(self.across_cores.then_some(mesh.len()));
        mesh.push(hardware.chip().devices_per_chip);
        Groups::along(&mesh, &axes)
    }

    /// Each device sends to the next in a ring through its group.
    fn ring(&self, hardware: &Hardware) -> Pairs {
        let groups = self.groups(hardware);
        let cores = if self.across_cores { hardware.chip().devices_per_chip } else { 1 };
        let chips: Vec<_> =
            ring_order(self.group).into_iter().map(|c| self.group.index(c)).collect();
        let member = |step: u32| {
            let (chip, core) = (step / cores, step % cores);
            let (slice, chip) =
                (chip / self.group.len(), chips[(chip % self.group.len()) as usize]);
            ((slice * self.group.len() + chip) * cores + core) as usize
        };
        let size = groups.size();
        Pairs::new(groups.members().chunks(size as usize).flat_map(|group| {
            (0..size).map(move |step| (group[member(step)], group[member((step + 1) % size)]))
        }))
    }
}
