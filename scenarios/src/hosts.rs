//! The `[hosts]` table, and the start-up that it gives a workload.

use tpusim_core::{Machine, Placement};
use tpusim_reports::Record;
use tpusim_runtime::hosts::{Cluster, HostSettings};

use crate::{Problems, Reader};

pub fn read_hosts(reader: &mut Reader) -> HostSettings {
    let mut hosts = HostSettings::default();
    for (key, _) in HostSettings::KEYS {
        reader.with(&format!("hosts.{key}"), |text| hosts.set(key, text));
    }
    hosts
}

/// Hosts that have started their chips, and wait for a program.
pub(crate) struct Started(Cluster);

impl Started {
    pub fn new(hosts: &HostSettings, machine: &mut Machine) -> Result<Self, Problems> {
        let mut cluster = Cluster::new(machine.hardware(), hosts.clone());
        cluster.start(machine).map_err(Problems::new)?;
        Ok(Self(cluster))
    }

    /// Gives them a program of `ops` ops, and records how long the whole start-up took.
    pub fn report(
        mut self,
        machine: &mut Machine,
        placement: &Placement,
        ops: usize,
        record: &mut Record,
    ) -> Result<(), Problems> {
        self.0.compile(machine, placement, ops).map_err(Problems::new)?;
        self.0.report(record);
        Ok(())
    }
}
