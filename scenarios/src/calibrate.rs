//! `tpusim calibrate`: fits each generation's constants to measurements, and says how well the fit
//! predicts rows that were left out of it.

mod fit;

use std::fmt::Write;
use std::path::Path;

use indexmap::IndexMap;
use itertools::Itertools;
use serde_json::json;
use tpusim_core::{ChipSpec, Generation, suggest};
use tpusim_reports::row;
use tpusim_reports::text::{percent, table};

use self::fit::{Constant, Fitter, Row};
use crate::problem::read_text;
use crate::sweep::{error_quantiles, rows};
use crate::{Description, Origin, Problems, Scenario};

/// Each fit takes dozens of runs of every row.
const MAX_ROWS: usize = 10_000;
const MAX_FOLDS: usize = 8;

macro_rules! constants {
    ($($name:ident $(.$unit:ident())? <= $most:expr),+ $(,)?) => {
        &[$(Constant { name: stringify!($name), of: |chip: &ChipSpec| chip.$name$(.$unit())?, most: $most }),+]
    };
}

/// What can be fitted. Peaks, sizes and link rates are facts, and are not.
const CONSTANTS: &[Constant] = constants![
    mxu_efficiency <= 1.0,
    narrow_mxu_efficiency <= 1.0,
    hbm_read_efficiency <= 1.0,
    hbm_write_efficiency <= 1.0,
    kernel_overhead.seconds() <= 1.0,
    hop_latency.seconds() <= 1.0,
    collective_overhead.seconds() <= 1.0,
    all_to_all_efficiency <= 1.0,
    row_kernel_efficiency <= 1.0,
    routing_efficiency <= 1.0,
    grouped_matmul_efficiency <= 1.0,
    attention_efficiency <= 1.0,
    training_matmul_efficiency <= 1.0,
    collective_interference <= 1e3,
    offload_interference <= 1.0,
    slice_jitter <= 1.0,
    paged_prefill_efficiency <= 1.0,
    paged_decode_efficiency <= 1.0,
    serving_matmul_efficiency <= 1.0,
    iteration_overhead.seconds() <= 1.0,
];

/// A calibration, and the report on it.
pub struct Calibration {
    /// The file that `--calibration` reads.
    pub toml: String,
    pub report: Description,
}

/// Fits the constants called `names`, or else all that the rows depend on.
pub fn calibrate(
    path: &Path,
    assignments: &[String],
    names: &[String],
) -> Result<Calibration, Problems> {
    let constants = chosen(names)?;
    let generations = read_rows(path, assignments)?;
    let mut toml = "# Fitted by `tpusim calibrate`. Use it with --calibration.\n".to_owned();
    let (mut text, mut fitted) = (String::new(), serde_json::Map::new());
    let mut errors: [Vec<f64>; 3] = Default::default();
    let mut fitter = Fitter::new();
    for (generation, rows) in &generations {
        let all = rows.iter().collect_vec();
        errors[0].extend(fitter.errors(&all, &[])?);
        let values = fitter.fit(&all, &constants)?;
        errors[1].extend(fitter.errors(&all, &values)?);
        let folds = folds(rows);
        for fold in folds.iter().unique().filter(|_| rows.len() > 1) {
            let (left_out, kept): (Vec<_>, Vec<_>) =
                rows.iter().zip(&folds).partition(|it| it.1 == fold);
            let [left_out, kept] =
                [left_out, kept].map(|it| it.into_iter().map(|it| it.0).collect_vec());
            let values = fitter.fit(&kept, &constants)?;
            errors[2].extend(fitter.errors(&left_out, &values)?);
        }
        _ = write!(toml, "\n[{}]\n", generation.name());
        let mut lines = vec![row![generation.name(), "before", "fitted"]];
        for (constant, value) in &values {
            _ = writeln!(toml, "{} = {value:e}", constant.name);
            lines.push(row![constant.name, (constant.of)(rows[0].scenario.hardware.chip()), value]);
        }
        text += &(table("<>>", &lines) + "\n");
        fitted.insert(
            generation.name().into(),
            values.iter().map(|(it, value)| (it.name, *value)).collect(),
        );
    }
    let mut json = json!({ "constants": fitted });
    let mut lines = vec![row!["error", "measurements", "median", "90th percentile"]];
    let stages =
        [("before", "before"), ("fitted", "on the fitted rows"), ("left_out", "on rows left out")];
    for ((key, label), errors) in stages.into_iter().zip(&mut errors) {
        let Some((median, p90)) = error_quantiles(errors) else { continue };
        json[key] = json!({ "measurements": errors.len(), "median": median, "p90": p90 });
        lines.push(row![label, errors.len(), percent(median), percent(p90)]);
    }
    text += &table("<>>>", &lines);
    text +=
        "\nRows are left out a model at a time or, where a generation has one model, in turn.\n";
    Ok(Calibration { toml, report: Description { text, json } })
}

fn chosen(names: &[String]) -> Result<Vec<&'static Constant>, Problems> {
    let find = |name: &String| {
        CONSTANTS.iter().find(|it| it.name.eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let fix = suggest(name, CONSTANTS.iter().map(|it| it.name));
            Problems::at(Origin::Option("--fit"), format!("`{name}` cannot be fitted; {fix}"))
        })
    };
    if names.is_empty() {
        Ok(CONSTANTS.iter().collect())
    } else {
        names.iter().unique().map(find).collect()
    }
}

fn read_rows(
    path: &Path,
    assignments: &[String],
) -> Result<IndexMap<Generation, Vec<Row>>, Problems> {
    let whole_file = |message: String| Problems::at(Origin::File(path.into()), message);
    let text = read_text(path)?;
    let (mut generations, mut problems) = (IndexMap::<_, Vec<Row>>::new(), Problems::default());
    let trials = rows::read(&text, path, assignments)?.trials;
    for (index, trial) in
        trials.filter(|it| !it.measured.is_empty() || it.settings.is_err()).enumerate()
    {
        if index == MAX_ROWS {
            return Err(whole_file(format!("has more than the limit of {MAX_ROWS} measured rows")));
        }
        let row = trial.settings.and_then(|settings| {
            if trial.measured.iter().any(|it| it.1 <= 0.0) {
                return Err(Problems::at(settings.origin, "a measurement must be above 0"));
            }
            Ok(Row {
                scenario: Scenario::read(&settings)?,
                measured: trial.measured,
                origin: settings.origin,
            })
        });
        match row {
            Ok(row) => generations.entry(row.scenario.hardware.generation()).or_default().push(row),
            Err(found) => problems.extend(found),
        }
    }
    problems.into_result()?;
    if generations.is_empty() {
        return Err(whole_file(
            "has no row with a `measured.METRIC` column, such as measured.step_seconds".into(),
        ));
    }
    Ok(generations)
}

/// The fold in which each row is left out.
fn folds(rows: &[Row]) -> Vec<usize> {
    let models = rows.iter().map(|row| row.scenario.model()).collect_vec();
    let firsts = models.iter().map(|model| models.iter().position(|it| it == model)).collect_vec();
    let distinct = firsts.iter().unique().collect_vec();
    let fold = |(index, first)| match distinct.len() {
        1 => index,
        _ => distinct.iter().position(|&known| known == first).unwrap_or_default(),
    };
    firsts.iter().enumerate().map(|row| fold(row) % MAX_FOLDS).collect()
}
