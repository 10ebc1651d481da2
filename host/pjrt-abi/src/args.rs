//! The struct of arguments of each call, with the fields' C names. A [`Slice`](crate::Slice) or a
//! [`Serialized`](crate::Serialized) stands for several fields and has the first one's name.

/// Declares structs as `RustName = C_Name { fields }`, and lists them in `LAYOUTS`.
macro_rules! structs {
    ($($name:ident = $c_name:ident { $($field:ident: $ty:ty),* $(,)? })+) => {
        $(
            #[repr(C)]
            #[derive(Default)]
            pub struct $name {
                pub header: crate::Header,
                $(pub $field: $ty,)*
            }

            impl crate::Args for $name {
                const NAME: &'static str = stringify!($c_name);
                const SIZE: usize = {
                    let ends = [
                        size_of::<crate::Header>(),
                        $(std::mem::offset_of!($name, $field) + size_of::<$ty>()),*
                    ];
                    ends[ends.len() - 1]
                };
                const FIELDS: &'static [(&'static str, usize)] =
                    &[$((stringify!($field), std::mem::offset_of!($name, $field))),*];
            }
        )+

        pub(super) const LAYOUTS: &[super::Layout] =
            &[$((<$name as crate::Args>::NAME, <$name as crate::Args>::FIELDS)),+];
    };
}

mod buffer;
mod client;
mod device;
mod executable;
mod extensions;
mod transfers;

pub use buffer::*;
pub use client::*;
pub use device::*;
pub use executable::*;
pub use extensions::*;
pub use transfers::*;

/// A struct's name, and its fields' names and offsets.
pub type Layout = (&'static str, &'static [(&'static str, usize)]);

/// Every struct declared here, to be checked against PJRT's headers.
pub fn layouts() -> impl Iterator<Item = &'static Layout> {
    [
        buffer::LAYOUTS,
        client::LAYOUTS,
        device::LAYOUTS,
        executable::LAYOUTS,
        extensions::LAYOUTS,
        transfers::LAYOUTS,
    ]
    .into_iter()
    .flatten()
}
