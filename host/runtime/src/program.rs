//! A program compiled for a slice, which needs no client.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use itertools::Itertools;
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};
use tpusim_compiler::{Compiled, Target, Unknown};
use tpusim_core::{DeviceId, Hardware, Placement, Plan};
use tpusim_eval::Observed;
use tpusim_ir::{Module, Op, OpId, OpKind, Value};

use crate::{Code, Error, Result};

#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
pub struct CompileOptions {
    /// The id of the device that runs each partition. Empty for the first devices of the slice.
    pub devices: Vec<u32>,
    /// Whether the compiler may choose the sharding of a parameter that states none. One flag
    /// stands for all; without any, they are replicated.
    pub free_parameters: Vec<bool>,
    /// The same for results.
    pub free_results: Vec<bool>,
    /// XLA's flags by name, as in JAX's `compiler_options`. A switch is `True` or `False`.
    #[serde(default)]
    pub flags: BTreeMap<String, String>,
}

pub struct Program {
    pub(crate) source: Arc<[u8]>,
    pub(crate) options: CompileOptions,
    pub(crate) module: Arc<Module>,
    pub(crate) compiled: Compiled,
    pub(crate) plan: Arc<Plan>,
    pub(crate) placement: Placement,
    /// A record counts a compilation when its result is first launched.
    pub(crate) has_launched: AtomicBool,
    fingerprint: u64,
    /// By the values that steered its Pallas kernels in recent launches.
    steered_plans: Mutex<FxHashMap<Steering, Arc<Plan>>>,
}

type Steering = BTreeMap<OpId, Vec<Vec<i64>>>;

impl Program {
    /// Compiles StableHLO, as bytecode or text. Like a TPU's compiler, it refuses a program that
    /// needs more HBM than a device has.
    pub fn compile(source: &[u8], hardware: &Hardware, options: &CompileOptions) -> Result<Self> {
        let program = Self::compile_any_size(source, hardware, options)?;
        let scoped_vmem = crate::compiler_flags::scoped_vmem(&options.flags);
        let refusal = tpusim_compiler::refuse_kernels(&program.module, hardware, scoped_vmem);
        match refusal.or_else(|| program.compiled.out_of_memory(&program.module)) {
            Some(report) => Err(Error::new(Code::ResourceExhausted, report)),
            None => Ok(program),
        }
    }

    /// For estimates, in which a program that does not fit still has a time.
    pub fn compile_any_size(
        source: &[u8],
        hardware: &Hardware,
        options: &CompileOptions,
    ) -> Result<Self> {
        let ignored_flags = crate::compiler_flags::check(&options.flags)?;
        let module = tpusim_import::read_stablehlo(source)?;
        let placement = placement(&module, hardware, &options.devices)?;
        let flags = |given: &[bool]| if given.is_empty() { vec![false] } else { given.to_vec() };
        let (parameters, results) = (flags(&options.free_parameters), flags(&options.free_results));
        let target = Target {
            free_parameters: &parameters,
            free_results: &results,
            ..Target::new(hardware)
        };
        let mut compiled = tpusim_compiler::compile(&module, &target);
        compiled.assumptions.extend(ignored_flags);
        Ok(Self {
            fingerprint: Self::fingerprint_of(source, options),
            source: source.into(),
            options: options.clone(),
            module: Arc::new(module),
            plan: Arc::new(compiled.plan.clone()),
            compiled,
            placement,
            has_launched: AtomicBool::new(false),
            steered_plans: Mutex::default(),
        })
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// Shardings, layouts, memory and cost.
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    pub fn source(&self) -> &[u8] {
        &self.source
    }

    /// The device at each position: `replica * partition_count + partition`.
    pub fn devices(&self) -> &[DeviceId] {
        self.placement.devices()
    }

    /// The same for the same source and options, in any process.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub(crate) fn fingerprint_of(source: &[u8], options: &CompileOptions) -> u64 {
        FxBuildHasher.hash_one((source, options))
    }

    /// The plan of a launch, whose Pallas kernels may have done other steps than were assumed.
    pub(crate) fn steered_plan(
        &self,
        observed: Option<&Observed>,
        hardware: &Hardware,
    ) -> Arc<Plan> {
        const MOST_KEPT: usize = 64;
        let seen = |it: &Unknown| Some((it.op, observed?.kernels.get(&it.op)?.clone()));
        let steering: Steering = self.compiled.unknowns.iter().filter_map(seen).collect();
        if steering.is_empty() {
            return self.plan.clone();
        }
        let mut plans = self.steered_plans.lock();
        if plans.len() == MOST_KEPT {
            plans.clear();
        }
        let plan = |it: &_| Arc::new(self.compiled.plan_for(&self.module, hardware.chip(), it));
        plans.entry(steering).or_insert_with_key(plan).clone()
    }

    /// Whether the two differ in nothing but source lines.
    pub(crate) fn computes_as(&self, other: &Self) -> bool {
        fn essence(op: &Op) -> (&OpKind, &[Value]) {
            (&op.kind, &op.operands)
        }
        let shardings = |it: &Self| {
            it.compiled
                .parameters
                .iter()
                .chain(&it.compiled.results)
                .map(|port| port.sharding.clone())
                .collect_vec()
        };
        let (ours, theirs) = (&self.module, &other.module);
        self.fingerprint == other.fingerprint
            || (self.placement == other.placement
                && ours.values == theirs.values
                && ours[ours.main].results == theirs[theirs.main].results
                && ours.ops.values().map(essence).eq(theirs.ops.values().map(essence))
                && shardings(self) == shardings(other))
    }

    /// Whether evaluating it surely takes less time than handing it to another thread is worth.
    pub(crate) fn is_quick(&self) -> bool {
        /// About a millisecond's work for the evaluator.
        const QUICK_BYTES: f64 = 1e7;
        const FLOPS_PER_BYTE: f64 = 8.0;
        let Compiled { cost, unknowns, .. } = &self.compiled;
        let work =
            (cost.bytes_accessed + cost.flops / FLOPS_PER_BYTE) * self.devices().len() as f64;
        unknowns.is_empty() && work < QUICK_BYTES
    }
}

fn placement(module: &Module, hardware: &Hardware, devices: &[u32]) -> Result<Placement> {
    let (name, count) = (&module.name, (module.partition_count * module.replica_count) as u32);
    let devices = if devices.is_empty() { (0..count).collect() } else { devices.to_vec() };
    if devices.len() != count as usize {
        return Err(Error::invalid(format!(
            "{name} runs on {count} devices, but {} were assigned",
            devices.len()
        )));
    }
    if let Some(id) = devices.iter().find(|&&id| id >= hardware.device_count()) {
        let available = hardware.device_count();
        return Err(Error::invalid(format!(
            "{name} needs device {id}, but {hardware} has {available} devices"
        )));
    }
    if let Some(id) = devices.iter().duplicates().next() {
        return Err(Error::invalid(format!("device {id} is assigned to {name} twice")));
    }
    Ok(Placement::new(devices.into_iter().map(DeviceId)))
}
