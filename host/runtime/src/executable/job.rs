//! The second half of a launch, which runs when its arguments have their data.

use std::sync::{Arc, OnceLock};

use itertools::izip;
use tpusim_eval::{Host, NoHost};

use super::Cells;
use crate::backend::{Data, Runner, convert};
use crate::buffer::Cell;
use crate::{Error, Result};

pub(super) struct Job {
    pub runner: Arc<Runner>,
    pub inputs: Cells,
    pub outputs: Cells,
    pub host: Option<Box<dyn Host + Send>>,
}

impl Job {
    /// Fills the outputs, with the error if it fails.
    pub fn run(mut self) -> Result<()> {
        let results = Error::catch(|| {
            let arguments = convert(std::mem::take(&mut self.inputs), take)?;
            self.runner.run(arguments, self.host.as_deref_mut().unwrap_or(&mut NoHost))
        });
        let fill = |cell: &Cell, data: Result<Data>| drop(cell.set(data));
        match results {
            Ok(results) => {
                let pairs = izip!(self.outputs.iter().flatten(), results.into_iter().flatten());
                pairs.for_each(|(cell, shard)| fill(cell, Ok(shard)));
                Ok(())
            }
            Err(error) => {
                self.outputs.iter().flatten().for_each(|cell| fill(cell, Err(error.clone())));
                Err(error)
            }
        }
    }
}

/// Moves the data out of a cell that nothing else holds, so that it can be written in place.
fn take(cell: Cell) -> Result<Data> {
    let data =
        Arc::try_unwrap(cell).map_or_else(|shared| shared.get().cloned(), OnceLock::into_inner);
    // Launches run in order, so only one from inside a host callback can be ahead of its argument.
    data.unwrap_or_else(|| {
        Err(Error::invalid("a host callback used an array that waits for the callback"))
    })
}
