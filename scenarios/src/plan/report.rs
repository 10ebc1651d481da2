//! What a search found: the winner, the frontier and why the runners-up lose.

use itertools::Itertools;
use serde_json::{Map, Value as Json, json};
use tpusim_reports::text::{bytes, metric, percent, seconds, table};
use tpusim_reports::{Chart, Record, Series, row};

use super::candidates::Work;
use super::{Goal, Planner, Scored};
use crate::{Description, Machines, Origin, Problems, Scenario, Settings, Value};

const FRONTIER_SHOWN: usize = 16;
const RUNNERS_UP: usize = 8;

pub struct Planned {
    pub report: Description,
    /// The winner as a scenario file, and its run record; `None` if nothing meets the limits.
    pub winner: Option<(String, Record)>,
}

impl Planner {
    pub(super) fn report(&self, settings: &Settings) -> Result<Planned, Problems> {
        let by_rank = |a: &&Scored, b: &&Scored| {
            self.rank(&a.score).partial_cmp(&self.rank(&b.score)).expect("scores are numbers")
        };
        let frontier =
            self.frontier.iter().map(|&index| &self.scored[index]).sorted_by(by_rank).collect_vec();
        let best = frontier.first().copied();
        let others =
            self.scored.iter().filter(|&it| best.is_none_or(|best| !std::ptr::eq(it, best)));
        // Half are those that only lose on the goal, and half those that a limit rules out.
        let (passing, failing): (Vec<_>, Vec<_>) =
            others.sorted_by(by_rank).partition(|it| self.search.objection(&it.score).is_none());
        let nearest =
            failing.into_iter().filter(|it| best.is_none_or(|best| by_rank(it, &best).is_lt()));
        let nearest =
            nearest.sorted_by_key(|it| (!it.score.fits).then_some(it.score.peak_hbm_bytes));
        let runners_up = passing.into_iter().take(RUNNERS_UP / 2).chain(nearest).take(RUNNERS_UP);
        let runners_up = runners_up.map(|it| (it, self.why_it_loses(it, best))).collect_vec();

        let (evaluated, pruned) = (self.scored.len(), self.pruned);
        let mut text = format!(
            "Timed {evaluated} candidates in full, and ruled out {pruned} more by their bounds.\n"
        );
        let mut json = json!({
            "evaluated": evaluated,
            "pruned": pruned,
            "best": null,
            "frontier": frontier.iter().map(|it| describe(it)).collect_vec(),
            "runners_up": runners_up.iter().map(|(it, why)| with(describe(it), "loses", json!(why))).collect_vec(),
        });
        let mut winner = None;
        if let Some(best) = best {
            let (scenario, mut record) = rerun(best, settings)?;
            record.charts.push(chart(&frontier));
            let metrics = record.metrics.iter().map(|(name, value)| metric(name, value));
            let metrics = metrics.map(|(label, value)| vec![label, value]).collect_vec();
            text += &format!("\nBest: {}\n{}", cells(best)[..3].join(", "), table("<<", &metrics));
            text += &listing(
                "Frontier of time and price",
                frontier.iter().take(FRONTIER_SHOWN).map(|&it| (it, String::new())),
            );
            json["best"] = with(
                with(describe(best), "metrics", json!(record.metrics)),
                "scenario",
                json!(scenario),
            );
            winner = Some((scenario, record));
        } else {
            text += "\nNo candidate fits and meets the limits.\n";
        }
        text += &listing("Runners-up", runners_up.into_iter());
        if let Some(Scored { candidate, .. }) = best
            && let Work::Training(training) = &candidate.work
        {
            let flags = training.maxtext_flags(&candidate.hardware).join(" ");
            text += &format!("\nMaxText flags\n  {flags}\n");
            json["best"]["maxtext_flags"] = json!(flags);
        }
        Ok(Planned { report: Description { text, json }, winner })
    }

    fn why_it_loses(&self, loser: &Scored, best: Option<&Scored>) -> String {
        self.search.objection(&loser.score).unwrap_or_else(|| {
            let best = best.expect("a candidate that passes makes a winner");
            let word = if self.search.goal == Goal::Cheapest { "dearer" } else { "slower" };
            match self.rank(&loser.score).0 / self.rank(&best.score).0 - 1.0 {
                gap if gap >= 0.0005 => format!("{} {word}", percent(gap)),
                _ => "level with it, or nearly".to_owned(),
            }
        })
    }
}

/// The winner as a scenario of its own, and what that predicts.
fn rerun(best: &Scored, settings: &Settings) -> Result<(String, Record), Problems> {
    let mut settings = settings.clone();
    for table in ["search", "training.mesh", "serving.mesh"] {
        settings.take_table(table);
    }
    for (key, value) in best.candidate.keys() {
        settings.set(&key, Value::Text(value), Origin::Nowhere);
    }
    Ok((settings.to_toml(), Scenario::read(&settings)?.run(&mut Machines::default())?))
}

fn with(mut object: Json, key: &str, value: Json) -> Json {
    object[key] = value;
    object
}

fn describe(Scored { candidate, score }: &Scored) -> Json {
    let typed =
        |text: String| text.parse::<u64>().map_or_else(|_| json!(text), |count| json!(count));
    let keys: Map<_, _> =
        candidate.keys().into_iter().map(|(key, text)| (key, typed(text))).collect();
    let [time, price, step] = names(&candidate.work);
    json!({
        "keys": keys,
        time: score.seconds,
        price: score.dollars,
        step: score.step_seconds,
        "peak_hbm_bytes": score.peak_hbm_bytes,
        "fits": score.fits,
    })
}

/// What a score's time, price and step are, as metrics.
fn names(work: &Work) -> [&'static str; 3] {
    match work {
        Work::Training(training) if training.tokens.is_some() => {
            ["run_seconds", "cost_usd", "step_seconds"]
        }
        Work::Training(_) => ["billion_tokens_seconds", "billion_tokens_usd", "step_seconds"],
        Work::Serving(_) => {
            ["latency_mean_seconds", "million_output_tokens_usd", "tpot_p50_seconds"]
        }
    }
}

fn cells(Scored { candidate, score }: &Scored) -> Vec<String> {
    let (slice, slices) = (candidate.hardware.slice_name(), candidate.hardware.slices());
    let keys = candidate.keys();
    let choices = keys[2..].iter().filter(|(key, value)| !key.contains("mesh") && value != "1");
    let choices =
        choices.map(|(key, value)| format!("{}={value}", key.rsplit('.').next().unwrap_or(key)));
    row![
        if slices > 1 { format!("{slices} x {slice}") } else { slice },
        candidate.work.mesh(),
        choices.format(" "),
        seconds(score.seconds),
        format!("${:.2}", score.dollars),
        seconds(score.step_seconds),
        bytes(score.peak_hbm_bytes as f64)
    ]
}

fn listing<'a>(title: &str, lines: impl Iterator<Item = (&'a Scored, String)>) -> String {
    let lines = lines.collect_vec();
    let Some((first, _)) = lines.first() else { return String::new() };
    let [time, price, step] = names(&first.candidate.work).map(|name| metric(name, &json!(0)).0);
    let header = row!["hardware", "mesh", "", time, price, step, "peak HBM", ""];
    let rows = lines.into_iter().map(|(scored, remark)| [cells(scored), vec![remark]].concat());
    format!("\n{title}\n{}", table("<<<>>>><", &std::iter::once(header).chain(rows).collect_vec()))
}

fn chart(frontier: &[&Scored]) -> Chart {
    let [x, y, _] = names(&frontier[0].candidate.work).map(str::to_owned);
    let points = frontier.iter().map(|it| [it.score.seconds, it.score.dollars]).collect();
    let labels = frontier.iter().map(|it| cells(it)[..3].join(", ")).collect();
    Chart {
        title: "Frontier".into(),
        x,
        y,
        series: vec![Series { name: "frontier".into(), is_joined: true, points, labels }],
    }
}
