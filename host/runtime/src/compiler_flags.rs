//! JAX's `compiler_options`. None changes what is compiled here, but a mistake in one should fail
//! as it does on a TPU.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{Error, Result};

const SCOPED_VMEM: &str = "xla_tpu_scoped_vmem_limit_kib";

/// The limit that the user has set for Pallas kernels, for this program or for libtpu.
pub(crate) fn scoped_vmem(flags: &BTreeMap<String, String>) -> Option<tpusim_core::Bytes> {
    let arguments = std::env::var("LIBTPU_INIT_ARGS").unwrap_or_default();
    let argument = arguments.rsplit_once(&format!("--{SCOPED_VMEM}=")).map(|(_, rest)| rest);
    let text = flags.get(SCOPED_VMEM).map(String::as_str).or(argument)?;
    let kib: u64 = text.split_whitespace().next()?.parse().ok()?;
    Some(tpusim_core::Bytes(kib.saturating_mul(1024)))
}

/// The TPU compiler's list of flags is not public, but its families are.
const FAMILIES: [&str; 3] = ["xla_", "megascale_", "tpu_"];

/// How the names of the switches in XLA's `DebugOptions` that bear on a TPU start.
const SWITCHES: [&str; 9] = [
    "xla_allow_excess_precision",
    "xla_detailed_logging",
    "xla_disable_all_hlo_passes",
    "xla_dump_hlo_as_",
    "xla_dump_hlo_snapshots",
    "xla_embed_ir_in_executable",
    "xla_enable_dumping",
    "xla_hlo_profile",
    "xla_tpu_detect_",
];

/// Refuses what XLA refuses, in its words. Returns what a record must say of the rest.
pub(crate) fn check(flags: &BTreeMap<String, String>) -> Result<Option<String>> {
    for (name, value) in flags {
        let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        if !is_among(&FAMILIES) {
            return Err(Error::invalid(format!("No such compile option: '{name}'")));
        }
        if is_among(&SWITCHES) && value != "True" && value != "False" {
            return Err(Error::invalid(format!(
                "While setting option {name}, '{value}' is not a valid bool value."
            )));
        }
    }
    let names = flags.keys().filter(|name| *name != SCOPED_VMEM).join(", ");
    Ok((!names.is_empty()).then(|| format!("These compiler options change nothing: {names}")))
}
