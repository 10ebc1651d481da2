//! What a client emulates, and the form in which a launcher passes that to its child processes.

use std::path::PathBuf;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use tpusim_core::{Fault, Hardware, Machine, Processes};
use tpusim_eval::Numerics;
use tpusim_reports::{HardwareRecord, Record};

use crate::hosts::HostSettings;
use crate::libtpu::BackendChoice;
use crate::{Code, Error, Result, Task};

#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub hardware: Hardware,
    pub numerics: Numerics,
    /// Large arrays hold no data, so that a program of any size can be timed.
    pub shapes_only: bool,
    /// Each launch takes as long as it is predicted to.
    pub pace: bool,
    pub faults: Vec<Fault>,
    pub hosts: HostSettings,
    /// The address of the launcher that collects the record.
    pub launcher: Option<String>,
    /// This process's part of the hardware; by default all of it.
    pub task: Option<Task>,
    pub backend: BackendChoice,
    /// Why that backend runs, for the record. A client that applies the switch sets it.
    pub backend_reason: String,
    /// The libtpu that the switch chose.
    pub libtpu: Option<PathBuf>,
    /// Where the programs that libtpu runs are kept.
    pub programs_folder: Option<PathBuf>,
}

impl ClientOptions {
    /// A healthy machine with TPU numerics.
    pub fn new(hardware: Hardware) -> Self {
        Self {
            hardware,
            numerics: Numerics::Tpu,
            shapes_only: false,
            pace: false,
            faults: Vec::new(),
            hosts: HostSettings::default(),
            launcher: None,
            task: None,
            backend: BackendChoice::Emulated,
            backend_reason: String::new(),
            libtpu: None,
            programs_folder: None,
        }
    }

    /// Those that `tpusim exec` gave this process.
    pub fn from_environment() -> Result<Self> {
        let task = Task::from_variables(|name| std::env::var(name).ok())?;
        Ok(Self { task, ..Settings::from_environment()?.options()? })
    }

    /// Fails if no client could start with these options.
    pub fn check(&self) -> Result<()> {
        self.hardware.devices(Processes::One)?;
        if self.faults.is_empty() { Ok(()) } else { self.machine().map(drop) }
    }

    /// The record of a run with these options, before anything has run.
    pub fn heading(&self) -> Record {
        let mut record = Record::new(&self.hardware);
        if self.libtpu.is_some() {
            record.backend = "libtpu".to_owned();
        }
        record.backend_reason = self.backend_reason.clone();
        record.faults = self.faults.iter().map(Fault::to_string).collect();
        record
            .assumptions
            .push("Times are the devices' alone: the host always keeps up.".to_owned());
        if self.shapes_only {
            let note = "Shapes only: large arrays held no data, and read as zeros.";
            record.assumptions.push(note.to_owned());
        }
        record
    }

    pub(crate) fn machine(&self) -> Result<Machine> {
        let mut machine = tpusim_interconnect::machine(&self.hardware);
        self.faults.iter().try_for_each(|&fault| machine.inject(fault))?;
        Ok(machine)
    }

    pub(crate) fn evaluation(&self) -> tpusim_eval::Options {
        tpusim_eval::Options { numerics: self.numerics, shapes_only: self.shapes_only }
    }
}

/// [`ClientOptions`] as the JSON in the variable [`Settings::VARIABLE`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub slice: String,
    pub slices: Option<u64>,
    pub twisted: bool,
    /// Figures that replace the catalogue's.
    pub figures: IndexMap<String, String>,
    pub ieee: bool,
    pub shapes_only: bool,
    pub pace: bool,
    pub faults: Vec<String>,
    pub hosts: IndexMap<String, String>,
    pub backend_reason: String,
    pub libtpu: Option<PathBuf>,
    pub programs_folder: Option<PathBuf>,
    pub launcher: Option<String>,
}

impl Settings {
    pub const VARIABLE: &str = "TPUSIM_SETTINGS";

    fn from_environment() -> Result<Self> {
        let text = std::env::var(Self::VARIABLE).map_err(|_| {
            let fix =
                "no slice was chosen: run this program with `tpusim exec --slice v5e-8 -- ...`";
            Error::new(Code::FailedPrecondition, fix)
        })?;
        serde_json::from_str(&text)
            .map_err(|error| Error::invalid(format!("{}: {error}", Self::VARIABLE)))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("settings are plain data")
    }

    pub fn hardware(&self) -> Result<Hardware> {
        let mut hardware = self.slice.parse::<Hardware>()?.with_slices(self.slices.unwrap_or(1))?;
        if self.twisted {
            hardware = hardware.with_twist()?;
        }
        let mut chip = hardware.chip().clone();
        for (name, value) in &self.figures {
            chip.set(name, value).map_err(Error::invalid)?;
        }
        Ok(hardware.with_chip(chip)?)
    }

    pub fn options(&self) -> Result<ClientOptions> {
        let mut hosts = HostSettings::default();
        self.hosts.iter().try_for_each(|(key, text)| hosts.set(key, text))?;
        Ok(ClientOptions {
            hosts,
            numerics: if self.ieee { Numerics::Ieee } else { Numerics::Tpu },
            shapes_only: self.shapes_only,
            pace: self.pace,
            faults: self.faults.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
            launcher: self.launcher.clone(),
            backend_reason: self.backend_reason.clone(),
            libtpu: self.libtpu.clone(),
            programs_folder: self.programs_folder.clone(),
            ..ClientOptions::new(self.hardware()?)
        })
    }
}

impl From<&ClientOptions> for Settings {
    fn from(options: &ClientOptions) -> Self {
        let hardware = HardwareRecord::from(&options.hardware);
        Self {
            slice: hardware.slice,
            slices: Some(hardware.slices.into()),
            twisted: hardware.twisted,
            figures: hardware.overrides,
            ieee: options.numerics == Numerics::Ieee,
            shapes_only: options.shapes_only,
            pace: options.pace,
            faults: options.faults.iter().map(Fault::to_string).collect(),
            hosts: options.hosts.entries().map(|(key, text)| (key.to_owned(), text)).collect(),
            launcher: options.launcher.clone(),
            backend_reason: options.backend_reason.clone(),
            libtpu: options.libtpu.clone(),
            programs_folder: options.programs_folder.clone(),
        }
    }
}
