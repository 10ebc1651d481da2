//! Time, size and bandwidth as distinct types, read from and written as the units people use.
//!
//! Time is a whole number of picoseconds, so sums are exact and do not depend on their order.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub};
use std::str::FromStr;

/// A moment or a duration of simulated time, in picoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SimTime(pub u128);

/// A size in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

/// A rate in bytes per second.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Bandwidth(pub f64);

/// Text that is not a quantity of the expected kind.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not {expected}")]
pub struct UnitError {
    pub text: String,
    pub expected: &'static str,
}

impl UnitError {
    pub fn new(text: &str, expected: &'static str) -> Self {
        let expected = match comma_in(text) {
            Some(Comma::Decimal) => "written with a decimal point",
            Some(Comma::Ambiguous) => {
                "clear: a comma may mark thousands or decimals, so leave it out or use a point"
            }
            None => expected,
        };
        Self { text: text.to_owned(), expected }
    }
}

/// What a comma between a number's digits means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comma {
    Decimal,
    Ambiguous,
}

/// `None` unless `text` starts with digits, a comma and more digits.
pub fn comma_in(text: &str) -> Option<Comma> {
    let digits = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count();
    let (whole, rest) = text.trim().split_once(',')?;
    let may_be_group = digits(rest) == 3 && whole.len() <= 3 && !whole.starts_with('0');
    let is_number = !whole.is_empty() && digits(whole) == whole.len() && digits(rest) > 0;
    is_number.then_some(if may_be_group || rest.contains(',') {
        Comma::Ambiguous
    } else {
        Comma::Decimal
    })
}

impl SimTime {
    pub const ZERO: Self = Self(0);
    /// Conversions saturate here, at about 30 million years, so that sums cannot overflow.
    const LONGEST_SECONDS: f64 = 1e15;

    /// Rounds to the nearest picosecond. A negative duration is zero.
    pub fn from_seconds(seconds: f64) -> Self {
        let picoseconds = seconds.min(Self::LONGEST_SECONDS) * 1e12 + 0.5;
        // The 64-bit conversion is one instruction and covers a hundred days.
        Self(if picoseconds < 9e18 { u128::from(picoseconds as u64) } else { picoseconds as u128 })
    }

    pub fn seconds(self) -> f64 {
        u64::try_from(self.0).map_or_else(|_| self.0 as f64, |short| short as f64) / 1e12
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

macro_rules! additive {
    ($unit:ident) => {
        impl Add for $unit {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl AddAssign for $unit {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }

        impl Sub for $unit {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0 - other.0)
            }
        }

        impl Mul<u64> for $unit {
            type Output = Self;
            fn mul(self, times: u64) -> Self {
                Self(self.0.saturating_mul(times.into()))
            }
        }

        impl Sum for $unit {
            fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
                terms.fold(Self(0), Add::add)
            }
        }
    };
}

additive!(SimTime);
additive!(Bytes);

impl FromStr for SimTime {
    type Err = UnitError;

    /// Reads `1us`, `2.5 h` or a bare number of seconds.
    fn from_str(text: &str) -> Result<Self, UnitError> {
        let error = || UnitError::new(text, "a time, such as `1us`, `30 s` or `2h`");
        let (number, unit) = split_quantity(text).ok_or_else(error)?;
        let scale = match unit.to_lowercase().as_str() {
            "ps" => 1e-12,
            "ns" => 1e-9,
            "us" | "µs" | "μs" => 1e-6,
            "ms" => 1e-3,
            "" | "s" | "sec" | "second" | "seconds" => 1.0,
            "min" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => 86_400.0,
            "y" | "year" | "years" => 365.25 * 86_400.0,
            _ => return Err(error()),
        };
        let seconds = number * scale;
        (seconds <= Self::LONGEST_SECONDS).then(|| Self::from_seconds(seconds)).ok_or_else(error)
    }
}

impl FromStr for Bytes {
    type Err = UnitError;

    /// Reads `32 GiB`, `1.5GB` or a bare number of bytes.
    fn from_str(text: &str) -> Result<Self, UnitError> {
        if let Ok(exact) = text.parse() {
            return Ok(Self(exact));
        }
        let error = || UnitError::new(text, "a size, such as `4096`, `64 MB` or `32 GiB`");
        let (number, unit) = split_quantity(text).ok_or_else(error)?;
        // Nobody sizes memory in bits, so `gb` and `Gb` are bytes here.
        let prefix = unit.strip_suffix(['b', 'B']).or(unit.is_empty().then_some(""));
        let scale = prefix.and_then(prefix_scale).ok_or_else(error)?;
        let bytes = number * scale;
        let is_whole = scale > 1.0 || (bytes.fract() == 0.0 && !may_be_thousands(text));
        (is_whole && bytes < u64::MAX as f64).then(|| Self(bytes.round() as u64)).ok_or_else(error)
    }
}

impl FromStr for Bandwidth {
    type Err = UnitError;

    /// Reads `90 GB/s`, `200 Gb/s`, `200Gbps` or a bare number of bytes per second.
    fn from_str(text: &str) -> Result<Self, UnitError> {
        let error =
            || UnitError::new(text, "a bandwidth, such as `90 GB/s` (bytes) or `200 Gb/s` (bits)");
        let (number, unit) = split_quantity(text).ok_or_else(error)?;
        if unit.is_empty() {
            return Ok(Self(number));
        }
        let amount = unit.strip_suffix("/s").or(unit.strip_suffix("ps")).ok_or_else(error)?;
        // `gb/s` could be either, and the two are a factor of eight apart.
        if matches!(amount, "mb" | "gb" | "tb" | "mib" | "gib" | "tib") && unit.ends_with("/s") {
            return Err(error());
        }
        let (prefix, bytes) = match amount.strip_suffix('B') {
            Some(prefix) => (prefix, 1.0),
            None => {
                (amount.strip_suffix("bit").or(amount.strip_suffix('b')).ok_or_else(error)?, 0.125)
            }
        };
        let rate = number * bytes * prefix_scale(prefix).ok_or_else(error)?;
        rate.is_finite().then_some(Self(rate)).ok_or_else(error)
    }
}

/// Reads a number that is not negative, with an optional decimal prefix: `0.5`, `15T`, `70B`.
pub fn parse_number(text: &str) -> Result<f64, UnitError> {
    let scaled = |(number, unit): (f64, &str)| {
        Some(number * if unit.eq_ignore_ascii_case("b") { 1e9 } else { prefix_scale(unit)? })
    };
    let number = split_quantity(text).and_then(scaled).filter(|number| number.is_finite());
    number.ok_or_else(|| UnitError::new(text, "a number from 0 up, such as `0.5` or `15T`"))
}

/// Reads a whole number that is not negative: `8192`, `4.0`, `1e6`, `15T`.
pub fn parse_count(text: &str) -> Result<u64, UnitError> {
    let whole = |number: &f64| {
        number.fract() == 0.0 && *number < u64::MAX as f64 && !may_be_thousands(text)
    };
    let scaled = || parse_number(text).ok().filter(whole).map(|number| number as u64);
    text.parse()
        .ok()
        .or_else(scaled)
        .ok_or_else(|| UnitError::new(text, "a whole number from 0 up"))
}

/// `64.000` is 64 to some writers and 64,000 to others.
fn may_be_thousands(text: &str) -> bool {
    text.trim().trim_end_matches(['b', 'B', ' ']).ends_with(".000")
}

/// Splits `1.5e3 ms` into its number, which is finite and not negative, and its unit.
fn split_quantity(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    let value: f64 = number.trim_end().replace('_', "").parse().ok()?;
    (value.is_finite() && value >= 0.0).then_some((value, &text[number.len()..]))
}

fn prefix_scale(prefix: &str) -> Option<f64> {
    let prefix = prefix.to_ascii_lowercase();
    let (letter, base) = match prefix.strip_suffix('i') {
        Some("") => return None,
        Some(letter) => (letter, 1024f64),
        None => (prefix.as_str(), 1000f64),
    };
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == letter)?;
    Some(base.powi(power as i32))
}

impl fmt::Display for SimTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(f64, &str); 7] = [
            (1e-9, "ns"),
            (1e-6, "us"),
            (1e-3, "ms"),
            (1.0, "s"),
            (60.0, "min"),
            (3600.0, "h"),
            (86_400.0, "days"),
        ];
        if *self == Self::ZERO { f.pad("0 s") } else { f.pad(&with_unit(self.seconds(), &UNITS)) }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
        let units: [_; 6] = std::array::from_fn(|i| (1024f64.powi(i as i32), names[i]));
        f.pad(&with_unit(self.0 as f64, &units))
    }
}

impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1.0, "B/s"), (1e3, "kB/s"), (1e6, "MB/s"), (1e9, "GB/s"), (1e12, "TB/s")];
        f.pad(&with_unit(self.0, &units))
    }
}

/// Writes `value` to four significant digits, in the largest of the ascending `units` that fits.
pub fn with_unit(value: f64, units: &[(f64, &str)]) -> String {
    let (scale, name) = units.iter().rfind(|(scale, _)| value >= *scale).unwrap_or(&units[0]);
    let scaled = value / scale;
    let decimals = [1000.0, 100.0, 10.0].iter().filter(|&&limit| scaled < limit).count();
    let digits = format!("{scaled:.decimals$}");
    let digits =
        if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits} {name}").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn reads_human_units() {
        assert_eq!("1us".parse(), Ok(SimTime(1_000_000)));
        assert_eq!("0.5 ns".parse(), Ok(SimTime(500)));
        assert_eq!("1e-6".parse(), Ok(SimTime(1_000_000)));
        assert_eq!("32 GiB".parse(), Ok(Bytes(32 << 30)));
        assert_eq!(" 1.5gb ".parse(), Ok(Bytes(1_500_000_000)));
        assert_eq!("2.56E+08".parse(), Ok(Bytes(256_000_000)));
        assert_eq!("200 Gb/s".parse(), Ok(Bandwidth(25e9)));
        assert_eq!("200Gbps".parse(), Ok(Bandwidth(25e9)));
        assert_eq!("90 GB/s".parse(), Ok(Bandwidth(90e9)));
        assert_eq!(parse_count("15T"), Ok(15_000_000_000_000));
    }

    #[test]
    fn refuses_wrong_and_ambiguous_units() {
        for text in ["", "-1", "1 GB", "nan", "inf", "1e99", "5m"] {
            assert!(text.parse::<SimTime>().is_err(), "{text}");
        }
        for text in ["1 s", "1.5", "1e30", "3 iB", "90 GB/s", "1,024", "64.000"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
        for text in ["90 gb/s", "90 GB", "1us"] {
            assert!(text.parse::<Bandwidth>().is_err(), "{text}");
        }
    }

    #[test]
    fn holds_years() {
        let decade: SimTime = "10 years".parse().unwrap();
        assert_eq!((decade + SimTime(1)) - decade, SimTime(1));
        assert_eq!(decade.to_string(), "3652 days");
    }

    proptest! {
        #[test]
        fn text_reads_back_to_four_digits(amount in 1_000_000u64..1 << 60) {
            let close = |read: f64| (read / amount as f64 - 1.0).abs() < 6e-4;
            prop_assert!(close(Bytes(amount).to_string().parse::<Bytes>()?.0 as f64));
            prop_assert!(close(SimTime(amount.into()).to_string().parse::<SimTime>()?.0 as f64));
            prop_assert!(close(Bandwidth(amount as f64).to_string().parse::<Bandwidth>()?.0));
        }
    }
}
