//! Times a kernel by running only its integers: which steps do what, and which blocks move.
//!
//! A large grid is sampled, and a long loop is extrapolated. A branch on unknown data counts half
//! each way, and a loop with an unknown end runs once.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tpusim_core::ChipSpec;
use tpusim_ir::mosaic::{Access, Instruction, Mosaic, Order, Register, Space};
use tpusim_ir::{DType, Dims};

use crate::price::Load;

/// The elements of each operand that steers a kernel, where they are known.
pub(super) type Steering = Vec<Option<Vec<i64>>>;

const MOST_STEPS: usize = 1024;
/// Of an axis that is not the only one to be sampled.
const MOST_INDICES: usize = 32;
/// A table of bytes is a block mask: skipped, partly masked or whole. Unknown, it holds each in turn,
/// which is close to what a causal mask over a few blocks does.
const BLOCK_STATES: i64 = 3;
/// Instructions after which loops are cut short.
const FUEL: u64 = 4_000_000;

#[derive(Default)]
pub(super) struct Walked {
    pub load: Load,
    pub seconds: f64,
    pub is_guessed: bool,
}

#[derive(Clone)]
enum Held {
    Unknown,
    Integer(i64),
    View(View),
}

#[derive(Clone)]
struct View {
    memory: usize,
    dtype: DType,
    offset: Option<i64>,
    /// Each dimension's extent and stride.
    dims: SmallVec<[(i64, i64); 4]>,
}

struct Walker<'a> {
    kernel: &'a Mosaic,
    loads: &'a [Load],
    registers: Vec<Held>,
    /// The known words of SMEM, by memory and offset.
    words: FxHashMap<(usize, i64), i64>,
    /// Of the current step.
    load: Load,
    is_guessed: bool,
    /// How many branches on unknown data enclose the current instruction.
    doubts: u32,
    fuel: u64,
    steps_walked: i64,
}

pub(super) fn walk(
    kernel: &Mosaic,
    steering: &Steering,
    loads: &[Load],
    chip: &ChipSpec,
) -> Walked {
    let mut walker = Walker::new(kernel, steering, loads);
    // An extent that is not known is as large as the tables that it indexes allow.
    let tables = kernel.memories[..kernel.prefetched].iter().map(|it| it.ty.element_count());
    let longest = tables.max().unwrap_or(1) as i64;
    let grid = kernel.extents(|index| {
        let known = steering[index].as_ref().and_then(|values| values.first().copied());
        walker.is_guessed |= known.is_none();
        known.unwrap_or(longest)
    });
    for (axis, &extent) in kernel.grid.iter().zip(&grid) {
        walker.registers[axis.bound] = Held::Integer(extent as i64);
    }
    let shared = kernel.grid.iter().zip(&grid).filter(|(axis, _)| axis.order != Order::Arbitrary);
    let independent = shared.fold(1, |steps: usize, (_, &extent)| steps.saturating_mul(extent));
    let cores = f64::from(chip.cores_per_device());
    let busy_cores = independent as f64 / (independent as f64 / cores).ceil().max(1.0);

    let (mut walked, mut first_bytes) = (Walked::default(), None);
    for (step, weight) in samples(&grid) {
        let load = walker.step(&step, &grid);
        walked.load.add(&load, weight);
        walked.seconds += weight * load.step_seconds(chip, busy_cores);
        first_bytes.get_or_insert(load.hbm_bytes);
    }
    // Nothing hides the first blocks' arrival, or the last ones' departure.
    let ends = first_bytes.filter(|_| !kernel.has_effects).unwrap_or(0.0);
    walked.seconds += ends / chip.device_hbm_bandwidth().0;
    Walked { is_guessed: walker.is_guessed, ..walked }
}

/// Steps of a grid, each with the number that it stands for. An axis keeps its ends, which differ.
fn samples(grid: &[usize]) -> impl Iterator<Item = (Dims, f64)> {
    let mut room = MOST_STEPS;
    let axis = |(dim, &extent): (usize, &usize)| {
        let is_last = grid[..dim].iter().all(|&outer| outer == 1);
        let count = if is_last { room } else { room.min(MOST_INDICES) }.max(3).min(extent);
        room /= count.max(1);
        if count == extent {
            return (0..extent).map(|index| (index, 1.0)).collect_vec();
        }
        let weight = (extent - 2) as f64 / (count - 2) as f64;
        let inner = (0..count - 2).map(|it| (1 + ((it as f64 + 0.5) * weight) as usize, weight));
        [(0, 1.0)].into_iter().chain(inner).chain([(extent - 1, 1.0)]).collect_vec()
    };
    let axes = grid.iter().enumerate().rev().map(axis).collect_vec();
    axes.into_iter()
        .rev()
        .multi_cartesian_product()
        .map(|step| (step.iter().map(|it| it.0).collect(), step.iter().map(|it| it.1).product()))
}

impl<'a> Walker<'a> {
    fn new(kernel: &'a Mosaic, steering: &Steering, loads: &'a [Load]) -> Self {
        let mut registers = vec![Held::Unknown; kernel.register_count];
        kernel.constants.iter().for_each(|&(it, value)| registers[it] = Held::Integer(value));
        for (index, memory) in kernel.memories.iter().enumerate() {
            let dims = row_major(&memory.ty.dims);
            let view = View { memory: index, dtype: memory.ty.dtype, offset: Some(0), dims };
            registers[memory.register] = Held::View(view);
        }
        let tables = steering[steering.len() - kernel.prefetched..].iter().enumerate();
        let words = tables.flat_map(|(memory, values)| {
            (0..).zip(values.iter().flatten()).map(move |(offset, &it)| ((memory, offset), it))
        });
        let (words, load) = (words.collect(), Load::default());
        Self {
            kernel,
            loads,
            registers,
            words,
            load,
            is_guessed: false,
            doubts: 0,
            fuel: FUEL,
            steps_walked: 0,
        }
    }

    fn step(&mut self, step: &Dims, grid: &[usize]) -> Load {
        let mut previous = step.clone();
        let carry = previous.iter().rposition(|&index| index > 0).inspect(|&dim| {
            previous[dim] -= 1;
            (dim + 1..grid.len()).for_each(|inner| previous[inner] = grid[inner] - 1);
        });
        let before = carry.map(|_| self.blocks(&previous));
        let now = self.blocks(step);
        (self.load, self.steps_walked) = (Load::default(), self.steps_walked + 1);
        for (index, memory) in self.kernel.memories.iter().enumerate() {
            let has_moved = before.as_ref().is_none_or(|before| {
                memory.window.is_some() && (now[index].is_none() || now[index] != before[index])
            });
            let is_staged = memory.space != Space::Hbm
                && !matches!(memory.origin, tpusim_ir::mosaic::Origin::Scratch { .. });
            if has_moved && is_staged {
                let ways = 1 + usize::from(memory.window.as_ref().is_some_and(|it| it.is_restored));
                self.load.hbm_bytes +=
                    (ways * memory.ty.element_count() * memory.ty.dtype.bits() / 8) as f64;
            }
        }
        self.run(&self.kernel.body, 1.0);
        self.load
    }

    /// Goes to a step, and returns each window's block there.
    fn blocks(&mut self, step: &[usize]) -> Vec<Option<SmallVec<[i64; 4]>>> {
        for (axis, &index) in self.kernel.grid.iter().zip(step) {
            self.registers[axis.index] = Held::Integer(index as i64);
        }
        let kernel = self.kernel;
        let block = |memory: &tpusim_ir::mosaic::Memory| {
            let window = memory.window.as_ref()?;
            self.run(&window.index_map, 0.0);
            window.indices.iter().map(|&register| self.integer(register)).collect()
        };
        kernel.memories.iter().map(block).collect()
    }

    /// Adds the code's load `weight` times. Returns whether a loop with this body goes on, if known.
    fn run(&mut self, code: &[Instruction], weight: f64) -> Option<bool> {
        let mut goes_on = Some(true);
        self.fuel = self.fuel.saturating_sub(code.len() as u64);
        for instruction in code {
            match instruction {
                Instruction::ExitUnless(condition) => match self.integer(*condition) {
                    Some(0) => return Some(false),
                    Some(_) => {}
                    None => (goes_on, self.is_guessed) = (None, true),
                },
                Instruction::If { condition, arms } => self.branch(*condition, arms, weight),
                Instruction::Loop { body, counter } => self.repeat(body, *counter, weight),
                other => self.execute(other, weight),
            }
        }
        goes_on
    }

    fn branch(&mut self, condition: Register, arms: &[Vec<Instruction>; 2], weight: f64) {
        if let Some(value) = self.integer(condition) {
            self.run(&arms[usize::from(value == 0)], weight);
            return;
        }
        (self.is_guessed, self.doubts) = (true, self.doubts + 1);
        for arm in arms {
            self.run(arm, weight / 2.0);
            if let Some(Instruction::Move(results)) = arm.last() {
                let numbers = results.iter().map(|pair| pair.0);
                numbers.for_each(|it| self.set(it, None));
            }
        }
        self.doubts -= 1;
    }

    fn repeat(&mut self, body: &[Instruction], counter: Option<[Register; 3]>, weight: f64) {
        while self.run(body, weight) == Some(true) {
            if self.fuel == 0 {
                let left = counter.and_then(|registers| {
                    let [index, bound, step] = registers.map(|it| self.integer(it));
                    Some(((bound? - index?) as f64 / step?.max(1) as f64).ceil().max(0.0))
                });
                self.is_guessed |= left.is_none();
                self.run(body, weight * left.unwrap_or(0.0));
                return;
            }
        }
    }

    fn execute(&mut self, instruction: &Instruction, weight: f64) {
        match instruction {
            &Instruction::Scalar { to, op, operands, bits } => {
                use tpusim_ir::mosaic::ScalarOp::AndI;
                let value = match (op, operands.map(|it| self.integer(it))) {
                    (_, [Some(a), Some(b), Some(c)]) => Some(op.apply([a, b, c], bits)),
                    (AndI, [Some(0), ..] | [_, Some(0), _]) => Some(0),
                    _ => None,
                };
                self.set(to, value);
            }
            Instruction::Compute { computation, .. } => {
                self.load.add(&self.loads[*computation], weight)
            }
            Instruction::Move(pairs) => {
                let values = pairs.iter().map(|pair| self.registers[pair.1].clone()).collect_vec();
                pairs.iter().zip(values).for_each(|(pair, value)| self.registers[pair.0] = value);
            }
            Instruction::Slice { to, from, starts, sizes } => {
                self.derive(*to, *from, |this, view| {
                    view.offset = this.offset(view, starts);
                    for (dim, &size) in view.dims.iter_mut().zip(sizes) {
                        this.is_guessed |= this.integer(size).is_none();
                        dim.0 = this.integer(size).unwrap_or(dim.0);
                    }
                })
            }
            Instruction::Squeeze { to, from, kept } => self.derive(*to, *from, |_, view| {
                view.dims = kept.iter().filter_map(|&dim| view.dims.get(dim).copied()).collect();
            }),
            Instruction::Reinterpret { to, from, ty, .. } => self.derive(*to, *from, |_, view| {
                (view.dtype, view.dims, view.offset) = (ty.dtype, row_major(&ty.dims), None);
            }),
            Instruction::Load { to, ty, at } if ty.rank() == 0 => {
                let mut value = self.word(at).and_then(|word| self.words.get(&word).copied());
                if value.is_none() && ty.dtype == DType::S8 && weight > 0.0 {
                    (value, self.is_guessed) = (Some(self.steps_walked % BLOCK_STATES), true);
                }
                self.set(*to, value);
            }
            Instruction::Store { value, ty, at } if ty.rank() == 0 => {
                match (self.word(at), self.integer(*value).filter(|_| self.doubts == 0)) {
                    (Some(word), Some(value)) => _ = self.words.insert(word, value),
                    (Some(word), None) => _ = self.words.remove(&word),
                    (None, _) => {}
                }
            }
            Instruction::Copy { source, target, peer, .. } => {
                let views = [source, target].map(|&it| self.view(it));
                let bytes = views[1].map_or(0.0, |view| {
                    view.dims.iter().map(|dim| dim.0 as f64).product::<f64>()
                        * view.dtype.bits() as f64
                        / 8.0
                });
                let in_hbm = views
                    .iter()
                    .flatten()
                    .filter(|it| self.kernel.memories[it.memory].space == Space::Hbm);
                self.load.hbm_bytes += weight * bytes * in_hbm.count() as f64;
                self.load.sent_bytes += weight * bytes * f64::from(peer.device.is_some());
            }
            Instruction::Delay(nanoseconds) => {
                let known = self.integer(*nanoseconds);
                self.is_guessed |= known.is_none();
                self.load.delay_seconds += weight * known.unwrap_or(0).max(0) as f64 * 1e-9;
            }
            // Every device takes about as long as the first.
            Instruction::DeviceId(to) => self.set(*to, Some(0)),
            _ => {}
        }
    }

    fn derive(&mut self, to: Register, from: Register, change: impl FnOnce(&mut Self, &mut View)) {
        if let Some(mut view) = self.view(from).cloned() {
            change(self, &mut view);
            self.registers[to] = Held::View(view);
        }
    }

    fn word(&self, at: &Access) -> Option<(usize, i64)> {
        let view =
            self.view(at.view).filter(|it| self.kernel.memories[it.memory].space == Space::Smem)?;
        Some((view.memory, self.offset(view, &at.starts)?))
    }

    fn offset(&self, view: &View, starts: &[Register]) -> Option<i64> {
        starts.iter().zip(&view.dims).try_fold(view.offset?, |offset, (&start, dim)| {
            offset.checked_add(self.integer(start)?.checked_mul(dim.1)?)
        })
    }

    fn set(&mut self, register: Register, value: Option<i64>) {
        self.registers[register] = value.map_or(Held::Unknown, Held::Integer);
    }

    fn integer(&self, register: Register) -> Option<i64> {
        if let Held::Integer(value) = self.registers[register] { Some(value) } else { None }
    }

    fn view(&self, register: Register) -> Option<&View> {
        if let Held::View(view) = &self.registers[register] { Some(view) } else { None }
    }
}

fn row_major(dims: &[usize]) -> SmallVec<[(i64, i64); 4]> {
    let stride = |dim: usize| dims[dim + 1..].iter().product::<usize>() as i64;
    dims.iter().enumerate().map(|(dim, &extent)| (extent as i64, stride(dim))).collect()
}
