//! The blocks that the pipeline copies in and out around each step of a grid.
//!
//! A block is copied only when its index changes, so an output gathers over successive steps.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tpusim_ir::mosaic::{Origin, Window};

use super::core::Core;
use super::memory::{assign, uninitialized};
use super::{Device, Launch};
use crate::error::Result;
use crate::tensor::Layout;

pub(super) type BlockIndex = SmallVec<[i64; 4]>;

impl<'a> Core<'a> {
    fn windows(&self) -> impl Iterator<Item = (usize, &'a Window, bool)> + use<'a> {
        self.kernel.memories.iter().enumerate().filter_map(|(index, memory)| {
            Some((index, memory.window.as_ref()?, matches!(memory.origin, Origin::Result(_))))
        })
    }

    /// Brings each window to the current step's block.
    pub(super) fn move_windows(&mut self) -> Result<()> {
        for (memory, window, is_output) in self.windows() {
            let index = self.block_index(window)?;
            if self.blocks[memory].as_ref() == Some(&index) {
                continue;
            }
            self.put_back(memory)?;
            let ty = &self.kernel.memories[memory].ty;
            let [in_array, in_block] = self.overlap(memory, &index)?;
            let mut block = self.memories[memory].lock();
            let is_read = !is_output || window.is_restored;
            if !is_read || in_block.dims[..] != ty.dims[..] {
                *block = uninitialized(ty)?;
            }
            if let Some(array) = self.device.arrays[memory].as_ref().filter(|_| is_read) {
                let array = array.lock().clone();
                let offset = array.layout.offset + in_array.offset;
                assign(
                    &mut block,
                    in_block,
                    &array.view(|it| *it = Layout { offset, ..in_array }),
                )?;
            }
            self.blocks[memory] = Some(index);
        }
        Ok(())
    }

    /// Writes an output's block to its array, if it holds one.
    pub(super) fn put_back(&mut self, memory: usize) -> Result<()> {
        let is_output = matches!(self.kernel.memories[memory].origin, Origin::Result(_));
        let (Some(index), Some(array), true) =
            (self.blocks[memory].take(), &self.device.arrays[memory], is_output)
        else {
            return Ok(());
        };
        let [in_array, in_block] = self.overlap(memory, &index)?;
        let block = self.memories[memory].lock().clone().view(|layout| *layout = in_block);
        assign(&mut array.lock(), in_array, &block)
    }

    /// Where the part of a block that is inside its array lies in each of the two.
    fn overlap(&self, memory: usize, index: &[i64]) -> Result<[Layout; 2]> {
        let declared = &self.kernel.memories[memory];
        let padding = declared.window.as_ref().and_then(|window| window.padding.as_ref());
        let array = self.device.arrays[memory].as_ref().expect("a window is on an array");
        let mut in_array = Layout::row_major(array.lock().dims());
        let mut in_block = Layout::row_major(&declared.ty.dims);
        for (dim, (&place, &size)) in index.iter().zip(&declared.ty.dims).enumerate() {
            let (size, extent) = (size as i64, in_array.dims[dim] as i64);
            let start = padding.map_or(place.saturating_mul(size), |low| place - low[dim] as i64);
            if place < 0 || (padding.is_none() && start >= extent && extent > 0) {
                return Err(self.out_of_bounds(memory, &format!("block {index:?}")));
            }
            let (first, end) = (start.clamp(0, extent), (start + size).clamp(0, extent));
            in_array.slice(dim, first as usize, (end - first) as usize, 1);
            in_block.slice(dim, (first - start).clamp(0, size) as usize, (end - first) as usize, 1);
        }
        Ok([in_array, in_block])
    }
}

/// Whether each share of the steps writes blocks of its own. One core runs any grid in order, so
/// a kernel that wrongly calls its steps independent works there, and must work here.
pub(super) fn are_apart(launch: &Launch, device: &Device, shares: &[Range<usize>]) -> Result<bool> {
    let mut core = Core::new(launch, device, 0, 0..0);
    let is_whole = |it: &tpusim_ir::mosaic::Memory| {
        matches!(it.origin, Origin::Result(_))
            && it.window.as_ref().is_none_or(|it| it.padding.is_some())
    };
    if core.kernel.memories.iter().any(is_whole) {
        return Ok(false);
    }
    let mut writers = FxHashMap::default();
    for (share, steps) in shares.iter().enumerate() {
        for step in steps.clone() {
            core.go_to(step);
            for (memory, window, _) in core.windows().filter(|window| window.2) {
                if *writers.entry((memory, core.block_index(window)?)).or_insert(share) != share {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}
