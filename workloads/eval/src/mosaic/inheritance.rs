//! The scratch that a thread cannot know, because only steps before its own can have set it.

use tpusim_ir::mosaic::{Mosaic, Origin};

use super::memory::View;

/// For each memory, whether each element is inherited; empty once none is.
pub(super) struct Inheritance(Vec<Vec<bool>>);

impl Inheritance {
    pub(super) fn new(kernel: &Mosaic, follows_others: bool) -> Self {
        let flags = kernel.memories.iter().map(|memory| match memory.origin {
            Origin::Scratch { .. } if follows_others => vec![true; memory.ty.element_count()],
            _ => Vec::new(),
        });
        Self(flags.collect())
    }

    pub(super) fn reaches(&self, view: &View) -> bool {
        let flags = &self.0[view.memory];
        !flags.is_empty()
            && view.offsets().is_none_or(|offsets| offsets.iter().any(|&it| flags[it as usize]))
    }

    pub(super) fn overwrite(&mut self, view: &View) {
        let flags = &mut self.0[view.memory];
        if !flags.is_empty() {
            view.offsets().into_iter().flatten().for_each(|it| flags[it as usize] = false);
            if !flags.contains(&true) {
                flags.clear();
            }
        }
    }
}
