//! How a record's JSON is laid out: indented at the top, and one line for each op, buffer or span,
//! which keeps it small and lets `diff` compare two.

use std::io::{Result, Write};

use serde_json::ser::{CompactFormatter, Formatter, PrettyFormatter};

#[derive(Default)]
pub(crate) struct Layout {
    indented: PrettyFormatter<'static>,
    /// For each open array or object, whether it is an array.
    open: Vec<bool>,
}

impl Layout {
    /// Whether the innermost open value is an element of an array that is itself in an element of
    /// an array, or inside such an element.
    fn is_on_one_line(&self) -> bool {
        let around = &self.open[..self.open.len().saturating_sub(1)];
        around.iter().filter(|&&is_array| is_array).count() >= 2
    }
}

macro_rules! delegate {
    ($($method:ident($($argument:ident: $ty:ty)?) $(opens $is_array:literal)? $(closes $_closes:literal)?;)+) => {$(
        fn $method<W: ?Sized + Write>(&mut self, writer: &mut W $(, $argument: $ty)?) -> Result<()> {
            $(self.open.push($is_array);)?
            let written = match self.is_on_one_line() {
                true => CompactFormatter.$method(writer $(, $argument)?),
                false => self.indented.$method(writer $(, $argument)?),
            };
            $(self.open.pop_if(|_| $_closes);)?
            written
        }
    )+};
}

impl Formatter for Layout {
    delegate! {
        begin_array() opens true;
        end_array() closes true;
        begin_array_value(first: bool);
        end_array_value();
        begin_object() opens false;
        end_object() closes true;
        begin_object_key(first: bool);
        begin_object_value();
        end_object_value();
    }
}
