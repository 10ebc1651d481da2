//! One device's part of an array: a counted view of its data, with an HBM charge of its own.

use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tpusim_core::{Bytes, DeviceId};
use tpusim_eval::Shard;
use tpusim_ir::{Layout, MemoryKind, TensorType};

use crate::backend::{Backend, Data};
use crate::{Client, Element, Error, Event, Result};

pub struct Buffer {
    client: Client,
    place: Place,
    shape: Arc<Shape>,
    /// `None` once it is deleted or donated.
    pub(crate) contents: Mutex<Option<Contents>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub device: DeviceId,
    pub memory: MemoryKind,
}

/// What the buffers of one array have in common.
pub(crate) struct Shape {
    pub ty: TensorType,
    pub layout: Layout,
    /// With padding.
    pub size: Bytes,
}

#[derive(Clone)]
pub(crate) struct Contents {
    pub data: Cell,
    /// Completes after `data` is set.
    pub ready: Event,
    /// A simulated address, which a donation passes on.
    pub address: u64,
}

/// Data that a launch may have yet to produce. A launch that fails leaves its error here.
pub(crate) type Cell = Arc<OnceLock<Result<Data>>>;

impl Buffer {
    /// The caller has charged the buffer's HBM.
    pub(crate) fn new(
        client: &Client,
        place: Place,
        shape: Arc<Shape>,
        contents: Contents,
    ) -> Self {
        Self { client: client.clone(), place, shape, contents: Mutex::new(Some(contents)) }
    }

    pub fn ty(&self) -> &TensorType {
        &self.shape.ty
    }

    pub fn layout(&self) -> &Layout {
        &self.shape.layout
    }

    /// The bytes that it takes on the device, with padding.
    pub fn size(&self) -> Bytes {
        self.shape.size
    }

    pub fn place(&self) -> Place {
        self.place
    }

    pub fn address(&self) -> Result<u64> {
        Ok(self.live()?.address)
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    pub fn is_deleted(&self) -> bool {
        self.contents.lock().is_none()
    }

    /// Frees its HBM. Launches that were already given the buffer still run.
    pub fn delete(&self) {
        let contents = self.contents.lock().take();
        if contents.is_some() {
            self.client.release(self.place, self.size());
        }
    }

    pub fn ready(&self) -> Event {
        self.live().map_or_else(|error| Event::finished(Err(error)), |contents| contents.ready)
    }

    /// Calls `receiver` with the data: at once if it is there, or else when its launch ends.
    pub fn read(&self, receiver: impl FnOnce(Result<Shard>) + Send + 'static) {
        self.client.flush_record();
        match self.live() {
            Ok(Contents { data, ready, .. }) => {
                ready.on_ready(move |_| receiver(data.wait().clone().and_then(Data::fetch)))
            }
            Err(error) => receiver(Err(error)),
        }
    }

    /// Waits for the elements, and copies them out row-major.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.ty().dtype {
            return Err(Error::invalid(format!("a {} cannot be read as {}", self.ty(), T::DTYPE)));
        }
        let mut elements = vec![T::zeroed(); self.ty().element_count()];
        self.live()?
            .data
            .wait()
            .clone()?
            .fetch()?
            .copy_to_host(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }

    /// The copy shares the data, and takes its own HBM.
    pub fn copy_to(&self, place: Place) -> Result<Self> {
        let mut contents = self.live()?;
        if let Backend::Real(..) = self.client.backend() {
            contents.data = Arc::new(contents.data.wait().clone()?.on(place.device).into());
        }
        let address = self.client.allocate(place, self.size())?;
        Ok(Self::new(&self.client, place, self.shape.clone(), Contents { address, ..contents }))
    }

    /// Sends the data to a device of another process, which calls [`Client::receive`] with `key`.
    pub fn send(&self, device: DeviceId, key: i64) -> Result<Event> {
        let data = self.live()?.data;
        Ok(self
            .client
            .thread()
            .submit(false, move || data.wait().clone()?.into_held()?.post(key, device.0)))
    }

    pub(crate) fn live(&self) -> Result<Contents> {
        self.client.check_open()?;
        self.contents
            .lock()
            .clone()
            .ok_or_else(|| Error::invalid("Buffer has been deleted or donated."))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.delete();
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} on device {}", self.ty(), self.layout(), self.place.device)
    }
}
