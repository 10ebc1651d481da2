//! `tpusim calibrate`: fits each generation's constants to measurements, and says how well the fit
//! predicts rows that were left out of it.

mod fit;
mod noise;
mod row;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::json;
use tpusim_core::{ChipSpec, suggest};
use tpusim_reports::row;
use tpusim_reports::text::{percent, table};

use self::fit::{Constant, Fit};
use self::noise::Family;
use self::row::Row;
use crate::problem::read_text;
use crate::sweep::{error_quantiles, rows};
use crate::{Description, Origin, Problems, Scenario};

/// Each fit takes dozens of runs of every row.
const MAX_ROWS: usize = 10_000;
/// The parts in which models, or else rows, are left out.
const MODEL_FOLDS: usize = 32;
const ROW_FOLDS: usize = 10;

macro_rules! constants {
    ($($name:ident $(.$unit:ident())? <= $most:literal within $doubt:literal),+ $(,)?) => {
        &[$(Constant {
            name: stringify!($name),
            of: |chip: &ChipSpec| chip.$name$(.$unit())?,
            most: $most,
            doubt: $doubt,
        }),+]
    };
}

/// What can be fitted. Peaks, sizes and link rates are facts, and are not.
const CONSTANTS: &[Constant] = constants![
    mxu_efficiency <= 1.0 within 0.4,
    narrow_mxu_efficiency <= 1.0 within 0.4,
    hbm_read_efficiency <= 1.0 within 0.4,
    hbm_write_efficiency <= 1.0 within 0.4,
    kernel_overhead.seconds() <= 1.0 within 0.4,
    hop_latency.seconds() <= 1.0 within 0.4,
    collective_overhead.seconds() <= 1.0 within 0.4,
    all_to_all_efficiency <= 1.0 within 0.4,
    pallas_vector_efficiency <= 1.0 within 0.4,
    row_kernel_efficiency <= 1.0 within 0.5,
    routing_efficiency <= 1.0 within 0.5,
    grouped_matmul_efficiency <= 1.0 within 0.5,
    attention_efficiency <= 1.0 within 1.2,
    training_matmul_efficiency <= 1.0 within 0.1,
    collective_interference <= 1e3 within 1.0,
    offload_interference <= 1.0 within 0.6,
    slice_jitter <= 1.0 within 0.6,
    paged_prefill_efficiency <= 1.0 within 0.5,
    paged_decode_efficiency <= 1.0 within 0.5,
    paged_sequence_overhead.seconds() <= 1.0 within 0.6,
    serving_matmul_efficiency <= 1.0 within 0.1,
    iteration_overhead.seconds() <= 1.0 within 4.0,
];

/// A calibration, and the report on it.
pub struct Calibration {
    /// The file that `--calibration` reads.
    pub toml: String,
    pub report: Description,
}

/// Fits the constants called `names`, or else all that the rows depend on.
pub fn calibrate(
    paths: &[PathBuf],
    assignments: &[String],
    names: &[String],
) -> Result<Calibration, Problems> {
    let constants = chosen(names)?;
    let tables: Vec<_> = paths.iter().map(|path| read_rows(path, assignments)).try_collect()?;
    let table_of = tables.iter().enumerate().flat_map(|(index, rows)| vec![index; rows.len()]);
    let (table_of, mut rows) = (table_of.collect_vec(), tables.into_iter().flatten().collect_vec());
    let folds = group_and_fold(&mut rows);

    let mut fit = Fit::new(&rows, &constants)?;
    let (before, left_out) = (fit.errors(), fit.errors_left_out(&folds)?);
    fit.settle()?;
    let stages = [before, fit.errors(), left_out];
    let (toml, mut text, constants) = describe_constants(&fit);
    let measurements = rows.iter().flat_map(|row| {
        row.measured.iter().map(|it| json!({ "row": row.origin.to_string(), "metric": it.0 }))
    });
    let mut json = json!({ "constants": constants, "errors": measurements.collect_vec() });
    let mut lines = vec![row!["error", "measurements", "median", "90th percentile"]];
    let labels =
        [("before", "before"), ("fitted", "on the fitted rows"), ("left_out", "on rows left out")];
    for ((key, label), errors) in labels.into_iter().zip(stages) {
        for (index, &(_, error)) in errors.iter().enumerate() {
            json["errors"][index][key] = error.into();
        }
        let mut add = |label: String, table: Option<usize>| {
            let own = errors.iter().filter(|it| table.is_none_or(|table| table == table_of[it.0]));
            let mut errors = own.map(|it| it.1.abs()).collect_vec();
            let (median, p90) = error_quantiles(&mut errors)?;
            lines.push(row![label, errors.len(), percent(median), percent(p90)]);
            Some(json!({ "measurements": errors.len(), "median": median, "p90": p90 }))
        };
        let Some(all) = add(label.into(), None) else { continue };
        json[key] = all;
        for (table, path) in paths.iter().enumerate().filter(|_| paths.len() > 1) {
            let own = add(format!("  {}", path.display()), Some(table));
            json[key]["files"][path.display().to_string()] = own.into();
        }
    }
    text += &table("<>>>", &lines);
    text += "\nRows are left out a model at a time or, where there is one model or none, a tenth at a time.\n";
    Ok(Calibration { toml, report: Description { text, json } })
}

/// As a calibration file, as tables and as JSON.
fn describe_constants(fit: &Fit) -> (String, String, serde_json::Value) {
    let mut toml = "# Fitted by `tpusim calibrate`. Use it with --calibration.\n".to_owned();
    let (mut text, mut json) = (String::new(), json!({}));
    let values = fit.fitted.iter().zip(fit.values()).collect_vec();
    for generation in fit.generations() {
        let name = generation.name();
        _ = write!(toml, "\n[{name}]\n");
        json[name] = json!({});
        let mut lines = vec![row![name, "before", "fitted"]];
        for (it, value) in values.iter().filter(|it| it.0.generation == generation) {
            _ = writeln!(toml, "{} = {value:e}", it.constant.name);
            lines.push(row![it.constant.name, it.start, value]);
            json[name][it.constant.name] = json!(value);
        }
        text += &(table("<>>", &lines) + "\n");
    }
    (toml, text, json)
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

fn read_rows(path: &Path, assignments: &[String]) -> Result<Vec<Row>, Problems> {
    let whole_file = |message: String| Problems::at(Origin::File(path.into()), message);
    let text = read_text(path)?;
    let (mut rows, mut problems) = (Vec::new(), Problems::default());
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
            let source = trial.labels.into_iter().find(|it| it.0.eq_ignore_ascii_case("source"));
            Ok(Row {
                source: source.map(|it| it.1.to_lowercase()).unwrap_or_default(),
                scenario: Scenario::read(&settings)?,
                measured: trial.measured,
                origin: settings.origin,
                family: None,
            })
        });
        match row {
            Ok(row) => rows.push(row),
            Err(found) => problems.extend(found),
        }
    }
    problems.into_result()?;
    if rows.is_empty() {
        return Err(whole_file(
            "has no row with a `measured.METRIC` column, such as measured.step_seconds".into(),
        ));
    }
    Ok(rows)
}

/// Sets each row's family, and returns the fold in which it is left out. A table of one model is
/// wanted for that model, so its own error is to be fitted too.
fn group_and_fold(rows: &mut [Row]) -> Vec<usize> {
    let mut models = Vec::new();
    let mut family = |Row { scenario, source, .. }: &Row| {
        let model = scenario.model()?;
        let number = models.iter().position(|known| known == model).unwrap_or_else(|| {
            models.push(model.clone());
            models.len() - 1
        });
        let generation = scenario.hardware.generation();
        Some(Family {
            model: number,
            has_experts: model.has_experts(),
            generation,
            source: source.clone(),
        })
    };
    rows.iter_mut().for_each(|row| row.family = family(row));
    if models.len() == 1 {
        rows.iter_mut().for_each(|row| row.family = None);
    }
    let fold = |(index, row): (usize, &Row)| {
        row.family.as_ref().map_or(index % ROW_FOLDS, |it| it.model % MODEL_FOLDS)
    };
    rows.iter().enumerate().map(fold).collect()
}
