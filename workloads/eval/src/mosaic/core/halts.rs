//! Why a core halts or cannot go on, in messages that say where it is.

use itertools::Itertools;
use tpusim_ir::mosaic::{Origin, Space};

use super::Core;
use crate::error::{Error, ErrorKind, Result};
use crate::mosaic::memory::View;

impl Core<'_> {
    pub(super) fn check(&self, view: &View, access: &str) -> Result<()> {
        if view.is_outside() { Err(self.out_of_bounds(view.memory, access)) } else { Ok(()) }
    }

    pub(in crate::mosaic) fn out_of_bounds(&self, memory: usize, access: &str) -> Error {
        let name = self.kernel.describe(memory);
        self.halted(format!("Out-of-bounds access: {access} of {name} at step {:?}", self.step()))
    }

    pub(super) fn halted(&self, cause: String) -> Error {
        let (name, place) = (&self.kernel.name, self.place());
        let message = format!("Core halted unexpectedly. {cause}, in the kernel {name} on {place}");
        Error::new(ErrorKind::Internal, message)
    }

    pub(in crate::mosaic) fn describe_wait(&self) -> String {
        let instruction = self.frames.last().and_then(|frame| frame.code.get(frame.next));
        let wait = instruction.and_then(|it| self.awaited(it).ok()?).map(|(view, amount)| {
            let semaphore = self.semaphore(view.memory, view.layout.offset as usize);
            format!("{amount} on {semaphore}, which has {}", self.count(&view).unwrap_or(0))
        });
        format!("{} waits at step {:?} for {}", self.place(), self.step(), wait.unwrap_or_default())
    }

    pub(in crate::mosaic) fn check_semaphores(&self) -> Result<()> {
        for (index, memory) in self.kernel.memories.iter().enumerate() {
            if memory.space == Space::Semaphore && matches!(memory.origin, Origin::Scratch { .. }) {
                let counts = self.memories[index].lock().integers();
                if let Some((element, count)) = counts.into_iter().find_position(|&it| it != 0) {
                    let semaphore = self.semaphore(index, element);
                    return Err(self.halted(format!(
                        "Semaphore has a nonzero value upon exit from a Mosaic kernel: {semaphore} has {count}"
                    )));
                }
            }
        }
        Ok(())
    }

    fn semaphore(&self, memory: usize, element: usize) -> String {
        format!("semaphore {element} of {}", self.kernel.describe(memory))
    }

    fn step(&self) -> Vec<i64> {
        self.kernel.grid.iter().filter_map(|axis| self.integer(axis.index).ok()).collect()
    }

    fn place(&self) -> String {
        match self.kernel.has_effects && self.device.memories.len() > 1 {
            true => format!("core {} of device {}", self.index, self.device.number),
            false => format!("device {}", self.device.number),
        }
    }
}
