//! Plans on whole machines.

mod collectives;
mod faults;
mod plans;

use tpusim_core::{
    Bytes, CollectiveKind, Groups, Machine, Placement, Plan, RunError, Step, Tag, Timing, Transfer,
    Work,
};

fn machine(slice: &str) -> Machine {
    tpusim_interconnect::machine(&slice.parse().unwrap())
}

/// Runs `steps` on every device.
fn run(machine: &mut Machine, steps: impl Into<Vec<Step>>) -> Result<Timing, RunError> {
    let placement = Placement::first(machine.hardware().device_count());
    machine.run(&Plan { steps: steps.into() }, &placement, &[])
}

fn seconds(machine: &mut Machine, transfer: Transfer) -> f64 {
    run(machine, Step::blocking(Tag(0), transfer)).unwrap().total.seconds()
}

fn collective(kind: CollectiveKind, bytes: u64, mesh: &[u32], axes: &[usize]) -> Transfer {
    Transfer::Collective { kind, bytes: Bytes(bytes), groups: Groups::along(mesh, axes) }
}

fn compute(tag: u32, hbm_bytes: u64) -> Step {
    Step::compute(Tag(tag), Work { hbm_bytes: Bytes(hbm_bytes), ..Work::default() })
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found} is not near {expected}");
}
