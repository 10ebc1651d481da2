//! `[serving]`: requests through replicas of a model, each batching them continuously.

mod cluster;
mod iterations;
mod load;
mod read;
mod replica;

use tpusim_compiler::Compiled;
use tpusim_core::{Hardware, Machine};
use tpusim_ir::Module;
use tpusim_models::{Batch, Engine, Model};
use tpusim_reports::text::bytes;
use tpusim_reports::{Chart, Record};
use tpusim_runtime::hosts::HostSettings;

pub(crate) use self::cluster::Served;
use self::iterations::Iterations;
use self::load::Load;
use self::replica::Cache;
use crate::Problems;
use crate::compile::compile_model;
use crate::hosts::Started;
use crate::placement::place;
use crate::program::profile_program;

#[derive(Clone)]
pub(crate) struct Serving {
    pub model: Model,
    /// Its mesh is that of one slice.
    pub engine: Engine,
    pub load: Load,
    /// The most sequences that a replica decodes at once.
    pub max_batch: usize,
    /// The most prompt tokens in an iteration.
    pub prefill_chunk: usize,
    pub page_tokens: usize,
    /// The share of HBM for the weights and the cache.
    pub hbm_fraction: f64,
    /// The share of the tokens still to come for which admission leaves room in the cache.
    pub reserve: f64,
    /// The replicas that only prefill, and hand their caches to the others.
    pub prefill_replicas: usize,
    pub router: Router,
    pub hosts: HostSettings,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Router {
    LeastLoaded,
    RoundRobin,
}

impl Serving {
    pub fn run(&self, machine: &mut Machine, record: &mut Record) -> Result<(), Problems> {
        let hardware = machine.hardware().clone();
        let started = Started::new(&self.hosts, machine)?;
        let served = self.simulate(machine)?;
        let (weights, cache) = (self.model.weight_bytes(&self.engine), Cache::new(self, &hardware));
        record.set_metric("output_tokens_per_second", served.output_tokens / served.seconds);
        record.set_metric("requests_per_second", served.latency.count() as f64 / served.seconds);
        for (name, durations) in
            [("ttft", &served.ttft), ("tpot", &served.tpot), ("latency", &served.latency)]
        {
            for percent in [50, 90, 99].into_iter().filter(|_| durations.count() > 0) {
                let metric = format!("{name}_p{percent}_seconds");
                record.set_metric(&metric, durations.percentile(percent.into()));
            }
        }
        record.set_metric("queue_mean_seconds", served.queued.mean());
        record.set_metric("queue_p99_seconds", served.queued.percentile(99.0));
        record.set_metric("million_output_tokens_usd", served.dollars_a_million(&hardware));
        record.set_metric("replicas", self.replicas(&hardware));
        record.set_metric("mean_batch", served.mean_batch());
        record.set_metric("preemptions", served.preemptions);
        record.set_metric("fits", cache.fits);
        record.set_metric("peak_hbm_bytes", (weights + served.peak_cache_bytes) as u64);
        record.set_metric("weights_bytes", weights as u64);
        record.set_metric("kv_cache_bytes", served.peak_cache_bytes as u64);
        record.charts.push(Chart {
            title: "Latency".into(),
            x: "percentile".into(),
            y: "latency_seconds".into(),
            series: vec![served.ttft.curve("first token"), served.tpot.curve("each further token")],
        });
        record.assumptions.push(
            "throughput is within about 12% of sglang-jax's, and vLLM has been up to twice as slow; \
             latencies and models with experts were not checked: see docs/accuracy.md"
                .into(),
        );
        if !cache.fits {
            record.assumptions.push(format!(
                "timed as if it fitted, but {} of weights leave no room for the longest request's cache: \
                 try a larger mesh.tensor, or int8",
                bytes(weights)
            ));
        }
        self.profile(&served, started, machine, record)
    }

    pub fn simulate(&self, machine: &mut Machine) -> Result<Served, Problems> {
        if machine.next_change().is_some() {
            return Err(Problems::new(
                "in [serving], a fault must be there from the start and stay",
            ));
        }
        let hardware = machine.hardware().clone();
        let mut iterations = Iterations::new(self, machine);
        let served = cluster::serve(self, &hardware, &mut iterations);
        iterations.finish().map(|()| served)
    }

    pub fn fits(&self, hardware: &Hardware) -> bool {
        Cache::new(self, hardware).fits
    }

    pub fn replicas(&self, hardware: &Hardware) -> usize {
        self.engine.mesh.data * hardware.slices() as usize
    }

    /// With every replica, so that a faulty one sets the pace.
    fn compile(&self, hardware: &Hardware, batch: Batch) -> (Module, Compiled) {
        let mut engine = self.engine;
        engine.mesh.data = self.replicas(hardware);
        let module = self.model.iteration(&engine, batch);
        let compiled = compile_model(&module, hardware, hardware.chip().serving_matmul_efficiency);
        (module, compiled)
    }

    /// Lists the ops of the mean prefill and of the mean decode iteration.
    fn profile(
        &self,
        served: &Served,
        started: Started,
        machine: &mut Machine,
        record: &mut Record,
    ) -> Result<(), Problems> {
        let hardware = machine.hardware().clone();
        let (placement, mut ops) = (place(&hardware, self.engine.mesh, 0), 0);
        for (name, batch, calls) in served.typical_iterations() {
            let (mut module, compiled) = self.compile(&hardware, batch);
            module.name = name.into();
            profile_program(&module, &compiled, &placement, machine, record)?;
            let program = record.programs.last_mut().expect("it was just added");
            program.calls = calls.div_ceil(self.replicas(&hardware) as u64);
            program.peak_hbm_bytes =
                (self.model.weight_bytes(&self.engine) + served.peak_cache_bytes) as u64;
            program.memory = Default::default();
            ops += module.ops.len();
        }
        started.report(machine, &placement, ops, record)
    }
}

impl Served {
    pub fn dollars_a_million(&self, hardware: &Hardware) -> f64 {
        crate::price::dollars(hardware, self.seconds) / self.output_tokens * 1e6
    }

    fn mean_batch(&self) -> f64 {
        self.decode.tokens / self.decode.count.max(1) as f64
    }

    fn typical_iterations(&self) -> impl Iterator<Item = (&'static str, Batch, u64)> {
        let [(tokens, attended), (sequences, context)] =
            [self.prefill, self.decode].map(|it| it.mean());
        let prefill = ("prefill", Batch::Prefill { tokens, context: attended }, self.prefill.count);
        let decode = ("decode", Batch::Decode { sequences, context }, self.decode.count);
        [prefill, decode].into_iter().filter(|it| it.2 > 0)
    }
}
