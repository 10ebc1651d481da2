//! What can break, and the one reader for it: `[[faults]]` tables and `--fault` use the same words.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::units::{parse_count, parse_number};
use crate::{ChipId, HostId, SimTime, suggest};

/// A part of the machine that stops or slows down, at some moment, for some time.
///
/// ```
/// use tpusim_core::{ChipId, Effect, Fault, Onset, Part};
///
/// let fault: Fault = "kind=chip_down,chip=3,launch=10".parse()?;
/// assert_eq!((fault.part, fault.effect), (Part::Chip(ChipId(3)), Effect::Down));
/// assert_eq!(fault.onset, Onset::Launch(10));
/// # Ok::<(), tpusim_core::FaultError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub part: Part,
    pub effect: Effect,
    pub onset: Onset,
    /// How long the fault lasts; for ever if `None`.
    pub repair: Option<SimTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Chip(ChipId),
    /// The ICI cable between two neighbouring chips, in both directions.
    Link(ChipId, ChipId),
    /// A host that is down takes its chips with it; a slow one slows its PCIe and network links.
    Host(HostId),
    /// An optical switch, and so one link on two opposite faces of every cube of its slice.
    Switch(u32),
    /// Every host, which is what a preemption takes.
    Machine,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Down,
    /// Everything takes this many times as long.
    Slow(f64),
    /// A notice, and the part is down this much later.
    Preempted {
        grace: Duration,
    },
    /// Once, one bit of a result is wrong, and nothing says so. `seed` picks the element.
    BitFlip {
        bit: u32,
        seed: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Onset {
    /// At this time on the machine's clock, or at once if it has passed.
    At(SimTime),
    /// Just before this launch, counted from 1.
    Launch(u64),
}

/// A fault that cannot be read, or that names a part which the machine lacks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct FaultError(pub String);

#[rustfmt::skip]
const KINDS: [&str; 9] = [
    "chip_down", "chip_slow", "link_down", "link_slow", "host_down", "host_slow", "switch_down",
    "preempt", "bit_flip",
];

/// The notice that Google Cloud gives a spot VM.
const DEFAULT_GRACE: &str = "30s";
/// The top bit of an f32's exponent, whose flip is the most likely to be noticed.
const DEFAULT_BIT: &str = "30";

impl Fault {
    /// Reads a fault from its keys and their values.
    pub fn from_keys(keys: &[(&str, &str)]) -> Result<Self, FaultError> {
        let get = |name: &str| keys.iter().find(|(key, _)| *key == name).map(|(_, value)| *value);
        let kinds = || format!("a fault needs a `kind`: one of {}", KINDS.join(", "));
        let kind = get("kind").ok_or_else(|| FaultError(kinds()))?.to_lowercase().replace('-', "_");
        let (noun, verb) = match (&*kind, kind.split_once('_')) {
            ("preempt", _) => ("kind", "preempt"),
            ("bit_flip", _) => ("chip", "flip"),
            (kind, Some(words)) if KINDS.contains(&kind) => words,
            _ => {
                return Err(FaultError(format!(
                    "unknown fault `{kind}`; {}",
                    suggest(&kind, KINDS)
                )));
            }
        };
        let mut known = vec!["kind", noun, "at", "launch", "seed"];
        known.extend(match verb {
            "slow" => &["repair", "factor"][..],
            "preempt" => &["repair", "grace"],
            "flip" => &["bit"],
            _ => &["repair"],
        });
        check_keys(&kind, keys, &known)?;

        let seed = get("seed").map_or(Ok(0), |text| id("seed", text))?.into();
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut drawn =
            |key: &str, text: &str| draw(text, &mut random, |end| id(key, end).map(u128::from));
        let needs = |key: &str, example: &str| {
            get(key).ok_or_else(|| FaultError(format!("`{kind}` needs `{key}`, such as {example}")))
        };
        let part = match noun {
            "kind" => Part::Machine,
            "chip" => Part::Chip(ChipId(drawn(noun, needs(noun, "chip=3")?)? as u32)),
            "host" => Part::Host(HostId(drawn(noun, needs(noun, "host=0")?)? as u32)),
            "switch" => Part::Switch(drawn(noun, needs(noun, "switch=0")?)? as u32),
            _ => link(needs(noun, "link=3-4, for the link between chips 3 and 4")?)?,
        };
        let effect = match verb {
            "down" => Effect::Down,
            "preempt" => Effect::Preempted { grace: grace(get("grace").unwrap_or(DEFAULT_GRACE))? },
            "flip" => Effect::BitFlip {
                bit: drawn("bit", get("bit").unwrap_or(DEFAULT_BIT))? as u32,
                seed,
            },
            _ => Effect::Slow(factor(needs("factor", "factor=2, for twice the time")?)?),
        };
        let onset = match (get("at"), get("launch")) {
            (Some(_), Some(_)) => return Err(FaultError("give `at` or `launch`, not both".into())),
            (None, Some(text)) => {
                Onset::Launch(draw(text, &mut random, |end| launch(end).map(u128::from))? as u64)
            }
            (at, None) => Onset::At(SimTime(draw(at.unwrap_or("0"), &mut random, |end| {
                Ok(time("at", end)?.0)
            })?)),
        };
        let repair = get("repair").map(|text| time("repair", text)).transpose()?;
        Ok(Self { part, effect, onset, repair })
    }
}

impl FromStr for Fault {
    type Err = FaultError;

    /// Reads `kind=chip_down,chip=3,launch=10`.
    fn from_str(text: &str) -> Result<Self, FaultError> {
        let text = text.to_lowercase();
        let mut keys = Vec::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let hint = || format!("`{pair}` is not KEY=VALUE, as in kind=chip_down,chip=3");
            let (key, value) = pair.split_once('=').ok_or_else(|| FaultError(hint()))?;
            keys.push((key.trim(), value.trim()));
        }
        Self::from_keys(&keys)
    }
}

impl fmt::Display for Fault {
    /// Writes the form that [`FromStr`] reads.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (noun, which) = match self.part {
            Part::Chip(chip) => ("chip", chip.to_string()),
            Part::Link(a, b) => ("link", format!("{a}-{b}")),
            Part::Host(host) => ("host", host.to_string()),
            Part::Switch(switch) => ("switch", switch.to_string()),
            Part::Machine => ("machine", String::new()),
        };
        match self.effect {
            Effect::Down => write!(f, "kind={noun}_down,{noun}={which}")?,
            Effect::Slow(factor) => write!(f, "kind={noun}_slow,{noun}={which},factor={factor}")?,
            Effect::Preempted { grace } => {
                write!(f, "kind=preempt,grace={}s", grace.as_secs_f64())?
            }
            Effect::BitFlip { bit, seed } => {
                write!(f, "kind=bit_flip,{noun}={which},bit={bit},seed={seed}")?
            }
        }
        match self.onset {
            Onset::At(SimTime::ZERO) => {}
            Onset::At(time) => write!(f, ",at={}s", time.seconds())?,
            Onset::Launch(launch) => write!(f, ",launch={launch}")?,
        }
        self.repair.map_or(Ok(()), |time| write!(f, ",repair={}s", time.seconds()))
    }
}

fn check_keys(kind: &str, keys: &[(&str, &str)], known: &[&str]) -> Result<(), FaultError> {
    for (index, (key, _)) in keys.iter().enumerate() {
        if !known.contains(key) {
            let fix = suggest(key, known.iter().copied());
            return Err(FaultError(format!("`{kind}` has no key `{key}`; {fix}")));
        }
        if keys[..index].iter().any(|(earlier, _)| earlier == key) {
            return Err(FaultError(format!("`{key}` is given twice in one fault")));
        }
    }
    Ok(())
}

/// A value, or one drawn evenly from `LOW..HIGH`, both included.
fn draw(
    text: &str,
    random: &mut Xoshiro256PlusPlus,
    read: impl Fn(&str) -> Result<u128, FaultError>,
) -> Result<u128, FaultError> {
    let Some((low, high)) = text.split_once("..") else { return read(text) };
    match read(low)?..=read(high)? {
        range if range.is_empty() => Err(FaultError(format!("the range `{text}` is empty"))),
        range => Ok(random.random_range(range)),
    }
}

fn id(key: &str, text: &str) -> Result<u32, FaultError> {
    let id = parse_count(text).ok().and_then(|id| u32::try_from(id).ok());
    id.ok_or_else(|| FaultError(format!("`{text}` is not the number of a {key}")))
}

fn link(text: &str) -> Result<Part, FaultError> {
    let hint = || FaultError(format!("`{text}` is not a link: name its two chips, such as 3-4"));
    let (a, b) = text.split_once(['-', ' ']).ok_or_else(hint)?;
    Ok(Part::Link(ChipId(id("chip", a)?), ChipId(id("chip", b)?)))
}

fn factor(text: &str) -> Result<f64, FaultError> {
    let factor = parse_number(text).ok().filter(|factor| (1.0..=1e6).contains(factor));
    factor.ok_or_else(|| {
        FaultError(format!("`factor` is how many times slower, from 1 to 1e6, not `{text}`"))
    })
}

fn launch(text: &str) -> Result<u64, FaultError> {
    let launch = parse_count(text).ok().filter(|&launch| launch > 0);
    launch.ok_or_else(|| FaultError(format!("`launch` counts launches from 1; it is not `{text}`")))
}

fn grace(text: &str) -> Result<Duration, FaultError> {
    let grace = Duration::try_from_secs_f64(time("grace", text)?.seconds());
    grace.map_err(|error| FaultError(format!("`grace`: {error}")))
}

fn time(key: &str, text: &str) -> Result<SimTime, FaultError> {
    text.parse().map_err(|error| FaultError(format!("`{key}`: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_print_as_they_are_written() {
        for text in [
            "kind=chip_down,chip=3,launch=10",
            "kind=link_slow,link=3-4,factor=2.5,at=0.5s,repair=60s",
            "kind=host_down,host=1",
            "kind=switch_down,switch=47",
            "kind=preempt,grace=2s,launch=7",
            "kind=bit_flip,chip=1,bit=3,seed=9",
        ] {
            assert_eq!(text.parse::<Fault>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn ranges_are_drawn_from_the_seed() {
        let drawn = |seed: u32| {
            format!("kind=chip_down,chip=2..5,launch=10..19,seed={seed}").parse::<Fault>().unwrap()
        };
        assert_eq!(drawn(1), drawn(1));
        let all: std::collections::BTreeSet<_> =
            (0..1000).map(|seed| drawn(seed).to_string()).collect();
        assert_eq!(all.len(), 4 * 10);
        assert_eq!(all.first().unwrap(), "kind=chip_down,chip=2,launch=10");
    }

    #[test]
    fn bad_faults_name_the_cause() {
        for (text, cause) in [
            ("chip=3", "needs a `kind`"),
            ("kind=chip_dwon,chip=3", "did you mean `chip_down`?"),
            ("kind=chip_down", "needs `chip`"),
            ("kind=chip_down,chip=3,factor=2", "no key `factor`"),
            ("kind=chip_down,chip=3,chip=4", "twice"),
            ("kind=chip_slow,chip=3,factor=0.5", "times slower"),
            ("kind=link_down,link=3", "two chips"),
            ("kind=host_down,host=0,at=1,launch=2", "not both"),
            ("kind=preempt,at=2s..1s", "is empty"),
            ("chip_down", "KEY=VALUE"),
        ] {
            let error = text.parse::<Fault>().unwrap_err().0;
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
