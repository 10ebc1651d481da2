//! The variables that make JAX load the plugin and take itself to be on a TPU VM.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;

use indexmap::IndexMap;
use tpusim_core::{Hardware, Shape};
use tpusim_runtime::{ClientOptions, Settings, Task};

use crate::Problems;

pub(super) type Variables = IndexMap<&'static str, String>;

const PLUGIN: &str = "libtpusim_pjrt.so";
const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// All that is needed on a real TPU VM.
pub(super) fn for_plugin(options: &ClientOptions) -> Result<Variables, Problems> {
    Ok(Variables::from([
        (Settings::VARIABLE, Settings::from(options).to_json()),
        ("TPU_LIBRARY_PATH", plugin()?.display().to_string()),
        // Unless it is told to use the TPU, JAX falls back to the CPU when the plugin fails.
        ("JAX_PLATFORMS", "tpu,cpu".to_owned()),
    ]))
}

/// What every process on an emulated slice needs.
pub(super) fn for_slice(options: &ClientOptions) -> Result<Variables, Problems> {
    let (hardware, mut variables) = (&options.hardware, for_plugin(options)?);
    let wraps = hardware.wraparound().map(|wraps| wraps.to_string());
    variables.extend([
        ("TPU_ACCELERATOR_TYPE", hardware.slice_name().replace("v5e-", "v5litepod-")),
        ("TPU_TOPOLOGY", hardware.topology()),
        ("TPU_TOPOLOGY_WRAP", wraps.join(",")),
        ("TPU_TOPOLOGY_ALT", hardware.is_twisted().to_string()),
        // JAX asks a cloud metadata server for any of these four that is unset.
        ("TPU_SKIP_MDS_QUERY", "1".to_owned()),
        ("MEGASCALE_COORDINATOR_ADDRESS", String::new()),
        ("MEGASCALE_NUM_SLICES", String::new()),
        ("MEGASCALE_SLICE_ID", String::new()),
    ]);
    Ok(variables)
}

/// For the one process that sees every device.
pub(super) fn for_whole_machine(mut variables: Variables) -> Result<Variables, Problems> {
    variables.extend(tpu_vm(1, 0, free_port()?));
    Ok(variables)
}

pub(super) fn for_tasks(
    common: &Variables,
    hardware: &Hardware,
    tasks: &[Task],
) -> Result<Vec<Variables>, Problems> {
    let (port, host) = (free_port()?, hardware.host_block());
    let bounds = |Shape([x, y, z])| format!("{x},{y},{z}");
    let for_task = |task: &Task| {
        let per_slice = Shape(task.grid).len();
        let mut variables = common.clone();
        variables.extend(tpu_vm(per_slice, task.index % per_slice, port));
        variables.extend(task.variables());
        variables.extend([
            ("TPU_CHIPS_PER_HOST_BOUNDS", bounds(host)),
            ("TPU_HOST_BOUNDS", bounds(hardware.shape().in_blocks_of(host))),
            ("MEGASCALE_NUM_SLICES", hardware.slices().to_string()),
            ("JAX_COORDINATOR_BIND_ADDRESS", format!("{LOOPBACK}:{port}")),
        ]);
        variables
    };
    Ok(tasks.iter().map(for_task).collect())
}

/// What lets `jax.distributed.initialize()` do without arguments.
fn tpu_vm(workers: u32, worker: u32, port: u16) -> [(&'static str, String); 5] {
    // Newer JAX wants to read a libtpu package's version on a TPU VM, and warns if there is none.
    let mut warnings: Vec<_> = std::env::var("PYTHONWARNINGS").into_iter().collect();
    warnings.push("ignore:libtpu Python package is not installed".to_owned());
    [
        ("JAX_FORCE_TPU_INIT", "1".to_owned()),
        ("PYTHONWARNINGS", warnings.join(",")),
        ("TPU_WORKER_HOSTNAMES", vec![LOOPBACK.to_string(); workers as usize].join(",")),
        ("TPU_WORKER_ID", worker.to_string()),
        ("JAX_COORDINATOR_PORT", port.to_string()),
    ]
}

/// JAX's own choice is one fixed port, on which two commands would meet.
fn free_port() -> Result<u16, Problems> {
    let address = TcpListener::bind((LOOPBACK, 0)).and_then(|socket| socket.local_addr());
    Ok(address.map_err(|error| Problems::new(format!("no loopback port is free: {error}")))?.port())
}

/// Cargo builds the plugin beside the binary, and a wheel installs it under the same prefix.
fn plugin() -> Result<PathBuf, Problems> {
    let binary = std::env::current_exe().map_err(Problems::new)?;
    let places = match std::env::var_os("TPUSIM_PLUGIN") {
        Some(path) => vec![PathBuf::from(path)],
        None => {
            vec![binary.with_file_name(PLUGIN), binary.with_file_name("../lib/tpusim").join(PLUGIN)]
        }
    };
    places.iter().find_map(|path| path.canonicalize().ok()).ok_or_else(|| {
        Problems::new(format!(
            "the PJRT plugin is not at {}. `pip install` brings it with the binary; or run \
             `cargo build --release` in the source, and set TPUSIM_PLUGIN to target/release/{PLUGIN}",
            places[0].display()
        ))
    })
}
