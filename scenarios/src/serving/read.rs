//! Reads `[serving]`.

use tpusim_core::Hardware;
use tpusim_core::units::parse_count;
use tpusim_ir::DType;
use tpusim_models::{Engine, Parallelism};

use super::load::Load;
use super::{Router, Serving};
use crate::mesh::{mismatch, read_axes};
use crate::model::{narrow_types, read_model};
use crate::{Reader, read_hosts};

pub(crate) const MAX_BATCH: usize = 1 << 16;
const ROUTERS: [(&str, Router); 2] =
    [("least_loaded", Router::LeastLoaded), ("round_robin", Router::RoundRobin)];

impl Serving {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        let before = reader.problem_count();
        let (model, load, hosts) = (read_model(reader), Load::read(reader), read_hosts(reader));
        let mut dtype = |key| reader.choice(key, &narrow_types()).unwrap_or(DType::Bf16);
        let mut engine = Engine {
            mesh: Parallelism::default(),
            weight_dtype: dtype("serving.weight_dtype"),
            kv_dtype: dtype("serving.kv_dtype"),
            matmul_dtype: dtype("serving.matmul_dtype"),
            load_imbalance: reader.number("serving.load_imbalance", 1.0..=1024.0).unwrap_or(1.0),
        };
        let max_batch = reader.count("serving.max_batch", MAX_BATCH).unwrap_or(256);
        let prefill_chunk = reader.count("serving.prefill_chunk", MAX_BATCH).unwrap_or(2048);
        let page_tokens = reader.count("serving.page_tokens", MAX_BATCH).unwrap_or(128);
        let hbm_fraction = reader.number("serving.hbm_fraction", 0.01..=1.0).unwrap_or(0.8);
        let reserve = reader.number("serving.reserve", 0.0..=1.0).unwrap_or(0.7);
        let prefill_replicas =
            reader.with("serving.prefill_replicas", parse_count).unwrap_or(0) as usize;
        let router = reader.choice("serving.router", &ROUTERS).unwrap_or(Router::LeastLoaded);
        let before_mesh = reader.problem_count();
        let [data, _, _, _, tensor, expert] =
            read_axes(reader, "serving.mesh", &["data", "tensor", "expert"]);

        let hardware = hardware.filter(|_| reader.problem_count() == before_mesh)?;
        let (devices, expert) = (hardware.devices_per_slice() as usize, expert.unwrap_or(1));
        let rest = |taken: usize| (devices / taken).max(1);
        let tensor = tensor.unwrap_or(rest(data.unwrap_or(1) * expert));
        let data = data.unwrap_or(rest(tensor * expert));
        engine.mesh = Parallelism { data, tensor, expert, ..engine.mesh };
        let is_searched = reader.has("search");
        let slice = format!("one {} slice", hardware.slice_name());
        if let Some(message) = mismatch(engine.mesh, devices, &slice).filter(|_| !is_searched) {
            reader.problem("serving.mesh", message);
            return None;
        }
        let (model, load) = model.zip(load)?;
        let serving = Self {
            model,
            engine,
            load,
            max_batch,
            prefill_chunk,
            page_tokens,
            hbm_fraction,
            reserve,
            prefill_replicas,
            router,
            hosts,
        };
        for (key, message) in serving.conflicts(hardware).into_iter().filter(|_| !is_searched) {
            reader.problem(key, message);
        }
        (reader.problem_count() == before).then_some(serving)
    }

    /// What keeps the mesh from cutting the model, each with the key to blame.
    pub fn conflicts(&self, hardware: &Hardware) -> Vec<(&'static str, String)> {
        let (Parallelism { tensor, expert, .. }, model) = (self.engine.mesh, &self.model);
        let experts = if model.has_experts() { model.experts } else { 1 };
        let (heads, replicas) = (model.heads, self.replicas(hardware));
        let checks = [
            (
                heads.is_multiple_of(tensor * expert),
                "serving.mesh.tensor",
                format!(
                    "{heads} heads do not divide into tensor x expert = {} parts",
                    tensor * expert
                ),
            ),
            (
                experts.is_multiple_of(expert),
                "serving.mesh.expert",
                format!("{experts} experts do not divide into {expert} parts"),
            ),
            (
                self.prefill_replicas < replicas,
                "serving.prefill_replicas",
                format!("that leaves none of the {replicas} replicas to decode"),
            ),
        ];
        checks
            .into_iter()
            .filter(|check| !check.0)
            .map(|(_, key, message)| (key, message))
            .collect()
    }
}
