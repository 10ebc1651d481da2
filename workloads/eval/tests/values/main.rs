//! The evaluator through its public interface, beside element-at-a-time twins of its kernels.

mod bytes;
mod devices;
mod limits;
mod loops;
mod numerics;
mod pallas;
mod refused;
mod support;
mod twins;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytemuck::Pod;
use tpusim_eval::{Executable, NoHost, Numerics, Options, Outcome, Result, Shard};
use tpusim_ir::{DType, Module, TensorType};

const IEEE: Options = Options { numerics: Numerics::Ieee, shapes_only: false };

fn parse(text: &str) -> Module {
    tpusim_import::read_stablehlo(text.as_bytes()).unwrap_or_else(|error| panic!("{error}"))
}

/// With the shardings that the module's ports state.
fn prepare(module: Module, options: Options) -> Result<Executable> {
    module.verify().unwrap();
    let [parameters, results] = [&module.parameters, &module.results]
        .map(|ports| ports.iter().map(|port| port.sharding.clone()).collect::<Vec<_>>());
    Executable::prepare(Arc::new(module), &parameters, &results, options)
}

fn launch(executable: &Executable, arguments: Vec<Vec<Shard>>) -> Result<Outcome> {
    executable.run(arguments, &mut NoHost, &AtomicBool::new(false))
}

/// The first result of a program for one device.
fn evaluate<T: Pod>(module: Module, options: Options, arguments: &[Shard]) -> Vec<T> {
    let arguments = arguments.iter().map(|argument| vec![argument.clone()]).collect();
    elements(&launch(&prepare(module, options).unwrap(), arguments).unwrap().results[0][0])
}

fn shard<T: Pod>(dtype: DType, dims: &[usize], elements: &[T]) -> Shard {
    Shard::from_bytes(&TensorType::new(dtype, dims), bytemuck::cast_slice(elements)).unwrap()
}

fn elements<T: Pod>(shard: &Shard) -> Vec<T> {
    bytemuck::pod_collect_to_vec(&shard.to_bytes().unwrap())
}
