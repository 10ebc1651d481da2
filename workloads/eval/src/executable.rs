//! A program that is ready to run.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustc_hash::FxHashMap;
use tpusim_ir::{Module, Sharding, TensorType};

use crate::cpu::isa::Subnormals;
use crate::cpu::memory::require_memory;
use crate::cpu::settings;
use crate::error::{Error, Result};
use crate::ops::{self, Lowering};
use crate::options::{Numerics, Options};
use crate::plan::Plan;
use crate::run::{Host, Machine, Observed};
use crate::shard::Shard;
use crate::tensor::Tensor;
use crate::tiling::Tiling;

pub struct Executable {
    plan: Plan,
    parameters: Vec<Arc<Tiling>>,
    results: Vec<Arc<Tiling>>,
}

#[derive(Debug)]
pub struct Outcome {
    /// For each result, each partition's shard.
    pub results: Vec<Vec<Shard>>,
    pub observed: Observed,
}

impl Executable {
    /// Plans a verified module, given the sharding of each parameter and result: `None` if every
    /// device holds all of it. An op that cannot run is refused here, with its source line.
    pub fn prepare(
        module: Arc<Module>,
        parameters: &[Option<Arc<Sharding>>],
        results: &[Option<Arc<Sharding>>],
        options: Options,
    ) -> Result<Self> {
        if (parameters.len(), results.len()) != (module.parameters.len(), module.results.len()) {
            return Err(Error::invalid(format!(
                "{} needs one sharding for each parameter and result",
                module.name
            )));
        }
        settings::check()?;
        let _mode = Subnormals::flush(options.numerics == Numerics::Tpu);
        let grid = ops::device_grid(&module, parameters.iter().chain(results).flatten());
        let mut known = FxHashMap::default();
        let [parameter_tilings, result_tilings] = [parameters, results].map(|shardings| {
            let tilings = shardings.iter().map(Option::as_deref).map(|sharding| {
                known
                    .entry(sharding)
                    .or_insert_with(|| Arc::new(Tiling::new(sharding, &grid)))
                    .clone()
            });
            tilings.collect::<Vec<_>>()
        });
        let (graph, main) = Lowering::new(&module, grid.clone(), options)
            .main(parameters.iter().zip(&parameter_tilings), results.iter().zip(&result_tilings))?;
        let plan = Plan::new(graph, main, module, grid, options)?;
        Ok(Self { plan, parameters: parameter_tilings, results: result_tilings })
    }

    /// Runs a function of plain arrays, from inside another run. `None` is an unknown array.
    pub(crate) fn apply(
        &self,
        arguments: Vec<Option<Tensor>>,
        interrupt: &AtomicBool,
    ) -> Result<Vec<Option<Tensor>>> {
        Ok(Machine::new(&self.plan, &mut crate::NoHost, interrupt).main(arguments)?.0)
    }

    /// Runs the program on each parameter's shards, in the order of partitions. An argument of which
    /// no other clone lives may be written in place. Setting `interrupt` cancels the run.
    pub fn run(
        &self,
        arguments: Vec<Vec<Shard>>,
        host: &mut dyn Host,
        interrupt: &AtomicBool,
    ) -> Result<Outcome> {
        let Plan { module, options, .. } = &self.plan;
        if arguments.len() != self.parameters.len() {
            return Err(Error::invalid(format!(
                "{} takes {} arguments, not {}",
                module.name,
                self.parameters.len(),
                arguments.len()
            )));
        }
        let kept_bytes =
            |ty: &TensorType| if options.keeps(ty) { ty.host_bytes() as u128 } else { 0 };
        require_memory(module.result_types().map(kept_bytes).sum())?;
        let mut values = Vec::with_capacity(arguments.len());
        for (index, ((shards, ty), tiling)) in
            arguments.into_iter().zip(module.parameter_types()).zip(&self.parameters).enumerate()
        {
            let value = tiling.join(ty, shards, options.keeps(ty));
            values
                .push(value.map_err(|error| {
                    error.at(|| format!("argument {index} of {}", module.name))
                })?);
        }
        let _mode = Subnormals::flush(options.numerics == Numerics::Tpu);
        let (values, observed) = Machine::new(&self.plan, host, interrupt).main(values)?;
        let result = |((value, ty), tiling): ((Option<Tensor>, _), &Arc<Tiling>)| {
            // Layout decides the order of later sums, and a small view must not hold a large buffer.
            let tidy = |tensor: Tensor| {
                if tensor.is_small_part() { tensor.copy() } else { tensor.into_row_major() }
            };
            Ok(tiling.split(&tiling.tile_type(ty), value.map(tidy).transpose()?))
        };
        let results = values
            .into_iter()
            .zip(module.result_types())
            .zip(&self.results)
            .map(result)
            .collect::<Result<_>>()?;
        Ok(Outcome { results, observed })
    }
}
