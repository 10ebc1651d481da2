//! What a profiler sees of the devices.

use std::time::SystemTime;

use crate::engine::Command;
use crate::{Client, Result};

/// The launches from now on, as XProf's TPU planes.
pub struct Trace {
    client: Client,
    measurement: u64,
    began: SystemTime,
}

impl Trace {
    pub fn begin(client: &Client) -> Result<Self> {
        let measurement = client.command(Command::BeginMeasurement)?.into_id()?;
        Ok(Self { client: client.clone(), measurement, began: SystemTime::now() })
    }

    /// Returns a serialised XSpace, in which the launches follow one another from the beginning.
    pub fn end(self) -> Result<Vec<u8>> {
        let ended = self.client.command(Command::EndMeasurement { id: self.measurement })?;
        let began = self.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let kind = &self.client.topology().hardware().chip().device_kind;
        Ok(tpusim_reports::xspace(&ended.into_record()?, kind, began.as_nanos() as i64))
    }
}
