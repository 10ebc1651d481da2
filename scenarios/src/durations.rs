//! Distributions of times.

use hdrhistogram::Histogram;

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
