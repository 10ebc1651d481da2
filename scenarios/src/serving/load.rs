//! The requests that a server gets: from a fixed number of users, at a rate, or from a trace.

use std::path::Path;
use std::sync::Arc;

use tpusim_core::SimTime;
use tpusim_core::units::parse_count;

use crate::problem::read_text;
use crate::random::Draws;
use crate::reader::count_up_to;
use crate::table::Table;
use crate::{Problems, Reader};

const MAX_REQUESTS: usize = 100_000_000;
const MAX_TOKENS: usize = 1 << 22;
/// A drawn length is cut off at this many times the mean.
const LONGEST: f64 = 8.0;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub arrival: f64,
    pub input: u32,
    pub output: u32,
}

#[derive(Clone)]
pub(crate) enum Load {
    Trace(Arc<[Request]>),
    Drawn(Drawn),
}

#[derive(Clone, Copy)]
pub(crate) struct Drawn {
    pace: Pace,
    requests: usize,
    /// Means.
    input: usize,
    output: usize,
    spread: f64,
    seed: u64,
}

#[derive(Clone, Copy)]
enum Pace {
    /// Each user sends a request as soon as the last is answered.
    Users(usize),
    /// Bursts come as a Poisson process, with `burst` requests on average.
    Rate { per_second: f64, burst: f64 },
}

impl Load {
    pub fn read(reader: &mut Reader) -> Option<Self> {
        let given =
            ["concurrency", "rate", "trace"].map(|key| reader.has(&format!("serving.{key}")));
        if given.iter().filter(|&&is_given| is_given).count() != 1 {
            reader.problem("serving", "give exactly one of `concurrency`, `rate` and `trace`");
        }
        let users = reader.count("serving.concurrency", 1 << 24);
        let rate = reader.number("serving.rate", 1e-6..=1e9);
        let trace = reader.path("serving.trace");
        let burst = reader.number("serving.burst", 1.0..=1e6);
        let requests = reader.count("serving.requests", MAX_REQUESTS);
        let input = reader.count("serving.input_tokens", MAX_TOKENS);
        let output = reader.count("serving.output_tokens", MAX_TOKENS);
        let spread = reader.number("serving.length_spread", 0.0..=10.0);
        let seed = reader.with("serving.seed", parse_count).unwrap_or(0);
        if burst.is_some() && !given[1] {
            reader.problem("serving.burst", "only a `rate` comes in bursts");
        }
        if let Some(path) = trace {
            if input.or(output).or(requests).is_some() || spread.is_some() {
                reader.problem(
                    "serving.trace",
                    "it has the requests and their lengths; remove those keys",
                );
            }
            return read_trace(&path).map_err(|problems| reader.report(problems)).ok();
        }
        reader.require("serving.input_tokens", "input_tokens = 1024");
        reader.require("serving.output_tokens", "output_tokens = 256");
        let rate = rate.map(|per_second| Pace::Rate { per_second, burst: burst.unwrap_or(1.0) });
        let default = users.map_or(10_000, |users| (4 * users).max(256));
        Some(Self::Drawn(Drawn {
            pace: users.map(Pace::Users).or(rate)?,
            requests: requests.unwrap_or(default),
            input: input?,
            output: output?,
            spread: spread.unwrap_or(0.0),
            seed,
        }))
    }

    /// For a closed loop, how many requests are under way at a time.
    pub fn users(&self) -> Option<usize> {
        match self {
            Self::Drawn(Drawn { pace: Pace::Users(users), .. }) => Some(*users),
            _ => None,
        }
    }

    /// The most tokens that a request can come to.
    pub fn longest(&self) -> usize {
        match self {
            Self::Trace(all) => {
                all.iter().map(|it| (it.input + it.output) as usize).max().unwrap_or(0)
            }
            Self::Drawn(drawn) => drawn.longest(drawn.input) + drawn.longest(drawn.output),
        }
    }

    /// In the order of their arrival, which in a closed loop is the caller's to set.
    pub fn requests(&self) -> Box<dyn Iterator<Item = Request> + '_> {
        let drawn = match self {
            Self::Trace(all) => return Box::new(all.iter().copied()),
            Self::Drawn(drawn) => drawn,
        };
        let (mut draws, mut arrival) = (Draws::new(drawn.seed), 0.0);
        Box::new((0..drawn.requests).map(move |index| {
            if let Pace::Rate { per_second, burst } = drawn.pace
                && index > 0
                && draws.uniform() <= 1.0 / burst
            {
                arrival += draws.gap(per_second / burst);
            }
            let [input, output] = [drawn.input, drawn.output].map(|mean| {
                (draws.around(mean as f64, drawn.spread).round() as usize)
                    .clamp(1, drawn.longest(mean)) as u32
            });
            Request { arrival, input, output }
        }))
    }
}

impl Drawn {
    fn longest(&self, mean: usize) -> usize {
        if self.spread > 0.0 { ((mean as f64 * LONGEST) as usize).min(MAX_TOKENS) } else { mean }
    }
}

fn read_trace(path: &Path) -> Result<Load, Problems> {
    let text = read_text(path)?;
    let mut table = Table::new(&text, path, MAX_REQUESTS, |name| name == "arrival")?;
    let [arrival, input, output] = table.required(["arrival", "input_tokens", "output_tokens"])?;
    let mut requests = table.parse_rows(|row| {
        let tokens = |name: &str, column| {
            let count = count_up_to(&row.quantity(column), MAX_TOKENS);
            count.map(|it| it as u32).map_err(|error| format!("`{name}`: {error}"))
        };
        let arrival =
            row.quantity(arrival).parse::<SimTime>().map_err(|error| error.to_string())?;
        let (input, output) = (tokens("input_tokens", input)?, tokens("output_tokens", output)?);
        Ok(Request { arrival: arrival.seconds(), input, output })
    })?;
    requests.sort_by(|a, b| a.arrival.total_cmp(&b.arrival));
    let first = requests[0].arrival;
    requests.iter_mut().for_each(|request| request.arrival -= first);
    Ok(Load::Trace(requests.into()))
}
