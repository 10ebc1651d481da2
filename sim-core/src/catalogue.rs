//! The figures of each chip generation, read from `data/chips.toml`.
//!
//! Every figure can be replaced by name, from text: that one path serves the catalogue itself, a
//! scenario's `[hardware]` table and a calibration. To add a figure, add a line to the list below
//! and a value to the data file.

use std::sync::LazyLock;

use strum::VariantArray;

use crate::units::{UnitError, parse_count, parse_number};
use crate::{Bandwidth, Bytes, SimTime, suggest};

/// A generation of TPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Generation {
    V2,
    V3,
    V4,
    V5e,
    V5p,
    V6e,
    Tpu7x,
}

impl Generation {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The name in slice names and in the catalogue: `v5e`, `tpu7x`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The catalogue's figures for this generation.
    pub fn spec(self) -> &'static ChipSpec {
        static CATALOGUE: LazyLock<Vec<ChipSpec>> = LazyLock::new(read_catalogue);
        &CATALOGUE[self as usize]
    }
}

/// A figure that could not be replaced.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FigureError {
    #[error("unknown hardware figure `{name}`; {fix}")]
    Unknown { name: String, fix: String },
    #[error(transparent)]
    Unit(#[from] UnitError),
}

macro_rules! figures {
    ($($(#[doc = $doc:literal])+ $name:ident: $type:ty = $read:expr,)+) => {
        /// The figures of one chip.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct ChipSpec {
            $($(#[doc = $doc])+ pub $name: $type,)+
        }

        impl ChipSpec {
            /// The name and the meaning of every figure.
            pub const FIGURES: &[(&str, &str)] = &[$((stringify!($name), concat!($($doc),+)),)+];

            /// Replaces the figure called `name` with the quantity in `text`.
            pub fn set(&mut self, name: &str, text: &str) -> Result<(), FigureError> {
                match name {
                    $(stringify!($name) => self.$name = $read(text)?,)+
                    _ => {
                        let fix = suggest(name, Self::FIGURES.iter().map(|figure| figure.0));
                        return Err(FigureError::Unknown { name: name.to_owned(), fix });
                    }
                }
                Ok(())
            }

            /// The name and value of each figure that is not as in `other`.
            pub fn differences_from(&self, other: &Self) -> Vec<(&'static str, String)> {
                let mut figures = Vec::new();
                $(if self.$name != other.$name {
                    figures.push((stringify!($name), self.$name.to_string()));
                })+
                figures
            }

            /// Every figure's value for people to read, in the order of [`Self::FIGURES`].
            pub fn values(&self) -> Vec<String> {
                vec![$(self.$name.to_string(),)+]
            }
        }
    };
}

figures! {
    /// JAX's `device_kind`.
    device_kind: String = words,
    /// TensorCores on a chip.
    cores_per_chip: u32 = size,
    /// JAX devices on a chip: 1 where two TensorCores act as one (megacore).
    devices_per_chip: u32 = size,
    /// Matrix units in a TensorCore.
    mxus_per_core: u32 = size,
    /// Rows and columns of a matrix unit.
    mxu_side: u32 = size,
    /// Clock cycles a second.
    clock_hz: f64 = positive,
    /// Peak bf16 FLOP/s.
    bf16_flops: f64 = positive,
    /// Peak int8 operations a second; 0 where the matrix units lack the type.
    int8_ops: f64 = parse_number,
    /// Peak fp8 FLOP/s; 0 where the matrix units lack the type.
    fp8_flops: f64 = parse_number,
    /// Peak int4 operations a second; 0 where the matrix units lack the type.
    int4_ops: f64 = parse_number,
    /// The share of their peak that the matrix units keep up over a large bf16 matmul.
    mxu_efficiency: f64 = positive,
    /// The share of that which remains in 8-bit and 4-bit types.
    narrow_mxu_efficiency: f64 = positive,
    /// Bytes that a matmul moves while its pipeline fills and drains.
    matmul_window: Bytes = str::parse,
    /// Arithmetic units in each lane of the vector unit.
    vector_alus: u32 = size,
    /// The VMEM that a Pallas kernel may use unless it asks for more.
    scoped_vmem: Bytes = str::parse,
    /// Time that each step of a Pallas kernel's grid takes beyond its work.
    grid_step_overhead: SimTime = str::parse,
    /// The share of the vector unit's rate that a Pallas kernel reaches, with its loads and spills.
    pallas_vector_efficiency: f64 = fraction,
    /// The share of the shorter of a step's matrix and vector work that the longer hides.
    pallas_overlap: f64 = fraction,
    /// Time to start and finish any kernel.
    kernel_overhead: SimTime = str::parse,
    /// The share of its ideal speed that a norm, a softmax or a rotary embedding reaches.
    row_kernel_efficiency: f64 = fraction,
    /// The same for sorting tokens by their experts, and back.
    routing_efficiency: f64 = fraction,
    /// The most that a grouped matmul reaches; its steps, timed as a Pallas kernel's, may reach less.
    grouped_matmul_efficiency: f64 = fraction,
    /// The same for flash attention.
    attention_efficiency: f64 = fraction,
    /// The share that attention over a paged cache reaches, for a chunk of a prompt.
    paged_prefill_efficiency: f64 = fraction,
    /// The same for attention over a paged cache, for one token a sequence.
    paged_decode_efficiency: f64 = fraction,
    /// Time that the latter waits for each sequence's query and first page.
    paged_sequence_overhead: SimTime = str::parse,
    /// Queries and keys in a block of flash attention, as the generation's recipes set it.
    attention_block: u32 = size,
    /// The share of their speed on their own that matmuls keep within a model's training step.
    training_matmul_efficiency: f64 = fraction,
    /// The compute time that a program loses to each byte that it sends meanwhile, in bytes of HBM traffic.
    collective_interference: f64 = parse_number,
    /// The compute time that it loses to copies to and from the host, as a share of their time.
    offload_interference: f64 = parse_number,
    /// The standard deviation of a slice's training step, as a share of the step.
    slice_jitter: f64 = parse_number,
    /// The share of their speed on their own that matmuls keep within a server's iteration.
    serving_matmul_efficiency: f64 = fraction,
    /// Time for which a server's devices wait for its host in each iteration.
    iteration_overhead: SimTime = str::parse,
    /// Vector memory of a TensorCore.
    vmem_per_core: Bytes = str::parse,
    /// Scalar memory of a TensorCore.
    smem_per_core: Bytes = str::parse,
    /// Memory that the TensorCores share.
    cmem: Bytes = str::parse,
    /// SparseCores on a chip.
    sparse_cores: u64 = parse_count,
    /// HBM on a chip.
    hbm_capacity: Bytes = str::parse,
    /// HBM that the runtime keeps for itself on each device.
    hbm_reserved_per_device: Bytes = str::parse,
    /// Peak HBM bandwidth of a chip.
    hbm_bandwidth: Bandwidth = rate,
    /// The share of that peak that a matmul's reads reach.
    hbm_read_efficiency: f64 = positive,
    /// The share of that peak that a matmul's writes reach.
    hbm_write_efficiency: f64 = positive,
    /// The share of those rates that other kernels reach.
    loop_hbm_efficiency: f64 = positive,
    /// Time to write one row into part of a tile in HBM.
    row_update_time: SimTime = str::parse,
    /// Payload that an ICI link carries in each direction.
    link_bandwidth: Bandwidth = rate,
    /// Time for the first byte to cross an ICI link.
    hop_latency: SimTime = str::parse,
    /// How much more a link carries in one direction while the other is idle.
    one_way_gain: f64 = positive,
    /// Time that each step of a collective adds to its hops.
    collective_step_latency: SimTime = str::parse,
    /// Time to start a collective among chips and to synchronise them.
    collective_overhead: SimTime = str::parse,
    /// The same for a permute, or for a collective that stays on its chip.
    permute_overhead: SimTime = str::parse,
    /// Time that an all-to-all takes to address each peer.
    all_to_all_peer_overhead: SimTime = str::parse,
    /// The fraction of its busiest link's bandwidth that an all-to-all reaches.
    all_to_all_efficiency: f64 = fraction,
    /// HBM traffic for each byte that a device receives and passes on.
    gather_hbm_passes: f64 = parse_number,
    /// HBM traffic for each byte that a device receives, adds to and passes on.
    reduce_hbm_passes: f64 = parse_number,
    /// Bandwidth between the two devices of a chip, in each direction.
    die_link_bandwidth: Bandwidth = rate,
    /// Bandwidth between a chip and its host, in each direction.
    pcie_bandwidth: Bandwidth = rate,
    /// Time to start a transfer between a chip and its host.
    pcie_latency: SimTime = str::parse,
    /// A chip's share of its host's network cards, in each direction.
    dcn_bandwidth: Bandwidth = rate,
    /// Time for the first byte to pass between hosts of different slices.
    dcn_latency: SimTime = str::parse,
    /// A chip's share of its host's memory.
    host_memory: Bytes = str::parse,
    /// Mean power of a busy chip, in watts.
    power_watts: f64 = parse_number,
    /// US dollars for a chip-hour.
    price: f64 = parse_number,
}

impl ChipSpec {
    /// The HBM that programs can use on one device: JAX's `bytes_limit`.
    pub fn usable_hbm(&self) -> Bytes {
        let capacity = self.hbm_capacity.0 / u64::from(self.devices_per_chip);
        Bytes(capacity.saturating_sub(self.hbm_reserved_per_device.0))
    }

    /// TensorCores that work for one device: JAX's `num_cores`.
    pub fn cores_per_device(&self) -> u32 {
        self.cores_per_chip / self.devices_per_chip
    }

    /// Peak bf16 FLOP/s of one device.
    pub fn device_flops(&self) -> f64 {
        self.bf16_flops / f64::from(self.devices_per_chip)
    }

    /// Peak HBM bandwidth of one device.
    pub fn device_hbm_bandwidth(&self) -> Bandwidth {
        Bandwidth(self.hbm_bandwidth.0 / f64::from(self.devices_per_chip))
    }
}

fn words(text: &str) -> Result<String, UnitError> {
    Ok(text.to_owned())
}

fn size(text: &str) -> Result<u32, UnitError> {
    let count = parse_count(text).ok().filter(|count| (1..=4096).contains(count));
    count.map(|count| count as u32).ok_or_else(|| UnitError::new(text, "a count from 1 to 4096"))
}

fn positive(text: &str) -> Result<f64, UnitError> {
    let number = parse_number(text).ok().filter(|&number| number > 0.0);
    number.ok_or_else(|| UnitError::new(text, "a number above 0"))
}

fn fraction(text: &str) -> Result<f64, UnitError> {
    let number = positive(text).ok().filter(|&number| number <= 1.0);
    number.ok_or_else(|| UnitError::new(text, "a fraction above 0 and up to 1"))
}

fn rate(text: &str) -> Result<Bandwidth, UnitError> {
    let rate: Bandwidth = text.parse()?;
    if rate.0 >= 1.0 { Ok(rate) } else { Err(UnitError::new(text, "a bandwidth of 1 B/s or more")) }
}

fn read_catalogue() -> Vec<ChipSpec> {
    let data: toml::Table = include_str!("../data/chips.toml").parse().expect("valid TOML");
    let read = |generation: &Generation| {
        let mut spec = ChipSpec::default();
        for (name, _) in ChipSpec::FIGURES {
            let value = data[generation.name()].get(name).or(data["all"].get(name));
            let text = match value.unwrap_or_else(|| panic!("{generation:?} lacks {name}")) {
                toml::Value::String(text) => text.clone(),
                number => number.to_string(),
            };
            spec.set(name, &text).unwrap_or_else(|error| panic!("{generation:?}: {error}"));
        }
        spec
    };
    Generation::ALL.iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usable_hbm_is_what_real_devices_report() {
        let usable = |generation: Generation| generation.spec().usable_hbm().0;
        assert_eq!(usable(Generation::V4), 33_014_398_976);
        assert_eq!(usable(Generation::V5e), 16_909_332_480);
        assert_eq!(usable(Generation::V6e), 33_550_237_696);
        assert_eq!(usable(Generation::Tpu7x), 101_724_450_816);
        assert_eq!(Generation::V3.spec().usable_hbm().to_string(), "15.48 GiB");
        assert_eq!(Generation::V5p.spec().usable_hbm().to_string(), "95.74 GiB");
    }

    #[test]
    fn figures_are_replaced_by_name() {
        let mut spec = Generation::V5e.spec().clone();
        spec.set("link_bandwidth", "800 Gb/s").unwrap();
        assert_eq!(spec.link_bandwidth, Bandwidth(100e9));
        assert!(spec.set("link_bandwidth", "0").is_err());
        let error = spec.set("link_bandwith", "1").unwrap_err().to_string();
        assert!(error.contains("did you mean `link_bandwidth`?"), "{error}");
    }
}
