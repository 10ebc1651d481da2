//! Many scenarios at once, on every core, with their results in input order.
//!
//! A row that is bad, or whose run fails, gives an error in its place and the others go on.

mod journal;
mod output;
mod ray;
pub(crate) mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use crossbeam::channel::{Receiver, Sender, bounded};
use indicatif::{ProgressBar, ProgressFinish};
use tpusim_reports::Record;

use self::journal::Journal;
pub(crate) use self::output::error_quantiles;
pub use self::output::{SweepCsv, SweepTable};
pub use self::ray::run_batch;
use self::rows::{Trial, Trials};
use crate::problem::read_text;
use crate::{Machines, Problems, Scenario, Settings};

/// The most scenarios in a sweep.
pub const MAX_ROWS: usize = 10_000_000;
/// The batches that a Ray cluster is given at a time, over four.
const RAY_TASKS: usize = 256;

/// The result of one row.
pub struct Outcome {
    /// The row's label columns, or the keys that a `[sweep]` grid varies.
    pub labels: Vec<(String, String)>,
    /// The row's `measured.METRIC` columns, by metric.
    pub measured: Vec<(String, f64)>,
    pub result: Result<Record, Problems>,
    /// False for a row that was resumed, whose record has only its metrics.
    pub was_run: bool,
}

/// How a sweep runs.
#[derive(Default)]
pub struct SweepOptions<'a> {
    /// Applied to each row as `--set` does.
    pub assignments: &'a [String],
    /// A journal of finished rows, which are not run again.
    pub resume: Option<&'a Path>,
    /// The address of a Ray cluster to run on.
    pub ray: Option<&'a str>,
    /// Draws a bar on stderr, if that is a terminal.
    pub shows_progress: bool,
}

type Answer = Result<Record, Problems>;
/// Rows to run, and where their answers go.
type Batch = (Vec<Settings>, Sender<Vec<Answer>>);

/// A row on its way. It has no answer yet if it is being run.
struct Pending {
    labels: Vec<(String, String)>,
    measured: Vec<(String, f64)>,
    key: u64,
    answer: Option<Answer>,
}

/// Runs the scenarios of a CSV file, or of a TOML file with a `[sweep]` grid. Stops early if
/// `report` fails.
pub fn sweep(
    path: &Path,
    options: &SweepOptions,
    mut report: impl FnMut(Outcome) -> Result<(), Problems>,
) -> Result<(), Problems> {
    let text = read_text(path)?;
    let Trials { mut trials, count } = rows::read(&text, path, options.assignments)?;
    let journal = options.resume.map(Journal::open).transpose()?;
    let journal = journal.as_ref();
    let (_driver, pipes) = match options.ray.map(ray::Driver::start).transpose()? {
        Some((driver, input, output)) => (Some(driver), Some((input, output))),
        None => (None, None),
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let workers = if pipes.is_some() { RAY_TASKS } else { cores };
    let bar =
        if options.shows_progress { ProgressBar::new(count as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_finish(ProgressFinish::AndClear);
    let (work, queue) = bounded::<Batch>(workers);
    // Each batch's answer is queued as the batch is sent, which keeps the order and bounds memory.
    let (expect, expected) = bounded(4 * workers);
    std::thread::scope(|scope| {
        match pipes {
            Some((input, output)) => _ = scope.spawn(|| ray::relay(queue, input, output)),
            None => {
                vec![queue; workers].into_iter().for_each(|queue| _ = scope.spawn(|| serve(queue)))
            }
        }
        scope.spawn(move || {
            // Batches grow, so that a few slow rows still use every core and many quick ones do
            // not spend their time on messages.
            for sent in 0.. {
                let size = (1 + sent / (16 * cores)).min(64);
                let (pending, rows) = sort_out(trials.by_ref().take(size), journal);
                let (answer, answered) = bounded(1);
                if pending.is_empty()
                    || expect.send((pending, answered)).is_err()
                    || !rows.is_empty() && work.send((rows, answer)).is_err()
                {
                    break;
                }
            }
        });
        for (pending, answered) in expected {
            let mut answers = answered.recv().unwrap_or_default().into_iter();
            for Pending { labels, measured, key, answer } in pending {
                let was_run = answer.is_none();
                let result = answer.or_else(|| answers.next()).expect("each row has an answer");
                if let (Some(journal), Ok(record), true) = (journal, &result, was_run) {
                    journal.add(key, &record.metrics)?;
                }
                bar.inc(1);
                report(Outcome { labels, measured, result, was_run })?;
            }
        }
        Ok(())
    })
}

/// Also returns the settings of the rows that have to be run.
fn sort_out(
    trials: impl Iterator<Item = Trial>,
    journal: Option<&Journal>,
) -> (Vec<Pending>, Vec<Settings>) {
    let mut rows = Vec::new();
    let pending = trials.map(|Trial { labels, measured, settings }| {
        let key = settings.as_ref().ok().filter(|_| journal.is_some()).map_or(0, Journal::key);
        let answer = match (settings, journal.and_then(|journal| journal.find(key))) {
            (Err(problems), _) => Some(Err(problems)),
            (_, Some(metrics)) => Some(Ok(Record { metrics, ..Record::default() })),
            (Ok(settings), None) => {
                rows.push(settings);
                None
            }
        };
        Pending { labels, measured, key, answer }
    });
    (pending.collect(), rows)
}

fn serve(queue: Receiver<Batch>) {
    let mut machines = Machines::default();
    for (rows, answer) in queue {
        // Nobody is listening once the sweep has been stopped.
        _ = answer.send(rows.iter().map(|settings| attempt(settings, &mut machines)).collect());
    }
}

fn attempt(settings: &Settings, machines: &mut Machines) -> Answer {
    let attempt = catch_unwind(AssertUnwindSafe(|| Scenario::read(settings)?.run(machines)));
    attempt.unwrap_or_else(|_| {
        *machines = Machines::default();
        Err(Problems::new("tpusim failed on this row, which is a bug in tpusim"))
    })
}
