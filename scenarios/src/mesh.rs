//! Reads a workload's mesh, and says how to mend one of the wrong size.

use tpusim_models::Parallelism;

use crate::Reader;

/// The size of each of `names` under `table`, where one is given.
pub(crate) fn read_axes(reader: &mut Reader, table: &str, names: &[&str]) -> [Option<usize>; 6] {
    Parallelism::NAMES.map(|name| {
        names.contains(&name).then(|| reader.count(&[table, ".", name].concat(), 1 << 20))?
    })
}

/// What is wrong with a mesh of `size` devices where there are `devices`, and how to put it right.
pub(crate) fn mismatch(mesh: Parallelism, devices: usize, what: &str) -> Option<String> {
    let size = mesh.devices();
    if size == devices {
        return None;
    }
    let axes = Parallelism::NAMES.into_iter().zip(mesh.sizes());
    let fixes = axes.filter(|&(_, own)| own > 1 && devices.is_multiple_of(size / own));
    let fix = fixes.max_by_key(|&(_, own)| own).map_or_else(
        || "make its axes multiply to that".to_owned(),
        |(name, own)| format!("try {name} = {}", devices / (size / own)),
    );
    Some(format!("{mesh} multiplies to {size}, and {what} has {devices} devices; {fix}"))
}

pub(crate) fn divisors(number: usize) -> impl Iterator<Item = usize> + Clone {
    let small = (1..=number.isqrt()).filter(move |&it| number.is_multiple_of(it));
    let large = small.clone().rev().map(move |it| number / it).filter(move |it| it * it != number);
    small.chain(large)
}
