//! Finds a TPU system's devices among a cluster's.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use tpusim_ir::DeviceName;

use crate::{Code, Error, Result};

pub(super) const SYSTEM: &str = "TPU_SYSTEM";
pub(super) const TPU: &str = "TPU";

/// The system device that `spec` asks for: of several, the one with the lowest replica and task.
/// A spec that cannot be read asks for any.
pub fn system_device(spec: &str, devices: &[DeviceName]) -> Result<DeviceName> {
    let asked: DeviceName = spec.parse().unwrap_or_default();
    let is_system = asked.kind.as_deref() == Some(SYSTEM);
    let pattern = if is_system { asked.clone() } else { asked.with_device(SYSTEM, 0) };
    let matching = devices.iter().filter(|device| pattern.matches(device)).collect_vec();
    check_one("job", &matching, job)?;
    matching.into_iter().min().cloned().ok_or_else(|| match asked == DeviceName::default() {
        true => Error::invalid("No TPU_SYSTEM device found. Please ensure that you're connected to a host with a TPU_SYSTEM device."),
        false => Error::invalid(format!("No matching devices found for '{spec}'")),
    })
}

/// The system device of each host of `spec`'s job, in task order.
pub fn host_system_devices(spec: &DeviceName, devices: &[DeviceName]) -> Result<Vec<DeviceName>> {
    let pattern =
        DeviceName { job: spec.job.clone(), ..DeviceName::default() }.with_device(SYSTEM, 0);
    let hosts = devices.iter().filter(|device| pattern.matches(device)).collect_vec();
    if hosts.is_empty() {
        return Err(Error::new(
            Code::Internal,
            format!("No host devices found matching {pattern}"),
        ));
    }
    check_one("job", &hosts, job)?;
    check_one("replica", &hosts, |device| device.replica.unwrap_or_default().to_string())?;
    Ok(hosts.into_iter().sorted().cloned().collect())
}

/// Each host's TPU devices, in task and then id order. Every host has as many.
pub fn tpu_devices(spec: &DeviceName, devices: &[DeviceName]) -> Result<Vec<Vec<DeviceName>>> {
    let mut by_host = FxHashMap::<_, Vec<_>>::default();
    for device in devices.iter().filter(|device| device.kind.as_deref() == Some(TPU)) {
        by_host.entry(device.address_space()).or_default().push(device.clone());
    }
    let of_host = |host: &DeviceName| {
        by_host.remove(&host.address_space()).into_iter().flatten().sorted().collect_vec()
    };
    let hosts = host_system_devices(spec, devices)?.iter().map(of_host).collect_vec();
    match hosts.iter().map(Vec::len).all_equal_value() {
        Err(Some((first, other))) => Err(Error::invalid(format!(
            "Mismatched number of TPU devices in cluster {first} vs. {other}"
        ))),
        _ => Ok(hosts),
    }
}

fn job(device: &DeviceName) -> String {
    device.job.as_deref().unwrap_or_default().to_owned()
}

fn check_one(
    noun: &str,
    devices: &[&DeviceName],
    part: impl Fn(&DeviceName) -> String,
) -> Result<()> {
    let parts = devices.iter().map(|device| part(device)).dedup().sorted().dedup().collect_vec();
    match parts.len() {
        0 | 1 => Ok(()),
        _ => Err(Error::invalid(format!(
            "System devices cannot be part of multiple different {noun}s. Found: {}",
            parts.join(", ")
        ))),
    }
}
