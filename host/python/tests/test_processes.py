"""Several processes on one slice."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"

GLOBAL_ARRAY = """
        import sys, time, jax, jax.numpy as jnp, numpy as np
        rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
        x = jax.make_array_from_callback((jax.device_count(),), rows, lambda at: np.float32([at[0].start]))
        me = jax.process_index()
"""


def lines_of(result):
    return sorted(result.stdout.splitlines())


def test_losses_do_not_depend_on_the_processes(run_script):
    together = run_script("v4-16", PROGRAMS / "moe_shard_map.py")
    apart = run_script("v4-16 --processes", PROGRAMS / "moe_shard_map.py")
    assert (
        json.loads(apart.stdout.removeprefix("[0] "))["losses"]
        == json.loads(together.stdout)["losses"]
    )
    steps = [
        next(p for p in it.record["programs"] if p["name"] == "jit_step")
        for it in (together, apart)
    ]
    assert steps[0] == steps[1]


def test_slices_share_one_job_that_needs_no_arguments(run_script):
    script = """
        import jax, numpy as np
        from jax.experimental import multihost_utils
        jax.distributed.initialize()
        me, first = jax.process_index(), jax.local_devices()[0]
        everyone = multihost_utils.process_allgather(np.int32(me))

        here, there = (jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(index), "x"), jax.P("x")) for index in (0, 1))
        moved = jax.device_put(jax.device_put(np.arange(4), here), there)
        print(first.slice_index, everyone, [int(shard.data[0]) for shard in moved.addressable_shards])
    """
    result = run_script("v5e-4 --slices 2 --processes", script)
    assert lines_of(result) == ["[0] 0 [0 1] []", "[1] 1 [0 1] [0, 1, 2, 3]"]


def test_each_process_runs_its_own_devices_callbacks(run_script):
    script = """
        @jax.shard_map(mesh=rows.mesh, in_specs=jax.P("x"), out_specs=jax.P())
        def total(x):
            return jax.lax.psum(jax.pure_callback(lambda x: x + 100 * me, jax.typeof(x), x), "x")
        print(jax.jit(total)(x))
    """
    result = run_script("v4-8 --chips-per-process 2", GLOBAL_ARRAY + script)
    assert lines_of(result) == ["[0] [206.]", "[1] [206.]"]


@pytest.mark.parametrize(
    ("second_host", "cause"),
    [
        ("jnp.max(x).block_until_ready()", "the hosts launched different programs"),
        ("sys.exit()", "launched jit__reduce_sum, but process 1 has ended"),
        ("time.sleep(60)", "launched jit__reduce_sum, but process 1 did not join it within 3 s"),
    ],
)
def test_what_would_hang_a_pod_is_an_error(run_script, second_host, cause):
    script = f"        jnp.sum(x).block_until_ready() if me == 0 else {second_host}"
    result = run_script("v4-16 --processes --host-timeout 3s", GLOBAL_ARRAY + script, check=False)
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_limit_that_a_process_raises_for_itself_holds(run_script):
    script = """
        import os, jax
        from jax.experimental import pallas as pl
        os.environ["LIBTPU_INIT_ARGS"] = "--xla_tpu_scoped_vmem_limit_kib=32768"
        x, spec = jax.ShapeDtypeStruct((4096, 1280), "f4"), pl.BlockSpec((1024, 1280), lambda i: (i, 0))
        call = pl.pallas_call(lambda *_: None, x, grid=4, in_specs=[spec], out_specs=spec)
        jax.jit(call).lower(x).compile()
        print("compiled")
    """
    result = run_script("v5e-4 --chips-per-process 2", script)
    assert lines_of(result) == ["[0] compiled", "[1] compiled"]


def test_a_program_may_start_its_own_workers(run_script):
    script = """
        import os, subprocess, sys
        if "CLOUD_TPU_TASK_ID" in os.environ:
            import jax
            total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jax.numpy.ones(2))
            print(jax.process_index(), jax.device_count(), [d.id for d in jax.local_devices()], total[0])
        else:
            bounds = {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "2,1,1"}
            own = [{"CLOUD_TPU_TASK_ID": task, "TPU_VISIBLE_CHIPS": task} for task in "01"]
            workers = [subprocess.Popen([sys.executable, __file__], env=os.environ | bounds | it) for it in own]
            sys.exit(max(worker.wait() for worker in workers))
    """
    assert lines_of(run_script("v3-8", script)) == ["0 4 [0, 1] 4.0", "1 4 [2, 3] 4.0"]


def test_killing_the_launcher_leaves_no_process():
    script = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    command = ["tpusim", "exec", "--slice=v4-16", "--processes", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        children = [
            Path("/proc", launcher.stdout.readline().split()[1], "cmdline") for _ in range(2)
        ]
        launcher.send_signal(signal.SIGKILL)

    def is_running(child):
        try:
            return child.read_bytes() != b""
        except OSError:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_shipping_the_program_is_in_the_record(run_script):
    options = "v4-16 --set hosts.replicate_compile=false --set hosts.binary_size=1MB --set hosts.compile_time=1min"
    metrics = run_script(options, GLOBAL_ARRAY + "        jnp.sum(x)").record["metrics"]
    assert (metrics["program_shipped_bytes"], round(metrics["startup_seconds"])) == (10**6, 65)
