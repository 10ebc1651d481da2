//! Liveness, donation, and the out-of-memory report.

use crate::{hlo, run};

const MIB: u64 = 1 << 20;

fn cache_update(header: &str) -> crate::Run {
    let text = format!(
        "HloModule decode{header}
         ENTRY main {{
           cache = f32[64,1024,1024] parameter(0)
           row = f32[1,1024,1024] parameter(1)
           i = s32[] parameter(2)
           new = f32[64,1024,1024] dynamic-update-slice(cache, row, i, i, i)
         }}"
    );
    run(&text, "v5e-1")
}

#[test]
fn a_donated_buffer_is_updated_in_place_and_a_kept_one_is_copied() {
    let (donated, kept) = (cache_update(", buffer_donor={ (0, {}) }"), cache_update(""));
    assert_eq!(donated.compiled.aliases, [Some(0), None, None]);
    assert_eq!(donated.compiled.memory.peak.0, 260 * MIB + 512);
    assert_eq!(kept.compiled.memory.peak.0, 516 * MIB + 512);
    assert!(kept.seconds() > 30.0 * donated.seconds());
}

#[test]
fn a_donation_that_no_result_can_take_is_reported() {
    let run = cache_update(", buffer_donor={ (1, {}) }");
    assert!(
        run.compiled.warnings[0].contains("f32[1,1024,1024] row"),
        "{:?}",
        run.compiled.warnings
    );
}

#[test]
fn a_temporary_is_freed_after_its_last_use() {
    let product = |name: &str, from: &str| {
        format!(
            "{name} = f32[8192,8192] dot({from}, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}\n"
        )
    };
    let chain =
        [("a", "x"), ("b", "a"), ("c", "b"), ("d", "c")].map(|(name, from)| product(name, from));
    let memory =
        hlo(&format!("x = f32[8192,8192] parameter(0)\n{}", chain.concat())).compiled.memory;
    assert_eq!([memory.arguments.0, memory.outputs.0, memory.temporaries.0], [256 * MIB; 3]);
}

#[test]
fn a_program_that_does_not_fit_is_timed_and_names_its_largest_buffers() {
    let run = hlo(r#"x = f32[100000,128] parameter(0)
        y = f32[100000,100000] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}, metadata={op_name="jit(f)/scores" source_file="model.py" source_line=12}"#);
    let report = run.compiled.out_of_memory(&run.module).unwrap();
    for part in [
        "Ran out of memory in memory space hbm. Used 37.34G of 15.75G hbm. Exceeded hbm capacity by 21.59G.",
        "1. Size: 37.29G",
        r#"op_name="jit(f)/scores" source_file="model.py" source_line=12"#,
        "Shape: f32[100000,100000]{1,0:T(8,128)}",
        "Extra memory due to padding: 36.62M",
    ] {
        assert!(report.contains(part), "{part} is not in {report}");
    }
    assert!(run.seconds() > 0.04);
}
