//! A measured scenario, and how far it is from its prediction under some constants.

use itertools::{Itertools, izip};

use super::noise::Family;
use crate::{Machines, Origin, Problems, Scenario};

pub(super) struct Row {
    pub scenario: Scenario,
    pub measured: Vec<(String, f64)>,
    pub origin: Origin,
    /// Its `source` column, if it has one.
    pub source: String,
    pub family: Option<Family>,
}

impl Row {
    /// The logarithm of each prediction over its measurement.
    pub fn residuals<'a>(
        &self,
        constants: impl Iterator<Item = (&'a str, f64)>,
        machines: &mut Machines,
    ) -> Result<Vec<f64>, Problems> {
        let mut chip = self.scenario.hardware.chip().clone();
        for (name, value) in constants {
            chip.set(name, &value.to_string()).map_err(Problems::new)?;
        }
        let hardware = self.scenario.hardware.clone().with_chip(chip).map_err(Problems::new)?;
        let metrics = self.measured.iter().map(|(metric, _)| metric.as_str()).collect_vec();
        let predicted = self.scenario.measure_on(&hardware, machines, &metrics)?;
        let residual = |((metric, measured), predicted): (&(String, f64), Option<f64>)| {
            let missing =
                || Problems::at(self.origin.clone(), format!("this row predicts no `{metric}`"));
            Ok((predicted.filter(|&it| it > 0.0).ok_or_else(missing)? / measured).ln())
        };
        izip!(&self.measured, predicted).map(residual).collect()
    }
}
