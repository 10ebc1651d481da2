//! Removes dead steps, and finds where each value dies.

use rustc_hash::FxHashSet;

use super::{Block, Op, Slot, Slots};

/// Drops the steps that no result needs, and records each block's captures.
pub(super) fn prune(block: &mut Block) {
    let mut live: FxHashSet<Slot> = block.results.iter().map(|result| result.slot).collect();
    block.steps.reverse();
    block.steps.retain_mut(|step| {
        let used = step.outputs.iter().filter(|output| live.remove(output)).count();
        let needed = used > 0 || step.op.is_pinned();
        if needed {
            step.blocks.iter_mut().for_each(prune);
            live.extend(step.reads());
        }
        needed
    });
    block.steps.reverse();
    block.parameters.iter().for_each(|parameter| _ = live.remove(parameter));
    block.captures = live.into_iter().collect();
    block.captures.sort_unstable();
}

/// `owned` are the values of enclosing blocks that die in this one.
pub(super) fn mark_last_uses(block: &mut Block, owned: &[Slot]) {
    // A borrowed value counts as read after the block's end.
    let mut live: FxHashSet<Slot> = block.captures.iter().copied().collect();
    owned.iter().for_each(|slot| _ = live.remove(slot));
    for result in block.results.iter_mut().rev() {
        result.last = live.insert(result.slot);
    }
    for step in block.steps.iter_mut().rev() {
        let dying: Slots = step.captures().filter(|&slot| live.insert(slot)).collect();
        // Only a branch runs at most once, so only a branch can be given a value for good.
        let given = if matches!(step.op, Op::Case) { &dying[..] } else { &[] };
        step.blocks.iter_mut().for_each(|inner| mark_last_uses(inner, given));
        for input in step.inputs.iter_mut().rev() {
            input.last = live.insert(input.slot);
        }
        step.dead = dying;
        step.dead.extend(step.outputs.iter().copied().filter(|output| !live.remove(output)));
    }
    block.unused =
        block.parameters.iter().chain(owned).copied().filter(|slot| !live.contains(slot)).collect();
}
