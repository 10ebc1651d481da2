//! `tpusim plan`: the cheapest or the fastest way to train or serve a model, within limits.
//!
//! Every candidate that is not ruled out goes through the whole pipeline. A candidate is ruled out
//! only by a bound that holds for certain, so the winner and the frontier are an exhaustive search's.

mod candidates;
mod report;
mod search;

use itertools::Itertools;
use tpusim_core::{Hardware, Placement};

use self::candidates::{Candidate, Family, Work};
pub use self::report::Planned;
use self::search::Goal;
pub(crate) use self::search::Search;
use crate::parallel::Workers;
use crate::price::dollars;
use crate::reliability::Reliability;
use crate::{Machines, Problems, Reader, Settings, read_hardware};

/// What a candidate was found to take. For training, the time and the price are those of the whole
/// run, or without `tokens`, of a billion tokens; for serving, of a request and of a million tokens.
#[derive(Clone, Copy, Default)]
struct Score {
    seconds: f64,
    dollars: f64,
    step_seconds: f64,
    peak_hbm_bytes: u64,
    fits: bool,
    /// The 99th percentiles of the time to the first token, and for each further one.
    latencies: [f64; 2],
}

struct Scored {
    candidate: Candidate,
    score: Score,
}

struct Planner {
    search: Search,
    reliability: Option<Reliability>,
    scored: Vec<Scored>,
    /// The indices of the candidates that pass, and that no other beats in both time and price.
    frontier: Vec<usize>,
    pruned: usize,
}

/// Searches what the `[search]` table leaves open.
pub fn plan(settings: &Settings) -> Result<Planned, Problems> {
    let mut reader = Reader::new(settings);
    if !reader.has("search") {
        reader.problem("search", "add this table; an empty one searches the mesh and remat");
    }
    let hardware = read_hardware(&mut reader);
    let work = Work::read(&mut reader, hardware.as_ref());
    let reliability = matches!(work, Some(Work::Training(_))) && reader.has("reliability");
    let reliability = reliability.then(|| Reliability::read(&mut reader));
    if work.is_none() {
        reader.rest_of("reliability");
    }
    let search = Search::read(&mut reader, settings, hardware.as_ref());
    if !reader.rest_of("faults").is_empty() {
        reader
            .problem("faults", "a search takes no faults, whose chips differ from slice to slice");
    }
    reader.finish()?;
    let (work, search) = work.zip(search).expect("what is missing is a problem");

    let mut planner =
        Planner { search, reliability, scored: Vec::new(), frontier: Vec::new(), pruned: 0 };
    let mut workers = Workers::new();
    for hardware in planner.search.hardware.clone() {
        let families = candidates::families(&work, &hardware, &planner.search)?;
        planner.consider(families, &mut workers)?;
    }
    planner.report(settings)
}

impl Planner {
    fn consider(
        &mut self,
        mut families: Vec<Family>,
        workers: &mut Workers,
    ) -> Result<(), Problems> {
        let count = |families: &[Family]| families.iter().map(Vec::len).sum::<usize>();
        let all = count(&families);
        if !self.search.is_exhaustive {
            families.iter_mut().for_each(|family| family.retain(|it| !self.is_hopeless(it)));
            families.retain(|family| !family.is_empty());
        }
        self.pruned += all - count(&families);
        let scores = workers.map(&families, |machines, family| {
            let placement = match &family[0].work {
                Work::Training(training) => {
                    Some(machines.shared(training.placement(&family[0].hardware)))
                }
                Work::Serving(_) => None,
            };
            family.iter().map(|it| self.score(it, placement.as_ref(), machines)).collect_vec()
        });
        for (candidate, score) in families.into_iter().flatten().zip(scores.into_iter().flatten()) {
            let score = score?;
            if self.search.objection(&score).is_none() && !self.is_beaten(&score) {
                let scored = &self.scored;
                self.frontier.retain(|&other| !beats(&score, &scored[other].score));
                self.frontier.push(scored.len());
            }
            self.scored.push(Scored { candidate, score });
        }
        Ok(())
    }

    fn score(
        &self,
        candidate: &Candidate,
        placement: Option<&Placement>,
        machines: &mut Machines,
    ) -> Result<Score, Problems> {
        let hardware = &*candidate.hardware;
        let (machine, steps) = machines.fresh_with_steps(hardware);
        match &candidate.work {
            Work::Training(training) => {
                let step = training.compile(hardware, steps);
                let step_seconds = step.seconds(machine, placement.expect("training is placed"))?;
                let goodput = self
                    .reliability
                    .as_ref()
                    .map_or(1.0, |it| it.expected_goodput(training, hardware));
                let run = priced(hardware, candidate.steps() * step_seconds / goodput);
                Ok(Score {
                    step_seconds,
                    peak_hbm_bytes: step.compiled.memory.peak.0,
                    fits: step.fits(hardware),
                    ..run
                })
            }
            Work::Serving(serving) => {
                let served = serving.simulate(machine)?;
                Ok(Score {
                    seconds: served.latency.mean(),
                    dollars: served.dollars_a_million(hardware),
                    step_seconds: served.tpot.percentile(50.0),
                    peak_hbm_bytes: (serving.model.weight_bytes(&serving.engine)
                        + served.peak_cache_bytes) as u64,
                    fits: serving.fits(hardware),
                    latencies: [served.ttft.percentile(99.0), served.tpot.percentile(99.0)],
                })
            }
        }
    }

    /// Whether it would lose even at the chips' peak speed, or cannot hold its weights.
    fn is_hopeless(&self, candidate: &Candidate) -> bool {
        let hardware = &*candidate.hardware;
        let Work::Training(training) = &candidate.work else {
            return matches!(&candidate.work, Work::Serving(serving) if !serving.fits(hardware));
        };
        let (step_seconds, may_fit) = training.at_best(hardware);
        let best = Score { fits: may_fit, ..priced(hardware, candidate.steps() * step_seconds) };
        self.search.objection(&best).is_some() || self.is_beaten(&best)
    }

    /// A tie goes to the earlier candidate.
    fn is_beaten(&self, score: &Score) -> bool {
        self.frontier.iter().any(|&other| beats(&self.scored[other].score, score))
    }

    /// What the goal minimises, and what settles a tie.
    fn rank(&self, score: &Score) -> (f64, f64) {
        match self.search.goal {
            Goal::Cheapest => (score.dollars, score.seconds),
            Goal::Fastest => (score.seconds, score.dollars),
        }
    }
}

fn beats(this: &Score, that: &Score) -> bool {
    this.seconds <= that.seconds && this.dollars <= that.dollars
}

fn priced(hardware: &Hardware, seconds: f64) -> Score {
    Score { seconds, dollars: dollars(hardware, seconds), ..Score::default() }
}
