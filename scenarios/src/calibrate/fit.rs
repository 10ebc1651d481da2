//! Gauss-Newton on the logarithms of the constants and of the predictions.
//!
//! Each constant moves by a factor that all generations share, and by a smaller one of each
//! generation's own. So a generation with few rows learns from the others. Outliers count less
//! (Huber's loss), and a prior keeps constants that the rows hardly depend on near their start.

use std::collections::HashMap;

use itertools::{Itertools, izip};
use ndarray::{Array1, Array2, Axis};
use tpusim_core::{ChipSpec, Generation};

use super::noise::Noise;
use super::row::Row;
use crate::Problems;
use crate::parallel::Workers;

/// How far a generation's own factor is expected to be from 1, as a share of the constant's doubt.
const OWN_DOUBT: f64 = 0.5;
/// Of a constant's logarithm: the steps that find a slope, and the longest step taken. The second
/// probe is for a cap, which has no slope until it binds.
const PROBES: [f64; 2] = [0.05, 0.7];
/// A row that does not change when a logarithm falls this far never depends on it.
const PLUNGE: f64 = 3.0;
const LONGEST_STEP: f64 = 0.5;
/// The least share of the loss that is worth a step.
const SETTLED: f64 = 0.001;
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
    /// For each constant's name, whether each row depends on it.
    dependents: HashMap<&'static str, Vec<bool>>,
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
        let row_of = row_of.collect_vec();
        let mut fit = Self {
            workers: Workers::new(),
            rows,
            fitted: fitted.filter(|it| it.start > 0.0).collect(),
            factors: Vec::new(),
            residuals: Array1::zeros(row_of.len()),
            row_of,
            slopes: Array2::zeros((0, 0)),
            dependents: HashMap::new(),
        };
        fit.residuals = fit.predict(&fit.values(), &|_| true)?;
        fit.find_dependents();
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
        self.settle_on(&|_| true)
    }

    /// Steps until the loss would hardly fall. Times bend where a cap binds, so a
    /// step that does not pay is taken back, and later ones are shorter.
    fn settle_on(&mut self, is_used: &dyn Fn(usize) -> bool) -> Result<(), Problems> {
        let measurements = self.rows.iter().enumerate().flat_map(|(index, row)| {
            row.measured.iter().map(move |(metric, _)| (index, metric.as_str()))
        });
        let used = measurements.enumerate().filter(|(_, (row, _))| is_used(*row));
        let noise = Noise::new(
            used.map(|(at, (row, metric))| (at, self.rows[row].family.as_ref(), metric)),
        );
        let mut reach = LONGEST_STEP;
        for _ in 0..ROUNDS {
            let now = loss(&self.factors, &noise.deviations(&self.residuals));
            let (next, forecast) = self.step(&noise, reach);
            if loss(&next, &forecast) > now * (1.0 - SETTLED) {
                break;
            }
            let moves = izip!(&next, &self.factors).map(|(a, b)| (a.log - b.log).abs());
            let longest = moves.fold(0.0, f64::max);
            let before = std::mem::replace(&mut self.factors, next);
            let residuals = self.predict(&self.values(), &|_| true)?;
            if loss(&self.factors, &noise.deviations(&residuals)) < now {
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

    /// Each measurement's row, and its relative error.
    pub fn errors(&self) -> Vec<(usize, f64)> {
        self.row_of.iter().copied().zip(self.residuals.mapv(f64::exp_m1)).collect()
    }

    /// The same, each after a fit without the rows of its fold. Those fits start from here, so this
    /// comes before any fit that has seen the rows.
    pub fn errors_left_out(&mut self, folds: &[usize]) -> Result<Vec<(usize, f64)>, Problems> {
        if folds.len() < 2 {
            return Ok(Vec::new());
        }
        let mut errors = self.errors();
        let start = (self.factors.clone(), self.residuals.clone(), self.slopes.clone());
        for &fold in folds.iter().unique() {
            self.settle_on(&|row| folds[row] != fold)?;
            let own = izip!(&mut errors, self.errors()).filter(|(_, it)| folds[it.0] == fold);
            own.for_each(|(error, left_out)| *error = left_out);
            (self.factors, self.residuals, self.slopes) = start.clone();
        }
        Ok(errors)
    }

    /// The doubt of each constant, and its indices for all generations.
    fn groups(&self) -> Vec<(f64, Vec<usize>)> {
        let groups = (0..self.fitted.len()).chunk_by(|&it| self.fitted[it].constant.name);
        let groups = groups.into_iter().map(|(_, members)| members.collect_vec());
        groups.map(|members| (self.fitted[members[0]].constant.doubt, members)).collect()
    }

    /// How the residuals of some rows change for each unit that some constants' logarithms fall.
    fn probe(
        &mut self,
        members: &[usize],
        step: f64,
        is_run: &dyn Fn(usize) -> bool,
    ) -> Result<Array1<f64>, Problems> {
        let mut values = self.values();
        members.iter().for_each(|&member| values[member] *= (-step).exp());
        Ok((self.predict(&values, is_run)? - &self.residuals) / -step)
    }

    fn find_dependents(&mut self) {
        for (_, members) in self.groups() {
            // So slow a machine may never finish a run, and then any row may depend on it.
            let slopes = self.probe(&members, PLUNGE, &|_| true);
            let mut depends = vec![slopes.is_err(); self.rows.len()];
            for (slope, &row) in izip!(slopes.unwrap_or_default(), &self.row_of) {
                depends[row] |= slope != 0.0;
            }
            self.dependents.insert(self.fitted[members[0]].constant.name, depends);
        }
    }

    /// A row depends on one generation's constants, so one run finds a constant's slopes for all.
    fn find_slopes(&mut self) -> Result<(), Problems> {
        let rows = self.rows;
        self.slopes = Array2::zeros((self.residuals.len(), self.fitted.len()));
        for (_, members) in self.groups() {
            let depends = self.dependents[self.fitted[members[0]].constant.name].clone();
            let mut slopes = Array1::zeros(0);
            for step in PROBES {
                slopes = self.probe(&members, step, &|row| depends[row])?;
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

    /// The logarithm of each prediction over its measurement. Rows that are not run keep theirs.
    fn predict(
        &mut self,
        values: &[f64],
        is_run: &dyn Fn(usize) -> bool,
    ) -> Result<Array1<f64>, Problems> {
        let run = (0..self.rows.len()).filter(|&row| is_run(row)).collect_vec();
        let results = self.workers.map(&run, |machines, &row| {
            let generation = self.rows[row].scenario.hardware.generation();
            let own = izip!(&self.fitted, values).filter(|it| it.0.generation == generation);
            self.rows[row].residuals(own.map(|(it, &value)| (it.constant.name, value)), machines)
        });
        let mut residuals = self.residuals.clone();
        let places = self.row_of.iter().positions(|&row| is_run(row));
        for (at, residual) in izip!(places, results.into_iter().flatten_ok()) {
            residuals[at] = residual?;
        }
        Ok(residuals)
    }

    /// The factors that minimise the linearised loss of some rows, and the deviations that they
    /// should leave. Coordinate descent keeps each constant within its bound.
    fn step(&self, noise: &Noise, reach: f64) -> (Vec<Factor>, Array1<f64>) {
        let column = |it: &Factor| self.slopes.select(Axis(1), &it.members).sum_axis(Axis(1));
        let columns = self.factors.iter().map(|it| noise.deviations(&column(it))).collect_vec();
        let room =
            izip!(&self.fitted, self.values()).map(|(it, now)| (it.constant.most / now).ln());
        let mut room = room.collect_vec();
        let (mut factors, mut left) = (self.factors.clone(), noise.deviations(&self.residuals));
        for _ in 0..SWEEPS {
            for (factor, before, column) in izip!(&mut factors, &self.factors, &columns) {
                let most = factor.members.iter().map(|&it| room[it]).fold(f64::MAX, f64::min);
                let next = (factor.log + best_change(factor, column, &left).min(most))
                    .clamp(before.log - reach, before.log + reach);
                left.scaled_add(next - factor.log, column);
                factor.members.iter().for_each(|&member| room[member] -= next - factor.log);
                factor.log = next;
            }
        }
        (factors, left)
    }
}

fn loss(factors: &[Factor], deviations: &Array1<f64>) -> f64 {
    let huber = |deviation: f64| {
        let near = deviation.abs().min(1.0);
        near * (2.0 * deviation.abs() - near)
    };
    let prior = factors.iter().map(|it| (it.log / it.doubt).powi(2));
    deviations.mapv(huber).sum() + prior.sum::<f64>()
}

fn best_change(factor: &Factor, slopes: &Array1<f64>, deviations: &Array1<f64>) -> f64 {
    let stiffness = factor.doubt.powi(-2);
    let (mut pull, mut curvature) = (stiffness * factor.log, stiffness);
    for (slope, deviation) in izip!(slopes, deviations) {
        let weighted = slope / deviation.abs().max(1.0);
        pull += weighted * deviation;
        curvature += weighted * slope;
    }
    -pull / curvature
}
