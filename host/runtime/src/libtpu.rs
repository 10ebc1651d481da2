//! The switch to real libtpu, and what is recorded when it runs.

mod chips;
mod discovery;
mod observer;

use std::path::{Path, PathBuf};

use tpusim_core::Hardware;

use crate::{ClientOptions, Code, Error, Numerics, Result};
pub use chips::Chips;
pub(crate) use chips::{RealData, RealExecutable};
pub use discovery::{find_library, has_chips_on_the_bus};
pub use observer::{MEASURED, Observer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum BackendChoice {
    /// libtpu if it is installed and its chips are the slice that was asked for.
    Auto,
    #[default]
    Emulated,
    /// libtpu, or an error.
    Libtpu,
}

/// What will run, and why.
#[derive(Debug)]
pub struct Selection {
    /// The library and its chips, unless the choice is to emulate.
    pub real: Option<(PathBuf, Hardware)>,
    pub reason: String,
}

/// Applies the switch. `needs_emulation` names an option that real chips cannot honour, and
/// `probe` starts a library to see what chips it has.
pub fn select(
    choice: BackendChoice,
    wanted: Option<&Hardware>,
    needs_emulation: Option<&str>,
    probe: impl FnOnce(&Path) -> Result<Hardware>,
) -> Result<Selection> {
    let real = || {
        if let Some(option) = needs_emulation {
            return Err(format!("{option} needs emulation"));
        }
        let library = find_library().ok_or("libtpu is not installed")?;
        let found = probe(&library).map_err(|error| format!("libtpu did not start: {error}"))?;
        match wanted {
            Some(wanted) if wanted.slice_name() != found.slice_name() => {
                Err(format!("libtpu has a {found}, not a {wanted}"))
            }
            _ => Ok((library, found)),
        }
    };
    if choice == BackendChoice::Emulated {
        return Ok(Selection { real: None, reason: "emulation was asked for".to_owned() });
    }
    match real() {
        Ok(real) => Ok(Selection { reason: format!("libtpu has a {}", real.1), real: Some(real) }),
        Err(reason) if choice == BackendChoice::Auto => Ok(Selection { real: None, reason }),
        Err(reason) => {
            Err(Error::new(Code::Unavailable, format!("libtpu was asked for, but {reason}")))
        }
    }
}

impl ClientOptions {
    /// The first of these options that real chips cannot honour.
    pub fn needs_emulation(&self) -> Option<&'static str> {
        let hardware = &self.hardware;
        let options = [
            (self.shapes_only, "running with shapes only"),
            (self.numerics == Numerics::Ieee, "IEEE numerics"),
            (self.pace, "pacing"),
            (!self.faults.is_empty(), "a fault"),
            (hardware.slices() > 1, "a second slice"),
            (self.task.is_some(), "a slice shared between processes"),
        ];
        options.into_iter().find_map(|(is_set, option)| is_set.then_some(option))
    }
}
