//! Shardings over named meshes, `shard_map`, and results that are left to the compiler.

use tpusim_import::hlo::HloModule;
use tpusim_import::read_program;
use tpusim_ir::OpKind;

use crate::read;

const MESH: &str = "mesh['x'=2,'y'=4]";

/// The mesh and the sharding of a parameter that states this one.
fn parameter(sharding: &str) -> Result<String, String> {
    let text =
        format!("HloModule m ENTRY e {{ p = f32[8,8] parameter(0), sharding={{{sharding}}} }}");
    let printed = HloModule::parse(&text).map_err(|error| error.to_string())?.to_string();
    let module = read_program(printed.as_bytes()).map_err(|error| error.to_string())?;
    let sharding = module.parameters[0].sharding.as_ref().unwrap();
    Ok(format!("{} {sharding}", sharding.mesh))
}

#[test]
fn a_named_sharding_is_shardys() {
    for (stated, expected) in [
        ("[{'x', ?}, {'y':(2)2}]", r#"[{"x", ?}, {"y":(2)2}]"#),
        ("replicated", "[{}, {}]"),
        ("unreduced", r#"[{}, {}], unreduced={"x", "y"}"#),
        (
            "[{}, {?}], replicated={'x'}, unreduced={'y'}",
            r#"[{}, {?}], replicated={"x"}, unreduced={"y"}"#,
        ),
    ] {
        assert_eq!(
            parameter(&format!("{MESH}, {stated}")),
            Ok(format!(r#"["x"=2, "y"=4] {expected}"#))
        );
    }
    assert_eq!(
        parameter("mesh['x'=4], device_ids=([2,2]T(1,0)), [{'x'}, {}]").unwrap(),
        r#"["x"=4], device_ids=[0, 2, 1, 3] [{"x"}, {}]"#
    );
    assert_eq!(parameter("mesh[], replicated").unwrap(), "[] [{}, {}]");
    assert_eq!(parameter("single_device[device_id=0]").unwrap(), "[], device_ids=[0] [{}, {}]");
}

#[test]
fn an_impossible_named_sharding_is_an_error() {
    for stated in [
        "[{'z'}, {}]",
        "[{'x'}, {'x'}]",
        "[{'y':(3)2}, {}]",
        "[{'x'}]",
        "device_ids=(0,0,1,2,3,4,5,6)",
    ] {
        assert!(parameter(&format!("{MESH}, {stated}")).is_err(), "{stated}");
    }
}

#[test]
fn a_shard_map_takes_its_shardings_from_the_instructions_round_it() {
    let text = r#"HloModule m
        xla.sdy.manual_computation_body { p = f32[4,8] parameter(0) }
        ENTRY e {
          p = f32[8,8] parameter(0)
          cut = f32[8,8] custom-call(p), custom_call_target="Sharding", sharding={MESH, [{'x', ?}, {?}]}
          tile = f32[4,8] custom-call(cut), custom_call_target="xla.sdy.GlobalToLocalShape", sharding=TILE
          call = f32[4,8] call(tile), to_apply=xla.sdy.manual_computation_body, sharding=TILE
          whole = f32[4,16] custom-call(call), custom_call_target="xla.sdy.LocalToGlobalShape", sharding={MESH, [{?}, {'x'}]}
        }"#;
    let text = text.replace("TILE", "{MESH, [{?}, {?}], manual={'x'}}").replace("MESH", MESH);
    let module = read(&text);
    let manual = module.ops.values().find_map(|op| match &op.kind {
        OpKind::ManualComputation(manual) => Some(manual),
        _ => None,
    });
    let manual = manual.unwrap();
    assert_eq!(manual.in_shardings[0].to_string(), r#"[{"x", ?}, {?}]"#);
    assert_eq!(manual.out_shardings[0].to_string(), r#"[{?}, {"x"}]"#);
    assert_eq!((&manual.manual_axes[..], module.partition_count), (&[0][..], 8));

    let orphan = text.replace(
        r#"custom-call(cut), custom_call_target="xla.sdy.GlobalToLocalShape""#,
        "get-tuple-element(), index=0",
    );
    assert!(read_program(orphan.as_bytes()).is_err());
}

#[test]
fn a_result_that_the_compiler_may_shard_is_not_held_to_replication() {
    for last in ["{devices=[8]<=[8]}", "{mesh['x'=8], [{'x'}]}"] {
        let module = read(&format!(
            "HloModule m, allow_spmd_sharding_propagation_to_output={{true,false,true}}
             ENTRY e {{
               p = f32[8] parameter(0)
               t = (f32[8], f32[8], f32[8]) tuple(p, p, p), sharding={{{{replicated}}, {{replicated}}, /*index=2*/{last}}}
             }}"
        ));
        let tiles = module.results.iter().map(|port| Some(port.sharding.as_ref()?.tile_count()));
        assert_eq!(Vec::from_iter(tiles), [None, Some(1), Some(8)]);
    }
}
