//! The `[hardware]` table, and the calibration that it may name.

use tpusim_core::units::parse_count;
use tpusim_core::{ChipSpec, Generation, Hardware, suggest};

use crate::settings::{Setting, Value};
use crate::{Problems, Reader, Settings};

/// The hardware; `None` if the slice is unset or unknown.
pub fn read_hardware(reader: &mut Reader) -> Option<Hardware> {
    reader.require("hardware.slice", "slice = \"v5e-8\"");
    let slice: Option<Hardware> = reader.get("hardware.slice");
    let slices = reader.with("hardware.slices", parse_count).unwrap_or(1);
    let is_twisted = reader.flag("hardware.twisted").unwrap_or(false);
    // Figures are checked even when the slice is unknown, against any generation's.
    let calibrated =
        read_calibration(reader, slice.as_ref().map_or(Generation::V5e, Hardware::generation));
    let chip = read_figures(reader, calibrated);

    let mut hardware = reader.check("hardware.slices", slice?.with_slices(slices))?;
    if is_twisted {
        hardware = reader.check("hardware.twisted", hardware.with_twist())?;
    }
    reader.check("hardware.devices_per_chip", hardware.with_chip(chip))
}

/// The catalogue's figures, with those that a calibration has for the generation.
fn read_calibration(reader: &mut Reader, generation: Generation) -> ChipSpec {
    let mut chip = generation.spec().clone();
    let file = reader.path("hardware.calibration").map(|path| Settings::from_file(&path));
    let Some(file) = file.and_then(|file| file.map_err(|problems| reader.report(problems)).ok())
    else {
        return chip;
    };
    if !file.entries.iter().any(|setting| setting.value != Value::Table) {
        reader.report(Problems::at(file.origin.clone(), "has no figures, so it is no calibration"));
    }
    let names = || Generation::ALL.iter().map(|known| known.name());
    for Setting { key, value, origin } in file.entries {
        let (table, figure) = key.split_once('.').unwrap_or((&key, ""));
        let outcome = match value {
            _ if !names().any(|name| name == table) => {
                Err(format!("`{table}` is no generation; {}", suggest(table, names())))
            }
            Value::Table if figure.is_empty() => Ok(()),
            Value::Text(text) => {
                let figures =
                    if table == generation.name() { &mut chip } else { &mut chip.clone() };
                figures.set(figure, &text).map_err(|error| format!("`{key}`: {error}"))
            }
            _ => Err(format!("`{key}` takes one value")),
        };
        outcome.unwrap_or_else(|message| reader.report(Problems::at(origin, message)));
    }
    chip
}

fn read_figures(reader: &mut Reader, mut chip: ChipSpec) -> ChipSpec {
    let names = || ChipSpec::FIGURES.iter().map(|figure| figure.0);
    for Setting { key, .. } in reader.unread("hardware") {
        let Some(name) = key.strip_prefix("hardware.") else { continue };
        if names().any(|figure| figure == name) {
            reader.with(key, |text| chip.set(name, text));
        } else {
            names().for_each(|figure| reader.mention(format!("hardware.{figure}")));
        }
    }
    chip
}
