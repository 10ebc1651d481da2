//! Every way to run a workload on some hardware that a search leaves open.

use std::sync::Arc;

use itertools::{Itertools, iproduct};
use tpusim_core::Hardware;
use tpusim_models::Parallelism;

use super::search::Search;
use crate::mesh::divisors;
use crate::serving::Serving;
use crate::training::{REMATS, Training};
use crate::{Problems, Reader};

/// On one slice.
const MAX_CANDIDATES: usize = 1_000_000;
/// What a run with no count of tokens is priced for.
const DEFAULT_TOKENS: f64 = 1e9;

#[derive(Clone)]
pub(super) enum Work {
    Training(Training),
    Serving(Serving),
}

pub(super) struct Candidate {
    pub hardware: Arc<Hardware>,
    pub work: Work,
}

/// Candidates with the same mesh, which share their placement and their routes.
pub(super) type Family = Vec<Candidate>;

impl Work {
    pub fn read(reader: &mut Reader, hardware: Option<&Hardware>) -> Option<Self> {
        if reader.has("serving") {
            return Serving::read(reader, hardware).map(Self::Serving);
        }
        Training::read(reader, hardware).map(Self::Training)
    }

    pub fn mesh(&self) -> Parallelism {
        match self {
            Self::Training(training) => training.recipe.mesh,
            Self::Serving(serving) => serving.engine.mesh,
        }
    }

    /// The most that each axis can be, as a number that it must divide.
    fn multiples(&self, devices: usize) -> [usize; 6] {
        let (model, length) = match self {
            Self::Training(training) => (&training.model, training.recipe.sequence_length),
            Self::Serving(serving) => (&serving.model, 0),
        };
        let experts = if model.has_experts() { model.experts } else { 1 };
        match self {
            Self::Training(_) => [devices, devices, devices, length, model.heads, experts],
            Self::Serving(_) => [devices, 1, 1, 1, model.heads, experts],
        }
    }

    fn variants(&self, mesh: Parallelism, search: &Search) -> Vec<Self> {
        fn or<T: Copy>(choices: &[T], given: T) -> Vec<T> {
            if choices.is_empty() { vec![given] } else { choices.to_vec() }
        }
        match self {
            Self::Training(base) => {
                let choices = iproduct!(
                    or(&search.batches, base.recipe.global_batch),
                    or(&search.microbatches, base.recipe.microbatches),
                    or(&search.loss_chunks, base.recipe.loss_chunks),
                    or(&search.remats, base.recipe.remat)
                );
                let variant = |choice| {
                    let mut training = base.clone();
                    let recipe = &mut training.recipe;
                    (recipe.global_batch, recipe.microbatches, recipe.loss_chunks, recipe.remat) =
                        choice;
                    recipe.mesh = mesh;
                    Self::Training(training)
                };
                choices.map(variant).collect()
            }
            Self::Serving(base) => {
                let variant = |max_batch| {
                    let mut serving = base.clone();
                    (serving.max_batch, serving.engine.mesh) = (max_batch, mesh);
                    Self::Serving(serving)
                };
                or(&search.batches, base.max_batch).into_iter().map(variant).collect()
            }
        }
    }
}

pub(super) fn families(
    work: &Work,
    hardware: &Arc<Hardware>,
    search: &Search,
) -> Result<Vec<Family>, Problems> {
    let devices = hardware.devices_per_slice() as usize;
    let (given, multiples) = (work.mesh().sizes(), work.multiples(devices));
    let mut meshes = vec![[1; 6]];
    for axis in (0..6).rev() {
        let extend = |sizes: [usize; 6]| {
            let left = devices / sizes.iter().product::<usize>();
            let suits = move |&size: &usize| match search.axes[axis] {
                _ if axis == 0 && size != left => false,
                true => multiples[axis].is_multiple_of(size),
                false => size == given[axis],
            };
            divisors(left).filter(suits).map(move |size| {
                std::array::from_fn(|it| if it == axis { size } else { sizes[it] })
            })
        };
        meshes = meshes.into_iter().flat_map(extend).collect();
    }
    let choices = [
        search.batches.len(),
        search.microbatches.len(),
        search.loss_chunks.len(),
        search.remats.len(),
    ];
    if choices.iter().fold(meshes.len(), |all, &count| all.saturating_mul(count.max(1)))
        > MAX_CANDIDATES
    {
        return Err(Problems::new(format!(
            "{hardware} has more than the limit of {MAX_CANDIDATES} candidates"
        )));
    }
    let family = |sizes| {
        let variants = work.variants(Parallelism::from_sizes(sizes), search).into_iter();
        let possible = variants.filter(|work| match work {
            Work::Training(training) => training.conflicts(hardware).is_empty(),
            Work::Serving(serving) => serving.conflicts(hardware).is_empty(),
        });
        possible.map(|work| Candidate { hardware: hardware.clone(), work }).collect_vec()
    };
    Ok(meshes.into_iter().map(family).filter(|family| !family.is_empty()).collect())
}

impl Candidate {
    /// The training steps that it is priced for.
    pub fn steps(&self) -> f64 {
        let Work::Training(training) = &self.work else { return 1.0 };
        let steps = training.tokens.unwrap_or(DEFAULT_TOKENS) / training.tokens_per_step();
        if training.tokens.is_some() { steps.ceil() } else { steps }
    }

    /// The scenario keys that make it.
    pub fn keys(&self) -> Vec<(String, String)> {
        let key = |key: &str, value: &dyn ToString| (key.to_owned(), value.to_string());
        let mut keys = vec![
            key("hardware.slice", &self.hardware.slice_name()),
            key("hardware.slices", &self.hardware.slices()),
        ];
        let table = match &self.work {
            Work::Training(training) => {
                let recipe = training.recipe_on(&self.hardware);
                let remat =
                    REMATS.iter().find(|it| it.1 == recipe.remat).expect("each has a name").0;
                keys.push(key("training.global_batch", &recipe.global_batch));
                keys.push(key("training.microbatches", &recipe.microbatches));
                keys.push(key("training.loss_chunks", &recipe.loss_chunks));
                keys.push(key("training.remat", &remat));
                "training"
            }
            Work::Serving(serving) => {
                keys.push(key("serving.max_batch", &serving.max_batch));
                "serving"
            }
        };
        let axes =
            Parallelism::NAMES.into_iter().zip(self.work.mesh().sizes()).filter(|it| it.1 > 1);
        keys.extend(axes.map(|(axis, size)| key(&format!("{table}.mesh.{axis}"), &size)));
        keys
    }
}
