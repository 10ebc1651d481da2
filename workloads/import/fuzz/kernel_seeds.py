"""Writes the Mosaic bytecode of a few kernels into a folder, as seeds for the target `kernels`."""

import base64
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def arithmetic(x, out, scratch, semaphore):
    scores = jnp.dot(x[...], jnp.tile(x[...], (16, 1)).T)
    weights = jnp.exp(scores - scores.max(1, keepdims=True)).astype(jnp.bfloat16)
    out[...] = jnp.where(weights > 0, pltpu.roll(scores, 1, 1), x[...] / scores.sum(0))


def control(x, out, scratch, semaphore):
    @pl.when(pl.program_id(0) == 0)
    def _():
        pltpu.async_copy(x.at[:4], scratch.at[4:], semaphore).wait()
        pl.debug_print("step {}", pl.program_id(0))

    @pl.loop(0, pl.program_id(0) + 2)
    def _(row):
        out[pl.ds(row, 1)] = scratch.bitcast(jnp.int32)[pl.ds(row, 1)].astype(jnp.float32)


x, block = jax.ShapeDtypeStruct((16, 128), jnp.float32), pl.BlockSpec((8, 128), lambda i: (i, 0))
scratch = [pltpu.VMEM((8, 128), jnp.float32), pltpu.SemaphoreType.DMA]
for kernel in [arithmetic, control]:
    call = pl.pallas_call(
        kernel, x, grid=2, in_specs=[block], out_specs=block, scratch_shapes=scratch
    )
    (body,) = re.findall(r"body\\22: \\22(.*?)\\22", jax.jit(call).lower(x).as_text())
    Path(sys.argv[1], kernel.__name__).write_bytes(base64.b64decode(body))
