//! `ragged_all_to_all`, in which each device sends each other one as many rows as it likes.

use itertools::izip;
use tpusim_ir::Attribute;

use super::Lowering;
use crate::error::{Error, Result};
use crate::plan::Slot;
use crate::tensor::Tensor;

impl Lowering<'_> {
    /// The operands are the data, the output, and for each slice its offset here, its size, its
    /// offset there and the size received.
    pub(super) fn ragged_all_to_all(
        &mut self,
        x: &[Slot],
        groups: Option<&Attribute>,
    ) -> Result<Slot> {
        let Some((Attribute::Tensor(ty, _), Some(members))) =
            groups.map(|groups| (groups, groups.as_integers()))
        else {
            return Err(Error::invalid("it has no replica_groups"));
        };
        let size = ty.dims.last().copied().unwrap_or(1).max(1);
        let groups = self.groups(
            &members
                .chunks(size)
                .map(|group| group.iter().map(|&device| device as u32).collect())
                .collect(),
        )?;
        let (data, output) = (&self.graph[x[0]], &self.graph[x[1]]);
        if data.rank() == 0
            || data.dims.get(1..) != output.dims.get(1..)
            || data.dtype != output.dtype
            || !self.graph[x[2]].element_count().is_multiple_of(size)
        {
            return Err(Error::invalid(format!(
                "{data} cannot be sent to {output} in {} slices among {size} devices",
                self.graph[x[2]].element_count()
            )));
        }
        Ok(self.graph.update(&[x[1], x[0], x[2], x[3], x[4]], move |call| {
            groups.require_together(call)?;
            let grid = &groups.grid;
            let mut output = call.take_first().spread(grid).into_writable()?.with_lanes(grid.len());
            for group in groups.members.iter() {
                for &sender in group {
                    let own =
                        std::array::from_fn(|it| call.operands[it].lane(grid, sender as usize));
                    send_slices(sender, own, group, grid, &mut output)?;
                }
            }
            Ok(output)
        }))
    }
}

/// Writes one device's slices into its group's outputs. Each member gets equally many, in order.
fn send_slices(
    sender: u32,
    [data, starts, sizes, targets]: [Tensor; 4],
    group: &[u32],
    grid: &[usize],
    output: &mut Tensor,
) -> Result<()> {
    let [starts, sizes, targets] = [starts, sizes, targets].map(|it| it.integers());
    let (slices, rows_here, rows_there) = (starts.len(), data.dims()[0], output.shape()[0]);
    for (slice, start, size, target) in izip!(0.., starts, sizes, targets).filter(|it| it.2 > 0) {
        let fits =
            |first: i64, rows: usize| first >= 0 && first.saturating_add(size) <= rows as i64;
        if !fits(start, rows_here) || !fits(target, rows_there) {
            return Err(Error::invalid(format!(
                "device {sender} sends {size} rows from row {start} of {rows_here} to row {target} of {rows_there}"
            )));
        }
        let mut window = output.lane(grid, group[slice * group.len() / slices] as usize).layout;
        window.slice(0, target as usize, size as usize, 1);
        let rows = data.clone().view(|layout| layout.slice(0, start as usize, size as usize, 1));
        output.assign(&window, &rows);
    }
    Ok(())
}
