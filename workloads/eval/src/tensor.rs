//! The evaluator's array: a strided view of a shared buffer.
//!
//! Broadcasts, transposes, slices and most reshapes make views, and kernels read through strides.
//! A tensor is written in place exactly when no other view of its buffer lives.

mod lanes;
mod layout;

use std::sync::Arc;

use bytemuck::Pod;
use tpusim_ir::DType;

pub(crate) use self::lanes::common_lanes;
pub(crate) use self::layout::{Layout, Sizes, Strides};
use crate::cpu::copy::copy_strided;
use crate::cpu::memory::{Buffer, require_memory};
use crate::cpu::walk::{Axes, Axis};
use crate::error::Result;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) dtype: DType,
    /// How many of the layout's leading dimensions are lanes.
    pub(crate) lanes: usize,
    pub(crate) layout: Layout,
    buffer: Arc<Buffer>,
}

impl Tensor {
    /// A row-major tensor whose elements are arbitrary until they are written.
    pub(crate) fn new(dtype: DType, dims: &[usize]) -> Result<Self> {
        let bytes = dims
            .iter()
            .fold(dtype.host_bytes() as u128, |bytes, &size| bytes.saturating_mul(size as u128));
        require_memory(bytes)?;
        Ok(Self {
            dtype,
            lanes: 0,
            layout: Layout::row_major(dims),
            buffer: Arc::new(Buffer::new(bytes as usize)?),
        })
    }

    /// A tensor with this layout in a new buffer of `count` elements.
    #[inline]
    pub(crate) fn with_room(dtype: DType, count: usize, layout: Layout) -> Result<Self> {
        Ok(Self {
            dtype,
            lanes: 0,
            layout,
            buffer: Arc::new(Buffer::new(count.saturating_mul(dtype.host_bytes()))?),
        })
    }

    /// The same elements, from this tensor's first one on, as another type of their size.
    #[inline]
    pub(crate) fn relaid(&self, dtype: DType, layout: &Layout) -> Self {
        Self {
            dtype,
            lanes: 0,
            layout: Layout { offset: self.layout.offset, ..layout.clone() },
            buffer: self.buffer.clone(),
        }
    }

    /// A writable vector whose elements all have these bits.
    pub(crate) fn filled(dtype: DType, count: usize, bits: u128) -> Result<Self> {
        let mut tensor = Self::with_room(dtype, count, Layout::row_major(&[count]))?;
        let axis = Axis { size: count, strides: [0, dtype.host_bytes() as isize] };
        copy_strided(dtype.host_bytes(), &[axis], &bits.to_le_bytes(), 0, tensor.storage_mut(), 0);
        Ok(tensor)
    }

    pub(crate) fn from_elements<T: Pod>(
        dtype: DType,
        dims: &[usize],
        elements: &[T],
    ) -> Result<Self> {
        let mut tensor = Self::new(dtype, dims)?;
        tensor.elements_mut().copy_from_slice(bytemuck::cast_slice::<T, u8>(elements));
        Ok(tensor)
    }

    /// One element, given by its little-endian bits, seen at every position.
    pub(crate) fn splat(dtype: DType, dims: &[usize], bits: u128) -> Result<Self> {
        let scalar = Self::from_elements(dtype, &[], &bits.to_le_bytes()[..dtype.host_bytes()])?;
        Ok(scalar.spread(dims))
    }

    pub(crate) fn zeros(dtype: DType, dims: &[usize]) -> Result<Self> {
        Self::splat(dtype, dims, 0)
    }

    /// Every extent, lanes included.
    pub(crate) fn dims(&self) -> &[usize] {
        &self.layout.dims
    }

    pub(crate) fn element_size(&self) -> usize {
        self.dtype.host_bytes()
    }

    #[inline]
    pub(crate) fn view(mut self, change: impl FnOnce(&mut Layout)) -> Self {
        change(&mut self.layout);
        self
    }

    /// The same lanes with another shape.
    pub(crate) fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        if !self.layout.reshape(self.lanes, shape) {
            self = self.copy()?;
            self.layout.reshape(self.lanes, shape);
        }
        Ok(self)
    }

    /// A row-major copy in a buffer of its own.
    pub(crate) fn copy(&self) -> Result<Self> {
        let mut copy = Self::new(self.dtype, self.dims())?;
        self.write_to(copy.storage_mut(), &Layout::row_major(self.dims()));
        copy.lanes = self.lanes;
        Ok(copy)
    }

    pub(crate) fn into_row_major(self) -> Result<Self> {
        if self.layout.is_row_major() { Ok(self) } else { self.copy() }
    }

    /// A row-major tensor that may be written: this very one, if nothing else sees its buffer.
    pub(crate) fn into_writable(self) -> Result<Self> {
        if self.is_unique() && self.layout.is_row_major() { Ok(self) } else { self.copy() }
    }

    pub(crate) fn is_unique(&self) -> bool {
        self.view_count() == 1
    }

    /// How many tensors see this one's buffer.
    pub(crate) fn view_count(&self) -> usize {
        Arc::strong_count(&self.buffer)
    }

    pub(crate) fn shares_buffer(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.buffer, &other.buffer)
    }

    /// Whether this view keeps alive a buffer more than twice its own size.
    pub(crate) fn is_small_part(&self) -> bool {
        self.layout.element_count().saturating_mul(2 * self.element_size()) < self.buffer.len()
    }

    /// The whole buffer, which the layout indexes.
    pub(crate) fn storage<T: Pod>(&self) -> &[T] {
        let bytes = self.buffer.bytes();
        bytemuck::cast_slice(&bytes[..bytes.len() - bytes.len() % size_of::<T>()])
    }

    /// # Panics
    /// If another view of the buffer lives.
    pub(crate) fn storage_mut(&mut self) -> &mut [u8] {
        Arc::get_mut(&mut self.buffer).expect("only a tensor's sole owner writes it").bytes_mut()
    }

    /// The elements of a row-major tensor.
    pub(crate) fn elements<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.buffer.bytes()[self.byte_range()])
    }

    /// The elements of a new or writable tensor.
    pub(crate) fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        let range = self.byte_range();
        bytemuck::cast_slice_mut(&mut self.storage_mut()[range])
    }

    /// The address of the element at index 0.
    pub(crate) fn first_element(&self) -> *const u8 {
        self.buffer.bytes().as_ptr().wrapping_add(self.layout.offset as usize * self.element_size())
    }

    /// The same, of a tensor that may be written.
    pub(crate) fn first_element_mut(&mut self) -> *mut u8 {
        let start = self.layout.offset as usize * self.element_size();
        self.storage_mut()[start..].as_mut_ptr()
    }

    fn byte_range(&self) -> std::ops::Range<usize> {
        debug_assert!(self.layout.is_row_major());
        let len = self.layout.element_count() * self.element_size();
        let start = if len == 0 { 0 } else { self.layout.offset as usize * self.element_size() };
        start..start + len
    }

    /// The bits of the element at an offset in the buffer.
    pub(crate) fn bits_at(&self, offset: isize) -> u128 {
        let bytes = self.buffer.bytes();
        match self.element_size() {
            1 => bytes[offset as usize].into(),
            2 => self.storage::<u16>()[offset as usize].into(),
            4 => self.storage::<u32>()[offset as usize].into(),
            8 => self.storage::<u64>()[offset as usize].into(),
            _ => self.storage()[offset as usize],
        }
    }

    /// The integer or `pred` at an offset in the buffer. An unsigned one saturates.
    pub(crate) fn integer_at(&self, offset: isize) -> i64 {
        let (bits, spare) = (self.bits_at(offset) as u64, 64 - self.dtype.bits());
        if self.dtype.is_signed() {
            (bits as i64) << spare >> spare
        } else {
            (bits << spare >> spare).min(i64::MAX as u64) as i64
        }
    }

    /// Every element of an integer or `pred` tensor, lanes included, in row-major order.
    pub(crate) fn integers(&self) -> Vec<i64> {
        let offsets = crate::cpu::walk::all_offsets(&self.layout.axes(0..self.layout.rank()));
        offsets.into_iter().map(|offset| self.integer_at(self.layout.offset + offset)).collect()
    }

    pub(crate) fn same_bits(&self, other: &Self) -> Result<bool> {
        if self.shares_buffer(other) && self.layout == other.layout {
            return Ok(true);
        }
        Ok(self.clone().into_row_major()?.elements::<u8>()
            == other.clone().into_row_major()?.elements::<u8>())
    }

    /// Copies `source` into a window, of the same extents, of this tensor's buffer.
    pub(crate) fn assign(&mut self, window: &Layout, source: &Self) {
        source.write_to(self.storage_mut(), window);
    }

    pub(crate) fn write_to(&self, bytes: &mut [u8], window: &Layout) {
        let (size, layout) = (self.element_size(), &self.layout);
        let axis = |dim: usize| Axis {
            size: layout.dims[dim],
            strides: [layout.strides[dim], window.strides[dim]]
                .map(|stride| stride.wrapping_mul(size as isize)),
        };
        let axes: Axes<2> = (0..layout.rank()).map(axis).collect();
        let [from, to] =
            [layout.offset, window.offset].map(|offset| (offset as usize).wrapping_mul(size));
        copy_strided(size, &axes, self.buffer.bytes(), from, bytes, to);
    }
}
