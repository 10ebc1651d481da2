//! Steps that are kept for other meshes, since most change only the sizes in their shardings.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tpusim_ir::{Module, OpKind, Sharding};

use crate::parallelism::Rules;
use crate::{Model, Parallelism, Recipe};

/// Enough for each remat on the usual patterns of axes. Each takes about half a megabyte.
const KEPT: usize = 64;

/// The training steps of a search, the latest first.
#[derive(Default)]
pub struct Steps(Vec<(Key, Module)>);

#[derive(PartialEq)]
struct Key {
    key_heads: Option<usize>,
    recipe: Recipe,
    model: Model,
}

impl Steps {
    /// What [`Model::training_step`] gives.
    pub fn get(&mut self, model: &Model, recipe: &Recipe) -> &Module {
        let (mesh, key_heads) = outline(model, recipe.mesh);
        let key =
            Key { key_heads, recipe: Recipe { mesh, ..recipe.clone() }, model: model.clone() };
        if let Some(index) = self.0.iter().position(|(known, _)| *known == key) {
            self.0[..=index].rotate_right(1);
            resize(&mut self.0[0].1, recipe.mesh);
        } else {
            // A pipeline's step is seldom met again, and dropping it at once keeps its memory warm.
            self.0.retain(|(known, _)| known.recipe.mesh.pipeline == 1);
            self.0.truncate(KEPT - 1);
            self.0.insert(0, (key, model.training_step(recipe)));
        }
        &self.0[0].1
    }
}

/// All of a mesh that a step's ops and types depend on: which axes it has, and how far key heads
/// are repeated. A pipeline names its devices, so it depends on everything.
fn outline(model: &Model, mesh: Parallelism) -> (Parallelism, Option<usize>) {
    if mesh.pipeline > 1 {
        return (mesh, None);
    }
    let mut layers = model.layer_kinds(usize::MAX).into_iter();
    let repeats_keys = layers.any(|(layer, _)| model.key_heads(layer) < mesh.tensor);
    (
        Parallelism::from_sizes(mesh.sizes().map(|size| size.min(2))),
        repeats_keys.then_some(mesh.tensor),
    )
}

fn resize(module: &mut Module, parallelism: Parallelism) {
    let mesh = Rules::new(parallelism, true).mesh;
    // Each old sharding is kept beside its new one, so that its address is not used again.
    let mut resized = FxHashMap::default();
    let mut resize = |sharding: &mut Arc<Sharding>| {
        let (_, new) = resized.entry(Arc::as_ptr(sharding)).or_insert_with(|| {
            let mut new = Sharding { mesh: mesh.clone(), ..Sharding::clone(sharding) };
            let axes = new.dims.iter_mut().flat_map(|dim| &mut dim.axes).chain(&mut new.unreduced);
            axes.for_each(|axis| *axis = mesh.axis(axis.axis as usize));
            (sharding.clone(), Arc::new(new))
        });
        sharding.clone_from(new);
    };
    let ports = module.parameters.iter_mut().chain(&mut module.results);
    ports
        .map(|port| &mut port.sharding)
        .chain(module.shardings.values_mut())
        .flatten()
        .for_each(&mut resize);
    for op in module.ops.values_mut() {
        if let OpKind::ShardingConstraint(sharding) = &mut op.kind {
            resize(sharding);
        }
    }
    (module.partition_count, module.meshes) = (parallelism.devices(), vec![mesh]);
}
