//! Seeded draws.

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
