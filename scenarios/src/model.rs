//! The `[model]` table, and the types that a model computes in.

use tpusim_core::suggest;
use tpusim_core::units::parse_count;
use tpusim_ir::DType;
use tpusim_models::Model;

use crate::Reader;
use crate::problem::read_text;

const F32: [(&str, DType); 3] =
    [("f32", DType::F32), ("fp32", DType::F32), ("float32", DType::F32)];
const BF16: [(&str, DType); 2] = [("bf16", DType::Bf16), ("bfloat16", DType::Bf16)];
const NARROW: [(&str, DType); 2] = [("int8", DType::S8), ("fp8", DType::F8E4M3Fn)];

/// What weights are trained in.
pub(crate) fn wide_types() -> Vec<(&'static str, DType)> {
    [&F32[..], &BF16].concat()
}

/// What the matrix units multiply, and what a cache holds.
pub(crate) fn narrow_types() -> Vec<(&'static str, DType)> {
    [&BF16[..], &NARROW].concat()
}

/// A built-in model or a `config.json`, with any dimensions on top.
pub(crate) fn read_model(reader: &mut Reader) -> Option<Model> {
    let before = reader.problem_count();
    let named = reader.with("model.name", |name| {
        let names = Model::catalogue().iter().map(|(known, _)| known.as_str());
        Model::named(name)
            .ok_or_else(|| format!("no built-in model is `{name}`; {}", suggest(name, names)))
    });
    let configured = reader.path("model.config").and_then(|path| {
        let text = read_text(&path).map_err(|problems| reader.report(problems)).ok()?;
        let model = Model::from_hugging_face(&text);
        reader.check("model.config", model.map_err(|error| format!("{}: {error}", path.display())))
    });
    if named.is_some() && configured.is_some() {
        reader.problem("model.config", "give either this or `name`, not both");
    }
    let mut model = named.or(configured).unwrap_or_default();
    for (key, _, field) in Model::COUNTS {
        if let Some(count) = reader.with(&["model.", key].concat(), parse_count) {
            *field(&mut model) = count as usize;
        }
    }
    for (key, _, field) in Model::FLAGS {
        if let Some(flag) = reader.flag(&["model.", key].concat()) {
            *field(&mut model) = flag;
        }
    }
    if reader.problem_count() == before && !reader.has("model") {
        reader.require("model.name", "name = \"llama3.1-8b\" in a [model] table");
    } else if reader.problem_count() == before {
        for (key, message) in model.problems() {
            reader.problem(&["model.", key].concat(), message);
        }
    }
    (reader.problem_count() == before).then_some(model)
}
