//! Gauss-Newton on the logarithms of the constants and of the predictions.
//!
//! Outliers count less (Huber's loss), and a prior holds each constant near its starting value, so
//! that a few rows cannot send constants which they hardly depend on far away.

use itertools::{Itertools, izip};
use ndarray::{Array1, Array2, Axis};
use tpusim_core::ChipSpec;

use crate::parallel::Workers;
use crate::{Origin, Problems, Scenario};

/// How far reruns of one measurement differ, and how far a constant is expected to be off.
const NOISE: f64 = 0.03;
const PRIOR: f64 = 0.4;
/// Of a constant's logarithm: the step that finds a slope, and the longest step taken.
const PROBE: f64 = 0.05;
const LONGEST_STEP: f64 = 0.5;
const ROUNDS: usize = 5;
/// A constant that moves no prediction by this share of its own change is left alone.
const LEAST_SLOPE: f64 = 0.003;

pub(super) struct Constant {
    pub name: &'static str,
    pub of: fn(&ChipSpec) -> f64,
    pub most: f64,
}

pub(super) struct Row {
    pub scenario: Scenario,
    pub measured: Vec<(String, f64)>,
    pub origin: Origin,
}

type Values = Vec<(&'static Constant, f64)>;

pub(super) struct Fitter(Workers);

impl Fitter {
    pub fn new() -> Self {
        Self(Workers::new())
    }

    /// The absolute relative error of each measurement.
    pub fn errors(
        &mut self,
        rows: &[&Row],
        values: &[(&Constant, f64)],
    ) -> Result<Vec<f64>, Problems> {
        Ok(self.residuals(rows, values)?.iter().map(|log| log.exp_m1().abs()).collect())
    }

    pub fn fit(
        &mut self,
        rows: &[&Row],
        constants: &[&'static Constant],
    ) -> Result<Values, Problems> {
        let chip = rows[0].scenario.hardware.chip();
        let start =
            constants.iter().map(|&it| (it, (it.of)(chip))).filter(|it| it.1 > 0.0).collect_vec();
        let slopes = self.slopes(rows, &start)?.1;
        let matters =
            slopes.columns().into_iter().map(|it| it.iter().any(|slope| slope.abs() > LEAST_SLOPE));
        let start = izip!(start, matters).filter(|it| it.1).map(|it| it.0).collect_vec();
        let mut values = start.clone();
        for _ in 0..ROUNDS {
            let (residuals, slopes) = self.slopes(rows, &values)?;
            let moved = izip!(&values, &start).map(|(now, first)| (now.1 / first.1).ln()).collect();
            let room =
                values.iter().map(|(constant, value)| (constant.most / value).ln()).collect();
            let step = solve(&residuals, &slopes, &moved, &room);
            izip!(&mut values, &step).for_each(|(value, step)| value.1 *= step.exp());
            if step.iter().all(|step| step.abs() < 0.005) {
                break;
            }
        }
        let rounded = |value: f64| format!("{value:.2e}").parse().unwrap_or(value);
        Ok(values.into_iter().map(|(constant, value)| (constant, rounded(value))).collect())
    }

    /// The residuals, and a column of their slopes for each constant.
    fn slopes(
        &mut self,
        rows: &[&Row],
        values: &Values,
    ) -> Result<(Array1<f64>, Array2<f64>), Problems> {
        let residuals = self.residuals(rows, values)?;
        let mut slopes = Array2::zeros((residuals.len(), values.len()));
        for (index, mut column) in slopes.axis_iter_mut(Axis(1)).enumerate() {
            let mut probe = values.clone();
            probe[index].1 *= (-PROBE).exp();
            column.assign(&((&residuals - &self.residuals(rows, &probe)?) / PROBE));
        }
        Ok((residuals, slopes))
    }

    /// The logarithm of each prediction over its measurement.
    fn residuals(
        &mut self,
        rows: &[&Row],
        values: &[(&Constant, f64)],
    ) -> Result<Array1<f64>, Problems> {
        let results = self.0.map(rows, |machines, row| {
            let hardware = &row.scenario.hardware;
            let mut chip = hardware.chip().clone();
            for (constant, value) in values {
                chip.set(constant.name, &value.min(constant.most).to_string())
                    .map_err(Problems::new)?;
            }
            let hardware = hardware.clone().with_chip(chip).map_err(Problems::new)?;
            let record = row.scenario.run_on(&hardware, machines)?;
            let residual = |(metric, measured): &(String, f64)| {
                let predicted = record.metric(metric).filter(|&predicted| predicted > 0.0);
                let missing =
                    || Problems::at(row.origin.clone(), format!("this row predicts no `{metric}`"));
                Ok((predicted.ok_or_else(missing)? / measured).ln())
            };
            row.measured.iter().map(residual).collect::<Result<Vec<_>, Problems>>()
        });
        results.into_iter().flatten_ok().collect()
    }
}

/// The step that minimises the linearised loss, by coordinate descent, which keeps to the bounds.
fn solve(
    residuals: &Array1<f64>,
    slopes: &Array2<f64>,
    moved: &Array1<f64>,
    room: &Array1<f64>,
) -> Array1<f64> {
    const SWEEPS: usize = 300;
    let (mut step, mut left) = (Array1::zeros(moved.len()), residuals.clone());
    let stiffness = (NOISE / PRIOR).powi(2);
    for _ in 0..SWEEPS {
        let weights = left.mapv(|residual| (NOISE / residual.abs()).min(1.0));
        for (index, column) in slopes.columns().into_iter().enumerate() {
            let weighted = &column * &weights;
            let pull = weighted.dot(&left) + stiffness * (moved[index] + step[index]);
            let best: f64 = step[index] - pull / (weighted.dot(&column) + stiffness);
            let next = best.clamp(-LONGEST_STEP, LONGEST_STEP).min(room[index]);
            left.scaled_add(next - step[index], &column);
            step[index] = next;
        }
    }
    step
}
