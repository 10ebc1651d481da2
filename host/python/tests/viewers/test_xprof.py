"""XProf's own converters read the profile that `jax.profiler.trace` writes."""

import json

import pytest
from xprof.convert import raw_to_tool_data

SCRIPT = """
    import sys, jax, jax.numpy as jnp
    mesh = jax.make_mesh((4,), "x", axis_types=(jax.sharding.AxisType.Auto,))
    x = jnp.ones((4096, 4096), jnp.bfloat16, device=jax.NamedSharding(mesh, jax.P("x")))

    @jax.jit
    def step(x):
        return jnp.tanh(x @ x)

    step(x).block_until_ready()
    with jax.profiler.trace(sys.argv[1]):
        for _ in range(3):
            step(x).block_until_ready()
"""


def test_ops_and_their_times_reach_the_trace_viewer_and_the_op_profile(run_script, tmp_path):
    record = run_script("v5e-4 --shapes-only", SCRIPT, tmp_path).record
    (step,) = [program for program in record["programs"] if program["name"] == "jit_step"]
    (matmul,) = [op for op in step["ops"] if op["flops"]]
    (profile,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")

    def convert(tool):
        data, _ = raw_to_tool_data.xspace_to_tool_data([str(profile)], tool, {})
        return json.loads(data)

    events = convert("trace_viewer")["traceEvents"]
    processes = {it["args"]["name"]: it["pid"] for it in events if it.get("name") == "process_name"}
    (device,) = [pid for name, pid in processes.items() if "/device:TPU:0" in name]

    def seconds(prefix):
        on_device = (it for it in events if it.get("ph") == "X" and it["pid"] == device)
        return [it["dur"] / 1e6 for it in on_device if it["name"].startswith(prefix)]

    assert seconds("jit_step") == pytest.approx([step["seconds"]] * 3)
    assert seconds("matmul") == pytest.approx([matmul["seconds"]] * 3)

    def leaves(node):
        children = node.get("children", [])
        return [leaf for child in children for leaf in leaves(child)] if children else [node]

    by_program = convert("op_profile")["byProgram"]
    (node,) = [leaf for leaf in leaves(by_program) if leaf["name"].startswith("matmul")]
    assert node["metrics"]["rawTime"] / 1e12 == pytest.approx(4 * 3 * matmul["seconds"])
    assert node["metrics"]["rawFlops"] == pytest.approx(4 * 3 * matmul["flops"])
