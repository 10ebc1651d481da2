"""Preemption and silent corruption."""

import signal
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/preemptible_training.py"


def test_a_preempted_run_restarts_to_the_same_loss(run_script, tmp_path):
    undisturbed = run_script("v5e-8", EXAMPLE, tmp_path / "calm").stdout
    preempted = run_script(
        "v5e-8 --fault kind=preempt,launch=20", EXAMPLE, tmp_path / "spot", check=False
    )
    assert (preempted.returncode, preempted.stdout) == (75, "preempted after step 19\n")
    restarted = run_script("v5e-8", EXAMPLE, tmp_path / "spot").stdout
    assert restarted == undisturbed.replace("steps 1 ", "steps 20 ")


def test_every_process_that_ignores_the_notice_is_killed(run_script):
    script = """
        import signal, time, jax, numpy as np
        from jax.experimental import multihost_utils
        signal.signal(signal.SIGTERM, lambda *_: print("notice", flush=True))
        multihost_utils.process_allgather(np.zeros(1))
        time.sleep(60)
    """
    result = run_script(
        "v4-16 --processes --fault kind=preempt,launch=1,grace=1s", script, check=False
    )
    assert result.returncode == -signal.SIGKILL
    assert sorted(result.stdout.splitlines()) == ["[0] notice", "[1] notice"]


def test_the_record_lists_the_faults_that_a_program_injects(run_script):
    script = """
        import os, tpusim
        tpu = tpusim.Machine()
        tpu.inject("chip_slow", chip=1, factor=3)
        tpu.repair()
        os._exit(0)
    """
    given = "kind=chip_slow,chip=0,factor=2"
    record = run_script(f"v5e-4 --fault {given}", script).record
    assert record["faults"] == [given, "kind=chip_slow,chip=1,factor=3"]


@pytest.mark.tpu("v5e-4")
def test_a_bit_flip_silently_changes_one_replica_once(tpu):
    everywhere = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P())
    negate, ones = jax.jit(lambda x: -x), jax.device_put(np.ones(100, np.float32), everywhere)

    def sums():
        return {
            it.device.id: float(np.sum(np.asarray(it.data)))
            for it in negate(ones).addressable_shards
        }

    tpu.inject("bit_flip", chip=2, bit=31)
    assert sums() == {0: -100, 1: -100, 2: -98, 3: -100}
    assert set(sums().values()) == {-100}
