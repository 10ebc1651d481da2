"""Killing any process of a job, at any point, leaves no hang, no process and no file."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = """
import itertools, jax, numpy as np
rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), jax.P("x"))
print(flush=True)
for step in itertools.count():
    x = jax.make_array_from_callback((8, 4096), rows, lambda _: np.ones((1, 4096), np.float32))
    float(jax.jit(lambda x: x.sum() + step % 50)(x))
"""
# The launcher gives a process 5 s to end by itself, and 5 s more to obey SIGTERM.
PATIENCE = 30


def processes_of(job):
    """The ids of the live processes whose command line has this word."""

    def is_of_job(folder):
        try:
            return job.encode() in (folder / "cmdline").read_bytes().split(b"\0")
        except OSError:
            return False

    return sorted(int(it.name) for it in Path("/proc").glob("[0-9]*") if is_of_job(it))


@pytest.mark.parametrize("seed", range(100))
def test_a_kill_leaves_nothing(tmp_path, seed):
    draw, job = random.Random(seed), str(tmp_path)
    shared_memory = set(Path("/dev/shm").iterdir())
    command = ["tpusim", "exec", "--slice=v4-16", "--processes", "--record=record.json", "--"]
    launcher = subprocess.Popen(
        [*command, sys.executable, "-c", SCRIPT, job],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": job},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    with launcher:
        # Half of the kills fall in the start-up, and half among the launches.
        if seed % 2:
            launcher.stdout.readline()
        time.sleep(draw.uniform(0.01, 0.3 if seed % 2 else 1))
        victim = draw.choice(processes_of(job))
        os.kill(victim, draw.choice([signal.SIGKILL, signal.SIGTERM]))
        try:
            assert launcher.wait(PATIENCE) != 0
        finally:
            launcher.kill()

    deadline = time.monotonic() + PATIENCE
    while processes_of(job):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    left = [json.loads(file.read_text())["format"] for file in tmp_path.glob("record.json")]
    assert len(left) == len(list(tmp_path.iterdir()))
    assert left or victim == launcher.pid
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
