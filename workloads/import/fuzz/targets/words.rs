//! The parsers of one line: shardings, layouts, device names, units, slices and faults.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use tpusim_core::{Bandwidth, Bytes, Fault, Hardware, SimTime};
use tpusim_ir::{DeviceName, Layout, XlaSharding};

libfuzzer_sys::fuzz_target!(|text: &str| {
    read_back::<DeviceName>(text);
    read_back::<Layout>(text);
    if let Some(sharding) = read_back::<XlaSharding>(text) {
        for rank in 0..3 {
            drop(sharding.to_sharding(rank, 8));
        }
    }
    print::<Bandwidth>(text);
    print::<Bytes>(text);
    print::<Fault>(text);
    print::<Hardware>(text);
    print::<SimTime>(text);
});

/// Whatever is read prints as text that reads the same.
fn read_back<T: FromStr + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value));
    Some(value)
}

/// For types that round when they print.
fn print<T: FromStr<Err: Display> + Display>(text: &str) {
    std::hint::black_box(text.parse::<T>().map_or_else(|it| it.to_string(), |it| it.to_string()));
}
