//! `tpusim describe`: the generations and their slices, or the parts of one slice.

use serde_json::{Map, Value, json};
use tpusim_core::units::with_unit;
use tpusim_core::{ChipSpec, Device, DeviceId, Generation, Hardware, Processes, listed_slices};
use tpusim_interconnect::Topology;
use tpusim_models::Model;
use tpusim_reports::text::{counted, number, table};
use tpusim_reports::{HardwareRecord, row};

/// The same facts for people and for programs.
pub struct Description {
    pub text: String,
    pub json: Value,
}

const DEVICES_SHOWN: usize = 16;

pub fn describe_catalogue() -> Description {
    let mut chips =
        vec![row!["generation", "device kind", "bf16", "HBM", "HBM rate", "ICI link", "an hour"]];
    let (mut slices, mut generations) = (Vec::new(), Map::new());
    for &generation in Generation::ALL {
        let (name, chip, names) = (generation.name(), generation.spec(), listed_slices(generation));
        let (peak, price) = (flops(chip.bf16_flops), format!("${:.2}", chip.price));
        let (hbm, hbm_rate) = (chip.hbm_capacity, chip.hbm_bandwidth);
        chips.push(row![name, chip.device_kind, peak, hbm, hbm_rate, chip.link_bandwidth, price]);
        let sizes: Vec<_> =
            names.iter().filter_map(|slice| Some(slice.split_once('-')?.1)).collect();
        slices.push(row![format!("{name}-N"), sizes.join(" ")]);
        generations.insert(name.into(), json!({ "slices": names, "figures": figures(chip) }));
    }
    let mut lines = vec![row!["model", "parameters", "active", "layers"]];
    let mut models = Map::new();
    for (name, model) in Model::catalogue() {
        let (all, active) = (model.parameter_count(), model.active_parameter_count());
        lines.push(row![name, number(all as f64), number(active as f64), model.layers]);
        models.insert(name.clone(), json!({ "parameters": all, "active_parameters": active }));
    }
    let text = format!(
        "Chips\n{}\nSlices (N counts TensorCores; a shape such as v5p:4x4x12 also names one)\n{}\nModels\n{}",
        table("<<>>>>>", &chips),
        table("<<", &slices),
        table("<>>>", &lines),
    );
    Description { text, json: json!({ "generations": generations, "models": models }) }
}

pub fn describe_slice(hardware: &Hardware) -> Description {
    let (topology, chip) = (Topology::new(hardware), hardware.chip());
    let cables = [0, 1, 2].map(|axis| topology.cables_along(axis));
    let distances = topology.distances();
    let per_host = Processes::PerBlock(hardware.host_block());
    let ids = (0..hardware.device_count()).map(DeviceId);
    let mut devices: Vec<_> = ids.map(|id| hardware.device(id, per_host)).collect();
    devices.sort_by_key(|device| device.process);

    let wrapped: Vec<_> =
        (0..3).filter(|&a| hardware.wraparound()[a]).map(|a| ["x", "y", "z"][a]).collect();
    let wraps = if wrapped.is_empty() { "no axis".to_owned() } else { wrapped.join(", ") };
    let (chips, hosts) = (hardware.chip_count(), hardware.host_count());
    let (peak, usable) = (flops(chip.device_flops()), chip.usable_hbm());
    let overview = [
        row![
            "chips",
            format!("{chips} ({} a slice), wrapping round on {wraps}", hardware.topology())
        ],
        row![
            "devices",
            format!(
                "{} ({}), each {peak} and {usable} of usable HBM",
                devices.len(),
                chip.device_kind
            )
        ],
        row!["hosts", format!("{hosts}, each with {}", counted(chips / hosts, "chip"))],
        row![
            "ICI links",
            format!("{} a slice, {} each way", cables.iter().sum::<u32>(), chip.link_bandwidth)
        ],
        row!["hops", format!("{:.2} on average, {} at most", distances.mean, distances.diameter)],
        row!["optical switches", topology.switches()],
        row!["price", format!("${:.2} an hour", chip.price * f64::from(chips))],
    ];
    let mut listing: Vec<_> =
        devices.iter().take(DEVICES_SHOWN).map(|d| row![d.python_repr()]).collect();
    if devices.len() > DEVICES_SHOWN {
        listing.push(row![format!("and {} more; --json lists all", devices.len() - DEVICES_SHOWN)]);
    }
    let meanings = ChipSpec::FIGURES.iter().zip(chip.values());
    let rows: Vec<_> =
        meanings.map(|((name, meaning), value)| row![name, value, meaning.trim()]).collect();
    let text = format!(
        "{hardware}\n{}\nDevices, with one process a host\n{}\nFigures (--set hardware.NAME=VALUE)\n{}",
        table("<<", &overview),
        table("<", &listing),
        table("<><", &rows),
    );
    let json = json!({
        "hardware": HardwareRecord::from(hardware),
        "wraparound": hardware.wraparound(),
        "host_block": hardware.host_block().0,
        "ici_links_per_slice": cables,
        "optical_switches": topology.switches(),
        "diameter_hops": distances.diameter,
        "mean_hops": distances.mean,
        "figures": figures(chip),
        "devices": devices.iter().map(device_json).collect::<Value>(),
    });
    Description { text, json }
}

fn device_json(device: &Device) -> Value {
    json!({
        "id": device.id.0,
        "process_index": device.process,
        "coords": device.coords,
        "core_on_chip": device.core_on_chip,
        "slice_index": device.slice_index.unwrap_or(0),
    })
}

fn figures(chip: &ChipSpec) -> Value {
    ChipSpec::FIGURES.iter().map(|figure| figure.0).zip(chip.values()).collect()
}

fn flops(per_second: f64) -> String {
    with_unit(per_second, &[(1e9, "GFLOP/s"), (1e12, "TFLOP/s")])
}
