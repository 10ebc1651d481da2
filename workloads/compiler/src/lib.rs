//! Turns a program into the plan that a TPU slice would run, and says how much memory it takes.
//!
//! It models what XLA's TPU compiler does to a program, pass by pass (see [`Pass`]), without ever
//! looking at values. The time that it takes grows with the ops, not with the devices.
//!
//! ```
//! use tpusim_compiler::{Target, compile};
//! use tpusim_ir::{BinaryOp, Builder, DType, TensorType};
//!
//! let mut builder = Builder::new("double");
//! let x = builder.parameter(TensorType::new(DType::F32, &[10_000]));
//! let sum = builder.binary(BinaryOp::Add, x, x);
//! let module = builder.finish(&[sum]);
//!
//! let compiled = compile(&module, &Target::new(&"v5e-1".parse().unwrap()));
//! assert_eq!(compiled.results[0].bytes.0, 40_960);
//! assert!(compiled.memory.fits());
//! ```

mod combine;
mod compiled;
mod copies;
mod emit;
mod flow;
mod fuse;
mod graph;
mod layout;
mod listing;
mod memory;
mod mosaic;
mod partition;
mod ports;
mod price;
mod schedule;
mod sharding;

pub use compiled::*;
pub use layout::{complete_layout, default_layout, padded_bytes};
pub use listing::{Line, ListedArray, Listing};
pub use memory::xla_size;
pub use mosaic::refuse_kernels;
use tpusim_core::Hardware;
use tpusim_ir::Module;

use crate::schedule::Style;

/// What a program is compiled for. Plans name no devices, so any placement on the hardware will do.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub hardware: &'a Hardware,
    /// Whether the compiler may choose the sharding of each parameter that states none; if not, it
    /// is replicated. The last flag stands for the rest, and no flags mean that it may.
    pub free_parameters: &'a [bool],
    pub free_results: &'a [bool],
}

impl<'a> Target<'a> {
    pub fn new(hardware: &'a Hardware) -> Self {
        Self { hardware, free_parameters: &[], free_results: &[] }
    }
}

/// The passes, in the order that they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Pass {
    /// Gives every value a sharding.
    Propagate,
    /// Makes one device's program, with its collectives and layouts.
    Partition,
    /// Copies what cannot be overwritten in place.
    Copies,
    Fuse,
    Schedule,
    /// Finds each buffer's lifetime and memory.
    Memory,
}

impl Pass {
    pub const ALL: [Self; 6] =
        [Self::Propagate, Self::Partition, Self::Copies, Self::Fuse, Self::Schedule, Self::Memory];
}

/// Compiles a module, which must have been verified.
pub fn compile(module: &Module, target: &Target) -> Compiled {
    run_passes(module, target, &mut |_, _| {})
}

/// Compiles a group of modules for one target. Beside each comes its text after `dump_after`.
pub fn compile_group<'a>(
    modules: impl IntoIterator<Item = &'a Module>,
    target: &Target,
    dump_after: Option<Pass>,
) -> Vec<(Compiled, Option<String>)> {
    let one = |module| {
        let mut dump = None;
        let compiled = run_passes(module, target, &mut |pass, text| {
            if Some(pass) == dump_after {
                dump = Some(text());
            }
        });
        (compiled, dump)
    };
    modules.into_iter().map(one).collect()
}

/// Is told when a pass ends, and may ask for the program's text.
type Observer<'a> = &'a mut dyn FnMut(Pass, &dyn Fn() -> String);

fn run_passes(module: &Module, target: &Target, after: Observer) -> Compiled {
    let (chip, generation) = (target.hardware.chip(), target.hardware.generation());
    let listing = |graph: &graph::Graph| listing::Lister { graph, module, generation }.text();

    let flow = flow::Flow::new(module);
    let shardings = sharding::propagate(module, &flow, target);
    after(Pass::Propagate, &|| listing::with_shardings(module, &shardings));

    let [parameters, results] = ports::place(module, &flow, &shardings, generation);
    let ports = [&parameters[..], &results];
    let partition::Partitioned { mut graph, mut unknowns, mut warnings } =
        partition::partition(module, &flow, &shardings, target.hardware, ports);
    combine::combine_all_reduces(&mut graph);
    after(Pass::Partition, &|| listing(&graph));

    let aliases = copies::match_donations(module, &parameters, &results);
    warnings.extend(copies::unused_donations(module, &parameters, &aliases));
    copies::insert_copies(&mut graph, &aliases, module.is_optimized);
    after(Pass::Copies, &|| listing(&graph));

    fuse::fuse(&mut graph, module.is_optimized);
    after(Pass::Fuse, &|| listing(&graph));

    let style = if module.is_optimized { Style::AsWritten } else { Style::Fast };
    schedule::schedule(&mut graph, chip, style, &mut unknowns);
    after(Pass::Schedule, &|| listing(&graph));

    let mut memory = memory::assign(&mut graph, module, chip, ports, &aliases);
    // Like XLA, give up some overlap if that makes the program fit.
    if style == Style::Fast && !memory.fits() && memory.peak.0 / 5 * 4 < memory.limit.0 {
        let mut thrifty = graph.clone();
        schedule::schedule(&mut thrifty, chip, Style::Thrifty, &mut unknowns);
        let smaller = memory::assign(&mut thrifty, module, chip, ports, &aliases);
        if smaller.fits() {
            (graph, memory) = (thrifty, smaller);
        }
    }
    after(Pass::Memory, &|| listing(&graph));

    let emit::Emitted { plan, ops, cost, assumptions } = emit::emit(&graph, module, &unknowns);
    let reserved = chip.hbm_reserved_per_device;
    Compiled {
        parameters,
        results,
        aliases,
        plan,
        unknowns,
        ops,
        memory,
        cost,
        warnings,
        assumptions,
        graph,
        generation,
        reserved,
    }
}
