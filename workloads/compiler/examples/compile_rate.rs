//! Prints how long a program takes to compile and to time: `compile_rate FILE SLICE`.

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use tpusim_compiler::{Target, compile};
use tpusim_core::{Hardware, Placement};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, file, slice] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: compile_rate FILE SLICE".into());
    };
    let module = tpusim_import::read_program(&std::fs::read(file)?)?;
    let hardware: Hardware = slice.parse()?;
    let target = Target::new(&hardware);
    let compiled = compile(&module, &target);
    let placement = Placement::first((module.partition_count * module.replica_count) as u32);
    let mut machine = tpusim_interconnect::machine(&hardware);
    let parameters = compiled.assumed_parameters();
    machine.run(&compiled.plan, &placement, &parameters)?;

    let compiling = fastest(|| drop(black_box(compile(&module, &target))));
    let timing = fastest(|| drop(black_box(machine.run(&compiled.plan, &placement, &parameters))));
    println!("{} ops: compiled in {compiling:.1?}, timed in {timing:.1?}", module.ops.len());
    Ok(())
}

/// The best of a second's worth of runs.
fn fastest(mut run: impl FnMut()) -> Duration {
    let (began, mut best) = (Instant::now(), Duration::MAX);
    while began.elapsed() < Duration::from_secs(1) {
        let start = Instant::now();
        run();
        best = best.min(start.elapsed());
    }
    best
}
