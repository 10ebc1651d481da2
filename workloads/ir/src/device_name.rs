//! TensorFlow's device names, such as `/job:worker/replica:0/task:1/device:TPU:3`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// A device, or a pattern for devices: any part may be unset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceName {
    pub job: Option<Arc<str>>,
    pub replica: Option<u32>,
    pub task: Option<u32>,
    /// The device's type: `CPU`, `TPU`, `TPU_SYSTEM`.
    pub kind: Option<Arc<str>>,
    pub id: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("Malformed assigned device '{0}'")]
pub struct MalformedDeviceName(pub String);

impl DeviceName {
    /// The host alone: job, replica and task.
    pub fn address_space(&self) -> Self {
        Self { kind: None, id: None, ..self.clone() }
    }

    /// Another device of the same host.
    pub fn with_device(&self, kind: &str, id: u32) -> Self {
        Self { kind: Some(kind.into()), id: Some(id), ..self.address_space() }
    }

    /// Whether `device` has every part that is set here.
    pub fn matches(&self, device: &Self) -> bool {
        fn agrees<T: PartialEq>(pattern: &Option<T>, part: &Option<T>) -> bool {
            pattern.is_none() || pattern == part
        }
        agrees(&self.job, &device.job)
            && agrees(&self.replica, &device.replica)
            && agrees(&self.task, &device.task)
            && agrees(&self.kind, &device.kind)
            && agrees(&self.id, &device.id)
    }

    /// Reads one `key:value`. A later part overrides an earlier one.
    fn read(&mut self, part: &str) -> Option<()> {
        let (key, value) = part.split_once(':')?;
        match key {
            "job" => self.job = word(value)?,
            "replica" => self.replica = number(value)?,
            "task" => self.task = number(value)?,
            "device" => {
                let (kind, id) = value.split_once(':').unwrap_or((value, "*"));
                (self.kind, self.id) = (word(kind)?, number(id)?);
            }
            "cpu" | "CPU" | "gpu" | "GPU" => {
                (self.kind, self.id) = (Some(key.to_uppercase().into()), number(value)?);
            }
            _ => return None,
        }
        Some(())
    }
}

/// `None` if it is malformed, and `Some(None)` for `*`.
fn word(text: &str) -> Option<Option<Arc<str>>> {
    let is_word = text.starts_with(|first: char| first.is_ascii_alphabetic())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
    if text == "*" { Some(None) } else { is_word.then(|| Some(text.into())) }
}

fn number(text: &str) -> Option<Option<u32>> {
    match text {
        "*" => Some(None),
        _ if text.starts_with('+') => None,
        _ => text.parse().ok().map(Some),
    }
}

impl FromStr for DeviceName {
    type Err = MalformedDeviceName;

    fn from_str(text: &str) -> Result<Self, MalformedDeviceName> {
        let mut name = Self::default();
        let is_valid = matches!(text, "" | "/")
            || text
                .strip_prefix('/')
                .is_some_and(|parts| parts.split('/').all(|it| name.read(it).is_some()));
        if is_valid { Ok(name) } else { Err(MalformedDeviceName(text.to_owned())) }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.iter().try_for_each(|job| write!(f, "/job:{job}"))?;
        self.replica.iter().try_for_each(|replica| write!(f, "/replica:{replica}"))?;
        self.task.iter().try_for_each(|task| write!(f, "/task:{task}"))?;
        match (&self.kind, self.id) {
            (Some(kind), Some(id)) => write!(f, "/device:{kind}:{id}"),
            (Some(kind), None) => write!(f, "/device:{kind}:*"),
            (None, Some(id)) => write!(f, "/device:*:{id}"),
            (None, None) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_print_in_one_order() {
        for (text, printed) in [
            ("/", ""),
            ("/task:1/job:w_2/replica:0/device:TPU:3", "/job:w_2/replica:0/task:1/device:TPU:3"),
            ("/cpu:0", "/device:CPU:0"),
            ("/device:*:2", "/device:*:2"),
            ("/job:a/job:*/device:TPU", "/device:TPU:*"),
        ] {
            assert_eq!(text.parse::<DeviceName>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn anything_else_is_malformed() {
        for text in ["/tpu:0", "job:a", "/job:a/", "/job:1a", "/task:+1", "/device:TPU:-1"] {
            assert_eq!(text.parse::<DeviceName>(), Err(MalformedDeviceName(text.into())));
        }
    }
}
