//! Prints C that compiles only if this crate's structs have the layout of PJRT's own headers.
//! `docs/development.md` says how to run it against the headers in the tensorflow-cpu wheel.

use std::mem::offset_of;

use tpusim_pjrt_abi::{
    Api, Chunk, ErrorTable, ExecuteOptions, Function, MemoryLayout, NamedValue, Program, Slot, args,
};

fn main() {
    for extension in
        ["", "_layouts_extension", "_memory_descriptions_extension", "_shardings_extension"]
    {
        println!("#include \"xla/pjrt/c/pjrt_c_api{extension}.h\"");
    }
    // The wheel lacks the header of the transfers extension, which only real clients check.
    for (name, fields) in args::layouts().filter(|(name, _)| !name.starts_with("Transfers")) {
        for (field, offset) in *fields {
            assert_offset(&format!("{name}_Args"), field.trim_start_matches("r#"), *offset);
        }
    }
    for &slot in Slot::ALL {
        let offset = offset_of!(Api, functions) + slot as usize * size_of::<Function>();
        assert_offset("Api", &format!("PJRT_{slot:?}"), offset);
    }
    assert_offset("NamedValue", "value_size", offset_of!(NamedValue, value_size));
    assert_offset("Buffer_MemoryLayout", "type", offset_of!(MemoryLayout, kind));
    assert_offset("Program", "format", offset_of!(Program, format));
    assert_offset("Chunk", "deleter_arg", offset_of!(Chunk, deleter_arg));
    assert_offset("Error_FunctionTable", "get_code", offset_of!(ErrorTable, get_code));
    let last_option = offset_of!(ExecuteOptions, non_donatable_input_indices);
    assert_offset("ExecuteOptions", "non_donatable_input_indices", last_option);
}

fn assert_offset(name: &str, field: &str, offset: usize) {
    println!("static_assert(offsetof(PJRT_{name}, {field}) == {offset}, \"{name}.{field}\");");
}
