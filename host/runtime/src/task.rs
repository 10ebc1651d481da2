//! A process's place among those that share a slice, as a TPU VM's environment variables give it.
//! A task is not a host: a host may have several.

use serde::{Deserialize, Serialize};
use tpusim_core::{Hardware, Processes, Shape};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// Tasks with the same peers share a machine.
    pub peers: String,
    /// JAX's process index, over all slices.
    pub index: u32,
    /// The chips of one task, along x, y and z.
    pub block: [u32; 3],
    /// The tasks of one slice, along x, y and z.
    pub grid: [u32; 3],
}

const BLOCK: &str = "TPU_CHIPS_PER_PROCESS_BOUNDS";
const GRID: &str = "TPU_PROCESS_BOUNDS";
const INDEX: &str = "CLOUD_TPU_TASK_ID";
const PEERS: &str = "TPU_PROCESS_ADDRESSES";
const SLICE: &str = "MEGASCALE_SLICE_ID";
const VISIBLE: [&str; 2] = ["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"];

impl Task {
    /// One for each `block` of chips.
    pub fn all(hardware: &Hardware, block: Shape) -> impl Iterator<Item = Self> {
        let grid = hardware.shape().in_blocks_of(block);
        let task = move |index| Self { peers: String::new(), index, block: block.0, grid: grid.0 };
        (0..grid.len() * hardware.slices()).map(task)
    }

    /// `None` for a process that is given the whole machine.
    pub fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let get = |name: &str| get(name).filter(|value| !value.trim().is_empty());
        let numbers = |name: &str, text: String| {
            let parsed = text.split(',').map(|part| part.trim().parse::<u32>().ok());
            let parsed: Option<Vec<u32>> = parsed.map(|it| it.filter(|&n| n <= 1 << 18)).collect();
            parsed.ok_or_else(|| Error::invalid(format!("{name}={text} is not a list of numbers")))
        };
        let read = |name: &str| get(name).map(|text| numbers(name, text)).transpose();
        let bounds = |name: &str| match read(name)?.as_deref() {
            None => Ok(None),
            Some(&[x @ 1..=64, y @ 1..=64, z @ 1..=1024]) => Ok(Some([x, y, z])),
            Some(_) => Err(Error::invalid(format!("{name} needs three extents, such as 2,2,1"))),
        };
        let visible = read(VISIBLE[0])?.or(read(VISIBLE[1])?).map(|chips| chips.len() as u32);
        let block = match (bounds(BLOCK)?, visible) {
            (Some(block), _) => block,
            (None, Some(chips @ (1 | 2))) => [1, chips, 1],
            (None, Some(chips @ (4 | 8))) => [2, chips / 2, 1],
            (None, Some(chips)) => {
                return Err(Error::invalid(format!(
                    "a process can open 1, 2, 4 or 8 chips, not {chips}"
                )));
            }
            (None, None) => return Ok(None),
        };
        let grid = bounds(GRID)?.unwrap_or([1; 3]);
        let first = |name: &str| read(name).map(|numbers| numbers.map_or(0, |numbers| numbers[0]));
        let per_slice = Shape(grid).len();
        let within = if per_slice == 1 { 0 } else { first(INDEX)? };
        if within >= per_slice {
            return Err(Error::invalid(format!(
                "{INDEX} is {within}, but {GRID} has {per_slice} processes"
            )));
        }
        let index = first(SLICE)?.saturating_mul(per_slice).saturating_add(within);
        Ok(Some(Self { peers: get(PEERS).unwrap_or_default(), index, block, grid }))
    }

    /// What [`Self::from_variables`] reads. A launcher's own tasks need no list of peers.
    pub fn variables(&self) -> [(&'static str, String); 4] {
        let per_slice = Shape(self.grid).len();
        let bounds = |[x, y, z]: [u32; 3]| format!("{x},{y},{z}");
        [
            (BLOCK, bounds(self.block)),
            (GRID, bounds(self.grid)),
            (INDEX, (self.index % per_slice).to_string()),
            (SLICE, (self.index / per_slice).to_string()),
        ]
    }

    pub fn processes(&self) -> Processes {
        Processes::PerBlock(Shape(self.block))
    }

    /// How many tasks share `hardware`, which is [`Self::hardware`]'s.
    pub fn count(&self, hardware: &Hardware) -> u32 {
        Shape(self.grid).len() * hardware.slices()
    }

    /// The chips that this task and its peers open: all of `whole`, or a part of one slice.
    pub fn hardware(&self, whole: &Hardware) -> Result<Hardware> {
        let shape = Shape(std::array::from_fn(|axis| self.block[axis] * self.grid[axis]));
        let chips = shape.0.iter().map(|&extent| u64::from(extent)).product::<u64>();
        if chips > whole.chips_per_slice().into() {
            return Err(Error::invalid(format!(
                "{BLOCK} and {GRID} ask for {shape} chips, more than {whole} has"
            )));
        }
        let hardware = match shape == whole.shape() {
            true => whole.clone(),
            false => {
                let part: Hardware = format!("{}:{shape}", whole.generation().name()).parse()?;
                part.with_chip(whole.chip().clone())?
            }
        };
        if self.index >= self.count(&hardware) {
            return Err(Error::invalid(format!(
                "{SLICE} names a slice that {hardware} does not have"
            )));
        }
        Ok(hardware)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Option<Task>> {
        Task::from_variables(|name| {
            variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned())
        })
    }

    #[test]
    fn tasks_read_the_variables_that_they_write() {
        let hardware = "v4-32".parse::<Hardware>().unwrap().with_slices(2).unwrap();
        let tasks: Vec<_> = Task::all(&hardware, hardware.host_block()).collect();
        assert_eq!(tasks.len(), 8);
        for task in tasks {
            let variables = task.variables();
            let variables = variables.each_ref().map(|(name, value)| (*name, value.as_str()));
            assert_eq!(read(&variables), Ok(Some(task.clone())));
            assert_eq!(task.hardware(&hardware), Ok(hardware.clone()));
        }
    }

    #[test]
    fn visible_chips_give_a_process_a_part_of_its_host() {
        let task = read(&[("TPU_VISIBLE_CHIPS", "2,3")]).unwrap().unwrap();
        let part = task.hardware(&"v5e-8".parse().unwrap()).unwrap();
        assert_eq!((part.device_count(), task.count(&part)), (2, 1));
        assert_eq!(read(&[]), Ok(None));
    }

    #[test]
    fn impossible_variables_are_named() {
        let error = |variables| read(variables).unwrap_err().message;
        assert!(error(&[(BLOCK, "2,2")]).contains("three extents"));
        assert!(error(&[("TPU_VISIBLE_CHIPS", "0,x")]).contains("TPU_VISIBLE_CHIPS=0,x"));
        assert!(
            error(&[(BLOCK, "1,1,1"), (GRID, "2,2,1"), (INDEX, "4")]).contains("has 4 processes")
        );
        let task = read(&[(BLOCK, "2,2,1"), (GRID, "2,2,1")]).unwrap().unwrap();
        assert!(
            task.hardware(&"v5e-8".parse().unwrap())
                .unwrap_err()
                .message
                .contains("more than v5e-8")
        );
    }
}
