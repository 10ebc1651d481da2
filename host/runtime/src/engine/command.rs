//! What can be asked of an engine from any process, and its answers.

use serde::{Deserialize, Serialize};
use tpusim_reports::Record;

use crate::Result;
use crate::launcher::unexpected;

/// Faults are in the words of `--fault`.
#[derive(Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub(crate) enum Command {
    Record,
    BeginMeasurement,
    EndMeasurement {
        id: u64,
    },
    Inject {
        fault: String,
    },
    /// Without a fault, repairs everything.
    Repair {
        fault: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Answer {
    Done,
    Id(u64),
    Record(Box<Record>),
}

impl Answer {
    pub fn into_id(self) -> Result<u64> {
        let Self::Id(id) = self else { return unexpected() };
        Ok(id)
    }

    pub fn into_record(self) -> Result<Record> {
        let Self::Record(record) = self else { return unexpected() };
        Ok(*record)
    }
}
