//! Writes the scheduled kernels out as a plan, with a summary of each and their totals.

use std::collections::BTreeMap;

use tpusim_core::{Action, Bytes, CollectiveKind, Count, Plan, Slot, Step, Tag, Transfer, Work};
use tpusim_ir::Module;

use crate::graph::{BlockId, Class, ENTRY, Event, Graph, Kernel, Node, Role};
use crate::partition::RAGGED_ALL_TO_ALL;
use crate::price::ROUGH;
use crate::schedule::issue_order;
use crate::{Cost, OpSummary, Unknown};

pub(crate) struct Emitted {
    pub plan: Plan,
    pub ops: Vec<OpSummary>,
    pub cost: Cost,
    pub assumptions: Vec<String>,
}

pub(crate) fn emit(graph: &Graph, module: &Module, unknowns: &[Unknown]) -> Emitted {
    let mut emitter =
        Emitter { graph, module, unknowns, ops: Vec::new(), cost: Cost::default(), live_bytes: 0 };
    let (mut steps, _) = emitter.block(ENTRY, 1.0);
    if steps.is_empty() {
        steps.push(Step::compute(
            emitter.tag(OpSummary::new(module, None, "launch", 1.0)),
            overhead(),
        ));
    }
    let assumptions = assumptions(module, &emitter.ops);
    Emitted { plan: Plan { steps }, ops: emitter.ops, cost: emitter.cost, assumptions }
}

struct Emitter<'a> {
    graph: &'a Graph,
    module: &'a Module,
    unknowns: &'a [Unknown],
    ops: Vec<OpSummary>,
    cost: Cost,
    /// What the blocks that are being written hold at this point.
    live_bytes: u64,
}

impl Emitter<'_> {
    /// The steps of a block that runs `count` times, and the waits for what it leaves in flight.
    fn block(&mut self, id: BlockId, count: f64) -> (Vec<Step>, Vec<Step>) {
        let block = &self.graph.blocks[id];
        let mut steps = Vec::with_capacity(block.order.len());
        let mut tags = vec![None; block.kernels.len()];
        let mut is_in_flight = vec![false; block.kernels.len()];
        let wait = |tag: Tag| Step { tag, action: Action::Wait(Slot(tag.0)) };
        let around = self.live_bytes;
        let (order, is_windowed) = issue_order(self.graph, block);
        for (position, event) in order.into_iter().enumerate() {
            self.live_bytes = around.saturating_add(block.held[position]);
            let (Event::Run(index) | Event::Wait(index)) = event;
            let kernel = &block.kernels[index];
            if kernel.class == Class::Free {
                self.cost.flops += kernel.flops * count;
                continue;
            }
            let work = self.graph.work(kernel);
            let tag = *tags[index].get_or_insert_with(|| self.summarize(kernel, &work, count));
            is_in_flight[index] = kernel.class == Class::Transfer && event == Event::Run(index);
            match &self.graph.nodes[kernel.hero].role {
                _ if event == Event::Wait(index) => steps.push(wait(tag)),
                Role::Transfer(movement) => {
                    let start =
                        if is_windowed[index] { Action::StartWindowed } else { Action::Start };
                    steps.push(Step { tag, action: start(Slot(tag.0), movement.transfer.clone()) });
                }
                Role::Loop { body, trips } => {
                    let times = match *trips {
                        Count::Fixed(trips) => trips,
                        Count::Bound(parameter) => self.unknowns[parameter.0 as usize].assumed,
                    };
                    self.ops[tag.0 as usize].count *= times as f64;
                    let (mut body, waits) = self.block(*body, count * times as f64);
                    body.push(Step::compute(tag, overhead()));
                    steps.push(Step { tag, action: Action::Loop { trips: *trips, body } });
                    steps.extend(waits);
                }
                Role::Branch { arms, selector } => {
                    let taken = self.unknowns[selector.0 as usize].assumed;
                    let arms = (0..).zip(arms).map(|(arm, &block)| {
                        self.block(block, if arm == taken { count } else { 0.0 }).0
                    });
                    steps.push(Step {
                        tag,
                        action: Action::Branch { selector: *selector, arms: arms.collect() },
                    });
                }
                Role::Untimed(_) => steps.push(Step::compute(tag, Work::default())),
                _ => steps.push(Step::compute(tag, work)),
            }
        }
        self.live_bytes = around;
        let left =
            tags.into_iter().zip(is_in_flight).filter_map(|(tag, is_left)| tag.filter(|_| is_left));
        (steps, left.map(wait).collect())
    }

    fn summarize(&mut self, kernel: &Kernel, work: &Work, count: f64) -> Tag {
        let node = &self.graph.nodes[kernel.hero];
        let mut summary =
            OpSummary::new(self.module, node.fusion.or(node.op), kind(node, self.module), count);
        match &node.role {
            Role::Transfer(movement) => {
                summary.crosses_slices = movement.route.crosses_slices;
                summary.sent_bytes = Bytes(movement.transfer.sent_bytes() as u64);
                (summary.axes, summary.reason) = (movement.route.axes.clone(), movement.reason);
            }
            Role::Untimed(_) => summary.timed = false,
            Role::Loop { .. } | Role::Branch { .. } => {}
            _ => (summary.flops, summary.hbm_bytes) = (kernel.flops, work.hbm_bytes),
        }
        let touched =
            || kernel.reads.iter().chain(&kernel.writes).map(|it| &self.graph.arrays[it.0]);
        let padded: f64 = touched().map(|array| array.bytes as f64).sum();
        let unpadded: f64 = touched().map(|array| array.unpadded_bytes() as f64).sum();
        summary.padding = (padded - unpadded) / padded.max(1.0);
        summary.tile = node.outputs.first().map(|&output| self.graph.arrays[output].ty.clone());
        (summary.mxu_flops, summary.live_bytes) = (work.mxu_flops, Bytes(self.live_bytes));
        let counted = [summary.flops, work.transcendentals, summary.hbm_bytes.0 as f64];
        let stated = node.op.and_then(|op| self.module.mosaics.get(&op)?.cost_estimate);
        let is_kernel = matches!(node.role, Role::Alone(crate::mosaic::KIND, _));
        let [flops, transcendentals, bytes] = stated.filter(|_| is_kernel).unwrap_or(counted);
        self.cost.flops += flops * count;
        self.cost.transcendentals += transcendentals * count;
        self.cost.bytes_accessed += bytes * count;
        self.cost.sent_bytes += summary.sent_bytes.0 as f64 * count;
        self.tag(summary)
    }

    fn tag(&mut self, summary: OpSummary) -> Tag {
        self.ops.push(summary);
        Tag(self.ops.len() as u32 - 1)
    }
}

impl OpSummary {
    fn new(module: &Module, op: Option<tpusim_ir::OpId>, kind: &'static str, count: f64) -> Self {
        let location = op.map(|op| module[op].location).unwrap_or_default();
        let (hbm_bytes, sent_bytes) = Default::default();
        Self {
            op,
            location,
            kind,
            count,
            flops: 0.0,
            hbm_bytes,
            sent_bytes,
            axes: None,
            crosses_slices: false,
            reason: None,
            timed: true,
            tile: None,
            mxu_flops: 0.0,
            padding: 0.0,
            live_bytes: Bytes(0),
        }
    }
}

/// What an empty program takes, and each trip of a loop.
fn overhead() -> Work {
    Work { kernels: 1.0, ..Work::default() }
}

/// The kind of the kernel that is named after `node`. These follow XProf's categories.
pub(crate) fn kind(node: &Node, module: &Module) -> &'static str {
    match &node.role {
        Role::Transfer(movement) => match movement.transfer {
            Transfer::Collective { kind: CollectiveKind::AllReduce, .. } => "all-reduce",
            Transfer::Collective { kind: CollectiveKind::AllGather, .. } => "all-gather",
            Transfer::Collective { kind: CollectiveKind::ReduceScatter, .. } => "reduce-scatter",
            Transfer::Collective { kind: CollectiveKind::Broadcast, .. } => "collective-broadcast",
            Transfer::Collective { .. } | Transfer::RaggedAllToAll { .. } => "all-to-all",
            Transfer::Permute { .. } => "collective-permute",
            Transfer::ToHost(_) => "to host",
            Transfer::FromHost(_) => "from host",
        },
        Role::Matmul => "matmul",
        Role::Gather => "gather",
        Role::Scatter => "scatter",
        Role::Alone(kind, _) => kind,
        Role::Untimed(_) => "not timed",
        Role::Loop { .. } => "while",
        Role::Branch { .. } => "conditional",
        _ if node.fusion.is_some() => "loop fusion",
        Role::Reduce if module.is_optimized => "reduce",
        Role::Map if module.is_optimized => "elementwise",
        Role::Map | Role::Reduce => "loop fusion",
        Role::Move | Role::Slice | Role::Update => "data formatting",
        Role::Allocate => "allocate",
        Role::View | Role::Barrier => "bitcast",
    }
}

fn assumptions(module: &Module, ops: &[OpSummary]) -> Vec<String> {
    let mut found = BTreeMap::new();
    for (summary, op) in ops.iter().filter_map(|summary| Some((summary, summary.op?))) {
        let remark = match (summary.kind, module[op].kind.name()) {
            _ if !summary.timed => "is not timed",
            (ROUGH, _) => "is timed from its algorithm, with no measurement to check it",
            (_, "chlo.ragged_dot") => "is timed with groups of equal size",
            (_, RAGGED_ALL_TO_ALL) => "is timed as sending its whole operand in equal parts",
            _ => continue,
        };
        found.entry((module[op].kind.name(), remark)).or_insert((op, 0)).1 += 1;
    }
    let sentence = |((_, remark), (op, places)): ((&str, &str), (_, usize))| match places {
        1 => format!("{} {remark}", module.describe(op)),
        _ => format!("{} {remark} (in {places} places)", module.describe(op)),
    };
    found.into_iter().map(sentence).collect()
}
