//! For which events of its block each buffer is held.

use itertools::izip;
use tpusim_ir::SecondaryMap;

use crate::graph::{ArrayId, BlockId, Class, ENTRY, Event, Graph, Role};

/// A buffer, and the first and last events of its block that it is held for. In a loop, one that is
/// left for the next trip ends before it begins.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub buffer: ArrayId,
    pub from: usize,
    pub to: usize,
    /// Only kernels that compute touch it.
    pub is_private: bool,
}

impl Life {
    pub fn covers(&self, event: usize) -> bool {
        if self.from <= self.to {
            (self.from..=self.to).contains(&event)
        } else {
            event <= self.to || event >= self.from
        }
    }
}

/// What one block does with a buffer.
#[derive(Clone, Copy, Default)]
pub(super) struct Use {
    /// Its place among the block's lives, if the block makes it.
    life: Option<u32>,
    last_read: usize,
}

pub(super) fn lives(
    graph: &Graph,
    id: BlockId,
    aliases: &[Option<usize>],
    uses: &mut SecondaryMap<ArrayId, Use>,
) -> Vec<Life> {
    let (block, mut lives) = (&graph.blocks[id], Vec::<Life>::new());
    let buffer = |array: ArrayId| graph.arrays[array].buffer;
    let is_own = |buffer: ArrayId| {
        graph.arrays[buffer].block == id && graph.arrays[buffer].producer.is_some()
    };
    let mut starts = vec![0; block.kernels.len()];
    for (position, &event) in block.order.iter().enumerate() {
        if let Event::Run(index) = event {
            starts[index] = position;
        }
    }
    // The program's own order meets each buffer where it is made.
    for (kernel, &from) in izip!(&block.kernels, &starts) {
        for buffer in
            kernel.writes.iter().map(|write| buffer(write.0)).filter(|&buffer| is_own(buffer))
        {
            if uses[buffer].life.is_none() {
                uses[buffer].life = Some(lives.len() as u32);
                lives.push(Life { buffer, from, to: from, is_private: true });
            }
        }
    }
    for (position, &(Event::Run(index) | Event::Wait(index))) in block.order.iter().enumerate() {
        let kernel = &block.kernels[index];
        for buffer in kernel.reads.iter().chain(&kernel.writes).map(|touched| buffer(touched.0)) {
            uses[buffer].last_read = position;
            if let Some(life) =
                uses[buffer].life.filter(|_| is_own(buffer)).map(|life| &mut lives[life as usize])
            {
                life.is_private &= !matches!(kernel.class, Class::Transfer | Class::Control);
                life.to =
                    if position < life.from || life.to >= life.from { position } else { life.to };
            }
        }
    }
    double_early_fetches(graph, &mut lives, uses);
    hold_results(graph, id, aliases, &mut lives, uses);
    lives
}

/// A fetch for the next trip that starts while this trip still reads its own needs two buffers.
fn double_early_fetches(graph: &Graph, lives: &mut Vec<Life>, uses: &SecondaryMap<ArrayId, Use>) {
    for index in 0..lives.len() {
        let life = lives[index];
        let (producer, last_read) =
            (graph.arrays[life.buffer].producer, uses[life.buffer].last_read);
        if life.to < life.from
            && last_read > life.from
            && producer.is_some_and(|node| matches!(graph.nodes[node].role, Role::Transfer(_)))
        {
            lives.push(Life { from: life.to + 1, to: last_read, ..life });
        }
    }
}

/// A result lives to the end of its block. It is made in memory that is counted elsewhere, unless
/// there is none or that is still in use.
fn hold_results(
    graph: &Graph,
    id: BlockId,
    aliases: &[Option<usize>],
    lives: &mut [Life],
    uses: &SecondaryMap<ArrayId, Use>,
) {
    let block = &graph.blocks[id];
    let mut is_donated_to = vec![false; block.results.len()];
    if id == ENTRY {
        aliases.iter().flatten().for_each(|&result| is_donated_to[result] = true);
    }
    for (index, &result) in block.results.iter().enumerate() {
        let Some(life) = life_of(graph, id, result, uses) else { continue };
        let life = &mut lives[life];
        let has_home = match block.parameters.get(index) {
            _ if id == ENTRY => is_donated_to[index],
            Some(&parameter) => uses[parameter].last_read <= life.from,
            None => true,
        };
        (life.to, life.is_private) = (block.order.len(), false);
        life.from = if has_home { life.to } else { life.from };
    }
}

/// A loop writes over an input of the same type that it is the last to read.
pub(super) fn reuse_inputs(
    graph: &Graph,
    id: BlockId,
    lives: &mut [Life],
    uses: &SecondaryMap<ArrayId, Use>,
) {
    let block = &graph.blocks[id];
    let life_of = |array: ArrayId| life_of(graph, id, array, uses);
    for (position, event) in block.order.iter().enumerate() {
        let &Event::Run(index) = event else { continue };
        let kernel = &block.kernels[index];
        if kernel.class != Class::Loop || kernel.writes.len() * kernel.reads.len() > 256 {
            continue;
        }
        for &(output, _) in &kernel.writes {
            let is_new = life_of(output).is_some_and(|life| lives[life].from == position);
            let alike = kernel
                .reads
                .iter()
                .filter(|read| is_new && graph.arrays[read.0].ty == graph.arrays[output].ty);
            let dying = alike
                .filter_map(|read| life_of(read.0))
                .find(|&life| lives[life].to == position && lives[life].from < position);
            dying.into_iter().for_each(|life| lives[life].to -= 1);
        }
    }
}

/// The place among a block's lives of the buffer that an array is in, if the block makes it.
fn life_of(
    graph: &Graph,
    id: BlockId,
    array: ArrayId,
    uses: &SecondaryMap<ArrayId, Use>,
) -> Option<usize> {
    let buffer = graph.arrays[array].buffer;
    uses[buffer].life.filter(|_| graph.arrays[buffer].block == id).map(|life| life as usize)
}
