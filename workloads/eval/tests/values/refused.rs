//! Programs that must end in an error. Kernels trust their operands' types, so any of these that
//! reached one would panic, or compute from memory that is not its operands'.

use tpusim_eval::{Options, Shard};

use crate::{launch, prepare};

/// Why a program does not get to its end.
fn refusal(text: &str) -> Option<String> {
    let module = match tpusim_import::read_stablehlo(text.as_bytes()) {
        Ok(module) => module,
        Err(error) => return Some(error.to_string()),
    };
    let ones = |ty: &tpusim_ir::TensorType| Shard::from_bytes(ty, &vec![1; ty.host_bytes()]);
    let arguments = module.parameter_types().map(|ty| vec![ones(ty).unwrap()]).collect();
    let outcome = prepare(module, Options::default()).and_then(|it| launch(&it, arguments));
    outcome.err().map(|error| error.message)
}

#[test]
fn each_program_gives_the_error_above_it() {
    for case in include_str!("refused.mlir").split("// error: ").skip(1) {
        let (expected, text) = case.split_once('\n').unwrap();
        let message = refusal(text).unwrap_or_else(|| panic!("this runs: {text}"));
        assert!(message.contains(expected), "{message}, for {text}");
    }
}
