//! The Mosaic bytecode of a Pallas kernel, which a program holds in base64.

#![no_main]

use base64::prelude::{BASE64_STANDARD, Engine};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let body = BASE64_STANDARD.encode(bytes);
    let program = format!(
        r#"func.func @main(%x: tensor<16x128xf32>) -> tensor<16x128xf32> {{
             %y = stablehlo.custom_call @tpu_custom_call(%x)
               {{backend_config = "{{\"custom_call_config\": {{\"body\": \"{body}\"}}}}"}}
               : (tensor<16x128xf32>) -> tensor<16x128xf32>
             return %y : tensor<16x128xf32>
           }}"#
    );
    drop(std::hint::black_box(tpusim_import::read_program(program.as_bytes())));
});
