//! Gauss-Newton on the logarithms of the constants and of the predictions.
//!
//! Each constant moves by a factor that all generations share, and by a smaller one of each
//! generation's own. So a generation with few rows learns from the others. Outliers count less
//! (Huber's loss), and a prior keeps constants that the rows hardly depend on near their start.

use itertools::{Itertools, izip};
use ndarray::{Array1, Array2, Axis, Zip};
use tpusim_core::{ChipSpec, Generation};

use crate::parallel::Workers;
use crate::{Origin, Problems, Scenario};

/// How far reruns of one measurement differ.
const NOISE: f64 = 0.03;
/// How far a generation's own factor is expected to be from 1, as a share of the constant's doubt.
const OWN_DOUBT: f64 = 0.25;
/// Of a constant's logarithm: the steps that find a slope, and the longest step taken. The second
/// probe is for a cap, which has no slope until it binds.
const PROBES: [f64; 2] = [0.05, 0.7];
const LONGEST_STEP: f64 = 0.5;
/// The least share of the loss that is worth a step: in the fit, and in each fit without some rows.
const SETTLED: f64 = 0.001;
const NEARLY_SETTLED: f64 = 0.01;
const ROUNDS: usize = 16;
const SWEEPS: usize = 200;
/// A constant that moves no prediction by this share of its own change is left alone.
const LEAST_SLOPE: f64 = 0.003;

pub(super) struct Constant {
    pub name: &'static str,
    pub of: fn(&ChipSpec) -> f64,
    pub most: f64,
    /// How far its logarithm is expected to be off.
    pub doubt: f64,
}

pub(super) struct Row {
    pub scenario: Scenario,
    pub measured: Vec<(String, f64)>,
    pub origin: Origin,
    pub weight: f64,
}

/// A constant that one generation's rows depend on.
#[derive(Clone, Copy)]
pub(super) struct Fitted {
    pub constant: &'static Constant,
    pub generation: Generation,
    pub start: f64,
}

/// A factor's logarithm, and the indices of the constants that it multiplies.
#[derive(Clone)]
struct Factor {
    log: f64,
    doubt: f64,
    members: Vec<usize>,
}

pub(super) struct Fit<'a> {
    workers: Workers,
    rows: &'a [Row],
    pub fitted: Vec<Fitted>,
    factors: Vec<Factor>,
    /// For each measurement: its row, the logarithm of its prediction over it, and its slopes.
    row_of: Vec<usize>,
    residuals: Array1<f64>,
    slopes: Array2<f64>,
}

impl<'a> Fit<'a> {
    /// At the constants that each generation's first row has.
    pub fn new(rows: &'a [Row], constants: &[&'static Constant]) -> Result<Self, Problems> {
        let firsts = rows.iter().map(|row| &row.scenario.hardware).unique_by(|it| it.generation());
        let pairs = constants.iter().cartesian_product(firsts.collect_vec());
        let fitted = pairs.map(|(&constant, hardware)| Fitted {
            constant,
            generation: hardware.generation(),
            start: (constant.of)(hardware.chip()),
        });
        let row_of =
            rows.iter().enumerate().flat_map(|(index, row)| vec![index; row.measured.len()]);
        let mut fit = Self {
            workers: Workers::new(),
            rows,
            fitted: fitted.filter(|it| it.start > 0.0).collect(),
            factors: Vec::new(),
            row_of: row_of.collect(),
            residuals: Array1::zeros(0),
            slopes: Array2::zeros((0, 0)),
        };
        fit.residuals = fit.predict(&fit.values())?;
        fit.find_slopes()?;
        let matters =
            |column: &usize| fit.slopes.column(*column).iter().any(|it| it.abs() > LEAST_SLOPE);
        let kept = (0..fit.fitted.len()).filter(matters).collect_vec();
        fit.slopes = fit.slopes.select(Axis(1), &kept);
        fit.fitted = kept.into_iter().map(|index| fit.fitted[index]).collect();
        for (doubt, members) in fit.groups() {
            let own = members.iter().map(|&it| (doubt * OWN_DOUBT, vec![it])).collect_vec();
            let all = own.into_iter().chain([(doubt, members)]);
            fit.factors.extend(all.map(|(doubt, members)| Factor { log: 0.0, doubt, members }));
        }
        Ok(fit)
    }

    pub fn settle(&mut self) -> Result<(), Problems> {
        self.settle_on(&|_| true, SETTLED)
    }

    /// Steps until the loss would fall by less than this share. Times bend where a cap binds, so a
    /// step that does not pay is taken back, and later ones are shorter.
    fn settle_on(
        &mut self,
        is_used: &dyn Fn(usize) -> bool,
        tolerance: f64,
    ) -> Result<(), Problems> {
        let weight = |&row: &usize| if is_used(row) { self.rows[row].weight } else { 0.0 };
        let weights: Array1<f64> = self.row_of.iter().map(weight).collect();
        let mut reach = LONGEST_STEP;
        for _ in 0..ROUNDS {
            let now = loss(&self.factors, &self.residuals, &weights);
            let (next, forecast) = self.step(&weights, reach);
            if loss(&next, &forecast, &weights) > now * (1.0 - tolerance) {
                break;
            }
            let moves = izip!(&next, &self.factors).map(|(a, b)| (a.log - b.log).abs());
            let longest = moves.fold(0.0, f64::max);
            let before = std::mem::replace(&mut self.factors, next);
            let residuals = self.predict(&self.values())?;
            if loss(&self.factors, &residuals, &weights) < now {
                self.residuals = residuals;
                self.find_slopes()?;
            } else {
                (self.factors, reach) = (before, longest / 3.0);
            }
        }
        Ok(())
    }

    /// Of each fitted constant, to three figures.
    pub fn values(&self) -> Vec<f64> {
        let mut values = self.fitted.iter().map(|it| it.start).collect_vec();
        for factor in &self.factors {
            factor.members.iter().for_each(|&member| values[member] *= factor.log.exp());
        }
        let rounded = |value: f64| format!("{value:.2e}").parse().unwrap_or(value);
        izip!(values, &self.fitted)
            .map(|(value, it)| rounded(value).min(it.constant.most))
            .collect()
    }

    pub fn generations(&self) -> impl Iterator<Item = Generation> {
        self.rows.iter().map(|row| row.scenario.hardware.generation()).unique()
    }

    /// Each measurement's row, and its absolute relative error.
    pub fn errors(&self) -> Vec<(usize, f64)> {
        self.row_of.iter().copied().zip(self.residuals.iter().map(error)).collect()
    }

    /// The same, each after a fit without the rows of its fold.
    pub fn errors_left_out(&mut self, folds: &[usize]) -> Result<Vec<(usize, f64)>, Problems> {
        let mut errors = Vec::new();
        let whole = (self.factors.clone(), self.residuals.clone(), self.slopes.clone());
        for &fold in folds.iter().unique().filter(|_| folds.len() > 1) {
            self.settle_on(&|row| folds[row] != fold, NEARLY_SETTLED)?;
            errors.extend(self.errors().into_iter().filter(|&(row, _)| folds[row] == fold));
            (self.factors, self.residuals, self.slopes) = whole.clone();
        }
        Ok(errors)
    }

    /// The doubt of each constant, and its indices for all generations.
    fn groups(&self) -> Vec<(f64, Vec<usize>)> {
        let groups = (0..self.fitted.len()).chunk_by(|&it| self.fitted[it].constant.name);
        let groups = groups.into_iter().map(|(_, members)| members.collect_vec());
        groups.map(|members| (self.fitted[members[0]].constant.doubt, members)).collect()
    }

    /// A row depends on one generation's constants, so one run finds a constant's slopes for all.
    fn find_slopes(&mut self) -> Result<(), Problems> {
        let (rows, values) = (self.rows, self.values());
        self.slopes = Array2::zeros((self.residuals.len(), values.len()));
        for (_, members) in self.groups() {
            let mut slopes = Array1::zeros(0);
            for step in PROBES {
                let mut probe = values.clone();
                members.iter().for_each(|&member| probe[member] *= (-step).exp());
                slopes = (self.predict(&probe)? - &self.residuals) / -step;
                if slopes.iter().any(|slope| slope.abs() > LEAST_SLOPE) {
                    break;
                }
            }
            for (&member, (at, &row)) in
                members.iter().cartesian_product(self.row_of.iter().enumerate())
            {
                if rows[row].scenario.hardware.generation() == self.fitted[member].generation {
                    self.slopes[[at, member]] = slopes[at];
                }
            }
        }
        Ok(())
    }

    /// The logarithm of each prediction over its measurement.
    fn predict(&mut self, values: &[f64]) -> Result<Array1<f64>, Problems> {
        let results = self.workers.map(self.rows, |machines, row| {
            let hardware = &row.scenario.hardware;
            let mut chip = hardware.chip().clone();
            let own =
                izip!(&self.fitted, values).filter(|it| it.0.generation == hardware.generation());
            for (Fitted { constant, .. }, value) in own {
                chip.set(constant.name, &value.to_string()).map_err(Problems::new)?;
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

    /// The factors that minimise the linearised loss of some rows, and the residuals that they
    /// should leave. Coordinate descent keeps each constant within its bound.
    fn step(&self, weights: &Array1<f64>, reach: f64) -> (Vec<Factor>, Array1<f64>) {
        let column = |it: &Factor| self.slopes.select(Axis(1), &it.members).sum_axis(Axis(1));
        let columns = self.factors.iter().map(column).collect_vec();
        let room =
            izip!(&self.fitted, self.values()).map(|(it, now)| (it.constant.most / now).ln());
        let mut room = room.collect_vec();
        let (mut factors, mut left) = (self.factors.clone(), self.residuals.clone());
        for _ in 0..SWEEPS {
            for (factor, before, column) in izip!(&mut factors, &self.factors, &columns) {
                let most = factor.members.iter().map(|&it| room[it]).fold(f64::MAX, f64::min);
                let next = (factor.log + best_change(factor, column, weights, &left).min(most))
                    .clamp(before.log - reach, before.log + reach);
                left.scaled_add(next - factor.log, column);
                factor.members.iter().for_each(|&member| room[member] -= next - factor.log);
                factor.log = next;
            }
        }
        (factors, left)
    }
}

fn loss(factors: &[Factor], residuals: &Array1<f64>, weights: &Array1<f64>) -> f64 {
    let huber = |residual: f64| {
        let near = residual.abs().min(NOISE);
        near * (2.0 * residual.abs() - near)
    };
    let prior = factors.iter().map(|it| (NOISE * it.log / it.doubt).powi(2));
    residuals.mapv(huber).dot(weights) + prior.sum::<f64>()
}

fn best_change(
    factor: &Factor,
    slopes: &Array1<f64>,
    weights: &Array1<f64>,
    residuals: &Array1<f64>,
) -> f64 {
    let stiffness = (NOISE / factor.doubt).powi(2);
    let (mut pull, mut curvature) = (stiffness * factor.log, stiffness);
    Zip::from(slopes).and(weights).and(residuals).for_each(|slope, weight, residual| {
        let weighted = slope * weight * (NOISE / residual.abs()).min(1.0);
        pull += weighted * residual;
        curvature += weighted * slope;
    });
    -pull / curvature
}

fn error(residual: &f64) -> f64 {
    residual.exp_m1().abs()
}
