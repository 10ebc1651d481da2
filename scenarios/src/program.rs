//! `[program]`: a file of HLO or StableHLO, compiled and timed without running its arithmetic.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use flate2::read::MultiGzDecoder;
use tpusim_compiler::{Compiled, Pass, Target, compile_group};
use tpusim_core::units::parse_count;
use tpusim_core::{Generation, Hardware, Machine, Placement, Timing};
use tpusim_import::{MAX_PROGRAM_BYTES, hlo::HloModule, read_program};
use tpusim_interconnect::network_use;
use tpusim_ir::Module;
use tpusim_reports::Record;
use tpusim_runtime::Profile;

use crate::{Origin, Problems, Reader};

const GZIP: &[u8] = &[0x1f, 0x8b];

pub(crate) struct Program {
    module: Module,
    dump_after: Option<Pass>,
    /// For the loops whose trips depend on data.
    trips: Option<u64>,
}

impl Program {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        reader.require("program.file", "file = \"train_step.mlir\"");
        let dump_after = reader.choice("program.dump_after", &Pass::ALL.map(|it| (it.into(), it)));
        let trips = reader.with("program.trips", parse_count);
        let path = reader.path("program.file")?;
        let module = load(&path, hardware);
        let problems = |problem| reader.report(Problems::at(Origin::File(path.into()), problem));
        Some(Self { module: module.map_err(problems).ok()?, dump_after, trips })
    }

    pub fn run(&self, machine: &mut Machine, record: &mut Record) -> Result<(), Problems> {
        let target = Target::new(machine.hardware());
        let (mut compiled, dump) =
            compile_group([&self.module], &target, self.dump_after).remove(0);
        // A reader such as `head` may go away before the dump ends.
        let _ = dump.iter().try_for_each(|text| std::io::stderr().write_all(text.as_bytes()));
        self.trips.iter().for_each(|&trips| compiled.assume_trips(trips));
        let devices = self.module.partition_count * self.module.replica_count;
        time_program(&self.module, &compiled, &Placement::first(devices as u32), machine, record)?;
        if devices > 1 {
            record
                .assumptions
                .push(format!("the program runs on devices 0 to {}, in order", devices - 1));
        }
        record.assumptions.extend(compiled.out_of_memory(&self.module));
        Ok(())
    }
}

/// Launches a compiled module once, and records its time, its memory and its ops.
pub(crate) fn time_program(
    module: &Module,
    compiled: &Compiled,
    placement: &Placement,
    machine: &mut Machine,
    record: &mut Record,
) -> Result<(), Problems> {
    record.assumptions.push(accuracy(machine.hardware().generation()).to_owned());
    let timing = profile_program(module, compiled, placement, machine, record)?;
    record.set_metric("seconds", timing.total.seconds());
    record.set_metric("peak_hbm_bytes", compiled.memory.peak.0);
    record.set_metric("fits", compiled.memory.fits());
    Ok(())
}

/// The same without the metrics, which are the caller's to set.
pub(crate) fn profile_program(
    module: &Module,
    compiled: &Compiled,
    placement: &Placement,
    machine: &mut Machine,
    record: &mut Record,
) -> Result<Arc<Timing>, Problems> {
    let timing = machine.run(&compiled.plan, placement, &compiled.assumed_parameters());
    let (timing, mut profile) =
        (Arc::new(timing.map_err(Problems::new)?), Profile::new(module, compiled));
    profile.add(&timing);
    record.programs.push(profile.program());
    record.network = network_use(machine.hardware(), &timing.traffic, timing.total);
    record.assumptions.extend_from_slice(profile.assumptions());
    record
        .assumptions
        .extend((0..compiled.unknowns.len()).map(|it| compiled.describe_assumption(module, it)));
    Ok(timing)
}

fn accuracy(generation: Generation) -> &'static str {
    match generation {
        Generation::V2 | Generation::V3 => "no op has been measured on this generation",
        Generation::V5p => "single ops are about 8% from real chips: see docs/accuracy.md",
        _ => "matmuls and copies are about 3% from real chips: see docs/accuracy.md",
    }
}

/// Whether a file holds a program rather than a scenario.
pub fn is_program(path: &Path) -> bool {
    let ends_in = |name: &&str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(name));
    let looks_like_one = |bytes: Vec<u8>| match str::from_utf8(&bytes) {
        Ok(text) => {
            HloModule::recognizes(text) || text.contains("func.func") || text.contains("module @")
        }
        Err(_) => true,
    };
    ["gz", "hlo", "mlir", "mlirbc"].iter().any(ends_in)
        || (!ends_in(&"toml") && path.is_file() && contents(path).map_or(true, looks_like_one))
}

fn load(path: &Path, hardware: Option<&Hardware>) -> Result<Module, String> {
    let bytes = contents(path).map_err(|error| error.to_string())?;
    let module = read_program(&bytes).map_err(|error| error.to_string())?;
    let needed = module.partition_count * module.replica_count;
    match hardware.filter(|hardware| (hardware.device_count() as usize) < needed) {
        Some(small) => Err(format!(
            "the program needs {needed} devices, and {small} has {}",
            small.device_count()
        )),
        None => Ok(module),
    }
}

fn contents(path: &Path) -> std::io::Result<Vec<u8>> {
    let check_size = |size: u64| match size > MAX_PROGRAM_BYTES as u64 {
        true => Err(std::io::Error::other("the program is past a limit: it is more than 1 GiB")),
        false => Ok(()),
    };
    check_size(path.metadata()?.len())?;
    let bytes = std::fs::read(path)?;
    if !bytes.starts_with(GZIP) {
        return Ok(bytes);
    }
    // Measured first, so that a file past the limit is refused without the memory to hold it.
    let unpacking = || MultiGzDecoder::new(&bytes[..]).take(MAX_PROGRAM_BYTES as u64 + 1);
    check_size(std::io::copy(&mut unpacking(), &mut std::io::sink())?)?;
    let mut unpacked = Vec::new();
    unpacking().read_to_end(&mut unpacked)?;
    Ok(unpacked)
}
