//! A kernel's memories, and views of them.

use std::sync::Arc;

use parking_lot::Mutex;
use tpusim_ir::{DType, Dims, TensorType};

use super::Launch;
use crate::cpu::walk::{Axis, all_offsets, coalesce};
use crate::error::{Error, Result};
use crate::tensor::{Layout, Tensor};

/// A row-major array. Its buffer is copied before the first write, if anything else sees it.
pub(super) type Cell = Arc<Mutex<Tensor>>;

pub(super) fn cell(tensor: Tensor) -> Cell {
    Arc::new(Mutex::new(tensor))
}

/// NaN, or -1.
pub(super) fn uninitialized(ty: &TensorType) -> Result<Tensor> {
    let bits = match ty.dtype {
        DType::F8E4M3Fnuz | DType::F8E4M3B11Fnuz | DType::F8E5M2Fnuz => 0x80,
        dtype => u128::MAX >> (128 - dtype.bits().max(1)),
    };
    Tensor::filled(ty.dtype, ty.element_count(), bits)?.reshape(&ty.dims)
}

#[derive(Clone)]
pub(super) struct View {
    pub memory: usize,
    pub dtype: DType,
    /// Over the memory's elements, or those of `base`.
    pub layout: Layout,
    /// How much of each dimension there is. The rest is the padding of a tile.
    present: Dims,
    /// A view may point anywhere, as long as nothing goes through it.
    is_outside: bool,
    /// Without it, whatever lies past the memory's end is like padding.
    is_checked: bool,
    base: Option<Arc<Base>>,
}

/// A view that must be read whole, since strides cannot express what was done to it.
struct Base {
    view: View,
    ty: TensorType,
    packing: Option<[usize; 2]>,
}

impl View {
    pub(super) fn whole(memory: usize, ty: &TensorType, is_checked: bool) -> Self {
        let (layout, present) = (Layout::row_major(&ty.dims), ty.dims.clone());
        Self { memory, dtype: ty.dtype, layout, present, is_outside: false, is_checked, base: None }
    }

    pub(super) fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, &self.layout.dims)
    }

    pub(super) fn is_outside(&self) -> bool {
        self.is_outside
    }

    /// Keeps `count` indices of a dimension, `step` apart from `start` on.
    pub(super) fn slice(&mut self, dim: usize, start: i64, count: i64, step: usize) {
        let rank = self.layout.rank();
        let tile = match rank.saturating_sub(dim) {
            _ if rank == 1 && self.layout.dims[0] > 128 => 1024,
            1 if rank > 1 => 128,
            2 => 8 * 32 / self.dtype.bits().clamp(1, 32),
            _ => 1,
        };
        let (start, count, step) = (start as usize, count as usize, step.max(1));
        let end = count.saturating_sub(1).saturating_mul(step).saturating_add(start);
        let limit = self.layout.dims.get(dim).map(|extent| extent.next_multiple_of(tile));
        match limit {
            Some(_) if count == 0 => (self.layout.dims[dim], self.present[dim]) = (0, 0),
            Some(limit)
                if (end < limit || !self.is_checked && end < 1 << 32)
                    && start < self.layout.dims[dim] =>
            {
                self.present[dim] =
                    self.present[dim].saturating_sub(start).div_ceil(step).min(count);
                self.layout.slice(dim, start, count, step);
            }
            _ => self.is_outside = true,
        }
    }

    pub(super) fn squeeze(&mut self, kept: &[usize]) {
        if !self.is_outside {
            let is_empty = self.present.contains(&0);
            self.present =
                kept.iter().map(|&dim| if is_empty { 0 } else { self.present[dim] }).collect();
            self.layout.pick(kept.iter().copied());
        }
    }

    pub(super) fn reinterpret(mut self, ty: &TensorType, packing: Option<[usize; 2]>) -> Self {
        let is_whole = self.present[..] == self.layout.dims[..];
        let is_same_size = self.layout.element_count() == ty.element_count();
        self.is_outside |= packing.is_none() && !is_same_size;
        if self.is_outside || (packing.is_none() && is_whole && self.layout.reshape(0, &ty.dims)) {
            return Self { dtype: ty.dtype, present: ty.dims.clone(), ..self };
        }
        let whole = Self::whole(self.memory, ty, self.is_checked);
        Self { base: Some(Arc::new(Base { view: self, ty: ty.clone(), packing })), ..whole }
    }

    /// The memory's elements that it shows, where strides can say.
    pub(super) fn offsets(&self) -> Option<Vec<isize>> {
        let axes = self.present.iter().zip(&self.layout.strides);
        let axes = coalesce(axes.map(|(&size, &stride)| Axis { size, strides: [stride] }));
        (self.base.is_none() && !self.is_outside)
            .then(|| all_offsets(&axes).into_iter().map(|it| it + self.layout.offset).collect())
    }

    /// The part that is not padding.
    fn present_layout(&self) -> Layout {
        Layout { dims: self.present[..].into(), ..self.layout.clone() }
    }
}

impl Launch<'_> {
    /// A copy of a view's elements. `memories` are those of some core.
    pub(super) fn read(&self, memories: &[Cell], view: &View) -> Result<Tensor> {
        let mut part = Tensor::new(view.dtype, &view.layout.dims)?;
        if view.present[..] != view.layout.dims[..] {
            part = uninitialized(&view.ty())?;
        }
        let window = Layout { dims: view.present[..].into(), ..part.layout.clone() };
        match &view.base {
            None => part.assign(&window, &through(&memories[view.memory].lock(), view)),
            Some(base) => part.assign(&window, &through(&self.read_base(memories, base)?, view)),
        }
        Ok(part)
    }

    /// `value` has the view's extents.
    pub(super) fn write(&self, memories: &[Cell], view: &View, mut value: Tensor) -> Result<()> {
        if value.dims() != &view.layout.dims[..] || value.element_size() != view.dtype.host_bytes()
        {
            let given = TensorType::new(value.dtype, value.dims());
            return Err(Error::invalid(format!("a kernel writes a {given} to a {}", view.ty())));
        }
        value.layout.dims = view.present[..].into();
        let Some(base) = &view.base else {
            return assign(&mut memories[view.memory].lock(), view.present_layout(), &value);
        };
        let mut whole = self.read_base(memories, base)?;
        assign(&mut whole, view.present_layout(), &value)?;
        let whole = match base.packing {
            Some([_, back]) => self.repack(back, whole)?,
            None => whole.reshape(&base.view.layout.dims)?,
        };
        self.write(memories, &base.view, whole)
    }

    fn read_base(&self, memories: &[Cell], base: &Base) -> Result<Tensor> {
        let whole = self.read(memories, &base.view)?;
        match base.packing {
            Some([forth, _]) => self.repack(forth, whole)?.into_row_major(),
            None => whole.reshape(&base.ty.dims),
        }
    }

    fn repack(&self, computation: usize, array: Tensor) -> Result<Tensor> {
        let mut results =
            self.prepared.computations[computation].apply(vec![Some(array)], self.interrupt)?;
        Ok(results.remove(0).expect("a known array packs into a known one"))
    }
}

fn through(array: &Tensor, view: &View) -> Tensor {
    let mut part = array.relaid(view.dtype, &view.present_layout());
    part.layout.offset += view.layout.offset;
    part
}

/// Copies `value` into a window of a row-major array, counted from its first element.
pub(super) fn assign(array: &mut Tensor, mut window: Layout, value: &Tensor) -> Result<()> {
    if !array.is_unique() {
        *array = array.copy()?;
    }
    window.offset += array.layout.offset;
    array.assign(&window, value);
    Ok(())
}
