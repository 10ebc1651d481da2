//! The `[hosts]` keys. No measurements of start-up are public, so its times are assumptions.

use tpusim_core::{Bytes, SimTime, suggest};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct HostSettings {
    /// Every host compiles for itself; otherwise one compiles and ships the binary over DCN.
    pub replicate_compile: bool,
    /// Of one program. By default they are in proportion to its ops.
    pub compile_time: Option<SimTime>,
    pub binary_size: Option<Bytes>,
    /// How long a host's chips take to reset and train their links.
    pub chip_init_time: SimTime,
    /// How long the system waits for every host's chips.
    pub startup_timeout: SimTime,
    /// How long a client tries again when the system fails to start.
    pub init_retry_timeout: SimTime,
}

const COMPILE_SECONDS_PER_OP: f64 = 0.01;
const BINARY_BYTES_PER_OP: u64 = 20_000;

impl Default for HostSettings {
    fn default() -> Self {
        Self {
            replicate_compile: true,
            compile_time: None,
            binary_size: None,
            chip_init_time: SimTime::from_seconds(5.0),
            // TensorFlow's.
            startup_timeout: SimTime::from_seconds(20.0),
            init_retry_timeout: SimTime::ZERO,
        }
    }
}

impl HostSettings {
    /// Each key with its meaning.
    pub const KEYS: [(&str, &str); 6] = [
        ("replicate_compile", "Every host compiles for itself; if false, one ships the binary"),
        ("compile_time", "How long a program takes to compile"),
        ("binary_size", "The size of a compiled program"),
        ("chip_init_time", "How long a host's chips take to start"),
        ("startup_timeout", "How long the system waits for every host's chips"),
        ("init_retry_timeout", "How long a client tries again when the system fails to start"),
    ];

    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let time = || text.parse::<SimTime>().map_err(Error::invalid);
        match key {
            "replicate_compile" => {
                let not_a_flag = |_| Error::invalid(format!("`{text}` is neither true nor false"));
                self.replicate_compile = text.to_lowercase().parse().map_err(not_a_flag)?;
            }
            "compile_time" => self.compile_time = Some(time()?),
            "binary_size" => self.binary_size = Some(text.parse().map_err(Error::invalid)?),
            "chip_init_time" => self.chip_init_time = time()?,
            "startup_timeout" => self.startup_timeout = time()?,
            "init_retry_timeout" => self.init_retry_timeout = time()?,
            _ => {
                let fix = suggest(key, Self::KEYS.map(|(key, _)| key));
                return Err(Error::invalid(format!("unknown key `hosts.{key}`; {fix}")));
            }
        }
        Ok(())
    }

    /// The keys and values that [`Self::set`] takes to give these settings.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, String)> {
        let seconds = |time: SimTime| time.seconds().to_string();
        let values = [
            Some(self.replicate_compile.to_string()),
            self.compile_time.map(seconds),
            self.binary_size.map(|size| size.0.to_string()),
            Some(seconds(self.chip_init_time)),
            Some(seconds(self.startup_timeout)),
            Some(seconds(self.init_retry_timeout)),
        ];
        Self::KEYS.into_iter().zip(values).filter_map(|((key, _), value)| Some((key, value?)))
    }

    /// The time that a program of `ops` ops takes to compile, and its binary's size.
    pub fn compilation(&self, ops: usize) -> (SimTime, Bytes) {
        let time = SimTime::from_seconds(COMPILE_SECONDS_PER_OP * ops as f64);
        (
            self.compile_time.unwrap_or(time),
            self.binary_size.unwrap_or(Bytes(BINARY_BYTES_PER_OP * ops as u64)),
        )
    }

    /// The sentence that a record lists.
    pub fn assumption(&self) -> String {
        let (time, size) = self.compilation(1);
        let per_op = |is_set: bool| if is_set { "a program" } else { "an op" };
        format!(
            "Start-up is not measured: chips start in {}, and compiling takes {time} {} and gives {size} {}.",
            self.chip_init_time,
            per_op(self.compile_time.is_some()),
            per_op(self.binary_size.is_some()),
        )
    }
}
