"""Compiles and launches COUNT programs from eight threads, and donates and deletes at random.

Prints the process's resident memory after each tenth of them, and the HBM left in use.
"""

import functools
import gc
import json
import random
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax._src import compiler, xla_bridge
from jax._src.lib import xla_client

THREADS, ROUNDS, SIZES = 8, 10, [8, 64, 256]
count = int(sys.argv[1])
backend = xla_bridge.get_backend()


@functools.cache
def stored(device, size, donates):
    """The plugin compiles this whenever it is loaded, with no cache and no lowering by JAX."""

    def increment(x):
        return 1 + (x @ np.eye(size, dtype=np.float32) if size == SIZES[0] else x)

    x = jax.device_put(np.zeros((size, size), np.float32), device)
    compiled = jax.jit(increment, donate_argnums=[0] * donates).lower(x).compile()
    return backend.serialize_executable(compiled.runtime_executable())


def work(thread):
    draw, device = random.Random(thread), jax.devices()[thread % THREADS]
    options = compiler.get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
    devices, live = xla_client.DeviceList((device,)), []
    for _ in range(count // (THREADS * ROUNDS)):
        if len(live) < 4:
            size = draw.choice(SIZES)
            live.append((jax.device_put(np.zeros((size, size), np.float32), device), 0))
        x, value = live.pop(draw.randrange(len(live)))
        donates = draw.random() < 0.5
        executable = backend.deserialize_executable(
            stored(device, len(x), donates), devices, options
        )
        (y,) = executable.execute([x])
        assert x.is_deleted() == donates
        if draw.random() < 0.2:
            assert np.asarray(y)[-1, -1] == value + 1
        if draw.random() < 0.3:
            y.delete()
        else:
            live.append((y, value + 1))


resident = []
with ThreadPoolExecutor(THREADS) as pool:
    for start in range(0, THREADS * ROUNDS, THREADS):
        list(pool.map(work, range(start, start + THREADS)))
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(pages * resource.getpagesize())
in_use = sum(device.memory_stats()["bytes_in_use"] for device in jax.devices())
print(json.dumps({"resident_bytes": resident, "hbm_in_use": in_use}))
