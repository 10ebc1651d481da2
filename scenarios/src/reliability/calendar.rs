//! Dates of the Gregorian calendar, for when a run ends.

use std::fmt;
use std::str::FromStr;

use toml::value::Datetime;

#[derive(Clone, Copy)]
pub(super) struct Date {
    year: u64,
    month: u64,
    day: u64,
}

impl Date {
    pub fn after(mut self, days: f64) -> Self {
        const DAYS_IN_400_YEARS: u64 = 146_097;
        let days = days.min(1e15) as u64;
        self.year += days / DAYS_IN_400_YEARS * 400;
        self.day += days % DAYS_IN_400_YEARS;
        while self.day > self.month_length() {
            self.day -= self.month_length();
            (self.year, self.month) = (self.year + self.month / 12, self.month % 12 + 1);
        }
        self
    }

    fn month_length(self) -> u64 {
        let divides = |years| self.year.is_multiple_of(years);
        match self.month {
            2 => 28 + u64::from(divides(4) && (!divides(100) || divides(400))),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        }
    }
}

impl FromStr for Date {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Datetime { date: Some(date), time: None, .. }) => {
                Ok(Self { year: date.year.into(), month: date.month.into(), day: date.day.into() })
            }
            _ => Err(format!("`{text}` is not a date, such as 2027-03-01")),
        }
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04}-{:02}-{:02}", self.year, self.month, self.day)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_cross_years_and_leap_days() {
        let start: Date = "2027-12-30".parse().unwrap();
        assert_eq!(start.after(61.9).to_string(), "2028-02-29");
        assert_eq!(start.after(146_099.0).to_string(), "2428-01-01");
        assert!("2027-02-30".parse::<Date>().is_err());
    }
}
