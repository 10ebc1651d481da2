//! Runs a Pallas kernel on each core that it is launched on.
//!
//! A core runs until it reaches another or must wait, and then the next has its turn, so cores keep
//! in step without threads. A copy is done at once: a correct kernel cannot tell.

mod core;
mod inheritance;
mod memory;
mod windows;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use itertools::Itertools;
use tpusim_ir::mosaic::{Mosaic, Order, Origin, Space};
use tpusim_ir::{Dims, TensorType};

use self::core::{Core, Pause};
use self::memory::{Cell, cell, uninitialized};
use crate::cpu::threads::{for_each_task, thread_count};
use crate::error::{Error, ErrorKind, Result};
use crate::executable::Executable;
use crate::options::Options;
use crate::run::Call;
use crate::tensor::{Sizes, Tensor, common_lanes};

/// Below this many elements of blocks in all, a second thread costs more than it gains.
const SHARED_ELEMENTS: usize = 1 << 18;

pub(crate) struct Prepared {
    kernel: Arc<Mosaic>,
    computations: Vec<Executable>,
    /// Pairs of a result and the operand whose array it takes.
    aliases: Vec<(usize, usize)>,
    results: Vec<TensorType>,
}

/// What the cores of one launch share.
struct Launch<'a> {
    prepared: &'a Prepared,
    interrupt: &'a AtomicBool,
    devices: Vec<Device>,
}

struct Device {
    number: usize,
    grid: Dims,
    /// By memory: the array in HBM that it is, or that it is a window on.
    arrays: Vec<Option<Cell>>,
    /// By core, then by memory.
    memories: Vec<Vec<Cell>>,
}

impl Prepared {
    pub(crate) fn new(
        kernel: Arc<Mosaic>,
        aliases: &[(usize, usize)],
        results: &[TensorType],
        options: Options,
    ) -> Result<Self> {
        let options = Options { shapes_only: false, ..options };
        let computations = kernel.computations.iter().map(|module| {
            let [parameters, results] =
                [&module.parameters, &module.results].map(|it| vec![None; it.len()]);
            Executable::prepare(module.clone(), &parameters, &results, options)
        });
        let computations = computations.try_collect()?;
        Ok(Self { kernel, computations, aliases: aliases.to_vec(), results: results.to_vec() })
    }

    pub(crate) fn run(&self, call: &mut Call) -> Result<()> {
        let is_per_device = self.kernel.is_per_device || call.active_devices().is_some();
        let lanes: Sizes =
            if is_per_device { call.grid().into() } else { common_lanes(call.operands.iter()) };
        let (count, active) = (lanes.iter().product::<usize>(), call.active_devices());
        let mut devices = Vec::new();
        for number in (0..count).filter(|&it| active.as_ref().is_none_or(|active| active[it])) {
            let operands = call.operands.iter().map(|it| it.lane(&lanes, number)).collect_vec();
            devices.push(self.device(number, &operands)?);
        }
        // An aliased operand can now be written in place.
        call.operands.clear();
        let mut launch = Launch { prepared: self, interrupt: call.interrupt(), devices };
        if self.kernel.has_effects {
            launch.run_in_turn()?
        } else {
            launch.run_apart()?
        }

        for (index, ty) in self.results.iter().enumerate() {
            let is_result = |it: &tpusim_ir::mosaic::Memory| it.origin == Origin::Result(index);
            let memory = self.kernel.memories.iter().position(is_result);
            let of_lane = |number| {
                let device = launch.device(number);
                match memory.zip(device).and_then(|(it, device)| device.arrays[it].as_ref()) {
                    Some(array) => array.lock().clone().reshape(&ty.dims).map(|it| retyped(it, ty)),
                    None => uninitialized(ty),
                }
            };
            call.results.push(if count == 1 {
                of_lane(0)?
            } else {
                Tensor::stack(&lanes, of_lane)?
            });
        }
        Ok(())
    }

    fn device(&self, number: usize, operands: &[Tensor]) -> Result<Device> {
        let memories = &self.kernel.memories;
        let mut arrays = Vec::<Option<Cell>>::new();
        for (index, memory) in memories.iter().enumerate() {
            let array = match memory.origin {
                Origin::Operand(operand) => operands[operand].clone(),
                Origin::Result(result) => {
                    let alias =
                        self.aliases.iter().find(|pair| pair.0 == result).map(|pair| pair.1);
                    let is_same = |other: &tpusim_ir::mosaic::Memory| {
                        alias.map(Origin::Operand) == Some(other.origin)
                            && other.window.is_none()
                            && memory.window.is_none()
                    };
                    if let Some(other) = memories.iter().position(is_same) {
                        arrays.push(arrays[other].clone());
                        continue;
                    }
                    match alias.and_then(|operand| operands.get(operand)) {
                        Some(operand) => operand.clone(),
                        None if memory.space == Space::Semaphore => {
                            Tensor::zeros(self.results[result].dtype, &self.results[result].dims)?
                        }
                        None => uninitialized(&self.results[result])?,
                    }
                }
                Origin::Scratch { .. } | Origin::Barrier => {
                    arrays.push(None);
                    continue;
                }
            };
            let fits = match memory.window {
                Some(_) => array.dims().len() == memory.ty.rank(),
                None => array.layout.element_count() == memory.ty.element_count(),
            };
            if !fits || array.dtype.bits() != memory.ty.dtype.bits() {
                let (name, ty) =
                    (self.kernel.describe(index), TensorType::new(array.dtype, array.dims()));
                return Err(Error::unimplemented(format!(
                    "{name} of a kernel is a {ty}, which it takes as a {}",
                    memory.ty
                )));
            }
            arrays.push(Some(cell(retyped(array.into_row_major()?, &memory.ty))));
        }
        let extent = |index: usize| operands[index].integers().first().copied().unwrap_or(0);
        Ok(Device { number, grid: self.kernel.extents(extent), arrays, memories: Vec::new() })
    }
}

impl Device {
    /// Gives it one more core.
    fn add_core(&mut self, kernel: &Mosaic) -> Result<()> {
        let memories =
            kernel.memories.iter().zip(&self.arrays).map(|(memory, array)| match array {
                Some(array) if memory.window.is_none() => Ok(array.clone()),
                _ if memory.space == Space::Semaphore => {
                    Tensor::zeros(memory.ty.dtype, &memory.ty.dims)?.copy().map(cell)
                }
                _ => uninitialized(&memory.ty).map(cell),
            });
        self.memories.push(memories.try_collect()?);
        Ok(())
    }

    /// The steps of each of `count` cores, which share the grid's first axes.
    fn shares(&self, count: usize, axes: usize) -> Vec<Range<usize>> {
        let (outer, inner) = self.grid.split_at(axes);
        let [outer, inner] = [outer, inner].map(|it| it.iter().product::<usize>());
        (0..count).map(|it| outer * it / count * inner..outer * (it + 1) / count * inner).collect()
    }
}

impl Launch<'_> {
    fn device(&self, number: usize) -> Option<&Device> {
        let index = self.devices.binary_search_by_key(&number, |device| device.number);
        index.ok().map(|index| &self.devices[index])
    }

    /// For a kernel whose cores may wait for each other.
    fn run_in_turn(&mut self) -> Result<()> {
        let kernel = &self.prepared.kernel;
        let axes = kernel.grid.iter().take_while(|axis| axis.order == Order::CoreParallel).count();
        for device in &mut self.devices {
            (0..device.grid[..axes].iter().product()).try_for_each(|_| device.add_core(kernel))?;
        }
        let launch = &*self;
        let cores = launch.devices.iter().flat_map(|device| {
            let shares = device.shares(device.memories.len(), axes).into_iter().enumerate();
            shares.map(move |(index, steps)| Core::new(launch, device, index, steps))
        });
        let mut running = cores.collect_vec();
        let mut ended = Vec::new();
        while !running.is_empty() {
            let pauses: Vec<Pause> = running.iter_mut().map(Core::resume).try_collect()?;
            if pauses.iter().all(|pause| *pause == Pause::Blocked) {
                let waits = running.iter().take(8).map(Core::describe_wait).join("; ");
                let message = format!("the kernel {} can never end: {waits}", kernel.name);
                return Err(Error::new(ErrorKind::FailedPrecondition, message));
            }
            let mut pauses = pauses.into_iter();
            ended.extend(running.extract_if(.., |_| pauses.next() == Some(Pause::Ended)));
        }
        ended.iter().filter(|_| kernel.checks_semaphores).try_for_each(Core::check_semaphores)
    }

    /// For a kernel that only maps blocks to blocks. Steps that it calls independent are shared
    /// among threads, each with memories of its own.
    fn run_apart(&mut self) -> Result<()> {
        let kernel = &self.prepared.kernel;
        let axes = kernel.grid.iter().take_while(|axis| axis.order != Order::Arbitrary).count();
        let blocks = kernel.memories.iter().filter(|memory| memory.window.is_some());
        let elements: usize = blocks.map(|memory| memory.ty.element_count()).sum();
        for index in 0..self.devices.len() {
            let device = &mut self.devices[index];
            let is_large = device.grid.iter().fold(elements, |all, &it| all.saturating_mul(it))
                >= SHARED_ELEMENTS;
            let count = thread_count().min(device.grid[..axes].iter().product());
            let shares = device.shares(if is_large { count.max(1) } else { 1 }, axes);
            let steps = 0..device.grid.iter().product();
            shares.iter().try_for_each(|_| device.add_core(kernel))?;
            let device = &self.devices[index];
            let is_shared = shares.len() > 1 && windows::are_apart(self, device, &shares)?;
            if !(is_shared && self.run_shares(device, &shares)) {
                if is_shared {
                    // The first share has run, and left its memories changed.
                    self.devices[index].memories.clear();
                    self.devices[index].add_core(kernel)?;
                }
                Core::new(self, &self.devices[index], 0, steps).finish()?;
            }
            self.devices[index].memories.clear();
        }
        Ok(())
    }

    /// Says whether every share got to its end. One fails on a fault, or if it needs scratch that an
    /// earlier share sets. The device's arrays are then fit to run all steps again in order.
    fn run_shares(&self, device: &Device, shares: &[Range<usize>]) -> bool {
        let memories = &self.prepared.kernel.memories;
        let has_scratch = memories.iter().any(|it| matches!(it.origin, Origin::Scratch { .. }));
        // Without scratch a failure is a fault, which recurs whatever the arrays hold.
        let arrays = device.arrays.iter().flatten().filter(|_| has_scratch);
        let before = arrays.map(|array| (array, array.lock().clone())).collect_vec();
        let has_failed = AtomicBool::new(false);
        for_each_task(shares.len(), &|core| {
            let outcome = Core::new(self, device, core, shares[core].clone()).finish();
            has_failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
        });
        let has_failed = has_failed.into_inner();
        if has_failed {
            before.into_iter().for_each(|(array, tensor)| *array.lock() = tensor);
        }
        !has_failed
    }
}

/// The same bits as another type of their width.
fn retyped(mut tensor: Tensor, ty: &TensorType) -> Tensor {
    tensor.dtype = ty.dtype;
    tensor
}
