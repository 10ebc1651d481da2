//! Transfers between a running program and its host: JAX's callbacks and `debug.print`.

use tpusim_ir::TensorType;

use super::Machine;
use crate::cpu::isa::Subnormals;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Step, Transfer};
use crate::shard::Shard;
use crate::tensor::Tensor;

/// The other end of a program's `send` and `recv` ops. An error's text ends the run.
pub trait Host {
    fn send(
        &mut self,
        channel: i64,
        partition: usize,
        data: Shard,
    ) -> std::result::Result<(), String>;
    fn recv(
        &mut self,
        channel: i64,
        partition: usize,
        ty: &TensorType,
    ) -> std::result::Result<Shard, String>;
}

/// The host of a program that should have no transfers.
pub struct NoHost;

impl Host for NoHost {
    fn send(&mut self, channel: i64, _: usize, _: Shard) -> std::result::Result<(), String> {
        Err(format!("no host callback receives from channel {channel}"))
    }

    fn recv(
        &mut self,
        channel: i64,
        _: usize,
        _: &TensorType,
    ) -> std::result::Result<Shard, String> {
        Err(format!("no host callback sends to channel {channel}"))
    }
}

impl Machine<'_> {
    pub(super) fn send(&mut self, step: &Step, transfer: Transfer) -> Result<()> {
        let (plan, _mode) = (self.plan, Subnormals::flush(false));
        for &input in &step.inputs {
            let value = self.read(input);
            for partition in self.participants(transfer) {
                let data = Shard::of(
                    plan.types[input.slot.index()].clone(),
                    value.as_ref().map(|value| value.lane(&plan.grid, partition)),
                );
                self.host.send(transfer.channel, partition, data).map_err(failure)?;
            }
        }
        Ok(())
    }

    pub(super) fn receive(&mut self, step: &Step, transfer: Transfer) -> Result<()> {
        let (plan, _mode) = (self.plan, Subnormals::flush(false));
        for output in &step.outputs {
            let (ty, partitions) = (&plan.types[output.index()], self.participants(transfer));
            let mut received = Vec::new();
            for &partition in &partitions {
                let shard = self.host.recv(transfer.channel, partition, ty).map_err(failure)?;
                if shard.ty() != *ty {
                    return Err(Error::invalid(format!(
                        "the host sent a {} where {ty} is expected",
                        shard.ty()
                    )));
                }
                received.push(shard.place().tensor());
            }
            let received =
                received.into_iter().collect::<Option<Vec<_>>>().filter(|_| plan.options.keeps(ty));
            self.slots[output.index()] = match received {
                // What an inactive device gets does not matter.
                Some(values) if values.len() > 1 => Some(Tensor::stack(&plan.grid, |device| {
                    Ok(values[partitions.binary_search(&device).unwrap_or(0)].clone())
                })?),
                values => values.and_then(|mut values| values.pop()),
            };
        }
        Ok(())
    }

    fn participants(&self, transfer: Transfer) -> Vec<usize> {
        let active = self.active_devices();
        let all = (0..self.plan.grid.iter().product())
            .filter(|&device| active.as_ref().is_none_or(|active| active[device]));
        transfer.partition.map_or_else(|| all.collect(), |partition| vec![partition])
    }
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::Internal, message)
}
