"""`tpusim exec` around real programs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SMALL = ["--layers", "2", "--d-model", "64", "--steps", "3"]


def test_a_transformer_trains_as_on_the_cpu(run_script):
    program = HERE / "programs/train_transformer.py"
    result = run_script("v5e-8", program, *SMALL)
    on_cpu = subprocess.check_output(
        [sys.executable, program, *SMALL], env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    ours, theirs = json.loads(result.stdout), json.loads(on_cpu)
    assert (ours["backend"], theirs["backend"]) == ("tpu", "cpu")
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=2e-3)

    (step,) = (program for program in result.record["programs"] if program["name"] == "jit_step")
    assert (step["calls"], step["devices"]) == (3, 8)
    assert step["peak_hbm_bytes"] > ours["argument_bytes"]
    assert {"matmul", "all-gather"} <= {op["kind"] for op in step["ops"]}
    assert any(
        op.get("source", {}).get("file") == str(program.relative_to(Path.cwd()))
        for op in step["ops"]
    )
    assert "jit_step" in result.stderr and "utilisation" in result.stderr


@pytest.mark.parametrize("slice", ["v5e-8", "v5p-128"])
def test_experts_under_shard_map_match_their_reference(run_script, slice):
    result = json.loads(run_script(slice, HERE / "programs/moe_shard_map.py").stdout)
    assert result["reference_error"] < 1e-2
    assert result["losses"][-1] < result["losses"][0]


@pytest.mark.parametrize("case", sorted(HERE.glob("real_tpu_cases/*.py")), ids=lambda it: it.stem)
def test_what_real_tpus_were_reported_to_do(run_script, case):
    run_script(case.read_text().splitlines()[0].removeprefix('"""slice:'), case)


def test_status_streams_and_record_survive_a_crash(run_script):
    script = """
        import os, jax
        for _ in range(3):
            print(int(jax.jit(abs)(-2)), flush=True)
        os.kill(os.getpid(), 9)
    """
    result = run_script("v5e-1", script, check=False)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "2\n2\n2\n")
    assert result.record["metrics"]["launches"] == 3


def test_a_command_that_never_used_the_tpu_is_pointed_out(run_script):
    result = run_script("v5e-8", "raise SystemExit(7)", check=False)
    assert result.returncode == 7
    assert "never used the TPU" in result.stderr


def test_a_plugin_that_cannot_start_is_an_exception_not_the_cpu(run_script):
    result = run_script(
        "v4-16 --fault kind=host_down,host=1", "import jax; jax.devices()", check=False
    )
    assert result.returncode == 1
    assert (
        "Unable to initialize backend 'tpu'" in result.stderr and "host 1 is down" in result.stderr
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("v5e-7", "did you mean `v5e-4` or `v5e-8`?"),
        ("v5e-8 --fault kind=chip_down,chip=8", "there is no chip 8"),
        ("v5p-8192 --slices 8", "limit of 16384"),
        ("v5e-8 --set hosts.compile_tme=1s", "compile_time"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(run_script, options, cause):
    result = run_script(options, "print('ran')", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_ctrl_c_ends_a_launch_that_never_would():
    script = """
import jax
forever = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, abs, x))(1)
print(flush=True)
forever.block_until_ready()
"""
    command = ["tpusim", "exec", "--slice", "v5e-1", "--", sys.executable, "-c", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        assert process.returncode == -signal.SIGINT


def test_shapes_only_times_a_pod_and_pace_makes_it_wait(run_script):
    script = """
        import time, jax, jax.numpy as jnp
        rows = jax.NamedSharding(jax.make_mesh((256,), ("x",)), jax.P("x"))
        x = jax.jit(lambda: jnp.ones((256 * 65536, 16384), jnp.bfloat16), out_shardings=rows)()
        step = jax.jit(lambda x, count: (x @ jnp.ones((16384, 16384), x.dtype), count + 1))
        x, count = jax.block_until_ready(step(x, 0))
        start = time.perf_counter()
        x, count = jax.block_until_ready(step(x, count))
        print(int(count), time.perf_counter() - start)
    """
    result = run_script("v5e-256 --shapes-only --pace", script)
    count, seconds = result.stdout.split()
    predicted = result.record["programs"][0]["seconds"]
    assert (count, predicted) == ("2", pytest.approx(2 * 65536 * 16384**2 / 197e12, rel=0.2))
    assert float(seconds) >= predicted
    assert "Shapes only" in result.stderr
