//! The tokens of MLIR's text. An error gives the line and column, and what was expected there.

use std::str::FromStr;

use crate::error::{Result, malformed};

#[derive(Clone, Copy)]
pub(super) struct Scanner<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, rest: text }
    }

    pub fn seek(&mut self, offset: usize) {
        self.rest = &self.text[offset..];
    }

    pub fn fail<T>(&self, expected: &str) -> Result<T> {
        let before = &self.text[..self.text.len() - self.rest.len()];
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        let found = match self.rest.lines().next() {
            Some(line) => format!("`{}`", line.chars().take(30).collect::<String>()),
            None => "the end".to_owned(),
        };
        let line = before.matches('\n').count() + 1;
        malformed(format!("line {line}, column {column}: expected {expected}, found {found}"))
    }

    pub fn skip_line(&mut self) {
        self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest);
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_ascii_start();
        while self.rest.starts_with("//") {
            self.skip_line();
            self.rest = self.rest.trim_ascii_start();
        }
    }

    pub fn is_at_end(&mut self) -> bool {
        self.skip_space();
        self.rest.is_empty()
    }

    /// Consumes nothing, not even space.
    pub fn peek(&self, token: &str) -> bool {
        { *self }.eat(token)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let mut ahead = *self;
        ahead.skip_space();
        ahead.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    pub fn eat_adjacent(&mut self, token: char) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        self.skip_space();
        if self.eat(token) { Ok(()) } else { self.fail(&format!("`{token}`")) }
    }

    fn take_while(&mut self, accepts: impl Fn(char) -> bool) -> &'a str {
        self.skip_space();
        let end = self.rest.find(|it| !accepts(it)).unwrap_or(self.rest.len());
        let (token, rest) = self.rest.split_at(end);
        self.rest = rest;
        token
    }

    pub fn word(&mut self) -> Result<&'a str> {
        match self.take_while(|it| it.is_ascii_alphanumeric() || matches!(it, '_' | '.' | '$')) {
            "" => self.fail("a name"),
            word => Ok(word),
        }
    }

    /// A number, `true` or `false`, as it is written.
    pub fn scalar(&mut self) -> Result<&'a str> {
        match self
            .take_while(|it| it.is_ascii_alphanumeric() || matches!(it, '_' | '.' | '+' | '-'))
        {
            "" => self.fail("a value"),
            scalar => Ok(scalar),
        }
    }

    /// Decimal digits, whatever follows them. `None` consumes nothing.
    pub fn digits<T: FromStr>(&mut self) -> Option<T> {
        let mut ahead = *self;
        let number = ahead.take_while(|it| it.is_ascii_digit()).parse().ok()?;
        *self = ahead;
        Some(number)
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T> {
        self.digits().map_or_else(|| self.fail("a whole number"), Ok)
    }

    pub fn string(&mut self) -> Result<Vec<u8>> {
        self.expect("\"")?;
        let mut bytes = Vec::new();
        loop {
            let Some(end) = self.rest.find(['"', '\\']) else {
                return self.fail("a closing quote");
            };
            bytes.extend_from_slice(&self.rest.as_bytes()[..end]);
            self.rest = &self.rest[end..];
            if self.eat_adjacent('"') {
                return Ok(bytes);
            }
            let in_hex = self.rest.get(1..3).and_then(|digits| u8::from_str_radix(digits, 16).ok());
            let (byte, length) = match (in_hex, self.rest.as_bytes().get(1)) {
                (Some(byte), _) => (byte, 3),
                (_, Some(b'n')) => (b'\n', 2),
                (_, Some(b't')) => (b'\t', 2),
                (_, Some(&byte @ (b'"' | b'\\'))) => (byte, 2),
                _ => return self.fail("an escape"),
            };
            bytes.push(byte);
            self.rest = &self.rest[length..];
        }
    }

    /// Skips a `<...>` that follows at once, if there is one.
    pub fn skip_group(&mut self) -> Result<()> {
        let mut depth = usize::from(self.eat_adjacent('<'));
        while depth > 0 {
            if self.rest.starts_with('"') {
                self.string()?;
            } else if let Some(rest) = self.rest.strip_prefix("->") {
                self.rest = rest;
            } else {
                let mut characters = self.rest.chars();
                match characters.next() {
                    Some('<') => depth += 1,
                    Some('>') => depth -= 1,
                    Some(_) => {}
                    None => return self.fail("`>`"),
                }
                self.rest = characters.as_str();
            }
        }
        Ok(())
    }
}
