//! How a client makes buffers, and charges them to its devices' memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tpusim_core::{Bytes, DeviceId};
use tpusim_eval::Shard;
use tpusim_ir::{Layout, MemoryKind, TensorType};

use crate::backend::{Backend, Data, not_shared};
use crate::buffer::{Cell, Contents, Shape};
use crate::hbm::Hbm;
use crate::{Buffer, Client, Element, Error, Event, HostArray, MemoryStats, Place, Result};

impl Client {
    /// Copies row-major elements to a device's HBM.
    pub fn buffer<T: Element>(
        &self,
        elements: &[T],
        dims: &[usize],
        device: DeviceId,
    ) -> Result<Buffer> {
        let ty = TensorType::new(T::DTYPE, dims);
        if !ty.is_addressable() || ty.element_count() != elements.len() {
            return Err(Error::invalid(format!("{} elements are not a {ty}", elements.len())));
        }
        let array = HostArray::row_major(ty, bytemuck::cast_slice(elements));
        self.upload(&array, Place { device, memory: MemoryKind::Device }, None)
    }

    /// Copies any array to any memory. `layout` is XLA's text; by default the TPU's own choice.
    pub fn upload(
        &self,
        array: &HostArray<'_>,
        place: Place,
        layout: Option<&str>,
    ) -> Result<Buffer> {
        let HostArray { ty, bytes, offset, strides } = array;
        self.new_buffer(ty, place, layout, |cell| {
            let shard = match self.options().evaluation().keeps(ty) {
                true => Shard::from_host(ty, bytes, *offset, strides)?,
                false => Shard::unknown(ty),
            };
            drop(cell.set(Ok(self.backend().store(shard, place.device)?)));
            Ok(Event::done())
        })
    }

    /// A buffer for what another process [sends](Buffer::send) from `source` with `key`.
    pub fn receive(
        &self,
        ty: &TensorType,
        device: DeviceId,
        source: DeviceId,
        key: i64,
    ) -> Result<Buffer> {
        let Backend::Shared(link) = self.backend() else {
            return Err(not_shared());
        };
        let link = link.clone();
        self.new_buffer(ty, Place { device, memory: MemoryKind::Device }, None, |cell| {
            let collect = move || link.collect(key, device.0, source.0).map(Data::Shared);
            Ok(self.thread().submit(false, move || cell.get_or_init(collect).clone().map(drop)))
        })
    }

    /// Charges a buffer before `fill` makes its data, so that one which cannot fit copies nothing.
    fn new_buffer(
        &self,
        ty: &TensorType,
        place: Place,
        layout: Option<&str>,
        fill: impl FnOnce(Cell) -> Result<Event>,
    ) -> Result<Buffer> {
        let layout = self.layout(ty, layout)?;
        let size = Bytes(layout.padded_bytes(ty));
        let (data, address) = (Cell::default(), self.allocate(place, size)?);
        let ready = fill(data.clone()).inspect_err(|_| self.release(place, size))?;
        let shape = Arc::new(Shape { ty: ty.clone(), layout, size });
        Ok(Buffer::new(self, place, shape, Contents { data, ready, address }))
    }

    fn layout(&self, ty: &TensorType, text: Option<&str>) -> Result<Layout> {
        let Some(text) = text else { return Ok(self.topology().default_layout(ty)) };
        let layout = text.parse::<Layout>().ok().filter(|layout| layout.suits(ty.rank()));
        let layout =
            layout.ok_or_else(|| Error::invalid(format!("{text} is not a layout of {ty}")))?;
        Ok(tpusim_compiler::complete_layout(layout, ty, self.topology().hardware().generation()))
    }

    pub fn memory_stats(&self, device: DeviceId) -> Result<MemoryStats> {
        self.check_addressable(device)?;
        Ok(*self.memory().of(device))
    }

    /// Forgets a device's peaks.
    pub fn clear_memory_stats(&self, device: DeviceId) -> Result<()> {
        self.check_addressable(device).map(|()| self.memory().of(device).clear())
    }

    pub(crate) fn memory(&self) -> Hbm<'_> {
        self.0.memory()
    }

    fn check_addressable(&self, device: DeviceId) -> Result<()> {
        match self.is_addressable(device) {
            true => Ok(()),
            false => {
                Err(Error::invalid(format!("device {device} is not addressable from this process")))
            }
        }
    }

    /// Charges a new buffer, and returns its address.
    pub(crate) fn allocate(&self, place: Place, size: Bytes) -> Result<u64> {
        self.check_open().and(self.check_addressable(place.device))?;
        if place.memory == MemoryKind::Device {
            let mut memory = self.memory();
            let hbm = memory.of(place.device);
            hbm.check_buffers([size], self.coords(place.device))?;
            hbm.allocate(size);
        }
        Ok(self.new_address(size))
    }

    pub(crate) fn new_address(&self, size: Bytes) -> u64 {
        self.0.next_address.fetch_add(size.0.max(512), Ordering::Relaxed)
    }

    pub(crate) fn release(&self, place: Place, size: Bytes) {
        if place.memory == MemoryKind::Device {
            self.memory().of(place.device).release(size);
        }
    }

    pub(crate) fn coords(&self, device: DeviceId) -> [u32; 3] {
        let hardware = self.topology().hardware();
        hardware.coords_of(hardware.chip_of(device))
    }
}
