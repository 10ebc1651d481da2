//! How far a measurement may be from a right prediction.
//!
//! One source's runs of one model on one generation share their software, and so part of their
//! error. Many say little more about the level than one does, but their differences are free of it.

use itertools::Itertools;
use ndarray::Array1;
use tpusim_core::Generation;

/// How far reruns of one measurement differ.
const RERUN: f64 = 0.03;
/// How far all of a family's measurements are off together. The kernels for experts differ most
/// from one program to the next.
const SHARED: f64 = 0.04;
const SHARED_WITH_EXPERTS: f64 = 0.12;

/// One source's runs of one model on one generation.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Family {
    pub model: usize,
    pub has_experts: bool,
    pub generation: Generation,
    pub source: String,
}

pub(super) struct Noise {
    /// The indices of the measurements that have no family.
    alone: Vec<usize>,
    /// Those of each family and metric, and the noise that they share.
    families: Vec<(Vec<usize>, f64)>,
}

impl Noise {
    /// Of the measurements that count: each one's index, family and metric.
    pub fn new<'a>(
        measurements: impl Iterator<Item = (usize, Option<&'a Family>, &'a str)>,
    ) -> Self {
        let keyed = measurements.map(|(index, family, metric)| (family.zip(Some(metric)), index));
        let mut groups = keyed.into_group_map();
        let alone = groups.remove(&None).unwrap_or_default();
        let families = groups.into_iter().map(|(key, members)| {
            let has_experts = key.is_some_and(|(family, _)| family.has_experts);
            (members, if has_experts { SHARED_WITH_EXPERTS } else { SHARED })
        });
        Self { alone, families: families.sorted_by_key(|(members, _)| members[0]).collect() }
    }

    /// Errors as independent multiples of their noise: each family's mean, and what is left of each.
    pub fn deviations(&self, errors: &Array1<f64>) -> Array1<f64> {
        let mut deviations = self.alone.iter().map(|&index| errors[index] / RERUN).collect_vec();
        for (family, shared) in &self.families {
            let count = family.len() as f64;
            let mean = family.iter().map(|&index| errors[index]).sum::<f64>() / count;
            deviations.push(mean / shared.hypot(RERUN / count.sqrt()));
            deviations.extend(family.iter().map(|&index| (errors[index] - mean) / RERUN));
        }
        deviations.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_that_a_family_shares_counts_about_once() {
        let loss = |family: Option<&Family>, errors: Array1<f64>| {
            let deviations =
                Noise::new((0..100).map(|index| (index, family, ""))).deviations(&errors);
            deviations.dot(&deviations)
        };
        let (generation, source) = (Generation::V5e, String::new());
        let family = Some(&Family { model: 0, has_experts: false, generation, source });
        let shared = Array1::from_elem(100, SHARED);
        assert!((0.99..1.0).contains(&loss(family, shared.clone())));
        assert!(loss(None, shared) > 100.0);
        let scattered = Array1::from_shape_fn(100, |index| [RERUN, -RERUN][index % 2]);
        assert!((loss(family, scattered) - 100.0).abs() < 1e-9);
    }
}
