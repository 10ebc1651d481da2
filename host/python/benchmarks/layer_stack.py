"""The gradient of a stack of sharded layers, for `interface_rows.py`.

    layer_stack.py record|text|estimate|compile LAYERS WIDTH

prints its run record, its StableHLO, or the CPU time of estimating or of compiling it. Under pytest,
it is `TESTS` tests, each with a shape of its own.
"""

import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpusim


@jax.jit
@jax.grad
def gradient(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for layer in weights:
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer)
    return jnp.mean(x * x)


def by_rows() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))


@pytest.mark.parametrize("size", range(int(os.environ.get("TESTS", 1))))
def test_gradient(size: int) -> None:
    values = np.random.default_rng(size).normal(size=(8 + 8 * size, 64))
    x, weights = jax.device_put((values, [np.eye(64)] * 2), by_rows())
    assert np.isfinite(gradient(weights, x)).all()


def main(way: str, layers: int, width: int) -> None:
    if way in ["record", "estimate"]:
        tpusim.use("v5e-8")
    layer = jax.ShapeDtypeStruct((width, width), jnp.float32, sharding=by_rows())
    if way == "text":
        return print(gradient.lower([layer] * layers, layer).as_text())
    start = time.process_time()
    if way == "compile":
        gradient.lower([layer] * layers, layer).compile().cost_analysis()
    else:
        record = tpusim.estimate(gradient, [layer] * layers, layer, slice="v5e-8")
    print(json.dumps(record) if way == "record" else time.process_time() - start)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
