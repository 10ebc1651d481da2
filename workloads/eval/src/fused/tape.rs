//! A loop body over small arrays as one flat list of actions on fixed addresses.
//!
//! An ordinary step costs about a hundred nanoseconds in bookkeeping, far more than the arithmetic
//! of a recurrence on scalars or short vectors. A tape has none.

mod actions;

use std::sync::atomic::AtomicBool;

use smallvec::SmallVec;
use tpusim_ir::DType;

use self::actions::{Action, Control, Move, Shift, Work};
use super::machine::{CHUNK, Instruction, Port, Shortcut};
use super::{Fusion, Reduction, Source};
use crate::cpu::walk::{Axis, Walk, coalesce, position_count};
use crate::matmul::Product;
use crate::tensor::{Layout, Tensor};

/// A view of memory that a tape owns or holds.
#[derive(Clone)]
pub(crate) struct Array {
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    base: *mut u8,
    /// It is the tape's own, with a spare chunk after its end.
    pub(crate) is_cell: bool,
}

impl Array {
    #[inline]
    pub(crate) fn first(&self) -> *mut u8 {
        self.base.wrapping_offset(self.layout.offset * self.dtype.host_bytes() as isize)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.base == other.base
    }
}

/// Counts how often the tape passes a place.
#[derive(Clone, Copy)]
pub(crate) struct Counter(usize);

#[derive(Default)]
pub(crate) struct Tape {
    actions: Vec<Action>,
    ports: Vec<Port>,
    counts: Vec<u64>,
    /// The memory behind every array.
    held: Vec<(*mut u8, Tensor)>,
}

impl Tape {
    /// The most elements of an array that a tape computes with.
    pub(crate) const MOST_ELEMENTS: usize = 1024;

    pub(crate) fn here(&self) -> usize {
        self.actions.len()
    }

    pub(crate) fn go_back(&mut self, place: usize) {
        self.actions.push(Action::Control(Control::GoBack(place)));
    }

    /// Returns the jump, which must be given its end with `land`.
    pub(crate) fn skip_unless(&mut self, choice: &Array, value: i32) -> usize {
        let skip = Control::SkipUnless {
            choice: choice.first(),
            is_pred: choice.dtype == DType::Pred,
            value,
            to: 0,
        };
        self.actions.push(Action::Control(skip));
        self.here() - 1
    }

    pub(crate) fn land(&mut self, jump: usize) {
        let here = self.here();
        if let Action::Control(Control::SkipUnless { to, .. }) = &mut self.actions[jump] {
            *to = here;
        }
    }

    pub(crate) fn counter(&mut self) -> Counter {
        let counter = Counter(self.counts.len());
        self.counts.push(0);
        self.actions.push(Action::Control(Control::Count(counter)));
        counter
    }

    pub(crate) fn count(&self, counter: Counter) -> u64 {
        self.counts[counter.0]
    }

    /// Keeps a tensor without lanes. It may be written only if it was its buffer's only view.
    pub(crate) fn hold(&mut self, mut tensor: Tensor) -> Array {
        let base = if tensor.is_unique() {
            tensor.storage_mut().as_mut_ptr()
        } else {
            tensor.storage::<u8>().as_ptr().cast_mut()
        };
        let array =
            Array { dtype: tensor.dtype, layout: tensor.layout.clone(), base, is_cell: false };
        self.held.push((base, tensor));
        array
    }

    /// The array as a tensor. The tape must not run afterwards.
    pub(crate) fn release(&self, array: &Array) -> Option<Tensor> {
        let mut tensor = self.held.iter().find(|held| held.0 == array.base)?.1.clone();
        (tensor.dtype, tensor.layout) = (array.dtype, array.layout.clone());
        Some(tensor)
    }

    /// A new row-major array.
    pub(crate) fn cell(&mut self, dtype: DType, dims: &[usize]) -> Option<Array> {
        let layout = Layout::row_major(dims);
        let count = Some(layout.element_count())
            .filter(|count| (1..=Self::MOST_ELEMENTS).contains(count))?;
        Some(Array {
            is_cell: true,
            ..self.hold(Tensor::with_room(dtype, count + CHUNK, layout).ok()?)
        })
    }

    /// Copies between arrays of one shape, which must not overlap.
    pub(crate) fn copy(&mut self, from: &Array, to: &Array) -> Option<()> {
        self.push_move([from, to], SmallVec::new(), 0)
    }

    /// Copies `part` out of a window of `whole`, or with `store` into it. Each index gives the
    /// window's start in one dimension.
    pub(crate) fn window(
        &mut self,
        whole: &Array,
        part: &Array,
        indices: &[(usize, &Array)],
        store: bool,
    ) -> Option<()> {
        let shift = |&(dim, index): &(usize, &Array)| {
            let highest = i32::try_from(whole.layout.dims[dim] - part.layout.dims[dim])
                .ok()
                .filter(|_| index.dtype == DType::S32)?;
            Some(Shift {
                index: index.first().cast(),
                highest,
                stride: whole.layout.strides[dim] * whole.dtype.host_bytes() as isize,
            })
        };
        let shifts = indices.iter().map(shift).collect::<Option<_>>()?;
        let mut window = whole.clone();
        window.layout.dims.clone_from(&part.layout.dims);
        self.push_move(if store { [part, &window] } else { [&window, part] }, shifts, store.into())
    }

    fn push_move(
        &mut self,
        [from, to]: [&Array; 2],
        shifts: SmallVec<[Shift; 1]>,
        shifted: usize,
    ) -> Option<()> {
        let size = from.dtype.host_bytes();
        let axis = |dim: usize| Axis {
            size: to.layout.dims[dim],
            strides: [from, to].map(|end| end.layout.strides[dim] * size as isize),
        };
        let mut axes = coalesce((0..to.layout.rank()).map(axis));
        let (row, rows) = (axes.pop().unwrap_or(Axis::UNIT), axes.pop().unwrap_or(Axis::UNIT));
        if position_count(&axes) > 16 || from.overlaps(to) {
            return None;
        }
        for [source, target] in Walk::from(&axes, 0).take(position_count(&axes)) {
            let ends = [from.first().wrapping_offset(source), to.first().wrapping_offset(target)];
            self.actions.push(if (size, row.size) == (4, 1) && shifts.is_empty() {
                Action::Scalar(Shortcut::Copy, [ends[0], ends[0], ends[1]].map(<*mut u8>::cast))
            } else {
                Action::Block(Box::new(Work::Move(Move {
                    size,
                    ends,
                    axes: [rows, row],
                    shifts: shifts.clone(),
                    shifted,
                })))
            });
        }
        Some(())
    }

    /// Appends a fusion, and returns its results.
    pub(crate) fn fusion(&mut self, fusion: &Fusion, operands: &[Array]) -> Option<Vec<Array>> {
        let (code, first_port, count) =
            (&fusion.code, self.ports.len() as u32, fusion.dims.iter().product());
        for (index, (source, _)) in code.sources.iter().enumerate() {
            let port = match source {
                Source::Operand(places) => self.operand(&operands[index], places, &fusion.dims),
                Source::Index(dim) => {
                    let indices = self.hold(super::iota(DType::U32, fusion.dims[*dim]).ok()?);
                    self.operand(&indices, &[*dim], &fusion.dims)
                }
            };
            self.ports.push(port?);
        }
        let mut results = code
            .stores
            .iter()
            .zip(&fusion.result_shapes)
            .map(|(&dtype, shape)| self.cell(dtype, shape))
            .collect::<Option<Vec<_>>>()?;
        self.ports.extend(results.iter().map(|result| Port { address: result.base, step: CHUNK }));
        for &start in &code.constants {
            let chunk = &code.constant_chunks[start..];
            let chunk = self.hold(
                Tensor::from_elements(
                    DType::C128,
                    &[chunk.len().min(CHUNK)],
                    &chunk[..chunk.len().min(CHUNK)],
                )
                .ok()?,
            );
            self.ports.push(Port { address: chunk.base, step: 0 });
        }
        for _ in 0..code.temporaries {
            let address =
                self.cell(if code.widest > 8 { DType::C128 } else { DType::U64 }, &[count])?.base;
            self.ports.push(Port { address, step: CHUNK });
        }
        for &instruction in &code.instructions {
            let (result, operands) = (
                first_port + instruction.result,
                instruction.operands.map(|port| first_port + port),
            );
            self.actions.push(match instruction.shortcut.filter(|_| count == 1) {
                Some(op) => Action::Scalar(
                    op,
                    [operands[0], operands[1], result]
                        .map(|port| self.ports[port as usize].address.cast()),
                ),
                None => Action::Block(Box::new(Work::Compute(
                    Instruction { result, operands, ..instruction },
                    count,
                ))),
            });
        }
        if let (Some(reduction), Some(port)) = (&fusion.reduction, code.reduced) {
            let terms = self.ports[first_port as usize + port];
            results.push(self.reduce(fusion, reduction, terms)?);
        }
        Some(results)
    }

    /// Appends a fusion's reduction, if its dimensions are neighbours, and returns the totals.
    fn reduce(&mut self, fusion: &Fusion, reduction: &Reduction, port: Port) -> Option<Array> {
        let (dims, count) = (&reduction.dimensions, fusion.dims.iter().product());
        let (first, end) = (*dims.iter().min()?, dims.iter().max()? + 1);
        let totals = self
            .cell(reduction.monoid.class, fusion.result_shapes.last()?)
            .filter(|_| end - first == dims.len() && port.step != 0)?;
        let terms =
            Array { base: port.address, layout: Layout::row_major(&[count]), ..totals.clone() };
        let groups =
            [&fusion.dims[first..end], &fusion.dims[end..]].map(|dims| dims.iter().product());
        let identity = self.hold(
            Tensor::splat(totals.dtype, &totals.layout.dims, reduction.monoid.identity).ok()?,
        );
        self.copy(&identity, &totals)?;
        let reduce = Work::Reduce(Box::new((reduction.monoid, terms, totals.clone(), groups)));
        self.actions.push(Action::Block(Box::new(reduce)));
        Some(totals)
    }

    /// Appends a product whose operands and result are among the tape's arrays.
    pub(crate) fn product(&mut self, product: Product) {
        self.actions.push(Action::Block(Box::new(Work::Multiply(Box::new(product.prepare())))));
    }

    /// A port for an operand whose own dimensions go to `places` among `dims`.
    fn operand(&mut self, operand: &Array, places: &[usize], dims: &[usize]) -> Option<Port> {
        let mut view = Array {
            layout: Layout {
                dims: dims.into(),
                strides: smallvec::smallvec![0; dims.len()],
                offset: operand.layout.offset,
            },
            ..*operand
        };
        let moving = (0..operand.layout.rank()).filter(|&dim| operand.layout.dims[dim] != 1);
        moving
            .zip(places)
            .for_each(|(dim, &place)| view.layout.strides[place] = operand.layout.strides[dim]);
        if dims.is_empty() || (view.is_cell && view.layout.is_row_major()) {
            return Some(Port { address: view.first(), step: CHUNK });
        }
        let uniform = view.layout.strides.iter().all(|&stride| stride == 0);
        if uniform {
            (view.layout.dims, view.layout.strides) =
                (smallvec::smallvec![CHUNK], smallvec::smallvec![0]);
        }
        let cell = self.cell(view.dtype, &view.layout.dims)?;
        let first = self.here();
        self.copy(&view, &cell)?;
        // What is not in a cell, and is small, stays the same throughout the loop.
        if !view.is_cell {
            let mut once = Self { actions: self.actions.split_off(first), ..Self::default() };
            once.run(&AtomicBool::new(false));
        }
        Some(Port { address: cell.base, step: if uniform { 0 } else { CHUNK } })
    }
}
