//! Transformer families as programs: a training step, or one iteration of a server.
//!
//! A model is written once, as a forward pass over tensors with named axes. Reverse-mode
//! differentiation makes the training step from it. Like layers share one loop, and ops are coarse
//! (a norm, an attention kernel), so a module has a few hundred ops whatever the model's size.
//!
//! ```
//! use tpusim_models::{Model, Parallelism, Recipe};
//!
//! let model = Model::named("llama3.1-8b").unwrap();
//! let mesh = Parallelism { fsdp: 8, ..Parallelism::default() };
//! let module = model.training_step(&Recipe { mesh, ..Recipe::new(24, 8192) });
//! module.verify().unwrap();
//! assert_eq!(model.parameter_count(), 8_030_261_248);
//! ```

mod catalogue;
mod coarse;
mod counts;
mod emit;
mod exact;
mod forward;
mod hugging_face;
mod iteration;
mod model;
mod parallelism;
mod recipe;
mod reverse;
mod step;
mod tape;

pub use iteration::{Batch, Engine};
pub use model::Model;
pub use parallelism::Parallelism;
pub use recipe::{Attention, CHECKPOINT_NAMES, Keep, Recipe, Remat};
pub use step::{Holding, Steps};
