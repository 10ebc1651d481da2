//! Sorts the rows of arrays: finds where each row's elements go, and then moves them there.

use crate::cpu::threads::for_each_chunk;
use crate::cpu::walk::{Axes, Walk};
use crate::error::Result;
use crate::ops::take::take_windows;
use crate::run::Call;
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub(crate) descending: bool,
    /// Otherwise the two zeros are equal.
    pub(crate) total: bool,
}

/// One 32-bit digit of a key, as an unsigned number in the sorting order.
struct Digit<'a> {
    key: &'a Tensor,
    order: Order,
    shift: u32,
}

impl Digit<'_> {
    /// Sets each entry to the digit of the element at its place, above the entry's own number.
    fn load(&self, first: usize, places: &[u32], entries: &mut [u64]) {
        let (dtype, flip) = (self.key.dtype, if self.order.descending { u32::MAX } else { 0 });
        let sign = 1u64 << (dtype.bits() - 1);
        let (float, offset, total) =
            (dtype.is_float(), if dtype.is_unsigned() { 0 } else { sign }, self.order.total);
        let entry = |number: usize, bits: u64| {
            let bits = if float && !total && bits == sign { 0 } else { bits };
            let ordered = if float && bits & sign != 0 { !bits } else { bits ^ offset };
            u64::from((ordered >> self.shift) as u32 ^ flip) << 32 | number as u64
        };
        let pairs = entries.iter_mut().zip(places).enumerate();
        if dtype.bits() == 32 {
            let keys = &self.key.elements::<u32>()[first..];
            pairs.for_each(|(number, (slot, &place))| {
                *slot = entry(number, keys[place as usize].into())
            });
        } else {
            let keys = &self.key.elements::<u64>()[first..];
            pairs.for_each(|(number, (slot, &place))| *slot = entry(number, keys[place as usize]));
        }
    }
}

/// Finds each row's first `keep` places, with one stable pass for each digit from the last one up.
pub(super) fn sort_keys(keys: &[Tensor], orders: &[Order], result: &mut [u32], keep: usize) {
    let len = keys[0].dims()[keys[0].dims().len() - 1];
    let digits = keys.iter().zip(orders).rev().flat_map(|(key, &order)| {
        (0..key.dtype.bits() as u32).step_by(32).map(move |shift| Digit { key, order, shift })
    });
    let (digits, rows_per_task) = (digits.collect::<Vec<_>>(), 4096usize.div_ceil(len));
    for_each_chunk(result, rows_per_task * keep, &|task, rows| {
        let (mut entries, mut places) = (vec![0u64; len], Vec::with_capacity(len));
        for (row, result) in (task * rows_per_task..).zip(rows.chunks_exact_mut(keep)) {
            places.clear();
            places.extend(0..len as u32);
            for (pass, digit) in digits.iter().enumerate() {
                digit.load(row * len, &places, &mut entries);
                let wanted = if pass + 1 == digits.len() { keep } else { len };
                if wanted < len {
                    keep_smallest(&mut entries, wanted);
                }
                entries[..wanted].sort_unstable();
                entries[..wanted].iter_mut().for_each(|entry| {
                    *entry = if pass == 0 { *entry } else { places[*entry as u32 as usize].into() }
                });
                places
                    .iter_mut()
                    .zip(&entries[..wanted])
                    .for_each(|(place, &entry)| *place = entry as u32);
            }
            result.copy_from_slice(&places[..keep]);
        }
    });
}

/// Moves the `count` smallest entries to the front. The others are lost.
fn keep_smallest(entries: &mut [u64], count: usize) {
    if count * count > entries.len() {
        entries.select_nth_unstable(count);
        return;
    }
    let (best, rest) = entries.split_at_mut(count);
    best.sort_unstable();
    let mut worst = best[count - 1];
    for &entry in &*rest {
        if entry < worst {
            // Without branches, since where it stops cannot be predicted.
            best.iter_mut().fold(entry, |moving, place| {
                std::mem::replace(place, moving.min(*place)).max(moving)
            });
            worst = best[count - 1];
        }
    }
}

/// A merge sort, which ends even if the comparator is no order at all.
pub(super) fn sort_by_comparing(
    call: &mut Call,
    rows: &[Tensor],
    result: &mut [u32],
    keep: usize,
) -> Result<()> {
    let dims = rows[0].layout.dims.clone();
    let (len, elements) = (
        dims[dims.len() - 1],
        rows.iter().map(|row| row.clone().with_lanes(dims.len())).collect::<Vec<_>>(),
    );
    for (row, result) in result.chunks_exact_mut(keep).enumerate() {
        let mut less = |a: u32, b: u32| {
            let pairs = elements.iter().flat_map(|array| {
                [a, b].map(|place| array.lane(&dims, row * len + place as usize))
            });
            call.apply(0, pairs).map(|less| less[0].integer_at(less[0].layout.offset) != 0)
        };
        let (mut places, mut width): (Vec<u32>, _) = ((0..len as u32).collect(), 1);
        while width < len {
            let mut merged = Vec::with_capacity(len);
            for pair in places.chunks(2 * width) {
                let (mut left, mut right) = pair.split_at(width.min(pair.len()));
                while let (Some(&a), Some(&b)) = (left.first(), right.first()) {
                    let side = if less(b, a)? { &mut right } else { &mut left };
                    merged.extend(side.split_off_first());
                }
                merged.extend(left.iter().chain(right));
            }
            (places, width) = (merged, 2 * width);
        }
        result.copy_from_slice(&places[..keep]);
    }
    Ok(())
}

/// Takes the elements of each row at `places`.
pub(super) fn reorder(rows: &Tensor, places: &Tensor) -> Result<Tensor> {
    let last = rows.layout.rank() - 1;
    let (outer, stride, keep) =
        (rows.layout.axes(0..last), rows.layout.strides[last], places.dims()[last]);
    take_windows(rows, places.dims(), Axes::new(), &|first, offsets| {
        let (mut walk, mut column) = (Walk::from(&outer, first / keep), first % keep);
        for (offset, &place) in offsets.iter_mut().zip(&places.elements::<u32>()[first..]) {
            *offset = rows.layout.offset + walk.offsets[0] + place as isize * stride;
            column += 1;
            if column == keep {
                column = 0;
                walk.advance();
            }
        }
    })
}
