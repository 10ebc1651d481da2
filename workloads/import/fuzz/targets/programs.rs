//! Bytecode, StableHLO text and HLO text. The seeds decide which of the readers a run explores.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(module) = tpusim_import::read_program(bytes) {
        std::hint::black_box(module.to_string());
    }
});
