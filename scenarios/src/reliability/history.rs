//! One run of a job from start to finish, a failure at a time.

use std::collections::VecDeque;

use crate::random::Draws;

/// Times are in seconds, and rates are for the whole job.
pub(super) struct Job {
    pub slices: usize,
    /// Of hosts and links, each of which takes its cube or its slice out until it is repaired.
    pub breakage_rate: f64,
    pub switch_rate: f64,
    pub preemption_rate: f64,
    pub repair: f64,
    /// How long a preempted slice is gone.
    pub preemption: f64,
    pub restart: f64,
    pub checkpoint: f64,
    /// The time of the steps between two checkpoints.
    pub interval: f64,
    pub spares: usize,
    /// It goes on with the slices that it has left.
    pub is_elastic: bool,
    /// Its speed while traffic is routed round a switch.
    pub detour_speed: f64,
}

#[derive(Default)]
pub(super) struct History {
    pub seconds: f64,
    pub failures: u64,
    /// The time spent on steps that were done again, and with nothing to run on.
    pub lost: f64,
    pub waiting: f64,
}

/// Where a run is. It does not run before `ready`.
#[derive(Default)]
struct Progress {
    saved: f64,
    unsaved: f64,
    /// How far it is from the last checkpoint's end to the next one's.
    phase: f64,
    ready: f64,
}

impl Job {
    pub fn failure_rate(&self) -> f64 {
        self.breakage_rate + self.switch_rate + self.preemption_rate
    }

    /// Daly's higher-order estimate (2006), which refines Young's square root.
    pub fn best_interval(&self) -> f64 {
        let mtbf = self.failure_rate().recip();
        let ratio = self.checkpoint / (2.0 * mtbf);
        if ratio >= 1.0 || mtbf.is_infinite() {
            return mtbf;
        }
        (2.0 * self.checkpoint * mtbf).sqrt() * (1.0 + ratio.sqrt() / 3.0 + ratio / 9.0)
            - self.checkpoint
    }

    /// Daly's expected time for an interval, where a replacement is always at hand.
    pub fn expected_goodput(&self, interval: f64) -> f64 {
        match self.failure_rate() {
            0.0 => 1.0 / (1.0 + self.checkpoint / interval),
            rate => {
                interval * rate
                    / ((rate * self.restart).exp() * (rate * (interval + self.checkpoint)).exp_m1())
            }
        }
    }

    /// Runs until the steps of `work` seconds are done. Nothing fails while the job
    /// waits, and no two failures are taken to hit the same slice.
    pub fn history(&self, work: f64, draws: &mut Draws) -> History {
        let (mut history, mut progress) = (History::default(), Progress::default());
        // When each broken unit, switch and preempted slice is back.
        let mut outages: [VecDeque<f64>; 3] = Default::default();
        let (mut now, mut failure) = (0.0, draws.gap(self.failure_rate()));
        loop {
            let working = self.working_slices(&outages);
            let detour = if outages[1].is_empty() { 1.0 } else { self.detour_speed };
            let speed = working as f64 / self.slices as f64 * detour;
            let back =
                outages.iter().filter_map(|it| it.front().copied()).fold(f64::INFINITY, f64::min);
            if working == 0 {
                failure = back + draws.gap(self.failure_rate());
            }
            let next = back.min(failure);
            if working == 0 {
                history.waiting += next - now;
            } else if let Some(end) = self.advance(&mut progress, work, speed, [now, next]) {
                return History { seconds: end, ..history };
            }
            now = next;
            if working == 0 || now < failure {
                outages.iter_mut().for_each(|it| _ = it.pop_front_if(|back| *back <= now));
                if self.working_slices(&outages) > working {
                    // A slice rejoins from the others' memory, so no step is lost.
                    progress.ready = now + self.restart;
                }
                continue;
            }
            let (kind, outage) = match draws.uniform() * self.failure_rate() {
                drawn if drawn <= self.breakage_rate => (0, self.repair),
                drawn if drawn <= self.breakage_rate + self.switch_rate => (1, self.repair),
                _ => (2, self.preemption),
            };
            failure = now + draws.gap(self.failure_rate());
            outages[kind].push_back(now + outage);
            history.failures += 1;
            history.lost += progress.phase.min(self.interval);
            progress = Progress {
                saved: progress.saved,
                ready: now + self.restart,
                ..Progress::default()
            };
        }
    }

    fn working_slices(&self, [broken, _, preempted]: &[VecDeque<f64>; 3]) -> usize {
        match broken.len().saturating_sub(self.spares) + preempted.len() {
            missing if missing == 0 || self.is_elastic => self.slices.saturating_sub(missing),
            _ => 0,
        }
    }

    /// Runs at `speed` between two times; gives the time at which the work is done, if it is.
    fn advance(
        &self,
        progress: &mut Progress,
        work: f64,
        speed: f64,
        [from, to]: [f64; 2],
    ) -> Option<f64> {
        let (start, cycle) = (from.max(progress.ready), self.interval + self.checkpoint);
        if to <= start {
            return None;
        }
        let stepped = progress.phase.min(self.interval);
        let needed = stepped + (work - progress.saved - progress.unsaved) / speed;
        let checkpoints = ((needed / self.interval).ceil() - 1.0).max(0.0);
        let end = start + needed + checkpoints * self.checkpoint - progress.phase;
        if end <= to {
            return Some(end);
        }
        let reached = progress.phase + (to - start);
        let cycles = (reached / cycle).floor();
        if cycles > 0.0 {
            progress.saved += progress.unsaved + speed * (cycles * self.interval - stepped);
            progress.phase = reached - cycles * cycle;
            progress.unsaved = speed * progress.phase.min(self.interval);
        } else {
            progress.unsaved += speed * (reached.min(self.interval) - stepped);
            progress.phase = reached;
        }
        None
    }
}
