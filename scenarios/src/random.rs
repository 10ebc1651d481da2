//! Seeded draws, and distributions of times.

use hdrhistogram::Histogram;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub(crate) struct Draws(Xoshiro256PlusPlus);

impl Draws {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Above 0 and up to 1.
    pub fn uniform(&mut self) -> f64 {
        1.0 - self.0.random::<f64>()
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.random_range(0..count as u64) as usize
    }

    /// The time to the next of some events that come at `rate`; infinite at a rate of 0.
    pub fn gap(&mut self, rate: f64) -> f64 {
        let scaled = -self.uniform().ln();
        if rate > 0.0 { scaled / rate } else { f64::INFINITY }
    }

    /// Log-normal, with a standard deviation of `spread` times its mean.
    pub fn around(&mut self, mean: f64, spread: f64) -> f64 {
        if spread == 0.0 {
            return mean;
        }
        let variance = (spread * spread).ln_1p();
        let normal = (2.0 * self.gap(1.0)).sqrt() * (std::f64::consts::TAU * self.uniform()).cos();
        mean * (normal * variance.sqrt() - variance / 2.0).exp()
    }
}

/// Durations, kept to three digits from a nanosecond up.
pub(crate) struct Durations {
    nanoseconds: Histogram<u64>,
    sum: f64,
}

impl Default for Durations {
    fn default() -> Self {
        Self { nanoseconds: Histogram::new(3).expect("three digits are allowed"), sum: 0.0 }
    }
}

impl Durations {
    pub fn add(&mut self, seconds: f64) {
        let nanoseconds = ((seconds * 1e9) as u64).min(1 << 62);
        self.nanoseconds.record(nanoseconds).expect("the histogram grows");
        self.sum += seconds;
    }

    pub fn count(&self) -> u64 {
        self.nanoseconds.len()
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count().max(1) as f64
    }

    pub fn percentile(&self, percent: f64) -> f64 {
        self.nanoseconds.value_at_percentile(percent) as f64 / 1e9
    }

    /// For a chart: the duration at each of some percentiles.
    pub fn curve(&self, name: &str) -> tpusim_reports::Series {
        let percents = [1.0, 5.0, 10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9];
        let points = percents.map(|percent| [percent, self.percentile(percent)]).into();
        tpusim_reports::Series { name: name.into(), is_joined: true, points, labels: Vec::new() }
    }
}
